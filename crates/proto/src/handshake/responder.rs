//! A relay's answer to CREATE_FAST and CREATE2, and what it makes of EXTEND2 (tor-spec, 5.1).

use rand::CryptoRng;

use super::{Agreement, Features, Handshake, NTOR, NTOR_V3, extensions, fast, ntor, ntor_v3};
use crate::cell::{Cell, LinkCommand, PAYLOAD_LEN};
use crate::cipher::Suite;
use crate::flow::FlowParams;
use crate::violation::{parse, take_long};
use crate::{LinkSpecifiers, RelayIdentity, Violation, X25519Secret};

/// Answers `create` as the relay with this identity. Clients may know any of `onion_keys`.
pub fn answer_create(
    create: &Cell,
    identity: &RelayIdentity,
    onion_keys: &[X25519Secret],
    params: &FlowParams,
    rng: &mut impl CryptoRng,
) -> Result<(Agreement, Cell), Violation> {
    let agreement = |handshake, material| Agreement {
        handshake,
        suite: Suite::Tor1,
        sendme_increment: None,
        material,
    };
    if create.command == LinkCommand::CREATE_FAST {
        let (material, reply) = fast::respond(&create.payload[..20], rng);
        return Ok((
            agreement(Handshake::Fast, material),
            Cell::new(LinkCommand::CREATED_FAST, &reply),
        ));
    }
    let (kind, data) = parse("CREATE2", &create.payload, |r| Ok((r.take_u16()?, take_long(r)?)))?;
    // Both handshakes name the onion key just after the identity.
    let onion_key = |at: usize| {
        let named = |key: &&X25519Secret| data.get(at..at + 32) == Some(key.public());
        onion_keys.iter().find(named).ok_or(Violation::BadHandshake)
    };
    let (agreement, reply) = match (kind, identity.ed25519) {
        (NTOR, _) => {
            let (material, reply) = ntor::respond(&identity.rsa, onion_key(20)?, data, rng)?;
            (agreement(Handshake::Ntor, material), reply)
        }
        (NTOR_V3, Some(ed25519)) => {
            let (mut features, mut sendme_increment) = (Features::Plain, None);
            let negotiate = |message: &[u8]| {
                features = extensions::parse_request(message)?;
                sendme_increment = params.increment().filter(|_| features != Features::Plain);
                if features == Features::Cgo && sendme_increment.is_none() {
                    return Err(Violation::BadNegotiation);
                }
                Ok(extensions::encode_reply(sendme_increment))
            };
            let (material, reply) =
                ntor_v3::respond(&ed25519, onion_key(32)?, data, negotiate, rng)?;
            let suite = if features == Features::Cgo { Suite::Cgo } else { Suite::Tor1 };
            (Agreement { handshake: Handshake::NtorV3, suite, sendme_increment, material }, reply)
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
