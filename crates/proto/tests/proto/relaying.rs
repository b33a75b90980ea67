//! A relay's end of a hop, against clients that cheat.

use std::sync::Arc;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{HopKeys, Side, Suite};
use tearless_proto::circuit::{Circuit, Inbound, RelayHop};
use tearless_proto::flow::FlowParams;
use tearless_proto::handshake::{OnionKeys, answer_create, ntor_v3, parse_extend};
use tearless_proto::onion::{RateLimit, establish_intro, verify_establish_intro};
use tearless_proto::relay::{Command, Format, Message};
use tearless_proto::{Capabilities, Params, Target, Violation, X25519Secret};
use tor_llcrypto::pk::ed25519::Keypair;

use crate::peers::{agreement, rng, specifiers};

const EVERYTHING: Capabilities = Capabilities { post_quantum: false, ..Capabilities::ALL };

fn key(number: u8) -> X25519Secret {
    X25519Secret::from_bytes(&[number; 32])
}

/// A client's CREATE for onion key number `onion_key`, or for none.
fn create(onion_key: Option<u8>, capabilities: Capabilities) -> (Circuit, Cell) {
    let onion_key = onion_key.map(|number| *key(number).public());
    let mut circuit = Circuit::new(Arc::default());
    let cell = circuit.create(
        &Target { specifiers: specifiers(1), onion_key, kem_key: None, capabilities },
        &mut rng(1),
    );
    (circuit, cell.unwrap())
}

/// Relay 1, whose current onion key is number 1 and whose previous one is number 2.
fn answer(create: &Cell, params: &FlowParams) -> Result<(Suite, Cell), Violation> {
    let (agreement, reply) = answer_create(
        create,
        specifiers(1).identity(),
        OnionKeys { ntor: &[key(1), key(2)], kem: &[] },
        params,
        &mut rng(2),
    )?;
    Ok((agreement.suite, reply))
}

#[test]
fn every_handshake_works_with_the_current_and_the_previous_onion_key() {
    for onion_key in [None, Some(1), Some(2)] {
        for capabilities in
            [Capabilities::default(), Capabilities { cgo: false, ..EVERYTHING }, EVERYTHING]
        {
            let (mut circuit, cell) = create(onion_key, capabilities);
            let (suite, mut reply) = answer(&cell, &FlowParams::default()).unwrap();
            circuit.receive(&mut reply, Instant::now()).unwrap();
            assert_eq!(circuit.hops().next().unwrap().suite, suite);
            assert_eq!(suite == Suite::Cgo, capabilities.cgo && onion_key.is_some());
        }
    }
}

#[test]
fn a_relay_refuses_a_foreign_key_tap_and_cgo_without_congestion_control() {
    let refusal = |cell: &Cell, params| answer(cell, &params).err();
    assert_eq!(
        refusal(&create(Some(3), EVERYTHING).1, FlowParams::default()),
        Some(Violation::BadHandshake)
    );
    let tap = Cell::new(LinkCommand::CREATE2, &[0, 0, 0, 186]);
    assert_eq!(refusal(&tap, FlowParams::default()), Some(Violation::Malformed("CREATE2")));
    let only_cgo = [1, 3, 2, 2, 6];
    let (_, data) =
        ntor_v3::Client::new(&[1; 32], key(1).public(), &only_cgo, &mut rng(1)).unwrap();
    let body = [&[0, 3, 0, data.len() as u8][..], &data].concat();
    let request = Cell::new(LinkCommand::CREATE2, &body);
    assert_eq!(refusal(&request, FlowParams::default()), Some(Violation::BadNegotiation));
}

#[test]
fn a_consensus_cannot_turn_cgo_off_at_either_end_of_a_hop() {
    let params = Arc::new(FlowParams::new(&Params::from_iter([("cc_alg", 0)])));
    let mut circuit = Circuit::new(params.clone());
    let target = Target {
        specifiers: specifiers(1),
        onion_key: Some(*key(1).public()),
        kem_key: None,
        capabilities: EVERYTHING,
    };
    let (suite, mut reply) =
        answer(&circuit.create(&target, &mut rng(1)).unwrap(), &params).unwrap();
    circuit.receive(&mut reply, Instant::now()).unwrap();
    assert_eq!((suite, circuit.hops().last().unwrap().suite), (Suite::Cgo, Suite::Cgo));
}

#[test]
fn extending_needs_relay_early_and_there_are_only_eight() {
    let agreement = agreement(Suite::Cgo, Some(31), 1);
    let ends = || {
        (
            HopKeys::new(Suite::Cgo, Side::Initiator, &agreement.material),
            RelayHop::new(&agreement, Arc::default()),
        )
    };
    let extend = |(client, relay): &mut (HopKeys, RelayHop), command| {
        let message = Message { command: Command::Extend2, stream: None, body: &[] };
        let mut cell = Cell { command, payload: Format::V1.encode(message, &mut rng(1)) };
        client.sender.originate(&mut cell);
        let expected = (0, Some(Inbound::Request(Command::Extend2, &[])));
        relay
            .receive(std::slice::from_mut(&mut cell), Instant::now())
            .map(|inbound| inbound == expected)
    };
    assert_eq!(
        extend(&mut ends(), LinkCommand::RELAY),
        Err(Violation::Unsolicited(Command::Extend2))
    );
    let mut hop = ends();
    (0..8).for_each(|_| assert_eq!(extend(&mut hop, LinkCommand::RELAY_EARLY), Ok(true)));
    assert_eq!(extend(&mut hop, LinkCommand::RELAY_EARLY), Err(Violation::UnexpectedCell(9)));
    assert!(hop.1.pass_back(&mut [Cell::new(LinkCommand::RELAY_EARLY, &[])]).is_err());
}

#[test]
fn a_relay_finds_its_own_cell_anywhere_in_a_batch() {
    for (suite, ours) in
        [Suite::Tor1, Suite::Cgo].into_iter().flat_map(|suite| (0..20).map(move |at| (suite, at)))
    {
        let agreement = agreement(suite, Some(31), 1);
        let mut client = HopKeys::new(suite, Side::Initiator, &agreement.material).sender;
        let mut relay = RelayHop::new(&agreement, Arc::default());
        let mut cells: [Cell; 20] = std::array::from_fn(|index| {
            let mut cell = Cell::new(LinkCommand::RELAY, &[index as u8 + 1; 509]);
            if index == ours {
                let padding = Message { command: Command::Drop, stream: None, body: &[] };
                cell.payload = suite.format().encode(padding, &mut rng(1));
                client.originate(&mut cell);
            } else {
                client.pass(&mut cell);
            }
            cell
        });
        assert_eq!(relay.receive(&mut cells, Instant::now()), Ok((ours, Some(Inbound::Handled))));
        assert_eq!(relay.receive(&mut cells[ours + 1..], Instant::now()), Ok((19 - ours, None)));
        assert!(
            (0..20).all(|index| index == ours || cells[index].payload == [index as u8 + 1; 509])
        );
    }
}

#[test]
fn a_refused_begin_repeats_the_address_as_tors_probe_expects() {
    let agreement = agreement(Suite::Cgo, Some(31), 1);
    let mut client = HopKeys::new(Suite::Cgo, Side::Initiator, &agreement.material);
    let mut relay = RelayHop::new(&agreement, Arc::default());
    let now = Instant::now();
    let probe = Message {
        command: Command::Begin,
        stream: Some(std::num::NonZeroU16::MIN),
        body: b"0.1.2.3:25\0",
    };
    let mut cells =
        [Cell { command: LinkCommand::RELAY, payload: Format::V1.encode(probe, &mut rng(1)) }];
    client.sender.originate(&mut cells[0]);
    assert_eq!(relay.receive(&mut cells, now), Ok((0, Some(Inbound::Handled))));
    let mut reply = relay.poll_transmit(now, &mut rng(1)).unwrap();
    client.receiver.receive(&mut reply).unwrap();
    assert_eq!(Format::V1.decode(&reply.payload).unwrap().body, [4, 0, 1, 2, 3, 0, 0, 1, 44]);
}

#[test]
fn establish_intro_cannot_be_replayed_on_another_circuit() {
    let auth_key = Keypair::from_bytes(&[1; 32]);
    let limit = |per_second, burst| Some(RateLimit { per_second, burst });
    for (asked, heeded) in [(None, None), (limit(5, 10), limit(5, 10)), (limit(10, 5), limit(0, 0))]
    {
        let body = establish_intro(&auth_key, &[1; 20], asked);
        assert_eq!(
            verify_establish_intro(&body, &[1; 20]),
            Ok((auth_key.verifying_key().to_bytes(), heeded))
        );
        assert_eq!(verify_establish_intro(&body, &[2; 20]), Err(Violation::BadHandshake));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_establish_intro_is_refused(at: prop::sample::Index, flip in 1..=255u8) {
        let limit = Some(RateLimit { per_second: 1, burst: 2 });
        let mut body = establish_intro(&Keypair::from_bytes(&[1; 32]), &[1; 20], limit);
        *at.get_mut(&mut body) ^= flip;
        prop_assert!(verify_establish_intro(&body, &[1; 20]).is_err());
    }

    #[test]
    fn a_damaged_ntor_v3_request_is_refused(at in 0..4 + 135usize, flip in 1..=255u8) {
        let mut cell = create(Some(1), EVERYTHING).1;
        cell.payload[at] ^= flip;
        prop_assert!(answer(&cell, &FlowParams::default()).is_err());
    }

    #[test]
    fn extend_passes_on_exactly_the_handshake(kind in 0..5u8, len: u8, data in prop::collection::vec(any::<u8>(), 0..300)) {
        let body = [specifiers(1).as_bytes(), &[0, kind, 0, len], &data].concat();
        let expected = data.get(..len.into()).filter(|_| kind >= 2).map(|data| [&[0, kind, 0, len], data].concat());
        let passed_on = parse_extend(&body).ok().map(|(_, cell)| cell.payload);
        prop_assert_eq!(passed_on, expected.map(|body| Cell::new(LinkCommand::CREATE2, &body).payload));
    }
}
