//! The expected replies are those of tor 0.4.9.

use std::fs;
use std::path::PathBuf;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_torrc::controller::{defaults, names};
use tearless_torrc::{Entry, Origin, Report, Snapshot};
use tempfile::TempDir;

use super::*;
use crate::control::syntax::quoted;

struct Rig {
    dir: TempDir,
    torrc: PathBuf,
    config: RunningConfig,
}

impl Rig {
    fn new(defaults: &str, text: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let torrc = dir.path().join("torrc");
        fs::write(torrc.with_extension("defaults"), defaults).unwrap();
        fs::write(&torrc, text).unwrap();
        Self { dir, config: RunningConfig::from_file(&torrc), torrc }
    }

    /// The reply with `|` between its lines. For a change that works, the event's lines instead.
    fn ask(&self, line: impl AsRef<[u8]>) -> String {
        let command = Command::parse(line.as_ref());
        let reply = match command.keyword.as_str() {
            "GETCONF" => get(&command, &self.config),
            "SAVECONF" => save(&command, &self.config),
            _ => match parse_change(&command).and_then(|it| self.config.change(it).map_err(refuse))
            {
                Ok(candidate) => return self.config.commit(candidate).join("|"),
                Err(refusal) => Err(refusal),
            },
        };
        reply.unwrap_or_else(|refusal| refusal).to_string().trim_end().replace("\r\n", "|")
    }

    fn assert_saves_what_it_runs(&self) {
        assert_eq!(self.ask("SAVECONF"), "250 OK");
        let saved = RunningConfig::from_file(&self.torrc);
        assert_eq!(saved.snapshot().changes_since(&self.config.snapshot()), [""; 0]);
        assert_eq!(saved.get(), self.config.get());
    }
}

#[test]
fn getconf_gives_values_in_base_units_and_defaults() {
    let rig = Rig::new(
        "SocksPort 1\nSocksPort 2",
        "MaxCircuitDirtiness 2 minutes\nContactInfo \"a # b\"\nBandwidthRate 1 MB\n\
         HiddenServiceDir /s\nHiddenServicePort 80 8080",
    );
    for (keys, reply) in [
        ("", "250 OK"),
        ("maxcircuitdirtiness", "250 MaxCircuitDirtiness=120"),
        ("CONTACTINFO log", "250-ContactInfo=\"a # b\"|250 Log"),
        ("bandwidthrate bandwidthburst", "250-BandwidthRate=1048576|250 BandwidthBurst=1073741824"),
        ("SocksPortLines __SocksPort", "250-SocksPort=1|250-SocksPort=2|250 __SocksPort"),
        ("orport exitrelay usebridges", "250-ORPort|250-ExitRelay=auto|250 UseBridges=0"),
        ("__owningcontrollerprocess", "250 __OwningControllerProcess"),
        ("hiddenserviceoptions", "250-HiddenServiceDir=/s|250 HiddenServicePort=80 8080"),
        ("hiddenserviceport", "250 HiddenServicePort=80 8080"),
        (
            "a log b",
            "552-Unrecognized configuration key \"a\"|552 Unrecognized configuration key \"b\"",
        ),
    ] {
        assert_eq!(rig.ask(format!("GETCONF {keys}")), reply);
    }
}

#[test]
fn every_listed_option_answers_and_no_default_is_a_change() {
    let rig = Rig::new("", "");
    for line in names() {
        let name = line.split(' ').next().unwrap();
        let reply = rig.ask(format!("GETCONF {}", name.to_lowercase()));
        assert!(reply.starts_with(&format!("250 {}", name.trim_end_matches("Lines"))), "{reply}");
    }
    let stated = Rig::new("", &defaults().join("\n"));
    assert_eq!(stated.config.snapshot().changes_since(&rig.config.snapshot()), [""; 0]);
    // Stating tor's gigabyte a second makes a limit of it.
    let stated = tearless_torrc::Config { bandwidth: None, ..(*stated.config.get()).clone() };
    assert_eq!(stated, *rig.config.get());
}

#[test]
fn a_bare_key_is_zero_to_setconf_and_the_default_to_resetconf() {
    let rig = Rig::new("", "__OwningControllerProcess 7 launcher\nSocksPort 1");
    assert_eq!(rig.config.get().options.owning_process, Some(7));
    for (command, event) in [
        ("SETCONF MaxCircuitDirtiness", "MaxCircuitDirtiness=10"),
        ("RESETCONF maxcircuitdirtiness", "MaxCircuitDirtiness=600"),
        (
            "SETCONF SocksPort=2 socksport=\"3 IsolateDestAddr\"",
            "SocksPort=2|SocksPort=3 IsolateDestAddr",
        ),
        (
            "SETCONF HiddenServiceDir=/s HiddenServicePort=22",
            "HiddenServiceDir=/s|HiddenServicePort=22",
        ),
        ("RESETCONF HiddenServiceOptions", "HiddenServiceOptions"),
        ("RESETCONF __OwningControllerProcess", "__OwningControllerProcess"),
        ("SETCONF", ""),
    ] {
        assert_eq!(rig.ask(command), event);
    }
    assert_eq!(rig.config.get().options.owning_process, None);
}

#[test]
fn a_refused_command_changes_nothing() {
    let rig = Rig::new("", "");
    let before = rig.config.get();
    for (arguments, reply) in [
        ("foo=1", "552 Unrecognized option: Unknown option 'foo'.  Failing."),
        ("%include=/dev/null", "552 "),
        ("SocksTimeout=x", "513 Unacceptable option value: "),
        ("UseBridges=1", "513 "),
        ("HiddenServicePort=23", "513 "),
        ("ControlPort=0.0.0.0:9051", "513 "),
        ("DataDirectory=/elsewhere", "553 Transition not allowed: "),
        ("ContactInfo=\"open", "512 Bad arguments to SETCONF"),
        ("ContactInfo=\"a\"b", "512 "),
        ("ContactInfo=a\0b", "512 "),
    ] {
        let answer = rig.ask(format!("SETCONF SafeSocks=1 {arguments}"));
        assert!(answer.starts_with(reply), "{answer}");
        assert_eq!(rig.config.get(), before);
    }
}

#[test]
fn saveconf_keeps_the_written_torrc_and_overrides_the_defaults_file() {
    let written = "# mine\nHiddenServiceDir /s\nHiddenServicePort 80\n+SocksPort 2";
    let rig = Rig::new("SocksPort 1\nSafeSocks 1\nCookieAuthentication 1", written);
    rig.ask("RESETCONF SafeSocks");
    rig.assert_saves_what_it_runs();
    rig.assert_saves_what_it_runs();
    let copy = |n| fs::read_to_string(rig.dir.path().join(format!("torrc.orig.{n}"))).ok();
    assert_eq!([copy(1), copy(2)], [Some(written.into()), None]);

    rig.ask("SETCONF __OwningControllerProcess=7");
    let lines = "HiddenServiceDir /s|HiddenServicePort 80|/SafeSocks|SocksPort 1|SocksPort 2";
    assert_eq!(text(&rig.config).join("|"), lines);
}

#[test]
fn saveconf_drops_an_include_only_when_forced() {
    let rig = Rig::new("", "%include /dev/null");
    assert_eq!(rig.ask("SAVECONF"), "551 Unable to write configuration to disk.");
    assert_eq!(fs::read_to_string(&rig.torrc).unwrap(), "%include /dev/null");
    assert_eq!(rig.ask("SAVECONF FORCE"), "250 OK");
    assert!(rig.config.can_save());
}

#[test]
fn a_value_cannot_add_a_line_to_a_reply_or_the_torrc() {
    let rig = Rig::new("", "");
    rig.ask(r#"SETCONF ContactInfo="x\r\n250 OK\nSafeSocks 1""#);
    assert_eq!(rig.ask("GETCONF ContactInfo"), r#"250 ContactInfo="x\r\n250 OK\nSafeSocks 1""#);
    rig.assert_saves_what_it_runs();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_survives_the_torrc(value in prop_oneof![
        vec(1..=255u8, 1..12),
        vec(prop::sample::select(&b" \"\\#a"[..]), 1..5),
    ]) {
        let rig = Rig::new("", "");
        rig.ask(format!("SETCONF BridgePassword={}", quoted(&value)));
        fs::write(&rig.torrc, text(&rig.config).join("\n") + "\nSafeSocks 0").unwrap();
        let read = RunningConfig::from_file(&rig.torrc).snapshot();
        let values: Vec<_> = read.settings.lines("BridgePassword").map(|line| &line.value).collect();
        prop_assert_eq!(values, [&value]);
    }

    #[test]
    fn any_arguments_are_split_or_refused(bytes in vec(prop::sample::select(&b" =\"\\a0\0\xff"[..]), 0..12)) {
        for (key, value) in assignments(&bytes).unwrap_or_default() {
            prop_assert!(!key.contains([' ', '=']) && !value.contains(&0));
        }
    }
}

#[test]
fn no_service_is_given_anothers_port() {
    let rig = Rig::new("", "HiddenServiceDir /public\nHiddenServicePort 80");
    let change =
        "HiddenServiceDir=/public HiddenServicePort=80 HiddenServiceDir=\"\" HiddenServicePort=22";
    assert!(rig.ask(format!("SETCONF {change}")).starts_with("513 "));

    let mut settings = rig.config.snapshot().settings.clone();
    let entry = |(key, value): (&str, &str)| Entry {
        key: key.into(),
        value: value.into(),
        origin: Origin::CommandLine,
    };
    let added = [("+HiddenServiceDir", "/private"), ("HiddenServicePort", "22")].map(entry);
    settings.overlay(added.into(), &mut Report::default());
    assert_eq!(settings.to_torrc(), ["HiddenServiceDir /public", "HiddenServicePort 80"]);
}

#[test]
fn a_password_from_the_command_line_joins_the_torrcs_and_is_not_saved() {
    let hash = |digit: &str| format!("16:{}", digit.repeat(58));
    let written = format!("HashedControlPassword {}", hash("6"));
    let mut settings = Rig::new("", &written).config.snapshot().settings.clone();
    let key = "hashedcontrolpassword".into();
    let value = hash("7").into();
    let report = &mut Report::default();
    settings.overlay(vec![Entry { key, value, origin: Origin::CommandLine }], report);
    assert_eq!(settings.to_torrc(), [written]);
    assert_eq!(Snapshot::new(settings, report).unwrap().config.control.passwords.len(), 2);
}
