//! Relay messages: what the two ends of a hop say to each other
//! (<https://spec.torproject.org/tor-spec/relay-cells.html>).
//!
//! A message has one of two layouts in its cell: version 0 under tor1, and version 1 under CGO.

mod stream;

use std::num::NonZeroU16;

use rand::CryptoRng;

use crate::Violation;
use crate::cell::{PAYLOAD_LEN, Payload};
pub use crate::command::Command;
pub use stream::{Answer, Begin, EndReason, IpPreference};

/// Names a stream within its circuit.
pub type StreamId = NonZeroU16;

/// One relay message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// What it is.
    pub command: Command,
    /// The stream that it concerns, if any.
    pub stream: Option<StreamId>,
    /// Its contents.
    pub body: &'a [u8],
}

/// A layout of relay cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `command | recognised(2) | stream(2) | digest(4) | length(2) | body`
    V0,
    /// `tag(16) | command | length(2) | [stream(2)] | body`
    V1,
}

/// Where the fields of a header start in the cell.
struct Offsets {
    command: usize,
    stream: usize,
    length: usize,
}

impl Format {
    /// The zero bytes that separate a body from its random padding.
    pub(crate) const GAP: usize = 4;

    const fn offsets(self) -> Offsets {
        match self {
            Self::V0 => Offsets { command: 0, stream: 3, length: 9 },
            Self::V1 => Offsets { command: 16, stream: 19, length: 17 },
        }
    }

    fn has_stream_field(self, command: Command) -> bool {
        self == Self::V0 || command.names_a_stream()
    }

    const fn header_len(self, command: Command) -> usize {
        match self {
            Self::V0 => 11,
            Self::V1 if command.names_a_stream() => 21,
            Self::V1 => 19,
        }
    }

    /// The longest body that `command` can have.
    pub const fn capacity(self, command: Command) -> usize {
        PAYLOAD_LEN - self.header_len(command)
    }

    /// Lays out `message`, whose body must be within [`Self::capacity`].
    pub fn encode(self, message: Message<'_>, rng: &mut impl CryptoRng) -> Payload {
        let Message { command, stream, body } = message;
        let stream = stream.map_or(0, StreamId::get).to_be_bytes();
        let len = (body.len() as u16).to_be_bytes();
        let at = self.offsets();
        let mut cell = [0; PAYLOAD_LEN];
        cell[at.command] = command as u8;
        cell[at.length..][..2].copy_from_slice(&len);
        if self.has_stream_field(command) {
            cell[at.stream..][..2].copy_from_slice(&stream);
        }
        let (place, tail) = cell[self.header_len(command)..].split_at_mut(body.len());
        place.copy_from_slice(body);
        if let Some(padding) = tail.get_mut(Self::GAP..) {
            rng.fill_bytes(padding);
        }
        cell
    }

    /// Reads the message in a decrypted cell.
    pub fn decode(self, cell: &Payload) -> Result<Message<'_>, Violation> {
        let number = |at: usize| u16::from_be_bytes([cell[at], cell[at + 1]]);
        let at = self.offsets();
        let command =
            Command::from_byte(cell[at.command]).ok_or(Violation::Malformed("relay command"))?;
        let stream = if self.has_stream_field(command) { number(at.stream) } else { 0 };
        let stream = StreamId::new(stream);
        if stream.is_some() != command.names_a_stream() && command != Command::Sendme {
            return Err(Violation::Malformed("stream id"));
        }
        let body = cell[self.header_len(command)..].get(..number(at.length).into());
        Ok(Message { command, stream, body: body.ok_or(Violation::Malformed("relay length"))? })
    }
}
