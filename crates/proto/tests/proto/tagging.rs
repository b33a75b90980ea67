//! The tagging attack: a guard marks a cell, and a relay beyond an honest one removes the mark.

use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::relay::Command;

use crate::peers::{Puppet, rng};

/// Whether the last of three hops recognises each of five cells, when `mark` is applied to the
/// second cell just before the middle hop and again just after it.
fn recognised(middle: Suite, mark: fn(&mut Cell)) -> [bool; 5] {
    let mut puppet = Puppet::new(&[Suite::Tor1, middle, Suite::Tor1], None, Side::Initiator);
    std::array::from_fn(|number| {
        puppet.circuit.send(Command::Drop, vec![number as u8]).unwrap();
        let mut cell = puppet.circuit.poll_transmit(puppet.now, &mut rng(1)).unwrap();
        for hop in &mut puppet.hops[..2] {
            assert!(hop.keys.receiver.receive(&mut cell).is_none());
            if number == 1 {
                mark(&mut cell);
            }
        }
        puppet.hops[2].keys.receiver.receive(&mut cell).is_some()
    })
}

#[test]
fn a_mark_passes_unseen_through_tor1_and_garbles_everything_after_it_under_cgo() {
    let flip_a_bit: fn(&mut Cell) = |cell| cell.payload[200] ^= 4;
    let swap_early =
        |cell: &mut Cell| cell.command.0 ^= LinkCommand::RELAY.0 ^ LinkCommand::RELAY_EARLY.0;
    assert_eq!(recognised(Suite::Cgo, |_| {}), [true; 5]);
    for mark in [flip_a_bit, swap_early] {
        assert_eq!(recognised(Suite::Tor1, mark), [true; 5]);
        assert_eq!(recognised(Suite::Cgo, mark), [true, false, false, false, false]);
    }
}
