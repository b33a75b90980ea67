//! The extensions that ask for congestion control and CGO, in ntor-v3 and in INTRODUCE1 alike.

use tor_bytes::Reader;

use crate::Violation;
use crate::violation::{parse, take_short};

const CONGESTION_REQUEST: u8 = 1;
const CONGESTION_REPLY: u8 = 2;
pub(crate) const PROOF_OF_WORK: u8 = 2;
const SUBPROTOCOL_REQUEST: u8 = 3;
/// `Relay=6`, the only subprotocol that may be demanded.
const CGO: [u8; 2] = [2, 6];

/// What an initiator asks of a hop. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Features {
    /// tor1 with fixed windows.
    Plain,
    /// tor1 with congestion control.
    CongestionControl,
    /// CGO with congestion control.
    Cgo,
}

impl Features {
    /// The most that can be asked of a peer with these abilities.
    pub fn best(congestion_control: bool, cgo: bool) -> Self {
        match (congestion_control, cgo) {
            (false, _) => Self::Plain,
            (true, false) => Self::CongestionControl,
            (true, true) => Self::Cgo,
        }
    }

    /// The counted list of extensions that asks for this, and carries the `others`.
    pub(crate) fn encode<'a>(self, others: impl IntoIterator<Item = (u8, &'a [u8])>) -> Vec<u8> {
        let mut list = Vec::from_iter(others);
        list.extend((self >= Self::CongestionControl).then_some((CONGESTION_REQUEST, &[][..])));
        list.extend((self == Self::Cgo).then_some((SUBPROTOCOL_REQUEST, &CGO[..])));
        list.sort_unstable();
        encode_list(&list)
    }

    /// What `extensions` ask for. Unknown ones are ignored, but not an unknown demand.
    pub(crate) fn requested(extensions: &[(u8, &[u8])]) -> Result<Self, Violation> {
        let congestion_control = find(extensions, CONGESTION_REQUEST).is_some();
        match find(extensions, SUBPROTOCOL_REQUEST) {
            None | Some([]) => Ok(Self::best(congestion_control, false)),
            Some(demand) if demand == CGO && congestion_control => Ok(Self::Cgo),
            Some(_) => Err(Violation::BadNegotiation),
        }
    }
}

/// Writes a counted list of `type | length | body`. No body may be over 255 bytes.
pub(crate) fn encode_list(extensions: &[(u8, &[u8])]) -> Vec<u8> {
    let mut list = vec![extensions.len() as u8];
    for (kind, body) in extensions {
        list.extend([*kind, body.len() as u8]);
        list.extend(*body);
    }
    list
}

/// Reads a counted list of `type | length | body`.
pub(crate) fn take_list<'a>(reader: &mut Reader<'a>) -> tor_bytes::Result<Vec<(u8, &'a [u8])>> {
    (0..reader.take_u8()?).map(|_| Ok((reader.take_u8()?, take_short(reader)?))).collect()
}

pub(crate) fn find<'a>(extensions: &[(u8, &'a [u8])], kind: u8) -> Option<&'a [u8]> {
    extensions.iter().find(|extension| extension.0 == kind).map(|extension| extension.1)
}

/// The SENDME increment in a relay's ntor-v3 reply, if it granted congestion control.
pub(super) fn parse_reply(message: &[u8]) -> Result<Option<u8>, Violation> {
    if message.is_empty() {
        return Ok(None);
    }
    match find(&parse("ntor-v3 reply", message, take_list)?, CONGESTION_REPLY) {
        None => Ok(None),
        Some(&[increment]) => Ok(Some(increment)),
        Some(_) => Err(Violation::Malformed("ntor-v3 reply")),
    }
}

/// What a client's ntor-v3 message asks for.
pub(super) fn parse_request(message: &[u8]) -> Result<Features, Violation> {
    if message.is_empty() {
        return Ok(Features::Plain);
    }
    Features::requested(&parse("ntor-v3 request", message, take_list)?)
}

pub(super) fn encode_reply(sendme_increment: Option<u8>) -> Vec<u8> {
    sendme_increment.map_or(vec![0], |cells| vec![1, CONGESTION_REPLY, 1, cells])
}
