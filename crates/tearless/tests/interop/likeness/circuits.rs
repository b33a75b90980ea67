//! Compares the circuits that a guard sees of stock tor and of Tearless, as clients and as services.
//!
//! Cells that travel in opposite directions can cross on a busy machine. So an order of cells is
//! looked for until each program has shown it, and only what no timing can change is asserted of
//! every circuit.

mod idle;
mod upgraded;

use std::collections::BTreeSet;
use std::time::Instant;

use tearless_lab::{Daemon, Endpoint, Server, Socks, onion_address, web};

use super::tap::{self, Tap};
use super::trace::{Kind, Trace, traces};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{PATIENCE, Scene, fetch, host};
use upgraded::Stage;

const NTOR_V3: u16 = 3;
/// The lengths of an ntor-v3 request and its answer: without extensions, and asking for CGO.
const PLAIN_HANDSHAKE: (u16, u16) = (129, 65);
const CGO_HANDSHAKE: (u16, u16) = (135, 68);

/// A daemon, and what its guards see.
struct Watched {
    name: String,
    implementation: Implementation,
    daemon: Daemon,
    tap: Tap,
}

impl Watched {
    fn start(scene: &Scene, implementation: Implementation, role: &str, lines: &[String]) -> Self {
        let name = format!("{implementation:?}-{role}");
        let tap = Tap::start(scene, &name);
        // A new tor would measure the network with test circuits, and a busy machine would make
        // both programs give up on circuits.
        let lines = [&["LearnCircuitBuildTimeout 0".to_owned()], lines].concat();
        Self { daemon: scene.daemon(implementation, &name, &lines), name, implementation, tap }
    }

    fn traces(&self) -> Vec<Trace> {
        traces(&self.tap)
    }

    fn has_shown(&self, kinds: &[Kind]) -> bool {
        let traces = self.traces();
        kinds.iter().all(|&kind| traces.iter().any(|trace| trace.kind() == Some(kind)))
    }

    /// A way through it that shares no circuit with an earlier visit.
    fn new_visitor(&self) -> Socks {
        self.daemon.socks().with_credentials(&rand::random::<u64>().to_string(), "-")
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the guards of {} saw {:#?}", self.name, self.traces());
        }
    }
}

/// One program's client and service.
struct Side {
    client: Watched,
    service: Watched,
    address: String,
}

impl Side {
    fn start(scene: &Scene, implementation: Implementation, site: &Server, stage: &Stage) -> Self {
        let keys = scene.path(&format!("{implementation:?}-keys"));
        let ports = [(80, site.endpoint()), (upgraded::PORT, stage.server.endpoint())];
        let mut lines = host(&keys, &ports);
        let mut client_lines = Vec::new();
        if implementation == Ours {
            let passes = ["HiddenServiceOnionPass pow", "HiddenServiceOnionPassPrice 1"];
            lines.extend(passes.map(String::from));
            client_lines.push("Log info stdout".to_owned());
        }
        let service = Watched::start(scene, implementation, "service", &lines);
        let client = Watched::start(scene, implementation, "client", &client_lines);
        Self { client, service, address: onion_address(&keys).unwrap() }
    }

    fn visit(&self, other: &Self) {
        assert_eq!(fetch(&self.client.new_visitor(), &other.address, 80), "hello");
    }
}

/// Does `step` again and again, until it says that the guards have seen what was looked for.
#[track_caller]
fn repeat_until(goal: &str, mut step: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !step() {
        assert!(Instant::now() < deadline, "the guards did not see {goal}");
    }
}

#[test]
fn a_guard_sees_tors_circuits() {
    let scene = tap::scene();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let stage = Stage::start();
    let [stock, ours] = [Stock, Ours].map(|program| Side::start(&scene, program, &site, &stage));

    idle::compare(&stock, &ours);
    both_show_every_kind_of_circuit(&stock, &ours);
    upgraded::compare(&stock, &ours, &stage);
    for watched in [&stock.client, &stock.service, &ours.client, &ours.service] {
        let traces = watched.traces();
        println!("The guards of {} saw {traces:#?}", watched.name);
        check_handshakes(watched.implementation, &traces);
        check_early_cells(&traces);
        check_ids(&traces);
        check_closing(&traces);
    }
}

/// Each client visits the other program's service, so that no connection is upgraded.
fn both_show_every_kind_of_circuit(stock: &Side, ours: &Side) {
    use Kind::*;
    repeat_until("every kind of circuit from both programs", || {
        stock.visit(ours);
        ours.visit(stock);
        [stock, ours].iter().all(|Side { client, service, .. }| {
            client.has_shown(&[DescriptorFetch, ClientIntroduction, ClientRendezvous])
                && service.has_shown(&[DescriptorUpload, ServiceIntroduction, ServiceRendezvous])
        })
    });
}

/// tor asks its guard for CGO only from 0.4.9.12 on. That is a difference from earlier releases.
fn check_handshakes(implementation: Implementation, traces: &[Trace]) {
    for trace in traces {
        let (kind, request, answer) = trace.handshake;
        let lengths = (request, answer.unwrap());
        let is_older_tor = implementation == Stock && lengths == PLAIN_HANDSHAKE;
        assert!(kind == NTOR_V3 && (lengths == CGO_HANDSHAKE || is_older_tor), "{trace:?}");
    }
}

fn check_early_cells(traces: &[Trace]) {
    for trace in traces {
        let outbound = trace.outbound();
        let later = outbound.trim_start_matches('E');
        let early = outbound.len() - later.len();
        assert!(
            early <= 8 && (early >= 7 || later.is_empty()) && !later.contains('E'),
            "{trace:?}"
        );
    }
}

/// Ids that were counted up would differ in their lowest bits alone.
fn check_ids(traces: &[Trace]) {
    assert!(traces.iter().all(|trace| trace.id >> 31 == 1));
    let high_bits: BTreeSet<_> = traces.iter().map(|trace| trace.id >> 16).collect();
    assert!(high_bits.len() > traces.len() / 2);
}

/// A circuit that has carried a descriptor stays open for ten minutes, which outlasts this test.
fn check_closing(traces: &[Trace]) {
    for trace in traces.iter().filter(|trace| trace.was_closed_by_daemon()) {
        let reason = &trace.destroy.as_ref().unwrap().body;
        assert!(reason.iter().all(|&byte| byte == 0), "{trace:?}");
        let kind = trace.kind();
        assert!(!matches!(kind, Some(Kind::DescriptorFetch | Kind::DescriptorUpload)), "{trace:?}");
    }
}
