//! Where controllers may connect, and how they prove who they are
//! (<https://spec.torproject.org/control-spec/implementation-notes.html#authentication>).

use std::path::{Path, PathBuf};

use crate::listen::{Access, Listen};
use crate::password::HashedPassword;
use crate::report::Report;
use crate::setting::Setting;
use crate::settings::Settings;
use crate::table::ControlOptions;

const AUTHENTICATE: &str = "set CookieAuthentication 1 or HashedControlPassword";

/// The control port's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Control {
    /// The listeners.
    pub ports: Vec<(Listen, Access)>,
    /// Where the cookie goes. It is `None` without `CookieAuthentication`.
    pub cookie_file: Option<SharedFile>,
    /// Where the listeners' addresses go.
    pub port_file: Option<SharedFile>,
    /// Any of these passwords lets a controller in.
    pub passwords: Vec<HashedPassword>,
}

/// A file that the daemon writes for controllers to read.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedFile {
    /// Where it is.
    pub path: PathBuf,
    /// Whether its group may read it too.
    pub group_readable: bool,
}

impl Control {
    /// Reads the control port's options, without judging any other.
    pub(crate) fn read(settings: &Settings, data_directory: &Path, report: &mut Report) -> Self {
        let options = ControlOptions::read(settings.all(), report);
        let session_hashes = settings.lines("__HashedControlSessionPassword");
        let hashes: Vec<_> =
            settings.lines("HashedControlPassword").chain(session_hashes).collect();
        let passwords = hashes.iter().filter_map(|line| report.parse(line, str::parse)).collect();
        let is_locked = options.cookie_authentication || !hashes.is_empty();
        let ports = ports(settings, &options, is_locked, report);

        let cookie_file = SharedFile {
            path: options.cookie_file.unwrap_or_else(|| data_directory.join("control_auth_cookie")),
            group_readable: options.cookie_file_group_readable,
        };
        let group_readable = options.port_file_group_readable;
        Self {
            ports,
            cookie_file: options.cookie_authentication.then_some(cookie_file),
            port_file: options.port_file.map(|path| SharedFile { path, group_readable }),
            passwords,
        }
    }
}

fn ports(
    settings: &Settings,
    options: &ControlOptions,
    is_locked: bool,
    report: &mut Report,
) -> Vec<(Listen, Access)> {
    let mut ports: Vec<(Listen, Access)> = Vec::new();
    for name in ["ControlPort", "ControlSocket"] {
        let parse =
            |text: &str| parse(text, name == "ControlSocket", options.sockets_group_writable);
        let earlier_ports = ports.len();
        let mut disabled_by = None;
        for line in settings.lines(name) {
            let Some(parsed) = report.parse(line, parse) else { continue };
            let Some((listen, access)) = parsed else {
                disabled_by = Some(line);
                continue;
            };
            if ports.iter().any(|(other, _)| other.collides_with(&listen)) {
                report.refuse(line, "another line has this address; remove one");
            }
            judge(line, &listen, access, is_locked, report);
            ports.push((listen, access));
        }
        if let Some(line) = disabled_by.filter(|_| ports.len() > earlier_ports) {
            report.refuse(line, "0 turns it off, but another line turns it on; remove one");
        }
    }
    ports
}

/// The address 0 gives `None`. A `ControlSocket` is a path, with or without `unix:`.
fn parse(
    text: &str,
    is_socket: bool,
    group_writable: bool,
) -> Result<Option<(Listen, Access)>, String> {
    let prefix = if is_socket && !text.starts_with("unix:") { "unix:" } else { "" };
    let text = format!("{prefix}{text}");
    let Some((listen, flags)) = Listen::parse(&text)? else { return Ok(None) };
    let group_writable = group_writable && matches!(listen, Listen::Unix(_));
    let mut access = Access { group_writable, ..Access::default() };
    flags.split_ascii_whitespace().try_for_each(|flag| access.set(flag))?;
    access.check(&listen)?;
    Ok(Some((listen, access)))
}

/// Refuses, or warns about, a port that strangers could use.
fn judge(line: &Setting, listen: &Listen, access: Access, is_locked: bool, report: &mut Report) {
    let is_open_locally = matches!(listen, Listen::Tcp(_)) || access.world_writable;
    match (listen.exposed_ip(), is_locked) {
        (Some(ip), false) => report.refuse(
            line,
            format!(
                "any machine that reaches {ip} could control the daemon; listen on 127.0.0.1, or \
                 {AUTHENTICATE}"
            ),
        ),
        (Some(ip), true) => report.warn(
            line,
            format!(
                "other machines may reach {ip}, and the control protocol is not encrypted; listen \
                 on 127.0.0.1"
            ),
        ),
        (None, false) if is_open_locally => report.warn(
            line,
            format!("any program on this machine can control the daemon; {AUTHENTICATE}"),
        ),
        (None, _) => {}
    }
}
