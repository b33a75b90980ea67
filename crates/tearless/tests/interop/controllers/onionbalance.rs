//! Onionbalance, with Tearless as its frontend and as its instances.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA3_256, digest};
use safelog::DisplayRedacted;
use tearless_daemon::status::{Reports, State};
use tearless_dir::key_file;
use tearless_lab::cluster::{Experiment, Fleet, Frontend};
use tearless_lab::{Endpoint, NetworkConfig, Ports, onion_address, web};
use tearless_proto::onion::Blinded;
use tor_hscrypto::pk::{HsIdKey, HsIdKeypair};
use tor_hscrypto::time::TimePeriod;
use zeroize::Zeroizing;

use super::{Controller, Running, controlled, debian};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, eventually, fetch, host, on_a_new_circuit};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// A key file and its address. Onionbalance gives up on a descriptor whose directories wrap round
/// the end of the hash ring, as most do on so small a ring. This one's are at the start.
fn frontend_key(now: SystemTime) -> (Zeroizing<Vec<u8>>, String) {
    let period = TimePeriod::new(DAY, now, DAY / 2).unwrap();
    loop {
        let secret = key_file::generate_ed25519(&mut rand::rng());
        let keypair = HsIdKeypair::from(key_file::parse_ed25519(&secret).unwrap());
        let address = HsIdKey::from(&keypair).id();
        let blinded = Blinded::new(address, period).unwrap().id;
        let is_at_start = |replica| {
            let numbers = [replica, 24 * 60, period.interval_num()].map(u64::to_be_bytes).concat();
            let place = [&b"store-at-idx"[..], blinded.as_ref(), &numbers].concat();
            digest(&SHA3_256, &place).as_ref()[0] < 6
        };
        if is_at_start(1) && is_at_start(2) {
            return (secret, address.display_unredacted().to_string());
        }
    }
}

/// Writes the frontend's key, and returns its address and the name of its current descriptor.
fn prepare_frontend(scene: &Scene, socket: &Path) -> (String, &'static str) {
    let consensus =
        Controller::connect(socket).ask("GETINFO dir/status-vote/current/consensus-microdesc");
    let valid_after = consensus.lines().find_map(|line| line.strip_prefix("valid-after ")).unwrap();
    let (secret, address) = frontend_key(humantime::parse_rfc3339_weak(valid_after).unwrap());
    fs::write(scene.path("frontend.key"), &secret).unwrap();
    // The current period's descriptor is the first until noon, and the second from then on.
    (address, if valid_after[11..] < *"12" { "first" } else { "second" })
}

/// Runs Onionbalance for the instances whose keys are in `directories`.
fn run_frontend(scene: &Scene, socket: &Path, directories: &[PathBuf]) -> Running {
    let mut config = "services:\n- key: frontend.key\n  instances:\n".to_owned();
    for keys in directories {
        config += &format!("  - address: {}\n", onion_address(keys).unwrap());
    }
    fs::write(scene.path("config.yaml"), config).unwrap();

    // Without the socket it would try whatever has port 9051.
    let mut balance = debian(scene, "onionbalance");
    let unused = Ports::anywhere(1).unwrap();
    balance.args(["--verbosity", "debug", "--port", &unused.first().to_string()]);
    balance.arg("--socket").arg(socket).arg("--config").arg(scene.path("config.yaml"));
    Running::start(scene, "onionbalance", &mut balance)
}

#[test]
fn one_address_is_spread_over_two_instances() {
    let scene = Scene::shared();
    let (_frontend, socket) = controlled(&scene, "frontend", &[]);
    let (address, current) = prepare_frontend(&scene, &socket);
    let _instances = ["one", "two"].map(|name| {
        let site = web::serve(Endpoint::Tcp(0), name).unwrap();
        let keys = scene.path(&format!("{name}-keys"));
        DirBuilder::new().mode(0o700).create(&keys).unwrap();
        fs::write(keys.join("ob_config"), format!("MasterOnionAddress {address}\n")).unwrap();
        let mut lines = host(&keys, &[(80, site.endpoint())]);
        lines.push("HiddenServiceOnionbalanceInstance 1".into());
        let instance = scene.daemon(Ours, name, &lines);
        assert!(instance.log().contains("carry neither proof of work nor Onion Pass"));
        let reports = || Reports::open(&scene.path(name).join("data")).unwrap();
        eventually(|| reports().receive().unwrap().services[0].state == State::Reachable);
        (site, instance)
    });
    let balance = run_frontend(&scene, &socket, &["one-keys", "two-keys"].map(|it| scene.path(it)));
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let uploaded = format!("Successfully uploaded descriptor for {}", &address[..56]);
    let uploading = format!("Uploading {current} descriptor");
    balance.wait_for(|log| log.split_once(&uploading)?.1.matches(&uploaded).nth(5).map(drop));

    assert!(["one", "two"].contains(&fetch(&visitor.socks(), &address, 80).as_str()));

    // Of two points at one relay stock tor uses only the first, and on so small a network the
    // instances often share their relays.
    let visitor = scene.daemon(Ours, "regular", &[]);
    let mut answers = HashSet::new();
    eventually(|| {
        let stranger = on_a_new_circuit(&visitor.socks());
        answers.insert(fetch(&stranger, &address, 80));
        answers.len() == 2
    });
}

struct Onionbalance<'a> {
    scene: &'a Scene,
    socket: PathBuf,
    instances: [PathBuf; 3],
    running: RefCell<Option<Running>>,
}

impl Frontend for Onionbalance<'_> {
    fn kill(&self) {
        self.running.take();
    }

    /// Each instance is given the time to publish first, or the frontend would miss it for minutes.
    fn restart(&self) {
        self.kill();
        std::thread::sleep(Duration::from_secs(15));
        self.running.replace(Some(run_frontend(self.scene, &self.socket, &self.instances)));
    }
}

/// Prints the table of `tearless lab cluster` for three instances of stock tor.
#[test]
#[ignore = "it is a measurement, and takes minutes"]
fn measured_on_the_faults_of_a_cluster() {
    let scene =
        Scene::private(&NetworkConfig { relays: 16, public_rules: true, ..Default::default() });
    let (_frontend, socket) = controlled(&scene, "frontend", &[]);
    let (address, _) = prepare_frontend(&scene, &socket);
    let mut fleet = Fleet::instances(Stock.program(), &scene.network, &address).unwrap();
    let instances = [0, 1, 2].map(|machine| fleet.keys(machine));
    let frontend = Onionbalance { scene: &scene, socket, instances, running: None.into() };
    let progress = |line: &str| println!("{line}");
    let experiment = Experiment::new(Stock.program());
    let outcome =
        experiment.run_behind(Some(&frontend), &scene.network, &mut fleet, &progress).unwrap();
    print!("{}", outcome.table());
    assert!(outcome.phases.iter().all(|phase| !phase.times.is_empty()));
}
