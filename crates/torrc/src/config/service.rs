//! Onion services: each `HiddenServiceDir` and the options below it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Context;
use tearless_host::file;
use tearless_proto::onion::ClientPublicKey;
use tor_hscrypto::pk::HsId;

use super::defences::Defences;
use super::{authorized_clients, onionbalance, single_onion, unsupported, value};
use crate::directories::{GROUP_READABLE_MODE, PRIVATE_MODE, SECRET_KEY, make_private, shell_word};
use crate::{Origin, Report, Setting, Settings, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub directory: PathBuf,
    pub options: ServiceOptions,
    /// Never empty. Where a virtual port is listed more than once, each stream picks at random.
    pub ports: Vec<ServicePort>,
    pub defences: Defences,
    /// `None` lets everyone in, and an empty list nobody.
    pub authorized_clients: Option<Vec<ClientPublicKey>>,
    /// The Onionbalance addresses that this service is an instance of.
    pub frontends: Vec<HsId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub virtual_port: u16,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Tcp(SocketAddr),
    /// Left unresolved, so that a backend whose name appears later does not stop the daemon.
    Host(String, u16),
    Unix(PathBuf),
}

pub fn take_from(
    settings: &mut Settings,
    report: &mut Report,
    is_single_onion: bool,
) -> Vec<Service> {
    let lines = settings.take_all("HiddenServiceDir");
    let mut services = Vec::new();
    let mut directories: HashMap<PathBuf, &Origin> = HashMap::new();
    for block in lines.chunk_by(|_, next| next.name != "HiddenServiceDir") {
        let Some((head, options)) =
            block.split_first().filter(|(s, _)| s.name == "HiddenServiceDir")
        else {
            for stray in block {
                report.refuse(stray, "no HiddenServiceDir comes before this; put one above it");
            }
            continue;
        };
        let directory = value::path(head, report);
        if let Some(directory) = &directory {
            let resolved = directory.canonicalize().unwrap_or_else(|_| directory.clone());
            if let Some(first) = directories.insert(resolved, &head.origin) {
                let fix = "put all its ports under one HiddenServiceDir, or use another directory";
                report.refuse(head, format!("this directory is already used in {first}; {fix}"));
            }
            if let Err(cause) = single_onion::check_directory(directory, is_single_onion) {
                report.refuse(head, cause);
            }
        }
        if !options.iter().any(|option| option.name == "HiddenServicePort") {
            report.refuse(head, "the service has no port; add a HiddenServicePort line below it");
        }
        let mut service = service(options, report);
        if let Some(directory) = directory {
            let mut warn = |text| report.warn(head, text);
            service.authorized_clients = authorized_clients::read(&directory, &mut warn);
            if service.authorized_clients.is_none()
                && let Err(cause) = authorized_clients::check_is_meant_to_be_public(&directory)
            {
                report.refuse(head, cause);
            }
            service.frontends = onionbalance::frontends(&directory, options, report);
            service.defences.is_onionbalance_instance = !service.frontends.is_empty();
            services.push(Service { directory, ..service });
        }
    }
    services
}

/// A service with no directory yet.
pub fn service(options: &[Setting], report: &mut Report) -> Service {
    let mut service = Service {
        directory: PathBuf::new(),
        ports: Vec::new(),
        options: ServiceOptions {
            directory_group_readable: false,
            granting_socket: None,
            introduction_points: 3,
            max_streams: None,
            max_streams_close_circuit: false,
            allow_unknown_ports: false,
            export_circuit_id: false,
        },
        defences: Defences::default(),
        authorized_clients: None,
        frontends: Vec::new(),
    };
    let mut seen = HashSet::new();
    for option in options {
        if !seen.insert(option.name) && option.name != "HiddenServicePort" {
            report.warn(option, "given more than once for this service; the last value is used");
        }
        if option.parse(report, |text| service.set(option.name, text)) == Some(false) {
            unsupported::judge(option, report);
        }
    }
    service.defences.check(options, service.options.export_circuit_id, report);
    service.options.granting_socket = service.defences.granting_socket.clone();
    service
}

impl Service {
    /// Returns whether the option is implemented.
    fn set(&mut self, name: &str, text: &str) -> Result<bool, String> {
        match name {
            "HiddenServicePort" => self.ports.push(port(text)?),
            "HiddenServiceVersion" => match text {
                "3" => {}
                "2" => return Err("version 2 is gone from the network; remove this line".into()),
                _ => return Err(format!("{} is not 3, the only version", quote(text))),
            },
            "HiddenServiceNumIntroductionPoints" => {
                self.options.introduction_points = value::number(text, 3..=20)?;
            }
            "HiddenServiceMaxStreams" => {
                self.options.max_streams =
                    Some(value::number(text, 0..=u16::MAX)?).filter(|&max| max > 0);
            }
            "HiddenServiceMaxStreamsCloseCircuit" => {
                self.options.max_streams_close_circuit = value::flag(text)?;
            }
            "HiddenServiceAllowUnknownPorts" => {
                self.options.allow_unknown_ports = value::flag(text)?
            }
            "HiddenServiceOnionBalanceInstance" => drop(value::flag(text)?),
            "HiddenServiceDirGroupReadable" => {
                self.options.directory_group_readable = value::flag(text)?
            }
            "HiddenServiceExportCircuitID" => {
                self.options.export_circuit_id = match text.to_ascii_lowercase().as_str() {
                    "haproxy" => true,
                    "none" => false,
                    _ => return Err(format!("{} is not haproxy or none", quote(text))),
                };
            }
            _ => return self.defences.set(name, text),
        }
        Ok(true)
    }
}

/// `VIRTPORT [PORT | HOST[:PORT] | unix:PATH]`
fn port(text: &str) -> Result<ServicePort, String> {
    let (virtual_port, text) = value::first_word(text);
    let virtual_port = value::port(virtual_port)?;
    let (target, rest) = match text.strip_prefix("unix:") {
        Some(path) => value::socket_path(path).map(|(path, rest)| (Target::Unix(path), rest))?,
        None => {
            let (word, rest) = value::first_word(text);
            (tcp_target(word, virtual_port)?, rest)
        }
    };
    if !rest.is_empty() {
        let fix = "write one target a line, and a path with spaces as unix:\"PATH\"";
        return Err(format!("{} follows the target; {fix}", quote(rest)));
    }
    Ok(ServicePort { virtual_port, target })
}

fn tcp_target(text: &str, virtual_port: u16) -> Result<Target, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        let port = if text.is_empty() { virtual_port } else { value::port(text)? };
        return Ok(Target::Tcp((Ipv4Addr::LOCALHOST, port).into()));
    }
    let wrong = || format!("{} is not PORT, HOST:PORT, [IPV6]:PORT or unix:PATH", quote(text));
    if text.contains('/') {
        return Err(wrong());
    }
    let (host, port) = value::host_and_port(text);
    let port = port.map_or(Ok(virtual_port), value::port)?;
    match host.parse::<IpAddr>() {
        Ok(ip) => Ok(Target::Tcp((ip, port).into())),
        Err(_) if is_host_name(host) => Ok(Target::Host(host.to_owned(), port)),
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

impl Service {
    /// Makes a service's directory ready for its keys.
    pub fn prepare_directory(&self, is_single_onion: bool) -> anyhow::Result<()> {
        let mode =
            if self.options.directory_group_readable { GROUP_READABLE_MODE } else { PRIVATE_MODE };
        if let Some(warning) = make_private(&self.directory, mode)? {
            tracing::warn!("{warning}");
        }
        let secret = self.directory.join(SECRET_KEY);
        if fs::metadata(&secret).is_ok_and(|found| found.mode() & 0o077 != 0) {
            let fix = format!("chmod 600 {}", shell_word(&secret));
            tracing::warn!("The mode of {secret:?} lets others read it. Run: {fix}");
        }
        authorized_clients::remember(self);
        authorized_clients::confirm_a_new_key(self);
        // The mark comes before the key, so that no crash leaves a key that passes for anonymous.
        let marker = self.directory.join(single_onion::MARKER);
        if is_single_onion && !marker.exists() {
            file::replace(&marker, b"", file::PRIVATE)
                .with_context(|| format!("Cannot write {marker:?}; check the free space"))?;
        }
        Ok(())
    }

    /// A service with every option at its default, which everyone may visit.
    pub fn new(directory: PathBuf, ports: Vec<ServicePort>) -> Self {
        Self { directory, ports, ..service(&[], &mut Report::default()) }
    }

    pub fn record_access(&self, address: HsId) {
        authorized_clients::record_access(self, address);
    }

    pub fn introduction_limit(&self) -> Option<tearless_proto::onion::RateLimit> {
        self.defences.introduction_limit()
    }

    pub fn proof_of_work(&self) -> Option<tearless_service::LaunchRate> {
        self.defences.proof_of_work()
    }

    pub fn passes(&self) -> Option<tearless_service::PassConfig> {
        self.defences.passes()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceOptions {
    pub directory_group_readable: bool,
    pub introduction_points: u8,
    /// Streams open at once on one circuit. `None` is no limit.
    pub max_streams: Option<u16>,
    pub max_streams_close_circuit: bool,
    pub allow_unknown_ports: bool,
    /// Whether each backend connection starts with a HAProxy line that names its circuit.
    pub export_circuit_id: bool,
    pub granting_socket: Option<(PathBuf, super::listen::Access)>,
}
