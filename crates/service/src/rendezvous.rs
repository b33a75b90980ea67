//! Meets an admitted client at its rendezvous point, and takes its streams (rend-spec-v3, 4.2).

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use tearless_dir::Purpose;
use tearless_net::{Circuit, Error, Stream};
use tearless_proto::Violation;
use tearless_proto::onion::{Introduction, Offer};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::{Running, backend};

/// Numbers circuits for `HiddenServiceExportCircuitID`, across all services.
static NEXT_CIRCUIT: AtomicU32 = AtomicU32::new(1);

/// An ended stream holds its socket until the backend has read it out. Uncounted, such streams
/// would be a way around `HiddenServiceMaxStreams`.
const SOCKETS_PER_STREAM: usize = 4;

/// Serves one client until its circuit ends.
pub(crate) async fn meet(
    service: Arc<Running>,
    introduction: Introduction,
    offer: Offer,
    permit: OwnedSemaphorePermit,
) {
    // The client does not wait for longer than this.
    let joined =
        timeout(service.network.build_timeout(), join(&service, introduction, offer)).await;
    drop(permit);
    match joined.unwrap_or(Err(Error::Timeout)) {
        Ok(circuit) => {
            tracing::debug!("{service} met a client over {}.", circuit.describe());
            take_streams(&service, &circuit).await;
            circuit.close();
        }
        Err(error) => tracing::debug!("{service} failed to meet a client: {error}."),
    }
}

async fn join(
    service: &Running,
    introduction: Introduction,
    offer: Offer,
) -> Result<Circuit, Error> {
    let view = service.network.view().await;
    let place = &introduction.rendezvous;
    let relay = view.named_by_peer(&place.specifiers, place.onion_key);
    let relay = relay.ok_or(Violation::Malformed("rendezvous point"))?;
    let (agreement, reply) = introduction.answer(offer, &mut tearless_net::key_rng())?;

    // Few tries, because each is a circuit that a stranger can make us build.
    let mut retries = view.params().get("hs_service_max_rdv_failures", 2, 1..=10) - 1;
    let circuit = loop {
        match service.network.circuit(Purpose::Onion(&relay)).await {
            Err(_) if retries > 0 => retries -= 1,
            result => break result?,
        }
    };
    circuit.join_client(reply, &agreement)?;
    Ok(circuit)
}

/// Returns when the circuit has ended, or when the client has earned its end. A stream that is
/// dropped here is refused.
async fn take_streams(service: &Arc<Running>, circuit: &Circuit) {
    let config = &service.config;
    let number = NEXT_CIRCUIT.fetch_add(1, Ordering::Relaxed);
    let mut open: Vec<Weak<Stream>> = Vec::new();
    while let Ok((stream, port)) = circuit.next_stream().await {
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
