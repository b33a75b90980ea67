//! Our relays among stock authorities and relays, serving a stock client and a stock service.
//!
//! Each test leaves the two no way to each other but through a relay of ours in the role that it
//! names, and then finds the work in that relay's log.

use std::fs;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tearless_lab::NetworkConfig;

use crate::harness::Implementation::Stock;
use crate::harness::traffic::{MB, assert_arrives};
use crate::harness::{Observer, PATIENCE, Pair, Scene, on_a_new_circuit};

const OURS: [&str; 4] = ["ours0", "ours1", "ours2", CAPPED];
const CAPPED: &str = "ours3";
/// Its rate in bytes per second, and its burst.
const CAP: usize = 256 << 10;

/// The only nodes that a stock client or service may use.
#[derive(Clone, Copy)]
struct AllowedNodes<'a> {
    /// tor refuses to host a service with fewer than two.
    guards: &'a [&'a str],
    second: &'a str,
    others: &'a [&'a str],
}

const ALL_STOCK: AllowedNodes = AllowedNodes {
    guards: &["relay0", "relay1"],
    second: "relay2",
    others: &["relay0", "relay1", "relay2", "exit0", "exit1", "auth0", "auth1", "auth2"],
};

fn plan() -> NetworkConfig {
    let logs = OURS.map(|relay| (relay.to_owned(), "Log info stdout".to_owned()));
    let caps = ["BandwidthRate", "BandwidthBurst"]
        .map(|option| (CAPPED.to_owned(), format!("{option} {CAP} bytes")));
    NetworkConfig {
        test_reachability: true,
        stray_relay: true,
        lines_by_node: logs.into_iter().chain(caps).collect(),
        // Every node is a directory for every service, so exclusions alone decide which is used.
        consensus_params: vec!["hsdir_spread_store=6".into(), "hsdir_spread_fetch=6".into()],
        ..NetworkConfig::default()
    }
}

/// One test's sole use of the network, so that what the relays log meanwhile is its doing.
struct Turn {
    scene: Scene,
    logged_before: [usize; OURS.len()],
    _alone: MutexGuard<'static, ()>,
}

impl Turn {
    fn take() -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let scene = Scene::mixed(plan);
        let _alone = tearless_host::lock(&ALONE);
        let logged_before = OURS.map(|relay| log(&scene, relay).len());
        Self { scene, logged_before, _alone }
    }

    fn pair(&self, client: AllowedNodes, service: AllowedNodes, service_options: &[&str]) -> Pair {
        let [client, service] = [client, service].map(|allowed| self.confine_to(allowed));
        let client: Vec<_> = client.iter().map(String::as_str).collect();
        let service = service.iter().map(String::as_str);
        let service: Vec<_> = service_options.iter().copied().chain(service).collect();
        Pair::start_with_both(&self.scene, (Stock, &client), (Stock, &service))
    }

    fn confine_to(&self, allowed: AllowedNodes) -> Vec<String> {
        let nodes = [allowed.guards, &[allowed.second], allowed.others].concat();
        let consensus = self.scene.network.consensus().unwrap();
        let listed = consensus.values("r").map(|entry| entry.split(' ').next().unwrap());
        let excluded: Vec<_> = listed.filter(|nickname| !nodes.contains(nickname)).collect();
        let list = |nicknames: &[&str]| {
            nicknames.iter().map(|name| self.fingerprint(name)).collect::<Vec<_>>().join(",")
        };
        vec![
            format!("EntryNodes {}", list(allowed.guards)),
            format!("HSLayer2Nodes {}", list(&[allowed.second])),
            format!("ExcludeNodes {}", list(&excluded)),
            "StrictNodes 1".to_owned(),
        ]
    }

    fn fingerprint(&self, nickname: &str) -> String {
        let file = self.scene.network.directory().join("nodes").join(nickname).join("fingerprint");
        fs::read_to_string(file).unwrap().split_whitespace().nth(1).unwrap().to_owned()
    }

    /// Whether one of `relays` has logged `event` during this turn.
    fn saw(&self, relays: &[&str], event: &str) -> bool {
        let mut logs =
            OURS.iter().zip(self.logged_before).filter(|(name, _)| relays.contains(name));
        logs.any(|(relay, before)| log(&self.scene, relay)[before..].contains(event))
    }
}

fn log(scene: &Scene, relay: &str) -> String {
    fs::read_to_string(scene.network.directory().join("nodes").join(relay).join("log")).unwrap()
}

#[test]
fn stock_authorities_list_ours_as_running_only_if_they_can_connect() {
    let network = &Scene::mixed(plan).network;
    let votes = network.votes().unwrap();
    let consensus = network.consensus().unwrap();
    assert_eq!(votes.len(), 3);
    for document in votes.iter().chain([&consensus]) {
        for relay in OURS {
            assert!(document.flags(relay).unwrap().contains(&"Running"), "{relay}");
        }
    }
    // They took the stray relay's descriptor too, so only the failed test keeps it out.
    for vote in &votes {
        assert!(!vote.flags("stray0").unwrap().contains(&"Running"));
    }
    assert_eq!(consensus.flags("stray0"), None);
}

#[test]
fn ours_is_the_guard() {
    let turn = Turn::take();
    let client = AllowedNodes { guards: &["ours0"], ..ALL_STOCK };
    let service = AllowedNodes { guards: &["ours1", "ours2"], ..client };
    turn.pair(client, service, &[]).open().assert_carries(2 * MB);
    for allowed in [client, service] {
        assert!(
            turn.saw(allowed.guards, "Relaying a circuit from a client"),
            "{:?}",
            allowed.guards
        );
    }
}

#[test]
fn ours_is_the_middle() {
    let turn = Turn::take();
    let [client, service] = ["ours0", "ours1"].map(|second| AllowedNodes { second, ..ALL_STOCK });
    turn.pair(client, service, &[]).open().assert_carries(2 * MB);
    for middle in ["ours0", "ours1"] {
        assert!(turn.saw(&[middle], "Relaying a circuit from a relay"), "{middle}");
    }
}

#[test]
fn ours_is_the_directory_the_introduction_point_and_the_rendezvous_point() {
    let turn = Turn::take();
    let ours = &OURS[..3];
    // The two may use no stock node in common, so descriptor and introduction must pass through
    // ours. The service has three stock nodes, so one of four introduction points is ours.
    let client = AllowedNodes { guards: &["auth0"], second: "auth1", others: ours };
    let service = AllowedNodes { guards: &["relay0", "auth2"], second: "relay1", others: ours };
    let pair = turn.pair(client, service, &["HiddenServiceNumIntroductionPoints 4"]);
    pair.open().assert_carries(2 * MB);
    for event in [
        "Stored an onion descriptor",
        "Served an onion descriptor",
        "Became an introduction point",
        "Passed on an introduction",
    ] {
        assert!(turn.saw(ours, event), "{event}");
    }

    // The client picks its rendezvous point by weight, of which authorities have very little.
    let deadline = Instant::now() + PATIENCE;
    while !turn.saw(ours, "Joined a rendezvous") {
        assert!(Instant::now() < deadline, "none of ours was the rendezvous point");
        pair.join(pair.connect(&on_a_new_circuit(&pair.socks))).assert_carries(2 * MB);
    }
}

#[test]
fn ours_is_the_directory_from_which_stock_tor_bootstraps() {
    let turn = Turn::take();
    let consensus = turn.scene.network.consensus().unwrap();
    let entry = consensus.values("r").find(|entry| entry.starts_with("ours2 ")).unwrap();
    let or_port = entry.rsplit(' ').nth(1).unwrap();
    let lines = [
        format!(
            "FallbackDir 127.0.0.1:{or_port} orport={or_port} id={}",
            turn.fingerprint("ours2")
        ),
        "ClientBootstrapConsensusAuthorityDownloadInitialDelay 3600".to_owned(),
        "DirAuthorityFallbackRate 0".to_owned(),
        format!("EntryNodes {}", turn.fingerprint("ours2")),
    ];
    let _bootstrapped = turn.scene.daemon(Stock, "client", &lines);
    assert!(turn.saw(&["ours2"], "Served the consensus"));
}

#[test]
fn bandwidth_rate_caps_what_a_relay_carries() {
    let turn = Turn::take();
    let pair = turn.pair(AllowedNodes { guards: &[CAPPED], ..ALL_STOCK }, ALL_STOCK, &[]);
    let stream = pair.open();
    let began = Instant::now();
    assert_arrives(&stream.backend, &stream.application, 7 * CAP);
    // The burst covers one of the seven seconds.
    assert!(began.elapsed() >= Duration::from_secs(6), "{:?}", began.elapsed());
}

#[test]
fn our_relays_are_upgraded_wherever_they_stand_among_stock_ones() {
    let turn = Turn::take();
    let observer = Observer::join(&turn.scene);
    let (ours, stock): (Vec<_>, Vec<_>) =
        observer.view.relays().partition(|relay| relay.capabilities.post_quantum);
    assert_eq!(ours.len(), OURS.len(), "stock authorities must pass PqUpgrade on");
    for mix in 0..16 {
        let hops = (0..4).map(|at| match mix >> at & 1 {
            0 => (stock[at].clone(), "ntor-v3/CGO"),
            _ => (ours[at].clone(), "ntor-v3+ML-KEM/CGO-256"),
        });
        let (hops, expected): (Vec<_>, Vec<_>) = hops.unzip();
        let circuit = observer.circuit(&hops).unwrap();
        assert_eq!(circuit.describe(), expected.join(", "));
        assert!(observer.get(&circuit, "/tor/keys/all").unwrap().contains("dir-key-certificate"));
    }
}
