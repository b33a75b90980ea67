//! What happens on a visitor's circuit once the rendezvous is made.
//!
//! <https://spec.torproject.org/rend-spec/managing-streams.html>

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tearless_channel::{Circuit, Stream};
use tokio::time::timeout;

use crate::{Running, backend};

/// An ended stream holds its socket until the backend has read it out. Uncounted, such streams
/// would be a way around `HiddenServiceMaxStreams`.
const SOCKETS_PER_STREAM: usize = 4;
/// Clients come for a stream that waits. A circuit without one only holds our memory.
const FIRST_STREAM_PATIENCE: Duration = Duration::from_secs(30);

/// Serves one visitor until its circuit ends. `effort` is `None` if it showed a pass.
pub(crate) async fn serve(service: &Arc<Running>, circuit: Circuit, effort: Option<u32>) {
    let health = &service.health;
    // The PROXY line has room for no more.
    let number = circuit.id() as u32;
    let passes = service.setup().issuer().cloned();
    let issue = async {
        match &passes {
            Some(passes) => Box::pin(passes.serve(service, &circuit, number)).await,
            None => std::future::pending().await,
        }
    };
    health.open_circuits.fetch_add(1, Relaxed);
    tokio::select! {
        // First, so that the circuit can be granted passes before a backend hears of it.
        biased;
        () = issue => {}
        () = take_streams(service, &circuit, number, effort) => {}
        () = service.dismiss_visitors.notified() => {}
    }
    health.open_circuits.fetch_sub(1, Relaxed);
    circuit.close();
}

/// Returns when the circuit has ended, or when the client has earned its end. A stream that is
/// dropped here is refused. `effort` is `None` if the client showed a pass.
async fn take_streams(service: &Arc<Running>, circuit: &Circuit, number: u32, effort: Option<u32>) {
    let mut open: Vec<Weak<Stream>> = Vec::new();
    let Ok(Ok(first)) = timeout(FIRST_STREAM_PATIENCE, circuit.next_stream()).await else { return };
    let ticket = || effort.map_or("a pass".into(), |effort| format!("an effort of {effort}"));
    tracing::debug!("{service} met a client with {} over {}.", ticket(), circuit.describe());
    let mut first = Some(first);
    while let Ok((stream, port)) = match first.take() {
        Some(first) => Ok(first),
        None => circuit.next_stream().await,
    } {
        let (stream, setup) = (Arc::new(stream), service.setup());
        let config = &setup.config;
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
        if let Some(backend) = setup.ports.choose(port) {
            let preamble = config.export_circuit_id.then(|| backend::haproxy_line(number, port));
            tokio::spawn(backend.serve(service.clone(), stream, preamble));
        }
    }
}
