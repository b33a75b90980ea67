//! Meets an admitted client at its rendezvous point
//! (<https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use std::sync::Arc;

use tearless_channel::events::ServiceStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::HedgedAttempts;
use tearless_dir::Purpose;
use tearless_proto::{Target, Violation};
use tokio::time::{Instant, timeout};

use crate::admission::inbox::Lane;
use crate::admission::{Admitted, Displaced, Launch};
use crate::running::Running;
use crate::visit;

/// Serves one client until its circuit ends. What only the rendezvous needs is boxed, so that it is
/// freed before the visit begins.
pub(crate) async fn meet(
    service: Arc<Running>,
    request: Box<Admitted>,
    launch: Launch,
    displaced: Displaced,
) {
    let _unfinished = service.withdrawal.hold();
    let effort = (request.lane == Lane::Work).then_some(request.effort);
    let admission = launch.admission.clone();
    let lane = launch.lane;
    let checked = request.checked;
    let disconnections = service.disconnections.subscribe();
    let Some(circuit) = Box::pin(arrive(&service, *request, launch, displaced)).await else {
        return admission.count_failure(lane);
    };
    if !visit::serve(&service, circuit, effort, checked, disconnections).await {
        admission.count_abandoned(lane);
    }
}

/// Makes the rendezvous, and reports how that went.
async fn arrive(
    service: &Running,
    request: Admitted,
    launch: Launch,
    displaced: Displaced,
) -> Option<Circuit> {
    let cookie = request.introduction.rendezvous.cookie;
    let began = Instant::now();
    if !request.point.replay_cache.commit(request.id) {
        return None;
    }
    service.report(ServiceStep::Introduced(request.id, cookie));
    // The client does not wait for longer than this.
    let join = timeout(service.network.timeouts().configured(), join(service, request, &launch));
    let joined = tokio::select! {
        joined = join => joined.unwrap_or(Err(Error::Timeout)),
        _ = displaced => Err(Error::Timeout),
    };
    service.report(match &joined {
        Ok(_) => ServiceStep::RendezvousCircuitOpen(cookie, began.elapsed()),
        Err(error) => {
            // A flood can cause any number of failures, so they are not for an operator's log.
            tracing::trace!("{service} failed to meet a client: {error}.");
            ServiceStep::RendezvousFailed(cookie)
        }
    });
    joined.ok()
}

/// Tries up to `paths`, each when the one before has failed or, if `launch` allows, is overdue.
async fn reach(
    service: &Running,
    relay: &Target,
    mut paths: u32,
    launch: &Launch,
) -> Result<Circuit, Error> {
    let network = &service.network;
    let mut attempts = HedgedAttempts::new(network);
    let mut last_error = Error::Timeout;
    let mut running = 0;
    while let Some(outcome) = attempts
        .next(|timer| {
            paths = paths.checked_sub(1).filter(|_| launch.may_hedge || running == 0)?;
            running += 1;
            timer.name_service(service.identity.address);
            Some(async move {
                let role = Role::ServiceRendezvous;
                let purpose = Purpose::Onion(relay);
                let progress = || launch.note_own_hops_made(network.timeouts().latest_hop_time());
                network
                    .try_circuit_in_steps(role, purpose, &timer, launch.may_take_spare, progress)
                    .await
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

/// Builds a circuit to the client's rendezvous point, and sends RENDEZVOUS1.
async fn join(service: &Running, request: Admitted, launch: &Launch) -> Result<Circuit, Error> {
    let Admitted { point, introduction, confirmation, .. } = request;
    let view = service.network.directory().view().await;
    let place = &introduction.rendezvous;
    let relay = view.named_by_peer(&place.specifiers, place.onion_key);
    let relay = relay.ok_or(Violation::Malformed("rendezvous point"))?;
    let (agreement, reply) =
        introduction.answer(point.offer, &service.kem_keys.all(), &mut tearless_host::key_rng())?;

    // There are few attempts, because each is a circuit that a stranger can make us build.
    let paths = view.params().get("hs_service_max_rdv_failures", 2, 1..=10);
    let build = reach(service, &relay, paths, launch);
    // The client is answered only once its credential is confirmed as spent. So if a crash undoes
    // the spending, the credential has let nobody in.
    let confirm = async { if confirmation.wait().await { Ok(()) } else { Err(Error::Closed) } };
    let circuit = if service.setup().member.is_some() {
        // A proof or a pass that is shown to every machine must cost the cluster only one circuit.
        confirm.await.inspect_err(|_| launch.refund())?;
        build.await?
    } else {
        tokio::try_join!(build, confirm)?.0
    };
    // A revocation closes every introduction point, and may have done so while we built.
    if point.replay_cache.is_closed() && service.setup().authorized_clients.is_some() {
        return Err(Error::Closed);
    }
    circuit.join_client(reply, &agreement, service.setup().issuer().is_some())?;
    Ok(circuit)
}
