//! Compares the circuits that a guard sees of stock tor and of Tearless, as clients and as services.

mod idle;
mod upgraded;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tearless_lab::{Endpoint, Server, web};

use super::trace::{CONFLUX_LEG, Handshake, Kind, THREE_HOPS, Trace};
use super::watched::{FIXED_TIMEOUTS, PAGE, Watched};
use super::{ROUND, holds_within, repeat_until, tap};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Scene, eventually};
use upgraded::Backend;

const NTOR_V3: u16 = 3;
const PLAIN_HANDSHAKE: Handshake =
    Handshake { kind: NTOR_V3, request_length: 129, answer_length: Some(65) };
const CGO_HANDSHAKE: Handshake =
    Handshake { kind: NTOR_V3, request_length: 135, answer_length: Some(68) };
/// Used circuits stay open for ten minutes from when they were built.
const LEAST_LIFETIME: Duration = Duration::from_secs(10 * 60);

/// One program's client and service.
struct Side {
    client: Watched,
    service: Watched,
    address: String,
}

impl Side {
    fn start(scene: &Scene, program: Implementation, site: &Server, backend: &Backend) -> Self {
        let ports = [(80, site.endpoint()), (upgraded::PORT, backend.server.endpoint())];
        let mut options = vec![FIXED_TIMEOUTS];
        if program == Ours {
            options.extend(["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 1"]);
        }
        let keys = format!("{program:?}-keys");
        let (service, address) = Watched::host(scene, program, &keys, &ports, &options);
        Self { client: new_client(scene, program), service, address }
    }

    /// Puts a client that has never run in the place of the present one.
    fn replace_client(&mut self, scene: &Scene) {
        check_every_circuit(&self.client);
        self.client = new_client(scene, self.client.implementation);
    }
}

fn new_client(scene: &Scene, program: Implementation) -> Watched {
    match program {
        Stock => Watched::start(scene, program, &[FIXED_TIMEOUTS]),
        // Only the log says when passes have been earned.
        Ours => Watched::start(scene, program, &[FIXED_TIMEOUTS, "Log info stdout"]),
    }
}

#[test]
fn a_guard_sees_tors_circuits() {
    let scene = tap::scene();
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let backend = Backend::start();
    let [mut stock, mut ours] = [Stock, Ours].map(|it| Side::start(&scene, it, &site, &backend));

    idle::compare_clients(&scene, [&mut stock, &mut ours]);
    idle::compare_services(&stock.service, &ours.service);
    // Each client visits the other program's service, so that no connection is upgraded.
    show_every_kind_of_circuit(&scene, &mut stock, &ours);
    show_every_kind_of_circuit(&scene, &mut ours, &stock);
    upgraded::compare(&stock, &ours, &backend);
    compare_exit_streams(&stock.client, &ours.client);
    for watched in [&stock.client, &stock.service, &ours.client, &ours.service] {
        println!("The guards of {} saw {:#?}", watched.name, watched.traces());
        check_every_circuit(watched);
    }

    drop(stock.service);
    for program in [Stock, Ours] {
        show_a_refused_introduction(&scene, program, &stock.address);
    }
}

#[test]
fn with_predicted_circuits_disabled_the_guards_see_only_those_that_are_needed() {
    let scene = tap::scene();
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let &Endpoint::Tcp(port) = site.endpoint() else { unreachable!() };
    repeat_until("one circuit that ends the bootstrap, and one for a stream", || {
        let client =
            Watched::start(&scene, Ours, &[FIXED_TIMEOUTS, "__DisablePredictedCircuits 1"]);
        // Spares would have been launched before the bootstrap ended.
        client.get("127.0.0.1", port).is_some() && client.traces().len() == 2
    });
}

#[test]
fn with_conflux_disabled_both_clients_keep_four_spares_and_no_legs() {
    let scene = tap::scene();
    for program in [Stock, Ours] {
        repeat_until(&format!("{program:?} keep four circuits"), || {
            let client = Watched::start(&scene, program, &[FIXED_TIMEOUTS, "ConfluxEnabled 0"]);
            // Legs would have been launched before the last spare.
            let has_spares = holds_within(ROUND, || client.open(THREE_HOPS).len() == 4);
            let traces = client.traces();
            assert!(traces.iter().all(|trace| trace.outbound().len() <= 2), "{traces:?}");
            has_spares && traces.iter().filter(|trace| trace.is_open).count() == 4
        });
    }
}

fn show_every_kind_of_circuit(scene: &Scene, visitor: &mut Side, host: &Side) {
    use Kind::*;
    let goal = format!("a visit by {:?} with every kind of circuit", visitor.client.implementation);
    repeat_until(&goal, || {
        let has_visited = visitor.client.visit(&host.address);
        // A client fetches the descriptor only once.
        if !visitor.client.has_shown(DescriptorFetch) {
            visitor.replace_client(scene);
        }
        let of_client = [DescriptorFetch, ClientIntroduction, ClientRendezvous];
        let of_service = [DescriptorUpload, ServiceIntroduction, ServiceRendezvous];
        has_visited
            && of_client.iter().all(|&kind| visitor.client.has_shown(kind))
            && of_service.iter().all(|&kind| host.service.has_shown(kind))
    });
}

/// Both programs give a stream a conflux set. Only tor spreads it over both legs, which is a
/// difference.
fn compare_exit_streams(stock: &Watched, ours: &Watched) {
    // It is several congestion windows long.
    let page = "x".repeat(400_000);
    let site = web::serve(Endpoint::Tcp(0), &page).unwrap();
    let &Endpoint::Tcp(port) = site.endpoint() else { unreachable!() };
    for (client, expected) in [(stock, 2), (ours, 1)] {
        repeat_until(&format!("a download by {} over {expected} legs", client.name), || {
            let has_set = holds_within(ROUND, || client.open(CONFLUX_LEG).len() >= 2);
            let began = Instant::now();
            let has_page = client.get("127.0.0.1", port).is_some_and(|got| got == page);
            let mut legs = client.traces();
            legs.retain(|leg| leg.cells.starts_with(CONFLUX_LEG) && leg.received_since(began) > 31);
            has_set && has_page && legs.len() == expected
        });
    }
}

/// The service at `address` has stopped, so each introduction point of its descriptor refuses.
fn show_a_refused_introduction(scene: &Scene, program: Implementation, address: &str) {
    repeat_until(&format!("{program:?} extend a refused introduction circuit"), || {
        let client = new_client(scene, program);
        let _waiting = client.request(address, 80, &[]);
        let has_extended = holds_within(ROUND / 2, || client.has_shown(Kind::RefusedIntroduction));
        let mut refused = client.traces();
        refused.retain(|trace| trace.outbound().len() > 5);
        println!("After refusals, the guards of {} saw {refused:#?}", client.name);
        check_every_circuit(&client);
        has_extended
    });
}

/// Asserts what no timing can change.
fn check_every_circuit(watched: &Watched) {
    eventually(|| !watched.traces().is_empty());
    let traces = watched.traces();
    for trace in &traces {
        check_handshake(watched.implementation, trace);
        check_early_cells(trace);
        check_closing(watched.implementation, trace);
    }
    check_ids(&traces);
    // tor gives up a circuit whose directory was slow to answer, but not all of them.
    let mut uploads = traces.iter().filter(|trace| trace.has_uploaded()).peekable();
    assert!(uploads.peek().is_none() || uploads.any(|trace| !was_closed_early(trace)));
}

/// tor asks its guard for CGO only from 0.4.9.12 on. That is a difference from earlier releases.
fn check_handshake(program: Implementation, trace: &Trace) {
    let is_older_tor = program == Stock && trace.handshake == PLAIN_HANDSHAKE;
    assert!(trace.handshake == CGO_HANDSHAKE || is_older_tor, "{:?}", trace.handshake);
}

fn check_early_cells(trace: &Trace) {
    let outbound = trace.outbound();
    let later = outbound.trim_start_matches('E');
    let early = outbound.len() - later.len();
    assert!(early <= 8 && (early >= 7 || later.is_empty()) && !later.contains('E'), "{trace:?}");
}

/// Ids that were counted up would differ in their lowest bits alone.
fn check_ids(traces: &[Trace]) {
    assert!(traces.iter().all(|trace| trace.id >> 31 == 1));
    let high_bits: BTreeSet<_> = traces.iter().map(|trace| trace.id >> 16).collect();
    assert!(2 * high_bits.len() >= traces.len());
}

fn check_closing(program: Implementation, trace: &Trace) {
    let Some(destroy) = trace.destroy.as_ref().filter(|destroy| destroy.outbound) else { return };
    assert!(destroy.body.iter().all(|&byte| byte == 0), "it gave a reason: {trace:?}");
    let has_carried_descriptor =
        matches!(trace.kind(), Some(Kind::DescriptorFetch | Kind::DescriptorUpload));
    assert!(program == Stock || !has_carried_descriptor || !was_closed_early(trace), "{trace:?}");
}

fn was_closed_early(trace: &Trace) -> bool {
    let destroy = trace.destroy.as_ref();
    destroy.is_some_and(|destroy| destroy.outbound && destroy.at < trace.created + LEAST_LIFETIME)
}
