//! `tearless lab flood` and the demo's floods, as typed. A flood takes every core, so these are a
//! binary of their own and take turns. They check the reports, and leave speed to real runs.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

use std::fs;
use std::process::{Command, Output};
use std::sync::{Mutex, PoisonError};

use serde_json::Value;
use tempfile::TempDir;

/// Runs in a new directory, and must leave nothing in the temporary one.
fn run(arguments: &str, tor: Option<&str>) -> (Output, TempDir) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let [directory, temporary] = [(); 2].map(|()| TempDir::new().unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_tearless"));
    command.args(arguments.split(' ')).current_dir(&directory).env("TMPDIR", temporary.path());
    let output = command.envs(tor.map(|tor| ("TEARLESS_TOR", tor))).output().unwrap();
    assert_eq!(fs::read_dir(temporary).unwrap().count(), 0);
    (output, directory)
}

fn shown(Output { status, stdout, stderr }: Output) -> String {
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn report(flags: &str, classes: &[&str]) -> Value {
    let (output, directory) = run(&format!("lab flood --json {flags}"), None);
    let report: Value = serde_json::from_str(&shown(output)).unwrap();
    let visitors = report["visitors"].as_object().unwrap();
    assert_eq!(Vec::from_iter(visitors.keys()), classes, "{report}");
    for class in visitors.values() {
        assert!(class["tried"] == 50 && class["served"].as_u64() > Some(0), "{report}");
    }
    for field in [
        "/offered_per_s",
        "/calm_median_ms",
        "/service/cpu_us_per_request",
        "/service/peak_rss_mib",
    ] {
        assert!(report.pointer(field).unwrap().as_f64() > Some(0.0), "{field} in {report}");
    }
    let svg = fs::read_to_string(directory.path().join("flood.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.matches("<circle").count() >= classes.len());
    report
}

#[test]
fn bad_proofs_raise_the_effort_and_every_class_is_counted() {
    let report = report("--kind bad-proof --rate 1000 --seconds 5", &["pass", "stock", "work"]);
    assert!(report["highest_effort"].as_u64() > Some(0), "{report}");
}

#[test]
fn a_hoard_is_bought_and_spent() {
    let flags = "--kind hoarded-pass --hoard 300 --rate 100 --seconds 5 --wait-for-raise 0";
    report(flags, &["pass", "stock", "work"]);
}

#[test]
fn a_stock_service_takes_paid_requests_and_has_no_pass_holders() {
    report(
        "--service tor --kind paid --cores 0.1 --seconds 5 --wait-for-raise 0",
        &["stock", "work"],
    );
}

#[test]
fn a_flood_that_cannot_be_made_is_refused_before_anything_starts() {
    for (flags, cause) in [
        ("--rate 0", "rate must be"),
        ("--seconds 100000", "900 seconds"),
        ("--kind paid --cores NaN", "at most 1 core"),
        ("--kind hoarded-pass --defence off", "passes to hoard"),
        ("--service tor", "TEARLESS_TOR"),
        ("--target example.onion", "unexpected argument"),
    ] {
        let (output, _) = run(&format!("lab flood {flags}"), Some("/no/tor"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{flags}: {message}");
    }
}

#[test]
fn the_demo_floods_without_the_defence_and_then_with_it() {
    let shown = shown(run("demo", Some("/no/tor")).0);
    let rows = shown.lines().skip_while(|line| !line.contains("defence off"));
    let classes = rows.filter_map(|row| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [class, "20", ..] => Some(class),
        _ => None,
    });
    assert_eq!(Vec::from_iter(classes), ["work", "pass", "work"], "{shown}");
}
