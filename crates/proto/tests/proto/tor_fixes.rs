//! Inputs that once crashed or fooled tor (`docs/development/tor-fixes.md`), and that no other test
//! has.

use curve25519_dalek::constants::{ED25519_BASEPOINT_POINT, EIGHT_TORSION};
use tearless_proto::Violation;
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::circuit::Progress;
use tearless_proto::onion::{Blinded, Sealed};
use tearless_proto::relay::Command::*;
use tearless_proto::relay::{EndReason, Format};
use tearless_proto::{Capabilities, Target};
use tor_hscrypto::time::TimePeriod;

use crate::peers::{Puppet, introduction_point, rng, specifiers};

fn client() -> Puppet {
    Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator)
}

#[test]
fn a_rendezvous_point_cannot_answer_before_there_is_an_introduction() {
    let mut puppet = client();
    puppet.circuit.request(EstablishRendezvous, vec![5; 20], RendezvousEstablished).unwrap();
    puppet.say(RendezvousEstablished, 0, &[]).unwrap();
    assert_eq!(puppet.say(Rendezvous2, 0, &[9; 64]), Err(Violation::Unsolicited(Rendezvous2)));
}

#[test]
fn a_lookup_takes_no_flow_control() {
    for command in [Xoff, Xon] {
        let mut puppet = client();
        puppet.circuit.streams().open(Resolve, b"example.com\0".to_vec()).unwrap();
        assert_eq!(puppet.say(command, 1, &[0; 5]), Err(Violation::Unsolicited(command)));
    }
}

#[test]
fn end_may_lack_a_reason_and_truncated_ends_the_circuit_with_or_without() {
    let mut puppet = client();
    let stream = puppet.circuit.streams().open(Begin, b":80\0".to_vec()).unwrap();
    puppet.say(End, 1, &[]).unwrap();
    assert_eq!(puppet.circuit.streams().progress(stream), Progress::Ended(EndReason::MISC));
    for body in [&[][..], &[1]] {
        assert_eq!(client().say(Truncated, 0, body), Err(Violation::Unsolicited(Truncated)));
    }
}

#[test]
fn end_with_reason_zero_is_a_failure() {
    let mut puppet = client();
    let stream = puppet.circuit.streams().open(Begin, b":80\0".to_vec()).unwrap();
    puppet.say(End, 1, &[0]).unwrap();
    assert!(!puppet.circuit.streams().was_answered(stream));
    assert_eq!(puppet.circuit.streams().progress(stream), Progress::Ended(EndReason::MISC));
}

#[test]
fn a_begin_without_its_end_or_its_port_is_refused() {
    for body in [&b""[..], b":80", b"\0", b":\0", b":65536\0", &[b':'; 488]] {
        let mut service = Puppet::new(&[Suite::Cgo], Some(31), Side::Responder);
        assert_eq!(service.say(Begin, 1, body), Err(Violation::Malformed("BEGIN")));
    }
}

#[test]
fn a_created2_of_any_stated_length_is_only_refused() {
    let onion_key = Some(introduction_point(1).0.encryption_key);
    for capabilities in [Capabilities::default(), Capabilities::ALL] {
        let target = Target { specifiers: specifiers(1), onion_key, kem_key: None, capabilities };
        for len in (0..80).chain(490..512).chain([u16::MAX]) {
            let mut puppet = Puppet::without_hops();
            puppet.circuit.create(&target, &mut rng(1)).unwrap();
            let mut cell = Cell::new(LinkCommand::CREATED2, &[9; 509]);
            cell.payload[..2].copy_from_slice(&len.to_be_bytes());
            assert!(puppet.circuit.receive(&mut cell, puppet.now).is_err());
        }
    }
}

#[test]
fn the_old_extend_and_introduce1_are_refused() {
    const EXTEND: u8 = 6;
    for (format, at) in [(Format::V0, 0), (Format::V1, 16)] {
        let mut cell = [0; 509];
        cell[at] = EXTEND;
        assert_eq!(format.decode(&cell), Err(Violation::Malformed("relay command")));
    }
    let request = |legacy_key| [&[legacy_key; 20][..], &[2, 0, 32], &[0; 200]].concat();
    assert!(Sealed::parse(&request(0)).is_ok() && Sealed::parse(&request(1)).is_err());
}

#[test]
fn an_address_with_a_torsion_component_is_refused() {
    let is_taken = |point: curve25519_dalek::EdwardsPoint| {
        Blinded::new(point.compress().0.into(), TimePeriod::from_parts(1440, 1, 43_200)).is_some()
    };
    for (index, torsion) in EIGHT_TORSION.into_iter().enumerate() {
        assert!(!is_taken(torsion));
        assert_eq!(is_taken(ED25519_BASEPOINT_POINT + torsion), index == 0);
    }
}
