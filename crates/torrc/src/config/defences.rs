//! The defences against floods of introductions: a service's, and a client's use of passes.

use std::path::PathBuf;

use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_pass::{MAX_BATCH, Policy, Wallet};
use tearless_proto::onion::{MAX_EFFORT, RateLimit};
use tearless_service::{Earning, LaunchRate, PassConfig};

use super::listen::Access;
use super::value;
use crate::key_text::parse_address;
use crate::{Report, Setting, Settings, quote};

const TORS_MAX: u32 = i32::MAX as u32;

/// One service's options. Each limit is kept whether or not its defence is on, as in tor.
#[derive(Clone, Debug, PartialEq)]
pub struct Defences {
    limits_introductions: bool,
    introduction_limit: RateLimit,
    /// `None` if the torrc does not say.
    wants_work: Option<bool>,
    /// Its frontend's descriptor has no seed, so no visitor could bring a proof.
    pub is_onionbalance_instance: bool,
    launch_rate: LaunchRate,
    issues_passes: bool,
    passes: PassConfig,
    /// Where the site may grant passes.
    pub granting_socket: Option<(PathBuf, Access)>,
}

impl Default for Defences {
    fn default() -> Self {
        Self {
            limits_introductions: false,
            introduction_limit: RateLimit { per_second: 25, burst: 200 },
            wants_work: None,
            is_onionbalance_instance: false,
            launch_rate: LaunchRate::default(),
            issues_passes: false,
            passes: PassConfig::new(Earning::Work),
            granting_socket: None,
        }
    }
}

impl Defences {
    pub fn introduction_limit(&self) -> Option<RateLimit> {
        self.limits_introductions.then_some(self.introduction_limit)
    }

    /// It is on unless the torrc says otherwise, or the service is an Onionbalance instance.
    pub fn proof_of_work(&self) -> Option<LaunchRate> {
        let LaunchRate { per_second, burst } = self.launch_rate;
        let by_default = self.issues_passes || !self.is_onionbalance_instance;
        let rate = LaunchRate { per_second, burst: burst.max(per_second) };
        self.wants_work.unwrap_or(by_default).then_some(rate)
    }

    pub fn passes(&self) -> Option<PassConfig> {
        self.issues_passes.then(|| self.passes.clone())
    }

    /// Returns whether the option is one of these.
    pub fn set(&mut self, name: &str, text: &str) -> Result<bool, String> {
        let count = |least| value::number(text, least..=TORS_MAX);
        let passes = &mut self.passes;
        match name.trim_start_matches("HiddenService") {
            "EnableIntroDoSDefense" => self.limits_introductions = value::flag(text)?,
            "EnableIntroDoSRatePerSec" => self.introduction_limit.per_second = count(0)?.into(),
            "EnableIntroDoSBurstPerSec" => self.introduction_limit.burst = count(0)?.into(),
            "PoWDefensesEnabled" => self.wants_work = Some(value::flag(text)?),
            "PoWQueueRate" => self.launch_rate.per_second = count(0)?,
            "PoWQueueBurst" => self.launch_rate.burst = count(0)?,
            "OnionPass" => {
                (self.issues_passes, passes.earning) = match text.to_ascii_lowercase().as_str() {
                    "0" => (false, Earning::Work),
                    "pow" => (true, Earning::Work),
                    "application" => (true, Earning::Application),
                    _ => return Err(format!("{} is not 0, pow or application", quote(text))),
                };
            }
            "OnionPassSocket" => self.granting_socket = Some(granting_socket(text)?),
            "OnionPassPrice" => passes.price = value::number(text, 0..=MAX_EFFORT)?,
            "OnionPassPerCircuit" => passes.per_circuit = count(1)?,
            "OnionPassPerHour" => passes.per_hour = count(MAX_BATCH as u32)?,
            "OnionPassPerKey" => {
                passes.rotation.max_issued = value::number(text, 100..=Policy::MAX_ISSUED)?;
            }
            "OnionPassKeyPeriod" => {
                passes.rotation.period = value::interval(text)?;
                if !(Policy::MIN_PERIOD..=Policy::MAX_PERIOD).contains(&passes.rotation.period) {
                    return Err("visitors accept only keys with a period of 1 to 30 days".into());
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Checks the service's `options` against each other.
    pub fn check(&self, options: &[Setting], exports_circuits: bool, report: &mut Report) {
        let last = |prefix: &str| options.iter().rfind(|option| option.name.starts_with(prefix));
        let limit = self.introduction_limit().map(|limit| (limit.per_second, limit.burst));
        // A torrc that does not ask for proofs of work starts tor whatever its rate and burst are.
        let rate = self.wants_work.unwrap_or(self.issues_passes).then_some(self.launch_rate);
        let rate = rate.map(|rate| (rate.per_second.into(), rate.burst.into()));
        for (prefix, pair) in
            [("HiddenServiceEnableIntroDoS", limit), ("HiddenServicePoWQueue", rate)]
        {
            if let Some(((rate, burst), option)) = pair.zip(last(prefix))
                && burst < rate
            {
                report.refuse(
                    option,
                    format!("the burst, {burst}, is below the rate, {rate}; raise it"),
                );
            }
        }
        let is_granted = self.passes().is_some_and(|passes| passes.earning == Earning::Application);
        if let Some(socket) = last("HiddenServiceOnionPassSocket").filter(|_| !is_granted) {
            let fix = "set HiddenServiceOnionPass application, or remove this line";
            return report.refuse(socket, format!("this service's site grants no passes; {fix}"));
        }
        let mode = options.iter().rfind(|option| option.name == "HiddenServiceOnionPass");
        match (self.passes(), mode, last("HiddenServiceOnionPass")) {
            (_, Some(mode), _) if is_granted && !exports_circuits => {
                let fix = "add HiddenServiceExportCircuitID haproxy";
                report.refuse(mode, format!("the site could not tell whom to grant passes; {fix}"));
            }
            (None, None, Some(option)) => {
                report
                    .warn(option, "passes are off; add HiddenServiceOnionPass pow or application");
            }
            _ => {}
        }
    }
}

/// `[unix:]PATH [FLAGS]`. It cannot be a TCP port, which every local user and any web page could reach.
pub fn granting_socket(text: &str) -> Result<(PathBuf, Access), String> {
    let (word, _) = value::first_word(text);
    let port = word.rsplit(':').next().unwrap_or(word);
    if !word.starts_with("unix:") && (port == "auto" || port.parse::<u16>().is_ok()) {
        return Err("this is the path of a Unix socket, not a port".into());
    }
    let (path, flags) = value::socket_path(text.strip_prefix("unix:").unwrap_or(text))?;
    let mut access = Access::default();
    flags.split_ascii_whitespace().try_for_each(|flag| access.set(flag))?;
    Ok((path, access))
}

/// A client's `OnionPass` options.
pub fn take_client_passes(
    settings: &mut Settings,
    report: &mut Report,
) -> tearless_client::PassConfig {
    let spending = settings.parse("OnionPass", report, |text| match &*text.to_ascii_lowercase() {
        "auto" => Ok(Spending::UnderLoad),
        "always" => Ok(Spending::Always),
        "0" => Ok(Spending::Never),
        _ => Err(format!("{} is not auto, always or 0", quote(text))),
    });
    let storage = take_storage(settings, report);
    let batch = settings.parse("OnionPassBatch", report, |text| value::number(text, 1..=MAX_BATCH));
    let defaults = tearless_client::PassConfig::default();
    tearless_client::PassConfig {
        spending: spending.unwrap_or(defaults.spending),
        storage,
        batch: batch.unwrap_or(defaults.batch),
        ..defaults
    }
}

/// `OnionPassWallet` and `OnionPassKeep`.
pub fn take_storage(settings: &mut Settings, report: &mut Report) -> Storage {
    let lines = settings.take_all("OnionPassKeep");
    let address = |text: &str| {
        parse_address(text).ok_or_else(|| format!("{} is not an onion address", quote(text)))
    };
    let kept = Storage::Kept(lines.iter().filter_map(|line| line.parse(report, address)).collect());
    if let Some(excess) = lines.get(Wallet::MAX_SERVICES) {
        report.refuse(excess, format!("a wallet keeps at most {} sites", Wallet::MAX_SERVICES));
    }
    let storage =
        settings.parse("OnionPassWallet", report, |text| match &*text.to_ascii_lowercase() {
            "auto" => Ok(kept.clone()),
            "disk" => Ok(Storage::Disk),
            "memory" if lines.is_empty() => Ok(Storage::Memory),
            "memory" => Err("this contradicts OnionPassKeep; remove one of them".to_owned()),
            _ => Err(format!("{} is not auto, disk or memory", quote(text))),
        });
    storage.unwrap_or(kept)
}
