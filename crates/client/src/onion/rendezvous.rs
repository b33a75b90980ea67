//! Joins a service: sends introductions through one introduction point after another, until the
//! service comes to our rendezvous point
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).
//!
//! A flooded service drops requests without a word. So silence soon brings another attempt, with a
//! better credential, while the earlier ones stay open in case the service is only slow.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, MaybeDone, maybe_done};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rand::seq::SliceRandom;
use tearless_channel::events::{Stage, VisitStep};
use tearless_channel::{Circuit, Error, Failure};
use tearless_dir::PathError;
use tearless_host::Backoff;
use tearless_proto::onion::{
    Cookie, Defences, IntroductionPoint, PendingRendezvous, Sealed, parse_introduce_ack,
};
use tearless_proto::relay::Command;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::circuits::{Rendezvous, reach_introduction_point};
use super::credentials::{Credentials, TooMuchWork};
use super::visit::Visit;
use crate::identity::descriptors::{SharedRecord, Verified};
use crate::identity::purses::Unanswered;
use crate::identity::suspects::Suspects;

/// An introduction point that may have failed through no fault of its own gets a second attempt.
const MAX_FAILURES_PER_POINT: u8 = 2;
/// How long we go on although every introduction point has refused. A service that has just lost
/// its guard is back at the same ones within seconds.
const PERSISTENCE: Duration = Duration::from_secs(10);
/// How long we go on once a circuit of ours has failed. That may be any relay's fault, and says
/// little about the service.
const PERSISTENCE_PAST_RELAYS: Duration = Duration::from_secs(40);
/// The least wait for the answer of a service with defences.
const SHORT_SILENCE: Duration = Duration::from_secs(2);
/// The least wait for a service without defences. There is no better credential to show it, so
/// haste would only add to its load.
const LONG_SILENCE: Duration = Duration::from_secs(8);
/// This many first waits are always short, since one stalled relay may hold up several attempts.
const HASTY_SILENCES: u32 = 4;
/// On a slow network the wait is the time for a whole circuit, which the service may have to build.
const SILENCE_HOPS: u32 = 1 + 2 + 3 + 4;
const MAX_SILENCES: u32 = 16;
const INTRODUCTION_HOPS: u32 = 4;
const ALL_EXCLUDED: &str =
    "ExcludeNodes has every introduction point of the service, and StrictNodes is set";

/// How one attempt went wrong.
enum Setback {
    /// The introduction point does not know the service, or is unusable. Asking again would not help.
    Refused,
    /// The service has the request, and may yet answer it.
    Silence(Pending),
    /// The introduction point has not sent INTRODUCE_ACK yet, and may still pass the request on.
    Overdue(Pending),
    TooMuchWork,
    Introduction(Error),
    Rendezvous(Error),
}

/// A circuit to a service, and how we got it.
pub(super) struct Joined {
    pub(super) circuit: Circuit,
    pub(super) verified: Arc<Verified>,
    cookie: Cookie,
    /// Where its pass is counted, if it showed one.
    unanswered_pass: Option<Unanswered>,
}

/// An attempt that the service may still answer.
struct Pending {
    joined: Joined,
    /// Closing it could destroy a request that is still on its way.
    _introduction: Option<Circuit>,
}

/// What has come of one visit's attempts at one introduction point. The least tried sorts first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Tried {
    failures: u8,
    silences: u8,
}

/// The attempts of one visit.
struct Attempts<'a> {
    visit: &'a Visit,
    shared_record: SharedRecord,
    credentials: Credentials,
    /// A rendezvous of which the service cannot have heard, or the setting up of one.
    spare: MaybeDone<BoxFuture<'a, Result<Rendezvous, Error>>>,
    /// By the authentication key of the introduction point.
    tried: HashMap<[u8; 32], Tried>,
    /// How many acknowledgements were overdue. Each gives the next more time.
    overdue: u32,
    /// Whether its one attempt so far was refused, at a service that takes proofs of work.
    was_refused: bool,
    /// The introduction circuit of the latest attempt, if that was refused.
    refused_circuit: Option<Circuit>,
}

/// Builds a circuit whose last hop is the service.
pub(super) async fn join(visit: &Visit) -> Result<Joined, Failure> {
    let shared_record = visit.requester.descriptor_record(visit.address);
    let credentials = Credentials::new(visit.state.spending(visit.requester.party));
    let attempts = Attempts {
        visit,
        shared_record,
        credentials,
        spare: MaybeDone::Gone,
        tried: HashMap::new(),
        overdue: 0,
        was_refused: false,
        refused_circuit: None,
    };
    let (unanswered, mut handed_over) = mpsc::channel(MAX_SILENCES as usize);
    let mut open = FuturesUnordered::<BoxFuture<'_, Option<Joined>>>::new();
    let mut attempts = std::pin::pin!(attempts.keep_trying(unanswered));
    let joined = loop {
        tokio::select! {
            outcome = &mut attempts => break outcome?,
            Some(answer) = open.next() => {
                if let Some(joined) = answer {
                    break joined;
                }
            }
            Some(pending) = handed_over.recv() => open.push(late_answer(visit, pending).boxed()),
        }
    };
    if let Some(passes) = &joined.unanswered_pass {
        passes.note_answer();
    }
    visit.count_connection(&joined.circuit, joined.unanswered_pass.is_some());
    visit.report(VisitStep::Joined(joined.cookie));
    Ok(joined)
}

async fn late_answer(visit: &Visit, Pending { joined, _introduction }: Pending) -> Option<Joined> {
    let answer =
        timeout(visit.state.network.timeouts().configured() / 2, joined.circuit.hop_added()).await;
    matches!(answer, Ok(Ok(()))).then_some(joined)
}

impl Attempts<'_> {
    async fn keep_trying(mut self, unanswered: mpsc::Sender<Pending>) -> Result<Joined, Failure> {
        let began = Instant::now();
        let mut persistence = PERSISTENCE;
        let mut failure = Failure::IntroductionFailed;
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(2));
        let mut is_immediate = false;
        loop {
            let (verified, suspects) = self.descriptor().await?;
            self.note_excluded(&verified, &suspects)?;
            if began.elapsed() < persistence && self.candidates(&verified, &suspects).is_empty() {
                self.tried.clear();
            }
            let candidates = self.candidates(&verified, &suspects);
            let Some(&(mut point)) = candidates.first() else {
                self.visit.reach(Stage::Introduction);
                return Err(failure);
            };

            let outcome = self.introduce(&verified, &candidates, &mut point).await;
            // In a flood every introduction point is silent. One is to blame only if another then works.
            if outcome.is_ok() {
                let overtaken = candidates.iter().map(|point| &point.auth_key).take(1);
                let tried = self.tried.keys().chain(overtaken);
                tried.for_each(|auth_key| suspects.note_attempt(auth_key, false));
            }
            if !matches!(
                outcome,
                Err(Setback::Silence(_) | Setback::Overdue(_) | Setback::TooMuchWork)
            ) {
                suspects.note_attempt(&point.auth_key, outcome.is_ok());
            }
            let setback = match outcome {
                Ok(joined) => return Ok(joined),
                Err(setback) => setback,
            };
            self.visit.set_back(setback.stage(), setback.failure());
            if matches!(
                setback,
                Setback::Introduction(_) | Setback::Rendezvous(_) | Setback::Overdue(_)
            ) {
                persistence = PERSISTENCE_PAST_RELAYS;
            }
            let is_first_setback = self.tried.is_empty();
            let tried = self.tried.entry(point.auth_key).or_default();
            // A refusal is final, and so counts as all the failures that are allowed.
            let cost = if matches!(setback, Setback::Refused) { MAX_FAILURES_PER_POINT } else { 1 };
            failure = match setback {
                Setback::TooMuchWork => return Err(Failure::TooMuchWork),
                Setback::Silence(pending) => {
                    let _has_room = unanswered.try_send(pending);
                    self.credentials.note_silence();
                    if self.credentials.silences() == MAX_SILENCES {
                        return Err(Failure::RendezvousFailed);
                    }
                    tried.silences += 1;
                    failure = Failure::RendezvousFailed;
                    continue;
                }
                Setback::Overdue(pending) => {
                    let _has_room = unanswered.try_send(pending);
                    self.overdue += 1;
                    Failure::IntroductionTimedOut
                }
                Setback::Refused => {
                    // This brings a new descriptor only once, because in a flood that fills the
                    // link most introduction points refuse.
                    self.was_refused =
                        is_first_setback && verified.descriptor.defences.pow.is_some();
                    Failure::IntroductionFailed
                }
                Setback::Introduction(error @ Error::Path(PathError::RuledOut(_))) => error.into(),
                Setback::Introduction(Error::Timeout) => Failure::IntroductionTimedOut,
                Setback::Introduction(_) => Failure::IntroductionFailed,
                Setback::Rendezvous(_) => Failure::RendezvousFailed,
            };
            tried.failures += cost;
            // tor extends a refused circuit at once, and the guard would see a pause. Every other
            // attempt still waits, so that refusals cannot make us build circuits at any rate.
            is_immediate =
                !is_immediate && self.refused_circuit.as_ref().is_some_and(Circuit::can_extend);
            if !is_immediate {
                backoff.wait().await;
            }
        }
    }

    /// The descriptor to use, and the introduction points that have failed. If it must be fetched,
    /// the rendezvous is set up meanwhile.
    async fn descriptor(&mut self) -> Result<(Arc<Verified>, Suspects), Failure> {
        let visit = self.visit;
        let network = &self.visit.state.network;
        visit.reach(Stage::Descriptor);
        if matches!(self.spare, MaybeDone::Gone) {
            self.spare = maybe_done(Rendezvous::establish(visit).boxed());
        }
        let fetch = async {
            let mut record = self.shared_record.lock().await;
            // A flooded service replaces its introduction points, so one refusal may stand for all.
            let has_failed = self.credentials.silences() > 0 || self.was_refused;
            let verified = record.descriptor(network, visit.address, has_failed).await;
            verified.map(|verified| (verified, record.suspects.clone()))
        };
        let prepare = async {
            delay(network.config().tuning.rendezvous_delay).await;
            (&mut self.spare).await;
            std::future::pending().await
        };
        let (verified, suspects) = tokio::select! {
            biased;
            fetched = fetch => fetched?,
            never = prepare => never,
        };
        if verified.is_too_weak {
            return Err(Failure::NotPostQuantum);
        }
        visit.report(VisitStep::DescriptorReady);
        Ok((verified, suspects))
    }

    /// Under `StrictNodes` an excluded introduction point counts as failed, so that a new descriptor
    /// is fetched once the others have failed too. It is an error if there are no others.
    fn note_excluded(&self, verified: &Verified, suspects: &Suspects) -> Result<(), Error> {
        let network = &self.visit.state.network;
        let points = &verified.descriptor.introduction_points;
        let is_strict = network.relay_rules().is_strict();
        let excluded: Vec<_> =
            points.iter().filter(|it| is_strict && network.excludes(&it.specifiers)).collect();
        excluded.iter().for_each(|point| suspects.note_attempt(&point.auth_key, false));
        match !excluded.is_empty() && excluded.len() == points.len() {
            true => Err(PathError::RuledOut(ALL_EXCLUDED).into()),
            false => Ok(()),
        }
    }

    /// The introduction points that are worth an attempt: the least tried first, and otherwise at
    /// random. As in tor, an excluded one is worth it only when no other is.
    fn candidates<'k>(
        &self,
        verified: &'k Verified,
        suspects: &Suspects,
    ) -> Vec<&'k IntroductionPoint> {
        let tried = |point: &IntroductionPoint| {
            self.tried.get(&point.auth_key).copied().unwrap_or_default()
        };
        let mut points: Vec<_> = verified.descriptor.introduction_points.iter().collect();
        points.shuffle(&mut rand::rng());
        points.retain(|point| tried(point).failures < MAX_FAILURES_PER_POINT);
        points.sort_by_key(|point| (tried(point), suspects.contains(point)));
        let network = &self.visit.state.network;
        let is_allowed = |point: &&IntroductionPoint| !network.excludes(&point.specifiers);
        if network.relay_rules().is_strict() || points.iter().any(is_allowed) {
            points.retain(is_allowed);
        }
        points
    }

    /// One attempt, through whichever of `candidates` it leaves in `point`. Its work is done while its
    /// circuits are built.
    async fn introduce<'k>(
        &mut self,
        verified: &Arc<Verified>,
        candidates: &[&'k IntroductionPoint],
        point: &mut &'k IntroductionPoint,
    ) -> Result<Joined, Setback> {
        let visit = self.visit;
        let network = &self.visit.state.network;
        visit.reach(Stage::Rendezvous);
        let spare = &mut self.spare;
        let rendezvous = async {
            (&mut *spare).await;
            let rendezvous = match std::pin::Pin::new(spare).take_output() {
                Some(Ok(Rendezvous { circuit, .. }))
                    if circuit.is_closed() || !network.obeys_rules(&circuit) =>
                {
                    Rendezvous::establish(visit).await
                }
                outcome => outcome.unwrap_or(Err(Error::Closed)),
            };
            rendezvous.inspect(|_| visit.advance(Stage::Rendezvous, Stage::Introduction))
        };
        let refused = self.refused_circuit.take();
        let work = self.credentials.prepare(visit, verified);
        let (rendezvous, (reached, introduction), credential) =
            tokio::join!(rendezvous, reach_introduction_point(visit, candidates, refused), work);
        *point = reached;
        let credential = credential.map_err(|TooMuchWork| Setback::TooMuchWork)?;
        let rendezvous = rendezvous.map_err(Setback::Rendezvous)?;
        let introduction = match introduction {
            Ok(introduction) => introduction,
            Err(error) => {
                self.spare = MaybeDone::Done(Ok(rendezvous));
                return Err(error.map_or(Setback::Refused, Setback::Introduction));
            }
        };
        visit.reach(Stage::Introduction);
        delay(network.config().tuning.introduction_delay).await;
        let credential = match credential {
            Some(credential) => credential,
            None => self.credentials.take_pass(visit, verified).await,
        };

        let subcredential = &verified.blinded.subcredential;
        let descriptor = &verified.descriptor;
        let rendezvous_point = &rendezvous.point;
        let rng = &mut tearless_host::key_rng();
        let (pending, request) = PendingRendezvous::for_descriptor(
            reached,
            subcredential,
            descriptor,
            rendezvous_point,
            credential,
            rng,
        )
        .map_err(|_| Setback::Refused)?;
        rendezvous.circuit.await_rendezvous(pending).map_err(Setback::Rendezvous)?;
        let joined = || Joined {
            circuit: rendezvous.circuit.clone(),
            verified: verified.clone(),
            cookie: rendezvous_point.cookie,
            unanswered_pass: self.credentials.unanswered_pass(),
        };

        let silences = self.credentials.silences();
        let mut refused = None;
        let sent =
            send(visit, introduction, request, joined(), self.overdue, silences, &mut refused);
        // The service's answer may overtake the acknowledgement, or arrive although that is lost.
        let setback = tokio::select! {
            added = rendezvous.circuit.hop_added() => match added {
                Ok(()) => return Ok(joined()),
                Err(error) => Setback::Rendezvous(error),
            },
            setback = sent => setback,
        };
        self.refused_circuit = refused;
        if matches!(setback, Setback::Refused) {
            self.spare = MaybeDone::Done(Ok(rendezvous));
        }
        Err(setback)
    }
}

/// Sends INTRODUCE1, and returns when it is time for another attempt. `overdue` and `silences`
/// count earlier attempts. If the introduction point refuses, its circuit is left in `refused`.
async fn send(
    visit: &Visit,
    introduction: Circuit,
    request: Vec<u8>,
    joined: Joined,
    overdue: u32,
    silences: u32,
    refused: &mut Option<Circuit>,
) -> Setback {
    let network = &visit.state.network;
    let Ok(id) = Sealed::parse(&request).map(|sealed| sealed.id()) else {
        return Setback::Refused;
    };
    let limit = network.timeouts().configured() / 2;
    let may_hedge = (overdue as usize) < network.config().tuning.max_hedges;
    let learned = network.timeouts().overdue_after(INTRODUCTION_HOPS).filter(|_| may_hedge);
    let ack_timeout = learned.map_or(limit, |learned| (learned * (1 + overdue)).min(limit));

    visit.report(VisitStep::IntroduceSent(id, joined.cookie));
    let reply = introduction.request(Command::Introduce1, request, Command::IntroduceAck);
    let Ok(reply) = timeout(ack_timeout, reply).await else {
        if ack_timeout == limit {
            return Setback::Introduction(Error::Timeout);
        }
        return Setback::Overdue(Pending { joined, _introduction: Some(introduction) });
    };
    match reply.and_then(|body| Ok(parse_introduce_ack(&body)?)) {
        Ok(0) => drop(introduction),
        Ok(_) => {
            *refused = Some(introduction);
            return Setback::Refused;
        }
        Err(error) => return Setback::Introduction(error),
    }
    visit.report(VisitStep::IntroduceAcknowledged(id));
    visit.reach(Stage::Answer);
    let is_hasty = joined.verified.descriptor.defences != Defences::default()
        || (learned.is_some() && silences < HASTY_SILENCES);
    let least = if is_hasty { SHORT_SILENCE } else { LONG_SILENCE };
    sleep(least.max(network.timeouts().estimate(SILENCE_HOPS)).min(limit)).await;
    Setback::Silence(Pending { joined, _introduction: None })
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

    fn failure(&self) -> Failure {
        match self {
            Self::Refused => Failure::IntroductionRefused,
            Self::Silence(_) => Failure::AnswerOverdue,
            Self::Overdue(_) => Failure::AcknowledgementOverdue,
            Self::TooMuchWork => Failure::TooMuchWork,
            Self::Introduction(error) | Self::Rendezvous(error) => error.clone().into(),
        }
    }
}

/// Sleeps for `length`. tokio's own sleep would wait for its next millisecond even if that is zero.
async fn delay(length: Duration) {
    if !length.is_zero() {
        sleep(length).await;
    }
}
