//! Keeps one period's descriptor current at one directory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::events::TransferStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{AttemptTimer, HedgedAttempts, HsDirRequest, NetworkChange};
use tearless_host::{Backoff, lock};
use tearless_proto::Target;
use tearless_proto::onion::{Defences, Descriptor};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::edition::{Edition, Period};
use crate::Running;
use crate::introduction::Listing;
use crate::status::Holding;

/// Descriptors last three hours, and are renewed after a random number of these minutes.
const RENEWAL_MINUTES: std::ops::RangeInclusive<u64> = 60..=120;
/// The least time between two uploads, however fast things change.
const REST: Duration = Duration::from_secs(1);
/// The first and the longest pause after a failure.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(5 * 60));
/// The longest while most directories cannot lead visitors to us. At other times it is longer, or one
/// hostile directory could have us draw paths all day.
const URGENT_RETRY: Duration = Duration::from_secs(5);
/// The paths that one upload may try while those before are overdue.
const MAX_PATHS: usize = 3;

/// What one directory holds for one period, as far as we know.
pub(super) struct Deposit {
    pub(super) period: Arc<Period>,
    pub(super) directory: Target,
    pub(super) holding: Holding,
    accepted: Mutex<Option<u64>>,
    needs_repair: Notify,
}

impl Deposit {
    pub(super) fn new(period: Arc<Period>, directory: Target) -> Arc<Self> {
        let (holding, accepted, needs_repair) = Default::default();
        Arc::new(Self { period, directory, holding, accepted, needs_repair })
    }

    /// The revision counter of the last upload that it accepted, unless it has lost that since.
    pub(super) fn accepted(&self) -> Option<u64> {
        *lock(&self.accepted)
    }

    /// Counts the directory as empty until the next upload, and asks for that now.
    pub(super) fn repair(&self) {
        lock(&self.holding).clear();
        *lock(&self.accepted) = None;
        self.needs_repair.notify_one();
    }
}

pub(super) struct Uploader {
    service: Arc<Running>,
    deposit: Arc<Deposit>,
    sources: Mutex<Sources>,
    /// The circuit over which the last upload was refused. A refusal must not cost a new path.
    refused_over: Mutex<Option<Circuit>>,
}

struct Sources {
    listing: watch::Receiver<Option<Listing>>,
    defences: watch::Receiver<Defences>,
    /// The last edition that was sent. The directory may have it, though we heard no answer.
    last_sent: Option<u64>,
}

impl Uploader {
    pub(super) fn new(
        service: Arc<Running>,
        deposit: Arc<Deposit>,
        listing: watch::Receiver<Option<Listing>>,
    ) -> Self {
        let sources = Sources { listing, defences: service.defences.subscribe(), last_sent: None };
        Self { service, deposit, sources: sources.into(), refused_over: Mutex::default() }
    }

    pub(super) async fn keep_filled(self) {
        let service = &self.service;
        let mut backoff = None;
        let mut changes = service.network.changes();
        let mut stored_at = Instant::now();
        loop {
            let outcome = self.upload().await;
            let has_failed = outcome.is_err();
            let renewal = Duration::from_secs(60 * rand::random_range(RENEWAL_MINUTES));
            let pause = match outcome {
                Ok(edition) => {
                    backoff = None;
                    stored_at = Instant::now();
                    self.note_stored(&edition);
                    renewal
                }
                Err(_) if !service.network.config().tuning.upload_retry => renewal,
                Err(error) => {
                    tracing::debug!("{service} failed to upload a descriptor: {error}.");
                    // By the next try, what the directory holds may have expired.
                    if stored_at.elapsed() + RETRY.1 >= Descriptor::LIFETIME {
                        lock(&self.deposit.holding).clear();
                    }
                    let pause = backoff.get_or_insert(Backoff::new(RETRY.0, RETRY.1)).pause();
                    if self.is_urgent() { pause.min(URGENT_RETRY) } else { pause }
                }
            };
            let (mut listing, mut defences) = {
                let sources = lock(&self.sources);
                (sources.listing.clone(), sources.defences.clone())
            };
            let change = async {
                sleep(REST).await;
                tokio::select! {
                    Ok(()) = listing.changed() => {}
                    _ = defences.changed() => {}
                    () = self.deposit.needs_repair.notified() => {}
                    // The descriptor may have expired while we slept, or bear the wrong time.
                    () = async { while changes.next().await != NetworkChange::ClockJumped && !has_failed {} } => {}
                }
            };
            let _time_is_up = tokio::time::timeout(pause, change).await;
        }
    }

    fn is_urgent(&self) -> bool {
        let health = &self.service.health;
        let counts: Vec<_> = lock(&health.holdings).iter().map(|all| health.useful(all)).collect();
        counts.iter().any(|count| 2 * count.have < count.want)
    }

    fn note_stored(&self, edition: &Edition) {
        *lock(&self.deposit.holding) =
            edition.listing.points.iter().map(|point| point.auth_key).collect();
        *lock(&self.deposit.accepted) = Some(edition.revision);
        if !self.deposit.period.announced.swap(true, Relaxed) {
            let service = &self.service;
            let number = self.deposit.period.period.interval_num();
            tracing::info!("{service} has published its descriptor for time period {number}.");
        }
    }

    async fn upload(&self) -> Result<Arc<Edition>, Error> {
        let network = &self.service.network;
        // The directory's onion key may have changed since this task began.
        let listed = network.directory().view().await.relay(self.deposit.directory.identity());
        let hs_dir = HsDirRequest {
            network,
            address: Some(self.service.identity.address),
            blinded_id: self.deposit.period.keys.public().id,
            directory: listed.as_ref().unwrap_or(&self.deposit.directory),
        };
        // Whatever this upload comes to, it is the answer to the changes so far.
        self.contents();
        hs_dir.report(TransferStep::Uploading);
        let attempt = |timer, _| self.try_upload(hs_dir, timer);
        let outcome = HedgedAttempts::new(network).first_success(MAX_PATHS, attempt).await;
        hs_dir.report_upload(&outcome.as_ref().map(drop).map_err(Error::clone));
        outcome
    }

    /// The circuit is built while the introduction points are, and the descriptor made at the last
    /// moment. There is no listing without a point, so none is ever empty.
    async fn try_upload(
        &self,
        hs_dir: HsDirRequest<'_>,
        timer: AttemptTimer,
    ) -> Result<Arc<Edition>, Error> {
        let earlier = lock(&self.refused_over).take();
        let circuit = match earlier.filter(|it| !it.is_closed()) {
            Some(circuit) => circuit,
            None => {
                // Peers can cause republishing, but not the first upload, which visitors wait for.
                if lock(&self.sources).last_sent.is_some() {
                    hs_dir.network.wait_for_allowance().await;
                }
                hs_dir.reach(Role::ServiceDirectory, &timer).await?
            }
        };
        let mut listing = lock(&self.sources).listing.clone();
        drop(listing.wait_for(Option::is_some).await);
        let view = hs_dir.network.directory().view().await;
        let contents = self.contents().ok_or(Error::Closed)?;
        let after = lock(&self.sources).last_sent;
        let edition = self.deposit.period.edition(&self.service, &view, contents, after).map_err(
            |error| {
                tracing::warn!("{} cannot be published: {error}.", self.service);
                Error::Closed
            },
        )?;
        lock(&self.sources).last_sent = Some(edition.seconds);
        let outcome = hs_dir.post(&circuit, &edition.text, &timer).await;
        if matches!(outcome, Err(Error::Status(_))) && self.is_urgent() {
            *lock(&self.refused_over) = Some(circuit);
        }
        outcome.map(|()| edition)
    }

    /// What the descriptor should say now, which from then on is no change.
    fn contents(&self) -> Option<(Listing, Defences)> {
        let sources = &mut *lock(&self.sources);
        let defences = sources.defences.borrow_and_update().clone();
        Some((sources.listing.borrow_and_update().clone()?, defences))
    }
}
