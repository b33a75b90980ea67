//! The handshake between a client and a service.

use tearless_proto::Violation;
use tearless_proto::cipher::{HopKeys, Side, Suite};
use tearless_proto::circuit::{Event, UsageError};
use tearless_proto::handshake::Agreement;
use tearless_proto::onion::{Cookie, Offer, PendingRendezvous, RendezvousPoint, Sealed, Ticket};
use tearless_proto::relay::Command;

use crate::peers::{Puppet, introduction_point, rng, service_keys, specifiers};

const EVERYTHING: Offer = Offer { sendme_increment: Some(31), cgo: true, post_quantum: false };

fn request(offer: Offer, point: u8, seed: u64) -> (PendingRendezvous, Vec<u8>) {
    let place =
        RendezvousPoint { specifiers: specifiers(9), onion_key: [9; 32], cookie: Cookie([5; 20]) };
    let subcredential = service_keys(1, 1).public().subcredential;
    let point = introduction_point(point).0;
    PendingRendezvous::new(&point, &subcredential, offer, &place, Ticket::None, &mut rng(seed))
        .unwrap()
}

/// A client that has introduced itself at point number `point`, and its request.
pub fn introduce(offer: Offer, point: u8, seed: u64) -> (Puppet, Vec<u8>) {
    let (pending, request) = request(offer, point, seed);
    let mut client = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
    client.circuit.await_rendezvous(pending).unwrap();
    (client, request)
}

/// The service's keys, and what the rendezvous point passes on.
pub fn answer(request: &[u8], offer: Offer, point: u8) -> Result<(Agreement, Vec<u8>), Violation> {
    let (point, secret) = introduction_point(point);
    let periods = [0, 1].map(|period| *service_keys(1, period).public());
    let introduction = Sealed::parse(request)?.open(&point.auth_key, &secret, &periods)?;
    let (agreement, reply) = introduction.answer(offer, &mut rng(7))?;
    assert!(reply.len() == 168 && reply[..20] == [5; 20]);
    assert_eq!(introduction.rendezvous.specifiers, specifiers(9));
    Ok((agreement, reply[20..].to_vec()))
}

#[test]
fn both_ends_agree_on_the_best_that_the_descriptor_offers() {
    let cases = [
        (EVERYTHING, Suite::Cgo),
        (Offer { cgo: false, ..EVERYTHING }, Suite::Tor1Onion),
        (Offer { sendme_increment: None, cgo: true, post_quantum: false }, Suite::Tor1Onion),
    ];
    for (offer, suite) in cases {
        let (mut client, request) = introduce(offer, 1, 1);
        assert_eq!(request.len(), 490);
        let (service, reply) = answer(&request, EVERYTHING, 1).unwrap();
        assert_eq!((service.suite, service.sendme_increment), (suite, offer.sendme_increment));
        client.say(Command::Rendezvous2, 0, &reply).unwrap();
        assert_eq!(client.circuit.poll_event(), Some(Event::HopAdded));

        client.hops.push((suite, HopKeys::new(suite, Side::Responder, &service.material)));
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
    assert_eq!(answer(&request, Offer::default(), 1).err(), Some(Violation::BadNegotiation));
    assert_eq!(answer(&request, EVERYTHING, 2).err(), Some(Violation::BadHandshake));
}

/// A service that runs its own introduction point can refuse a request there and answer it anyway.
#[test]
fn a_circuit_on_which_a_service_has_answered_takes_no_second_introduction() {
    let offer = Offer { post_quantum: true, ..EVERYTHING };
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
    let (subcredential, mut point) =
        (service_keys(1, 1).public().subcredential, introduction_point(1).0);
    for first_byte in [0, 1] {
        point.encryption_key = std::array::from_fn(|index| if index == 0 { first_byte } else { 0 });
        let (ticket, rng) = (Ticket::None, &mut rng(1));
        assert!(
            PendingRendezvous::new(&point, &subcredential, EVERYTHING, &place, ticket, rng)
                .is_err()
        );
    }
}
