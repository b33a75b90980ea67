//! What `tearless status` shows of passes and of a frozen daemon, and `tearless top` in a terminal.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tearless_lab::{Endpoint, onion_address, web};

use super::{start_offline, tearless};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Running, Scene, TEARLESS, eventually, fetch, host, on_a_new_circuit};

const LEAVE_SCREEN: &str = "\x1b[?1049l";

fn status(scene: &Scene, daemon: &str, flags: &[&str]) -> String {
    let arguments = [&["status", "--data-directory", "data"], flags].concat();
    tearless(&scene.path(daemon), &arguments, "").unwrap()
}

#[test]
fn both_sides_see_their_passes_and_a_visitor_names_sites_only_when_asked() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "seen").unwrap();
    let hosting = |keys: &str| host(&scene.path(keys), &[(80, site.endpoint())]);
    let selling = ["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 1"].map(String::from);
    let _service = scene.daemon(Ours, "service", &[hosting("keys"), selling.into()].concat());
    let _stock = scene.daemon(Stock, "stock", &hosting("stock-keys"));
    let buying = ["OnionPass always", "OnionPassBatch 2", "OnionPassWallet disk"].map(String::from);
    let visitor = scene.daemon(Ours, "visitor", &buying);
    let [ours, stock] = ["keys", "stock-keys"].map(|it| onion_address(&scene.path(it)).unwrap());

    assert_eq!(fetch(&visitor.socks(), &stock, 80), "seen");
    let mut report = Value::Null;
    eventually(|| {
        assert_eq!(fetch(&on_a_new_circuit(&visitor.socks()), &ours, 80), "seen");
        report = serde_json::from_str(&status(&scene, "visitor", &["--json", "--sites"])).unwrap();
        report["visitor"]["passes_spent"] != 0
    });
    let sites = &report["visitor"]["sites"];
    assert_eq!(sites[&ours]["post_quantum"], sites[&ours]["connections"]);
    assert!(sites[&ours]["passes_earned"].as_u64() >= Some(2), "{report}");
    assert!(sites[&stock]["post_quantum"] == 0 && sites[&stock]["connections"] != 0, "{report}");
    assert!(status(&scene, "visitor", &["--sites"]).contains(&format!("Visits to {ours}\n")));
    let shown = status(&scene, "visitor", &[]);
    assert!(shown.contains(" post-quantum, ") && shown.contains(" spent, "), "{shown}");
    assert!(!(shown + &status(&scene, "visitor", &["--json"])).contains(".onion"));

    let shown = status(&scene, "service", &[]);
    for text in ["pow, at an effort of ", " of 6000\n", "under 1 h old"] {
        assert!(shown.contains(text), "{shown}");
    }
    assert!(!shown.contains(" 0 of 6000") && !shown.contains("served      0"), "{shown}");
}

#[test]
fn top_follows_a_daemon_that_goes_and_returns_and_always_restores_the_terminal() {
    let scene = Scene::shared();
    let home = scene.path("daemon");
    let start = |lines| start_offline(Ours, &home, lines).unwrap();
    let daemon = start("HiddenServiceDir @/keys\nHiddenServicePort 80 unix:@/nobody");
    let refusal = tearless(&home, &["top", "--data-directory", "data"], "").unwrap_err();
    assert!(refusal.contains("needs a terminal"), "{refusal}");

    let top = |name| {
        let top = format!("sh -c 'echo pid=$$.; exec {TEARLESS:?} top --data-directory data'");
        let line = format!("stty rows 24 cols 80; {top}; echo code=$?.; stty -a");
        let mut terminal = Command::new("script");
        terminal.args(["-qefc", &line, "/dev/null"]).current_dir(&home);
        Running::start(&scene, name, terminal.env("TERM", "xterm").env("SHELL", "/bin/sh"))
    };
    let assert_restored = |top: &Running| {
        eventually(|| top.succeeded().is_some());
        let output = top.output();
        let (_, after) = output.rsplit_once(LEAVE_SCREEN).unwrap();
        assert!(after.contains("code=0.") && after.contains(" icanon"), "{after}");
    };
    // Only what changes is drawn, so a word is found whole where the screen was blank.
    let first = top("first");
    first.wait_for(|screen| screen.find("BACKEND:"));
    daemon.stop().unwrap();
    first.wait_for(|screen| screen.find("--data-directory."));
    let _daemon = start("");
    first.wait_for(|screen| screen.rsplit_once("--data-directory.")?.1.find("Services"));
    first.type_in("q");
    assert_restored(&first);

    let second = top("second");
    let pid = second.wait_for(|screen| {
        screen.find("Services")?;
        screen.split_once("pid=")?.1.split_once('.')?.0.parse().ok().and_then(Pid::from_raw)
    });
    kill_process(pid, Signal::TERM).unwrap();
    assert_restored(&second);
}

#[test]
fn a_frozen_daemon_is_down() {
    let home = tempfile::tempdir().unwrap();
    let _daemon = start_offline(Ours, home.path(), "").unwrap();
    let report = tearless(home.path(), &["status", "--json", "--data-directory", "data"], "");
    let report: Value = serde_json::from_str(&report.unwrap()).unwrap();
    let pid = Pid::from_raw(report["pid"].as_i64().unwrap() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    let mut check = Command::new(TEARLESS);
    check.args(["status", "--check", "--data-directory", "data"]).current_dir(home.path());
    let mut output = None;
    // On a busy machine the signal may take a moment to stop every thread.
    eventually(|| !output.insert(check.output().unwrap()).status.success());
    kill_process(pid, Signal::CONT).unwrap();
    let output = output.unwrap();
    assert_eq!(output.status.code(), Some(4));
    assert!(String::from_utf8(output.stderr).unwrap().contains("frozen"));
    eventually(|| check.output().unwrap().status.success());
}
