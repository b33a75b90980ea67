//! The key derivation, and observers who hold half of the secrets.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cell::{Cell, LinkCommand};
use crate::cipher::{HopKeys, Suite};
use crate::handshake::Handshake;

pub(super) fn agreement(classical: u8, upgrade: Upgrade) -> Agreement {
    let material = std::array::from_fn(|index| index as u8 ^ classical).into();
    let suite = Suite::Cgo;
    let sendme_increment = Some(31);
    let upgrade = Some(upgrade);
    Agreement { handshake: Handshake::NtorV3, suite, sendme_increment, material, upgrade }
}

fn feed(end: &mut RelayUpgrade, command: Command, bodies: &[Vec<u8>]) -> Upgraded {
    bodies.iter().find_map(|body| end.receive(command, body).unwrap()).unwrap()
}

/// The expected values are from Python's `hashlib`, and stand in the specification too.
#[test]
fn the_keys_are_those_of_the_specification() {
    let keys = [2, 5].map(|byte| KemKey::parse(&[byte; KEY_LEN]).unwrap());
    let exchanges =
        [(&keys[0], 1, 3), (&keys[1], 4, 6)].map(|(key, secret, ciphertext)| Exchange {
            key: key.clone(),
            secret: Zeroizing::new([secret; 32]),
            ciphertext: vec![ciphertext; CIPHERTEXT_LEN],
        });
    for (purpose, count, start, binding) in [
        (
            Purpose::Relay,
            1,
            "db0032125c810973d5aeae2b3f916444",
            "954c72b2a5a32a2059a24b9bbb26604a544ed0f4",
        ),
        (
            Purpose::Relay,
            2,
            "b2188fad5fba0ef8242734025db0d8e2",
            "160ca0bb28b84ba66c93f8f84aefc31a7f272694",
        ),
        (
            Purpose::Interim,
            0,
            "689a4ea440a3126838c96e5b53ed5037",
            "1a18ce98becb2562413ec0feb4e3572b8a932ecb",
        ),
        (
            Purpose::Interim,
            1,
            "853bc3d47ec66b48902ac82b9141a4db",
            "c034143101a89e173a43c04648d5d52624ec4148",
        ),
        (
            Purpose::Final,
            1,
            "eca762abead317341b30fbb67b124011",
            "148b8ad3e464ff20c818ad5569be8371411f27ac",
        ),
        (
            Purpose::Final,
            2,
            "95eebcb7839a3a0b6075bd3b130ff4f9",
            "e0444074af9b6d94612a0e0a7087d26e71981567",
        ),
    ] {
        let classical = ClassicalSecret::of(&agreement(0, Upgrade::Initiate(None)));
        let material = classical.derive(purpose, &exchanges[..count]);
        assert_eq!(hex::encode(&material.0[..16]), start);
        assert_eq!(
            hex::encode(**HopKeys::new(Suite::Cgo256, Side::Initiator, &material).binding),
            binding
        );
    }
}

/// An observer with the whole transcript does the responder's part again, with the secrets that it
/// has and with its own in place of the rest. All X25519 secrets amount to the classical material.
#[test]
fn only_all_the_secrets_together_give_the_traffic_keys() {
    let onion_key = Arc::new(KemSecret::generate());
    let start = |classical, upgrade| RelayUpgrade::start(&agreement(classical, upgrade)).unwrap();
    let responder = start(0, Upgrade::Respond(Some(onion_key.clone())));
    let mut initiator = start(0, Upgrade::Initiate(Some(onion_key.public().clone())));
    let sent = feed(&mut initiator, Command::KemKey, &responder.key());
    let mut cell = Cell::new(LinkCommand::RELAY, &[0; 509]);
    HopKeys::new(Suite::Cgo256, Side::Initiator, &sent.material).sender.originate(&mut cell);

    let Role::Responder { fresh, .. } = &responder.role else { unreachable!() };
    let ciphertext: Vec<u8> = sent.ciphertext.iter().flat_map(|body| body[1..].to_vec()).collect();
    let reads = |has_classical: bool, has_fresh: bool, has_onion_key: bool| {
        let guess = KemSecret::generate();
        let known = [(fresh, has_fresh), (&*onion_key, has_onion_key)];
        let exchanges = known.iter().zip(ciphertext.chunks(CIPHERTEXT_LEN)).map(
            |(&(pair, has), ciphertext)| {
                let secret = if has { pair } else { &guess }.decapsulate(ciphertext).unwrap();
                Exchange { key: pair.public().clone(), ciphertext: ciphertext.to_vec(), secret }
            },
        );
        let classical = agreement(u8::from(!has_classical), Upgrade::Respond(None));
        let material =
            ClassicalSecret::of(&classical).derive(Purpose::Relay, &exchanges.collect::<Vec<_>>());
        let mut copy = Cell::new(cell.command, &cell.payload);
        HopKeys::new(Suite::Cgo256, Side::Responder, &material)
            .receiver
            .receive(&mut copy)
            .is_some()
    };
    assert!(reads(true, true, true));
    assert!(!reads(true, false, false), "with every X25519 secret");
    assert!(!reads(false, true, true), "with every ML-KEM secret");
    assert!(!reads(true, true, false), "as a relay's double, which makes the fresh key itself");
    assert!(!reads(true, false, true), "with the onion key, seized later");
}

#[test]
fn a_stored_key_pair_reads_back_and_a_damaged_one_does_not() {
    let pair = KemSecret::generate();
    assert_eq!(KemSecret::from_bytes(&pair.to_bytes()).unwrap().public(), pair.public());
    for at in [0, 1500, 2340] {
        let mut bytes = pair.to_bytes();
        bytes[at..at + 20].iter_mut().for_each(|byte| *byte ^= 0x55);
        assert!(KemSecret::from_bytes(&bytes).is_none(), "byte {at}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn only_the_right_fragments_in_order_finish_an_upgrade(
        parts in vec((0..3u8, prop::sample::select(&[0, 109, 110, 489, 489][..])), 1..6),
    ) {
        let mut responder = RelayUpgrade::start(&agreement(0, Upgrade::Respond(None))).unwrap();
        let right = [(0, 489), (1, 489), (2, 110)];
        for (at, part) in parts.iter().enumerate().take(3) {
            let result = responder.receive(Command::KemCiphertext, &[vec![part.0], vec![7; part.1]].concat());
            prop_assert!(responder.received.capacity() <= CIPHERTEXT_LEN);
            prop_assert_eq!(result.map(|done| done.is_some()).ok(), (*part == right[at]).then_some(at == 2));
            if *part != right[at] {
                break;
            }
        }
    }
}
