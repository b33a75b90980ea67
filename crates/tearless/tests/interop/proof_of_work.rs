//! Proofs of work cross between tor and Tearless, through stock relays.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Daemon, Endpoint, onion_address, web};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Observer, PATIENCE, Pair, Scene, fetch, host, on_a_new_circuit};

/// One rendezvous a second, so that a handful of requests is a flood.
const NARROW: [&str; 3] = [
    "HiddenServicePoWDefensesEnabled 1",
    "HiddenServicePoWQueueRate 1",
    "HiddenServicePoWQueueBurst 1",
];

/// Repeats `visit` until it says that it is done, while requests without a proof keep the service's
/// queue long.
fn under_load(scene: &Scene, pair: &Pair, mut visit: impl FnMut(&Observer) -> bool) {
    let observer = Observer::join(scene);
    let done = AtomicBool::new(false);
    let deadline = Instant::now() + 2 * PATIENCE;
    let goes_on = || !done.load(Relaxed) && Instant::now() < deadline;
    let address = &pair.address;
    thread::scope(|scope| {
        scope.spawn(|| {
            while goes_on() {
                for (circuit, request) in observer.plain_requests(address, 20) {
                    observer.introduce(&circuit, request);
                }
                thread::sleep(Duration::from_secs(3));
            }
        });
        while goes_on() {
            done.store(visit(&observer), Relaxed);
        }
    });
    assert!(done.into_inner(), "no visit got in by work");
}

/// Whether the log has `words` followed by a number above 0.
fn logs_effort(daemon: &Daemon, words: &str) -> bool {
    daemon.log().split(words).skip(1).any(|rest| rest.starts_with(|c| ('1'..='9').contains(&c)))
}

fn start(scene: &Scene, service: Implementation, log: &str) -> Pair {
    let pair = Pair::start_with(scene, Ours, service, &[&NARROW[..], &[log]].concat());
    pair.open().assert_carries(100);
    pair
}

#[test]
fn stock_tor_follows_our_suggested_effort_and_its_proof_passes() {
    let scene = Scene::shared();
    let pair = start(&scene, Ours, "Log info stdout");
    let stock = scene.daemon(Stock, "stock", &[]);
    under_load(&scene, &pair, |observer| {
        // tor keeps the first descriptor that it gets.
        let descriptors = observer.descriptors(&pair.address, observer.view.time_period());
        if descriptors.iter().any(|it| it.defences.pow.unwrap().suggested_effort == 0) {
            thread::sleep(Duration::from_secs(1));
            return false;
        }
        let socks = on_a_new_circuit(&stock.socks());
        pair.join(pair.connect(&socks)).assert_carries(100);
        logs_effort(&pair.service, "with an effort of ")
    });
}

/// tor suggests no effort for five minutes, so it is silence that makes our client work.
#[test]
fn silence_makes_our_client_work_and_its_proof_passes_at_stock_tor() {
    let scene = Scene::shared();
    let pair = start(&scene, Stock, "Log [rend]info notice stdout");
    under_load(&scene, &pair, |_| {
        let socks = on_a_new_circuit(&pair.socks);
        pair.join(pair.connect(&socks)).assert_carries(100);
        logs_effort(&pair.service, "Dequeued pending rendezvous request with effort: ")
    });
    assert!(!pair.service.log().contains("failed to verify"));
}

#[test]
fn a_crowd_of_stock_visits_at_one_and_a_half_times_the_rate_is_served_in_full() {
    let scene = Scene::public_rules(Stock);
    let site = web::serve(Endpoint::Tcp(0), "here").unwrap();
    let mut lines = host(&scene.path("keys"), &[(80, site.endpoint())]);
    lines.extend(
        ["HiddenServicePoWQueueRate 10", "HiddenServicePoWQueueBurst 10"].map(String::from),
    );
    let _service = scene.daemon(Ours, "service", &lines);
    let address = &onion_address(&scene.path("keys")).unwrap();
    let stock = scene.daemon(Stock, "stock", &[]);
    assert_eq!(fetch(&stock.socks(), address, 80), "here");

    let served = thread::scope(|scope| {
        let begin = |number: u32| {
            thread::sleep(Duration::from_secs(1) / 15);
            let socks = stock.socks().with_credentials(&number.to_string(), "-");
            scope.spawn(move || web::get(socks.connect(address, 80).ok()?, address, "/").ok())
        };
        let visits: Vec<_> = (0..150).map(begin).collect();
        visits.into_iter().filter_map(|visit| visit.join().unwrap()).count()
    });
    assert_eq!(served, 150);
}
