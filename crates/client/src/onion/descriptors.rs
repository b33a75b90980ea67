//! Fetches and keeps services' descriptors (rend-spec-v3, section 2.2.6). They stay in memory,
//! because on disk they would be a record of visits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use data_encoding::BASE64_NOPAD;
use tearless_dir::{Purpose, View};
use tearless_net::{Backoff, Error, Network, PostQuantum, http, lock};
use tearless_proto::Target;
use tearless_proto::onion::{Blinded, Descriptor, DescriptorError, IntroductionPoint, Offer};
use tokio::time::{Instant, timeout};
use tor_hscrypto::pk::HsId;

use super::tickets::Unanswered;
use crate::failure::Failure;

const MAX_SERVICES: usize = 1024;
/// How long an introduction point that failed is tried last.
const SUSPICION: Duration = Duration::from_secs(120);
/// The first and the longest pause between two fruitless rounds of the directories.
const REQUERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// How old a descriptor may be while it asks for effort, or while its seed has expired. The flood
/// may be over, and then our work or pass would go for nothing.
const FRESH_UNDER_LOAD: Duration = Duration::from_secs(60);
/// The same, after the service has left a request unanswered.
pub(super) const FRESH_AFTER_SILENCE: Duration = Duration::from_secs(2);
/// How long a connection waits for a newer descriptor than one that it could use.
const REFRESH_PATIENCE: Duration = Duration::from_secs(5);

/// A verified descriptor.
pub(super) struct Known {
    pub(super) blinded: Blinded,
    pub(super) descriptor: Descriptor,
    /// Whether `PostQuantum` rules it out. Another directory, or a later descriptor, may do better.
    pub(super) is_too_weak: bool,
    expires: SystemTime,
}

/// What we know of one service.
#[derive(Default)]
pub(super) struct Record {
    held: Option<Arc<Known>>,
    /// When we last asked a directory.
    asked: Option<Instant>,
    pub(super) unanswered: Unanswered,
    /// Introduction points that failed, by authentication key, and when.
    suspects: HashMap<[u8; 32], Instant>,
    /// Set after the directories had nothing better: when to ask again, and why there is no
    /// descriptor meanwhile. Each round is six circuits that a web page can make us build.
    pause: Option<(Instant, Backoff, Failure)>,
}

/// Locked during a fetch, so that streams to one service share it.
pub(super) type Slot = Arc<tokio::sync::Mutex<Record>>;

#[derive(Default)]
pub(crate) struct Descriptors(Mutex<HashMap<HsId, Slot>>);

impl Descriptors {
    pub(super) fn slot(&self, address: HsId) -> Slot {
        let mut slots = lock(&self.0);
        if slots.len() >= MAX_SERVICES && !slots.contains_key(&address) {
            let expiry =
                |slot: &Slot| Some(slot.try_lock().ok()?.held.as_ref().map(|known| known.expires));
            let idle = slots.iter().filter_map(|(address, slot)| Some((expiry(slot)?, *address)));
            if let Some((_, soonest)) = idle.min_by_key(|entry| entry.0) {
                slots.remove(&soonest);
            }
        }
        slots.entry(address).or_default().clone()
    }
}

impl Record {
    pub(super) fn is_suspect(&self, point: &IntroductionPoint) -> bool {
        self.suspects.get(&point.auth_key).is_some_and(|at| at.elapsed() < SUSPICION)
    }

    pub(super) fn note_attempt(&mut self, auth_key: &[u8; 32], worked: bool) {
        self.suspects.retain(|key, at| key != auth_key && at.elapsed() < SUSPICION);
        if worked {
            self.pause = None;
        } else {
            self.suspects.insert(*auth_key, Instant::now());
        }
    }

    /// Whether the defences in the descriptor that we hold may be out of date.
    fn is_stale(&self, after_silence: bool, now: SystemTime) -> bool {
        let (Some(held), Some(asked)) = (&self.held, self.asked) else { return false };
        let pow = held.descriptor.defences.pow;
        let under_load = pow.is_some_and(|pow| pow.suggested_effort > 0 || pow.expires <= now);
        (after_silence && asked.elapsed() >= FRESH_AFTER_SILENCE)
            || (under_load && asked.elapsed() >= FRESH_UNDER_LOAD)
    }

    /// The descriptor that we hold, if we may use it and it lists a point that has not failed lately.
    fn promising(&self) -> Option<Arc<Known>> {
        let points = &self.held.as_ref()?.descriptor.introduction_points;
        self.held
            .clone()
            .filter(|held| !held.is_too_weak && !points.iter().all(|point| self.is_suspect(point)))
    }

    /// The best current descriptor. When all points of ours have failed, the service may have
    /// moved on, so the directories are asked again.
    pub(super) async fn descriptor(
        &mut self,
        network: &Network,
        address: HsId,
        after_silence: bool,
    ) -> Result<Arc<Known>, Failure> {
        let new_backoff = || Backoff::new(REQUERY.0, REQUERY.1);
        let mut unanswered = new_backoff();
        loop {
            let view = network.view().await;
            let blinded =
                Blinded::new(address, view.time_period()).ok_or(Failure::BadOnionAddress)?;
            let outdated =
                |known: &mut Arc<Known>| known.blinded != blinded || known.expires <= network.now();
            if self.held.take_if(outdated).is_some() {
                self.pause = None;
            }
            if self.promising().is_some() && self.is_stale(after_silence, network.now()) {
                let refresh = self.ask_directories(network, &view, blinded);
                let _ours_will_do = timeout(REFRESH_PATIENCE, refresh).await;
                self.asked = Some(Instant::now());
            }
            if let Some(known) = self.promising() {
                return Ok(known);
            }
            if let Some((_, _, failure)) =
                self.pause.as_ref().filter(|pause| Instant::now() < pause.0)
            {
                return self.held.clone().ok_or_else(|| failure.clone());
            }
            match self.ask_directories(network, &view, blinded).await {
                Ok(known) => return Ok(known),
                // No directory answered at all, which says nothing about the service.
                Err(None) if self.held.is_none() => unanswered.wait().await,
                Err(failure) => {
                    let mut backoff = self.pause.take().map_or_else(new_backoff, |pause| pause.1);
                    let until = Instant::now() + backoff.pause();
                    self.pause = Some((until, backoff, failure.unwrap_or(Failure::NoDescriptor)));
                }
            }
        }
    }

    /// Asks one directory after another until it has a promising descriptor.
    async fn ask_directories(
        &mut self,
        network: &Network,
        view: &View,
        blinded: Blinded,
    ) -> Result<Arc<Known>, Option<Failure>> {
        self.asked = Some(Instant::now());
        let mut verdict = None;
        let directories = view.directories_to_ask(blinded.id, &mut rand::rng());
        for directory in directories {
            match fetch(network, view, &directory, blinded).await {
                Ok(known) => {
                    // A directory must not be able to bring back an older descriptor.
                    let revision = known.descriptor.revision;
                    if self.held.as_ref().is_none_or(|held| held.descriptor.revision <= revision) {
                        self.held = Some(Arc::new(known));
                    }
                    if let Some(known) = self.promising() {
                        return Ok(known);
                    }
                }
                Err(failure @ Failure::BadDescriptor(DescriptorError::Restricted)) => {
                    return Err(Some(failure));
                }
                Err(failure @ Failure::BadDescriptor(_)) => verdict = Some(failure),
                Err(Failure::Network(Error::Status(_))) => {
                    verdict = verdict.or(Some(Failure::NoDescriptor))
                }
                Err(failure) => tracing::debug!("A descriptor fetch failed: {failure}."),
            }
        }
        Err(verdict)
    }
}

async fn fetch(
    network: &Network,
    view: &View,
    directory: &Target,
    blinded: Blinded,
) -> Result<Known, Failure> {
    let circuit = network.circuit(Purpose::Onion(directory)).await?;
    let path = format!("/tor/hs/3/{}", BASE64_NOPAD.encode(blinded.id.as_ref()));
    let reply =
        timeout(network.build_timeout(), http::get(&circuit, &path, &[], Descriptor::MAX_LEN));
    let body = reply.await.map_err(Error::from)??;
    let text = str::from_utf8(&body).map_err(|_| DescriptorError::Malformed("text"));
    let decoded = text.and_then(|text| Descriptor::decode(text, &blinded, network.now()));
    let (mut descriptor, expires) = decoded.map_err(Failure::BadDescriptor)?;

    descriptor.offer.post_quantum &= network.config().post_quantum != PostQuantum::Off;
    let flow = view.flow();
    if flow.increment().is_none() {
        descriptor.offer = Offer::default();
    } else if descriptor.offer.sendme_increment.is_some_and(|cells| !flow.accepts(cells)) {
        return Err(Failure::BadDescriptor(DescriptorError::Malformed("flow-control")));
    }
    let is_too_weak =
        network.config().post_quantum >= PostQuantum::Required && !descriptor.offer.upgrades();
    Ok(Known { blinded, descriptor, is_too_weak, expires })
}
