//! What happens on a visitor's circuit once the rendezvous is made.
//!
//! The circuit and each of its streams hold a place, out of those that the visitors of all services
//! share, and end if it is given to another.
//!
//! <https://spec.torproject.org/rend-spec/managing-streams.html>

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tearless_channel::{Circuit, Error, Stream, VisitorPermit};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::accept::Incoming;
use crate::backend::{self, Backend, VirtualPort};
use crate::running::Running;
use crate::status::Loss;

/// An ended stream holds its socket until the backend has read it out. Uncounted, such streams
/// would be a way around `HiddenServiceMaxStreams`.
const SOCKETS_PER_STREAM: usize = 4;
/// A client makes a rendezvous because it has a stream waiting. A circuit without one only holds
/// our memory.
const FIRST_STREAM_TIMEOUT: Duration = Duration::from_secs(30);
/// The relays between us and a visitor.
const HOPS_TO_VISITOR: u32 = 7;
/// The least and the most time that is allowed for cells which no SENDME will acknowledge.
const MIN_LAST_CELLS_TIME: Duration = Duration::from_secs(2);
const MAX_LAST_CELLS_TIME: Duration = Duration::from_secs(10);
/// How long a visitor may take to acknowledge the rest, and how often we look whether it has.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(120);
const ACKNOWLEDGEMENT_CHECK: Duration = Duration::from_millis(250);

struct Visit<'a> {
    service: &'a Arc<Running>,
    circuit: &'a Circuit,
    /// What backends and controllers call the circuit.
    number: u32,
    /// When the visitor's request passed its checks.
    checked: Instant,
    /// Each stream holds a receiver of this until it has ended.
    unfinished: watch::Sender<()>,
    /// How many streams the visitor has asked for.
    requests: watch::Sender<u64>,
}

/// Serves one visitor until its circuit ends. `effort` is `None` if it showed a pass. Returns
/// whether it asked for any stream.
pub(crate) async fn serve(
    service: &Arc<Running>,
    circuit: Circuit,
    effort: Option<u32>,
    checked: Instant,
    mut disconnections: watch::Receiver<()>,
) -> bool {
    // The PROXY line has room for only 32 bits.
    let number = circuit.id() as u32;
    let visit = Visit {
        service,
        circuit: &circuit,
        number,
        checked,
        unfinished: watch::Sender::new(()),
        requests: watch::Sender::new(0),
    };
    let passes = service.setup().issuer().cloned();
    let is_issuing = || service.issues_passes();
    let issue = async {
        match &passes {
            Some(passes) => Box::pin(passes.serve(&is_issuing, &circuit, number)).await,
            None => std::future::pending().await,
        }
    };
    let mut has_asked = false;
    service.health.open_circuits.fetch_add(1, Relaxed);
    tokio::select! {
        biased;
        _ = disconnections.changed() => {}
        // This is polled ahead of the streams, so that the circuit can be granted passes before a
        // backend hears of it.
        () = issue => {}
        () = visit.hold_place(effort, &mut has_asked) => {}
        () = visit.outlast_service() => {}
        () = visit.outlast_drain() => {}
    }
    service.health.open_circuits.fetch_sub(1, Relaxed);
    circuit.close();
    if circuit.closed().await == Error::Overloaded {
        service.count_loss(Loss::EvictedCircuit);
    }
    has_asked
}

impl Visit<'_> {
    /// Returns when the circuit has ended, or should end.
    async fn hold_place(&self, effort: Option<u32>, has_asked: &mut bool) {
        let Self { service, circuit, .. } = *self;
        let Ok(Ok(first)) = timeout(FIRST_STREAM_TIMEOUT, circuit.next_stream()).await else {
            return;
        };
        *has_asked = true;
        service.setup().admission.count_visit(self.checked);
        let credential =
            || effort.map_or("a pass".into(), |effort| format!("an effort of {effort}"));
        tracing::debug!(
            "{service} met a client with {} over {}.",
            credential(),
            circuit.describe()
        );
        // The place is claimed only now, so that a flood's circuits, at whose ends nobody waits,
        // displace no visitor.
        if let Some(place) = Box::pin(circuit.claim_permit()).await {
            tokio::select! {
                () = self.take_streams(first) => return,
                () = place.evicted() => {}
            }
        }
        service.count_loss(Loss::EvictedCircuit);
    }

    /// Returns when the circuit has ended, or when the client has misbehaved. A stream that is
    /// dropped here is refused.
    async fn take_streams(&self, first: (Stream, u16)) {
        let service = self.service;
        let mut open: Vec<Weak<Stream>> = Vec::new();
        let mut first = Some(first);
        while let Ok((stream, port)) = match first.take() {
            Some(first) => Ok(first),
            None => self.circuit.next_stream().await,
        } {
            self.requests.send_modify(|count| *count += 1);
            // The port of a removed service's backend may soon be another program's. And a request
            // that was withdrawn at once must not cost another visitor its socket.
            if !*service.is_hosted.borrow() || (stream.has_ended() && !stream.has_unread()) {
                continue;
            }
            let stream = Arc::new(stream);
            let setup = service.setup();
            let config = &setup.config;
            if let Some(limit) = config.max_streams {
                open.retain(|other| other.strong_count() > 0);
                let live = open.iter().filter_map(Weak::upgrade).filter(|other| !other.has_ended());
                if live.count() >= limit || open.len() >= SOCKETS_PER_STREAM * limit {
                    service.count_loss(Loss::OverMaxStreams);
                    if config.max_streams_close_circuit {
                        return;
                    }
                    continue;
                }
                open.push(Arc::downgrade(&stream));
            }
            let Some(backend) = setup.ports.choose(port) else {
                // A scanner then needs a new circuit, with its proof of work, for each port.
                if config.allow_unknown_ports {
                    continue;
                }
                return;
            };
            let unfinished = self.unfinished.subscribe();
            let Some(place) = Box::pin(stream.claim_socket()).await else {
                service.count_loss(Loss::RefusedStream);
                continue;
            };
            let preamble =
                config.export_circuit_id.then(|| backend::haproxy_line(self.number, port));
            let task = carry(service.clone(), backend, stream, preamble, place, unfinished);
            service.network.tasks().spawn(task);
        }
    }

    /// Returns once the service has been removed, the streams have ended, and their data has
    /// reached the visitor. A visitor who kept the circuit would go on asking there, and never find
    /// the service if it came back.
    async fn outlast_service(&self) {
        drop(self.service.is_hosted.subscribe().wait_for(|is_hosted| !is_hosted).await);
        self.unfinished.closed().await;
        let _never_acknowledged =
            Box::pin(timeout(ACKNOWLEDGEMENT_TIMEOUT, self.delivered())).await;
    }

    /// Returns once the service is draining, and the circuit has fallen idle with all of its data
    /// delivered. Until then new streams are served: a stock client sends them down the circuit that
    /// it has, and takes a refusal for the service's last word.
    async fn outlast_drain(&self) {
        Box::pin(self.service.withdrawal.draining()).await;
        let mut requests = self.requests.subscribe();
        // A visitor who has only just been met has a stream on its way.
        drop(Box::pin(requests.wait_for(|&count| count > 0)).await);
        loop {
            requests.mark_unchanged();
            self.unfinished.closed().await;
            let _never_acknowledged =
                Box::pin(timeout(ACKNOWLEDGEMENT_TIMEOUT, self.delivered())).await;
            if self.unfinished.is_closed() && !requests.has_changed().unwrap_or(false) {
                return;
            }
        }
    }

    /// Returns once our last cells must have arrived. A relay that is told to destroy a circuit
    /// drops the cells that it still has for it.
    async fn delivered(&self) {
        let grace = self
            .service
            .network
            .timeouts()
            .estimate(HOPS_TO_VISITOR)
            .clamp(MIN_LAST_CELLS_TIME, MAX_LAST_CELLS_TIME);
        let mut remaining = grace.saturating_sub(self.circuit.idle_time());
        while self.circuit.awaits_acknowledgement() {
            remaining = grace;
            sleep(ACKNOWLEDGEMENT_CHECK).await;
        }
        sleep(remaining).await;
    }
}

/// Joins `stream` to `backend` for as long as it keeps its place.
async fn carry(
    service: Arc<Running>,
    backend: Arc<VirtualPort>,
    stream: Arc<Stream>,
    preamble: Option<String>,
    place: VisitorPermit,
    unfinished: watch::Receiver<()>,
) {
    let _open = service.health.streams.open();
    // The backend may still be reading an upload when the circuit has ended.
    let _unfinished = service.withdrawal.hold();
    let host = &service.network.config().host;
    let meter = service.health.meter(backend.number);
    let serve = async {
        if backend.backend == Backend::Accept {
            Box::pin(lend_to_program(&service, stream.clone(), backend.number)).await;
        } else {
            backend.serve(host, &stream, preamble, &meter).await;
        }
    };
    let note_end = async {
        stream.ended().await;
        drop(unfinished);
        std::future::pending().await
    };
    let is_evicted = tokio::select! {
        biased;
        () = place.evicted() => true,
        () = serve => stream.was_shed(),
        never = note_end => never,
    };
    if is_evicted {
        stream.note_cut_short();
        service.count_loss(Loss::EvictedStream);
    }
}

/// Queues `stream` to be accepted, and returns when the program that hosts us is done with it.
async fn lend_to_program(service: &Running, stream: Arc<Stream>, port: u16) {
    let (stream, loan) = stream.lend(service.health.meter(port));
    if service.accept_queue.push(Incoming { stream, port }).is_some() {
        service.count_loss(Loss::Unaccepted);
    }
    // The service may have been stopped since this stream's task began.
    if !*service.is_hosted.borrow() {
        service.accept_queue.clear();
    }
    loan.returned().await;
}
