//! Key rotation and storage at the service, and which keys a client accepts.

use std::sync::Arc;
use std::time::Duration;

use tearless_pass::{
    BadKeys, KeyRing, Policy, PublishedKeys, Refusal, Rejection, Reply, ServiceId, Unreadable,
};

use crate::parties::{DAY, REQUEST, SERVICE, Service, hour};

#[test]
fn a_key_issues_for_a_week_is_accepted_for_two_and_is_then_deleted() {
    let mut service = Service::new();
    let early = service.extension();
    let late = service.extension();
    let batch = service.batch(1);
    let first = Arc::downgrade(service.ring.keys().next().unwrap());
    assert!(!service.run_until(7 * DAY - 1));
    assert!(service.run_until(7 * DAY));
    assert_eq!(service.reply(&batch.request()), Reply::Refused(Refusal::OldKey));
    assert!(!service.run_until(14 * DAY - 1));
    assert_eq!(service.redeem(&early, REQUEST), Ok(()));
    assert!(service.run_until(14 * DAY));
    assert_eq!(service.redeem(&late, REQUEST), Err(Rejection::DeadKey));
    assert!(first.upgrade().is_none());
}

#[test]
fn a_key_that_has_issued_its_share_stops_and_is_replaced() {
    let mut service = Service::with(SERVICE, Policy { max_issued: 5, ..Policy::default() }, 1);
    service.earn(4);
    assert!(!service.run_until(1));
    let last = service.extension();
    let batch = service.batch(1);
    assert_eq!(service.reply(&batch.request()), Reply::Refused(Refusal::OldKey));
    assert!(service.run_until(1));
    assert_eq!(service.earn(1).passes.len(), 1);
    assert_eq!(service.redeem(&last, REQUEST), Ok(()));
}

#[test]
fn rotating_on_command_keeps_one_previous_key() {
    let mut service = Service::new();
    let [first, second] = [(); 2].map(|()| service.extension());
    service.rotate();
    assert_eq!(service.redeem(&first, REQUEST), Ok(()));
    service.rotate();
    assert_eq!(service.redeem(&second, REQUEST), Err(Rejection::DeadKey));
    assert_eq!(service.keys().encode().len(), 2);
}

#[test]
fn a_closed_key_is_replaced_and_the_previous_one_lives_on() {
    let mut service = Service::new();
    let previous = service.extension();
    service.rotate();
    let closed = service.extension();
    service.ring.keys().next().unwrap().close();
    assert_eq!(service.redeem(&closed, REQUEST), Err(Rejection::DeadKey));
    assert!(service.run_until(0));
    for good in [previous, service.extension()] {
        assert_eq!(service.redeem(&good, REQUEST), Ok(()));
    }
}

#[test]
fn clients_accept_the_current_key_at_every_hour_under_any_policy() {
    for period in [Duration::ZERO, Policy::default().period, Duration::MAX] {
        let mut service = Service::with(SERVICE, Policy { period, ..Policy::default() }, 1);
        // Then the clock is set back.
        for hours in (0..100 * DAY).chain([0]) {
            service.run_until(hours);
            assert!(service.ring.published(service.now).current(service.now).is_ok(), "{hours}");
        }
    }
}

#[test]
fn clients_refuse_keys_that_could_tell_them_apart() {
    let lines = [1, 2, 3].map(|seed| Service::with(SERVICE, Policy::default(), seed).keys());
    let lines = lines.map(|keys| keys.encode().remove(0));
    assert_eq!(PublishedKeys::parse(&lines), Err(BadKeys::TooMany));
    assert_eq!(PublishedKeys::parse([&lines[0], &lines[0]]), Err(BadKeys::Malformed));

    let (key, _) = lines[0].rsplit_once(' ').unwrap();
    let with_life = |seconds: u64| {
        let keys = PublishedKeys::parse([format!("{key} {}", 1_800_000_000 + seconds)])?;
        keys.current(hour(0)).map(drop)
    };
    assert_eq!(with_life(12 * 3600), Ok(()));
    assert_eq!(with_life(11 * 3600), Err(BadKeys::ShortLived));
    assert_eq!(with_life(63 * DAY * 3600), Err(BadKeys::LongLived));
    assert_eq!(with_life(20 * 3600 + 1), Err(BadKeys::Malformed));
    let identity = format!("v2 {} 1800000000", "A".repeat(43));
    assert_eq!(PublishedKeys::parse([identity]), Err(BadKeys::Malformed));
}

#[test]
fn unknown_versions_and_extra_arguments_are_skipped() {
    let keys = Service::new().keys();
    let line = format!("{} extra", keys.encode()[0]);
    assert_eq!(PublishedKeys::parse(["v1 a", "", &line, "v3 b", "v20"]), Ok(keys));
    assert_eq!(PublishedKeys::parse(["v1 a"]).unwrap().current(hour(0)), Err(BadKeys::Missing));
}

#[test]
fn a_stored_ring_accepts_passes_only_with_its_spent_set_restored() {
    let mut service = Service::new();
    let [spent, unspent] = [(); 2].map(|()| service.extension());
    let verified = service.ring.screen(&spent, service.now).unwrap().verify(REQUEST).unwrap();
    let (_, fingerprint) = service.ring.record(verified).unwrap();
    let bytes = service.ring.encode();

    service.ring = KeyRing::decode(SERVICE, Policy::default(), &bytes, |_| false).unwrap();
    assert_eq!(service.redeem(&unspent, REQUEST), Err(Rejection::DeadKey));
    service.ring = KeyRing::decode(SERVICE, Policy::default(), &bytes, |key| {
        key.restore_spent(fingerprint);
        true
    })
    .unwrap();
    assert_eq!(service.redeem(&spent, REQUEST), Err(Rejection::Spent));
    assert_eq!(service.redeem(&unspent, REQUEST), Ok(()));

    let other = KeyRing::decode(ServiceId([2; 32]), Policy::default(), &bytes, |_| true);
    assert_eq!(other.err(), Some(Unreadable::Damaged));
}
