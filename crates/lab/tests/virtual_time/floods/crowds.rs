//! Honest crowds, which must not be paced as floods are, nor cost more circuits than they use.

use tearless_channel::Role;
use tearless_channel::events::{CircuitStatus, EventKind};

use super::*;
use crate::machine::seen;
use crate::world::{SOURCE, download};

fn launched(kind: EventKind) -> Option<Role> {
    let EventKind::Circuit(change) = kind else { return None };
    (change.status == CircuitStatus::Launched).then_some(change.role)
}

#[tokio::test(start_paused = true)]
async fn a_hundred_visitors_at_once_on_a_slow_network_wait_in_no_queue() {
    let no_passes = |config: &mut tearless_service::Config| config.passes = None;
    let mut site = Site::start(Duration::from_millis(200), Link::default(), no_passes).await;
    let mut visitors = Vec::new();
    for _ in 0..7 {
        visitors.push(site.worker().await);
    }
    let visit = async |number: u32| site.visit(&visitors[number as usize % visitors.len()]).await;
    let watch = async {
        loop {
            sleep(SECOND / 10).await;
            let status = site.service.status();
            assert_eq!((status.queued, status.suggested_effort), (0, 0));
        }
    };
    tokio::select! {
        visits = Visits::make(100, Duration::ZERO, visit) => assert!(visits.percent_served() >= 95),
        () = watch => {}
    }
    site.assert_unpunished();
}

#[tokio::test(start_paused = true)]
async fn on_a_full_uplink_a_burst_of_visits_is_not_joined_by_a_burst_of_spares() {
    let link = Link { up_kbit: Some(1000), ..Link::default() };
    let mut site = Site::start(Duration::from_millis(50), link, |it| it.passes = None).await;
    let visitors = [site.worker().await, site.worker().await];
    let mut downloads = Vec::new();
    for _ in 0..6 {
        downloads.push(visitors[0].connect(&site.address(), SOURCE).await.unwrap());
    }
    let fill = join_all(downloads.iter_mut().map(|stream| download(stream, 600 * SECOND)));
    let burst = async {
        while !site.network.link_state().is_uplink_full() {
            sleep(SECOND).await;
        }
        sleep(10 * SECOND).await;
        let mut events = site.network.events().subscribe();
        let began = Instant::now();
        let visit = async |number: u32| site.visit(&visitors[number as usize % 2]).await;
        let rendezvous = Visits::make(30, Duration::ZERO, visit);
        let _some_are_still_waiting = timeout(4 * SECOND, rendezvous).await;
        (seen(&mut events, launched), began.elapsed().as_secs() as usize)
    };
    let (roles, seconds) = tokio::select! {
        counts = burst => counts,
        _ = fill => panic!("the uplink never filled"),
    };
    let count = |role| roles.iter().filter(|it| **it == role).count();
    assert!(count(Role::ServiceRendezvous) >= 15, "{roles:?}");
    // There is one turn a second, and each spare that a visitor takes is replaced at once.
    assert!(count(Role::Spare) <= 2 * seconds + 6, "{roles:?}");
}
