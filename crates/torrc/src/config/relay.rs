//! The options of a relay, which runs if there is an `ORPort`.

mod or_port;
mod refusals;

use std::net::SocketAddr;

use super::directory::Network;
use super::value;
use crate::Severity;
use crate::{Report, Settings, quote};

const MAX_NICKNAME_BYTES: usize = 19;
/// Authorities turn down a descriptor of over 20,000 bytes.
const MAX_CONTACT_BYTES: usize = 8192;
/// Implemented, but only for a relay.
const RELAY_OPTIONS: [&str; 10] = [
    "Address",
    "Nickname",
    "ContactInfo",
    "RelayBandwidthRate",
    "RelayBandwidthBurst",
    "ExtendAllowPrivateAddresses",
    "DoSConnectionEnabled",
    "DoSConnectionMaxConcurrentCount",
    "DoSCircuitCreationEnabled",
    "MaxHSDirCacheBytes",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Relay {
    pub nickname: String,
    pub contact: Option<String>,
    /// Port 0 is `auto`, here and below. The advertised one comes first in its family.
    pub listen: Vec<SocketAddr>,
    /// An IPv4 address, and then perhaps an IPv6 one.
    pub advertise: Vec<SocketAddr>,
    pub extend_to_private_addresses: bool,
    /// This and the next two are `None` for the relay's default.
    pub max_links_per_address: Option<usize>,
    pub max_circuits_per_address: Option<usize>,
    pub descriptor_cache_bytes: Option<usize>,
    /// The consensus parameters that the torrc replaces.
    pub dos_options: Vec<(&'static str, i32)>,
}

impl Relay {
    pub fn take_from(
        settings: &mut Settings,
        report: &mut Report,
        network: &Network,
    ) -> Option<Self> {
        let mut lines = or_port::take_lines(settings, report);
        let client_only = settings.parse("ClientOnly", report, value::flag) == Some(true);
        if client_only {
            for line in lines.drain(..) {
                report.warn(&line, "ClientOnly is 1, so no relay runs");
            }
        }
        let Some(first) = lines.first() else {
            for setting in RELAY_OPTIONS.iter().flat_map(|name| settings.take_all(name)) {
                if super::unsupported::is_well_formed(&setting, report) {
                    report.remark(Severity::Notice, &setting, "has no effect without a relay");
                }
            }
            return None;
        };
        let public = network.authorities.is_empty();
        if public {
            report.warn(
                first,
                "THIS RELAY WILL JOIN THE PUBLIC TOR NETWORK. Tearless relays are unaudited and \
                 meant for private networks for now; add your network's DirAuthority lines, or \
                 run tor as the relay",
            );
        }
        refusals::take_from(settings, report);
        let (listen, advertise) = or_port::addresses(&lines, settings, report, public);

        let mut enabled = |name| settings.parse(name, report, value::auto_flag).flatten();
        let limits_links = enabled("DoSConnectionEnabled");
        let limits_circuits = enabled("DoSCircuitCreationEnabled");
        let lifted = |enabled| (enabled == Some(false)).then_some(usize::MAX);
        let links = settings.parse("DoSConnectionMaxConcurrentCount", report, |text| {
            value::number(text, 0..=i32::MAX as usize)
        });
        let links = links.filter(|&links| links != 0);
        let dos_options = [
            ("DoSConnectionEnabled", limits_links.map(i32::from)),
            ("DoSCircuitCreationEnabled", limits_circuits.map(i32::from)),
            ("DoSConnectionMaxConcurrentCount", links.and_then(|links| links.try_into().ok())),
        ];
        let cache = settings.parse("MaxHSDirCacheBytes", report, value::size);
        let cache = cache.map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
        let extend = settings.parse("ExtendAllowPrivateAddresses", report, value::flag);
        Some(Self {
            nickname: settings.parse("Nickname", report, nickname).unwrap_or("Unnamed".into()),
            contact: settings.parse("ContactInfo", report, contact),
            listen,
            advertise,
            extend_to_private_addresses: extend.unwrap_or(network.testing),
            max_links_per_address: lifted(limits_links).or(links),
            max_circuits_per_address: lifted(limits_circuits),
            dos_options: dos_options
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect(),
            descriptor_cache_bytes: cache.filter(|&bytes| bytes != 0),
        })
    }
}

fn nickname(text: &str) -> Result<String, String> {
    if text.len() > MAX_NICKNAME_BYTES || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let rule = format!("use 1 to {MAX_NICKNAME_BYTES} ASCII letters and digits");
        return Err(format!("{} is not a nickname; {rule}", quote(text)));
    }
    Ok(text.to_owned())
}

/// The text goes into the signed descriptor, where a line break would start another item.
fn contact(text: &str) -> Result<String, String> {
    if text.contains(|c: char| c.is_control() && c != '\t') {
        Err("the text has a line break or another control character; remove it".into())
    } else if text.len() > MAX_CONTACT_BYTES {
        Err(format!("the text is over {MAX_CONTACT_BYTES} bytes; shorten it"))
    } else {
        Ok(text.to_owned())
    }
}
