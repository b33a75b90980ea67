//! The upgrade between a client and a service, against attackers who have broken X25519.

use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::super::tests::agreement;
use super::*;
use crate::cell::{Cell, LinkCommand};
use crate::circuit::{Circuit, Event};
use crate::relay::{Message, StreamId};

const STREAM: StreamId = StreamId::MIN;

fn visit(key: Option<&Arc<KemSecret>>) -> Upgrade {
    Upgrade::Visit(key.map(|key| Exchange::encapsulate(key.public()).unwrap().into()))
}

/// One end of the hop whose classical keys have this number.
fn end(classical: u8, upgrade: Upgrade) -> Circuit {
    let side = if matches!(upgrade, Upgrade::Visit(_)) { Side::Initiator } else { Side::Responder };
    let mut circuit = Circuit::new(Arc::default());
    circuit.add_hop(&agreement(classical, upgrade), side);
    if side == Side::Initiator {
        circuit.streams().open(Command::Begin, b":80\0".to_vec()).unwrap();
    }
    circuit
}

fn drain(circuit: &mut Circuit) -> Vec<Cell> {
    std::iter::from_fn(|| circuit.poll_transmit(Instant::now(), &mut rand::rng())).collect()
}

fn deliver(cells: &[Cell], to: &mut Circuit) -> Result<(), Violation> {
    cells.iter().try_for_each(|cell| to.receive(&mut cell.clone(), Instant::now()))
}

fn classical_keys(classical: u8, side: Side) -> HopKeys {
    HopKeys::new(Suite::Cgo, side, &agreement(classical, Upgrade::Host(None)).material)
}

fn classical_secret() -> ClassicalSecret {
    ClassicalSecret::of(&agreement(0, Upgrade::Host(None)))
}

fn seal(keys: &mut HopKeys, command: Command, body: &[u8]) -> Cell {
    let message = Message { command, stream: Some(STREAM), body };
    let payload = Format::V1.encode(message, &mut rand::rng());
    let mut cell = Cell { command: LinkCommand::RELAY, payload };
    keys.sender.originate(&mut cell);
    cell
}

/// All that these keys open, wherever in the recording they came into use.
fn read(cells: &[Cell], keys: impl Fn() -> HopKeys) -> Vec<(Command, Vec<u8>)> {
    let from = |start: usize| {
        let mut receiver = keys().receiver;
        cells[start..].iter().cloned().map_while(move |mut cell| {
            receiver.receive(&mut cell)?;
            let message = Format::V1.decode(&cell.payload).unwrap();
            Some((message.command, message.body.to_vec()))
        })
    };
    (0..cells.len()).flat_map(from).collect()
}

/// Splits what was read into the joined pieces of the upgrade, and all other commands.
fn sort(messages: Vec<(Command, Vec<u8>)>) -> (Vec<u8>, Vec<Command>) {
    let (pieces, others): (Vec<_>, Vec<_>) =
        messages.into_iter().partition(|message| message.0 == Command::Upgrade);
    let joined = pieces.into_iter().flat_map(|piece| piece.1).collect();
    (joined, others.into_iter().map(|message| message.0).collect())
}

/// The cells from the client and from the service, in a visit where the server speaks first and
/// the client speaks before and after the answer.
fn record(key: Option<&Arc<KemSecret>>) -> [Vec<Cell>; 2] {
    let mut client = end(0, visit(key));
    let mut service = end(0, Upgrade::Host(key.cloned()));
    let mut forward = Vec::new();
    let mut backward = Vec::new();
    client.streams().write(STREAM, b"early");
    for round in 0..3 {
        if round == 2 {
            client.streams().write(STREAM, b" late");
        }
        let cells = drain(&mut client);
        deliver(&cells, &mut service).unwrap();
        forward.extend(cells);
        if service.poll_event() == Some(Event::StreamRequested(STREAM, 80)) {
            service.streams().accept(STREAM);
            service.streams().write(STREAM, b"greeting");
        }
        let cells = drain(&mut service);
        deliver(&cells, &mut client).unwrap();
        backward.extend(cells);
    }
    assert_eq!([service.streams().unread(STREAM), client.streams().unread(STREAM)], [10, 8]);
    [forward, backward]
}

/// The messages other than UPGRADE that someone reads in each direction of a recording, with the
/// classical keys and with `seized` as the descriptor's key. It tries every key that it can derive.
fn eavesdrop(
    [forward, backward]: &[Vec<Cell>; 2],
    seized: Option<&KemSecret>,
) -> [Vec<Command>; 2] {
    let (opening, _) = sort(read(forward, || classical_keys(0, Side::Responder)));
    let first = seized.map(|key| Exchange::decapsulate(key, &opening[..CIPHERTEXT_LEN]).unwrap());
    [(forward, Side::Responder), (backward, Side::Initiator)].map(|(cells, side)| {
        let mut messages = read(cells, || classical_keys(0, side));
        for purpose in [Purpose::Interim, Purpose::Final] {
            messages.extend(read(cells, || classical_secret().keys(purpose, side, &first)));
        }
        sort(messages).1
    })
}

#[test]
fn the_classical_keys_open_no_message_of_a_stream() {
    let key = Arc::new(KemSecret::generate());
    let with_key = record(Some(&key));
    assert_eq!(eavesdrop(&with_key, None), [[], []]);
    assert_eq!(eavesdrop(&with_key, Some(&KemSecret::generate())), [[], []]);
    assert_eq!(eavesdrop(&record(None), None), [[], []], "after the service has lost its key");
}

#[test]
fn a_seized_descriptor_key_opens_only_what_the_client_sent_before_the_answer() {
    let key = Arc::new(KemSecret::generate());
    let opened = eavesdrop(&record(Some(&key)), Some(&key));
    assert_eq!(opened, [vec![Command::Begin, Command::Data], Vec::new()]);
}

#[test]
fn a_circuit_lets_go_of_the_descriptor_key_with_the_opening() {
    let key = Arc::new(KemSecret::generate());
    let mut service = end(0, Upgrade::Host(Some(key.clone())));
    assert_eq!(Arc::strong_count(&key), 2);
    deliver(&drain(&mut end(0, visit(Some(&key)))), &mut service).unwrap();
    assert_eq!(Arc::strong_count(&key), 1);
}

/// Gives a service the opening of the client on hop 0 after `edit`, under the classical keys of
/// hop `classical`, and then that client's BEGIN as it was sent.
fn forward_opening(classical: u8, edit: fn(&mut Vec<Vec<u8>>)) -> Result<(), Violation> {
    let key = Arc::new(KemSecret::generate());
    let sent = drain(&mut end(0, visit(Some(&key))));
    let pieces = read(&sent, || classical_keys(0, Side::Responder));
    let mut pieces = pieces.into_iter().map(|piece| piece.1).collect();
    edit(&mut pieces);
    let keys = &mut classical_keys(classical, Side::Initiator);
    let mut cells: Vec<_> =
        pieces.iter().map(|piece| seal(keys, Command::Upgrade, piece)).collect();
    cells.extend(sent.last().cloned());
    deliver(&cells, &mut end(classical, Upgrade::Host(Some(key))))
}

#[test]
fn an_opening_that_is_replayed_on_another_circuit_or_spoilt_opens_no_stream() {
    assert_eq!(forward_opening(0, |_| {}), Ok(()));
    assert_eq!(forward_opening(1, |_| {}), Err(Violation::Unrecognised));
    let faults: [fn(&mut Vec<Vec<u8>>); 5] = [
        |pieces| drop(pieces.remove(0)),
        |pieces| pieces.swap(0, 1),
        |pieces| pieces.insert(1, pieces[0].clone()),
        |pieces| pieces.push(vec![0]),
        |pieces| pieces[0][100] ^= 1,
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        assert!(forward_opening(0, fault).is_err(), "fault {number}");
    }
    let out_of_range = forward_opening(0, |pieces| pieces.last_mut().unwrap()[..6].fill(0xff));
    assert_eq!(out_of_range, Err(Violation::Malformed("ML-KEM key")));
}

#[test]
fn a_service_takes_no_stream_under_classical_keys() {
    let refusal = Err(Violation::Unsolicited(Command::Begin));
    for key in [None, Some(Arc::new(KemSecret::generate()))] {
        let begin = seal(&mut classical_keys(0, Side::Initiator), Command::Begin, b":80\0");
        assert_eq!(deliver(&[begin], &mut end(0, Upgrade::Host(key))), refusal);
    }
    // Without the descriptor's key, the interim keys are classical too.
    let mut cells = drain(&mut end(0, visit(None)));
    let interim = &mut classical_secret().keys(Purpose::Interim, Side::Initiator, None);
    cells.push(seal(interim, Command::Begin, b":80\0"));
    assert_eq!(deliver(&cells, &mut end(0, Upgrade::Host(None))), refusal);
}

#[test]
fn a_client_takes_no_stream_from_a_service_that_skips_the_fresh_exchange() {
    for upgrade in [visit(None), visit(Some(&Arc::new(KemSecret::generate())))] {
        let Upgrade::Visit(first) = upgrade.clone() else { unreachable!() };
        let say = |has_opened: bool, command, body: &[u8]| {
            let mut client = end(0, upgrade.clone());
            if has_opened {
                drain(&mut client);
            }
            let interim =
                &mut classical_secret().keys(Purpose::Interim, Side::Responder, first.as_deref());
            deliver(&[seal(interim, command, body)], &mut client)
        };
        let refusal = Err(Violation::Unsolicited(Command::Connected));
        assert_eq!(say(true, Command::Connected, &[]), refusal);
        assert_eq!(say(true, Command::Upgrade, &[1]), Ok(()));
        assert_eq!(say(false, Command::Upgrade, &[1]), Err(UNSOLICITED));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn only_a_few_pieces_of_the_right_length_in_all_make_an_opening(
        lengths in vec(prop::sample::select(&[0, 1, 74, 148, 296, 296, 444][..]), 1..20),
    ) {
        let keys = &mut classical_keys(0, Side::Responder);
        let mut service = OnionUpgrade::start(&agreement(0, Upgrade::Host(None)), keys).unwrap();
        let mut total = 0;
        for (index, length) in lengths.into_iter().enumerate() {
            total += length;
            let is_valid = length > 0 && total <= KEY_LEN && index < 11;
            prop_assert_eq!(service.receive(&vec![0; length], keys).is_ok(), is_valid);
            prop_assert!(service.received.capacity() <= KEY_LEN);
            prop_assert_eq!(service.unsent.is_some(), is_valid && total == KEY_LEN);
            if !is_valid || total == KEY_LEN {
                break;
            }
        }
    }
}
