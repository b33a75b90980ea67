//! The link handshake of the side that dialled
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::certs::{self, VerifiedChain};
use super::credentials::{METHOD, Transcript};
use super::{Credentials, negotiation};
use crate::cell::LinkCommand;
use crate::violation::parse;
use crate::{RelayIdentity, Violation};

/// The handshake that follows TLS, from the side that dialled.
pub struct Initiator {
    expected: Option<RelayIdentity>,
    address: IpAddr,
    tls_certificate: Vec<u8>,
    authentication: Option<Authentication>,
    transcript: Transcript,
    stage: Stage,
}

/// What a relay needs to prove who it is. A client stays anonymous.
pub struct Authentication {
    /// Its certificates and key.
    pub credentials: Arc<Credentials>,
    /// What TLS exported for [`Credentials::exporter_context`].
    pub tls_secret: [u8; 32],
    /// Fresh random bytes.
    pub nonce: [u8; 24],
}

#[derive(Clone, Copy)]
enum Stage {
    Versions,
    Certs { version: u16 },
    Netinfo { version: u16, peer: VerifiedChain, challenged: bool },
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
    /// Our address as the relay sees it, if it told.
    pub own_address: Option<IpAddr>,
    /// The bytes that complete the handshake, to be sent before any other.
    pub reply: Vec<u8>,
}

impl Initiator {
    /// The bytes to send first: a VERSIONS cell.
    pub const HELLO: [u8; 11] = negotiation::INITIATOR_VERSIONS;

    /// Expects the relay at `address`, which showed `tls_certificate`, to prove `expected`. With
    /// `None`, as for a bridge that is known only by its address, it may prove any identity.
    pub fn new(
        expected: impl Into<Option<RelayIdentity>>,
        address: IpAddr,
        tls_certificate: Vec<u8>,
    ) -> Self {
        let mut transcript = Transcript::new();
        transcript.initiator.update(&Self::HELLO);
        Self {
            expected: expected.into(),
            address,
            tls_certificate,
            authentication: None,
            transcript,
            stage: Stage::Versions,
        }
    }

    /// Makes this the handshake of a relay.
    pub fn authenticate(&mut self, authentication: Authentication) {
        self.authentication = Some(authentication);
    }

    /// Takes the handshake's whole cells off the front of `input`, and leaves the rest.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        now: SystemTime,
    ) -> Result<Option<Established>, Violation> {
        while let Some((frame, bytes)) =
            negotiation::take_frame(input, matches!(self.stage, Stage::Versions))
        {
            if !matches!(self.stage, Stage::Netinfo { challenged: true, .. }) {
                self.transcript.responder.update(bytes);
            }
            self.stage = match (self.stage, frame.command) {
                (stage, LinkCommand::VPADDING) => stage,
                (Stage::Versions, LinkCommand::VERSIONS) => {
                    Stage::Certs { version: negotiation::best_version(frame.body)? }
                }
                (Stage::Certs { version }, LinkCommand::CERTS) => {
                    let peer = certs::verify_responder(frame.body, &self.tls_certificate, now)?;
                    if self.expected.is_some_and(|it| !it.is_proven_by(&peer.identity)) {
                        return Err(Violation::WrongIdentity);
                    }
                    Stage::Netinfo { version, peer, challenged: false }
                }
                (
                    Stage::Netinfo { version, peer, challenged: false },
                    LinkCommand::AUTH_CHALLENGE,
                ) => Stage::Netinfo { version, peer, challenged: true },
                (Stage::Netinfo { version, peer, challenged }, LinkCommand::NETINFO)
                    if challenged || self.authentication.is_none() =>
                {
                    let seconds = parse("NETINFO cell", frame.body, |reader| reader.take_u32())?;
                    let peer_time = (seconds != 0)
                        .then(|| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()));
                    let reply = self.reply(&peer, now);
                    return Ok(Some(Established {
                        version,
                        identity: peer.identity,
                        peer_time,
                        own_address: negotiation::receivers_address(frame.body),
                        reply,
                    }));
                }
                (_, command) => return Err(Violation::UnexpectedCell(command.0)),
            };
        }
        Ok(None)
    }

    fn reply(&mut self, peer: &VerifiedChain, now: SystemTime) -> Vec<u8> {
        let mut out = Vec::new();
        let Some(Authentication { credentials, tls_secret, nonce }) = &self.authentication else {
            negotiation::write_netinfo(&mut out, self.address, None);
            return out;
        };
        negotiation::write(&mut out, LinkCommand::CERTS, &credentials.as_initiator);
        self.transcript.initiator.update(&out);
        let mut proof = self.transcript.authenticator(
            &credentials.auth_identity,
            &peer.auth_identity,
            &self.tls_certificate,
            tls_secret,
        );
        proof.extend(nonce);
        proof.extend(credentials.auth_key.sign(&proof).to_bytes());
        let body = [&METHOD[..], &(proof.len() as u16).to_be_bytes(), &proof].concat();
        negotiation::write(&mut out, LinkCommand::AUTHENTICATE, &body);
        negotiation::write_netinfo(&mut out, self.address, Some((now, &credentials.addresses)));
        out
    }
}
