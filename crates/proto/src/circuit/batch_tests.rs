//! Bulk data reaches CGO's batch calls at both ends and at every relay, and arrives whole.

use std::sync::Arc;
use std::time::Instant;

use super::{Circuit, Event, RelayHop};
use crate::Violation;
use crate::cell::{Cell, LinkCommand};
use crate::cipher::{BATCH_SIZES, HopKeys, KEY_MATERIAL_LEN, Side, Suite};
use crate::fuzz::fixtures::rng;
use crate::handshake::{Agreement, Handshake};
use crate::relay::{Command, Format, Message};

const RELAYS: u8 = 3;
const CELLS: usize = 21;

fn agreement(handshake: Handshake, number: u8) -> Agreement {
    Agreement {
        handshake,
        suite: Suite::Cgo,
        sendme_increment: Some(31),
        material: std::array::from_fn::<_, KEY_MATERIAL_LEN, _>(|at| at as u8 ^ number).into(),
        upgrade: None,
    }
}

/// One half of an onion circuit: a client or a service, and its relays.
struct Half {
    origin: Circuit,
    relays: Vec<RelayHop>,
}

impl Half {
    fn new(side: Side) -> Self {
        let mut half = Self { origin: Circuit::new(Arc::default()), relays: Vec::new() };
        for number in 0..RELAYS {
            let agreement = agreement(Handshake::NtorV3, number);
            half.origin.add_hop(&agreement, Side::Initiator);
            half.relays.push(RelayHop::new(&agreement, Arc::default()));
        }
        half.origin.add_hop(&agreement(Handshake::HsNtor, RELAYS), side);
        half
    }

    /// What the origin has to send, as it leaves the rendezvous point.
    fn send(&mut self) -> Vec<Cell> {
        let mut cells = self.origin.poll_transmit_all(usize::MAX, Instant::now(), &mut rng());
        let count = cells.len();
        for relay in &mut self.relays {
            assert_eq!(relay.receive(&mut cells, Instant::now()), Ok((count, None)));
        }
        cells.iter_mut().for_each(|cell| cell.command = LinkCommand::RELAY);
        cells
    }

    fn receive(&mut self, mut cells: Vec<Cell>) {
        self.relays.iter_mut().rev().for_each(|relay| relay.pass_back(&mut cells).unwrap());
        self.origin.receive_all(&mut cells, Instant::now()).unwrap();
    }
}

#[test]
fn every_passed_layer_of_a_bulk_stream_takes_one_batch_call() {
    let mut client = Half::new(Side::Initiator);
    let mut service = Half::new(Side::Responder);
    let stream = client.origin.streams().open(Command::Begin, b":80\0".to_vec()).unwrap();
    service.receive(client.send());
    assert_eq!(service.origin.poll_event(), Some(Event::StreamRequested(stream, 80)));
    service.origin.streams().accept(stream);
    client.receive(service.send());

    let data = Vec::from_iter((0..CELLS * Format::V1.capacity(Command::Data)).map(|at| at as u8));
    assert_eq!(service.origin.streams().write(stream, &data), data.len());
    BATCH_SIZES.take();
    client.receive(service.send());

    // Each of six relays' layers is added once and removed once.
    assert_eq!(BATCH_SIZES.take(), [CELLS; 4 * RELAYS as usize]);
    let mut received = vec![0; data.len() + 1];
    let len = client.origin.streams().read(stream, &mut received);
    assert_eq!(received[..len], data);
}

/// The guard may pad. The same message from the second relay ends the circuit at that very cell.
#[test]
fn a_nearer_hops_cell_is_taken_in_its_turn_anywhere_in_a_long_batch() {
    const LEN: usize = 70;
    for (sender, at) in [0, 1].into_iter().flat_map(|hop| [0, 1, 63, 64, 69].map(|at| (hop, at))) {
        let mut origin = Half::new(Side::Responder).origin;
        let relay = |n| {
            HopKeys::new(Suite::Cgo, Side::Responder, &agreement(Handshake::NtorV3, n).material)
        };
        let mut far = Vec::from_iter((0..RELAYS).map(relay));
        let onion = agreement(Handshake::HsNtor, RELAYS);
        far.push(HopKeys::new(Suite::Cgo, Side::Initiator, &onion.material));
        let mut cells = Vec::from_iter((0..LEN).map(|index| {
            let stream = (index as u16 + 1).try_into().ok();
            let (hop, message) = match index == at {
                true => (sender, Message { command: Command::Drop, stream: None, body: &[] }),
                false => {
                    (RELAYS.into(), Message { command: Command::Begin, stream, body: b":80\0" })
                }
            };
            let payload = Format::V1.encode(message, &mut rng());
            let mut cell = Cell { command: LinkCommand::RELAY, payload };
            far[hop].sender.originate(&mut cell);
            far[..hop].iter_mut().rev().for_each(|keys| keys.sender.pass(&mut cell));
            cell
        }));

        let result = origin.receive_all(&mut cells, Instant::now());

        let requests = std::iter::from_fn(|| origin.poll_event()).count();
        let expected = match sender {
            0 => (Ok(()), LEN - 1),
            _ => (Err(Violation::Unsolicited(Command::Drop)), at),
        };
        assert_eq!((result, requests), expected, "from hop {sender} at {at}");
    }
}
