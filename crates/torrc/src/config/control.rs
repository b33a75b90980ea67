//! Where controllers may connect, and how they prove who they are.

use std::path::{Path, PathBuf};

use super::listen::{Access, Listen};
use super::value;
use crate::HashedPassword;
use crate::{Report, Setting, Settings};

const AUTHENTICATE: &str = "set CookieAuthentication 1 or HashedControlPassword";

#[derive(Clone, Debug, PartialEq)]
pub struct Control {
    pub ports: Vec<(Listen, Access)>,
    /// `None` without `CookieAuthentication`.
    pub cookie_file: Option<SharedFile>,
    pub port_file: Option<SharedFile>,
    pub passwords: Vec<HashedPassword>,
}

/// A file that the daemon writes for controllers to read.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedFile {
    pub path: PathBuf,
    pub group_readable: bool,
}

impl Control {
    pub fn take_from(settings: &mut Settings, report: &mut Report, data: &Path) -> Self {
        let mut flag = |name| settings.parse(name, report, value::flag) == Some(true);
        let use_cookie = flag("CookieAuthentication");
        let group_writable = flag("ControlSocketsGroupWritable");
        let mut file = |name, flag, default: Option<PathBuf>| {
            let group_readable = settings.parse(flag, report, value::flag) == Some(true);
            let path = settings.take_one(name).and_then(|setting| value::path(&setting, report));
            path.or(default).map(|path| SharedFile { path, group_readable })
        };
        let default_cookie = Some(data.join("control_auth_cookie"));
        let cookie_file = file("CookieAuthFile", "CookieAuthFileGroupReadable", default_cookie);
        let port_file = file("ControlPortWriteToFile", "ControlPortFileGroupReadable", None);

        // To ignore the second name would open a port that its launcher meant to lock.
        let names = ["HashedControlPassword", "__HashedControlSessionPassword"];
        let hashes = names.map(|name| settings.take_all(name)).concat();
        let passwords = hashes.iter().filter_map(|hash| hash.parse(report, str::parse)).collect();

        let mut ports: Vec<(Listen, Access)> = Vec::new();
        for name in ["ControlPort", "ControlSocket"] {
            let lines = settings.take_all(name);
            let mut disabled_by = None;
            let earlier = ports.len();
            for setting in &lines {
                let parse = |text: &str| parse(text, name == "ControlSocket", group_writable);
                match setting.parse(report, parse) {
                    Some(Some((listen, access))) => {
                        if !listen.is_auto() && ports.iter().any(|(other, _)| *other == listen) {
                            report.refuse(setting, "another line has this address; remove one");
                        }
                        judge(setting, &listen, access, use_cookie || !hashes.is_empty(), report);
                        ports.push((listen, access));
                    }
                    Some(None) => disabled_by = Some(setting),
                    None => {}
                }
            }
            if let Some(setting) = disabled_by.filter(|_| ports.len() > earlier) {
                report.refuse(setting, "0 turns it off, but another line turns it on; remove one");
            }
        }
        Self { ports, cookie_file: cookie_file.filter(|_| use_cookie), port_file, passwords }
    }
}

/// `None` is 0. A `ControlSocket` is a path, with or without `unix:`.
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

/// Speaks up about a port that strangers could use.
fn judge(setting: &Setting, listen: &Listen, access: Access, locked: bool, report: &mut Report) {
    let is_open_locally = matches!(listen, Listen::Tcp(_)) || access.world_writable;
    match (listen.exposed_ip(), locked) {
        (Some(ip), false) => report.refuse(
            setting,
            format!(
                "any machine that reaches {ip} could control the daemon; listen on 127.0.0.1, or \
                 {AUTHENTICATE}"
            ),
        ),
        (Some(ip), true) => report.warn(
            setting,
            format!(
                "other machines may reach {ip}, and the control protocol is not encrypted; listen \
                 on 127.0.0.1"
            ),
        ),
        (None, false) if is_open_locally => report.warn(
            setting,
            format!("any program on this machine can control the daemon; {AUTHENTICATE}"),
        ),
        (None, _) => {}
    }
}
