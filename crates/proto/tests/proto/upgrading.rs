//! The post-quantum upgrade of a relay's hop, between honest ends and against each way to spoil it.

use std::sync::Arc;
use std::time::Instant;

use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::circuit::{Circuit, Event, Inbound, RelayHop, UsageError};
use tearless_proto::handshake::{OnionKeys, Upgrade, answer_create, ntor_v3};
use tearless_proto::relay::Command;
use tearless_proto::{Capabilities, KemKey, KemSecret, Target, Violation, X25519Secret};

use crate::peers::{Puppet, agreement, rng, specifiers};

fn ntor_key() -> X25519Secret {
    X25519Secret::generate(&mut rng(1))
}

fn create(kem_key: Option<KemKey>) -> (Circuit, Cell) {
    let onion_key = Some(*ntor_key().public());
    let capabilities = Capabilities::ALL;
    let target = Target { specifiers: specifiers(1), onion_key, kem_key, capabilities };
    let mut circuit = Circuit::new(Arc::default());
    let cell = circuit.create(&target, &mut rng(2)).unwrap();
    (circuit, cell)
}

fn drain(circuit: &mut Circuit) -> Vec<Cell> {
    std::iter::from_fn(|| circuit.poll_transmit(Instant::now(), &mut rand::rng())).collect()
}

type Edit<T> = fn(&mut Vec<T>);

/// Dropped, reordered, duplicated and altered.
fn faults<T: Clone + AsMut<[u8]>>() -> [Edit<T>; 7] {
    [
        |parts| drop(parts.remove(0)),
        |parts| drop(parts.remove(2)),
        |parts| parts.swap(0, 1),
        |parts| parts.swap(1, 2),
        |parts| parts.insert(1, parts[0].clone()),
        |parts| parts.insert(3, parts[2].clone()),
        |parts| parts[1].as_mut()[100] ^= 1,
    ]
}

/// Makes a hop and sends one request and its reply over it. `on_the_wire` has its way with the
/// cells of the key and with those of the ciphertext.
fn exchange(
    listed: Option<&KemSecret>,
    held: &[Arc<KemSecret>],
    on_the_wire: [Edit<[u8; 509]>; 2],
) -> Result<String, Violation> {
    exchange_or_lie(listed, held, None, on_the_wire)
}

/// With `lies_with`, the relay accepts the key that is named and then uses that one instead.
fn exchange_or_lie(
    listed: Option<&KemSecret>,
    held: &[Arc<KemSecret>],
    lies_with: Option<Arc<KemSecret>>,
    on_the_wire: [Edit<[u8; 509]>; 2],
) -> Result<String, Violation> {
    let edited = |cells: Vec<Cell>, edit: Edit<[u8; 509]>| {
        let mut payloads = cells.iter().map(|cell| cell.payload).collect();
        edit(&mut payloads);
        payloads.into_iter().map(|payload| Cell::new(LinkCommand::RELAY, &payload))
    };
    let now = Instant::now();
    let rng = &mut rng(3);
    let (mut client, create) = create(listed.map(|pair| pair.public().clone()));
    let keys = OnionKeys { ntor: &[ntor_key()], kem: held };
    let (mut agreement, mut created) =
        answer_create(&create, specifiers(1).identity(), keys, &Default::default(), rng)?;
    if let Some(own) = lies_with {
        agreement.upgrade = Some(Upgrade::Respond(Some(own)));
    }
    let mut relay = RelayHop::new(&agreement, Arc::default());
    client.receive(&mut created, now)?;
    for mut cell in edited(relay.greeting(rng), on_the_wire[0]) {
        client.receive(&mut cell, now)?;
    }
    let request = Command::EstablishRendezvous;
    let reply = Command::RendezvousEstablished;
    if client.poll_event() != Some(Event::HopAdded) {
        assert_eq!(client.request(request, vec![5; 20], reply), Err(UsageError::WrongState));
        return Err(Violation::Malformed("key, which never came"));
    }
    client.request(request, vec![5; 20], reply).unwrap();

    let mut cells: Vec<_> = edited(drain(&mut client), on_the_wire[1]).collect();
    let mut heard = false;
    for cell in cells.chunks_mut(1) {
        let inbound = relay.receive(cell, now)?.1.ok_or(Violation::Unrecognised)?;
        heard = inbound == Inbound::Request(request, &[5; 20]);
    }
    assert!(heard && !relay.is_upgrading() && client.binding() == Some(relay.binding()));
    client.receive(&mut relay.originate(reply, &[], rng).unwrap(), now)?;
    Ok(client.hops().map(|hop| hop.to_string()).collect())
}

const FAITHFUL: [Edit<[u8; 509]>; 2] = [|_| {}, |_| {}];

#[test]
fn a_hop_is_upgraded_in_three_cells_each_way_and_in_two_more_it_proves_its_onion_key() {
    let counts: [Edit<_>; 2] =
        [|key| assert_eq!(key.len(), 3), |rest| assert_eq!(rest.len(), 3 + 1)];
    assert_eq!(exchange(None, &[], counts).unwrap(), "ntor-v3+ML-KEM/CGO-256");
    let held = [(); 2].map(|()| Arc::new(KemSecret::generate()));
    for listed in &held {
        let counts: [Edit<_>; 2] = [counts[0], |rest| assert_eq!(rest.len(), 5 + 1)];
        assert_eq!(exchange(Some(listed), &held, counts).unwrap(), "ntor-v3+ML-KEM-auth/CGO-256");
    }
}

#[test]
fn a_relay_with_only_anothers_classical_keys_fails_the_handshake() {
    let [real, own] = [(); 2].map(|()| [Arc::new(KemSecret::generate())]);
    assert_eq!(exchange(Some(&real[0]), &own, FAITHFUL), Err(Violation::BadHandshake));
    // If it claims the key all the same, it cannot read the first request, or answer it.
    let lie = exchange_or_lie(Some(&real[0]), &real, Some(own[0].clone()), FAITHFUL);
    assert_eq!(lie, Err(Violation::Unrecognised));
}

#[test]
fn a_fragment_that_is_dropped_reordered_duplicated_or_altered_on_the_wire_ends_the_circuit() {
    for (number, fault) in faults().into_iter().enumerate() {
        assert!(exchange(None, &[], [fault, FAITHFUL[1]]).is_err(), "fault {number} in the key");
        assert!(
            exchange(None, &[], [FAITHFUL[0], fault]).is_err(),
            "fault {number} in the ciphertext"
        );
    }
}

/// One end of an upgrade, and a peer that holds the classical keys, as a quantum computer would.
fn facing(side: Side) -> Puppet {
    let mut puppet = Puppet::without_hops();
    let mut agreement = agreement(Suite::Cgo, Some(31), 1);
    let (upgrade, other) = match side {
        Side::Initiator => (Upgrade::Initiate(None), Side::Responder),
        Side::Responder => (Upgrade::Respond(None), Side::Initiator),
    };
    agreement.upgrade = Some(upgrade);
    puppet.circuit.add_hop(&agreement, side);
    puppet.play_hop(Suite::Cgo, other, &agreement.material);
    puppet
}

/// Passes the fragments between two such ends, and then a stream's first cell.
fn relay_fragments(edits: [Edit<Vec<u8>>; 2]) -> Result<(), Violation> {
    let mut client = facing(Side::Initiator);
    let mut service = facing(Side::Responder);
    let mut key = service.listen().into_iter().map(|heard| heard.body).collect();
    edits[0](&mut key);
    key.iter().try_for_each(|body| client.say(Command::KemKey, 0, body))?;
    let mut ciphertext: Vec<_> = client.listen().into_iter().map(|heard| heard.body).collect();
    client.circuit.streams().open(Command::Begin, b":80\0".to_vec()).unwrap();
    if ciphertext.is_empty() {
        assert!(
            drain(&mut client.circuit).is_empty(),
            "a stream went out under the classical keys"
        );
        return Err(Violation::Malformed("key, which never came"));
    }
    edits[1](&mut ciphertext);
    ciphertext.iter().try_for_each(|body| service.say(Command::KemCiphertext, 0, body))?;
    service.circuit.receive(&mut drain(&mut client.circuit)[0], service.now)
}

#[test]
fn a_fragment_that_is_spoilt_inside_the_classical_encryption_ends_the_circuit() {
    assert_eq!(relay_fragments([|_| {}, |_| {}]), Ok(()));
    let mut all: Vec<Edit<Vec<u8>>> = faults().into();
    all[5] = |parts| parts.push(parts[2].clone());
    for (number, fault) in all.into_iter().enumerate() {
        assert!(relay_fragments([fault, |_| {}]).is_err(), "fault {number} in the key");
        assert!(relay_fragments([|_| {}, fault]).is_err(), "fault {number} in the ciphertext");
    }
}

#[test]
fn a_key_with_a_coefficient_out_of_range_is_refused() {
    let invalid: Edit<Vec<u8>> = |parts| parts[0][1..4].fill(0xff);
    assert_eq!(relay_fragments([invalid, |_| {}]), Err(Violation::Malformed("ML-KEM key")));
}

#[test]
fn nothing_else_is_taken_under_the_classical_keys() {
    for (side, command, stream) in [
        (Side::Responder, Command::Begin, 1),
        (Side::Responder, Command::KemKey, 0),
        (Side::Initiator, Command::Connected, 1),
        (Side::Initiator, Command::KemCiphertext, 0),
    ] {
        assert_eq!(
            facing(side).say(command, stream, b":80\0"),
            Err(Violation::Unsolicited(command))
        );
    }
}

#[test]
fn a_stripped_request_is_no_way_back_to_a_classical_hop() {
    let respond = |create: &Cell, reply: &[u8]| {
        let data = &create.payload[4..][..create.payload[3].into()];
        let (_, reply) =
            ntor_v3::respond(&[1; 32], &ntor_key(), data, |_| Ok(reply.to_vec()), &mut rng(4))?;
        Ok(Cell::new(LinkCommand::CREATED2, &[&[0, reply.len() as u8][..], &reply].concat()))
    };
    // On the way: the request's last two bytes, just before its MAC, are cut out.
    let (_, mut cell) = create(None);
    cell.payload[3] -= 2;
    let end = 4 + usize::from(cell.payload[3]);
    cell.payload.copy_within(end - 30..end + 2, end - 32);
    assert_eq!(respond(&cell, &[0]).err(), Some(Violation::BadHandshake));

    // By a relay that answers as if it had not been asked.
    let (mut client, cell) = create(None);
    let mut created = respond(&cell, &[1, 2, 1, 31]).unwrap();
    assert_eq!(client.receive(&mut created, Instant::now()), Err(Violation::BadNegotiation));
}
