//! Keeps one period's descriptor current at one directory
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tearless_channel::events::TransferStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{AttemptTimer, HedgedAttempts, HsDirRequest, NetworkChanges, Pauses};
use tearless_host::{Backoff, lock};
use tearless_proto::Target;
use tearless_proto::onion::{Defences, Descriptor};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::descriptor::{PeriodState, SignedDescriptor};
use crate::introduction::IntroPointList;
use crate::running::Running;
use crate::status::HeldPoints;

/// Descriptors last three hours, and are renewed after a random number of these minutes.
const RENEWAL_MINUTES: std::ops::RangeInclusive<u64> = 60..=120;
/// The least time between two uploads, however fast things change.
const REST: Duration = Duration::from_secs(1);
/// The paths that one upload may try while those before are overdue.
const MAX_PATHS: usize = 3;

/// What one directory holds for one period, as far as we know.
pub(super) struct HsDirState {
    pub(super) period: Arc<PeriodState>,
    pub(super) directory: Target,
    pub(super) held_points: HeldPoints,
    /// Its place among the period's directories, which decides its share of a cluster's points.
    pub(super) place: AtomicUsize,
    accepted: Mutex<Option<u64>>,
    needs_upload: Notify,
}

impl HsDirState {
    pub(super) fn new(period: Arc<PeriodState>, directory: Target) -> Arc<Self> {
        Arc::new(Self {
            period,
            directory,
            held_points: HeldPoints::default(),
            place: AtomicUsize::new(0),
            accepted: Mutex::default(),
            needs_upload: Notify::new(),
        })
    }

    /// The revision counter of the last upload that it accepted, unless it has lost that since.
    pub(super) fn accepted(&self) -> Option<u64> {
        *lock(&self.accepted)
    }

    /// Counts the directory as empty until the next upload, and asks for that now.
    pub(super) fn repair(&self, service: &Running) {
        lock(&self.held_points).clear();
        service.health.changed.notify_one();
        *lock(&self.accepted) = None;
        self.ask_for_upload();
    }

    /// Asks for an upload, after any that is under way.
    pub(super) fn ask_for_upload(&self) {
        self.needs_upload.notify_one();
        self.period.needs_upload.notify_one();
    }
}

/// Uploads to one directory.
pub(super) struct Uploader {
    service: Arc<Running>,
    pub(super) state: Arc<HsDirState>,
    sources: Mutex<Sources>,
    /// The circuit over which the last upload was refused. A refusal must not cost a new path.
    refused_over: Mutex<Option<Circuit>>,
    last_success: Mutex<Option<Success>>,
}

#[derive(Clone, Copy)]
struct Success {
    stored_at: Instant,
    renew_at: Instant,
}

/// What the descriptor is made from.
struct Sources {
    listing: watch::Receiver<Option<IntroPointList>>,
    defences: watch::Receiver<Defences>,
    /// The last descriptor that was sent. The directory may have it, though we heard no answer.
    last_sent: Option<u64>,
}

impl Uploader {
    pub(super) fn new(
        service: Arc<Running>,
        state: Arc<HsDirState>,
        listing: watch::Receiver<Option<IntroPointList>>,
    ) -> Self {
        let sources = Sources { listing, defences: service.defences.subscribe(), last_sent: None };
        Self {
            service,
            state,
            sources: sources.into(),
            refused_over: Mutex::default(),
            last_success: Mutex::default(),
        }
    }

    /// When the descriptor at the directory must be renewed, or `None` if an upload is due now.
    pub(super) fn idle_until(&self) -> Option<Instant> {
        let Sources { listing, defences, .. } = &*lock(&self.sources);
        let has_changed = listing.has_changed().unwrap_or(false)
            || defences.has_changed().unwrap_or(false)
            || self.state.needs_upload.notified().now_or_never().is_some();
        let renew_at = lock(&self.last_success).map(|success| success.renew_at);
        renew_at.filter(|&renew_at| !has_changed && Instant::now() < renew_at)
    }

    /// Uploads until the directory accepts a descriptor.
    pub(super) async fn fill(self: Arc<Self>) {
        let Pauses { first, longest } = self.service.network.config().tuning.upload_retry;
        let mut backoff = Backoff::new(first, longest);
        let mut changes = self.service.network.changes();
        loop {
            // Whatever this upload comes to, it is the answer to the requests so far.
            self.state.needs_upload.notified().now_or_never();
            match self.upload().await {
                Ok(descriptor) => break self.note_stored(&descriptor),
                Err(error) => self.note_failure(&error, longest),
            }
            let urgent_retry = self.service.network.config().tuning.urgent_upload_retry;
            let limit = if self.is_urgent() { urgent_retry } else { longest };
            let pause = backoff.pause().min(limit).min(draw_renewal());
            let _time_is_up = Box::pin(timeout(pause, self.reason_to_retry(&mut changes))).await;
        }
        sleep(REST).await;
    }

    /// Ends at any change of the descriptor or the network, but not before a rest.
    async fn reason_to_retry(&self, changes: &mut NetworkChanges) {
        let mut listing = lock(&self.sources).listing.clone();
        let mut defences = lock(&self.sources).defences.clone();
        sleep(REST).await;
        tokio::select! {
            Ok(()) = listing.changed() => {}
            _ = defences.changed() => {}
            () = self.state.needs_upload.notified() => {}
            _ = changes.next() => {}
        }
    }

    /// The next try may be as much as `longest_pause` away.
    fn note_failure(&self, error: &Error, longest_pause: Duration) {
        tracing::debug!("{} failed to upload a descriptor: {error}.", self.service);
        // By then, what the directory holds may have expired.
        let age = lock(&self.last_success).map(|success| success.stored_at.elapsed());
        if age.is_some_and(|age| age + longest_pause >= Descriptor::LIFETIME) {
            lock(&self.state.held_points).clear();
            self.service.health.changed.notify_one();
        }
    }

    /// Whether most directories of some period cannot lead a visitor to us.
    fn is_urgent(&self) -> bool {
        let health = &self.service.health;
        let counts: Vec<_> =
            lock(&health.held_points).iter().map(|all| health.useful(all)).collect();
        counts.iter().any(|count| 2 * count.have < count.want)
    }

    fn note_stored(&self, descriptor: &SignedDescriptor) {
        let stored_at = Instant::now();
        *lock(&self.last_success) =
            Some(Success { stored_at, renew_at: stored_at + draw_renewal() });
        *lock(&self.state.held_points) =
            descriptor.listing.points.iter().map(|point| point.auth_key).collect();
        *lock(&self.state.accepted) = Some(descriptor.revision);
        self.service.health.changed.notify_one();
        if !self.state.period.announced.swap(true, Relaxed) {
            let service = &self.service;
            let number = self.state.period.period.interval_num();
            tracing::info!("{service} has published its descriptor for time period {number}.");
        }
    }

    async fn upload(&self) -> Result<Arc<SignedDescriptor>, Error> {
        let network = &self.service.network;
        network.until_publishing().await;
        // A member of a cluster has no list, and so needs no circuit, until its turn to publish.
        if self.service.setup().member.is_some() {
            let mut listing = lock(&self.sources).listing.clone();
            drop(listing.wait_for(Option::is_some).await);
        }
        // The directory's onion key may have changed since this task began.
        let listed = network.directory().view().await.relay(self.state.directory.identity());
        let hs_dir = HsDirRequest {
            network,
            address: Some(self.service.identity.address),
            blinded_id: self.state.period.keys.public().id,
            directory: listed.as_ref().unwrap_or(&self.state.directory),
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
    ) -> Result<Arc<SignedDescriptor>, Error> {
        let earlier = lock(&self.refused_over).take();
        let circuit = match earlier.filter(|it| !it.is_closed()) {
            Some(circuit) => circuit,
            None => {
                // Peers can cause republishing, but not the first upload, which visitors wait for.
                if lock(&self.sources).last_sent.is_some() {
                    hs_dir.network.wait_for_background_rate().await;
                }
                hs_dir.reach(Role::ServiceDirectory, &timer).await?
            }
        };
        let mut listing = lock(&self.sources).listing.clone();
        drop(listing.wait_for(Option::is_some).await);
        let view = hs_dir.network.directory().view().await;
        if !hs_dir.network.config().publishes_descriptors || !hs_dir.network.obeys_rules(&circuit) {
            return Err(Error::Closed);
        }
        let contents = self.contents().ok_or(Error::Closed)?;
        let after = lock(&self.sources).last_sent;
        let place = self.state.place.load(Relaxed);
        let descriptor =
            self.state.period.descriptor(&self.service, &view, contents, after, place).map_err(
                |error| {
                    tracing::warn!("{} cannot be published: {error}.", self.service);
                    Error::Closed
                },
            )?;
        lock(&self.sources).last_sent = Some(descriptor.seconds);
        let outcome = Box::pin(hs_dir.post(&circuit, &descriptor.text, &timer)).await;
        if matches!(outcome, Err(Error::Status(_))) && self.is_urgent() {
            *lock(&self.refused_over) = Some(circuit);
        }
        outcome.map(|()| descriptor)
    }

    /// What the descriptor should say now. Only later changes will cause another upload.
    fn contents(&self) -> Option<(IntroPointList, Defences)> {
        let sources = &mut *lock(&self.sources);
        let defences = sources.defences.borrow_and_update().clone();
        Some((sources.listing.borrow_and_update().clone()?, defences))
    }
}

fn draw_renewal() -> Duration {
    Duration::from_secs(60 * rand::random_range(RENEWAL_MINUTES))
}
