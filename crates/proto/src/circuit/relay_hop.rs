//! A relay's part in someone else's circuit: one layer of its cipher
//! (<https://spec.torproject.org/tor-spec/routing-relay-cells.html>).

use std::sync::Arc;
use std::time::Instant;

use rand::CryptoRng;

use super::edge::Edge;
use super::streams::Accepts;
use super::{Event, Streams, UsageError};
use crate::Violation;
use crate::cell::{Cell, LinkCommand};
use crate::cipher::{HopKeys, SendmeTag, Side, Suite};
use crate::flow::FlowParams;
use crate::handshake::{Agreement, RelayUpgrade};
use crate::relay::{Command, Message, StreamId};

/// Only RELAY_EARLY can extend a circuit, so this bounds its length. An endless circuit would
/// multiply an attacker's bandwidth.
const MAX_EARLY_CELLS: u8 = 8;

/// What a cell for this hop turned out to be.
#[derive(Debug, PartialEq, Eq)]
pub enum Inbound<'a> {
    /// It concerned a stream, or was padding.
    Handled,
    /// It opened a stream to our directory.
    DirectoryStream(StreamId),
    /// It is a request to the relay itself.
    Request(Command, &'a [u8]),
}

/// One hop of a circuit, at the relay.
pub struct RelayHop {
    suite: Suite,
    keys: HopKeys,
    relay_upgrade: Option<Box<RelayUpgrade>>,
    early_cells: u8,
    params: Arc<FlowParams>,
    sendme_increment: Option<u8>,
    /// The end of the streams to our directory. It is made on first use, because most circuits only
    /// pass through.
    edge: Option<Box<Edge>>,
}

impl RelayHop {
    /// The hop that a handshake agreed on.
    pub fn new(agreement: &Agreement, params: Arc<FlowParams>) -> Self {
        let Agreement { suite, sendme_increment, ref material, .. } = *agreement;
        let keys = HopKeys::new(suite, Side::Responder, material);
        let relay_upgrade = RelayUpgrade::start(agreement);
        Self { suite, keys, relay_upgrade, early_cells: 0, params, sendme_increment, edge: None }
    }

    /// The cells that go right behind CREATED2: the fresh key of an upgrade, or none.
    pub fn greeting(&mut self, rng: &mut impl CryptoRng) -> Vec<Cell> {
        let key = self.relay_upgrade.as_ref().map(|upgrading| upgrading.key()).unwrap_or_default();
        let messages =
            key.iter().map(|body| Message { command: Command::KemKey, stream: None, body });
        messages.map(|message| seal(self.suite, &mut self.keys, message, rng).0).collect()
    }

    /// Whether it still waits for the origin's part of an upgrade.
    pub fn is_upgrading(&self) -> bool {
        self.relay_upgrade.is_some()
    }

    /// The secret that binds ESTABLISH_INTRO to this hop.
    pub fn binding(&self) -> &[u8; 20] {
        &self.keys.binding
    }

    /// The directory streams, once there has been one.
    pub fn streams(&mut self) -> Option<&mut Streams> {
        self.edge.as_mut().map(|edge| &mut edge.streams)
    }

    /// Takes in cells from the origin's side, up to the first that is for us. Returns how many
    /// came before that one: they have lost our layer, and are for a later hop. After an error the
    /// circuit must be destroyed.
    pub fn receive<'a>(
        &mut self,
        cells: &'a mut [Cell],
        now: Instant,
    ) -> Result<(usize, Option<Inbound<'a>>), Violation> {
        let ours = self.keys.receiver.receive_until_recognised(cells);
        for cell in &cells[..ours.map_or(cells.len(), |(index, _)| index + 1)] {
            match cell.command {
                LinkCommand::RELAY => {}
                LinkCommand::RELAY_EARLY if self.early_cells < MAX_EARLY_CELLS => {
                    self.early_cells += 1
                }
                other => return Err(Violation::UnexpectedCell(other.0)),
            }
        }
        match ours {
            Some((index, tag)) => Ok((index, Some(self.interpret(&cells[index], tag, now)?))),
            None => Ok((cells.len(), None)),
        }
    }

    fn interpret<'a>(
        &mut self,
        cell: &'a Cell,
        tag: SendmeTag,
        now: Instant,
    ) -> Result<Inbound<'a>, Violation> {
        let message = self.suite.format().decode(&cell.payload)?;
        if let Some(upgrading) = &mut self.relay_upgrade {
            if let Some(upgraded) = upgrading.receive(message.command, message.body)? {
                self.suite = Suite::Cgo256;
                self.relay_upgrade = None;
                self.keys = HopKeys::new(self.suite, Side::Responder, &upgraded.material);
            }
            return Ok(Inbound::Handled);
        }
        if Edge::handles(&message) {
            let new = || {
                Box::new(Edge::new(&self.params, self.sendme_increment, false, Accepts::Directory))
            };
            return Ok(match self.edge.get_or_insert_with(new).receive(message, tag, now)? {
                Some(Event::StreamRequested(stream, _)) => Inbound::DirectoryStream(stream),
                _ => Inbound::Handled,
            });
        }
        match message.command {
            Command::Drop => Ok(Inbound::Handled),
            Command::Extend2 if cell.command != LinkCommand::RELAY_EARLY => {
                Err(Violation::Unsolicited(Command::Extend2))
            }
            command => Ok(Inbound::Request(command, message.body)),
        }
    }

    /// Adds our layer to cells on their way to the origin.
    pub fn pass_back(&mut self, cells: &mut [Cell]) -> Result<(), Violation> {
        // RELAY_EARLY towards the origin has been used to mark circuits.
        if let Some(cell) = cells.iter().find(|cell| cell.command != LinkCommand::RELAY) {
            return Err(Violation::UnexpectedCell(cell.command.0));
        }
        self.keys.sender.pass_all(cells, std::convert::identity);
        Ok(())
    }

    /// Seals a message of our own for the origin.
    pub fn originate(
        &mut self,
        command: Command,
        body: &[u8],
        rng: &mut impl CryptoRng,
    ) -> Result<Cell, UsageError> {
        if body.len() > self.suite.format().capacity(command) {
            return Err(UsageError::TooLong);
        }
        Ok(seal(self.suite, &mut self.keys, Message { command, stream: None, body }, rng).0)
    }

    /// The next cell of the directory streams, if any may be sent.
    pub fn poll_transmit(&mut self, now: Instant, rng: &mut impl CryptoRng) -> Option<Cell> {
        let suite = self.suite;
        let keys = &mut self.keys;
        self.edge
            .as_mut()?
            .poll_transmit(suite.format(), now, |message| seal(suite, keys, message, rng))
    }
}

fn seal(
    suite: Suite,
    keys: &mut HopKeys,
    message: Message<'_>,
    rng: &mut impl CryptoRng,
) -> (Cell, SendmeTag) {
    let mut cell =
        Cell { command: LinkCommand::RELAY, payload: suite.format().encode(message, rng) };
    let tag = keys.sender.originate(&mut cell);
    (cell, tag)
}
