//! Three machines on a real store, through stock relays under the public network's rules. These
//! assert no speed: `tearless lab cluster` measures that.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, Instant};

use tearless_lab::cluster::{Fleet, MACHINES, Prober};
use tearless_lab::{StoreServer, web};
use tearless_proto::onion::{Credential, IntroductionPoint};

use crate::harness::Implementation::Stock;
use crate::harness::{PATIENCE, Scene, TEARLESS, eventually, for_one_try};

/// How long a machine waits for the store to record a proof.
const STORE_TIMEOUT: Duration = Duration::from_secs(4);

#[track_caller]
fn found<T>(find: impl Fn() -> Option<T>) -> T {
    let mut found = None;
    eventually(|| {
        found = find();
        found.is_some()
    });
    found.unwrap()
}

fn start(scene: &Scene, store: &StoreServer) -> (Fleet, Prober) {
    let fleet = Fleet::cluster(TEARLESS.as_ref(), &scene.network, &store.url()).unwrap();
    let prober = Prober::start(&scene.network, fleet.address()).unwrap();
    (fleet, prober)
}

#[test]
fn a_stock_visitor_is_served_while_the_publisher_freezes_and_another_machine_drains() {
    let scene = Scene::public_rules(Stock);
    let store = StoreServer::start().unwrap();
    let (mut fleet, prober) = start(&scene, &store);
    let points = prober.points_of_all().unwrap();
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let address = fleet.address().to_owned();
    let visit = || -> Option<usize> {
        let connection = for_one_try(&visitor.socks()).connect(&address, 80).ok()?;
        web::get(connection, &address, "/").ok()?.parse().ok()
    };
    let mut answered = HashSet::new();
    eventually(|| {
        answered.extend(visit());
        answered.len() >= 2
    });

    let publisher = found(|| fleet.publisher());
    let [dead, draining, last] = [0, 1, 2].map(|step| (publisher + step) % MACHINES);
    fleet.freeze(dead).unwrap();
    assert!(prober.wait_until_unlisted(&points[dead], PATIENCE));
    // Its links are still open, so only another machine can have made its points refuse.
    points[dead].iter().for_each(|point| eventually(|| prober.is_refused_at(point)));
    eventually(|| visit().is_some());

    let download = prober.download(&points[draining][0]).unwrap();
    fleet.terminate(draining).unwrap();
    assert!(prober.wait_until_unlisted(&points[draining], PATIENCE));
    assert!(download.finish(), "the download was cut");
    fleet.wait_for_exit(draining).unwrap();
    eventually(|| visit() == Some(last));
}

fn has_store(fleet: &Fleet, machine: usize) -> bool {
    found(|| fleet.status(machine))["cluster"]["store_error"].is_null()
}

/// How many of the requests are served. A machine that cannot ask the store rightly serves a request
/// as if it had no pass, so there is no answer if the store may have been out of reach.
fn race<const N: usize>(
    fleet: &Fleet,
    prober: &Prober,
    points: [&IntroductionPoint; N],
    credentials: [Credential; N],
) -> Option<usize> {
    let all_have_store = || (0..MACHINES).all(|machine| has_store(fleet, machine));
    let had_store = all_have_store();
    let began = Instant::now();
    let served = prober.race(points.into_iter().zip(credentials)).ok()?;
    let was_in_time = served < N || began.elapsed() < STORE_TIMEOUT;
    (had_store && was_in_time && all_have_store()).then_some(served)
}

/// Races a new pass at two machines, and then a proof, until each is served once. Never may both
/// copies be served. Returns two more copies of the pass.
fn race_a_pass_and_a_proof(
    fleet: &Fleet,
    prober: &Prober,
    store: &StoreServer,
    racers: [(usize, &IntroductionPoint); 2],
) -> [Credential; 2] {
    let points = racers.map(|(_, point)| point);
    let redeemed = || racers.map(|(machine, _)| redeemed(fleet, machine));
    let mut left = None;
    eventually(|| {
        let Ok([first, second, third, fourth]) = prober.copies_of_a_pass() else { return false };
        let before = redeemed();
        let served = race(fleet, prober, points, [first, second]);
        // A machine that has yet to learn the pass's key, and with it the seed, is not in the race.
        let both_raced = redeemed().iter().zip(before).all(|(&now, before)| now > before);
        assert!(!both_raced || served != Some(2), "both copies of a pass were served");
        left = Some([third, fourth]);
        both_raced && served == Some(1)
    });
    // A proof under a seed that has been given up counts as none, and a calm machine serves that.
    for point in points {
        eventually(|| {
            let before = store.recorded().unwrap();
            let served = race(fleet, prober, [point], prober.copies_of_a_proof().unwrap());
            served == Some(1) && store.recorded().unwrap() > before
        });
    }
    eventually(|| {
        let served = race(fleet, prober, points, prober.copies_of_a_proof().unwrap());
        assert_ne!(served, Some(2), "both copies of a proof were served");
        served == Some(1)
    });
    left.unwrap()
}

fn redeemed(fleet: &Fleet, machine: usize) -> u64 {
    found(|| fleet.status(machine))["passes"]["redeemed"].as_u64().unwrap()
}

#[test]
fn a_pass_or_a_proof_raced_at_two_machines_is_served_once_even_if_the_store_crashes() {
    let scene = Scene::public_rules(Stock);
    let mut store = StoreServer::start().unwrap();
    let (fleet, prober) = start(&scene, &store);
    let points = prober.points_of_all().unwrap();
    let [first, second, third] = points.each_ref().map(|points| &points[0]);
    let defences = || prober.descriptor().defences;
    eventually(|| !defences().pass_keys.is_empty());
    // The store comes back from its crash with all that it holds now, and nothing that is spent.
    store.command(&["SAVE"]).unwrap();
    let [pass_in_outage, pass_afterwards] =
        race_a_pass_and_a_proof(&fleet, &prober, &store, [(0, first), (1, second)]);
    let before = defences();

    store.kill();
    eventually(|| !has_store(&fleet, 2));
    let _may_be_served_without_priority = prober.race([(third, pass_in_outage)]);
    assert_eq!(redeemed(&fleet, 2), 0);
    eventually(|| prober.race([(third, Credential::None)]).is_ok_and(|served| served == 1));

    // A new seed is what makes the proofs that the store has forgotten worthless.
    store.restart().unwrap();
    eventually(|| {
        let now = defences();
        now.pow.unwrap().seed != before.pow.unwrap().seed && now.pass_keys != before.pass_keys
    });
    race_a_pass_and_a_proof(&fleet, &prober, &store, [(1, second), (2, third)]);
    assert_ne!(race(&fleet, &prober, [third], [pass_afterwards]), Some(1), "it was spent twice");
}

#[test]
fn the_demo_shows_visitors_carrying_on_when_a_machine_dies() {
    let output = Command::new(TEARLESS).args(["demo", "--cluster"]).output().unwrap();
    let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let row = shown.lines().find(|line| line.trim_start().starts_with("kill-publisher"));
    let served = row.and_then(|row| row.split_whitespace().nth(1)?.parse::<u32>().ok());
    assert!(output.status.success() && served > Some(0), "{shown}");
}
