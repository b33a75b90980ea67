//! Meets an admitted client at its rendezvous point, and takes its streams (rend-spec-v3, 4.2).

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tearless_dir::Purpose;
use tearless_net::{Circuit, Error, Stream};
use tearless_proto::Violation;
use tokio::time::timeout;

use crate::admission::{Admitted, Launch};
use crate::{Running, backend};

/// Numbers circuits for `HiddenServiceExportCircuitID`, across all services.
static NEXT_CIRCUIT: AtomicU32 = AtomicU32::new(1);

/// An ended stream holds its socket until the backend has read it out. Uncounted, such streams
/// would be a way around `HiddenServiceMaxStreams`.
const SOCKETS_PER_STREAM: usize = 4;
/// Clients come for a stream that waits. A circuit without one only holds our memory.
const FIRST_STREAM_PATIENCE: Duration = Duration::from_secs(30);

/// Serves one client until its circuit ends.
pub(crate) async fn meet(service: Arc<Running>, request: Admitted, mut launch: Launch) {
    let effort = request.spend.is_none().then_some(request.effort);
    let joined = tokio::select! {
        // The client does not wait for longer than this.
        joined = timeout(service.network.build_timeout(), Box::pin(join(&service, request))) => {
            joined.unwrap_or(Err(Error::Timeout))
        }
        () = launch.displaced() => Err(Error::Timeout),
    };
    drop(launch);
    // A flood can cause any number of failures, so they are not for an operator's log.
    let log = |error: &Error| tracing::trace!("{service} failed to meet a client: {error}.");
    let Ok(circuit) = joined.inspect_err(log) else { return };
    let number = NEXT_CIRCUIT.fetch_add(1, Ordering::Relaxed);
    let issue = async {
        match &service.passes {
            Some(passes) => Box::pin(passes.serve(&service, &circuit, number)).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        // First, so that the circuit can be granted passes before a backend hears of it.
        biased;
        () = issue => {}
        () = take_streams(&service, &circuit, number, effort) => {}
    }
    circuit.close();
}

async fn join(service: &Running, request: Admitted) -> Result<Circuit, Error> {
    let Admitted { gate, introduction, spend, .. } = request;
    let view = service.network.view().await;
    let place = &introduction.rendezvous;
    let relay = view.named_by_peer(&place.specifiers, place.onion_key);
    let relay = relay.ok_or(Violation::Malformed("rendezvous point"))?;
    let (agreement, reply) = introduction.answer(gate.offer, &mut tearless_net::key_rng())?;

    // Few tries, because each is a circuit that a stranger can make us build.
    let mut retries = view.params().get("hs_service_max_rdv_failures", 2, 1..=10) - 1;
    let build = async {
        loop {
            match service.network.circuit(Purpose::Onion(&relay)).await {
                Err(_) if retries > 0 => retries -= 1,
                result => break result,
            }
        }
    };
    // If a crash undoes the spend, the pass has not yet let anyone in.
    let store = async {
        match spend {
            Some(spend) => spend.stored().await.map_err(|_| Error::Closed),
            None => Ok(()),
        }
    };
    let (circuit, ()) = tokio::try_join!(build, store)?;
    circuit.join_client(reply, &agreement, service.passes.is_some())?;
    Ok(circuit)
}

/// Returns when the circuit has ended, or when the client has earned its end. A stream that is
/// dropped here is refused. `effort` is `None` if the client showed a pass.
async fn take_streams(service: &Arc<Running>, circuit: &Circuit, number: u32, effort: Option<u32>) {
    let config = &service.config;
    let mut open: Vec<Weak<Stream>> = Vec::new();
    let Ok(Ok(first)) = timeout(FIRST_STREAM_PATIENCE, circuit.next_stream()).await else { return };
    let ticket = || effort.map_or("a pass".into(), |effort| format!("an effort of {effort}"));
    tracing::debug!("{service} met a client with {} over {}.", ticket(), circuit.describe());
    let mut first = Some(first);
    while let Ok((stream, port)) = match first.take() {
        Some(first) => Ok(first),
        None => circuit.next_stream().await,
    } {
        let stream = Arc::new(stream);
        if let Some(limit) = config.max_streams {
            open.retain(|other| other.strong_count() > 0);
            let live = open.iter().filter_map(Weak::upgrade).filter(|other| !other.has_ended());
            if live.count() >= limit || open.len() >= SOCKETS_PER_STREAM * limit {
                tracing::debug!("{service} refused a stream beyond HiddenServiceMaxStreams.");
                if config.max_streams_close_circuit {
                    return;
                }
                continue;
            }
            open.push(Arc::downgrade(&stream));
        }
        if let Some(backend) = service.ports.choose(port) {
            let preamble = config.export_circuit_id.then(|| backend::haproxy_line(number, port));
            tokio::spawn(backend.serve(service.network.config().host.clone(), stream, preamble));
        }
    }
}
