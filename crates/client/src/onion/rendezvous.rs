//! Meets a service: one introduction point after another, until the service comes to our
//! rendezvous point (rend-spec-v3, sections 3.2 and 4).
//!
//! A flooded service drops requests without a word. So silence soon brings another try, with a
//! better credential, while the earlier ones stay open in case the service is only slow.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, MaybeDone, maybe_done};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rand::seq::SliceRandom;
use tearless_channel::events::{Stage, VisitStep};
use tearless_channel::{Circuit, Error};
use tearless_host::Backoff;
use tearless_proto::onion::{
    Cookie, Defences, IntroductionPoint, PendingRendezvous, Sealed, parse_introduce_ack,
};
use tearless_proto::relay::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::approaches::{Meeting, reach_a_point};
use super::credentials::{Credentials, TooMuchWork};
use super::descriptors::{Known, Record, Slot};
use super::purses::Unanswered;
use super::visit::Visit;
use crate::failure::Failure;

/// A point that may have failed through no fault of its own gets a second try.
const TRIES_PER_POINT: u8 = 2;
/// How long we go on although every point has refused: a service that has just lost its guard is
/// back at the same points within seconds.
const PERSISTENCE: Duration = Duration::from_secs(10);
/// The same, once a circuit of ours has failed. That may be any relay's fault, and says little
/// about the service.
const PERSISTENCE_PAST_RELAYS: Duration = Duration::from_secs(40);
/// The least wait for a service with defences, and for one without, where there is no better credential
/// and haste only adds to the load.
const SILENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(8)];
/// The first waits are always short: a stalled relay may be on the way of several tries.
const HASTY_SILENCES: u32 = 4;
/// On a slow network it is the time for a whole circuit, since the service may have to build one.
const SILENCE_HOPS: u32 = 1 + 2 + 3 + 4;
const MAX_SILENCES: u32 = 16;
const INTRODUCTION_HOPS: u32 = 4;

/// How one try went wrong.
enum Setback {
    /// The point does not know the service, or is unusable. Asking again would not help.
    Refused,
    /// The service has the request, and may yet answer it.
    Silence(Pending),
    /// The point has not said so yet, and may still pass the request on.
    Overdue(Pending),
    TooMuchWork,
    Introduction(Error),
    Rendezvous(Error),
}

/// A circuit to a service, and how we got it.
pub(super) struct Met {
    pub(super) circuit: Circuit,
    pub(super) known: Arc<Known>,
    cookie: Cookie,
    /// Where its pass is counted, if it showed one.
    unanswered_pass: Option<Unanswered>,
}

/// A try that the service may still answer.
struct Pending {
    met: Met,
    /// Closing it could destroy a request that is still on its way.
    _introduction: Option<Circuit>,
}

/// The tries of one connection.
struct Approach<'a> {
    visit: &'a Visit,
    slot: Slot,
    credentials: Credentials,
    /// A meeting of which the service cannot have heard, or the setting up of one.
    spare: MaybeDone<BoxFuture<'a, Result<Meeting, Error>>>,
    /// For each point by its authentication key, its failures and the silences after it.
    tries: HashMap<[u8; 32], (u8, u8)>,
    /// The acknowledgements that were overdue. Each gives the next more time.
    overdue: u32,
    /// Whether its one try so far was refused, at a service that takes proofs of work.
    was_refused: bool,
}

/// Builds a circuit whose last hop is the service.
pub(super) async fn meet(visit: &Visit) -> Result<Met, Failure> {
    let slot = visit.requester.descriptor_slot(visit.address);
    let credentials = Credentials::new(visit.client.spending(visit.requester.party));
    let approach = Approach {
        visit,
        slot,
        credentials,
        spare: MaybeDone::Gone,
        tries: HashMap::new(),
        overdue: 0,
        was_refused: false,
    };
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
            Some(pending) = handed_over.recv() => open.push(late_answer(visit, pending).boxed()),
        }
    };
    if let Some(passes) = &met.unanswered_pass {
        passes.note_answer();
    }
    visit.report(VisitStep::Joined(met.cookie));
    Ok(met)
}

async fn late_answer(visit: &Visit, Pending { met, _introduction }: Pending) -> Option<Met> {
    let answer =
        timeout(visit.client.network.timeouts().configured() / 2, met.circuit.hop_added()).await;
    matches!(answer, Ok(Ok(()))).then_some(met)
}

impl Approach<'_> {
    async fn keep_trying(mut self, unanswered: mpsc::Sender<Pending>) -> Result<Met, Failure> {
        let slot = self.slot.clone();
        let began = Instant::now();
        let mut persistence = PERSISTENCE;
        let mut failure = Failure::IntroductionFailed;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
        loop {
            let known = self.descriptor().await?;
            let record = slot.lock().await;
            if began.elapsed() < persistence && self.candidates(&known, &record).is_empty() {
                self.tries.clear();
            }
            let candidates = self.candidates(&known, &record);
            drop(record);
            let Some(&(mut point)) = candidates.first() else {
                self.visit.reach(Stage::Introduction);
                return Err(failure);
            };

            let outcome = self.introduce(&known, &candidates, &mut point).await;
            let mut record = slot.lock().await;
            // In a flood every point is silent. One is to blame only if another then works.
            if outcome.is_ok() {
                let overtaken = candidates.iter().map(|point| &point.auth_key).take(1);
                let tried = self.tries.keys().chain(overtaken);
                tried.for_each(|auth_key| record.note_attempt(auth_key, false));
            }
            if !matches!(
                outcome,
                Err(Setback::Silence(_) | Setback::Overdue(_) | Setback::TooMuchWork)
            ) {
                record.note_attempt(&point.auth_key, outcome.is_ok());
            }
            drop(record);
            let setback = match outcome {
                Ok(met) => return Ok(met),
                Err(setback) => setback,
            };
            self.visit.set_back(setback.stage(), &setback);
            if matches!(
                setback,
                Setback::Introduction(_) | Setback::Rendezvous(_) | Setback::Overdue(_)
            ) {
                persistence = PERSISTENCE_PAST_RELAYS;
            }
            let is_first_setback = self.tries.is_empty();
            let (failures, silences) = self.tries.entry(point.auth_key).or_default();
            let cost;
            (cost, failure) = match setback {
                Setback::TooMuchWork => return Err(Failure::TooMuchWork),
                Setback::Silence(pending) => {
                    let _has_room = unanswered.try_send(pending);
                    self.credentials.note_silence();
                    if self.credentials.silences() == MAX_SILENCES {
                        return Err(Failure::RendezvousFailed);
                    }
                    *silences += 1;
                    failure = Failure::RendezvousFailed;
                    continue;
                }
                Setback::Overdue(pending) => {
                    let _has_room = unanswered.try_send(pending);
                    self.overdue += 1;
                    (1, Failure::IntroductionTimedOut)
                }
                Setback::Refused => {
                    // Once only: in a flood that fills the link, most points refuse.
                    self.was_refused = is_first_setback && known.descriptor.defences.pow.is_some();
                    (TRIES_PER_POINT, Failure::IntroductionFailed)
                }
                Setback::Introduction(Error::Timeout) => (1, Failure::IntroductionTimedOut),
                Setback::Introduction(_) => (1, Failure::IntroductionFailed),
                Setback::Rendezvous(_) => (1, Failure::RendezvousFailed),
            };
            *failures += cost;
            backoff.wait().await;
        }
    }

    /// The descriptor to use. If it must be fetched, the meeting is set up meanwhile.
    async fn descriptor(&mut self) -> Result<Arc<Known>, Failure> {
        let visit = self.visit;
        let network = &self.visit.client.network;
        visit.reach(Stage::Descriptor);
        if matches!(self.spare, MaybeDone::Gone) {
            self.spare = maybe_done(Meeting::establish(visit).boxed());
        }
        let fetch = async {
            let mut record = self.slot.lock().await;
            // A flooded service replaces its points, so one refusal may stand for all.
            let has_failed = self.credentials.silences() > 0 || self.was_refused;
            record.descriptor(network, visit.address, has_failed).await
        };
        let prepare = async {
            (&mut self.spare).await;
            std::future::pending().await
        };
        let known = tokio::select! {
            biased;
            known = fetch => known?,
            never = prepare, if network.config().tuning.early_rendezvous => never,
        };
        if known.is_too_weak {
            return Err(Failure::NotPostQuantum);
        }
        visit.report(VisitStep::DescriptorReady);
        Ok(known)
    }

    /// The points that are worth a try: the least tried first, and otherwise at random.
    fn candidates<'k>(&self, known: &'k Known, record: &Record) -> Vec<&'k IntroductionPoint> {
        let tried = |point: &IntroductionPoint| {
            self.tries.get(&point.auth_key).copied().unwrap_or_default()
        };
        let mut points: Vec<_> = known.descriptor.introduction_points.iter().collect();
        points.shuffle(&mut rand::rng());
        points.retain(|point| tried(point).0 < TRIES_PER_POINT);
        points.sort_by_key(|point| (tried(point), record.is_suspect(point)));
        points
    }

    /// One try, through whichever of `candidates` it leaves in `point`. Its work is done while its
    /// circuits are built.
    async fn introduce<'k>(
        &mut self,
        known: &Arc<Known>,
        candidates: &[&'k IntroductionPoint],
        point: &mut &'k IntroductionPoint,
    ) -> Result<Met, Setback> {
        let visit = self.visit;
        let network = &self.visit.client.network;
        let began = Instant::now();
        visit.reach(Stage::Rendezvous);
        let spare = &mut self.spare;
        let meeting = async {
            (&mut *spare).await;
            let meeting = match std::pin::Pin::new(spare).take_output() {
                Some(Ok(Meeting { circuit, .. })) if circuit.is_closed() => {
                    Meeting::establish(visit).await
                }
                outcome => outcome.unwrap_or(Err(Error::Closed)),
            };
            meeting.inspect(|_| visit.pass(Stage::Rendezvous, Stage::Introduction))
        };
        let work = self.credentials.prepare(visit, known);
        let (meeting, (reached, introduction), credential) =
            tokio::join!(meeting, reach_a_point(visit, candidates), work);
        *point = reached;
        let credential = credential.map_err(|TooMuchWork| Setback::TooMuchWork)?;
        let meeting = meeting.map_err(Setback::Rendezvous)?;
        let introduction = match introduction {
            Ok(introduction) => introduction,
            Err(error) => {
                self.spare = MaybeDone::Done(Ok(meeting));
                return Err(error.map_or(Setback::Refused, Setback::Introduction));
            }
        };
        visit.reach(Stage::Introduction);
        if !network.config().tuning.event_driven {
            // A loop that runs once a second is at a random point of its second when we begin.
            let first_tick = began + Duration::from_millis(rand::random_range(0..1000));
            let missed = first_tick.elapsed().as_secs_f32().ceil();
            sleep_until(first_tick + Duration::from_secs_f32(missed)).await;
        }
        let credential = match credential {
            Some(credential) => credential,
            None => self.credentials.take_pass(visit, known).await,
        };

        let subcredential = &known.blinded.subcredential;
        let descriptor = &known.descriptor;
        let place = &meeting.point;
        let rng = &mut tearless_host::key_rng();
        let (pending, request) = PendingRendezvous::for_descriptor(
            reached,
            subcredential,
            descriptor,
            place,
            credential,
            rng,
        )
        .map_err(|_| Setback::Refused)?;
        meeting.circuit.await_rendezvous(pending).map_err(Setback::Rendezvous)?;
        let met = || Met {
            circuit: meeting.circuit.clone(),
            known: known.clone(),
            cookie: place.cookie,
            unanswered_pass: self.credentials.unanswered_pass(),
        };

        // The service's answer may overtake the acknowledgement, or arrive although that is lost.
        let setback = tokio::select! {
            joined = meeting.circuit.hop_added() => match joined {
                Ok(()) => return Ok(met()),
                Err(error) => Setback::Rendezvous(error),
            },
            setback = send(visit, introduction, request, met(), (self.overdue, self.credentials.silences())) => setback,
        };
        if matches!(setback, Setback::Refused) {
            self.spare = MaybeDone::Done(Ok(meeting));
        }
        Err(setback)
    }
}

/// Sends INTRODUCE1, and returns when it is time for another try. The counts are of earlier tries.
async fn send(
    visit: &Visit,
    introduction: Circuit,
    request: Vec<u8>,
    met: Met,
    (overdue, silences): (u32, u32),
) -> Setback {
    let network = &visit.client.network;
    let Ok(id) = Sealed::parse(&request).map(|sealed| sealed.id()) else {
        return Setback::Refused;
    };
    let limit = network.timeouts().configured() / 2;
    let is_eager = network.config().tuning.second_point;
    let learned = network.timeouts().overdue_after(INTRODUCTION_HOPS).filter(|_| is_eager);
    let patience = learned.map_or(limit, |learned| (learned * (1 + overdue)).min(limit));

    visit.report(VisitStep::IntroduceSent(id, met.cookie));
    let reply = introduction.request(Command::Introduce1, request, Command::IntroduceAck);
    let Ok(reply) = timeout(patience, reply).await else {
        if patience == limit {
            return Setback::Introduction(Error::Timeout);
        }
        return Setback::Overdue(Pending { met, _introduction: Some(introduction) });
    };
    drop(introduction);
    match reply.and_then(|body| Ok(parse_introduce_ack(&body)?)) {
        Ok(0) => {}
        Ok(_) => return Setback::Refused,
        Err(error) => return Setback::Introduction(error),
    }
    visit.report(VisitStep::IntroduceAcknowledged(id));
    visit.reach(Stage::Answer);
    let is_hasty = met.known.descriptor.defences != Defences::default()
        || (learned.is_some() && silences < HASTY_SILENCES);
    sleep(
        SILENCE[usize::from(!is_hasty)].max(network.timeouts().estimate(SILENCE_HOPS)).min(limit),
    )
    .await;
    Setback::Silence(Pending { met, _introduction: None })
}

impl Setback {
    fn stage(&self) -> Stage {
        match self {
            Self::Refused | Self::Overdue(_) | Self::Introduction(_) => Stage::Introduction,
            Self::Silence(_) => Stage::Answer,
            Self::TooMuchWork => Stage::Work,
            Self::Rendezvous(_) => Stage::Rendezvous,
        }
    }
}

impl std::fmt::Display for Setback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused => f.write_str("the introduction point does not know the service"),
            Self::Silence(_) => f.write_str("the service has not answered yet"),
            Self::Overdue(_) => f.write_str("the introduction point has not answered yet"),
            Self::TooMuchWork => Failure::TooMuchWork.fmt(f),
            Self::Introduction(error) | Self::Rendezvous(error) => error.fmt(f),
        }
    }
}
