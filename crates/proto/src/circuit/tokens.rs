//! Sends the messages about passes in the shape of stream data. `docs/spec/onion-pass.md`
//! specifies it.
//!
//! A guard sees when cells go, and learns from the SENDMEs how many of them are DATA. So these
//! messages wait for a stream's DATA and go right behind it, and flow control treats them as a
//! stream that is never closed: the first in each direction stands for BEGIN or CONNECTED, and all
//! others count as DATA.

use std::collections::VecDeque;
use std::time::Instant;

use crate::Violation;
use crate::relay::Command;

/// A TOKEN1 or TOKEN2 message that is ready to go.
pub(super) struct TokenMessage {
    pub(super) command: Command,
    pub(super) body: Vec<u8>,
    pub(super) counts_as_data: bool,
}

/// The TOKEN1 or TOKEN2 messages that wait to be sent on one circuit.
#[derive(Default)]
pub(super) struct Tokens {
    unsent: VecDeque<(Command, Vec<u8>)>,
    /// While this is set, `unsent` waits for DATA.
    waits_until: Option<Instant>,
    has_sent: bool,
    has_received: bool,
}

impl Tokens {
    /// Queues messages to go behind the next DATA, or alone at `deadline`.
    pub(super) fn queue(&mut self, command: Command, bodies: Vec<Vec<u8>>, deadline: Instant) {
        self.waits_until = match self.unsent.is_empty() {
            true => Some(deadline),
            false => self.waits_until.map(|earlier| earlier.min(deadline)),
        };
        self.unsent.extend(bodies.into_iter().map(|body| (command, body)));
    }

    pub(super) fn note_data_sent(&mut self) {
        self.waits_until = None;
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.waits_until
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.waits_until.take_if(|deadline| *deadline <= now);
    }

    /// The command of the message that may go now.
    pub(super) fn ready(&self) -> Option<Command> {
        let (command, _) = self.unsent.front()?;
        self.waits_until.is_none().then_some(*command)
    }

    /// Takes the message that may go now.
    pub(super) fn next(&mut self) -> Option<TokenMessage> {
        self.ready()?;
        let (command, body) = self.unsent.pop_front()?;
        let counts_as_data = std::mem::replace(&mut self.has_sent, true);
        Some(TokenMessage { command, body, counts_as_data })
    }

    /// Notes a message from the peer, and returns whether it counts as DATA.
    pub(super) fn note_received(&mut self, command: Command) -> Result<bool, Violation> {
        // A reply to a request that has not left would be a cell with which to mark the circuit.
        if command == Command::Token2 && (!self.has_sent || self.waits_until.is_some()) {
            return Err(Violation::Unsolicited(command));
        }
        Ok(std::mem::replace(&mut self.has_received, true))
    }
}
