//! A relay's answer to CREATE_FAST and CREATE2, and how it reads EXTEND2
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).

use std::sync::Arc;

use rand::CryptoRng;

use super::extensions::{self, Granted};
use super::{Agreement, Features, Handshake, NTOR, NTOR_V3, Upgrade, fast, ntor, ntor_v3};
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
            answer_ntor_v3(data, &ed25519, onion_key(32)?, onion_keys.kem, params, rng)?
        }
        _ => return Err(Violation::Malformed("CREATE2")),
    };
    let body = [&(reply.len() as u16).to_be_bytes()[..], &reply].concat();
    Ok((agreement, Cell::new(LinkCommand::CREATED2, &body)))
}

/// Grants all that the request asks for, and returns the handshake's reply with the agreement.
fn answer_ntor_v3(
    request: &[u8],
    identity: &[u8; 32],
    onion_key: &X25519Secret,
    kem_keys: &[Arc<KemSecret>],
    params: &FlowParams,
    rng: &mut impl CryptoRng,
) -> Result<(Agreement, Vec<u8>), Violation> {
    let mut suite = Suite::Tor1;
    let mut sendme_increment = None;
    let mut upgrade = None;
    let negotiate = |message: &[u8]| {
        let (features, kem_key_id) = extensions::parse_request(message)?;
        if features >= Features::CongestionControl {
            sendme_increment = Some(params.sendme_increment());
        }
        if features >= Features::Cgo {
            suite = Suite::Cgo;
        }
        if features == Features::PostQuantum {
            upgrade = Some(Upgrade::Respond(find_kem_key(kem_keys, kem_key_id)?));
        }
        Ok(Granted { sendme_increment, upgrades: upgrade.is_some() }.encode())
    };
    let (material, reply) = ntor_v3::respond(identity, onion_key, request, negotiate, rng)?;
    let handshake = Handshake::NtorV3;
    Ok((Agreement { handshake, suite, sendme_increment, material, upgrade }, reply))
}

/// The ML-KEM onion key that a request names. An empty `id` names none, and an unknown one fails.
fn find_kem_key(keys: &[Arc<KemSecret>], id: &[u8]) -> Result<Option<Arc<KemSecret>>, Violation> {
    if id.is_empty() {
        return Ok(None);
    }
    let key = keys.iter().find(|key| key.public().id() == id).ok_or(Violation::BadHandshake)?;
    Ok(Some(key.clone()))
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
