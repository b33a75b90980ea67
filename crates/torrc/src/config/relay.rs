//! The options of a relay, which runs if there is an `ORPort`. See `docs/reference/relay.md`.

mod or_port;

use std::net::SocketAddr;

use super::directory::Network;
use crate::report::{Report, quote};
use crate::settings::Settings;
use crate::table::types::Flag;
use crate::table::{self, RelayOptions};
use crate::value;

const NO_EXIT: &str = "a Tearless relay is never an exit";

/// A relay's configuration. In its addresses, port 0 stands for `auto`.
#[derive(Clone, Debug, PartialEq)]
pub struct Relay {
    /// Where it listens. The advertised listener comes first in its address family.
    pub listen: Vec<SocketAddr>,
    /// Where others find it: an IPv4 address, and then perhaps an IPv6 one.
    pub advertise: Vec<SocketAddr>,
    pub(crate) options: RelayOptions,
}

impl Relay {
    pub(super) fn read(
        settings: &Settings,
        network: &Network,
        report: &mut Report,
    ) -> Option<Self> {
        let lines = or_port::enabled_lines(settings, report);
        if table::read::<Flag>("ClientOnly", settings.all(), report) {
            lines.iter().for_each(|line| report.warn(line, "ClientOnly is 1, so no relay runs"));
            return None;
        }
        let first = lines.first()?;
        let is_public = network.authorities.is_empty();
        if is_public {
            report.warn(
                first,
                "THIS RELAY WILL JOIN THE PUBLIC TOR NETWORK. Tearless relays are unaudited and \
                 meant for private networks for now; add your network's DirAuthority lines, or \
                 run tor as the relay",
            );
        }
        check_exit_policy(settings, report);
        let or_port::Addresses { listen, advertise } =
            or_port::addresses(&lines, settings, is_public, report);
        Some(Self { listen, advertise, options: RelayOptions::read(settings.all(), report) })
    }
}

/// Refuses a policy under which tor would be an exit.
fn check_exit_policy(settings: &Settings, report: &mut Report) {
    for line in settings.lines("ExitPolicy") {
        if report.parse(line, rejects_the_rest) != Some(false) {
            return;
        }
    }
    let is_exit_off = settings.last("ExitRelay").is_some_and(|line| line.value == b"0");
    if let Some(last) = settings.last("ExitPolicy").filter(|_| !is_exit_off) {
        let why = "tor's default policy would accept what these rules leave";
        report.refuse(last, format!("{NO_EXIT}, but {why}; end them with reject *:*"));
    }
}

/// Whether one of the rules rejects everything. An earlier rule that accepts is an error.
fn rejects_the_rest(rules: &str) -> Result<bool, String> {
    for rule in value::items(rules) {
        let (action, pattern) = value::first_word(rule);
        let (addresses, ports) = pattern.split_once(':').unwrap_or((pattern, "*"));
        // Without IPv6Exit, all of IPv4 is everything.
        let everything =
            matches!(addresses, "*" | "*4" | "0.0.0.0/0") && matches!(ports, "*" | "1-65535");
        match action.to_ascii_lowercase().as_str() {
            "reject" if everything => return Ok(true),
            "reject" | "reject6" => {}
            "accept" | "accept6" => {
                let fix = "write ExitPolicy reject *:*, or run tor instead";
                return Err(format!("{NO_EXIT}, so it cannot {}; {fix}", quote(rule)));
            }
            _ => return Err(format!("{} does not start with accept or reject", quote(rule))),
        }
    }
    Ok(false)
}
