//! Adding hops, and what a circuit refuses to hear.

use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{KeyMaterial, Side, Suite};
use tearless_proto::circuit::{Event, UsageError};
use tearless_proto::handshake::{ntor, ntor_v3};
use tearless_proto::relay::Command;
use tearless_proto::{Capabilities, Target, Violation, X25519Secret};

use crate::peers::{Puppet, rng, specifiers};

const EVERYTHING: Capabilities = Capabilities { post_quantum: false, ..Capabilities::ALL };
const GRANTED: &[u8] = &[1, 2, 1, 31];

fn relay(capabilities: Capabilities) -> (Target, X25519Secret) {
    let key = X25519Secret::generate(&mut rng(1));
    (
        Target {
            specifiers: specifiers(1),
            onion_key: Some(*key.public()),
            kem_key: None,
            capabilities,
        },
        key,
    )
}

/// Answers the body of CREATE2, and says what its extensions asked for.
fn answer(key: &X25519Secret, create: &[u8], extensions: &[u8]) -> (KeyMaterial, Vec<u8>, Vec<u8>) {
    let data = &create[4..][..create[3].into()];
    let mut asked = Vec::new();
    let (material, reply) = match create[1] {
        2 => ntor::respond(&[1; 20], key, data, &mut rng(2)),
        _ => {
            let hear = |message: &[u8]| {
                asked = message.to_vec();
                Ok(extensions.to_vec())
            };
            ntor_v3::respond(&[1; 32], key, data, hear, &mut rng(2))
        }
    }
    .unwrap();
    (material, [&[0, reply.len() as u8][..], &reply].concat(), asked)
}

fn create(
    capabilities: Capabilities,
    extensions: &[u8],
    alter: impl Fn(&mut [u8]),
) -> Result<Puppet, Violation> {
    let (target, key) = relay(capabilities);
    let mut puppet = Puppet::without_hops();
    let cell = puppet.circuit.create(&target, &mut rng(3)).unwrap();
    let (_, mut reply, _) = answer(&key, &cell.payload, extensions);
    alter(&mut reply);
    puppet.circuit.receive(&mut Cell::new(LinkCommand::CREATED2, &reply), puppet.now)?;
    Ok(puppet)
}

#[test]
fn each_hop_is_asked_for_all_that_it_offers() {
    let cases = [
        (EVERYTHING, &[2, 1, 0, 3, 2, 2, 6][..], GRANTED, Suite::Cgo),
        (Capabilities { cgo: false, ..EVERYTHING }, &[1, 1, 0], GRANTED, Suite::Tor1),
        (Capabilities { congestion_control: false, ..EVERYTHING }, &[0], &[0], Suite::Tor1),
        (Capabilities::default(), &[], &[], Suite::Tor1),
    ];
    let mut puppet = Puppet::new(&[Suite::Tor1], None, Side::Initiator);
    for (capabilities, request, extensions, suite) in cases {
        let (target, key) = relay(capabilities);
        puppet.circuit.extend(&target, &mut rng(3)).unwrap();
        let heard = puppet.listen().remove(0);
        assert_eq!(heard.hop, puppet.hops.len() - 1);
        let create = heard.body.strip_prefix(target.specifiers.as_bytes()).unwrap();
        let (material, reply, asked) = answer(&key, create, extensions);
        assert_eq!(asked, request);
        puppet.say(Command::Extended2, 0, &reply).unwrap();
        assert_eq!(puppet.circuit.poll_event(), Some(Event::HopAdded));
        assert_eq!(puppet.circuit.hops().last().unwrap().suite, suite);
        puppet.play_hop(suite, Side::Responder, &material);
    }
}

#[test]
fn an_altered_handshake_reply_is_refused() {
    for (capabilities, len) in [(EVERYTHING, 70), (Capabilities::default(), 66)] {
        assert!(create(capabilities, GRANTED, |_| {}).is_ok());
        for at in 2..len {
            let refusal = create(capabilities, GRANTED, |reply| reply[at] ^= 0x80).err();
            assert_eq!(refusal, Some(Violation::BadHandshake), "byte {at}");
        }
        let degenerate = create(capabilities, GRANTED, |reply| reply[2..34].fill(0));
        assert_eq!(degenerate.err(), Some(Violation::BadHandshake));
    }
}

#[test]
fn a_relay_cannot_drop_congestion_control_from_cgo_or_choose_an_odd_increment() {
    for extensions in [&[0][..], &[1, 2, 1, 0], &[1, 2, 1, 33]] {
        assert_eq!(create(EVERYTHING, extensions, |_| {}).err(), Some(Violation::BadNegotiation));
    }
}

#[test]
fn a_relay_cannot_grant_congestion_control_unasked() {
    let without = Capabilities { congestion_control: false, ..EVERYTHING };
    assert!(create(without, &[0], |_| {}).is_ok());
    assert_eq!(create(without, GRANTED, |_| {}).err(), Some(Violation::BadNegotiation));
}

#[test]
fn only_a_first_hop_may_go_without_an_onion_key() {
    let keyless = Target { onion_key: None, ..relay(EVERYTHING).0 };
    let mut puppet = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
    assert_eq!(puppet.circuit.extend(&keyless, &mut rng(1)), Err(UsageError::BadOnionKey));

    let mut puppet = Puppet::without_hops();
    assert_eq!(
        puppet.circuit.create(&keyless, &mut rng(1)).unwrap().command,
        LinkCommand::CREATE_FAST
    );
    let mut unproven = Cell::new(LinkCommand::CREATED_FAST, &[7; 40]);
    assert_eq!(puppet.circuit.receive(&mut unproven, puppet.now), Err(Violation::BadHandshake));
}

#[test]
fn unsolicited_cells_close_the_circuit() {
    use Command::*;
    for suite in [Suite::Tor1, Suite::Cgo] {
        let puppet = || Puppet::new(&[Suite::Tor1, Suite::Cgo, suite], Some(31), Side::Initiator);
        for command in [Drop, Truncated, Extend2, Extended2, Introduce2, IntroduceAck, Rendezvous2]
        {
            assert_eq!(puppet().say(command, 0, &[0; 64]), Err(Violation::Unsolicited(command)));
        }
        for command in [Begin, Data, End, Connected, Resolved, BeginDir, Xoff, Xon] {
            assert_eq!(puppet().say(command, 5, b":80\0"), Err(Violation::Unsolicited(command)));
        }
        assert_eq!(puppet().say(Sendme, 0, &[1, 0, 0]), Err(Violation::BadSendme));

        let asking = || {
            let mut puppet = puppet();
            puppet.circuit.request(Introduce1, Vec::new(), IntroduceAck).unwrap();
            puppet
        };
        let mut twice = asking();
        assert_eq!(twice.say(IntroduceAck, 0, &[]), Ok(()));
        assert_eq!(twice.say(IntroduceAck, 0, &[]), Err(Violation::Unsolicited(IntroduceAck)));

        let deliver = |hop, change: fn(&mut Cell)| {
            let mut puppet = asking();
            let mut cell = puppet.seal(hop, IntroduceAck, 0, &[]);
            change(&mut cell);
            puppet.circuit.receive(&mut cell, puppet.now)
        };
        assert_eq!(deliver(1, |_| {}), Err(Violation::Unsolicited(IntroduceAck)));
        assert_eq!(deliver(2, |cell| cell.payload[300] ^= 1), Err(Violation::Unrecognised));
        assert_eq!(
            deliver(2, |cell| cell.command = LinkCommand::RELAY_EARLY),
            Err(Violation::UnexpectedCell(9))
        );
    }
}

#[test]
fn a_flood_of_introductions_is_dropped_without_costing_the_circuit() {
    let mut puppet = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
    puppet.circuit.request(Command::EstablishIntro, Vec::new(), Command::IntroEstablished).unwrap();
    puppet.say(Command::IntroEstablished, 0, &[0]).unwrap();
    (0..5000).for_each(|_| puppet.say(Command::Introduce2, 0, &[0; 490]).unwrap());
    assert_eq!(std::iter::from_fn(|| puppet.circuit.poll_event()).count(), 2048);
}
