//! `tearless status`, `tearless serve` and the `MetricsPort`.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use tearless_daemon::status::Reports;
use tearless_lab::{Endpoint, Ports, onion_address, web};

use super::{Controller, Running, controlled, curl, debian};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, TEARLESS, eventually, fetch, host, on_a_new_circuit};

fn status(scene: &Scene) -> Command {
    let mut tearless = Command::new(TEARLESS);
    tearless.arg("status").env_clear().env("HOME", scene.path(""));
    tearless
}

/// Its exit code, and all that it printed.
fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn status_and_its_event_follow_a_backend_that_comes_and_goes() {
    let scene = Scene::shared();
    let keys = scene.path("keys");
    let late = Endpoint::Unix(scene.path("late"));
    let steady = web::serve(Endpoint::Tcp(0), "steady").unwrap();
    let mut lines = host(&keys, &[(80, &late), (81, steady.endpoint())]);
    // Too long to hold a socket by its plain name.
    lines.push(format!("DataDirectory {}", scene.path(&"d".repeat(110)).display()));
    let (daemon, socket) = controlled(&scene, "daemon", &lines);
    let mut controller = Controller::connect(&socket);
    let address = onion_address(&keys).unwrap();
    controller.ask("SETEVENTS ONION_STATUS");
    let status = |flag: &str| {
        let mut status = status(&scene);
        status.args([flag, "--defaults-torrc", "/dev/null", "-f"]).arg(scene.path("daemon/torrc"));
        status
    };

    let watch = Running::start(&scene, "watch", &mut status("--watch"));
    watch.wait_for(|shown| {
        shown.find(&format!("{address} is degraded\n  because              port 80 cannot"))
    });
    controller.event(&[&format!("{} DEGRADED REASONS=BACKEND SUMMARY=", &address[..56])]);
    assert_eq!(outcome(&mut status("--check")).0, 3);
    let site = web::serve(late, "late").unwrap();
    watch.wait_for(|shown| shown.find(&format!("{address} is reachable")));
    controller.event(&[&format!("{} REACHABLE\n", &address[..56])]);
    assert_eq!(outcome(&mut status("--check")).0, 0);

    drop((site, steady));
    let mut service = Value::Null;
    // The service counts as reachable before the last of its introduction points is up.
    eventually(|| {
        let report: Value = serde_json::from_str(&outcome(&mut status("--json")).1).unwrap();
        service = report["services"][0].clone();
        service["state"] == "down" && service["introduction_points"]["have"] == 3
    });
    assert_eq!(service["problems"][0]["cause"], "backend");
    assert_eq!(service["directories"][0]["want"], 8);
    assert_eq!(outcome(&mut status("--check")).0, 4);

    daemon.stop().unwrap();
    watch.wait_for(|shown| shown.find("the daemon has stopped"));
    let (code, text) = outcome(&mut status("--json"));
    assert!(code == 1 && text.contains("no daemon is running"), "{text}");
}

#[test]
fn serve_prints_an_address_that_works_and_keeps_it() {
    let scene = Scene::shared();
    let port = Ports::anywhere(1).unwrap();
    let torrc = scene.path("network.torrc");
    fs::write(&torrc, scene.network.torrc()).unwrap();
    let serve = |name, hangups, redirection| {
        let mut serve = Command::new("/bin/sh");
        serve.env_clear().env("HOME", scene.path(""));
        serve.args([
            "-c",
            &format!("exec env --{hangups}-signal=HUP \"$0\" serve \"$@\" {redirection}"),
            TEARLESS,
        ]);
        Running::start(&scene, name, serve.arg(port.first().to_string()).arg("-f").arg(&torrc))
    };
    let first = serve("first", "default", "");
    let visitor = scene.daemon(Stock, "visitor", &[]);
    first.wait_for(|said| said.find("The service is down: port 80 cannot reach"));
    assert!(!first.output().contains(".onion"));
    let _site = web::serve(Endpoint::Tcp(port.first()), "served").unwrap();
    let address = first.wait_for_address();
    assert_eq!(fetch(&visitor.socks(), &address, 80), "served");

    let directory = scene.path(&format!(".local/state/tearless/serve/{}", port.first()));
    let (_, report) = outcome(status(&scene).arg("--json").arg("--data-directory").arg(&directory));
    let service = &serde_json::from_str::<Value>(&report).unwrap()["services"][0];
    assert!(service["suggested_effort"].is_u64() && service["passes"].is_object(), "{report}");
    first.signal(Signal::HUP);
    first.finish("");
    let second = serve("second", "ignore", "2>/dev/null");
    eventually(|| {
        Reports::open(&directory).and_then(|mut r| r.receive().map_err(io::Error::other)).is_ok()
    });
    second.signal(Signal::HUP);
    second.wait_for_address();
    assert_eq!(second.output(), address + "\n");
}

fn scrape(endpoint: &Endpoint) -> Result<String, String> {
    match outcome(&mut curl(&format!("http://{endpoint}/metrics"))) {
        (0, page) => Ok(page),
        (_, complaint) => Err(complaint),
    }
}

fn samples(page: &str) -> HashMap<&str, f64> {
    let lines = page.lines().filter(|line| !line.starts_with('#'));
    lines
        .map(|line| line.rsplit_once(' ').unwrap())
        .map(|(n, value)| (n, value.parse().unwrap()))
        .collect()
}

fn families(page: &str) -> BTreeSet<&str> {
    page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect()
}

#[test]
fn metrics_pass_promtool_count_what_happened_and_have_all_of_tors_names() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "counted").unwrap();
    let ports = Ports::anywhere(3).unwrap();
    let [ours, stock, client] = [0, 1, 2].map(|offset| Endpoint::Tcp(ports.first() + offset));
    let lines = |name: &str, port: &Endpoint, last: &str| {
        let mut lines = host(&scene.path(name), &[(80, site.endpoint())]);
        lines.extend([format!("MetricsPort {port}"), last.into()]);
        lines
    };
    let mut selling = lines("keys", &ours, "HiddenServiceOnionPass pow");
    // Passes are earned at the lowest priority, and other tests keep the cores busy. So the visitor
    // buys only two, at the least price.
    selling.push("HiddenServiceOnionPassPrice 1".into());
    let (_service, socket) = controlled(&scene, "service", &selling);
    let _stock = scene.daemon(
        Stock,
        "stock",
        &lines("stock-keys", &stock, "MetricsPortPolicy accept 127.0.0.1"),
    );
    let visitor = scene.daemon(
        Ours,
        "visitor",
        &[
            format!("MetricsPort {client}"),
            "OnionPass always".into(),
            "OnionPassBatch 2".into(),
            "OnionPassWallet disk".into(),
        ],
    );
    let address = onion_address(&scene.path("keys")).unwrap();
    let value = |name: &str, labels: &str| {
        samples(&scrape(&ours).unwrap())
            [&*format!("{name}{{onion=\"{}\"{labels}}}", &address[..56])]
    };
    assert_eq!(value("tor_hs_intro_num_total", ""), 0.0);
    eventually(|| {
        let stranger = on_a_new_circuit(&visitor.socks());
        fetch(&stranger, &address, 80) == "counted"
            && value("tearless_hs_passes_redeemed_total", "") > 0.0
    });
    for (name, labels, least) in [
        ("tor_hs_intro_num_total", "", 2.0),
        ("tor_hs_rdv_num_total", "", 2.0),
        ("tor_hs_intro_established_count", "", 1.0),
        ("tor_hs_app_read_bytes_total", ",port=\"80\"", 100.0),
        ("tor_hs_rend_circ_build_time_bucket", ",le=\"60000.00\"", 2.0),
        ("tearless_hs_passes_issued_total", "", 2.0),
        ("tearless_hs_launched_total", ",lane=\"pass\"", 1.0),
        ("tearless_hs_step_seconds_count", ",step=\"upload\"", 1.0),
    ] {
        eprintln!("waiting for {name}");
        eventually(|| value(name, labels) >= least);
    }

    let [page, tors, visitors] = [&ours, &stock, &client].map(|port| scrape(port).unwrap());
    assert!(samples(&visitors)["tearless_client_step_seconds_count{step=\"answer\"}"] >= 2.0);
    assert!(!visitors.contains(&address[..56]));
    let named = |page| {
        families(page).into_iter().filter(|name| name.starts_with("tor_hs_")).collect::<Vec<_>>()
    };
    assert_eq!(named(&page), named(&tors));
    let manual = include_str!("../../../../../docs/reference/monitoring.md");
    let documented = manual
        .split('`')
        .filter(|word| word.starts_with("tor_hs_") || word.starts_with("tearless_"));
    assert_eq!(families(&page), documented.collect());
    for page in [page, visitors] {
        fs::write(scene.path("page"), page).unwrap();
        let mut promtool = debian(&scene, "promtool");
        promtool.args(["check", "metrics"]).stdin(File::open(scene.path("page")).unwrap());
        assert_eq!(outcome(&mut promtool), (0, String::new()));
    }

    Controller::connect(&socket).ask("SETCONF MetricsPortPolicy=\"accept 127.0.0.2\"");
    assert!(scrape(&ours).is_err());
}
