//! Every parser, on seeded random and damaged input.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tearless_proto::cell::{Frame, LinkCommand};
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::onion::{BlindedSecret, Descriptor, Proof, ServiceCapabilities, Work};
use tearless_proto::relay::{Answer, Begin, Command, Format, IpPreference, Message, StreamId};
use tearless_proto::{LinkSpecifiers, RelayIdentity};

use crate::link::RELAYS;
use crate::peers::{Puppet, rng, service_keys, today};
use crate::{descriptors, rendezvous};

static KEYS: LazyLock<BlindedSecret> = LazyLock::new(|| service_keys(1, 1));
static DESCRIPTOR: LazyLock<String> = LazyLock::new(|| descriptors::encode(1, &KEYS));

/// Overwrites a byte, and sometimes cuts the end off.
fn damage() -> impl Strategy<Value = (Index, u8, Option<Index>)> {
    (any::<Index>(), any::<u8>(), prop::option::weighted(0.2, any::<Index>()))
}

fn damaged(bytes: &[u8], (at, byte, cut): (Index, u8, Option<Index>)) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    *at.get_mut(&mut bytes) = byte;
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_frame_is_read_whole_or_not_at_all(circuit: u32, command: u8, body in vec(any::<u8>(), 509), cut: Index) {
        let frame = Frame { circuit, command: LinkCommand(command), body: &body };
        let mut bytes = Vec::new();
        frame.write(&mut bytes);
        prop_assert_eq!(Frame::split(&bytes), Some((frame, &[][..])));
        prop_assert_eq!(Frame::split(&bytes[..cut.index(bytes.len())]), None);
    }

    #[test]
    fn a_proof_of_work_is_read_whole_or_not_at_all(effort: u32, seed_head: [u8; 4], work: [u8; 32], damage in damage()) {
        let proof = Proof { effort, seed_head, work: Work::from_bytes(&work).unwrap() };
        prop_assert_eq!((proof.work.to_bytes(), Proof::parse(&proof.encode())), (work, Ok(Some(proof))));
        let bytes = damaged(&proof.encode(), damage);
        if let Ok(Some(proof)) = Proof::parse(&bytes) {
            prop_assert_eq!(proof.encode(), bytes);
        }
    }

    #[test]
    fn relay_messages_read_back(
        format in select(&[Format::V0, Format::V1][..]),
        stream: u16,
        body in vec(any::<u8>(), 0..=488),
        damage in damage(),
    ) {
        let stream = StreamId::new(stream % 3);
        let command = if stream.is_some() { Command::Data } else { Command::Extend2 };
        let message = Message { command, stream, body: &body };
        let cell = format.encode(message, &mut rng(1));
        prop_assert_eq!(format.decode(&cell), Ok(message));

        let mut cell = cell;
        cell[damage.0.index(21)] = damage.1;
        if let Ok(message) = format.decode(&cell) {
            prop_assert!(message.body.len() <= format.capacity(message.command));
        }
    }

    #[test]
    fn link_specifiers_are_kept_as_they_came(v4: [u8; 4], v6: [u8; 16], rsa: [u8; 20], ed25519: Option<[u8; 32]>, damage in damage()) {
        let list = LinkSpecifiers::new(&[(v4, 1).into(), (v6, 2).into()], RelayIdentity { rsa, ed25519 });
        prop_assert_eq!(&LinkSpecifiers::parse(list.as_bytes()).unwrap(), &list);
        let bytes = damaged(list.as_bytes(), damage);
        if let Ok(parsed) = LinkSpecifiers::parse(&bytes) {
            prop_assert!(bytes.starts_with(parsed.as_bytes()) && !parsed.addresses().is_empty());
        }
    }

    #[test]
    fn begin_yields_its_port(host in "[a-z:\\[\\].]{0,20}", port: u16, damage in damage()) {
        let body = Begin { host: &host, port, preference: IpPreference::Ipv6First }.encode();
        prop_assert_eq!(Begin::parse_port(&body), Ok(port));
        let body = damaged(&body, damage);
        prop_assert!(Begin::parse_port(&body).is_err() || body.contains(&0));
    }

    #[test]
    fn a_resolved_name_is_printable(name in vec(0..=127u8, 0..4), damage in damage()) {
        let body = [&[4, 4, 192, 0, 2, 1, 0, 0, 0, 9, 0, name.len() as u8][..], &name, &[0; 4]].concat();
        prop_assert_eq!(&Answer::parse_all(&body).unwrap()[0], &Answer::Address([192, 0, 2, 1].into()));
        for answer in Answer::parse_all(&damaged(&body, damage)).unwrap_or_default() {
            prop_assert!(!matches!(answer, Answer::Name(name) if name.contains(char::is_control)));
        }
    }

    #[test]
    fn a_damaged_greeting_proves_no_other_identity(damage in damage()) {
        let relay = &RELAYS[0];
        if let Ok(Some(established)) = relay.dial(&damaged(&relay.greeting(), damage), today()) {
            prop_assert_eq!(established.identity, relay.identity);
        }
    }

    #[test]
    fn a_damaged_descriptor_says_nothing_new(damage in damage()) {
        let text = damaged(DESCRIPTOR.as_bytes(), damage);
        if let Ok((decoded, _)) = Descriptor::decode(&String::from_utf8_lossy(&text), KEYS.public(), today()) {
            prop_assert_eq!(decoded, descriptors::descriptor(1));
        }
    }

    #[test]
    fn a_damaged_introduction_is_refused(damage in damage()) {
        let request = rendezvous::introduce(ServiceCapabilities::default(), 1, 1).1;
        let altered = damaged(&request, damage);
        prop_assert_eq!(rendezvous::answer(&altered, ServiceCapabilities::default(), 1).is_ok(), altered == request);
    }

    #[test]
    fn no_run_of_messages_makes_a_service_buffer_more_than_it_was_given(
        increment in select(&[None, Some(31)][..]),
        steps in vec((0..9u8, 1..4u16, vec(any::<u8>(), 0..8)), 0..40),
    ) {
        let mut puppet = Puppet::new(&[Suite::Tor1Onion], increment, Side::Responder);
        let mut held = 0;
        for (step, stream, body) in steps {
            let id = StreamId::new(stream).unwrap();
            match step {
                0 | 1 => drop(puppet.say(Command::Begin, stream, b":1\0")),
                2 => held += puppet.say(Command::Data, stream, &body).map_or(0, |()| body.len()),
                3 => drop(puppet.say(Command::End, stream, &body)),
                4 => drop(puppet.say(Command::Xon, stream, &body)),
                5 => held += puppet.circuit.streams().write(id, &body),
                6 => held -= puppet.circuit.streams().read(id, &mut [0; 3]),
                7 => puppet.circuit.streams().release(id, tearless_proto::relay::EndReason::DONE, puppet.now),
                _ => drop(puppet.listen()),
            }
            prop_assert!(puppet.circuit.streams().buffered_bytes() <= held);
        }
    }
}
