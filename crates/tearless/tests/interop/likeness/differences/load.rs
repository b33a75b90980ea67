//! Shows what each program does when introduction points wear out, and in a flood. Each flood is
//! bounded, and reaches only a service that its test has started.

use std::num::NonZeroU64;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::flood::{self, Experiment};
use tearless_lab::{Endpoint, NetworkConfig, PrivateNetwork, Rates, web};

use super::{SECOND, published};
use crate::harness::Implementation::Stock;
use crate::harness::{Observer, Scene, TEARLESS, eventually, stock_tor};
use crate::likeness::trace::{FOUR_HOPS, INTRODUCTION_POINT, Kind, Trace};
use crate::likeness::watched::{FIXED_TIMEOUTS, PAGE, Watched};
use crate::likeness::wire::observe_both;
use crate::likeness::{ROUND, holds_within, repeat_until, tap};

const PROOF_OF_WORK: &str = "HiddenServicePoWDefensesEnabled 1";

/// A flood's requests all come from one address, which relays under the public rules would ban.
fn scene_for_floods() -> Scene {
    static NETWORK: LazyLock<Arc<PrivateNetwork>> = LazyLock::new(|| {
        let consensus_params = vec!["DoSCircuitCreationEnabled=0".to_owned()];
        Scene::private(&NetworkConfig { consensus_params, ..tap::plan() }).network.clone()
    });
    Scene::on_network(NETWORK.clone())
}

/// A service's introduction points, as they were at one time.
struct Points {
    ids: Vec<u32>,
    at: Instant,
}

impl Points {
    fn of(service: &Watched) -> Self {
        thread::sleep(5 * SECOND);
        let ids = service.open(INTRODUCTION_POINT).iter().map(|trace| trace.id).collect();
        Self { ids, at: Instant::now() }
    }

    /// How many of them the service has closed.
    fn closed(&self, service: &Watched) -> usize {
        let is_closed = |it: &&Trace| self.ids.contains(&it.id) && it.was_closed_by_daemon();
        service.traces().iter().filter(is_closed).count()
    }

    /// How many it has established since. A rendezvous that nobody waits for gets no answer, and
    /// one that is used has more cells from the service.
    fn added(&self, service: &Watched) -> usize {
        let is_new_point = |trace: &&Trace| {
            trace.cells.starts_with(INTRODUCTION_POINT)
                && trace.outbound().len() == 4
                && self.at < trace.times[INTRODUCTION_POINT.len() - 1]
        };
        service.traces().iter().filter(is_new_point).count()
    }
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_we_leave_a_worn_out_introduction_point_open() {
    let limits = ["hs_intro_min_introduce2=2", "hs_intro_max_introduce2=3"];
    let plan = NetworkConfig { consensus_params: limits.map(String::from).into(), ..tap::plan() };
    let network = Scene::private(&plan).network.clone();
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = Scene::on_network(network.clone());
        let (service, address) = published(&scene, program, site.endpoint());
        let visitor = Watched::start(&scene, Stock, &[FIXED_TIMEOUTS]);
        let points = Points::of(&service);
        repeat_until("a point in the place of a worn-out one", || {
            visitor.visit(&address) && holds_within(3 * SECOND, || points.added(&service) > 0)
        });
        thread::sleep(30 * SECOND);
        points.closed(&service)
    });
    println!("worn-out points that were closed: tor {tors}, Tearless {ours}");
    assert!(tors > 0 && ours == 0);
}

/// At one rendezvous a second, a few requests a second are a flood.
#[test]
#[ignore = "it needs an idle machine"]
fn only_we_replace_introduction_points_in_a_flood() {
    const FLOOD: Duration = Duration::from_secs(45);
    let options = [
        PROOF_OF_WORK,
        "HiddenServicePoWQueueRate 1",
        "HiddenServicePoWQueueBurst 1",
        FIXED_TIMEOUTS,
    ];
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = scene_for_floods();
        let ports = [(80, site.endpoint())];
        let (service, address) = Watched::host(&scene, program, "keys", &ports, &options);
        eventually(|| service.has_published());
        let observer = Observer::join(&scene);
        let points = Points::of(&service);
        while points.at.elapsed() < FLOOD {
            for (circuit, request) in observer.plain_requests(&address, 20) {
                observer.introduce(&circuit, request);
            }
        }
        [points.closed(&service), points.added(&service)]
    });
    println!("points closed and opened in a flood: tor {tors:?}, Tearless {ours:?}");
    assert!(tors == [0, 0] && ours.iter().all(|&points| points >= 3));
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_we_add_introduction_points_when_a_flood_fills_the_link() {
    let [tors, ours] = [true, false].map(|stock_service| {
        // The link carries half of these requests.
        let experiment = Experiment {
            kind: flood::Kind::BadProof,
            service_link: Rates { up: None, down: NonZeroU64::new(250_000) },
            timeout: 5 * SECOND,
            times_recovery: false,
            tor: Some(stock_tor().clone()),
            stock_service,
            ..Experiment::new(TEARLESS.into(), 940, 50, 5)
        };
        experiment.run(&|_| {}).unwrap().json()["most_introduction_points"].as_u64().unwrap()
    });
    println!("most introduction points in a descriptor: tor {tors}, Tearless {ours}");
    assert!(tors == 3 && ours > 3);
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_we_pace_rendezvous_circuits_by_how_fast_they_are_built() {
    const REQUESTS: u64 = 60;
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = scene_for_floods();
        let ports = [(80, site.endpoint())];
        let options = [PROOF_OF_WORK, FIXED_TIMEOUTS];
        let (service, address) = Watched::host(&scene, program, "keys", &ports, &options);
        eventually(|| service.has_published());
        let observer = Observer::join(&scene);
        let requests = observer.plain_requests(&address, REQUESTS);
        service.tap.block_extensions();
        let began = Instant::now();
        thread::scope(|scope| {
            for (circuit, request) in requests {
                let observer = &observer;
                scope.spawn(move || observer.introduce(&circuit, request));
            }
        });
        thread::sleep(2 * SECOND);
        service.traces().iter().filter(|trace| began < trace.created).count() as u64
    });
    println!("circuits for {REQUESTS} requests while none is built: tor {tors}, Tearless {ours}");
    assert!(tors >= REQUESTS - 3 && ours < REQUESTS - 3);
}

#[test]
#[ignore = "it needs an idle machine"]
fn only_we_fetch_the_descriptor_again_before_every_point_has_refused() {
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let [tors, ours] = observe_both(|program| {
        let scene = tap::scene();
        let ports = [(80, site.endpoint())];
        let options = [PROOF_OF_WORK, FIXED_TIMEOUTS];
        let (service, address) = Watched::host(&scene, Stock, "keys", &ports, &options);
        eventually(|| service.has_published());
        let client = Watched::start(&scene, program, &[FIXED_TIMEOUTS]);
        repeat_until("a first visit", || client.visit(&address));
        // From now on each of its introduction points refuses.
        drop(service);
        thread::sleep(15 * SECOND);
        let began = Instant::now();
        let _waiting = client.request(&address, 80, &[]);
        let count = || introductions_before_a_fetch(&client.traces(), began);
        assert!(holds_within(ROUND, || count().is_some()));
        count().unwrap()
    });
    println!("introductions before the descriptor is fetched again: tor {tors}, Tearless {ours}");
    assert!(tors >= 3 && ours < 3);
}

/// How many INTRODUCE1 cells were sent between `began` and the next request for a descriptor.
fn introductions_before_a_fetch(traces: &[Trace], began: Instant) -> Option<usize> {
    let is_fetch = |trace: &&Trace| trace.kind() == Some(Kind::DescriptorFetch);
    let requested = traces.iter().filter(is_fetch).map(|fetch| fetch.times[FOUR_HOPS.len()]);
    let fetched = requested.filter(|&at| began < at).min()?;
    // A rendezvous circuit that nobody joins receives fewer cells than an introduction's padding.
    let introductions = traces.iter().filter(|it| !is_fetch(it) && it.received_since(began) >= 9);
    let sent = introductions.map(|trace| {
        let cells = trace.cells.chars().zip(&trace.times);
        match cells.filter(|&(letter, &at)| letter != 'i' && at < fetched).count() {
            0..=3 => 0,
            // The fourth cell is an INTRODUCE1, and an extended circuit has another by its eighth.
            4..=7 => 1,
            _ => 2,
        }
    });
    Some(sent.sum())
}
