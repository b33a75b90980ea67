//! What a peer can do wrong, and the reading of its messages, which turns every parsing error into
//! such a violation.

use tor_bytes::Reader;

use crate::command::Command;

/// A breach of the protocol. It ends the link or circuit on which it happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Violation {
    /// The named structure does not parse.
    #[error("the peer sent a malformed {0}")]
    Malformed(&'static str),
    /// A link cell that has no place here.
    #[error("the peer sent link command {0} out of turn")]
    UnexpectedCell(u8),
    /// A relay message that nothing asked for. Such cells can mark a circuit for an observer.
    #[error("the peer sent an unsolicited {0:?} message")]
    Unsolicited(Command),
    /// No hop recognised a relay cell.
    #[error("a cell was altered on its way")]
    Unrecognised,
    /// The peer speaks neither link protocol 4 nor 5.
    #[error("the relay supports no link protocol that we do")]
    NoCommonVersion,
    /// The named certificate is missing or does not verify.
    #[error("the relay's {0} certificate is missing or invalid")]
    BadCertificate(&'static str),
    /// A certificate is out of date.
    #[error("the relay's certificate has expired; check this computer's clock")]
    ExpiredCertificate,
    /// The relay proved an identity other than the one that was dialled.
    #[error("the relay has a different identity than expected")]
    WrongIdentity,
    /// A handshake did not prove knowledge of the expected key.
    #[error("the peer's handshake is not authentic")]
    BadHandshake,
    /// The peer answered with options other than those asked for.
    #[error("the peer negotiated options that we cannot accept")]
    BadNegotiation,
    /// A SENDME came too early or named the wrong cell.
    #[error("the peer acknowledged data that it had not received")]
    BadSendme,
    /// The peer sent more than flow control allows.
    #[error("the peer ignored flow control")]
    Overflow,
}

/// Runs `read` over `bytes`, and blames the structure called `what` if it fails.
pub(crate) fn parse<'a, T>(
    what: &'static str,
    bytes: &'a [u8],
    read: impl FnOnce(&mut Reader<'a>) -> tor_bytes::Result<T>,
) -> Result<T, Violation> {
    read(&mut Reader::from_slice(bytes)).map_err(|_| Violation::Malformed(what))
}

/// Reads a field that follows its one-byte length.
pub(crate) fn take_short<'a>(reader: &mut Reader<'a>) -> tor_bytes::Result<&'a [u8]> {
    let len = reader.take_u8()?;
    reader.take(len.into())
}

/// Reads a field that follows its two-byte length.
pub(crate) fn take_long<'a>(reader: &mut Reader<'a>) -> tor_bytes::Result<&'a [u8]> {
    let len = reader.take_u16()?;
    reader.take(len.into())
}
