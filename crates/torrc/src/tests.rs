//! Whole configurations, from text to [`Config`] and on to the library.

mod advice;
mod cluster;
mod control;
mod defences;
mod key_files;
mod library;
mod properties;
mod relay;
mod samples;
mod table;

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use proptest::test_runner::{self, RngSeed};
use tearless_onion::service::Backend;

use crate::config::socks::IsolationFlags;
use crate::*;

const AUTHORITY: &str = "DirAuthority test orport=5000 no-v2 ipv6=[::1]:5001 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:7000 \
    BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB BBBB";

fn load_layers(defaults: &str, torrc: &[u8], arguments: &[&str]) -> (Option<Config>, Report) {
    let dir = tempfile::tempdir().unwrap();
    let mut report = Report::default();
    let mut sources = CommandLine::parse(arguments.iter().map(Into::into), &mut report).sources;
    fs::write(sources.defaults.insert(dir.path().join("defaults")), defaults).unwrap();
    fs::write(sources.torrc.insert(dir.path().join("torrc")), torrc).unwrap();
    (load_from(&sources, &mut report), report)
}

fn load_from(sources: &Sources, report: &mut Report) -> Option<Config> {
    Config::interpret(&sources.read(report), report)
}

pub(crate) fn load(torrc: impl AsRef<[u8]>) -> (Option<Config>, Report) {
    load_layers("", torrc.as_ref(), &[])
}

pub(crate) fn accepted(torrc: impl AsRef<[u8]>) -> Config {
    let (config, report) = load(torrc);
    config.unwrap_or_else(|| panic!("{:#?}", report.errors()))
}

/// Property tests draw from a fixed seed, so that a failure repeats.
fn seeded() -> test_runner::Config {
    test_runner::Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..test_runner::Config::default()
    }
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn an_empty_torrc_gives_tors_defaults() {
    let config = accepted("");
    assert_eq!(config.socks_ports, accepted("SocksPort 127.0.0.1:9050").socks_ports);
    assert_eq!(config.cache_directory, config.data_directory);
    assert_eq!(config.options.max_circuit_dirtiness, Duration::from_secs(600));
    assert!(config.safe_logging && config.network.use_default_fallbacks);
    assert!(
        config.options.enforce_distinct_subnets && config.options.client_reject_internal_addresses
    );
}

#[test]
fn strict_needs_exactly_one_pinned_authority() {
    let pinned = |hex: &str| AUTHORITY.replace("no-v2", &format!("mldsa={hex}"));
    let good = pinned(&"cC".repeat(32));
    let config = accepted(format!("{good}\nPostQuantum strict"));
    assert_eq!(config.network.pin().unwrap().0, [0xcc; 32]);
    for (network, advice) in [
        (String::new(), "use required"),
        (AUTHORITY.to_owned(), "use required"),
        (pinned("cc"), "64 hex digits"),
        (format!("{good}\n{good}"), "only one authority"),
    ] {
        let errors = load(format!("{network}\nPostQuantum strict")).1.errors();
        assert!(errors.concat().contains(advice), "{errors:?}");
    }
}

#[test]
fn later_sources_replace_lists_unless_they_append() {
    let ports = |torrc: &str, arguments: &[&str]| -> Vec<u16> {
        let config = load_layers("SocksPort 1\nSocksPort 2", torrc.as_bytes(), arguments).0;
        let port = |socks: ClientPort| match socks.listen {
            Listen::Tcp(address) => address.port(),
            Listen::Unix(_) => unreachable!(),
        };
        config.unwrap().socks_ports.into_iter().map(port).collect()
    };
    assert_eq!(ports("", &[]), [1, 2]);
    assert_eq!(ports("SocksPort 3\n+SocksPort 4", &[]), [3, 4]);
    assert_eq!(ports("+SocksPort 3\n__SocksPort 4", &[]), [1, 2, 3, 4]);
    assert_eq!(ports("SocksPort 3", &["--SocksPort", "4"]), [4]);
    assert_eq!(ports("SocksPort 3", &["+SocksPort", "4"]), [3, 4]);
    assert_eq!(ports("/SocksPort\n+SocksPort 3", &[]), [3]);
    assert_eq!(ports("SocksPort 3", &["/SocksPort"]), [0; 0]);
    assert_eq!(ports("SocksPort 0", &[]), [0; 0]);
}

#[test]
fn services_are_replaced_as_one_list() {
    let count = |arguments: &[&str]| {
        let torrc = b"HiddenServiceDir /a\nHiddenServicePort 80";
        load_layers("", torrc, arguments).0.unwrap().services.len()
    };
    assert_eq!(count(&["HiddenServiceDir", "/b", "HiddenServicePort", "22"]), 1);
    assert_eq!(count(&["+HiddenServiceDir", "/b", "HiddenServicePort", "22"]), 2);
}

#[test]
fn only_the_value_in_force_is_refused() {
    assert!(load_layers("Sandbox 1\nUseBridges 1", b"UseBridges 0", &["/Sandbox"]).0.is_some());
    assert!(load_layers("UseBridges 0", b"", &["UseBridges", "1"]).0.is_none());
    assert!(load("ORPort 9001\nORPort 0").0.is_none());
}

#[test]
fn a_missing_torrc_is_an_error_unless_waived() {
    for ignore_missing_torrc in [false, true] {
        let defaults = Some("/dev/null".into());
        let torrc = Some("/dev/null/absent".into());
        let sources = Sources { defaults, torrc, ignore_missing_torrc, ..Sources::default() };
        assert_eq!(load_from(&sources, &mut Report::default()).is_some(), ignore_missing_torrc);
    }
}

#[test]
fn a_testing_network_changes_defaults_but_not_explicit_values() {
    let config = accepted(format!("EnforceDistinctSubnets 1\nTestingTorNetwork 1\n{AUTHORITY}"));
    assert!(
        config.options.enforce_distinct_subnets && !config.options.client_reject_internal_addresses
    );
    assert!(config.options.testing_network && !config.network.use_default_fallbacks);
    let authority = &config.network.authorities[0];
    assert_eq!(authority.v3_identity, Some([0xaa; 20]));
    assert_eq!(authority.server.rsa_identity, [0xbb; 20]);
    assert_eq!(authority.server.or_addresses, ["127.0.0.1:5000", "[::1]:5001"].map(address));
}

#[test]
fn a_fallback_replaces_the_built_in_ones() {
    let network =
        accepted(format!("FallbackDir 127.0.0.2 orport=443 id={}", "0c".repeat(20))).network;
    assert_eq!(network.fallbacks[0].or_addresses, [address("127.0.0.2:443")]);
    assert_eq!(network.fallbacks[0].rsa_identity, [12; 20]);
    assert!(!network.use_default_fallbacks);
}

#[test]
fn socks_ports_take_addresses_and_flags() {
    let ports = accepted(
        "SocksPort auto NoIsolateClientAddr isolatedestports SessionGroup=7 ExtendedErrors\n\
         SocksPort [::1]:9150 OnionTrafficOnly\n\
         SocksPort unix:\"/run/a b\" WorldWritable",
    )
    .socks_ports;
    assert_eq!(ports[0].listen, Listen::Tcp(address("127.0.0.1:0")));
    let default = ports[1].isolation;
    assert!(default.client_addr && default.socks_auth && !default.dest_port);
    assert_eq!(
        ports[0].isolation,
        IsolationFlags { client_addr: false, dest_port: true, ..default }
    );
    assert_eq!((ports[0].session_group, ports[0].extended_errors), (Some(7), true));
    assert_eq!(ports[1].listen, Listen::Tcp(address("[::1]:9150")));
    assert!(ports[1].onion_traffic && !ports[1].dns_request);
    assert!(!ports[1].ipv4_traffic && !ports[1].ipv6_traffic);
    assert_eq!(ports[2].listen, Listen::Unix("/run/a b".into()));
    assert!(ports[2].access.world_writable && !ports[2].access.group_writable);
}

#[test]
fn only_a_listener_beyond_loopback_is_warned_about() {
    let warns = |torrc| load(torrc).1.notes().iter().any(|(level, _)| *level == Severity::Warn);
    assert!(warns("SocksPort 0.0.0.0:9050") && !warns("SocksPort localhost:9050"));
}

#[test]
fn the_first_matching_socks_rule_decides() {
    let policy = accepted(
        "SocksPolicy reject 10.1.0.0/255.255.0.0, accept private:*\n\
         SocksPolicy accept6 [2001:db8::]/32:80\nSocksPolicy reject *",
    )
    .socks_policy;
    for (ip, permitted) in [
        ("10.1.2.3", false),
        ("::ffff:10.1.2.3", false),
        ("10.2.2.3", true),
        ("::1", true),
        ("2001:db8::1", true),
        ("2001:db9::1", false),
        ("192.0.2.1", false),
    ] {
        assert_eq!(policy.permits(ip.parse().unwrap()), permitted, "{ip}");
    }
    assert!(accepted("SocksPolicy reject *6").socks_policy.permits([192, 0, 2, 1].into()));
}

#[test]
fn every_form_of_target_is_read() {
    let tcp = |text| Backend::Tcp(address(text));
    for (text, target) in [
        ("", tcp("127.0.0.1:80")),
        ("8080", tcp("127.0.0.1:8080")),
        ("10.0.0.1", tcp("10.0.0.1:80")),
        ("10.0.0.1:81", tcp("10.0.0.1:81")),
        ("[::1]:81", tcp("[::1]:81")),
        ("[::1]", tcp("[::1]:80")),
        ("::1", tcp("[::1]:80")),
        ("web_1:81", Backend::Host("web_1".into(), 81)),
        ("web.invalid", Backend::Host("web.invalid".into(), 80)),
        ("unix:/run/a", Backend::Unix("/run/a".into())),
        (r#"unix:"/run/caf\xc3\xa9 é""#, Backend::Unix("/run/café é".into())),
    ] {
        let config = accepted(format!("HiddenServiceDir /s\nHiddenServicePort 80\t{text}"));
        assert_eq!(config.services[0].ports, [(80, target)]);
    }
}

#[test]
fn service_options_stay_with_their_service() {
    let services = accepted(
        "HiddenServiceDir /a\nHiddenServicePort 80 1\nSafeSocks 1\nHiddenServicePort 80 2\n\
         HiddenServiceMaxStreams 9\nHiddenServiceExportCircuitID haproxy\n\
         HiddenServiceDir /b\nHiddenServicePort 22\nHiddenServiceNumIntroductionPoints 20",
    )
    .services;
    let summary = |s: &Service| {
        (
            s.ports.len(),
            s.options.max_streams,
            s.options.export_circuit_id,
            s.options.introduction_points,
        )
    };
    let summaries: Vec<_> = services.iter().map(summary).collect();
    assert_eq!(summaries, [(2, Some(9), true, 3), (1, None, false, 20)]);
}

#[test]
fn log_lines_take_ranges_and_destinations() {
    let logs = accepted("Log NOTICE\nLog info-warn file /a b\nLog [circ]debug err syslog").logs;
    let log = |severities, destination| Log { severities, destination, truncates: false };
    assert_eq!(
        logs,
        [
            log(Severity::Notice..=Severity::Err, Destination::Stdout),
            log(Severity::Info..=Severity::Warn, Destination::File("/a b".into())),
            log(Severity::Err..=Severity::Err, Destination::Syslog(None)),
        ]
    );
}

#[test]
fn every_mistake_is_listed_at_once_with_its_line_and_cause() {
    let lines = [
        ("HiddenServicePort 80", "no HiddenServiceDir"),
        ("SockPort 9050", "did you mean SocksPort?"),
        ("SocksPort 9050 IsolateDestAdr", "unknown flag"),
        ("SocksPort 9051 WorldWritable", "need a unix:"),
        ("SocksPort 127.0.0.1", "port is missing"),
        ("SocksPolicy reject 10.0.0.0/33", "is not *"),
        ("SafeSocks yes", "not 0 or 1"),
        ("SocksTimeout 5 fortnights", "not a time"),
        ("BandwidthRate fast", "not a size"),
        ("LongLivedPorts 80,\x1b[2J", r"\u{1b}[2J"),
        ("Log err-info stdout", "write info-err"),
        ("Log notice /var/log/tor", "file PATH"),
        ("DataDirectory “/var/lib/tor”", "curly"),
        ("CacheDirectory /var/cache/tor\x1b[0m", "colour codes"),
        ("PidFile /run/tor\u{200b}/pid", "invisible"),
        ("TestingTorNetwork 1", "DirAuthority"),
        ("FallbackDir 127.0.0.1 orport=1 id=abc", "40 hex digits"),
        ("HiddenServiceDir /empty", "no port"),
        ("HiddenServiceDir /empty/", "already used"),
        ("HiddenServiceDir", "no value"),
        ("HiddenServicePort 80 127.0.0.256", "is not PORT"),
        ("HiddenServicePort 80 127.0.0.1 8080", "follows the target"),
        ("HiddenServicePort 80\u{a0}8080", "no-break space"),
        ("HiddenServiceNumIntroductionPoints 21", "3 to 20"),
    ];
    let (config, report) = load(lines.map(|(line, _)| line).join("\n"));
    let errors = report.errors();
    assert_eq!((config, errors.len()), (None, lines.len()), "{errors:#?}");
    for ((error, (_, cause)), number) in errors.iter().zip(lines).zip(1..) {
        assert!(
            error.contains(&format!("torrc line {number}: ")) && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn a_huge_file_is_refused_in_a_few_lines() {
    let errors = load("SocksPort auto\n".repeat(20_001)).1.errors();
    assert!(matches!(&errors[..], [only] if only.contains("line 20001: there are over")));
    let errors = load("Lorem ipsum\n".repeat(150)).1.errors();
    assert_eq!(errors[100..], ["Further mistakes, not listed: 50."]);
}

#[test]
fn post_quantum_options_that_contradict_each_other_are_refused() {
    let errors = load("PostQuantum 0\nPostQuantumRelays 1").1.errors();
    assert!(errors.concat().contains("remove one of the two"), "{errors:?}");
}

#[test]
fn the_packaged_torrc_is_valid_with_and_without_its_example() {
    let torrc = include_str!("../../../packaging/torrc");
    assert!(accepted(torrc).services.is_empty());
    assert_eq!(accepted(torrc.replace("#Hidden", "Hidden")).services.len(), 1);
}
