//! Fetches and keeps services' descriptors
//! (<https://spec.torproject.org/rend-spec/deriving-keys.html#WHERE-HSDESC>). They stay in memory,
//! because on disk they would be a record of visits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tearless_channel::events::TransferStep;
use tearless_channel::{Error, Failure};
use tearless_circuits::{AttemptTimer, HedgedAttempts, HsDirRequest, Network, PostQuantum};
use tearless_dir::{PathError, View};
use tearless_host::{Backoff, lock};
use tearless_proto::onion::{Blinded, ClientKey, Descriptor, DescriptorError};
use tearless_proto::{RelayIdentity, Target};
use tokio::time::{Instant, sleep_until, timeout};
use tor_hscrypto::pk::HsId;

use super::suspects::Suspects;
use crate::isolation::IsolationToken;

const MAX_SERVICES: usize = 1024;
/// The first and the longest pause between rounds in which no directory answers at all.
const FIRST_UNANSWERED_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_UNANSWERED_PAUSE: Duration = Duration::from_secs(60);
/// If a pause ends this soon, a request waits for that instead of failing.
const WORTH_WAITING: Duration = Duration::from_secs(2);
/// How old a descriptor may be while it asks for effort, or while its seed has expired. The flood
/// may be over, and then our work or pass would go for nothing.
const FRESH_UNDER_LOAD: Duration = Duration::from_secs(60);
/// How old a descriptor may be after an introduction was refused or left unanswered.
pub(crate) const FRESH_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// How long a connection waits for a newer descriptor than one that it could use.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
/// Once one directory has said no, the others get the time that this many hops take, which is that
/// of two whole fetches.
const STRAGGLER_HOPS: u32 = 36;

const ALL_EXCLUDED: &str =
    "ExcludeNodes has every directory of the service, and StrictNodes is set";

/// A verified descriptor.
pub(crate) struct Verified {
    pub(crate) blinded: Blinded,
    pub(crate) descriptor: Descriptor,
    /// Whether `PostQuantum` rules it out. Another directory, or a later descriptor, may do better.
    pub(crate) is_too_weak: bool,
    expires: SystemTime,
    text: Arc<str>,
}

/// What we know of one service.
#[derive(Default)]
pub(crate) struct Record {
    held: Option<Arc<Verified>>,
    /// When we last asked a directory.
    asked: Option<Instant>,
    pub(crate) suspects: Suspects,
    pause: Option<Pause>,
    key: Option<ClientKey>,
}

/// Follows a round in which the directories had nothing better. Each round is six circuits that a
/// web page can make us build.
struct Pause {
    /// When the first such round in a row ended.
    since: Instant,
    until: Instant,
    /// Why there is no descriptor meanwhile.
    failure: Failure,
}

/// Locked during a fetch, so that streams to one service share it.
pub(crate) type SharedRecord = Arc<tokio::sync::Mutex<Record>>;

/// A service, and the isolation of the site that embeds it, if one does.
///
/// As in tor, the services that the user asks for share one record across isolation. An embedded
/// one has a record for each site: otherwise a page could time it to learn where its reader has
/// been, and a tracker could follow a reader by giving each its own descriptor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RecordName {
    address: HsId,
    embedder: Option<IsolationToken>,
}

#[derive(Default)]
pub(crate) struct Descriptors {
    records: Mutex<HashMap<RecordName, SharedRecord>>,
    /// Our keys to private services. `records` is never locked under this.
    keys: Arc<Mutex<HashMap<HsId, ClientKey>>>,
}

impl Descriptors {
    /// An empty cache with the same keys.
    pub(crate) fn successor(&self) -> Self {
        Self { records: Mutex::default(), keys: self.keys.clone() }
    }

    pub(crate) fn record(&self, address: HsId, embedder: Option<IsolationToken>) -> SharedRecord {
        let mut records = lock(&self.records);
        let name = RecordName { address, embedder };
        if records.len() >= MAX_SERVICES && !records.contains_key(&name) {
            // Of the records that no fetch has locked, the one that expires first makes room.
            let idle = records.iter().filter_map(|(name, record)| {
                let expires = record.try_lock().ok()?.held.as_ref().map(|held| held.expires);
                Some((expires, *name))
            });
            if let Some((_, soonest)) = idle.min_by_key(|(expires, _)| *expires) {
                records.remove(&soonest);
            }
        }
        records.entry(name).or_insert_with(|| Arc::new(self.blank_record(address).into())).clone()
    }

    /// A record that is in no cache.
    pub(crate) fn blank_record(&self, address: HsId) -> Record {
        Record { key: lock(&self.keys).get(&address).cloned(), ..Record::default() }
    }

    /// Sets or removes our key to a private service, and returns whether that is a change.
    pub(crate) fn set_key(&self, address: HsId, key: Option<ClientKey>) -> bool {
        let mut records = lock(&self.records);
        let mut keys = lock(&self.keys);
        let has_changed = keys.remove(&address) != key;
        keys.extend(key.map(|key| (address, key)));
        if has_changed {
            records.retain(|name, _| name.address != address);
        }
        has_changed
    }

    /// The text of the descriptor that we hold of a service that the user has asked for. There is none
    /// while it is being fetched.
    pub(crate) fn text(&self, address: HsId, now: SystemTime) -> Option<Arc<str>> {
        let shared = lock(&self.records).get(&RecordName { address, embedder: None })?.clone();
        let record = shared.try_lock().ok()?;
        record.held.as_ref().filter(|held| now < held.expires).map(|held| held.text.clone())
    }

    pub(crate) fn forget(&self, address: HsId) {
        lock(&self.records).retain(|name, _| name.address != address);
    }
}

impl Record {
    /// Whether the defences in the descriptor that we hold may be out of date.
    fn is_stale(&self, after_failure: bool, now: SystemTime) -> bool {
        let (Some(held), Some(asked)) = (&self.held, self.asked) else { return false };
        let pow = held.descriptor.defences.pow;
        let under_load = pow.is_some_and(|pow| pow.suggested_effort > 0 || pow.expires <= now);
        (after_failure && asked.elapsed() >= FRESH_AFTER_FAILURE)
            || (under_load && asked.elapsed() >= FRESH_UNDER_LOAD)
    }

    /// The descriptor that we hold, if we may use it and it lists an introduction point that has not
    /// failed lately.
    fn promising(&self) -> Option<Arc<Verified>> {
        let held = self.held.as_ref()?;
        let points = &held.descriptor.introduction_points;
        let have_all_failed = points.iter().all(|point| self.suspects.contains(point));
        (!held.is_too_weak && !have_all_failed).then(|| held.clone())
    }

    /// The best current descriptor. When every introduction point in ours has failed, the service
    /// may have moved on, so the directories are asked again.
    pub(crate) async fn descriptor(
        &mut self,
        network: &Network,
        address: HsId,
        after_failure: bool,
    ) -> Result<Arc<Verified>, Failure> {
        let mut unanswered = Backoff::new(FIRST_UNANSWERED_PAUSE, LONGEST_UNANSWERED_PAUSE);
        let mut has_asked = false;
        if self.suspects.take_success() {
            self.pause = None;
        }
        loop {
            let view = network.directory().view().await;
            let blinded =
                Blinded::new(address, view.time_period()).ok_or(Failure::BadOnionAddress)?;
            let outdated = |verified: &mut Arc<Verified>| {
                verified.blinded != blinded || verified.expires <= network.now()
            };
            if self.held.take_if(outdated).is_some() {
                self.pause = None;
            }
            let search = Search { network, view: &view, address, blinded };
            network.check_onion_paths(&view)?;
            let responsible = || search.responsible_directories();
            if self.promising().is_some() && self.is_stale(after_failure, network.now()) {
                let refresh = self.ask_directories(search, responsible());
                let _ours_will_do = timeout(REFRESH_TIMEOUT, refresh).await;
                self.asked = Some(Instant::now());
            }
            if let Some(verified) = self.promising() {
                return Ok(verified);
            }
            if let Some(pause) = self.pause.as_ref().filter(|pause| Instant::now() < pause.until) {
                if has_asked || self.held.is_some() || Instant::now() + WORTH_WAITING < pause.until
                {
                    return self.held.clone().ok_or_else(|| pause.failure.clone());
                }
                sleep_until(pause.until).await;
            }
            let directories = responsible();
            if directories.is_empty() && self.held.is_none() && network.relay_rules().is_strict() {
                return Err(Error::Path(PathError::RuledOut(ALL_EXCLUDED)).into());
            }
            match self.ask_directories(search, directories).await {
                Ok(verified) => return Ok(verified),
                // No directory answered at all, which says nothing about the service.
                Err(None) if self.held.is_none() => unanswered.wait().await,
                Err(failure) => {
                    has_asked = true;
                    self.pause_after(failure.unwrap_or(Failure::NoDescriptor), network);
                }
            }
        }
    }

    fn pause_after(&mut self, failure: Failure, network: &Network) {
        let now = Instant::now();
        let since = self.pause.as_ref().map_or(now, |pause| pause.since);
        let bounds = network.config().tuning.descriptor_retry;
        let length = ((now - since) / 4).max(bounds.first).min(bounds.longest);
        self.pause = Some(Pause { since, until: now + length, failure });
    }

    /// Asks `servers`, or else the responsible directories, whatever we hold.
    pub(crate) async fn refresh(
        &mut self,
        network: &Network,
        address: HsId,
        servers: &[RelayIdentity],
    ) {
        let view = network.directory().view().await;
        let Some(blinded) = Blinded::new(address, view.time_period()) else { return };
        let search = Search { network, view: &view, address, blinded };
        let directories = match servers {
            [] => search.responsible_directories(),
            _ => servers.iter().filter_map(|server| view.relay(server)).collect(),
        };
        self.held.take_if(|verified| verified.blinded != blinded);
        let _events_tell = self.ask_directories(search, directories).await;
    }

    /// Asks one directory after another until it has a promising descriptor. One that is overdue
    /// does not hold up the next.
    async fn ask_directories(
        &mut self,
        search: Search<'_>,
        directories: Vec<Target>,
    ) -> Result<Arc<Verified>, Option<Failure>> {
        self.asked = Some(Instant::now());
        let network = search.network;
        if !network.config().fetches_descriptors {
            return Err(Some(Failure::NoDescriptor));
        }
        let key = self.key.clone();
        let mut verdict = None;
        let mut directories = directories.into_iter();
        let mut attempts = HedgedAttempts::new(network);
        let mut outstanding = 0;
        loop {
            let next = attempts.next(|timer| {
                let may_ask = outstanding <= network.config().tuning.max_hedges;
                let directory = may_ask.then(|| directories.next())??;
                outstanding += 1;
                Some(fetch(search, key.as_ref(), directory, timer))
            });
            let outcome = match network.timeouts().overdue_after(STRAGGLER_HOPS) {
                Some(limit) if verdict.is_some() => {
                    timeout(limit.max(REFRESH_TIMEOUT), next).await.ok().flatten()
                }
                _ => next.await,
            };
            let Some(outcome) = outcome else { return Err(verdict) };
            outstanding -= 1;
            match outcome {
                Ok(verified) => {
                    // A directory must not be able to bring back an older descriptor.
                    let revision = verified.descriptor.revision;
                    if self.held.as_ref().is_none_or(|held| held.descriptor.revision <= revision) {
                        self.held = Some(Arc::new(verified));
                    }
                    if let Some(verified) = self.promising() {
                        return Ok(verified);
                    }
                }
                Err(Failure::BadDescriptor(
                    error @ (DescriptorError::Restricted | DescriptorError::WrongKey),
                )) => {
                    return Err(Some(Failure::BadDescriptor(error)));
                }
                Err(failure @ Failure::BadDescriptor(_)) => verdict = Some(failure),
                Err(Failure::Network(Error::Status(_))) => {
                    verdict = verdict.or(Some(Failure::NoDescriptor))
                }
                Err(failure) => tracing::debug!("A descriptor fetch failed: {failure}."),
            }
        }
    }
}

/// The descriptor that is sought.
#[derive(Clone, Copy)]
struct Search<'a> {
    network: &'a Network,
    view: &'a View,
    address: HsId,
    blinded: Blinded,
}

impl Search<'_> {
    /// The directories to ask, in their order.
    fn responsible_directories(self) -> Vec<Target> {
        let Self { network, view, blinded, .. } = self;
        let mut directories = view.directories_to_ask(blinded.id, &mut rand::rng());
        network.relay_rules().prefer(&mut directories, |it| network.excludes(&it.specifiers));
        directories
    }
}

async fn fetch(
    Search { network, view, address, blinded }: Search<'_>,
    key: Option<&ClientKey>,
    directory: Target,
    timer: AttemptTimer,
) -> Result<Verified, Failure> {
    let hs_dir = HsDirRequest {
        network,
        address: Some(address),
        blinded_id: blinded.id,
        directory: &directory,
    };
    let body = hs_dir.fetch(&timer).await?;
    let text = str::from_utf8(&body).unwrap_or_default();
    let decoded = Descriptor::decode_with(key, text, &blinded, network.now());
    hs_dir.report(match decoded {
        Ok(_) | Err(DescriptorError::Restricted | DescriptorError::WrongKey) => {
            TransferStep::Received(text.into())
        }
        Err(_) => TransferStep::Invalid,
    });
    let (mut descriptor, expires) = decoded.map_err(Failure::BadDescriptor)?;

    descriptor.offer.post_quantum &= network.config().post_quantum != PostQuantum::Off;
    let flow = view.flow();
    if descriptor.offer.sendme_increment.is_some_and(|cells| !flow.accepts(cells)) {
        return Err(Failure::BadDescriptor(DescriptorError::Malformed("flow-control")));
    }
    let is_too_weak =
        network.config().post_quantum >= PostQuantum::Required && !descriptor.offer.upgrades();
    Ok(Verified { blinded, descriptor, is_too_weak, expires, text: text.into() })
}
