//! The two circuits of a try: to the rendezvous point, and to an introduction point.

use tearless_channel::events::VisitStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{Pace, Race};
use tearless_dir::Purpose;
use tearless_proto::circuit::UsageError;
use tearless_proto::onion::{Cookie, IntroductionPoint, RendezvousPoint};
use tearless_proto::relay::Command;

use super::visit::Visit;

/// The paths that either may try while those before are overdue.
const MAX_PATHS: usize = 4;
const RENDEZVOUS_HOPS: u32 = 3;

/// A circuit to a relay that waits for the service on our behalf.
pub(super) struct Meeting {
    pub(super) circuit: Circuit,
    pub(super) point: RendezvousPoint,
}

impl Meeting {
    pub(super) async fn establish(visit: &Visit) -> Result<Self, Error> {
        let race = Race::new(&visit.client.network);
        race.first_success(MAX_PATHS, |pace, _| Self::try_one(visit, pace)).await
    }

    async fn try_one(visit: &Visit, pace: Pace) -> Result<Self, Error> {
        let network = &visit.client.network;
        let circuit =
            network.try_circuit(Role::ClientRendezvous, Purpose::Rendezvous, &pace).await?;
        let relay = circuit.path().last().ok_or(UsageError::WrongState)?;
        let cookie = Cookie::random(&mut rand::rng());
        let point = RendezvousPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key.ok_or(UsageError::BadOnionKey)?,
            cookie,
        };
        visit.report(VisitStep::RendezvousCircuitOpen(cookie));
        let (command, reply) = (Command::EstablishRendezvous, Command::RendezvousEstablished);
        let answer = pace.step(RENDEZVOUS_HOPS, circuit.request(command, cookie.0.to_vec(), reply));
        network.count_use(&circuit, Some(network.patience(RENDEZVOUS_HOPS)), answer).await?;
        visit.report(VisitStep::RendezvousEstablished(cookie));
        Ok(Self { circuit, point })
    }
}

/// A circuit to the first of `candidates`, or to a later one if that is overdue. There must be one.
/// A failure without an error means that the point is at an address where no relay can be.
///
/// The circuits that lose are closed. Their last relays could link any further use to the service.
pub(super) async fn reach_a_point<'a>(
    visit: &Visit,
    candidates: &[&'a IntroductionPoint],
) -> (&'a IntroductionPoint, Result<Circuit, Option<Error>>) {
    let (network, tuning) = (&visit.client.network, visit.client.network.config().tuning);
    let width = if tuning.parallel_introductions { candidates.len().min(2) } else { 1 };
    let choice = if tuning.second_point { candidates.len() } else { width };
    let attempt = |pace: Pace, number: usize| {
        let point = candidates[number % choice];
        async move {
            let relay = network.view().await.named_by_peer(&point.specifiers, point.onion_key);
            let relay = relay.ok_or((point, None))?;
            let built =
                network.try_circuit(Role::ClientIntroduction, Purpose::Onion(&relay), &pace);
            built.await.map(|circuit| (point, circuit)).map_err(|error| (point, Some(error)))
        }
    };
    match Race::abreast(network, width).first_success(MAX_PATHS, attempt).await {
        Ok((point, circuit)) => {
            visit.report(VisitStep::IntroductionCircuitOpen);
            (point, Ok(circuit))
        }
        Err((point, error)) => (point, Err(error)),
    }
}
