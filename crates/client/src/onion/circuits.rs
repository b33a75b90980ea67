//! The two circuits of an attempt: to the rendezvous point, and to an introduction point
//! (<https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use tearless_channel::events::VisitStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{AttemptTimer, HedgedAttempts};
use tearless_dir::Purpose;
use tearless_proto::circuit::UsageError;
use tearless_proto::onion::{Cookie, IntroductionPoint, RendezvousPoint};
use tearless_proto::relay::Command;

use super::visit::Visit;

/// How many paths each of the two circuits may try, each when those before it are overdue.
const MAX_PATHS: usize = 4;
const RENDEZVOUS_HOPS: u32 = 3;

/// A circuit to a rendezvous point, which has answered ESTABLISH_RENDEZVOUS.
pub(super) struct Rendezvous {
    pub(super) circuit: Circuit,
    pub(super) point: RendezvousPoint,
}

impl Rendezvous {
    pub(super) async fn establish(visit: &Visit) -> Result<Self, Error> {
        let attempts = HedgedAttempts::new(&visit.state.network);
        attempts.first_success(MAX_PATHS, |timer, _| Self::attempt(visit, timer)).await
    }

    async fn attempt(visit: &Visit, timer: AttemptTimer) -> Result<Self, Error> {
        let network = &visit.state.network;
        timer.name_service(visit.address);
        let circuit =
            network.try_circuit(Role::ClientRendezvous, Purpose::Rendezvous, &timer).await?;
        let relay = circuit.path().last().ok_or(UsageError::WrongState)?;
        let cookie = Cookie::random(&mut rand::rng());
        let point = RendezvousPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key.ok_or(UsageError::BadOnionKey)?,
            cookie,
        };
        visit.report(VisitStep::RendezvousCircuitOpen(cookie));
        let command = Command::EstablishRendezvous;
        let reply = Command::RendezvousEstablished;
        let answer =
            timer.step(RENDEZVOUS_HOPS, circuit.request(command, cookie.0.to_vec(), reply));
        let expected = network.timeouts().estimate(RENDEZVOUS_HOPS);
        network.count_use(&circuit, Some(expected), answer).await?;
        visit.report(VisitStep::RendezvousEstablished(cookie));
        Ok(Self { circuit, point })
    }
}

/// A circuit to the first of `candidates`, or to a later one if that is overdue. There must be one.
/// A failure without an error means that the introduction point is at an address where no relay
/// can be.
///
/// The first attempt extends the circuit that was last `refused`, if it can. tor does so too, and a
/// guard sees which of the two happens.
///
/// The circuits that lose are closed. Their last relays could link any further use to the service.
pub(super) async fn reach_introduction_point<'a>(
    visit: &Visit,
    candidates: &[&'a IntroductionPoint],
    mut refused: Option<Circuit>,
) -> (&'a IntroductionPoint, Result<Circuit, Option<Error>>) {
    let network = &visit.state.network;
    let tuning = network.config().tuning;
    let width = if tuning.parallel_introductions { candidates.len().min(2) } else { 1 };
    let choice = candidates.len().min(width.saturating_add(tuning.max_hedges));
    let attempt = |timer: AttemptTimer, number: usize| {
        let point = candidates[number % choice];
        let refused = refused.take();
        async move {
            let relay =
                network.directory().view().await.named_by_peer(&point.specifiers, point.onion_key);
            let relay = relay.ok_or((point, None))?;
            // If this fails, the relay that refused may be to blame, and not the next one.
            if let Some(circuit) = refused.filter(|circuit| circuit.can_extend_to(&relay))
                && network.extend_refused(&circuit, &relay, &timer).await.is_ok()
            {
                return Ok((point, circuit));
            }
            timer.name_service(visit.address);
            let built =
                network.try_circuit(Role::ClientIntroduction, Purpose::Onion(&relay), &timer);
            built.await.map(|circuit| (point, circuit)).map_err(|error| (point, Some(error)))
        }
    };
    match HedgedAttempts::abreast(network, width).first_success(MAX_PATHS, attempt).await {
        Ok((point, circuit)) => {
            visit.report(VisitStep::IntroductionCircuitOpen);
            (point, Ok(circuit))
        }
        Err((point, error)) => (point, Err(error)),
    }
}
