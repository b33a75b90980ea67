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

const ALL_CLASSES: [&str; 4] = ["pass", "returning", "stock", "work"];

#[track_caller]
fn number(report: &Value, pointer: &str) -> f64 {
    let found = report.pointer(pointer).and_then(Value::as_f64);
    found.unwrap_or_else(|| panic!("{pointer} is no number in {report}"))
}

#[track_caller]
fn assert_each_is_served(visitors: &Value, classes: &[&str]) {
    assert_eq!(Vec::from_iter(visitors.as_object().unwrap().keys()), classes, "{visitors}");
    for class in classes.iter().map(|class| &visitors[class]) {
        assert!(class["tried"] == 50 && number(class, "/served") > 0.0, "{visitors}");
    }
}

/// The JSON and the plot of a flood in which some of each of `classes` got in.
fn report(flags: &str, classes: &[&str]) -> (Value, String) {
    let (output, directory) = run(&format!("lab flood --json --stock-clients 2 {flags}"), None);
    let report: Value = serde_json::from_str(&shown(output)).unwrap();
    assert_each_is_served(&report["visitors"], classes);
    for field in [
        "/offered_per_s",
        "/delivered_per_s",
        "/calm_median_ms",
        "/service/cpu_us_per_request",
        "/service/peak_rss_mib",
        "/lab/busy_percent",
    ] {
        assert!(number(&report, field) > 0.0, "{field} in {report}");
    }
    let svg = fs::read_to_string(directory.path().join("flood.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.matches("<circle").count() >= classes.len());
    assert!(classes.iter().all(|class| svg.lines().any(|line| line == *class)), "{svg}");
    (report, svg)
}

#[test]
fn bad_proofs_are_refused_and_every_class_is_counted() {
    let (report, _) =
        report("--kind bad-proof --rate 1000 --seconds 5 --wait-for-raise 0", &ALL_CLASSES);
    assert!(number(&report, "/status/services/0/requests/forged") > 1000.0, "{report}");
}

#[test]
fn a_hoard_is_bought_and_spent_and_its_copies_are_refused() {
    let flags = "--kind hoarded-pass --hoard 300 --rate 100 --seconds 5 --wait-for-raise 0";
    let (report, _) = report(flags, &ALL_CLASSES);
    assert!(number(&report, "/hoard_ran_out_s") >= 3.0, "{report}");
    let counted = |name| number(&report, &format!("/status/services/0/{name}"));
    let bought_by_visitors = counted("passes/issued") - 300.0;
    assert!(bought_by_visitors > 0.0, "{report}");
    assert!(counted("passes/redeemed") > bought_by_visitors, "{report}");
    assert!(counted("passes/redeemed") <= counted("passes/issued"), "{report}");
    assert!(counted("requests/replayed") > 0.0, "{report}");
}

#[test]
fn a_stock_service_takes_paid_requests_and_has_no_pass_holders() {
    let flags = "--service tor --kind paid --cores 0.1 --seconds 5 --wait-for-raise 0";
    let (report, _) = report(flags, &["returning", "stock", "work"]);
    assert!(report["status"].is_null() && report["passes_spent"].is_null(), "{report}");
}

#[test]
fn under_the_public_rules_a_slow_narrow_link_and_a_stall_show_in_the_report() {
    let flags = "--public-rules --delay-ms 40 --uplink-kbit 2000 --downlink-kbit 8000 --stall 3 \
                 --rate 20 --seconds 10 --wait-for-raise 0";
    let (report, svg) = report(flags, &ALL_CLASSES);
    for class in ALL_CLASSES {
        // A request and its reply cross seven links each.
        let calm = number(&report, &format!("/visitors/{class}/calm_median_ms"));
        assert!(calm >= 14.0 * 40.0, "{report}");
    }
    // At 2,000 kbit/s the 200 kB take 800 ms more.
    assert!(number(&report, "/open_circuit/calm_ms") >= 14.0 * 40.0 + 800.0, "{report}");
    assert!(number(&report, "/recovery_s") < 30.0, "{report}");

    assert!(report["stall"]["seconds"] == 3.0 && svg.contains("link stalled"), "{report}");
    assert_each_is_served(&report["stall"]["visitors"], &ALL_CLASSES);
    let launched = number(&report, "/status/services/0/requests/launched");
    assert!(launched > 400.0, "the flood did not reach the service: {report}");
}

#[test]
fn a_flood_that_cannot_be_made_is_refused_before_anything_starts() {
    for (flags, cause) in [
        ("--rate 0", "rate must be"),
        ("--seconds 100000", "900 seconds"),
        ("--kind paid --cores NaN", "at most 1 core"),
        ("--kind hoarded-pass --defence off", "passes to hoard"),
        ("--service tor", "TEARLESS_TOR"),
        ("--public-rules", "the guards are stock tor"),
        ("--delay-ms 201", "0..=200"),
        ("--uplink-kbit 1", "64..="),
        ("--stall 901", "900 seconds"),
        ("--stock-clients 0", "1 to 50 clients"),
        ("--target example.onion", "unexpected argument"),
    ] {
        let (output, _) = run(&format!("lab flood {flags}"), Some("/no/tor"));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(cause), "{flags}: {message}");
    }
}

#[test]
fn the_demo_needs_no_tor_to_show_that_passes_let_visitors_in() {
    let shown = shown(run("demo", Some("/no/tor")).0);
    let lines = shown.lines().skip_while(|line| !line.contains("defence off"));
    let rows = lines.filter_map(|row| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [class, "20", served, ..] => Some((class, served.parse::<u32>().unwrap())),
        _ => None,
    });
    let [("work", undefended), ("pass", pass), ("work", _)] = Vec::from_iter(rows)[..] else {
        panic!("{shown}");
    };
    assert!(undefended < 20, "the flood shut nobody out: {shown}");
    assert!(pass > undefended, "passes did not help: {shown}");
}
