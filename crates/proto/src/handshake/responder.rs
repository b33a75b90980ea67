//! A relay's answer to CREATE_FAST and CREATE2, and what it makes of EXTEND2 (tor-spec, 5.1).

use std::sync::Arc;

use rand::CryptoRng;

use super::{
    Agreement, Features, Handshake, NTOR, NTOR_V3, Upgrade, extensions, fast, ntor, ntor_v3,
};
use crate::cell::{Cell, LinkCommand, PAYLOAD_LEN};
use crate::cipher::Suite;
use crate::flow::FlowParams;
use crate::violation::{parse, take_long};
use crate::{KemSecret, LinkSpecifiers, RelayIdentity, Violation, X25519Secret};

/// A relay's medium-term keys. Clients may know any of them.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct OnionKeys<'a> {
    pub ntor: &'a [X25519Secret],
    pub kem: &'a [Arc<KemSecret>],
}

/// Answers `create` as the relay with this identity.
pub fn answer_create(
    create: &Cell,
    identity: &RelayIdentity,
    onion_keys: OnionKeys<'_>,
    params: &FlowParams,
    rng: &mut impl CryptoRng,
) -> Result<(Agreement, Cell), Violation> {
    if create.command == LinkCommand::CREATE_FAST {
        let (material, reply) = fast::respond(&create.payload[..20], rng);
        return Ok((
            Agreement::tor1(Handshake::Fast, material),
            Cell::new(LinkCommand::CREATED_FAST, &reply),
        ));
    }
    let (kind, data) = parse("CREATE2", &create.payload, |r| Ok((r.take_u16()?, take_long(r)?)))?;
    // Both handshakes name the onion key just after the identity.
    let onion_key = |at: usize| {
        let named = |key: &&X25519Secret| data.get(at..at + 32) == Some(key.public());
        onion_keys.ntor.iter().find(named).ok_or(Violation::BadHandshake)
    };
    let (agreement, reply) = match (kind, identity.ed25519) {
        (NTOR, _) => {
            let (material, reply) = ntor::respond(&identity.rsa, onion_key(20)?, data, rng)?;
            (Agreement::tor1(Handshake::Ntor, material), reply)
        }
        (NTOR_V3, Some(ed25519)) => {
            let mut features = Features::Plain;
            let mut sendme_increment = None;
            let mut upgrade = None;
            let negotiate = |message: &[u8]| {
                let kem_key;
                (features, kem_key) = extensions::parse_request(message)?;
                sendme_increment = (features != Features::Plain).then(|| params.sendme_increment());
                let named = (!kem_key.is_empty()).then(|| {
                    let held = onion_keys.kem.iter().find(|held| held.public().id() == kem_key);
                    held.cloned().ok_or(Violation::BadHandshake)
                });
                upgrade = (features == Features::PostQuantum)
                    .then_some(Upgrade::Respond(named.transpose()?));
                Ok(extensions::encode_reply(sendme_increment, upgrade.is_some()))
            };
            let (material, reply) =
                ntor_v3::respond(&ed25519, onion_key(32)?, data, negotiate, rng)?;
            let suite = if features >= Features::Cgo { Suite::Cgo } else { Suite::Tor1 };
            (
                Agreement {
                    handshake: Handshake::NtorV3,
                    suite,
                    sendme_increment,
                    material,
                    upgrade,
                },
                reply,
            )
        }
        _ => return Err(Violation::Malformed("CREATE2")),
    };
    let body = [&(reply.len() as u16).to_be_bytes()[..], &reply].concat();
    Ok((agreement, Cell::new(LinkCommand::CREATED2, &body)))
}

/// The relay that EXTEND2 names, and the cell to send to it.
pub fn parse_extend(body: &[u8]) -> Result<(LinkSpecifiers, Cell), Violation> {
    let next = LinkSpecifiers::parse(body)?;
    let create = &body[next.as_bytes().len()..];
    let (kind, data) = parse("EXTEND2", create, |r| Ok((r.take_u16()?, take_long(r)?)))?;
    // Types 0 and 1 are TAP, which is gone, and CREATE_FAST, which a relay in between could read.
    if kind < NTOR || 4 + data.len() > PAYLOAD_LEN {
        return Err(Violation::Malformed("EXTEND2"));
    }
    Ok((next, Cell::new(LinkCommand::CREATE2, &create[..4 + data.len()])))
}

/// The body of the EXTENDED2 that carries the next relay's answer.
pub fn extended_body(created: &Cell) -> Result<&[u8], Violation> {
    if created.command != LinkCommand::CREATED2 {
        return Err(Violation::UnexpectedCell(created.command.0));
    }
    Ok(&created.payload[..2 + parse("CREATED2", &created.payload, take_long)?.len()])
}
