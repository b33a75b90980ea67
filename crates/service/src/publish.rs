//! Keeps a current descriptor at every responsible directory, for both time periods
//! (<https://spec.torproject.org/rend-spec/hsdesc.html>).
//!
//! Each upload has a task of its own, which `schedule` starts, so that a slow or hostile directory
//! delays no other. `audit` checks that the directories keep what they were given.

mod audit;
mod descriptor;
mod schedule;
mod uploader;

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tearless_dir::View;
use tearless_host::lock;
use tokio::sync::watch;

use crate::admission::AcceptedKey;
use crate::introduction::Listings;
use crate::running::Running;
use crate::setup::Setup;
use descriptor::{PeriodState, Revisions};
use schedule::Schedule;
use uploader::{HsDirState, Uploader};

/// Publishes each of `listings` when it changes, and checks that it stays published. Never returns.
pub(crate) async fn keep_published(service: &Arc<Running>, listings: &Listings) {
    let (states, audited) = watch::channel(Vec::new());
    tokio::join!(follow_ring(service, listings, states), audit::keep_auditing(service, audited));
}

/// Keeps an uploader for each responsible directory, and lists them in `states`.
async fn follow_ring(
    service: &Arc<Running>,
    listings: &Listings,
    states: watch::Sender<Vec<Arc<HsDirState>>>,
) {
    let mut periods: Vec<Arc<PeriodState>> = Vec::new();
    let mut schedule = Schedule::new(service);
    let mut setups = service.setup.subscribe();
    let mut renewals = service.identity.renewals();
    let mut rule_changes = service.network.rule_changes();
    let revisions = Revisions::open(service.setup().config.home_of_introduction_points());
    let revisions = Arc::new(Mutex::new(revisions));
    let mut view = service.network.directory().view().await;
    loop {
        accept_periods(service, &setups.borrow_and_update(), &view);
        let known_or_new = |period| {
            let known = periods.iter().find(|known| known.period == period).cloned();
            known.or_else(|| PeriodState::new(service, period, revisions.clone()).map(Arc::new))
        };
        periods = view.publication_periods().into_iter().filter_map(known_or_new).collect();
        periods.sort_by_key(|period| period.period != view.time_period());

        let mut responsible = HashSet::new();
        let mut held_points = Vec::new();
        for period in &periods {
            let id = period.keys.public().id;
            let mut of_period = Vec::new();
            let mut directories = view.directories_to_fill(id, period.period);
            let network = &service.network;
            network.relay_rules().prefer(&mut directories, |it| network.excludes(&it.specifiers));
            for (place, directory) in directories.into_iter().enumerate() {
                let key = (id, *directory.identity());
                responsible.insert(key);
                let state = schedule.include(key, || {
                    let state = HsDirState::new(period.clone(), directory);
                    Uploader::new(service.clone(), state, listings.of(period.period).subscribe())
                });
                state.place.store(place, Relaxed);
                of_period.push(state.held_points.clone());
            }
            held_points.push(of_period);
        }
        *lock(&service.health.held_points) = held_points;
        service.health.changed.notify_one();
        schedule.keep_only(&responsible);
        drop(responsible);
        states.send_replace(schedule.states());
        tokio::select! {
            newer = service.network.directory().view_after(&view) => view = newer,
            _ = setups.changed() => {}
            _ = renewals.changed() => {}
            () = rule_changes.next() => {}
            () = schedule.run(&periods, listings) => {}
        }
    }
}

/// Tells admission which descriptors clients may be holding: ours, and any frontend's.
fn accept_periods(service: &Running, setup: &Setup, view: &View) {
    let frontends = &setup.config.frontends;
    let keys = AcceptedKey::all(service.identity.address, frontends, view.time_period());
    setup.admission.accept_keys(keys);
}
