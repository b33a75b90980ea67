//! Redemption: forged, replayed, raced, moved and expired passes.

use std::sync::Barrier;
use std::thread;

use tearless_pass::{Policy, Rejection, ServiceId};

use crate::parties::{DAY, REQUEST, Service, hour};

#[test]
fn a_forged_pass_is_refused_and_does_not_burn_the_real_one() {
    let mut service = Service::new();
    let extension = service.extension();
    for at in 0..extension.len() {
        let mut forged = extension;
        forged[at] ^= 1;
        let expected = if at < 8 { Rejection::DeadKey } else { Rejection::Forged };
        assert_eq!(service.redeem(&forged, REQUEST), Err(expected));
    }
    assert_eq!(service.redeem(&extension, REQUEST), Ok(()));
}

#[test]
fn a_spent_pass_is_refused_before_it_is_evaluated() {
    let mut service = Service::new();
    let extension = service.extension();
    let queued = service.ring.screen(&extension, service.now).unwrap();
    assert_eq!(service.redeem(&extension, REQUEST), Ok(()));
    assert_eq!(service.ring.screen(&extension, service.now).err(), Some(Rejection::Spent));
    assert_eq!(queued.verify(&[]).err(), Some(Rejection::Spent));
}

#[test]
fn a_pass_raced_on_several_introduction_points_has_one_winner() {
    let mut service = Service::new();
    for pass in service.earn(20).passes {
        let extension = pass.present(REQUEST);
        let all_verified = Barrier::new(3);
        let race = || {
            let verified = service.ring.screen(&extension, service.now).unwrap().verify(REQUEST);
            all_verified.wait();
            service.ring.record(verified.unwrap()).err()
        };
        let ends = thread::scope(|s| [(); 3].map(|()| s.spawn(race)).map(|t| t.join().unwrap()));
        let count = |end| ends.iter().filter(|&&other| other == end).count();
        assert_eq!((count(None), count(Some(Rejection::Spent))), (1, 2));
    }
}

#[test]
fn another_services_pass_is_refused_even_if_both_have_the_same_key() {
    let mut one = Service::new();
    let other = Service::with(ServiceId([2; 32]), Policy::default(), 1);
    assert_eq!(one.keys(), other.keys());
    assert_eq!(other.redeem(&one.extension(), REQUEST), Err(Rejection::Forged));
}

#[test]
fn an_expired_pass_is_refused_even_before_its_key_is_deleted() {
    let mut service = Service::new();
    let [early, late] = [(); 2].map(|()| service.extension());
    service.now = hour(14 * DAY - 1);
    assert_eq!(service.redeem(&early, REQUEST), Ok(()));
    service.now = hour(14 * DAY);
    assert_eq!(service.redeem(&late, REQUEST), Err(Rejection::DeadKey));
}

#[test]
fn a_pass_lifted_onto_another_request_is_refused() {
    let mut service = Service::new();
    let extension = service.extension();
    for part in 0..REQUEST.len() {
        let mut other = REQUEST.to_vec();
        let own = vec![9; REQUEST[part].len()];
        other[part] = &own;
        assert_eq!(service.redeem(&extension, &other), Err(Rejection::Forged));
    }
    assert_eq!(service.redeem(&extension, REQUEST), Ok(()));
}

#[test]
fn a_pass_whose_key_dies_while_it_is_checked_is_refused() {
    let deaths: [fn(&mut Service); 2] = [
        |service| service.ring.keys().for_each(|key| key.close()),
        |service| (0..2).for_each(|_| service.rotate()),
    ];
    for death in deaths {
        let mut service = Service::new();
        let extension = service.extension();
        let claim = service.ring.screen(&extension, service.now).unwrap();
        death(&mut service);
        assert_eq!(service.ring.record(claim.verify(REQUEST).unwrap()), Err(Rejection::DeadKey));
    }
}
