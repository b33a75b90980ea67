//! The extensions that ask for congestion control, CGO and the post-quantum upgrade, in ntor-v3
//! and in INTRODUCE1 alike.

use tor_bytes::Reader;

use crate::Violation;
use crate::violation::{parse, take_short};

const CONGESTION_REQUEST: u8 = 1;
const CONGESTION_REPLY: u8 = 2;
pub(crate) const PROOF_OF_WORK: u8 = 2;
const SUBPROTOCOL_REQUEST: u8 = 3;
/// Both the request and its acceptance. A request may name an ML-KEM onion key.
const UPGRADE: u8 = 224;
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
    /// That, and then the post-quantum upgrade.
    PostQuantum,
}

impl Features {
    /// The most that can be asked of a peer with these abilities.
    pub fn best(congestion_control: bool, cgo: bool, post_quantum: bool) -> Self {
        match (congestion_control, cgo, post_quantum) {
            (false, ..) => Self::Plain,
            (true, false, _) => Self::CongestionControl,
            (true, true, false) => Self::Cgo,
            (true, true, true) => Self::PostQuantum,
        }
    }

    /// The counted list of extensions that asks for this, perhaps with a proof of work. `kem_key`
    /// is empty, or the id of the key that the upgrade is to prove.
    pub(crate) fn encode(self, proof: Option<&[u8]>, kem_key: &[u8]) -> Vec<u8> {
        let list = [
            (self >= Self::CongestionControl).then_some((CONGESTION_REQUEST, &[][..])),
            proof.map(|proof| (PROOF_OF_WORK, proof)),
            (self >= Self::Cgo).then_some((SUBPROTOCOL_REQUEST, &CGO[..])),
            (self == Self::PostQuantum).then_some((UPGRADE, kem_key)),
        ];
        encode_list(&list.into_iter().flatten().collect::<Vec<_>>())
    }

    /// What `extensions` ask for, and the id of the ML-KEM onion key that they name, which may be
    /// empty. Unknown ones are ignored, but not an unknown demand.
    pub(crate) fn requested<'a>(
        extensions: &[(u8, &'a [u8])],
    ) -> Result<(Self, &'a [u8]), Violation> {
        let congestion_control = find(extensions, CONGESTION_REQUEST).is_some();
        let upgrade = find(extensions, UPGRADE);
        let cgo = match find(extensions, SUBPROTOCOL_REQUEST) {
            None | Some([]) if upgrade.is_none() => false,
            Some(demand) if demand == CGO && congestion_control => true,
            _ => return Err(Violation::BadNegotiation),
        };
        Ok((Self::best(congestion_control, cgo, upgrade.is_some()), upgrade.unwrap_or_default()))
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

/// An ntor-v3 message. An empty one has no extensions.
fn parse_message(message: &[u8]) -> Result<Vec<(u8, &[u8])>, Violation> {
    if message.is_empty() { Ok(Vec::new()) } else { parse("ntor-v3 message", message, take_list) }
}

/// The SENDME increment in a relay's ntor-v3 reply, if it granted congestion control, and whether
/// it accepted the upgrade.
pub(super) fn parse_reply(message: &[u8]) -> Result<(Option<u8>, bool), Violation> {
    let list = parse_message(message)?;
    let increment = match find(&list, CONGESTION_REPLY) {
        None => None,
        Some(&[increment]) => Some(increment),
        Some(_) => return Err(Violation::Malformed("ntor-v3 message")),
    };
    Ok((increment, find(&list, UPGRADE).is_some()))
}

/// [`Features::requested`] by a client's ntor-v3 message.
pub(super) fn parse_request(message: &[u8]) -> Result<(Features, &[u8]), Violation> {
    Features::requested(&parse_message(message)?)
}

pub(super) fn encode_reply(sendme_increment: Option<u8>, upgrades: bool) -> Vec<u8> {
    let increment = sendme_increment.as_slice();
    let list = [
        sendme_increment.map(|_| (CONGESTION_REPLY, increment)),
        upgrades.then_some((UPGRADE, &[][..])),
    ];
    encode_list(&list.into_iter().flatten().collect::<Vec<_>>())
}
