//! Wraps a message in the layers of a circuit's hops, and chooses between RELAY and RELAY_EARLY as
//! tor does (<https://spec.torproject.org/tor-spec/relay-early.html>).

use rand::{CryptoRng, Rng, RngExt};

use super::{CellCount, Hop, HopInfo};
use crate::cell::{Cell, LinkCommand};
use crate::cipher::SendmeTag;
use crate::handshake::Handshake;
use crate::relay::{Command, Message};

/// How many RELAY_EARLY cells a circuit has yet to send. They are spent on its first cells beyond
/// the first hop, whatever those say, so that their number does not show the length of the path.
pub(super) struct EarlyCells(u8);

impl EarlyCells {
    /// All that relays allow.
    pub(super) const MOST: Self = Self(8);

    pub(super) fn draw(rng: &mut impl Rng) -> Self {
        Self(rng.random_range(Self::MOST.0 - 1..=Self::MOST.0))
    }

    pub(super) fn left(&self) -> usize {
        self.0.into()
    }

    /// The link command for a message to a hop that has `nearer` hops before it.
    fn spend(&mut self, command: Command, nearer: usize) -> LinkCommand {
        // The ciphertexts for two relays would use up every RELAY_EARLY, and leave none for
        // EXTEND2.
        let upgrades_relay = command == Command::KemCiphertext;
        if command == Command::Extend2 || (self.0 > 0 && nearer > 0 && !upgrades_relay) {
            self.0 = self.0.saturating_sub(1);
            return LinkCommand::RELAY_EARLY;
        }
        LinkCommand::RELAY
    }
}

impl HopInfo {
    /// What a cell that we send as `command` arrives as. CGO authenticates the link command, and a
    /// rendezvous point turns RELAY_EARLY into RELAY.
    fn command_on_arrival(self, command: LinkCommand) -> LinkCommand {
        if self.handshake == Handshake::HsNtor { LinkCommand::RELAY } else { command }
    }
}

/// Seals `message` in the layer of the last of `hops`, of which there must be one. [`wrap`] adds the
/// others.
pub(super) fn seal(
    hops: &mut [Hop],
    early: &mut EarlyCells,
    sent: &mut CellCount,
    message: Message<'_>,
    rng: &mut impl CryptoRng,
) -> (Cell, SendmeTag) {
    let (target, nearer) = hops.split_last_mut().expect("a message is for a hop");
    sent.note_cell();
    sent.note_message(message.body.len());
    let command = early.spend(message.command, nearer.len());
    let payload = target.info.suite.format().encode(message, rng);
    let mut cell = Cell { command: target.info.command_on_arrival(command), payload };
    let tag = target.keys.sender.originate(&mut cell);
    cell.command = command;
    (cell, tag)
}

/// Adds the layers of the `nearer` hops to sealed cells, each layer to all of them at once.
pub(super) fn wrap(nearer: &mut [Hop], cells: &mut [Cell]) {
    for Hop { info, keys } in nearer.iter_mut().rev() {
        keys.sender.pass_all(cells, |command| info.command_on_arrival(command));
    }
}
