//! Meets a service: one introduction point after another, until the service comes to our
//! rendezvous point (rend-spec-v3, sections 3.2 and 4).

use std::collections::HashMap;
use std::time::Duration;

use rand::seq::SliceRandom;
use tearless_dir::Purpose;
use tearless_net::{Backoff, Circuit, Error, Network};
use tearless_proto::circuit::UsageError;
use tearless_proto::onion::{
    Cookie, Descriptor, IntroductionPoint, PendingRendezvous, RendezvousPoint, parse_introduce_ack,
};
use tearless_proto::relay::Command;
use tokio::time::{Instant, timeout};
use tor_hscrypto::pk::HsId;

use super::descriptors::{Descriptors, Known, Record};
use crate::failure::Failure;

/// A point that may have failed through no fault of its own gets a second try.
const TRIES_PER_POINT: u8 = 2;
/// How long we go on although every point has failed: a service that has just lost its guard is
/// back at the same points within seconds.
const PERSISTENCE: Duration = Duration::from_secs(10);

/// A circuit to a relay that waits for the service on our behalf.
struct Meeting {
    circuit: Circuit,
    point: RendezvousPoint,
}

/// How one try went wrong.
enum Setback {
    /// The point does not know the service, or is unusable. Asking again would not help.
    Refused,
    Introduction(Error),
    Rendezvous(Error),
}

/// Builds a circuit whose last hop is the service at `address`.
pub(super) async fn meet(
    network: &Network,
    descriptors: &Descriptors,
    address: HsId,
) -> Result<Circuit, Failure> {
    let slot = descriptors.slot(address);
    let (mut tries, began) = (HashMap::new(), Instant::now());
    let mut meeting = None;
    let mut failure = Failure::IntroductionFailed;
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
    loop {
        let mut record = slot.lock().await;
        let known = record.descriptor(network, address).await?;
        if began.elapsed() < PERSISTENCE && next_point(&known.descriptor, &tries, &record).is_none()
        {
            tries.clear();
        }
        let point = next_point(&known.descriptor, &tries, &record).ok_or(failure)?;
        drop(record);
        let outcome = introduce(network, &known, point, &mut meeting).await;
        slot.lock().await.note_attempt(point, outcome.is_ok());
        let setback = match outcome {
            Ok(circuit) => return Ok(circuit),
            Err(setback) => setback,
        };
        if let Setback::Introduction(error) | Setback::Rendezvous(error) = &setback {
            tracing::debug!("An attempt to reach an onion service failed: {error}.");
        }
        let cost;
        (cost, failure) = match setback {
            Setback::Refused => (TRIES_PER_POINT, Failure::IntroductionFailed),
            Setback::Introduction(Error::Timeout) => (1, Failure::IntroductionTimedOut),
            Setback::Introduction(_) => (1, Failure::IntroductionFailed),
            Setback::Rendezvous(_) => (1, Failure::RendezvousFailed),
        };
        *tries.entry(point.auth_key).or_default() += cost;
        backoff.wait().await;
    }
}

/// One of the least tried points, at random.
fn next_point<'a>(
    descriptor: &'a Descriptor,
    tries: &HashMap<[u8; 32], u8>,
    record: &Record,
) -> Option<&'a IntroductionPoint> {
    let tried = |point: &&IntroductionPoint| tries.get(&point.auth_key).copied().unwrap_or(0);
    let mut points: Vec<_> = descriptor.introduction_points.iter().collect();
    points.shuffle(&mut rand::rng());
    points.retain(|point| tried(point) < TRIES_PER_POINT);
    points.into_iter().min_by_key(|point| (tried(point), record.is_suspect(point)))
}

/// One try. It leaves in `spare` a meeting of which the service cannot have heard.
async fn introduce(
    network: &Network,
    known: &Known,
    point: &IntroductionPoint,
    spare: &mut Option<Meeting>,
) -> Result<Circuit, Setback> {
    let relay = network.view().await.named_by_peer(&point.specifiers, point.onion_key);
    let relay = relay.ok_or(Setback::Refused)?;
    let reusable = spare.take().filter(|meeting| !meeting.circuit.is_closed());
    let meeting = async {
        match reusable {
            Some(meeting) => Ok(meeting),
            None => Meeting::establish(network).await,
        }
    };
    let (meeting, introduction) = tokio::join!(meeting, network.circuit(Purpose::Onion(&relay)));
    let Meeting { circuit, point: place } = spare.insert(meeting.map_err(Setback::Rendezvous)?);
    let introduction = introduction.map_err(Setback::Introduction)?;

    let (subcredential, offer) = (&known.blinded.subcredential, known.descriptor.offer);
    let (pending, request) =
        PendingRendezvous::new(point, subcredential, offer, place, &mut tearless_net::key_rng())
            .map_err(|_| Setback::Refused)?;
    let circuit = circuit.clone();
    circuit.await_rendezvous(pending).map_err(Setback::Rendezvous)?;
    let told = spare.take();

    // The service's answer may overtake the acknowledgement, or arrive although that is lost.
    let patience = network.build_timeout() / 2;
    let refusal = async move {
        let reply = introduction.request(Command::Introduce1, request, Command::IntroduceAck);
        let reply = timeout(patience, reply).await.unwrap_or(Err(Error::Timeout));
        drop(introduction);
        match reply.and_then(|body| Ok(parse_introduce_ack(&body)?)) {
            Ok(0) => {
                tokio::time::sleep(patience).await;
                Setback::Rendezvous(Error::Timeout)
            }
            Ok(_) => Setback::Refused,
            Err(error) => Setback::Introduction(error),
        }
    };
    let setback = tokio::select! {
        joined = circuit.hop_added() => match joined {
            Ok(()) => return Ok(circuit),
            Err(error) => Setback::Rendezvous(error),
        },
        setback = refusal => setback,
    };
    if matches!(setback, Setback::Refused) {
        *spare = told;
    }
    Err(setback)
}

impl Meeting {
    async fn establish(network: &Network) -> Result<Self, Error> {
        let circuit = network.circuit(Purpose::Rendezvous).await?;
        let relay = circuit.path().last().ok_or(UsageError::WrongState)?;
        let point = RendezvousPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key.ok_or(UsageError::BadOnionKey)?,
            cookie: Cookie::random(&mut rand::rng()),
        };
        let (command, reply) = (Command::EstablishRendezvous, Command::RendezvousEstablished);
        let established = circuit.request(command, point.cookie.0.to_vec(), reply);
        timeout(network.build_timeout(), established).await??;
        Ok(Self { circuit, point })
    }
}
