//! The two layouts of a message in a relay cell: version 0 under tor1, and version 1 under CGO.

use std::num::NonZeroU16;

use rand::CryptoRng;

use crate::Violation;
use crate::cell::{PAYLOAD_LEN, Payload};

/// Names a stream within its circuit.
pub type StreamId = NonZeroU16;

/// The relay commands that we know. Any other ends the circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Command {
    Begin = 1,
    Data = 2,
    End = 3,
    Connected = 4,
    Sendme = 5,
    Truncated = 9,
    Drop = 10,
    Resolve = 11,
    Resolved = 12,
    BeginDir = 13,
    Extend2 = 14,
    Extended2 = 15,
    EstablishIntro = 32,
    EstablishRendezvous = 33,
    Introduce1 = 34,
    Introduce2 = 35,
    Rendezvous1 = 36,
    Rendezvous2 = 37,
    IntroEstablished = 38,
    RendezvousEstablished = 39,
    IntroduceAck = 40,
    PaddingNegotiate = 41,
    PaddingNegotiated = 42,
    Xoff = 43,
    Xon = 44,
    KemKey = 224,
    KemCiphertext = 225,
    Token1 = 226,
    Token2 = 227,
    Upgrade = 228,
}

impl Command {
    fn from_byte(byte: u8) -> Option<Self> {
        use Command::*;
        #[rustfmt::skip]
        const ALL: [Command; 30] = [
            Data, Sendme, Begin, End, Connected, Truncated, Drop, Resolve, Resolved, BeginDir,
            Extend2, Extended2, EstablishIntro, EstablishRendezvous, Introduce1, Introduce2,
            Rendezvous1, Rendezvous2, IntroEstablished, RendezvousEstablished, IntroduceAck,
            PaddingNegotiate, PaddingNegotiated, Xoff, Xon, KemKey, KemCiphertext, Token1, Token2,
            Upgrade,
        ];
        ALL.into_iter().find(|&command| command as u8 == byte)
    }

    /// Whether the command always concerns a stream. SENDME does only sometimes, in version 0.
    const fn names_a_stream(self) -> bool {
        use Command::*;
        matches!(self, Begin | Data | End | Connected | Resolve | Resolved | BeginDir | Xoff | Xon)
    }
}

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

impl Format {
    /// The zero bytes that separate a body from its random padding.
    pub(crate) const GAP: usize = 4;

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
        let mut cell = [0; PAYLOAD_LEN];
        match self {
            Self::V0 => {
                cell[0] = command as u8;
                cell[3..5].copy_from_slice(&stream);
                cell[9..11].copy_from_slice(&len);
            }
            Self::V1 => {
                cell[16] = command as u8;
                cell[17..19].copy_from_slice(&len);
                if command.names_a_stream() {
                    cell[19..21].copy_from_slice(&stream);
                }
            }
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
        let (command_at, stream_at, len_at) = match self {
            Self::V0 => (0, 3, 9),
            Self::V1 => (16, 19, 17),
        };
        let command =
            Command::from_byte(cell[command_at]).ok_or(Violation::Malformed("relay command"))?;
        let has_field = self == Self::V0 || command.names_a_stream();
        let stream = StreamId::new(if has_field { number(stream_at) } else { 0 });
        if stream.is_some() != command.names_a_stream() && command != Command::Sendme {
            return Err(Violation::Malformed("stream id"));
        }
        let body = cell[self.header_len(command)..].get(..number(len_at).into());
        Ok(Message { command, stream, body: body.ok_or(Violation::Malformed("relay length"))? })
    }
}
