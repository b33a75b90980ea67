//! The link handshake of a client, which does not identify itself (tor-spec, section 4).

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use super::certs;
use crate::cell::{Frame, LinkCommand};
use crate::violation::parse;
use crate::{RelayIdentity, Violation};

const VERSIONS: [u16; 2] = [4, 5];

/// The handshake that follows TLS, from the side that dialled.
pub struct Initiator {
    expected: RelayIdentity,
    address: IpAddr,
    tls_certificate: Vec<u8>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Versions,
    Certs { version: u16 },
    Challenge { version: u16, identity: RelayIdentity },
    Netinfo { version: u16, identity: RelayIdentity },
}

/// A link whose peer has proven its identity.
#[derive(Debug)]
pub struct Established {
    /// The link protocol in use.
    pub version: u16,
    /// The identities that the relay proved.
    pub identity: RelayIdentity,
    /// What the relay's clock read, if it told.
    pub peer_time: Option<SystemTime>,
    /// The bytes that complete the handshake, to be sent before any other.
    pub reply: Vec<u8>,
}

impl Initiator {
    /// The bytes to send first: a VERSIONS cell.
    pub const HELLO: [u8; 9] = [0, 0, 7, 0, 4, 0, VERSIONS[0] as u8, 0, VERSIONS[1] as u8];

    /// Expects the relay at `address`, which showed `tls_certificate`, to prove `expected`.
    pub fn new(expected: RelayIdentity, address: IpAddr, tls_certificate: Vec<u8>) -> Self {
        Self { expected, address, tls_certificate, stage: Stage::Versions }
    }

    /// Takes the handshake's whole cells off the front of `input`, and leaves the rest.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        now: SystemTime,
    ) -> Result<Option<Established>, Violation> {
        loop {
            let split = match self.stage {
                Stage::Versions => Frame::split_first(input),
                _ => Frame::split(input),
            };
            let Some((frame, rest)) = split else { return Ok(None) };
            *input = rest;
            self.stage = match (self.stage, frame.command) {
                (stage, LinkCommand::VPADDING) => stage,
                (Stage::Versions, LinkCommand::VERSIONS) => {
                    Stage::Certs { version: best_version(frame.body)? }
                }
                (Stage::Certs { version }, LinkCommand::CERTS) => {
                    let identity = certs::verify_responder(frame.body, &self.tls_certificate, now)?;
                    if !self.expected.is_proven_by(&identity) {
                        return Err(Violation::WrongIdentity);
                    }
                    Stage::Challenge { version, identity }
                }
                (Stage::Challenge { version, identity }, LinkCommand::AUTH_CHALLENGE) => {
                    Stage::Netinfo { version, identity }
                }
                (
                    Stage::Challenge { version, identity } | Stage::Netinfo { version, identity },
                    LinkCommand::NETINFO,
                ) => {
                    let seconds = parse("NETINFO cell", frame.body, |reader| reader.take_u32())?;
                    let peer_time = (seconds != 0)
                        .then(|| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()));
                    let reply = self.netinfo();
                    return Ok(Some(Established { version, identity, peer_time, reply }));
                }
                (_, command) => return Err(Violation::UnexpectedCell(command.0)),
            };
        }
    }

    /// A client's NETINFO gives neither its time nor its address: both would identify it.
    fn netinfo(&self) -> Vec<u8> {
        let address = match self.address {
            IpAddr::V4(ip) => [&[4, 4][..], &ip.octets()].concat(),
            IpAddr::V6(ip) => [&[6, 16][..], &ip.octets()].concat(),
        };
        let body = [&[0; 4][..], &address, &[0]].concat();
        let mut cell = Vec::new();
        Frame { circuit: 0, command: LinkCommand::NETINFO, body: &body }.write(&mut cell);
        cell
    }
}

fn best_version(offered: &[u8]) -> Result<u16, Violation> {
    let (versions, []) = offered.as_chunks() else {
        return Err(Violation::Malformed("VERSIONS cell"));
    };
    let versions = versions.iter().map(|&bytes| u16::from_be_bytes(bytes));
    versions.filter(|version| VERSIONS.contains(version)).max().ok_or(Violation::NoCommonVersion)
}
