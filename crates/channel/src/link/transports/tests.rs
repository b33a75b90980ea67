//! Transports that are shell scripts, and the fuzzing harness for what a transport writes.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::{Harness, Input, TempDir};

use super::*;

const OFFER: &str = "echo VERSION 1; echo CMETHOD a socks5 127.0.0.1:1; echo CMETHODS DONE";

struct Bench {
    programs: Programs,
    launch: Launch,
    events: EventBus,
    offline: watch::Sender<bool>,
    directory: TempDir,
}

impl Bench {
    /// The script runs in a directory of its own.
    fn new(script: &str) -> Self {
        let directory = tearless_fuzz::scratch();
        let launch = Launch {
            program: "/bin/sh".into(),
            arguments: vec!["-c".into(), format!("cd \"$TOR_PT_STATE_LOCATION\"; {script}")],
            names: vec!["a".into(), "b".into()],
            state_directory: directory.path().into(),
            proxy: None,
            outbound: OutboundAddresses::default(),
        };
        let offline = watch::Sender::new(false);
        Self {
            programs: Programs::default(),
            launch,
            events: EventBus::default(),
            offline,
            directory,
        }
    }

    async fn port_of(&self, name: &str) -> Result<u16, &'static str> {
        let found = self.programs.find(&self.launch, name, &self.events, &self.offline).await;
        found.map(|method| method.address.port())
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.directory.path().join(file)).unwrap()
    }
}

#[tokio::test]
async fn a_program_gets_tors_environment_and_is_dead_once_it_is_not_needed() {
    let script = "env | grep ^TOR_PT_ | grep -v STATE | LC_ALL=C sort >env; echo $$ >pid; \
                  echo VERSION 1; echo PROXY DONE; echo CMETHOD a socks5 127.0.0.1:1; \
                  echo CMETHOD-ERROR b no; echo CMETHODS DONE; exec sleep 1000";
    let mut bench = Bench::new(script);
    bench.launch.proxy = Some(Secret::new("socks4a://192.0.2.1:1"));
    bench.launch.outbound =
        OutboundAddresses { ipv4: "192.0.2.2".parse().ok(), ipv6: "2001:db8::2".parse().ok() };
    assert_eq!(bench.port_of("a").await, Ok(1));
    assert_eq!(bench.port_of("b").await, Err("is not offered by its program"));
    let expected = [
        "TOR_PT_CLIENT_TRANSPORTS=a,b",
        "TOR_PT_EXIT_ON_STDIN_CLOSE=1",
        "TOR_PT_MANAGED_TRANSPORT_VER=1",
        "TOR_PT_OUTBOUND_BIND_ADDRESS_V4=192.0.2.2",
        "TOR_PT_OUTBOUND_BIND_ADDRESS_V6=[2001:db8::2]",
        "TOR_PT_PROXY=socks4a://192.0.2.1:1",
    ];
    assert_eq!(Vec::from_iter(bench.read("env").lines()), expected);

    let is_alive = || {
        let mut probe = Command::new("/bin/sh");
        probe.arg("-c").arg(format!("kill -0 {}", bench.read("pid")));
        probe.output().unwrap().status.success()
    };
    bench.programs.retain(|_| true);
    assert!(is_alive());
    bench.programs.retain(|_| false);
    assert!(!is_alive());
    bench.offline.send_replace(true);
    assert!(bench.port_of("a").await.is_err() && !is_alive());
}

#[tokio::test]
async fn a_program_that_is_missing_or_does_not_confirm_the_proxy_is_not_used() {
    let mut bench = Bench::new(&format!("{OFFER}; exec sleep 1000"));
    assert_eq!(bench.port_of("a").await, Ok(1));
    bench.launch.proxy = Some(Secret::new("socks4a://192.0.2.1:1"));
    assert_eq!(bench.port_of("a").await, Err("is not running"));
    bench.launch.proxy = None;
    bench.launch.program = "sh".into();
    assert_eq!(bench.port_of("a").await, Err("is not running"), "PATH was searched");
}

#[tokio::test]
async fn a_program_that_dies_is_started_again_and_its_messages_are_passed_on() {
    let second = OFFER.replace(":1;", ":2;");
    let log = r#"printf '%s\n' 'LOG SEVERITY=notice MESSAGE="a\040\"b\"\n"' 'STATUS TYPE=x'"#;
    let script = format!("[ -e ran ] && {{ {second}; exec sleep 1000; }}; : >ran; {OFFER}; {log}");
    let bench = Bench::new(&script);
    let mut events = bench.events.subscribe();
    assert!(bench.programs.start(&bench.launch, &bench.events, &bench.offline).is_some());
    let mut seen = Vec::new();
    while seen.last().is_none_or(|last| last != "a 127.0.0.1:2") {
        let EventKind::Transport(event) = events.recv().await.unwrap().kind else { continue };
        seen.push(match event {
            TransportEvent::Launched { name, address } => format!("{name} {address}"),
            TransportEvent::Log(message) => message.fields[1].1.clone(),
            TransportEvent::Status(message) => message.fields[0].0.clone(),
        });
    }
    assert_eq!(seen, ["a 127.0.0.1:1", "a \"b\"\n", "TYPE", "a 127.0.0.1:2"]);
    assert_eq!(bench.port_of("a").await, Ok(2));
}

#[tokio::test]
async fn no_part_of_an_overlong_line_is_taken_for_a_line() {
    let output = format!("{}PROXY DONE\nnext\r\ncut", "x".repeat(MAX_LINE_BYTES as usize));
    let mut pipe = output.as_bytes();
    assert_eq!(next_line(&mut pipe).await.unwrap(), "next");
    assert_eq!(next_line(&mut pipe).await, None);
}

/// Only a program that confirms its proxy is ever ready, with no more transports than were wanted.
fn check_output(input: Input<'_>) {
    let output = input.text();
    let wanted = ["a".to_owned()];
    let mut setup = Setup::new(&wanted, true);
    for line in output.lines() {
        match setup.take(line) {
            Ok(Some(Message::Ready(methods))) => {
                assert!(methods.len() <= 1 && output.contains("PROXY DONE"));
            }
            Ok(Some(Message::Log { fields, .. } | Message::Status(fields))) => {
                assert!(fields.iter().all(|(key, _)| !key.contains([' ', '"', '=', '\r'])));
            }
            Ok(_) => {}
            Err(fault) => {
                assert!(!fault.contains(['\r', '\x1b']));
                return;
            }
        }
    }
}

const SAMPLE: &str = "VERSION 1\nPROXY DONE\nCMETHOD a socks5 127.0.0.1:1\nCMETHOD a socks4 [::1]:2\n\
    CMETHODS DONE\nLOG SEVERITY=info MESSAGE=\"\\x41\\101\\\\ é\"\nSTATUS A=b C=\"d\"\nENV-ERROR x\n";

pub(in crate::link) const OUTPUT: Harness =
    Harness { check: check_output, seeds: || tearless_fuzz::texts([SAMPLE]) };

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damaged_output_is_survived(place in 0..SAMPLE.len(), byte: u8) {
        let mut output = SAMPLE.as_bytes().to_vec();
        output[place] = byte;
        check_output(Input(&output));
    }
}
