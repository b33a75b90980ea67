//! The options for guards, and for the bridges that take their place
//! (<https://spec.torproject.org/pt-spec/>, and `Bridge` in tor's manual page).
//!
//! No message repeats any part of a `Bridge` line, because logs get shared.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_onion::config::RelayIdentity;
use tearless_onion::config::bridges::{BridgeRoute, BridgeTransport, Bridges, MAX_BRIDGES};
use tearless_onion::config::reach::is_transport_name;

use crate::report::Report;
use crate::settings::Settings;
use crate::table::obeyed::bridges::BridgeOptions;
use crate::value;

const DEFAULT_PORT: u16 = 443;
const LEAST_GUARD_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// What they say together.
#[derive(Clone, Debug, PartialEq)]
pub struct BridgeSettings {
    /// Those that take one value.
    pub options: BridgeOptions,
    /// The `Bridge` lines, whether or not they are in use.
    pub lines: Vec<BridgeRoute>,
}

impl BridgeSettings {
    pub(super) fn read(settings: &Settings, report: &mut Report) -> Self {
        let mut options = BridgeOptions::read(settings.all(), report);
        let lines = read_lines(settings, report);
        if let Some(line) = settings.last("UseBridges").filter(|_| options.use_bridges)
            && settings.last("Bridge").is_none()
        {
            let cause = "If you set UseBridges, you must specify at least one bridge. Add a Bridge \
                         line, or set UseBridges 0";
            report.refuse(line, cause);
        }
        if let Some(line) = settings.last("UpdateBridgesFromAuthority")
            && options.update_from_authority
            && options.use_bridges
        {
            let cause = "not implemented, so a bridge that moves is not found again; remove it if \
                         you accept that";
            report.refuse(line, cause);
        }
        if let Some(line) = settings.last("NumEntryGuards")
            && options.primary_guards.is_some()
            && options.guards_in_use > options.primary_guards
        {
            report.refuse(line, "NumEntryGuards must not be greater than NumPrimaryGuards");
        }
        if let Some(line) = settings.last("GuardLifetime")
            && options.guard_lifetime.take_if(|time| *time < LEAST_GUARD_LIFETIME).is_some()
        {
            report.warn(line, "less than a day has no effect; the consensus decides");
        }
        Self { options, lines }
    }

    /// Refuses the options that need other first hops than bridges.
    pub(super) fn check_against(
        &self,
        settings: &Settings,
        is_relay: bool,
        is_single_onion: bool,
        report: &mut Report,
    ) {
        let Some(line) = settings.last("UseBridges").filter(|_| self.options.use_bridges) else {
            return;
        };
        let cause = if is_relay {
            "a relay must be able to connect to every other; remove UseBridges or ORPort"
        } else if is_single_onion {
            "a single onion service dials relays directly; remove UseBridges, or both \
             HiddenServiceSingleHopMode and HiddenServiceNonAnonymousMode"
        } else if settings.last("EntryNodes").is_some() {
            "You cannot set both UseBridges and EntryNodes. Remove one of them"
        } else {
            return;
        };
        report.refuse(line, cause);
    }

    /// Gives them to the library.
    pub(crate) fn apply(&self, tor: &mut tearless_onion::Config) {
        let options = &self.options;
        if options.use_bridges {
            tor.bridges = Bridges::only(self.lines.iter().cloned());
        }
        tor.guard_limits.in_use = options.guards_in_use;
        tor.guard_limits.primary = options.primary_guards;
        tor.guard_limits.for_directory = options.directory_guards;
        tor.guard_limits.lifetime = options.guard_lifetime;
    }
}

fn read_lines(settings: &Settings, report: &mut Report) -> Vec<BridgeRoute> {
    if let Some(excess) = settings.lines("Bridge").nth(MAX_BRIDGES) {
        report.refuse(excess, format!("there can be at most {MAX_BRIDGES} bridges; remove some"));
    }
    let mut bridges: Vec<BridgeRoute> = Vec::new();
    for line in settings.lines("Bridge").take(MAX_BRIDGES) {
        let Some(bridge) = report.parse(line, parse_line) else { continue };
        if bridges.iter().any(|earlier| earlier.address == bridge.address && *earlier != bridge) {
            report.warn(line, "an earlier bridge has the same address and port, and is not used");
        }
        bridges.push(bridge);
    }
    bridges
}

/// Reads `IP[:PORT] [FINGERPRINT]`, whose fingerprint may have spaces in it, or
/// `TRANSPORT IP[:PORT] [FINGERPRINT] [KEY=VALUE...]`.
fn parse_line(text: &str) -> Result<BridgeRoute, String> {
    let mut words = text.split_ascii_whitespace().peekable();
    let name = words.next_if(|word| is_transport_name(word));
    if name.is_some_and(|name| name.eq_ignore_ascii_case("bridge")) {
        return Err("the word Bridge is there twice; remove one".into());
    }
    let address = words.next().and_then(parse_address).ok_or(
        "a bridge needs an IP address, as in 192.0.2.1:443 or [2001:db8::1]:443, after the name \
         of its transport if it has one. A host name will not do",
    )?;
    let fingerprint: String = match name {
        Some(_) => words.next_if(|word| !word.contains('=')).unwrap_or_default().to_owned(),
        None => words.by_ref().collect(),
    };
    let identity = match fingerprint.as_str() {
        "" => None,
        hex => Some(parse_fingerprint(hex).ok_or(
            "the fingerprint must be 40 hexadecimal digits, and only a transport takes arguments",
        )?),
    };
    let transport = name.map(|name| BridgeTransport::new(name, words)).transpose()?;
    Ok(BridgeRoute { address, identity, transport })
}

fn parse_address(word: &str) -> Option<SocketAddr> {
    let (host, port) = value::host_and_port(word);
    let port = port.map_or(Ok(DEFAULT_PORT), value::port).ok()?;
    Some(SocketAddr::new(host.parse::<IpAddr>().ok()?, port))
}

fn parse_fingerprint(hex: &str) -> Option<RelayIdentity> {
    let rsa = HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok()?;
    Some(RelayIdentity { rsa, ed25519: None })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::tests::load;

    const FINGERPRINT: &str = "4352e58420e68f5e40bf7c74faddccd9d1349413";

    fn errors(torrc: &str) -> String {
        load(torrc).1.errors().concat()
    }

    #[test]
    fn every_form_of_tors_is_read() {
        let spaced = "4352 E584 20E6 8F5E 40BF 7C74 FADD CCD9 D134 9413";
        for (line, address, has_identity, transport) in [
            ("192.0.2.1".to_owned(), "192.0.2.1:443", false, None),
            (format!("192.0.2.1:9001 {spaced}"), "192.0.2.1:9001", true, None),
            (format!("[2001:db8::1]:80\t{FINGERPRINT}"), "[2001:db8::1]:80", true, None),
            ("2001:db8::1".to_owned(), "[2001:db8::1]:443", false, None),
            ("snowflake 0.0.3.0:1".to_owned(), "0.0.3.0:1", false, Some("snowflake")),
            (
                "meek_lite 192.0.2.2:2 url=https://a/ f=b".into(),
                "192.0.2.2:2",
                false,
                Some("meek_lite"),
            ),
            (
                format!("obfs4 [::1]:1 {FINGERPRINT} cert=a/b== iat-mode=0"),
                "[::1]:1",
                true,
                Some("obfs4"),
            ),
        ] {
            let bridge = parse_line(&line).unwrap();
            assert_eq!(bridge.address.to_string(), address);
            assert_eq!(bridge.identity.map(|it| it.rsa[0]), has_identity.then_some(0x43));
            assert_eq!(bridge.transport.as_ref().map(BridgeTransport::name), transport);
        }
    }

    #[test]
    fn a_malformed_line_is_refused_without_being_repeated() {
        for (line, cause) in [
            ("obfs4", "needs an IP address"),
            ("secret.example:443", "host name"),
            ("192.0.2.77:0", "needs an IP address"),
            ("192.0.2.77 4352", "40 hexadecimal"),
            ("192.0.2.77 cert=secret", "only a transport"),
            ("obfs4 192.0.2.77 cert=secret secret", "KEY=VALUE"),
            ("Bridge obfs4 192.0.2.77", "twice"),
        ] {
            let errors = errors(&format!("Bridge {line}"));
            assert!(errors.contains(cause), "{line}: {errors}");
            assert!(!errors.contains("secret") && !errors.contains(".77"), "{errors}");
        }
    }

    #[test]
    fn options_that_contradict_bridges_or_each_other_are_refused() {
        assert!(errors("UseBridges 1").contains("at least one bridge"));
        for (line, cause) in [
            (&*format!("EntryNodes {FINGERPRINT}"), "both UseBridges and EntryNodes"),
            ("UpdateBridgesFromAuthority 1", "not implemented"),
            ("NumEntryGuards 3\nNumPrimaryGuards 2", "must not be greater"),
            (&*"Bridge 192.0.2.2\n".repeat(MAX_BRIDGES), "at most 256"),
            (
                "SocksPort 0\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1",
                "dials relays directly",
            ),
        ] {
            let errors = errors(&format!("UseBridges 1\nBridge 192.0.2.1\n{line}"));
            assert!(errors.contains(cause), "{cause}: {errors}");
        }
    }

    #[test]
    fn bridges_reach_the_library_only_when_in_use_and_the_last_at_an_address_counts() {
        let tor = |torrc: &str| load(torrc).0.unwrap().tor_config();
        let lines = "Bridge 192.0.2.1\nBridge obfs4 192.0.2.1:443";
        assert!(!tor(lines).bridges.are_in_use());
        let routes = tor(&format!("UseBridges 1\n{lines}")).bridges.routes().unwrap();
        assert!(matches!(&routes[..], [only] if only.transport.is_some()));
        let limits = tor("NumEntryGuards 2\nGuardLifetime 5 hours").guard_limits;
        assert_eq!((limits.in_use, limits.primary, limits.lifetime), (Some(2), None, None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_written_line_is_read_back(ip: IpAddr, port in 1..=u16::MAX, rsa: [u8; 20], noise in "\\PC{0,40}") {
            let address = SocketAddr::new(ip, port);
            let line = format!("obfs4 {address} {} k=v", HEXUPPER_PERMISSIVE.encode(&rsa));
            let bridge = parse_line(&line).unwrap();
            prop_assert_eq!((bridge.address, bridge.identity.map(|it| it.rsa)), (address, Some(rsa)));
            let _no_panic = (parse_line(&noise), parse_line(&format!("{line} {noise}")));
        }
    }
}
