//! `tearless lab` and `tearless demo`, as typed.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};
use std::{fs, thread};

use tearless_lab::{Daemon, Scratch};

use crate::harness::Implementation::Stock;
use crate::harness::{PATIENCE, TEARLESS};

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

/// How many processes run on a torrc under `directory`.
fn nodes_in(directory: &Path) -> usize {
    let torrc_under = format!("\0-f\0{}/", directory.display());
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let arguments = processes.flat_map(|entry| fs::read_to_string(entry.path().join("cmdline")));
    arguments.filter(|line| line.contains(&torrc_under) && line.ends_with("/torrc\0")).count()
}

#[track_caller]
fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(200));
    }
}

/// Ends a network that a failed test would leave running.
struct Down<'a>(&'a Path);

impl Drop for Down<'_> {
    fn drop(&mut self) {
        let _ = tearless_lab::down(self.0);
    }
}

#[test]
fn up_leaves_a_usable_network_and_down_ends_it() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path().join("a network");
    let _down = Down(&root);
    let up = ["up", "--tor", "--relays", "5", "--delay-ms", "5", "--json"];
    let report: serde_json::Value = serde_json::from_str(&succeeds(&mut lab(&up, &root))).unwrap();
    assert_eq!(report["nodes"], 8);
    assert_eq!(nodes_in(&root), 8);

    let network = fs::read_to_string(root.join("network.torrc")).unwrap();
    Daemon::start(&Stock.program(), &network, &scratch.path().join("client"), &[]).unwrap();
    assert_fails_naming(&mut lab(&up, &root), "is running");

    succeeds(&mut lab(&["down"], &root));
    assert_eq!(nodes_in(&root), 0);
    let delayed_port = report["base_port"].as_u64().unwrap().try_into().unwrap();
    assert!(TcpListener::bind(("127.0.0.1", delayed_port)).is_ok());
}

#[test]
fn a_start_that_is_killed_leaves_no_node_running() {
    let scratch = Scratch::new().unwrap();
    let _down = Down(scratch.path());
    let mut up = lab(&["up", "--tor", "--relays", "5"], scratch.path()).spawn().unwrap();
    eventually(|| nodes_in(scratch.path()) > 0);
    up.kill().unwrap();
    up.wait().unwrap();
    eventually(|| nodes_in(scratch.path()) == 0);
}

#[test]
fn what_prevents_a_start_is_named() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    assert_fails_naming(&mut lab(&["up"], root), "--tor");
    assert_fails_naming(&mut lab(&["down"], root), "no network");
    assert_fails_naming(lab(&["up", "--tor"], root).env("TEARLESS_TOR", "/no/tor"), "/no/tor");
    assert_fails_naming(lab(&["up", "--tor"], root).env("TEARLESS_TOR", TEARLESS), "not tor");

    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = busy.local_addr().unwrap().port().to_string();
    let mut on_busy_port = lab(&["up", "--tor", "--base-port", &port], root);
    assert_fails_naming(&mut on_busy_port, &format!("port {port}"));
}

#[test]
fn the_demo_fetches_its_page_and_cleans_up() {
    let scratch = Scratch::new().unwrap();
    let shown =
        succeeds(Command::new(TEARLESS).args(["demo", "--tor"]).env("TMPDIR", scratch.path()));
    assert!(shown.contains(".onion/") && shown.contains("Hello from an onion service"), "{shown}");
    assert_eq!(nodes_in(scratch.path()), 0);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}
