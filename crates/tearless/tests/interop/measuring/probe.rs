//! The probe, against a stock service on stock relays.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::process::Command;

use data_encoding::BASE32_NOPAD;
use serde_json::Value;
use tearless_lab::{Daemon, Endpoint, Ports, Scratch, Server, onion_address, quote, web};
use tearless_proto::onion::ClientKey;

use super::{each, finish, json, tearless};
use crate::harness::Implementation::Stock;
use crate::harness::{Scene, UNHOSTED, eventually, host};

/// A probe whose torrc is `network` and `lines`, and whose user has `home`.
fn probe(home: &Scratch, network: &str, lines: &str, arguments: &str) -> Command {
    assert!(network.contains("DirAuthority "));
    fs::write(home.path().join("torrc"), format!("{network}\n{lines}")).unwrap();
    let mut command = tearless(&format!("probe -f torrc --defaults-torrc /dev/null {arguments}"));
    command.current_dir(home.path()).env("XDG_STATE_HOME", home.path());
    command
}

/// A stock service, and a user who probes it.
struct Site {
    service: Option<Daemon>,
    address: String,
    home: Scratch,
    _backend: Server,
    scene: Scene,
}

impl Site {
    fn start(scene: Scene) -> Self {
        let backend = web::serve(Endpoint::Tcp(0), "hello").unwrap();
        let lines = host(&scene.path("keys"), &[(80, backend.endpoint())]);
        let service = Some(scene.daemon(Stock, "service", &lines));
        let address = onion_address(&scene.path("keys")).unwrap();
        let home = Scratch::new().unwrap();
        Self { service, address, home, _backend: backend, scene }
    }

    fn probe(&self, lines: &str, rest: &str) -> Command {
        let arguments = format!("--timeout 150 {}{rest}", self.address);
        probe(&self.home, self.scene.network.torrc(), lines, &arguments)
    }

    fn wait_until_reachable(&self, lines: &str) {
        eventually(|| self.probe(lines, "").output().unwrap().status.success());
    }
}

#[track_caller]
fn assert_fails_at(report: &Value, step: &str, reason: &str) {
    let failure = &report["visits"][0]["failure"];
    assert!(report["status"] == "critical" && failure["step"] == step, "{report}");
    assert!(failure["reason"].as_str().unwrap().contains(reason), "{report}");
}

#[test]
fn it_shows_each_step_of_a_visit_or_the_one_that_failed() {
    let mut site = Site::start(Scene::shared());
    site.wait_until_reachable("");

    // A daemon's torrc will do, although its services' files are not the probe's to read.
    let daemons = "DataDirectory /nowhere\nHiddenServiceDir /dev/null/keys\n";
    let report = json(&mut site.probe(daemons, " --count 3 --interval 0"), 0);
    let steps = [
        "Fetch descriptor",
        "Open rendezvous circuit",
        "Establish rendezvous",
        "Open introduction circuit",
        "Introduce",
        "Wait for the service",
        "Open stream",
    ];
    assert_eq!(each(&report["statistics"], "name"), [&steps[..], &["Total"]].concat());
    assert_eq!(report["statistics"][steps.len()]["count"], 3);
    for visit in report["visits"].as_array().unwrap() {
        assert_eq!(each(&visit["steps"], "name"), steps);
        let last = &visit["steps"][steps.len() - 1];
        let end = last["start"].as_f64().unwrap() + last["took"].as_f64().unwrap();
        assert!(0.0 < end && end <= visit["took"].as_f64().unwrap() + 1e-5, "{visit}");
    }
    let kept: Vec<_> = fs::read_dir(site.home.path().join("tearless/probe")).unwrap().collect();
    assert!(
        kept.len() == 1 && kept[0].as_ref().unwrap().path().join("tearless-guards.json").exists()
    );

    let [text, _] = finish(&mut site.probe("", " --slow 0"), 1);
    assert!(text.starts_with("WARNING: ") && text.contains('█'), "{text}");
    assert_fails_at(&json(&mut site.probe("", ":81"), 2), "stream", "the stream ended");

    let network = site.scene.network.torrc();
    let unhosted = json(&mut probe(&site.home, network, "", &format!("-t 150 {UNHOSTED}")), 2);
    assert_fails_at(&unhosted, "descriptor", "no directory has");

    site.service = None;
    let stopped = json(&mut site.probe("", ""), 2);
    assert_fails_at(&stopped, "introduction", "introduction point");
    assert_eq!(stopped["visits"][0]["steps"][0]["name"], steps[0]);
    let setbacks = stopped["visits"][0]["setbacks"].as_array().unwrap();
    let refused = setbacks.iter().find(|setback| setback["step"] == "introduction").unwrap();
    // The waterfall is that of one attempt, and not of all those that followed it.
    let shown = stopped["visits"][0]["steps"].as_array().unwrap();
    if setbacks.iter().all(|setback| setback["step"] != "answer") {
        let end = |step: &Value| step["start"].as_f64().unwrap() + step["took"].as_f64().unwrap();
        let by = refused["at"].as_f64().unwrap() + 1e-5;
        assert!(shown.iter().all(|step| end(step) <= by), "{stopped}");
    }
}

#[test]
fn it_reaches_a_private_service_only_with_the_torrcs_key() {
    let scene = Scene::shared();
    let key = ClientKey::generate(&mut rand::rng());
    let [public, private] = ["keys/authorized_clients", "mine"].map(|name| scene.path(name));
    let line = |bytes: &[u8]| format!("descriptor:x25519:{}\n", BASE32_NOPAD.encode(bytes));
    for directory in [&public, &private] {
        DirBuilder::new().recursive(true).mode(0o700).create(directory).unwrap();
    }
    fs::write(public.join("me.auth"), line(key.public().as_bytes())).unwrap();
    let site = Site::start(scene);
    let name = site.address.trim_end_matches(".onion");
    fs::write(private.join("site.auth_private"), format!("{name}:{}", line(key.as_bytes())))
        .unwrap();

    site.wait_until_reachable(&format!("ClientOnionAuthDir {}", quote(&private)));
    let [text, warnings] = finish(&mut site.probe("ClientOnionAuthDir /nowhere", ""), 2);
    assert!(text.lines().next().unwrap().contains("descriptor") && text.contains("key"), "{text}");
    assert!(warnings.contains("is not there"), "{warnings}");
}

#[test]
fn what_is_not_the_services_fault_exits_with_3() {
    let home = Scratch::new().unwrap();
    let unused = Ports::anywhere(1).unwrap();
    let id = "A".repeat(40);
    let port = unused.first();
    let network = format!(
        "TestingTorNetwork 1\nDirAuthority gone orport={port} v3ident={id} 127.0.0.1:{port} {id}"
    );
    for (lines, arguments, complaint) in [
        ("", "--timeout 0.5 *", "could not join the Tor network"),
        ("UseBridges 1", "*", "UseBridges"),
        ("DisableNetwork 1", "*", "DisableNetwork"),
        ("", "--data-directory /dev/null/probe *", "--data-directory"),
        ("", "example.com", "56 letters"),
        ("", "--count 0 *", "--count"),
        ("", "--timeout NaN *", "number of seconds"),
    ] {
        let mut command = probe(&home, &network, lines, &arguments.replace('*', UNHOSTED));
        let printed = finish(&mut command, 3).concat();
        assert!(printed.contains(complaint), "{printed}");
    }
    let report = json(&mut probe(&home, &network, "UseBridges 1", UNHOSTED), 3);
    assert_eq!(report["status"], "unknown");
}
