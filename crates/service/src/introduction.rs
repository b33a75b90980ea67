//! Keeps the right number of introduction points open, and says which the descriptors should list
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).
//!
//! `set` decides which relays are introduction points, `establish` keeps the circuit to each, and
//! `rate_limit` finds how many requests our link can take from them. Both time periods' descriptors
//! list the same ones, so a change of period needs no new circuit.

mod establish;
mod rate_limit;
mod set;

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::ServiceStep;
use tearless_host::Backoff;
use tearless_proto::onion::{ClientPublicKey, IntroductionPoint, ServiceCapabilities};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::running::Running;
use set::IntroPointSet;

/// How long to wait for a full set of introduction points before listing those that there are.
const SETTLE: Duration = Duration::from_secs(2);
/// How often the pool hears that a service which has had no visitor still expects one.
const EXPECT_VISITS: Duration = Duration::from_secs(30 * 60);

/// What the descriptors should say. It always has an introduction point.
#[derive(Clone, PartialEq)]
pub(crate) struct IntroPointList {
    pub(crate) offer: ServiceCapabilities,
    pub(crate) points: Vec<IntroductionPoint>,
    /// Who may learn of these introduction points. It travels with them, so that no upload can pair
    /// new points with a client who has been shut out.
    pub(crate) authorized_clients: Option<Arc<[ClientPublicKey]>>,
}

/// Keeps the introduction points open, and `listing` up to date. Never returns.
pub(crate) async fn keep_open(
    service: &Arc<Running>,
    listing: watch::Sender<Option<IntroPointList>>,
) {
    let network = &service.network;
    let (changes, mut inbox) = mpsc::channel(16);
    let mut setups = service.setup.subscribe();
    let mut defences = service.defences.subscribe();
    let mut set = IntroPointSet::new(service, network.directory().view().await, changes);
    service.report(ServiceStep::Began);
    set.restore();
    let new_backoff = || Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
    let mut backoff = new_backoff();
    let mut launch_at = None;
    // A listing that waits to be published, and until when.
    let mut waiting: Option<(IntroPointList, Instant)> = None;
    let mut hosting = network.host_service(set.setup.config.introduction_points);
    loop {
        set.setup = setups.borrow_and_update().clone();
        hosting.set_points(set.setup.config.introduction_points);
        let mut outbid = set.setup.admission.calm_is_outbid.subscribe();
        let review_at = set.review();
        let overdue_at = if launch_at.is_none() { set.launch_missing() } else { None };

        // With no list, uploads wait for the new introduction points. A stock client that brings a
        // proof hangs if it is refused, so the raised effort must not be published beside the old
        // ones.
        listing.send_if_modified(|listed| listed.take_if(|it| set.has_outbid_point(it)).is_some());

        let wanted = set.listing().filter(|wanted| listing.borrow().as_ref() != Some(wanted));
        waiting = wanted.map(|wanted| {
            let now = Instant::now();
            let earliest = now + network.config().tuning.publication_delay;
            let due = match waiting.take() {
                Some((same, due)) if same == wanted => due,
                _ if wanted.points.len() >= set.wanted() => earliest,
                earlier => earlier.map_or(now + SETTLE, |(_, due)| due).max(earliest),
            };
            (wanted, due)
        });
        if let Some((due, _)) = waiting.take_if(|(_, due)| *due <= Instant::now()) {
            tracing::debug!("{service} lists {} introduction points.", due.points.len());
            service.report(ServiceStep::Listed(due.points.len()));
            listing.send_replace(Some(due));
        }

        let timers = [launch_at, overdue_at, review_at, waiting.as_ref().map(|waiting| waiting.1)];
        let wake = timers.into_iter().flatten().fold(Instant::now() + EXPECT_VISITS, Instant::min);
        tokio::select! {
            view = network.directory().view_after(&set.view) => set.view = view,
            _ = setups.changed() => {}
            _ = outbid.changed() => {}
            _ = defences.changed() => {}
            Some((auth_key, change)) = inbox.recv() => {
                set.note_change(&auth_key, change);
                backoff = new_backoff();
            }
            Some(ended) = set.tasks.join_next_with_id() => {
                if set.remove(ended.map_or_else(|error| error.id(), |(id, ())| id)) {
                    launch_at.get_or_insert_with(|| Instant::now() + backoff.pause());
                }
            }
            () = sleep_until(wake) => drop(launch_at.take_if(|at| *at <= wake)),
        }
    }
}
