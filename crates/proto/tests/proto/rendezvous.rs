//! The handshake between a client and a service.

use std::sync::Arc;

use tearless_proto::cipher::{Side, Suite};
use tearless_proto::circuit::{Event, UsageError};
use tearless_proto::handshake::Agreement;
use tearless_proto::onion::{
    Cookie, Credential, Descriptor, PendingRendezvous, Proof, RendezvousPoint, Sealed,
    ServiceCapabilities, Work,
};
use tearless_proto::relay::Command;
use tearless_proto::{KemKey, KemSecret, LinkSpecifiers, Violation};

use crate::descriptors::descriptor;
use crate::peers::{Puppet, introduction_point, rng, service_keys, specifiers};

/// All that stock tor has.
pub const EVERYTHING: ServiceCapabilities =
    ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false };
pub const UPGRADED: ServiceCapabilities = ServiceCapabilities { post_quantum: true, ..EVERYTHING };

fn request(offer: ServiceCapabilities, point: u8, seed: u64) -> (PendingRendezvous, Vec<u8>) {
    request_naming(None, offer, point, seed)
}

/// A request by a client whose descriptor has this ML-KEM key.
pub fn request_naming(
    kem_key: Option<&KemKey>,
    offer: ServiceCapabilities,
    point: u8,
    seed: u64,
) -> (PendingRendezvous, Vec<u8>) {
    let descriptor = Descriptor { offer, kem_key: kem_key.cloned(), ..descriptor(0) };
    let place =
        RendezvousPoint { specifiers: specifiers(9), onion_key: [9; 32], cookie: Cookie([5; 20]) };
    let subcredential = service_keys(1, 1).public().subcredential;
    let point = introduction_point(point).0;
    let rng = &mut rng(seed);
    PendingRendezvous::for_descriptor(
        &point,
        &subcredential,
        &descriptor,
        &place,
        Credential::None,
        rng,
    )
    .unwrap()
}

/// A client that has introduced itself at point number `point`, and its request.
pub fn introduce(offer: ServiceCapabilities, point: u8, seed: u64) -> (Puppet, Vec<u8>) {
    let (pending, request) = request(offer, point, seed);
    let mut client = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
    client.circuit.await_rendezvous(pending).unwrap();
    (client, request)
}

/// The service's keys, and what the rendezvous point passes on.
pub fn answer(
    request: &[u8],
    offer: ServiceCapabilities,
    point: u8,
) -> Result<(Agreement, Vec<u8>), Violation> {
    answer_with(&[], request, offer, point)
}

/// Like [`answer`], from a service that has these ML-KEM keys.
pub fn answer_with(
    kem_keys: &[Arc<KemSecret>],
    request: &[u8],
    offer: ServiceCapabilities,
    point: u8,
) -> Result<(Agreement, Vec<u8>), Violation> {
    let (point, secret) = introduction_point(point);
    let periods = [0, 1].map(|period| *service_keys(1, period).public());
    let introduction = Sealed::parse(request)?.open(&point.auth_key, &secret, &periods)?;
    let (agreement, reply) = introduction.answer(offer, kem_keys, &mut rng(7))?;
    assert!(reply.len() == 168 && reply[..20] == [5; 20]);
    assert_eq!(introduction.rendezvous.specifiers, specifiers(9));
    Ok((agreement, reply[20..].to_vec()))
}

#[test]
fn both_ends_agree_on_the_best_that_the_descriptor_offers() {
    let cases = [
        (EVERYTHING, Suite::Cgo),
        (ServiceCapabilities { cgo: false, ..EVERYTHING }, Suite::Tor1Onion),
        (
            ServiceCapabilities { sendme_increment: None, cgo: true, post_quantum: false },
            Suite::Tor1Onion,
        ),
    ];
    for (offer, suite) in cases {
        let (mut client, request) = introduce(offer, 1, 1);
        assert_eq!(request.len(), 310);
        let (service, reply) = answer(&request, EVERYTHING, 1).unwrap();
        assert_eq!((service.suite, service.sendme_increment), (suite, offer.sendme_increment));
        client.say(Command::Rendezvous2, 0, &reply).unwrap();
        assert_eq!(client.circuit.poll_event(), Some(Event::HopAdded));

        client.play_hop(suite, Side::Responder, &service.material);
        client.circuit.streams().open(Command::Begin, b":80\0".to_vec()).unwrap();
        assert_eq!(client.listen()[0].hop, 1);
        assert_eq!(client.say(Command::Connected, 1, &[]), Ok(()));
    }
}

#[test]
fn a_forged_rendezvous_reply_is_refused() {
    let refusal =
        |reply: &[u8]| introduce(EVERYTHING, 1, 1).0.say(Command::Rendezvous2, 0, reply).err();
    let reply_to =
        |point, seed| answer(&introduce(EVERYTHING, point, seed).1, EVERYTHING, point).unwrap().1;
    let genuine = reply_to(1, 1);
    assert_eq!(refusal(&genuine), None);

    // From someone with other keys, and from the real service to another client.
    assert_eq!(refusal(&reply_to(2, 1)), Some(Violation::BadHandshake));
    assert_eq!(refusal(&reply_to(1, 2)), Some(Violation::BadHandshake));
    assert_eq!(refusal(&[0; 64]), Some(Violation::BadHandshake));
    for at in 0..64 {
        let mut altered = genuine.clone();
        altered[at] ^= 0x80;
        assert_eq!(refusal(&altered), Some(Violation::BadHandshake), "byte {at}");
    }
}

#[test]
fn a_service_grants_nothing_that_it_did_not_offer() {
    let request = introduce(EVERYTHING, 1, 1).1;
    assert_eq!(
        answer(&request, ServiceCapabilities::default(), 1).err(),
        Some(Violation::BadNegotiation)
    );
    assert_eq!(answer(&request, EVERYTHING, 2).err(), Some(Violation::BadHandshake));
    let request = introduce(UPGRADED, 1, 1).1;
    assert_eq!(answer(&request, EVERYTHING, 1).err(), Some(Violation::BadNegotiation));
}

#[test]
fn no_relay_can_take_the_upgrade_or_its_key_out_of_a_handshake() {
    let held = [Arc::new(KemSecret::generate())];
    let start = |offer| request_naming(Some(held[0].public()), offer, 1, 1);
    let upgraded = start(UPGRADED).1;
    let classical = start(EVERYTHING).1;

    // The introduction point flips just the bits that make it a request without the upgrade.
    let mac_at = upgraded.len() - 32;
    let stripped = [&classical[..mac_at], &upgraded[mac_at..]].concat();
    assert_eq!(answer_with(&held, &stripped, UPGRADED, 1).err(), Some(Violation::BadHandshake));

    // The rendezvous point shows the answer to such a request, made with the same X25519 keys.
    let finish = |reply: &[u8]| start(UPGRADED).0.finish(reply).map(|it| it.upgrade.is_some());
    let reply_to = |request| answer_with(&held, request, UPGRADED, 1).unwrap().1;
    assert_eq!(finish(&reply_to(&classical)), Err(Violation::BadHandshake));

    // As with stock tor, any change to the handshake fails it, and none to the padding matters.
    let genuine = reply_to(&upgraded);
    for at in 0..genuine.len() {
        let mut altered = genuine.clone();
        altered[at] ^= 1;
        assert_eq!(finish(&altered), if at < 64 { Err(Violation::BadHandshake) } else { Ok(true) });
    }
}

#[test]
fn the_fullest_introduction_is_as_long_as_any_of_tors() {
    let addresses = [specifiers(9).addresses()[0], "[2001:db8::9]:443".parse().unwrap()];
    let with_ipv6 = LinkSpecifiers::new(&addresses, *specifiers(9).identity());
    let place = RendezvousPoint {
        specifiers: with_ipv6.clone(),
        onion_key: [9; 32],
        cookie: Cookie([5; 20]),
    };
    let period = *service_keys(1, 1).public();
    let (point, secret) = introduction_point(1);
    let work = Work { nonce: [1; 16], solution: [2; 16] };
    for (offer, named) in [(EVERYTHING, with_ipv6), (UPGRADED, specifiers(9))] {
        let credential = Credential::Work(Proof { effort: 77, seed_head: [3; 4], work });
        let (_, request) = PendingRendezvous::new(
            &point,
            &period.subcredential,
            offer,
            &place,
            credential,
            &mut rng(1),
        )
        .unwrap();
        let opened = Sealed::parse(&request).unwrap().open(&point.auth_key, &secret, &[period]);
        assert_eq!((request.len(), opened.unwrap().rendezvous.specifiers), (310, named));
    }
}

/// A service that runs its own introduction point can refuse a request there and answer it anyway.
#[test]
fn a_circuit_on_which_a_service_has_answered_takes_no_second_introduction() {
    let offer = UPGRADED;
    let (mut client, first) = introduce(offer, 1, 1);
    client.say(Command::Rendezvous2, 0, &answer(&first, offer, 1).unwrap().1).unwrap();
    assert_eq!(
        client.circuit.await_rendezvous(request(offer, 1, 2).0),
        Err(UsageError::WrongState)
    );
}

#[test]
fn an_introduction_point_with_a_degenerate_key_is_passed_over() {
    let place =
        RendezvousPoint { specifiers: specifiers(9), onion_key: [9; 32], cookie: Cookie([5; 20]) };
    let subcredential = service_keys(1, 1).public().subcredential;
    let mut point = introduction_point(1).0;
    for first_byte in [0, 1] {
        point.encryption_key = std::array::from_fn(|index| if index == 0 { first_byte } else { 0 });
        let credential = Credential::None;
        let rng = &mut rng(1);
        assert!(
            PendingRendezvous::new(&point, &subcredential, EVERYTHING, &place, credential, rng)
                .is_err()
        );
    }
}
