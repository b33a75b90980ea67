//! The extensions that ask for congestion control, CGO and the post-quantum upgrade. They are the
//! same in ntor-v3 (<https://spec.torproject.org/tor-spec/create-created-cells.html>) and in
//! INTRODUCE1.

use tor_bytes::Reader;

use crate::Violation;
use crate::violation::{parse, take_short};

const CC_FIELD_REQUEST: u8 = 1;
const CC_FIELD_RESPONSE: u8 = 2;
pub(crate) const PROOF_OF_WORK: u8 = 2;
const SUBPROTOCOL_REQUEST: u8 = 3;
/// This type marks both the request for the upgrade and its acceptance. A request may name an
/// ML-KEM onion key.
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
    /// CGO with congestion control, and then the post-quantum upgrade.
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
            (self >= Self::CongestionControl).then_some((CC_FIELD_REQUEST, &[][..])),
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
        let congestion_control = find(extensions, CC_FIELD_REQUEST).is_some();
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
    extensions.iter().find_map(|&(found, body)| (found == kind).then_some(body))
}

/// Reads the extensions in an ntor-v3 message. An empty message has none.
fn parse_message(message: &[u8]) -> Result<Vec<(u8, &[u8])>, Violation> {
    if message.is_empty() { Ok(Vec::new()) } else { parse("ntor-v3 message", message, take_list) }
}

/// The result of [`Features::requested`] for a client's ntor-v3 message.
pub(super) fn parse_request(message: &[u8]) -> Result<(Features, &[u8]), Violation> {
    Features::requested(&parse_message(message)?)
}

/// What a relay grants in its ntor-v3 reply.
#[derive(Clone, Copy)]
pub(super) struct Granted {
    /// The cells between SENDMEs, if it grants congestion control.
    pub(super) sendme_increment: Option<u8>,
    /// Whether it accepts the post-quantum upgrade.
    pub(super) upgrades: bool,
}

impl Granted {
    pub(super) fn parse(message: &[u8]) -> Result<Self, Violation> {
        let list = parse_message(message)?;
        let sendme_increment = match find(&list, CC_FIELD_RESPONSE) {
            None => None,
            Some(&[increment]) => Some(increment),
            Some(_) => return Err(Violation::Malformed("ntor-v3 message")),
        };
        Ok(Self { sendme_increment, upgrades: find(&list, UPGRADE).is_some() })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut list = Vec::new();
        if let Some(increment) = &self.sendme_increment {
            list.push((CC_FIELD_RESPONSE, std::slice::from_ref(increment)));
        }
        if self.upgrades {
            list.push((UPGRADE, &[]));
        }
        encode_list(&list)
    }
}
