//! Meets an admitted client at its rendezvous point (rend-spec-v3, 4.2).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tearless_channel::events::ServiceStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{Network, Race};
use tearless_dir::Purpose;
use tearless_proto::{Target, Violation};
use tokio::time::{Instant, timeout};

use crate::admission::{Admitted, Launch};
use crate::{Running, visit};

/// Serves one client until its circuit ends. All that only its arrival needs is boxed, and so freed.
pub(crate) async fn meet(service: Arc<Running>, request: Box<Admitted>, launch: Launch) {
    let effort = request.spend.is_none().then_some(request.effort);
    let Some(circuit) = Box::pin(arrive(&service, *request, launch)).await else { return };
    visit::serve(&service, circuit, effort).await;
}

async fn arrive(service: &Running, request: Admitted, mut launch: Launch) -> Option<Circuit> {
    let (cookie, began) = (request.introduction.rendezvous.cookie, Instant::now());
    request.gate.commit(request.id).then_some(())?;
    service.report(ServiceStep::Introduced(request.id, cookie));
    service.health.launched.fetch_add(1, Relaxed);
    // The client does not wait for longer than this.
    let join = timeout(service.network.build_timeout(), join(service, request, launch.is_calm()));
    let joined = tokio::select! {
        joined = join => joined.unwrap_or(Err(Error::Timeout)),
        () = launch.displaced() => Err(Error::Timeout),
    };
    service.report(match &joined {
        Ok(_) => ServiceStep::RendezvousCircuitOpen(cookie, began.elapsed()),
        Err(error) => {
            // A flood can cause any number of failures, so they are not for an operator's log.
            tracing::trace!("{service} failed to meet a client: {error}.");
            service.health.failed.fetch_add(1, Relaxed);
            ServiceStep::RendezvousFailed(cookie)
        }
    });
    joined.ok()
}

/// Tries up to `paths`, each when the one before has failed or, if `may_overlap`, is overdue.
async fn reach(
    network: &Network,
    relay: &Target,
    mut paths: u32,
    may_overlap: bool,
) -> Result<Circuit, Error> {
    let (mut race, mut last_error, mut running) = (Race::new(network), Error::Timeout, 0);
    while let Some(outcome) = race
        .next(|pace| {
            paths = paths.checked_sub(1).filter(|_| may_overlap || running == 0)?;
            running += 1;
            Some(async move {
                network.try_circuit(Role::ServiceRendezvous, Purpose::Onion(relay), &pace).await
            })
        })
        .await
    {
        running -= 1;
        match outcome {
            Ok(circuit) => return Ok(circuit),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

async fn join(service: &Running, request: Admitted, is_calm: bool) -> Result<Circuit, Error> {
    let Admitted { gate, introduction, spend, .. } = request;
    let view = service.network.view().await;
    let place = &introduction.rendezvous;
    let relay = view.named_by_peer(&place.specifiers, place.onion_key);
    let relay = relay.ok_or(Violation::Malformed("rendezvous point"))?;
    let (agreement, reply) = introduction.answer(gate.offer, &mut tearless_host::key_rng())?;

    // Few tries, because each is a circuit that a stranger can make us build.
    let paths = view.params().get("hs_service_max_rdv_failures", 2, 1..=10);
    let build = reach(&service.network, &relay, paths, is_calm);
    // If a crash undoes the spend, the pass has not yet let anyone in.
    let store = async {
        match spend {
            Some(spend) => spend.stored().await.map_err(|_| Error::Closed),
            None => Ok(()),
        }
    };
    let (circuit, ()) = tokio::try_join!(build, store)?;
    circuit.assign_to(service.identity.address);
    circuit.join_client(reply, &agreement, service.setup().issuer().is_some())?;
    Ok(circuit)
}
