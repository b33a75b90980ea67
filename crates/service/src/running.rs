//! The state that the tasks of a running service share.

use std::fmt;
use std::sync::Arc;

use tearless_channel::events::{EventKind, ServiceStep};
use tearless_circuits::Network;
use tearless_host::{Bandwidth, Throttle};
use tearless_proto::onion::Defences;
use tokio::sync::{Mutex, watch};
use tor_hscrypto::time::TimePeriod;

use crate::accept::AcceptQueue;
use crate::draft::Draft;
use crate::kem_keys::KemKeys;
use crate::keys::Identity;
use crate::limit::Limit;
use crate::setup::Setup;
use crate::status::{Loss, StatusRecord};
use crate::withdrawal::Withdrawal;

pub(crate) struct Running {
    pub(crate) identity: Identity,
    pub(crate) kem_keys: KemKeys,
    pub(crate) network: Network,
    pub(crate) setup: watch::Sender<Arc<Setup>>,
    /// What the descriptors should say of proofs of work and passes.
    pub(crate) defences: watch::Sender<Defences>,
    pub(crate) health: StatusRecord,
    pub(crate) accept_queue: AcceptQueue,
    pub(crate) introduction_paths: PathLimiter,
    pub(crate) is_hosted: watch::Sender<bool>,
    pub(crate) withdrawal: Withdrawal,
    /// Each change ends every visit that has begun.
    pub(crate) disconnections: watch::Sender<()>,
    /// The latest descriptor of each time period for which it publishes.
    pub(crate) descriptors: std::sync::Mutex<Vec<(TimePeriod, Arc<Draft>)>>,
}

impl Running {
    pub(crate) fn new(
        identity: Identity,
        network: Network,
        setup: Setup,
        defences: watch::Sender<Defences>,
    ) -> Self {
        Self {
            identity,
            kem_keys: KemKeys::default(),
            network,
            setup: watch::Sender::new(setup.into()),
            defences,
            health: StatusRecord::default(),
            accept_queue: AcceptQueue::default(),
            introduction_paths: PathLimiter::new(),
            is_hosted: watch::Sender::new(false),
            withdrawal: Withdrawal::default(),
            disconnections: watch::Sender::new(()),
            descriptors: Default::default(),
        }
    }

    /// The parts that follow from the current configuration.
    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    pub(crate) fn report(&self, step: ServiceStep) {
        self.network.events().emit(|| EventKind::Service(self.identity.address, step));
    }

    pub(crate) fn count_loss(&self, loss: Loss) {
        self.health.streams.count(loss, self);
        self.health.changed.notify_one();
    }

    /// What holds its visitors back, if anything does.
    pub(crate) fn limit(&self) -> Option<Limit> {
        let setup = self.setup();
        let own = [
            setup.ports.limit(),
            setup.admission.limit(),
            self.health.link_limit().map(Limit::Downlink),
            self.health.streams.report().is_short_of_room.then_some(Limit::Room),
        ];
        let all = own.into_iter().flatten().chain(Limit::of_links(&self.network));
        all.min_by_key(|limit| limit.rank())
    }

    /// A service that has been removed issues no passes, since it must leave its files to any that
    /// takes its place.
    pub(crate) fn issues_passes(&self) -> bool {
        *self.is_hosted.borrow() && self.setup().passes().is_some()
    }
}

/// Names the service in the log. Its directory does that without giving its address away.
impl fmt::Display for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.setup().config.directory {
            Some(directory) => write!(f, "The onion service in {directory:?}"),
            None => f.write_str("An ephemeral onion service"),
        }
    }
}

/// Limits the paths that a service draws for its introduction points to tor's rate. Relays that
/// keep ending those circuits could otherwise have it try paths until one suits them.
///
/// The lock lets one task wait at a time, so that tasks which give up leave no debt.
pub(crate) struct PathLimiter(Mutex<Throttle>);

impl PathLimiter {
    const PERIOD_SECONDS: u64 = 300;
    /// What tor allows in a period, with three introduction points.
    const USUAL_PATHS: u64 = Self::paths_per_period(3);

    /// For each of two descriptors, tor allows every introduction point, its three retries, and two
    /// spares.
    const fn paths_per_period(points: usize) -> u64 {
        2 * (4 * points as u64 + 2)
    }

    fn new() -> Self {
        // Two periods' worth can be saved up, for a network that comes and goes.
        let burst = 2 * Self::USUAL_PATHS * Self::PERIOD_SECONDS;
        Self(Throttle::new(Bandwidth { rate: Self::USUAL_PATHS, burst }).into())
    }

    /// Waits until a service with this many introduction points may draw one more path.
    pub(crate) async fn take(&self, points: usize) {
        let cost = Self::PERIOD_SECONDS * Self::USUAL_PATHS / Self::paths_per_period(points);
        self.0.lock().await.take(cost as usize).await;
    }
}
