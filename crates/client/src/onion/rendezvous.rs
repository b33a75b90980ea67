//! Meets a service: one introduction point after another, until the service comes to our
//! rendezvous point (rend-spec-v3, sections 3.2 and 4).
//!
//! A flooded service drops requests without a word. So silence soon brings another try, with a
//! better ticket, while the earlier ones stay open in case the service is only slow.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rand::seq::SliceRandom;
use tearless_dir::Purpose;
use tearless_net::{Backoff, Circuit, Error, Network};
use tearless_proto::circuit::UsageError;
use tearless_proto::onion::{
    Cookie, Defences, IntroductionPoint, PendingRendezvous, RendezvousPoint, parse_introduce_ack,
};
use tearless_proto::relay::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::descriptors::{Known, Record, Slot};
use super::tickets::{Tickets, TooMuchWork, Visit};
use crate::failure::Failure;

/// A point that may have failed through no fault of its own gets a second try.
const TRIES_PER_POINT: u8 = 2;
/// How long we go on although every point has refused: a service that has just lost its guard is
/// back at the same points within seconds.
const PERSISTENCE: Duration = Duration::from_secs(10);
/// The same, once a circuit of ours has failed. That may be any relay's fault, and says little
/// about the service.
const PERSISTENCE_PAST_RELAYS: Duration = Duration::from_secs(40);
/// The least wait for a service with defences, and for one without, where there is no better ticket
/// and haste only adds to the load. On a slow network it is a multiple of the time that our own
/// circuits took, since the service must build one like them.
const SILENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];
const SILENCE_IN_BUILD_TIMES: u32 = 3;
const MAX_SILENCES: u32 = 16;

/// A circuit to a relay that waits for the service on our behalf.
struct Meeting {
    circuit: Circuit,
    point: RendezvousPoint,
}

/// How one try went wrong.
enum Setback {
    /// The point does not know the service, or is unusable. Asking again would not help.
    Refused,
    /// The service has the request, and may yet answer it on this circuit.
    Silence(Circuit),
    TooMuchWork,
    Introduction(Error),
    Rendezvous(Error),
}

/// A circuit to a service, and how we got it.
pub(super) struct Met {
    pub(super) circuit: Circuit,
    pub(super) known: Arc<Known>,
    by_pass: bool,
}

/// The tries of one connection.
struct Approach<'a> {
    visit: Visit<'a>,
    slot: Slot,
    tickets: Tickets,
    /// A meeting of which the service cannot have heard.
    spare: Option<Meeting>,
    /// For each point by its authentication key, its failures and the silences after it.
    tries: HashMap<[u8; 32], (u8, u8)>,
}

/// Builds a circuit whose last hop is the service.
pub(super) async fn meet(visit: Visit<'_>) -> Result<Met, Failure> {
    let slot = visit.client.descriptors.slot(visit.address);
    let passes = slot.lock().await.unanswered.clone();
    let tickets = Tickets::new(visit.client.spending(visit.party), passes.clone());
    let approach = Approach { visit, slot, tickets, spare: None, tries: HashMap::new() };
    let (unanswered, mut handed_over) = mpsc::channel(MAX_SILENCES as usize);
    let mut open = FuturesUnordered::<BoxFuture<'_, Option<Met>>>::new();
    let mut tries = std::pin::pin!(approach.keep_trying(unanswered));
    let met = loop {
        tokio::select! {
            outcome = &mut tries => break outcome?,
            Some(answer) = open.next() => {
                if let Some(met) = answer {
                    break met;
                }
            }
            Some(met) = handed_over.recv() => {
                open.push(late_answer(&visit.client.network, met).boxed());
            }
        }
    };
    if met.by_pass {
        passes.note_answer();
    }
    Ok(met)
}

async fn late_answer(network: &Network, met: Met) -> Option<Met> {
    let answer = timeout(network.build_timeout() / 2, met.circuit.hop_added()).await;
    matches!(answer, Ok(Ok(()))).then_some(met)
}

impl Approach<'_> {
    async fn keep_trying(mut self, unanswered: mpsc::Sender<Met>) -> Result<Met, Failure> {
        let (network, slot, began) =
            (&self.visit.client.network, self.slot.clone(), Instant::now());
        let mut persistence = PERSISTENCE;
        let mut failure = Failure::IntroductionFailed;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
        loop {
            let mut record = slot.lock().await;
            let known =
                record.descriptor(network, self.visit.address, self.tickets.silences() > 0).await?;
            if known.is_too_weak {
                tracing::warn!("Refused to connect: {}.", Failure::NotPostQuantum);
                return Err(Failure::NotPostQuantum);
            }
            if began.elapsed() < persistence && self.next_point(&known, &record).is_none() {
                self.tries.clear();
            }
            let point = self.next_point(&known, &record).ok_or(failure)?;
            drop(record);

            let outcome = self.introduce(&known, point).await;
            let met = |circuit| Met {
                circuit,
                known: known.clone(),
                by_pass: self.tickets.showed_pass(),
            };
            let mut record = slot.lock().await;
            // In a flood every point is silent. One is to blame only if another then works.
            if outcome.is_ok() {
                self.tries.keys().for_each(|auth_key| record.note_attempt(auth_key, false));
            }
            if !matches!(outcome, Err(Setback::Silence(_) | Setback::TooMuchWork)) {
                record.note_attempt(&point.auth_key, outcome.is_ok());
            }
            drop(record);
            if let Err(Setback::Introduction(error) | Setback::Rendezvous(error)) = &outcome {
                tracing::debug!("An attempt to reach an onion service failed: {error}.");
                persistence = PERSISTENCE_PAST_RELAYS;
            }
            let (failures, silences) = self.tries.entry(point.auth_key).or_default();
            let cost;
            (cost, failure) = match outcome {
                Ok(circuit) => return Ok(met(circuit)),
                Err(Setback::TooMuchWork) => return Err(Failure::TooMuchWork),
                Err(Setback::Silence(circuit)) => {
                    tracing::debug!("An onion service has not answered yet; trying again.");
                    let _has_room = unanswered.try_send(met(circuit));
                    self.tickets.note_silence();
                    if self.tickets.silences() == MAX_SILENCES {
                        return Err(Failure::RendezvousFailed);
                    }
                    *silences += 1;
                    failure = Failure::RendezvousFailed;
                    continue;
                }
                Err(Setback::Refused) => (TRIES_PER_POINT, Failure::IntroductionFailed),
                Err(Setback::Introduction(Error::Timeout)) => (1, Failure::IntroductionTimedOut),
                Err(Setback::Introduction(_)) => (1, Failure::IntroductionFailed),
                Err(Setback::Rendezvous(_)) => (1, Failure::RendezvousFailed),
            };
            *failures += cost;
            backoff.wait().await;
        }
    }

    /// One of the least tried points, at random.
    fn next_point<'a>(&self, known: &'a Known, record: &Record) -> Option<&'a IntroductionPoint> {
        let tried = |point: &IntroductionPoint| {
            self.tries.get(&point.auth_key).copied().unwrap_or_default()
        };
        let mut points: Vec<_> = known.descriptor.introduction_points.iter().collect();
        points.shuffle(&mut rand::rng());
        points.retain(|point| tried(point).0 < TRIES_PER_POINT);
        points.into_iter().min_by_key(|point| (tried(point), record.is_suspect(point)))
    }

    /// One try. Its work is done while its circuits are built.
    async fn introduce(
        &mut self,
        known: &Known,
        point: &IntroductionPoint,
    ) -> Result<Circuit, Setback> {
        let network = &self.visit.client.network;
        let relay = network.view().await.named_by_peer(&point.specifiers, point.onion_key);
        let relay = relay.ok_or(Setback::Refused)?;
        let reusable = self.spare.take().filter(|meeting| !meeting.circuit.is_closed());
        let meeting = async {
            match reusable {
                Some(meeting) => Ok(meeting),
                None => Meeting::establish(network).await,
            }
        };
        let began = Instant::now();
        let circuits = async {
            (tokio::join!(meeting, network.circuit(Purpose::Onion(&relay))), began.elapsed())
        };
        let work = self.tickets.prepare(self.visit, known);
        let (((meeting, introduction), build_time), ticket) = tokio::join!(circuits, work);
        let ticket = ticket.map_err(|TooMuchWork| Setback::TooMuchWork)?;
        let meeting = meeting.map_err(Setback::Rendezvous)?;
        let introduction = match introduction {
            Ok(introduction) => introduction,
            Err(error) => {
                self.spare = Some(meeting);
                return Err(Setback::Introduction(error));
            }
        };
        let ticket = match ticket {
            Some(ticket) => ticket,
            None => self.tickets.take_pass(self.visit, known).await,
        };

        let (subcredential, offer) = (&known.blinded.subcredential, known.descriptor.offer);
        let (place, rng) = (&meeting.point, &mut tearless_net::key_rng());
        let (pending, request) =
            PendingRendezvous::new(point, subcredential, offer, place, ticket, rng)
                .map_err(|_| Setback::Refused)?;
        let circuit = meeting.circuit.clone();
        circuit.await_rendezvous(pending).map_err(Setback::Rendezvous)?;

        // The service's answer may overtake the acknowledgement, or arrive although that is lost.
        let patience = network.build_timeout() / 2;
        let refusal = async {
            let reply = introduction.request(Command::Introduce1, request, Command::IntroduceAck);
            let reply = timeout(patience, reply).await.unwrap_or(Err(Error::Timeout));
            drop(introduction);
            match reply.and_then(|body| Ok(parse_introduce_ack(&body)?)) {
                Ok(0) => {
                    let least =
                        SILENCE[usize::from(known.descriptor.defences == Defences::default())];
                    sleep(least.max(SILENCE_IN_BUILD_TIMES * build_time).min(patience)).await;
                    Setback::Silence(circuit.clone())
                }
                Ok(_) => Setback::Refused,
                Err(error) => Setback::Introduction(error),
            }
        };
        let setback = tokio::select! {
            joined = circuit.hop_added() => match joined {
                Ok(()) => return Ok(meeting.circuit),
                Err(error) => Setback::Rendezvous(error),
            },
            setback = refusal => setback,
        };
        if matches!(setback, Setback::Refused) {
            self.spare = Some(meeting);
        }
        Err(setback)
    }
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
