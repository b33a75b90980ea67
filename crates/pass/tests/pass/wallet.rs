//! The client's wallet: what it spends, what it keeps, and how it resists tagging by keys.

use tearless_pass::{BadKeys, Balance, Policy, PublishedKeys, Reason, ServiceId, Wallet};

use crate::parties::{DAY, REQUEST, SERVICE, Service, hour};

fn with_passes(count: usize) -> (Service, Wallet) {
    let mut service = Service::new();
    let mut wallet = Wallet::default();
    wallet.deposit(service.earn(count), service.now);
    (service, wallet)
}

/// Spends a pass at the service, and returns the id of its key.
fn spend(wallet: &mut Wallet, service: &Service) -> Option<[u8; 8]> {
    let extension = wallet.take(service.id, &service.keys(), service.now)?.present(REQUEST);
    assert_eq!(service.redeem(&extension, REQUEST), Ok(()));
    extension.first_chunk().copied()
}

fn wanted(wallet: &mut Wallet, service: &Service) -> Result<usize, BadKeys> {
    wallet.wanted(service.id, &service.keys(), service.now)
}

#[test]
fn passes_under_the_older_key_go_first_and_each_goes_once() {
    let (mut service, mut wallet) = with_passes(2);
    service.run_until(7 * DAY);
    wallet.deposit(service.earn(1), service.now);
    let balance = Balance { service: SERVICE, count: 3, expires: hour(21 * DAY) };
    assert_eq!(wallet.list(service.now), [balance]);

    let mut wallet = Wallet::decode(&wallet.encode()).unwrap();
    let ids: Vec<_> = service.ring.keys().map(|key| Some(key.id().0)).collect();
    assert_eq!([(); 4].map(|()| spend(&mut wallet, &service)), [ids[1], ids[1], ids[0], None]);
    assert_eq!(wallet.list(service.now), []);
}

#[test]
fn it_tops_up_when_low_and_after_a_rotation() {
    let mut service = Service::new();
    let mut wallet = Wallet::default();
    assert_eq!(wanted(&mut wallet, &service), Ok(30));
    assert!(wallet.is_empty(), "a visit alone leaves no trace");
    wallet.deposit(service.earn(10), service.now);
    assert_eq!(wanted(&mut wallet, &service), Ok(0));
    spend(&mut wallet, &service).unwrap();
    assert_eq!(wanted(&mut wallet, &service), Ok(30));
    wallet.deposit(service.earn(30), service.now);
    service.rotate();
    assert_eq!(wanted(&mut wallet, &service), Ok(30));
}

#[test]
fn a_pass_is_not_shown_to_another_service_or_one_that_lists_no_keys() {
    let (service, mut wallet) = with_passes(1);
    assert!(wallet.take(ServiceId([2; 32]), &service.keys(), service.now).is_none());
    assert!(wallet.take(SERVICE, &PublishedKeys::default(), service.now).is_none());
    assert!(spend(&mut wallet, &service).is_some());
}

#[test]
fn a_key_that_was_shown_to_one_visitor_cannot_be_brought_back_later() {
    let (tagging, mut wallet) = with_passes(5);
    let public = Service::with(SERVICE, Policy::default(), 2);
    assert_eq!(spend(&mut wallet, &public), None);
    assert_eq!(spend(&mut wallet, &tagging), None);
}

#[test]
fn a_key_with_another_expiry_time_is_another_key() {
    let (service, mut wallet) = with_passes(5);
    let line = service.keys().encode().remove(0);
    let shifted = format!("{} 1800360000", line.rsplit_once(' ').unwrap().0);
    assert!(wallet.take(SERVICE, &PublishedKeys::parse([shifted]).unwrap(), hour(0)).is_none());
}

#[test]
fn a_stale_descriptor_costs_no_passes() {
    let mut service = Service::new();
    let stale = service.keys();
    let mut wallet = Wallet::default();
    service.rotate();
    wallet.deposit(service.earn(1), service.now);
    assert!(wallet.take(SERVICE, &stale, service.now).is_none());
    assert!(spend(&mut wallet, &service).is_some());
}

#[test]
fn a_few_rotations_by_hand_work_but_churn_stops_earning_and_spending_for_a_day() {
    let (mut service, mut wallet) = with_passes(2);
    for _ in 0..4 {
        service.rotate();
        assert!(spend(&mut wallet, &service).is_some());
        assert_eq!(wanted(&mut wallet, &service), Ok(30));
        wallet.deposit(service.earn(2), service.now);
    }
    service.rotate();
    assert_eq!(wanted(&mut wallet, &service), Err(BadKeys::Churning));
    service.run_until(DAY - 1);
    assert_eq!(spend(&mut wallet, &service), None);
    service.run_until(DAY);
    assert!(spend(&mut wallet, &service).is_some());
}

#[test]
fn daily_rotation_is_not_churn() {
    let policy = Policy { period: Policy::MIN_PERIOD, ..Policy::default() };
    let mut service = Service::with(SERVICE, policy, 1);
    let mut wallet = Wallet::default();
    for day in 1..20 {
        wallet.deposit(service.earn(1), service.now);
        service.run_until(day * DAY);
        assert!(spend(&mut wallet, &service).is_some());
    }
}

#[test]
fn expired_passes_are_neither_spent_nor_listed_nor_kept() {
    let (service, mut wallet) = with_passes(1);
    assert!(wallet.take(SERVICE, &service.keys(), hour(14 * DAY - 1)).is_none());
    assert_eq!(wallet.list(hour(14 * DAY)), []);
    wallet.prune(hour(14 * DAY - 1));
    assert!(!wallet.is_empty());
    wallet.prune(hour(14 * DAY));
    assert!(wallet.is_empty());
}

#[test]
fn neither_one_service_nor_many_can_overfill_or_flush_it() {
    let (mut service, mut wallet) = with_passes(100);
    service.rotate();
    for count in [100, 30] {
        wallet.deposit(service.earn(count), service.now);
    }
    for number in 0..300u16 {
        let mut id = [0; 32];
        id[..2].copy_from_slice(&number.to_be_bytes());
        wallet.deposit(Service::with(ServiceId(id), Policy::default(), 1).earn(1), service.now);
    }
    let balances = Wallet::decode(&wallet.encode()).unwrap().list(service.now);
    assert_eq!(balances.len(), Wallet::MAX_SERVICES);
    assert_eq!((balances[0].service, balances[0].count), (SERVICE, Wallet::MAX_PASSES));

    assert_eq!(wallet.forget(Some(SERVICE)), Wallet::MAX_PASSES);
    assert!(!wallet.encode().windows(32).any(|window| window == SERVICE.0));
    assert_eq!(wallet.forget(None), Wallet::MAX_SERVICES - 1);
    assert!(wallet.is_empty());
}

#[test]
fn what_is_stored_does_not_depend_on_the_time_of_the_visit() {
    let stored_at = |hours| {
        let mut service = Service::new();
        let mut wallet = Wallet::default();
        wallet.deposit(service.earn(1), hour(hours));
        wallet.encode()
    };
    assert_eq!(stored_at(0), stored_at(3 * DAY + 5));
}

#[test]
fn a_key_that_expires_implausibly_late_does_not_pin_its_service() {
    let (service, mut wallet) = with_passes(1);
    let line = service.keys().encode().remove(0);
    let lasting = format!("{} 3600000000", line.rsplit_once(' ').unwrap().0);
    assert!(wallet.take(SERVICE, &PublishedKeys::parse([lasting]).unwrap(), hour(0)).is_none());
    wallet.prune(hour(14 * DAY));
    assert!(wallet.is_empty());
}

#[test]
fn a_chosen_service_outlasts_its_passes_and_never_makes_room() {
    let (service, mut wallet) = with_passes(1);
    let others = || (0..=u8::MAX).map(|last| ServiceId(std::array::from_fn(|at| last ^ at as u8)));
    assert!(wallet.keep(SERVICE));
    assert_eq!(others().filter(|&other| wallet.keep(other)).count(), Wallet::MAX_SERVICES - 1);

    let mut stranger = Service::with(ServiceId([2; 32]), Policy::default(), 2);
    assert_eq!(wanted(&mut wallet, &stranger), Ok(0));
    wallet.deposit(stranger.earn(1), stranger.now);
    assert_eq!(spend(&mut wallet, &stranger), None);
    assert!(spend(&mut wallet, &service).is_some());

    wallet.prune(hour(100 * DAY));
    let wallet = Wallet::decode(&wallet.encode()).unwrap();
    assert_eq!(wallet.services().count(), Wallet::MAX_SERVICES);
    assert_eq!(wallet.services().next(), Some((SERVICE, Reason::Chosen)));
}

#[test]
fn absorbed_passes_join_those_that_are_there_up_to_the_limit() {
    let (mut service, mut wallet) = with_passes(100);
    for (count, expected) in [(60, 160), (60, Wallet::MAX_PASSES)] {
        let mut other = Wallet::default();
        other.deposit(service.earn(count), service.now);
        wallet.absorb(other);
        assert_eq!(wallet.list(service.now)[0].count, expected);
    }
    assert!(spend(&mut wallet, &service).is_some());
}
