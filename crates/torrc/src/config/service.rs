//! Onion services: each `HiddenServiceDir`, the options below it, and what its directory says about
//! the service. `docs/reference/files.md` describes that directory.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tearless_onion::HsId;
use tearless_onion::keys::{ClientPublicKey, Delegation};
use tearless_onion::service::marks::{self, SECRET_KEY, SINGLE_ONION_MARKER};
use tearless_onion::service::{Backend, HostError, room_for_clients};

use super::authorized_clients;
use super::defences::{self, last_starting_with};
use crate::clients::{self, REVOKED};
use crate::directories::{
    self, GROUP_READABLE_MODE, PRIVATE_MODE, Rehearsal, advise, check_exposure, make_private,
    shell_word,
};
use crate::key_text::parse_address;
use crate::report::{Report, quote};
use crate::setting::{Entry, Origin, Setting};
use crate::settings::Settings;
use crate::table::ServiceOptions;
use crate::table::types::{self, ValueType};
use crate::{syntax, value};

/// The only key of an Onionbalance instance's `ob_config`.
const FRONTEND_KEY: &str = "MasterOnionAddress";

/// One service's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    /// The `HiddenServiceDir`.
    pub directory: PathBuf,
    /// Where its state and its marks are, if that directory is read-only or has been.
    pub state_directory: Option<PathBuf>,
    /// Its options that take one value.
    pub options: ServiceOptions,
    /// Each virtual port with a backend. If a port is listed twice, each stream picks one at random.
    pub ports: Vec<(u16, Backend)>,
    /// Who may visit. `None` lets everyone in, and an empty list nobody.
    pub authorized_clients: Option<Vec<ClientPublicKey>>,
    /// The clients who are shut out for good, the latest first.
    pub revoked_clients: Vec<ClientPublicKey>,
    /// The daemon's, which has a record of revocations too.
    data_directory: PathBuf,
    /// The Onionbalance addresses that this service is an instance of.
    pub frontends: Vec<HsId>,
}

pub(super) fn read(
    settings: &Settings,
    data_directory: &Path,
    is_single_onion: bool,
    report: &mut Report,
) -> Vec<Service> {
    let is_head = |line: &Setting| line.name() == "HiddenServiceDir";
    let lines: Vec<_> = settings.lines("HiddenServiceDir").cloned().collect();
    let mut services = Vec::new();
    let mut directories: HashMap<PathBuf, &Origin> = HashMap::new();
    for block in lines.chunk_by(|_, next| !is_head(next)) {
        let Some((head, below)) = block.split_first().filter(|(first, _)| is_head(first)) else {
            for stray in block {
                report.refuse(stray, "no HiddenServiceDir comes before this; put one above it");
            }
            continue;
        };
        if !below.iter().any(|line| line.name() == "HiddenServicePort") {
            report.refuse(head, "the service has no port; add a HiddenServicePort line below it");
        }
        let directory = types::Path::read(head, report);
        // The options are judged even without a directory, so that every mistake is listed at once.
        let mut service = Service::from_lines(directory.clone().unwrap_or_default(), below, report);
        let Some(directory) = directory else { continue };
        let resolved = directory.canonicalize().unwrap_or(directory);
        if let Some(first) = directories.insert(resolved, &head.origin) {
            let fix = "put all its ports under one HiddenServiceDir, or use another directory";
            report.refuse(head, format!("this directory is already used in {first}; {fix}"));
        }
        if let Err(cause) = check_mode(&service.directory, is_single_onion) {
            report.refuse(head, cause);
        }
        service.state_directory = marks::state_directory(data_directory, &service.directory);
        service.data_directory = data_directory.to_owned();
        service.check_mounted_keys(head, report);
        service.read_authorized_clients(head, report);
        let instance =
            below.iter().rfind(|line| line.name() == "HiddenServiceOnionBalanceInstance");
        if let Some(line) = instance.filter(|_| service.options.is_onionbalance_instance) {
            service.frontends = frontends(&service.directory, line, report);
        }
        services.push(service);
    }
    services
}

/// Refuses each cluster's store that this machine could never connect to.
pub(super) fn check_stores(
    settings: &Settings,
    is_single_onion: bool,
    hides_its_links: bool,
    report: &mut Report,
) {
    for line in settings.lines("HiddenServiceDir") {
        let cause = match line.store_url() {
            Some(url) if url.is_onion() && is_single_onion => {
                "the machine of a single onion service connects to no onion address; use a private \
                 address or rediss://"
            }
            Some(url) if url.has_public_address() && hides_its_links => {
                "a connection beyond the private network would go around the bridges or the proxy; \
                 use a private address or an onion address"
            }
            _ => continue,
        };
        report.refuse(line, cause);
    }
}

impl Service {
    /// The service that `lines` describe. Its directory is not read.
    pub(crate) fn from_lines(directory: PathBuf, lines: &[Setting], report: &mut Report) -> Self {
        let mut ports = Vec::new();
        let mut seen = HashSet::new();
        for line in lines {
            if line.name() == "HiddenServicePort" {
                ports.extend(report.parse(line, port));
            } else if !seen.insert(line.name()) {
                report.warn(line, "given more than once for this service; the last value is used");
            }
        }
        let options = ServiceOptions::read(lines, report);
        defences::check(&options, lines, report);
        if options.is_onionbalance_instance
            && let Some(line) = last_starting_with("HiddenServiceCluster", lines)
        {
            let fix = "remove this line or HiddenServiceOnionBalanceInstance";
            report.refuse(line, format!("an Onionbalance instance cannot be in a cluster; {fix}"));
        }
        Self {
            directory,
            state_directory: None,
            options,
            ports,
            authorized_clients: None,
            revoked_clients: Vec::new(),
            data_directory: PathBuf::new(),
            frontends: Vec::new(),
        }
    }

    fn check_mounted_keys(&self, head: &Setting, report: &mut Report) {
        if !marks::is_read_only(&self.directory) {
            return;
        }
        if let Some(state) = &self.state_directory {
            report
                .notice(head, format!("it is read-only, so the service's state goes in {state:?}"));
        }
        for name in [SECRET_KEY, Delegation::FILE] {
            match check_exposure(&self.directory.join(name)) {
                Ok(None) => {}
                Ok(Some(warning)) => report.warn(head, format!("{name}: {warning}")),
                Err(cause) => report.refuse(head, format!("{name}: {cause}")),
            }
        }
    }

    /// Reads who may visit and who is revoked, and returns the former.
    fn listed_clients(&mut self, warn: &mut dyn FnMut(String)) -> Option<Vec<ClientPublicKey>> {
        let mut records = vec![self.directory.join(REVOKED)];
        if clients::may_exist(&self.data_directory.join(REVOKED)) {
            let address = marks::address_in(&self.directory);
            records.extend(address.map(|it| clients::machine_record(&self.data_directory, it)));
        }
        let state = self.state_directory.as_deref();
        let mut listed = authorized_clients::read(&self.directory, state, &records, warn);
        self.revoked_clients = authorized_clients::leave_out_revoked(&mut listed, &records, warn);
        listed
    }

    fn read_authorized_clients(&mut self, head: &Setting, report: &mut Report) {
        let mut warn = |text| report.warn(head, text);
        self.authorized_clients = self.listed_clients(&mut warn);
        if self.authorized_clients.is_none()
            && let Err(cause) = authorized_clients::check_is_meant_to_be_public(&self.directory)
        {
            report.refuse(head, cause);
        }
    }

    fn directory_mode(&self) -> u32 {
        if self.options.directory_group_readable { GROUP_READABLE_MODE } else { PRIVATE_MODE }
    }

    /// Fails where [`Self::prepare_directory`] would, and changes nothing.
    pub fn rehearse_directory(&self, rehearsal: &mut Rehearsal) -> anyhow::Result<()> {
        if marks::is_read_only(&self.directory) {
            directories::check(&self.directory)?;
            let state = self.state_directory.as_deref();
            for path in state.and_then(Path::parent).into_iter().chain(state) {
                let created = rehearsal.ensure_directory(path);
                created.map_err(|error| HostError::Create(path.to_owned(), error))?;
            }
            return Ok(());
        }
        rehearsal.make_private(&self.directory, self.directory_mode())
    }

    /// Makes the directory ready for the service's keys: private, and marked with how it is served.
    /// One on a read-only mount is only checked.
    pub fn prepare_directory(&self, is_single_onion: bool) -> anyhow::Result<()> {
        if marks::is_read_only(&self.directory) {
            return directories::check(&self.directory).map(drop);
        }
        if let Some(warning) = make_private(&self.directory, self.directory_mode())? {
            tracing::warn!("{warning}");
        }
        let secret = self.directory.join(SECRET_KEY);
        if let Ok(found) = fs::metadata(&secret)
            && found.mode() & 0o077 != 0
            && !marks::is_read_only(&secret)
        {
            let user = rustix::process::geteuid().as_raw();
            let word = shell_word(&secret);
            let fix = match found.uid() == user {
                true => format!("chmod 600 {word}"),
                false => format!("chown {user} {word} && chmod 600 {word}"),
            };
            tracing::warn!("The mode of {secret:?} lets others read it. Run: {fix}");
        }
        self.mark_if_private();
        if self.authorized_clients.is_none() {
            marks::confirm_a_new_key(&self.directory);
        }
        if is_single_onion {
            let marker = self.directory.join(SINGLE_ONION_MARKER);
            marks::mark_as_single_onion(&self.directory)
                .with_context(|| format!("Cannot write {marker:?}; check the free space"))?;
        }
        Ok(())
    }

    /// Notes in the directory whether the service, which has `address`, is public.
    pub fn record_access(&self, address: HsId) {
        marks::record_access(&self.directory, address, self.authorized_clients.is_none());
    }

    /// Marks the directory as that of a private service, if the service has a client key.
    pub(crate) fn mark_if_private(&self) {
        if self.authorized_clients.as_ref().is_some_and(|keys| !keys.is_empty()) {
            marks::mark_as_private(&self.directory, self.state_directory.as_deref());
        }
    }

    /// Admits those who are listed in the directory now. If they are too many, it only shuts out.
    pub(crate) fn reread_client_keys(&mut self) -> anyhow::Result<()> {
        self.revoke_client_keys();
        let Some(listed) = self.listed_clients(&mut drop) else { return Ok(()) };
        let room = room_for_clients(self.options.introduction_points);
        anyhow::ensure!(listed.len() <= room, "its descriptor has room for only {room} clients");
        self.authorized_clients = Some(listed);
        self.mark_if_private();
        Ok(())
    }

    /// Shuts out whoever is no longer listed in the directory, and lets in nobody new.
    pub(crate) fn revoke_client_keys(&mut self) {
        let listed = self.listed_clients(&mut drop).unwrap_or_default();
        match &mut self.authorized_clients {
            Some(clients) => clients.retain(|client| listed.contains(client)),
            // A directory that cannot be read just now is no reason to close a public service.
            None if listed.is_empty() => {}
            None => {
                let fits = listed.len() <= room_for_clients(self.options.introduction_points);
                self.authorized_clients = Some(if fits { listed } else { Vec::new() });
            }
        }
        self.mark_if_private();
    }
}

/// Reads the target of a `HiddenServicePort` line for port 80.
pub fn parse_backend(text: &str) -> Result<Backend, String> {
    port(&format!("80 {text}")).map(|(_, backend)| backend)
}

/// Reads `VIRTPORT [PORT | HOST[:PORT] | unix:PATH]`.
fn port(text: &str) -> Result<(u16, Backend), String> {
    let (virtual_port, text) = value::first_word(text);
    let virtual_port = value::port(virtual_port)?;
    let (backend, rest) = match text.strip_prefix("unix:") {
        Some(path) => value::socket_path(path).map(|(path, rest)| (Backend::Unix(path), rest))?,
        None => {
            let (word, rest) = value::first_word(text);
            (tcp_backend(word, virtual_port)?, rest)
        }
    };
    if !rest.is_empty() {
        let fix = "write one target a line, and a path with spaces as unix:\"PATH\"";
        return Err(format!("{} follows the target; {fix}", quote(rest)));
    }
    Ok((virtual_port, backend))
}

fn tcp_backend(text: &str, virtual_port: u16) -> Result<Backend, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        let port = if text.is_empty() { virtual_port } else { value::port(text)? };
        return Ok(Backend::Tcp((Ipv4Addr::LOCALHOST, port).into()));
    }
    let wrong = || format!("{} is not PORT, HOST:PORT, [IPV6]:PORT or unix:PATH", quote(text));
    if text.contains('/') {
        return Err(wrong());
    }
    let (host, port) = value::host_and_port(text);
    let port = port.map_or(Ok(virtual_port), value::port)?;
    match host.parse::<IpAddr>() {
        Ok(ip) => Ok(Backend::Tcp((ip, port).into())),
        // A name is left unresolved, so that a backend which appears later does not stop the daemon.
        Err(_) if is_host_name(host) => Ok(Backend::Host(host.to_owned(), port)),
        Err(_) => Err(wrong()),
    }
}

/// A name that ends in a number is a mistyped address, and must not be sent to a resolver.
fn is_host_name(text: &str) -> bool {
    let mut labels = text.strip_suffix('.').unwrap_or(text).split('.');
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    labels.clone().all(|label| !label.is_empty() && label.bytes().all(allowed))
        && labels.next_back().is_some_and(|last| last.bytes().any(|b| b.is_ascii_alphabetic()))
}

/// A key serves either an anonymous or a single onion service, never both. Relays have seen where
/// a single onion service is, and that would locate the anonymous one too.
fn check_mode(directory: &Path, is_single_onion: bool) -> Result<(), String> {
    if !marks::has_other_anonymity(directory, is_single_onion) {
        Ok(())
    } else if is_single_onion {
        Err(format!(
            "this key may have served an anonymous service, whose location would be revealed; \
             use a new directory, or confirm{}",
            advise(
                directory,
                &format!("touch {}", shell_word(&directory.join(SINGLE_ONION_MARKER))),
                &format!("leaving an empty file {SINGLE_ONION_MARKER}"),
            )
        ))
    } else {
        Err("this key served a single onion service, so its location is known; use a new \
             directory for an anonymous one"
            .into())
    }
}

/// Reads the `ob_config` of a service that `line` makes an Onionbalance instance.
fn frontends(directory: &Path, line: &Setting, report: &mut Report) -> Vec<HsId> {
    report.warn(
        line,
        "the frontend's descriptors carry neither proof of work nor Onion Pass, so its visitors \
         can use neither defence",
    );
    let path = directory.join("ob_config");
    let entries = syntax::read(&path, report).and_then(|entries| {
        if entries.is_empty() { Err("names no frontend".into()) } else { Ok(entries) }
    });
    let entries = entries.unwrap_or_else(|cause| {
        report.refuse(line, format!("{path:?} {cause}; write {FRONTEND_KEY} ADDRESS.onion in it"));
        Vec::new()
    });
    let mut frontends = Vec::new();
    for entry in entries {
        match frontend(&entry) {
            Ok(address) if frontends.contains(&address) => {}
            Ok(address) => frontends.push(address),
            Err(cause) => report.error(&entry.origin, cause),
        }
    }
    frontends
}

fn frontend(Entry { key, value, .. }: &Entry) -> Result<HsId, String> {
    if !key.eq_ignore_ascii_case(FRONTEND_KEY) {
        return Err(format!("{} is not {FRONTEND_KEY}, the only option of this file", quote(key)));
    }
    parse_address(&String::from_utf8_lossy(value)).ok_or_else(|| {
        format!("{FRONTEND_KEY}: this is not an onion address; copy the frontend's again")
    })
}
