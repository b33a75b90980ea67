//! Keeps the right number of introduction points, and says which to list (rend-spec-v3, 3.1).
//!
//! Both time periods' descriptors list the same points, so a change of period needs no new circuit.

pub(crate) mod allowance;
mod gate;
mod intake;
pub(crate) mod kept;
mod members;
mod point;

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::ServiceStep;
use tearless_host::Backoff;
use tearless_proto::onion::{ClientPublicKey, IntroductionPoint, ServiceCapabilities};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use crate::Running;
pub(crate) use gate::Gate;
use members::Members;

/// How long to wait for a full set of points before listing those that there are.
const SETTLE: Duration = Duration::from_secs(2);
/// How long tor used to want a set unchanged.
const OLD_SETTLE: Duration = Duration::from_secs(30);
/// How often the pool hears that a service which has had no visitor still expects one.
const EXPECT_VISITS: Duration = Duration::from_secs(30 * 60);

/// What the descriptors should say. It always has an introduction point.
#[derive(Clone, PartialEq)]
pub(crate) struct Listing {
    pub(crate) offer: ServiceCapabilities,
    pub(crate) points: Vec<IntroductionPoint>,
    /// Who may learn of these points. It travels with them, so that no upload can pair new points
    /// with a client who has been shut out.
    pub(crate) audience: Option<Arc<[ClientPublicKey]>>,
}

pub(crate) async fn keep_open(service: &Arc<Running>, listing: watch::Sender<Option<Listing>>) {
    let network = &service.network;
    let (news, mut inbox) = mpsc::channel(16);
    let mut setups = service.setup.subscribe();
    let mut defences = service.defences.subscribe();
    let mut members = Members::new(service, network.directory().view().await, news);
    service.report(ServiceStep::Began);
    members.restore();
    let new_backoff = || Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
    let mut backoff = new_backoff();
    let mut launch_at = None;
    // A listing that waits to be published, and until when.
    let mut waiting: Option<(Listing, Instant)> = None;
    let mut hosting = network.host_service(members.setup.config.introduction_points);
    loop {
        members.setup = setups.borrow_and_update().clone();
        hosting.set_points(members.setup.config.introduction_points);
        let mut outbid = members.setup.admission.calm_is_outbid.subscribe();
        let review_at = members.review();
        let overdue_at = if launch_at.is_none() { members.launch_missing() } else { None };

        // Uploads then wait for the new points. A stock client that brings a proof hangs if it is
        // refused, so the raised effort must not be published beside the old ones.
        listing.send_if_modified(|listed| listed.take_if(|it| members.is_doomed(it)).is_some());

        let wanted = members.listing().filter(|wanted| listing.borrow().as_ref() != Some(wanted));
        waiting = wanted.map(|wanted| {
            let now = Instant::now();
            let due = match waiting.take() {
                Some((same, due)) if same == wanted => due,
                _ if !network.config().tuning.prompt_publication => now + OLD_SETTLE,
                _ if wanted.points.len() >= members.wanted() => now,
                earlier => earlier.map_or(now + SETTLE, |(_, due)| due),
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
            view = network.directory().view_after(&members.view) => members.view = view,
            _ = setups.changed() => {}
            _ = outbid.changed() => {}
            _ = defences.changed() => {}
            Some((auth_key, news)) = inbox.recv() => {
                members.hear(&auth_key, news);
                backoff = new_backoff();
            }
            Some(ended) = members.tasks.join_next_with_id() => {
                if members.remove(ended.map_or_else(|error| error.id(), |(id, ())| id)) {
                    launch_at.get_or_insert_with(|| Instant::now() + backoff.pause());
                }
            }
            () = sleep_until(wake) => drop(launch_at.take_if(|at| *at <= wake)),
        }
    }
}
