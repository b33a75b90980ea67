//! `tearless lab` and `tearless demo`, as typed.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tearless_dir::Purpose;
use tearless_lab::{
    Daemon, Endpoint, NetworkConfig, PrivateNetwork, Scratch, StockTor, Visitor, public_rules,
};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, TEARLESS, eventually};

const GREETING: &str = "Hello from an onion service";

fn lab(arguments: &[&str], directory: &Path) -> Command {
    let mut command = Command::new(TEARLESS);
    command.arg("lab").args(arguments).arg(directory);
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn assert_fails_naming(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains(cause), "{message}");
}

/// How many processes run on a torrc under `directory`, or were left behind in it by `up`.
fn processes_in(directory: &Path) -> usize {
    let torrc_under = format!("\0-f\0{}/", directory.display());
    let belongs = |process: &fs::DirEntry| {
        let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        let is_inside = fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd == directory);
        line.contains(&torrc_under) && line.ends_with("/torrc\0") || is_inside
    };
    fs::read_dir("/proc").unwrap().flatten().filter(belongs).count()
}

/// What Ctrl-C does.
fn interrupt(mut child: Child) {
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert!(!child.wait().unwrap().success());
}

/// How long the node at `port` takes to hang up on what is not TLS.
fn time_to_hang_up(port: u16) -> Duration {
    let mut connection = Endpoint::Tcp(port).connect().unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    let began = Instant::now();
    connection.write_all(b"this is not a ClientHello").unwrap();
    let _reset_or_end = connection.read_to_end(&mut Vec::new());
    began.elapsed()
}

/// Ends a network that a failed test would leave running.
struct Down<'a>(&'a Path);

impl Drop for Down<'_> {
    fn drop(&mut self) {
        let _ = tearless_lab::down(self.0);
    }
}

#[test]
fn up_leaves_a_network_of_ours_and_down_ends_it() {
    up_and_down(&[], Some("/no/tor"), 6, 1);
}

#[test]
fn up_leaves_a_mixed_network_and_down_ends_it() {
    up_and_down(&["--mixed"], None, 8, 9);
}

/// `tor` overrides `TEARLESS_TOR`.
fn up_and_down(kind: &[&str], tor: Option<&str>, nodes: u16, processes: usize) {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path().join("a network");
    let _down = Down(&root);
    let links = ["--delay-ms", "20", "--jitter-ms", "5", "--bandwidth-kbit", "8000"];
    let mut up = lab(&[&["up", "--relays", "5", "--json"], kind, &links].concat(), &root);
    up.envs(tor.map(|tor| ("TEARLESS_TOR", tor)));
    let report: serde_json::Value = serde_json::from_str(&succeeds(&mut up)).unwrap();
    assert_eq!(report["nodes"], nodes);
    assert_eq!(processes_in(&root), processes);
    let base_port: u16 = report["base_port"].as_u64().unwrap().try_into().unwrap();
    for port in (0..nodes).map(|node| base_port + 3 * node) {
        assert!(time_to_hang_up(port) >= Duration::from_millis(20));
    }

    let network = fs::read_to_string(root.join("network.torrc")).unwrap();
    Daemon::start(&Stock.program(), &network, &scratch.path().join("client"), &[]).unwrap();
    assert_fails_naming(&mut up, "is running");

    succeeds(&mut lab(&["down"], &root));
    assert_eq!(processes_in(&root), 0);
    assert!(Endpoint::Tcp(base_port).connect().is_err());
}

#[test]
fn under_the_public_rules_tor_and_ours_each_dial_from_the_address_that_they_are_given() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path().join("network");
    let _down = Down(&root);
    let flags = ["up", "--mixed", "--relays", "5", "--delay-ms", "5", "--public-rules", "--json"];
    let report: serde_json::Value =
        serde_json::from_str(&succeeds(&mut lab(&flags, &root))).unwrap();
    let consensus = fs::read_to_string(root.join("nodes/relay0/cached-microdesc-consensus"));
    let consensus = consensus.unwrap();
    for (name, value) in &public_rules::PARAMS[1..] {
        assert!(consensus.contains(&format!(" {name}={value}")), "{name} is not voted");
    }

    // Without its comment, the torrc leaves the address to the user's own line.
    let network = fs::read_to_string(root.join("network.torrc")).unwrap();
    let (_comment, network) = network.split_once('\n').unwrap();
    for (implementation, host, line) in [
        (Stock, 5, format!("TCPProxy haproxy 127.0.0.5:{}", report["gateway_port"])),
        (Ours, 6, "OutboundBindAddress 127.0.0.6".to_owned()),
    ] {
        let home = scratch.path().join(format!("client{host}"));
        let _client = Daemon::start(&implementation.program(), network, &home, &[line]).unwrap();
        // Nodes listen one port above their proxies.
        let base_port = report["base_port"].as_u64().unwrap();
        let source = u32::from_ne_bytes([127, 0, 0, host]);
        let link_to = |node: u64| format!(":{:04X} {source:08X}:", base_port + 3 * node + 1);
        // One reading of the table can miss a row while other tests open and close sockets.
        eventually(|| {
            let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
            (0..8).any(|node| sockets.contains(&link_to(node)))
        });
    }
}

#[test]
fn stock_guards_take_only_the_first_hop_and_ban_only_the_address_with_two_links() {
    let plan =
        NetworkConfig { relays: 6, public_rules: true, proxied: true, ..NetworkConfig::default() };
    let network =
        PrivateNetwork::start_with_stock_guards(&StockTor::find().unwrap(), &plan).unwrap();
    let consensus = network.consensus().unwrap();
    let homes = Scratch::new().unwrap();
    let config = |name| network.member_config(homes.path().join(name));
    let [alone, first] = ["alone", "first"].map(|name| Visitor::start(config(name)).unwrap());
    let host = config("first").host;
    let second = Visitor::start(tearless_circuits::Config { host, ..config("second") }).unwrap();

    let build = || alone.block_on(alone.network().circuit(Purpose::Rendezvous)).unwrap();
    for circuit in std::iter::repeat_with(build).take(20) {
        let path = circuit.path();
        let names = path.iter().map(|hop| consensus.nickname(&hop.identity().rsa).unwrap());
        assert_eq!(Vec::from_iter(names.map(|name| &name[..5])), ["guard", "relay", "relay"]);
    }

    let guard = build().path()[0].clone();
    let ask = |visitor: &Visitor| {
        visitor.block_on(visitor.network().circuit_through(vec![guard.clone()])).map(drop)
    };
    // A guard answers a banned address with DESTROY.
    let banned = Err(tearless_channel::Error::Destroyed);
    assert_eq!(ask(&second), Ok(()));
    assert_eq!((0..1000).try_for_each(|_| ask(&first)), banned);
    assert_eq!(ask(&second), banned);
    assert_eq!((0..100).try_for_each(|_| ask(&alone)), Ok(()));
}

#[test]
fn a_start_that_is_killed_leaves_no_node_running() {
    let scratch = Scratch::new().unwrap();
    let _down = Down(scratch.path());
    let mut up = lab(&["up", "--tor", "--relays", "5"], scratch.path()).spawn().unwrap();
    eventually(|| processes_in(scratch.path()) > 0);
    up.kill().unwrap();
    up.wait().unwrap();
    eventually(|| processes_in(scratch.path()) == 0);
}

#[test]
fn an_interrupted_start_of_ours_leaves_no_process() {
    let scratch = Scratch::new().unwrap();
    let _down = Down(scratch.path());
    // The delay makes the start last long enough to be interrupted.
    let slow = ["up", "--relays", "5", "--delay-ms", "2000"];
    let up = lab(&slow, scratch.path()).spawn().unwrap();
    eventually(|| processes_in(scratch.path()) > 0);
    interrupt(up);
    eventually(|| processes_in(scratch.path()) == 0);
}

#[test]
fn what_prevents_a_start_is_named() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    assert_fails_naming(&mut lab(&["down"], root), "no network");
    assert_fails_naming(&mut lab(&["up", "--tor", "--mixed"], root), "--mixed");
    assert_fails_naming(&mut lab(&["up", "--resolver", "127.0.0.1:5353"], root), "exits");
    assert_fails_naming(lab(&["up", "--tor"], root).env("TEARLESS_TOR", TEARLESS), "not tor");
    for kind in ["--tor", "--mixed"] {
        assert_fails_naming(lab(&["up", kind], root).env("TEARLESS_TOR", "/no/tor"), "/no/tor");
    }

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = busy.local_addr().unwrap().port().to_string();
    for kind in [&[][..], &["--tor"]] {
        let mut on_busy_port = lab(&[&["up", "--base-port", &port], kind].concat(), root);
        assert_fails_naming(&mut on_busy_port, &format!("port {port}"));
    }
    assert_eq!(processes_in(root), 0);
}

fn demo(arguments: &[&str], temporary: &Path) -> Command {
    let mut command = Command::new(TEARLESS);
    command.args(["demo", "--no-flood"]).args(arguments).env("TMPDIR", temporary);
    command
}

#[track_caller]
fn assert_shows_page_and_circuit(shown: &str, relays: (&str, &str)) {
    assert!(shown.contains(".onion/") && shown.contains(GREETING), "{shown}");
    let rows = shown.lines().skip_while(|line| !line.contains("CIPHER")).skip(1);
    let hops: Vec<_> = (rows.take_while(|row| !row.is_empty()))
        .map(|row| row.split_whitespace().collect::<Vec<_>>())
        .map(|cells| (cells[0], cells[1] != "-", cells[3], cells[4]))
        .collect();
    let relay = |role| (role, true, relays.0, relays.1);
    let service = ("service", false, "hs-ntor+ML-KEM", "CGO-256");
    assert_eq!(hops, [relay("guard"), relay("middle"), relay("rendezvous"), service], "{shown}");
}

fn is_clean(directory: &Path) -> bool {
    processes_in(directory) == 0 && fs::read_dir(directory).unwrap().count() == 0
}

#[test]
fn the_demo_needs_no_tor_and_cleans_up() {
    let scratch = Scratch::new().unwrap();
    let shown = succeeds(demo(&[], scratch.path()).env("TEARLESS_TOR", "/no/tor"));
    assert_shows_page_and_circuit(&shown, ("ntor-v3+ML-KEM", "CGO-256"));
    assert!(is_clean(scratch.path()));
}

#[test]
fn the_demo_on_stock_tor_stays_up_if_asked_and_cleans_up_when_interrupted() {
    let scratch = Scratch::new().unwrap();
    let mut demo = demo(&["--tor", "--keep"], scratch.path());
    let mut running = demo.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(running.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut shown = String::new();
    let curl = lines.find(|line| {
        shown += &format!("{line}\n");
        line.contains("curl ")
    });
    let fetched = curl.map(|line| Command::new("sh").args(["-c", &line]).output());
    interrupt(running);

    assert_shows_page_and_circuit(&shown, ("ntor-v3", "CGO"));
    assert!(String::from_utf8_lossy(&fetched.unwrap().unwrap().stdout).contains(GREETING));
    eventually(|| is_clean(scratch.path()));
}
