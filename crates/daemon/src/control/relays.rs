//! Relays, bridges, guards and the links to them, as controllers read and name them
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::net::SocketAddr;
use std::time::SystemTime;

use chrono::{DateTime, Utc};
use data_encoding::{BASE64_NOPAD, HEXUPPER, HEXUPPER_PERMISSIVE};
use tearless_onion::config::RelayIdentity;
use tearless_onion::events::{GuardStatus, LinkChange, LinkStatus};
use tearless_onion::inspect::{GuardState, Inspector};

/// `$FINGERPRINT~NICKNAME`, or only the first part if the relay is not known.
pub(super) fn name(relay: &RelayIdentity, inspector: &Inspector) -> String {
    let fingerprint = HEXUPPER.encode(&relay.rsa);
    match inspector.nickname(relay) {
        Some(nickname) => format!("${fingerprint}~{nickname}"),
        None => format!("${fingerprint}"),
    }
}

/// `$FINGERPRINT~NICKNAME`, of which only the fingerprint is needed.
pub(super) fn fingerprint(word: &str) -> Option<RelayIdentity> {
    let hex = word.trim_start_matches('$').split(['~', '=']).next()?;
    let rsa = HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok()?;
    Some(RelayIdentity { rsa, ed25519: None })
}

/// The relay that `word` names by its fingerprint or its nickname.
pub(super) fn named(word: &str, inspector: &Inspector) -> Option<RelayIdentity> {
    fingerprint(word).or_else(|| inspector.relay_named(word))
}

fn link_name(link: &LinkChange, inspector: &Inspector) -> String {
    link.relay.map_or_else(|| link.address.to_string(), |relay| name(&relay, inspector))
}

/// A line of `orconn-status`.
pub(super) fn link_status(link: &LinkChange, inspector: &Inspector) -> String {
    let state = if link.status == LinkStatus::Connected { "CONNECTED" } else { "LAUNCHED" };
    format!("{} {state}", link_name(link, inspector))
}

/// The state that an ORCONN event gives. The steps of dialling have no such event.
pub(super) fn link_state(status: &LinkStatus) -> Option<String> {
    let (state, end) = match status {
        LinkStatus::Launched => return Some("LAUNCHED".into()),
        LinkStatus::Connected => return Some("CONNECTED".into()),
        LinkStatus::ProxyReached | LinkStatus::Reached | LinkStatus::Handshaking => return None,
        LinkStatus::Failed(end) => ("FAILED", end),
        LinkStatus::Closed(end) => ("CLOSED", end),
    };
    let mut text = format!("{state} REASON={}", end.reason.name());
    text.extend((end.circuits > 0).then(|| format!(" NCIRCS={}", end.circuits)));
    Some(text)
}

/// The text of an ORCONN event.
pub(super) fn link_change(link: &LinkChange, state: &str, inspector: &Inspector) -> String {
    format!("{} {state} ID={}", link_name(link, inspector), link.id)
}

/// The state that a GUARD event gives.
pub(super) fn guard_state(status: GuardStatus) -> Option<&'static str> {
    Some(match status {
        GuardStatus::New => "NEW",
        GuardStatus::Up => "UP",
        GuardStatus::Down => "DOWN",
        GuardStatus::Dropped => "DROPPED",
        GuardStatus::VanguardAdded => "GOOD_L2",
        GuardStatus::VanguardRemoved => "BAD_L2",
        _ => return None,
    })
}

/// `entry-guards`: the whole sample from which guards are taken.
pub(super) fn guards(inspector: &Inspector) -> Vec<String> {
    let lines = inspector.guards().into_iter().map(|guard| {
        let state = match guard.state {
            GuardState::Up => "up",
            GuardState::Down => "down",
            GuardState::NeverConnected => "never-connected",
            GuardState::Unusable => "unusable",
        };
        let mut line = format!("{} {state}", name(&guard.relay, inspector));
        line.extend(guard.since.map(|since| format!(" {}", date_and_time(since))));
        line
    });
    lines.collect()
}

fn date_and_time(time: SystemTime) -> String {
    DateTime::<Utc>::from(time).format("%Y-%m-%d %H:%M:%S").to_string()
}

/// `ns/purpose/bridge`: an entry like those of the consensus for each bridge that is described.
pub(super) fn bridge_entries(inspector: &Inspector) -> Vec<String> {
    let guards = inspector.guards();
    let mut lines = Vec::new();
    for bridge in inspector.bridges() {
        let identity = BASE64_NOPAD.encode(&bridge.relay.rsa);
        let digest = BASE64_NOPAD.encode(&bridge.digest);
        let published = date_and_time(bridge.published);
        let start = format!("r {} {identity} {digest} {published}", bridge.nickname);
        match bridge.address {
            SocketAddr::V4(at) => lines.push(format!("{start} {} {} 0", at.ip(), at.port())),
            SocketAddr::V6(at) => {
                lines.extend([format!("{start} 0.0.0.0 {} 0", at.port()), format!("a {at}")]);
            }
        }
        let mut as_guard = guards.iter().filter(|guard| guard.relay.rsa == bridge.relay.rsa);
        let is_down = as_guard.any(|guard| matches!(guard.state, GuardState::Down));
        lines.push(if is_down { "s V2Dir Valid" } else { "s Running V2Dir Valid" }.into());
        lines.push(format!("w Bandwidth={}", bridge.bandwidth / 1000));
    }
    lines
}

/// One relay's entry in a consensus.
pub(super) struct Entry<'a> {
    pub(super) nickname: &'a str,
    pub(super) identity: [u8; 20],
    pub(super) microdescriptor: [u8; 32],
    /// What follows the identity on its first line.
    place: &'a str,
    text: &'a str,
}

impl<'a> Entry<'a> {
    /// The entries of `consensus`.
    pub(super) fn all_in(consensus: &'a str) -> impl Iterator<Item = Self> {
        consensus.split("\nr ").skip(1).filter_map(Self::parse)
    }

    fn parse(text: &'a str) -> Option<Self> {
        let decode = |text: &str| BASE64_NOPAD.decode(text.as_bytes()).ok();
        let (nickname, rest) = text.lines().next()?.split_once(' ')?;
        let (identity, place) = rest.split_once(' ')?;
        let identity = decode(identity)?.try_into().ok()?;
        let digest = text.lines().find_map(|line| line.strip_prefix("m "))?;
        let microdescriptor = decode(digest)?.try_into().ok()?;
        Some(Self { nickname, identity, microdescriptor, place, text })
    }

    /// Controllers expect the entries of the full consensus, which have a descriptor's digest after
    /// the identity. Like tor, this puts the start of the microdescriptor's digest there.
    pub(super) fn lines(&self) -> Vec<String> {
        let identity = BASE64_NOPAD.encode(&self.identity);
        let digest = BASE64_NOPAD.encode(&self.microdescriptor[..20]);
        let mut lines = vec![format!("r {} {identity} {digest} {}", self.nickname, self.place)];
        for line in self.text.lines().skip(1) {
            match line.split_once(' ') {
                Some(("a" | "s", _)) => lines.push(line.replace(" NoEdConsensus", "")),
                Some(("w", _)) => lines.push(line.replace(" Unmeasured=1", "")),
                _ => {}
            }
        }
        lines
    }
}

/// The entries, for `ns/all` and NEWCONSENSUS, of the relays that `is_wanted`.
pub(super) fn entries(
    inspector: &Inspector,
    is_wanted: impl Fn(&Entry<'_>) -> bool,
) -> Vec<String> {
    let consensus = inspector.consensus().unwrap_or_default();
    Entry::all_in(&consensus).filter(is_wanted).flat_map(|entry| entry.lines()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_gains_a_digest_and_keeps_its_addresses_flags_and_weight() {
        let identity = BASE64_NOPAD.encode(&[1; 20]);
        let digest = BASE64_NOPAD.encode(&[2; 32]);
        let place = "2038-01-01 00:00:00 10.0.0.1 9001 0";
        let relay = |name| {
            format!(
                "r {name} {identity} {place}\na [::1]:1\nm {digest}\ns Fast\nv Tor\n\
                 w Bandwidth=7 Unmeasured=1\n"
            )
        };
        let consensus =
            format!("vote-status consensus\n{}{}directory-footer\n", relay("a"), relay("s"));
        let first = format!("r s {identity} {} {place}", BASE64_NOPAD.encode(&[2; 20]));
        let entries: Vec<_> = Entry::all_in(&consensus).collect();
        assert_eq!(entries.len(), 2);
        assert_eq!(entries[1].lines(), [&first, "a [::1]:1", "s Fast", "w Bandwidth=7"]);
    }
}
