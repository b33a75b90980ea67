//! Keeps the right number of introduction points open, and says which each descriptor should list
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).
//!
//! `set` decides which relays are introduction points, `establish` keeps the circuit to each, and
//! `rate_limit` finds how many requests our link can take from them.
//!
//! As in tor, each time period's descriptor has a set of its own, which opens when the period is
//! first published and closes when it no longer is. A guard can count the circuits, and sees the
//! requests move from one set to the other when the period changes.

mod establish;
mod rate_limit;
mod set;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::events::ServiceStep;
use tearless_dir::View;
use tearless_host::{Backoff, lock};
use tearless_proto::onion::{ClientPublicKey, IntroductionPoint, ServiceCapabilities};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tor_hscrypto::time::TimePeriod;

use crate::running::Running;
use establish::Report;
use rate_limit::RateLimiter;
use set::IntroPointSet;

/// How long to wait for a full set of introduction points before listing those that there are.
const SETTLE: Duration = Duration::from_secs(2);
/// The sets are reviewed at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(30 * 60);

/// What a descriptor should say. It always has an introduction point.
#[derive(Clone, PartialEq)]
pub(crate) struct IntroPointList {
    pub(crate) offer: ServiceCapabilities,
    pub(crate) points: Vec<IntroductionPoint>,
    /// In a cluster, the same points by member.
    pub(crate) shares: Vec<Vec<IntroductionPoint>>,
    /// Who may learn of these introduction points. It travels with them, so that no upload can pair
    /// new points with a client who has been shut out.
    pub(crate) authorized_clients: Option<Arc<[ClientPublicKey]>>,
}

/// Carries each time period's list from its set of introduction points to its uploaders.
#[derive(Default)]
pub(crate) struct Listings(Mutex<HashMap<u64, watch::Sender<Option<IntroPointList>>>>);

impl Listings {
    /// The channel of `period`. Either side may be the first to learn of a period.
    pub(crate) fn of(&self, period: TimePeriod) -> watch::Sender<Option<IntroPointList>> {
        let mut channels = lock(&self.0);
        channels.retain(|_, channel| channel.sender_count() + channel.receiver_count() > 1);
        channels.entry(period.interval_num()).or_default().clone()
    }
}

/// Keeps the introduction points open, and `listings` up to date. Never returns.
pub(crate) async fn keep_open(service: &Arc<Running>, listings: &Listings) {
    let network = &service.network;
    let mut setups = service.setup.subscribe();
    let mut defences = service.defences.subscribe();
    let mut rule_changes = network.rule_changes();
    let mut withdrawals = service.withdrawal.changes();
    let _awake = network.stay_awake();
    let mut view = network.directory().view().await;
    service.report(ServiceStep::Began);
    let _hosting = network.host_service();

    let rate_limiter = Arc::new(Mutex::new(RateLimiter::new()));
    let mut pressed_total = None;
    let mut periods = Vec::with_capacity(2);
    follow_periods(&mut periods, service, &view, listings, &rate_limiter);
    set::restore(service, periods.iter_mut().map(|period| &mut period.set));
    loop {
        let setup = setups.borrow_and_update().clone();
        let mut outbid = setup.admission.calm_is_outbid.subscribe();
        let next_review = review_rate_limit(service, &rate_limiter, &mut pressed_total);
        let mut wake = next_review.unwrap_or_else(|| Instant::now() + LONGEST_SLEEP);
        for period in &mut periods {
            period.set.setup = setup.clone();
            period.set.view = view.clone();
            wake = period.review(service).into_iter().fold(wake, Instant::min);
        }
        report_health(service, &periods);

        let mut changes: FuturesUnordered<_> =
            periods.iter_mut().map(Period::next_change).collect();
        let newer = tokio::select! {
            newer = network.directory().view_after(&view) => Some(newer),
            _ = setups.changed() => None,
            _ = outbid.changed() => None,
            _ = withdrawals.changed() => None,
            _ = defences.changed() => None,
            () = rule_changes.next() => None,
            Some(()) = changes.next() => None,
            () = sleep_until(wake) => None,
        };
        drop(changes);
        if let Some(newer) = newer {
            view = newer;
            follow_periods(&mut periods, service, &view, listings, &rate_limiter);
        }
    }
}

/// Makes `periods` those that `view` has us publish for, with the current one first.
fn follow_periods<'a>(
    periods: &mut Vec<Period<'a>>,
    service: &'a Arc<Running>,
    view: &Arc<View>,
    listings: &Listings,
    rate_limiter: &Arc<Mutex<RateLimiter>>,
) {
    let published = view.publication_periods();
    for mut over in periods.extract_if(.., |known| !published.contains(&known.set.period)) {
        over.listing.send_replace(None);
        over.set.close_all();
    }
    for period in published {
        if periods.iter().all(|known| known.set.period != period) {
            let (reports, inbox) = mpsc::channel(16);
            periods.push(Period {
                set: IntroPointSet::new(
                    service,
                    view.clone(),
                    period,
                    reports,
                    rate_limiter.clone(),
                ),
                inbox,
                listing: listings.of(period),
                pending: None,
                backoff: new_backoff(),
                launch_at: None,
            });
        }
    }
    periods.sort_by_key(|known| known.set.period != view.time_period());
}

/// Adjusts the limit, and tells the status and the log what the link can drain. `reported` is the
/// total that they were last told. Returns when to look again.
fn review_rate_limit(
    service: &Running,
    rate_limiter: &Mutex<RateLimiter>,
    reported: &mut Option<u32>,
) -> Option<Instant> {
    let mut rate_limiter = lock(rate_limiter);
    let now = tearless_host::now();
    rate_limiter.review(now);
    let total = rate_limiter.pressed_total(now);
    service.health.set_link_limit(total);
    if let (None, Some(total)) = (std::mem::replace(reported, total), total) {
        tracing::info!(
            "{service} gets more requests than its link can carry. Its introduction points now pass \
             on about {total} a second, and refuse the rest. Only a faster link would serve more."
        );
    }
    rate_limiter.next_review().map(Instant::from_std)
}

/// The status counts the introduction points of the current period, which visitors use.
fn report_health(service: &Running, periods: &[Period<'_>]) {
    let health = &service.health;
    let sets = || periods.iter().map(|period| &period.set);
    let up = sets().flat_map(IntroPointSet::points_up).collect();
    health.set_points(up, sets().next().map_or(0, IntroPointSet::usable_count));
    if let Some(member) = &service.setup().member {
        *lock(&member.open_points) = sets().flat_map(IntroPointSet::open_points).collect();
    }
}

fn new_backoff() -> Backoff {
    Backoff::new(Duration::from_millis(250), Duration::from_secs(5))
}

/// One time period's introduction points, and what its descriptor says of them.
struct Period<'a> {
    set: IntroPointSet<'a>,
    inbox: mpsc::Receiver<Report>,
    listing: watch::Sender<Option<IntroPointList>>,
    pending: Option<PendingList>,
    backoff: Backoff,
    /// After an introduction point has failed, no other is opened until then.
    launch_at: Option<Instant>,
}

/// A list that waits to be published, in case more introduction points open soon.
struct PendingList {
    list: IntroPointList,
    due: Instant,
}

impl Period<'_> {
    /// Does all that is due, and returns when there will be more to do.
    fn review(&mut self, service: &Running) -> Option<Instant> {
        if service.withdrawal.is_withdrawn() {
            self.pending = None;
            self.listing.send_if_modified(|listed| listed.take().is_some());
            self.set.withdraw();
            return self.set.review();
        }
        self.set.end_withdrawal();
        self.launch_at.take_if(|at| *at <= Instant::now());
        let review_at = self.set.review();
        let launch_at = self.launch_at.or_else(|| self.set.launch_missing());
        self.update_listing(service);
        let publish_at = self.pending.as_ref().map(|pending| pending.due);
        [review_at, launch_at, publish_at].into_iter().flatten().min()
    }

    fn update_listing(&mut self, service: &Running) {
        // With no list, uploads wait for the new introduction points. A stock client that brings a
        // proof hangs if it is refused, so the raised effort must not be published beside the old
        // ones.
        let is_outbid = |list: &mut IntroPointList| self.set.has_outbid_point(list);
        self.listing.send_if_modified(|listed| listed.take_if(is_outbid).is_some());

        let now = Instant::now();
        let earlier = self.pending.take();
        let Some(list) = self.set.listing() else { return };
        if self.listing.borrow().as_ref() == Some(&list) {
            return;
        }
        let earliest = now + service.network.config().tuning.publication_delay;
        let due = match earlier {
            Some(earlier) if earlier.list == list => earlier.due,
            _ if list.points.len() >= self.set.wanted() => earliest,
            Some(earlier) => earlier.due.max(earliest),
            None => earliest.max(now + SETTLE),
        };
        if now < due {
            self.pending = Some(PendingList { list, due });
            return;
        }
        tracing::debug!("{service} lists {} introduction points.", list.points.len());
        if self.set.period == self.set.view.time_period() {
            service.report(ServiceStep::Listed(list.points.len()));
        }
        self.listing.send_replace(Some(list));
    }

    /// Takes in one change to an introduction point, once there is one.
    async fn next_change(&mut self) {
        tokio::select! {
            Some(report) = self.inbox.recv() => {
                self.set.note_change(report);
                self.backoff = new_backoff();
            }
            Some(ended) = self.set.tasks.join_next_with_id() => {
                let task = ended.map_or_else(|error| error.id(), |(id, ())| id);
                if self.set.remove(task) && self.launch_at.is_none() {
                    self.launch_at = Some(Instant::now() + self.backoff.pause());
                }
            }
        }
    }
}
