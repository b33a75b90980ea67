//! The probe on stock relays, with each step of a visit broken in turn.

use std::fs::{self, DirBuilder};
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::process::Command;
use std::time::{Duration, SystemTime};

use data_encoding::BASE32_NOPAD;
use rustix::process::{Pid, Signal, kill_process};
use safelog::DisplayRedacted;
use serde_json::Value;
use tearless_lab::{Daemon, Endpoint, Ports, Scratch, Server, Visitor, onion_address, quote, web};
use tearless_proto::onion::{BlindedSecret, ClientKey, MAX_EFFORT, PowParams, Seed};
use tor_hscrypto::pk::{HsIdKey, HsIdKeypair};
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

use super::{each, finish, json, tearless};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::proxy::Proxy;
use crate::harness::{Observer, Running, Scene, UNHOSTED, eventually, host};

/// A probe whose torrc is `network` and `lines`, and whose user has `home`.
fn probe(home: &Scratch, network: &str, lines: &str, arguments: &str) -> Command {
    assert!(network.contains("DirAuthority "));
    fs::write(home.path().join("torrc"), format!("{network}\n{lines}")).unwrap();
    let mut command = tearless(&format!("probe -f torrc --defaults-torrc /dev/null {arguments}"));
    command.current_dir(home.path()).env("XDG_STATE_HOME", home.path());
    command
}

/// A service, and a user who probes it. Nothing listens behind its port 82.
struct Site {
    service: Option<Daemon>,
    address: String,
    home: Scratch,
    _backend: Server,
    scene: Scene,
}

impl Site {
    fn start(scene: Scene) -> Self {
        Self::start_with(scene, Stock, &[])
    }

    fn start_with(scene: Scene, program: Implementation, options: &[&str]) -> Self {
        let backend = web::serve(Endpoint::Tcp(0), "hello").unwrap();
        let ports = [(80, backend.endpoint()), (82, &Endpoint::Tcp(9))];
        let mut lines = host(&scene.path("keys"), &ports);
        lines.extend(options.iter().map(|option| option.to_string()));
        lines.push(format!("PidFile {}", quote(&scene.path("pid"))));
        let service = Some(scene.daemon(program, "service", &lines));
        let address = onion_address(&scene.path("keys")).unwrap();
        let home = Scratch::new().unwrap();
        Self { service, address, home, _backend: backend, scene }
    }

    fn probe(&self, lines: &str, rest: &str) -> Command {
        let arguments = format!("--timeout 150 {}{rest}", self.address);
        probe(&self.home, self.scene.network.torrc(), lines, &arguments)
    }

    /// Stops the service's process, whose links stay open.
    fn freeze(&self) {
        let pid = fs::read_to_string(self.scene.path("pid")).unwrap().trim().parse().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), Signal::STOP).unwrap();
    }

    /// The page that `--html page.html` has written.
    fn page(&self) -> String {
        let page = fs::read_to_string(self.home.path().join("page.html")).unwrap();
        assert!(
            ["<script", "src=", "href=", "url(", "@import"].iter().all(|it| !page.contains(it))
        );
        page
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

    let offer = &report["offer"];
    assert!(offer["suggested_effort"].is_null() && offer["passes"] == false, "{offer}");
    assert!(offer["post_quantum"] == false && offer["private"] == false, "{offer}");
    let best = offer["ciphers"][0].as_str().unwrap();
    assert_eq!(report["visits"][0]["protection"], format!("hs-ntor/{best}"));

    let [text, _] = finish(&mut site.probe("", " --slow 0 --html page.html"), 1);
    let page = site.page();
    assert!(page.contains("WARNING") && steps.iter().all(|step| page.contains(step)), "{page}");
    assert!(text.starts_with("WARNING: ") && text.contains('█'), "{text}");
    assert_fails_at(&json(&mut site.probe("", ":81"), 2), "stream", "the stream ended");

    let [text, _] = finish(&mut site.probe("", ":82"), 2);
    // tor gives a visitor no reason, so the advice has to name both causes.
    assert!(text.contains("opening the stream") && text.contains("server behind it"), "{text}");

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
    let report = json(&mut site.probe(&format!("ClientOnionAuthDir {}", quote(&private)), ""), 0);
    assert_eq!(report["offer"]["private"], true);
    let [text, warnings] = finish(&mut site.probe("ClientOnionAuthDir /nowhere", ""), 2);
    assert!(text.lines().next().unwrap().contains("descriptor") && text.contains("key"), "{text}");
    assert!(warnings.contains("is not there"), "{warnings}");
}

#[test]
fn it_shows_our_defences_and_ciphers_and_says_that_a_frozen_service_does_not_answer() {
    let site = Site::start_with(Scene::shared(), Ours, &["HiddenServiceOnionPass pow"]);
    site.wait_until_reachable("");
    // What the service offers does not depend on what the probe takes.
    for (lines, used) in [("", "hs-ntor+ML-KEM/CGO-256"), ("PostQuantum 0", "hs-ntor/CGO")] {
        let report = json(&mut site.probe(lines, ""), 0);
        let offer = &report["offer"];
        assert!(offer["suggested_effort"].is_u64() && offer["passes"] == true, "{offer}");
        assert!(offer["post_quantum"] == true && offer["congestion_control"] == true, "{offer}");
        assert_eq!(offer["ciphers"], serde_json::json!(["CGO-256", "CGO", "tor1"]));
        assert_eq!(report["visits"][0]["protection"], used);
    }
    let [text, _] = finish(&mut site.probe("", ":81"), 2);
    assert!(text.contains("has a HiddenServicePort for this port"), "{text}");
    let [text, _] = finish(&mut site.probe("", ":82"), 2);
    assert!(text.contains("Start that server") && text.contains("Onion Pass"), "{text}");

    site.freeze();
    let network = site.scene.network.torrc();
    let arguments = format!("--timeout 20 --html page.html {}", site.address);
    let report = once_it_gets_as_far_as(&mut probe(&site.home, network, "", &arguments), |visit| {
        visit["setbacks"].as_array().is_some_and(|all| all.iter().any(|it| it["step"] == "answer"))
    });
    assert_fails_at(&report, "answer", "did not come");
    let page = site.page();
    assert!(page.contains("The service does not answer") && page.contains("In vain"), "{page}");
}

/// The report of a probe with a short time limit, which a busy machine may need several tries at.
fn once_it_gets_as_far_as(command: &mut Command, is_far: impl Fn(&Value) -> bool) -> Value {
    command.arg("--json");
    let mut report = Value::Null;
    eventually(|| {
        report = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        eprintln!("{report}");
        is_far(&report["visits"][0])
    });
    report
}

#[test]
fn it_blames_work_that_it_cannot_do_in_time_and_the_loss_of_its_own_connection() {
    let site = Site::start(Scene::shared());
    site.wait_until_reachable("");
    let network = site.scene.network.torrc();

    // No flood that a test can afford makes a service ask for this much.
    let observer = Observer::join(&site.scene);
    let period = observer.view.time_period();
    let mut descriptor = observer.descriptors(&site.address, period).remove(0);
    let now = SystemTime::now();
    let expires = now + Duration::from_secs(3600);
    descriptor.defences.pow =
        Some(PowParams { seed: Seed([1; 32]), suggested_effort: MAX_EFFORT, expires });
    let rng = &mut tearless_host::key_rng();
    let identity = HsIdKeypair::from(ExpandedKeypair::from(&Keypair::generate(rng)));
    let keys = BlindedSecret::new(&identity, period, rng).unwrap();
    let text = descriptor.encode(&keys, now, rng).unwrap();
    let poster = Visitor::join(&site.scene.network, site.scene.path("poster")).unwrap();
    let everywhere = observer.view.relays().map(|relay| *relay.identity()).collect();
    poster.block_on(poster.network().post_descriptor(&text, None, everywhere)).unwrap();

    let address = HsIdKey::from(&identity).id().display_unredacted().to_string();
    let mut hasty = probe(&site.home, network, "NumCPUs 1", &format!("--timeout 8 {address}"));
    // With luck, any proof is done in time.
    let report = once_it_gets_as_far_as(&mut hasty, |visit| {
        let steps = visit["steps"].as_array().map(|_| each(&visit["steps"], "name"));
        let steps = steps.unwrap_or_default();
        ["Fetch descriptor", "Establish rendezvous"].iter().all(|step| steps.contains(step))
            && !steps.contains(&"Proof of work")
    });
    assert_fails_at(&report, "work", "more work");
    assert_eq!(report["offer"]["suggested_effort"], MAX_EFFORT);

    let proxy = Proxy::new(Ipv4Addr::LOCALHOST);
    let handler = proxy.handler();
    let uplink = Server::start(Endpoint::Tcp(0), move |socket| handler(socket.into())).unwrap();
    let lines = format!("Socks5Proxy {}", uplink.endpoint());
    let arguments = format!("--timeout 15 --count 100 {}", site.address);
    let mut command = probe(&site.home, network, &lines, &arguments);
    let start = |command: &mut Command| Running::start(&site.scene, "probe", command);
    let mut running = start(&mut command);
    eventually(|| {
        if running.succeeded().is_some() {
            running = start(&mut command);
        }
        running.output().contains(" connected in ")
    });
    drop(uplink);
    proxy.hang_up();
    running.wait_for(|said| said.find("while setting up the rendezvous: no relay can be dialled"));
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
        ("", "--html /dev/null/page *", "give --html a file"),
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
