//! What a Tearless client and service say to each other beside their streams: the post-quantum
//! upgrade (`docs/spec/post-quantum-upgrade.md`) and the messages about passes
//! (`docs/spec/onion-pass.md`). Both count in flow control as DATA does, or the guards would
//! see SENDMEs at places where no stock connection has them.

use std::time::Instant;

use rand::CryptoRng;

use super::{Circuit, UsageError, seal};
use crate::Violation;
use crate::cell::Cell;
use crate::cipher::SendmeTag;
use crate::handshake::Turn;
use crate::relay::{Command, Message};

impl Circuit {
    /// Queues TOKEN1 or TOKEN2 messages. They go behind the next DATA, or alone at `deadline`.
    pub fn send_tokens(
        &mut self,
        command: Command,
        bodies: Vec<Vec<u8>>,
        deadline: Instant,
    ) -> Result<(), UsageError> {
        let last = self.hops.last().filter(|_| self.relay_upgrade.is_none());
        let capacity = last.ok_or(UsageError::WrongState)?.info.suite.format().capacity(command);
        if bodies.iter().any(|body| body.len() > capacity) {
            return Err(UsageError::TooLong);
        }
        self.edge.tokens.queue(command, bodies, deadline);
        Ok(())
    }

    /// Whether the last DATA was the peer's, so that ours is likely to follow.
    pub fn owes_data(&self) -> bool {
        self.edge.owes_data
    }

    /// Lets the onion upgrade check a message from the last hop. Returns true if it was an UPGRADE
    /// message, which needs no further handling.
    pub(super) fn receive_upgrade(
        &mut self,
        message: Message<'_>,
        tag: SendmeTag,
    ) -> Result<bool, Violation> {
        let (Some(upgrade), Some(hop)) = (&mut self.onion_upgrade, self.hops.last_mut()) else {
            return Ok(false);
        };
        if message.command != Command::Upgrade {
            return upgrade.admit(message.command).map(|()| false);
        }
        upgrade.receive(message.body, &mut hop.keys)?;
        self.onion_upgrade.take_if(|upgrade| upgrade.is_finished());
        self.edge.count_received(tag);
        Ok(true)
    }

    /// The next cell of the streams, or of the upgrade that must go ahead of it, in the last hop's
    /// layer only.
    pub(super) fn poll_edge(&mut self, now: Instant, rng: &mut impl CryptoRng) -> Option<Cell> {
        let format = self.hops.last().filter(|_| self.relay_upgrade.is_none())?.info.suite.format();
        let turn = match &mut self.onion_upgrade {
            Some(upgrade) => upgrade.turn(self.edge.ready(), rng),
            None => Turn::Streams,
        };
        let hops = &mut self.hops;
        let early_cells = &mut self.early_cells;
        let sent = &mut self.counts.written;
        match turn {
            Turn::Wait => None,
            Turn::Streams => self
                .edge
                .poll_transmit(format, now, |message| seal(hops, early_cells, sent, message, rng)),
            Turn::Piece(body, next_key) => {
                let message = Message { command: Command::Upgrade, stream: None, body: &body };
                let (cell, tag) = seal(hops, early_cells, sent, message, rng);
                self.edge.flow.sent_data(tag, now);
                if let Some(sender) = next_key {
                    self.hops.last_mut()?.keys.sender = sender;
                }
                self.onion_upgrade.take_if(|upgrade| upgrade.is_finished());
                Some(cell)
            }
        }
    }
}
