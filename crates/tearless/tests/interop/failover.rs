//! Three machines on a real store, through stock relays under the public network's rules. These
//! assert no speed: `tearless lab cluster` measures that.

mod million;

use std::collections::HashSet;
use std::process::Command;

use tearless_lab::cluster::{Fleet, Prober};
use tearless_lab::{StoreServer, web};
use tearless_proto::onion::{Credential, IntroductionPoint};

use crate::harness::Implementation::Stock;
use crate::harness::{PATIENCE, Scene, TEARLESS, eventually, on_a_new_circuit};

fn start(scene: &Scene, store: &StoreServer) -> (Fleet, Prober) {
    let fleet = Fleet::cluster(TEARLESS.as_ref(), &scene.network, &store.url()).unwrap();
    let prober = Prober::start(&scene.network, fleet.address()).unwrap();
    (fleet, prober)
}

#[test]
fn a_stock_visitor_is_served_while_the_publisher_dies_and_another_machine_drains() {
    let scene = Scene::public_rules(Stock);
    let store = StoreServer::start().unwrap();
    let (mut fleet, prober) = start(&scene, &store);
    let points = prober.points_of_all().unwrap();
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let address = fleet.address().to_owned();
    let visit = || -> Option<usize> {
        let connection = on_a_new_circuit(&visitor.socks()).connect(&address, 80).ok()?;
        web::get(connection, &address, "/").ok()?.parse().ok()
    };
    let mut answered = HashSet::new();
    eventually(|| {
        answered.extend(visit());
        answered.len() >= 2
    });

    let mut publisher = None;
    eventually(|| {
        publisher = fleet.publisher();
        publisher.is_some()
    });
    let [dead, draining, last] = [0, 1, 2].map(|step| (publisher.unwrap() + step) % 3);
    fleet.kill(dead);
    assert!(prober.wait_until_unlisted(&points[dead], PATIENCE));
    eventually(|| visit().is_some());

    let download = prober.download(&points[draining][0]).unwrap();
    fleet.terminate(draining).unwrap();
    assert!(prober.wait_until_unlisted(&points[draining], PATIENCE));
    assert!(download.finish(), "the download was cut");
    fleet.wait_for_exit(draining).unwrap();
    eventually(|| visit() == Some(last));
}

/// Races copies of new credentials at two machines until one is served, and returns the copies that
/// are left. None may be served if the store is slow, and never may both.
fn race_until_served(
    prober: &Prober,
    points: [&IntroductionPoint; 2],
    copies: impl Fn() -> anyhow::Result<[Credential; 4]>,
) -> [Credential; 2] {
    let mut left = None;
    eventually(|| {
        let Ok([first, second, third, fourth]) = copies() else { return false };
        let served = prober.race(points.into_iter().zip([first, second])).unwrap_or(0);
        assert!(served <= 1, "both copies were served");
        left = Some([third, fourth]);
        served == 1
    });
    left.unwrap()
}

#[test]
fn a_pass_or_a_proof_raced_at_two_machines_is_served_once_even_if_the_store_crashes() {
    let scene = Scene::public_rules(Stock);
    let mut store = StoreServer::start().unwrap();
    let (_fleet, prober) = start(&scene, &store);
    let points = prober.points_of_all().unwrap();
    let [first, second, third] = points.each_ref().map(|points| &points[0]);
    // The store comes back from its crash with all that it holds now, and nothing that is spent.
    store.command(&["SAVE"]).unwrap();
    let pass = || prober.copies_of_a_pass();
    let proof = || prober.copies_of_a_proof();
    let [pass_in_outage, pass_afterwards] = race_until_served(&prober, [first, second], pass);
    let [_, proof_afterwards] = race_until_served(&prober, [first, second], proof);

    store.kill();
    assert_eq!(prober.race([(third, pass_in_outage)]).unwrap_or(0), 0);
    eventually(|| prober.race([(third, Credential::None)]).is_ok_and(|served| served == 1));

    store.restart().unwrap();
    race_until_served(&prober, [first, second], pass);
    let replays = [(third, pass_afterwards), (third, proof_afterwards)];
    assert_eq!(prober.race(replays).unwrap_or(0), 0);
}

#[test]
#[ignore = "it takes a minute, on a network of its own"]
fn the_demo_shows_visitors_carrying_on_when_a_machine_dies() {
    let output = Command::new(TEARLESS).args(["demo", "--cluster"]).output().unwrap();
    let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let row = shown.lines().find(|line| line.trim_start().starts_with("kill-publisher"));
    let served = row.and_then(|row| row.split_whitespace().nth(1)?.parse::<u32>().ok());
    assert!(output.status.success() && served > Some(0), "{shown}");
}
