//! The link handshake of a relay that was dialled
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use tor_llcrypto::pk::ed25519::{PublicKey, Signature};

use super::certs::{self, VerifiedChain};
use super::credentials::{METHOD, Transcript};
use super::{Credentials, negotiation};
use crate::cell::LinkCommand;
use crate::crypto::authenticate;
use crate::violation::{parse, take_long};
use crate::{RelayIdentity, Violation};

/// The handshake that follows TLS, from the side that was dialled.
pub struct Responder {
    credentials: Arc<Credentials>,
    peer: IpAddr,
    challenge: [u8; 32],
    transcript: Transcript,
    version: u16,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Versions,
    CertsOrNetinfo,
    Authenticate(VerifiedChain),
    Netinfo(RelayIdentity),
}

/// A link whose handshake is over.
#[derive(Debug, PartialEq, Eq)]
pub struct Accepted {
    /// The link protocol in use.
    pub version: u16,
    /// Who dialled, if it is a relay and proved it.
    pub identity: Option<RelayIdentity>,
}

impl Responder {
    /// Answers `peer`. `challenge` must be fresh random bytes.
    pub fn new(credentials: Arc<Credentials>, peer: IpAddr, challenge: [u8; 32]) -> Self {
        Self {
            credentials,
            peer,
            challenge,
            transcript: Transcript::new(),
            version: 0,
            stage: Stage::Versions,
        }
    }

    /// Takes the handshake's whole cells off the front of `input`, and appends answers to `out`.
    /// `export` gives the TLS secret for a context.
    pub fn receive(
        &mut self,
        input: &mut &[u8],
        out: &mut Vec<u8>,
        export: impl Fn(&[u8; 32]) -> Option<[u8; 32]>,
        now: SystemTime,
    ) -> Result<Option<Accepted>, Violation> {
        while let Some((frame, bytes)) =
            negotiation::take_frame(input, matches!(self.stage, Stage::Versions))
        {
            let accepted = |identity| Ok(Some(Accepted { version: self.version, identity }));
            self.stage = match (self.stage, frame.command) {
                (stage, LinkCommand::VPADDING) => stage,
                (Stage::Versions, LinkCommand::VERSIONS) => {
                    self.version = negotiation::best_version(frame.body)?;
                    self.greet(out, now);
                    Stage::CertsOrNetinfo
                }
                (Stage::CertsOrNetinfo, LinkCommand::NETINFO) => return accepted(None),
                (Stage::CertsOrNetinfo, LinkCommand::CERTS) => {
                    Stage::Authenticate(certs::verify_initiator(frame.body, now)?)
                }
                (Stage::Authenticate(peer), LinkCommand::AUTHENTICATE) => {
                    let tls_secret =
                        export(&peer.auth_identity.rsa_sha256).ok_or(Violation::BadHandshake)?;
                    self.check_proof(frame.body, &peer, &tls_secret)?;
                    Stage::Netinfo(peer.identity)
                }
                (Stage::Netinfo(identity), LinkCommand::NETINFO) => {
                    return accepted(Some(identity));
                }
                (_, command) => return Err(Violation::UnexpectedCell(command.0)),
            };
            self.transcript.initiator.update(bytes);
        }
        Ok(None)
    }

    fn greet(&mut self, out: &mut Vec<u8>, now: SystemTime) {
        let start = out.len();
        out.extend(negotiation::RESPONDER_VERSIONS);
        negotiation::write(out, LinkCommand::CERTS, &self.credentials.as_responder);
        negotiation::write(
            out,
            LinkCommand::AUTH_CHALLENGE,
            &[&self.challenge[..], &[0, 1], &METHOD].concat(),
        );
        self.transcript.responder.update(&out[start..]);
        negotiation::write_netinfo(out, self.peer, Some((now, &self.credentials.addresses)));
    }

    fn check_proof(
        &self,
        body: &[u8],
        peer: &VerifiedChain,
        tls_secret: &[u8; 32],
    ) -> Result<(), Violation> {
        let (method, proof) =
            parse("AUTHENTICATE", body, |r| Ok((r.extract::<[u8; 2]>()?, take_long(r)?)))?;
        let (signed, signature) =
            proof.split_last_chunk().filter(|_| method == METHOD).ok_or(Violation::BadHandshake)?;
        let Credentials { auth_identity, tls_certificate, .. } = &*self.credentials;
        let expected = self.transcript.authenticator(
            &peer.auth_identity,
            auth_identity,
            tls_certificate,
            tls_secret,
        );
        authenticate(&expected, signed.get(..expected.len()).unwrap_or_default())?;
        PublicKey::from_bytes(&peer.subject)
            .and_then(|key| key.verify(signed, &Signature::from_bytes(signature)))
            .map_err(|_| Violation::BadHandshake)
    }
}
