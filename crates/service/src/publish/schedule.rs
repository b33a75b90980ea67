//! Starts each directory's upload when it is due.
//!
//! A service has some sixteen directories, and a daemon may have hundreds of services. So a directory
//! has a task only until it holds the current descriptor, and one loop waits on behalf of the rest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_circuits::{NetworkChange, NetworkChanges};
use tearless_proto::RelayIdentity;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep_until};
use tor_hscrypto::pk::HsBlindId;

use super::descriptor::PeriodState;
use super::uploader::{HsDirState, Uploader};
use crate::introduction::Listings;
use crate::running::Running;

/// A period's blinded key, and one of its directories.
pub(super) type Key = (HsBlindId, RelayIdentity);

/// The uploaders of all the responsible directories.
pub(super) struct Schedule<'a> {
    service: &'a Running,
    /// Each with its task, while it has one.
    uploaders: HashMap<Key, (Arc<Uploader>, Option<AbortHandle>)>,
    tasks: JoinSet<()>,
    changes: NetworkChanges,
}

impl<'a> Schedule<'a> {
    pub(super) fn new(service: &'a Running) -> Self {
        let changes = service.network.changes();
        Self { service, uploaders: HashMap::new(), tasks: JoinSet::new(), changes }
    }

    /// The state of the directory at `key`, whose uploader is made if it has none.
    pub(super) fn include(&mut self, key: Key, make: impl FnOnce() -> Uploader) -> &HsDirState {
        &self.uploaders.entry(key).or_insert_with(|| (make().into(), None)).0.state
    }

    /// Stops uploading to all directories but the `responsible`.
    pub(super) fn keep_only(&mut self, responsible: &HashSet<Key>) {
        let others = self.uploaders.extract_if(|key, _| !responsible.contains(key));
        others.filter_map(|(_, (_, task))| task).for_each(|task| task.abort());
    }

    pub(super) fn states(&self) -> Vec<Arc<HsDirState>> {
        self.uploaders.values().map(|(uploader, _)| uploader.state.clone()).collect()
    }

    /// Keeps every directory filled. It never returns, and loses nothing if it is dropped.
    pub(super) async fn run(&mut self, periods: &[Arc<PeriodState>], listings: &Listings) {
        loop {
            // These are subscribed to before the uploaders look, so that no change is missed.
            let mut defences = self.service.defences.subscribe();
            let mut news: FuturesUnordered<_> =
                periods.iter().map(|period| news_of(period, listings)).collect();
            let next_renewal = self.start_those_due();
            if self.tasks.is_empty() {
                periods.iter().for_each(|period| period.forget_text());
            }
            tokio::select! {
                _ = defences.changed() => {}
                Some(()) = news.next() => {}
                () = sleep_until(next_renewal.unwrap_or_else(Instant::now)),
                    if next_renewal.is_some() => {}
                // After a jump of the clock a descriptor may have expired, or bear the wrong time.
                change = self.changes.next() => if change == NetworkChange::ClockJumped {
                    self.uploaders.values().for_each(|(uploader, _)| uploader.state.ask_for_upload());
                },
                Some(ended) = self.tasks.join_next() => {
                    if let Some(panic) = ended.err().and_then(|it| it.try_into_panic().ok()) {
                        std::panic::resume_unwind(panic);
                    }
                }
            }
        }
    }

    /// Returns when the first of the others will be due, unless something changes before then.
    fn start_those_due(&mut self) -> Option<Instant> {
        let mut next_renewal = None;
        for (uploader, task) in self.uploaders.values_mut() {
            task.take_if(|task| task.is_finished());
            if task.is_some() {
                continue;
            }
            match uploader.idle_until() {
                Some(renewal) => next_renewal = Some(renewal.min(next_renewal.unwrap_or(renewal))),
                None => *task = Some(self.tasks.spawn(uploader.clone().fill())),
            }
        }
        next_renewal
    }
}

/// Ends once the introduction points of `period` have changed since this call, or one of its
/// directories needs an upload.
fn news_of<'p>(period: &'p PeriodState, listings: &Listings) -> impl Future<Output = ()> + use<'p> {
    let mut listing = listings.of(period.period).subscribe();
    async move {
        tokio::select! {
            Ok(()) = listing.changed() => {}
            () = period.needs_upload.notified() => {}
        }
    }
}
