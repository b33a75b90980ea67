//! Fuzzing harnesses for both sides of the link handshake. The input is a script for the peer, who
//! has a relay's keys and signs whatever it is told to.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tearless_fuzz::{Harness, Input, chunk};
use tor_cert::{CertType, CertifiedKey};
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};
use tor_llcrypto::pk::rsa;

use super::credentials::{METHOD, Transcript, sha256};
use super::*;
use crate::cell::{Frame, LinkCommand, PAYLOAD_LEN};
use crate::fuzz::fixtures::{rng, today};
use crate::{RelayIdentity, Violation};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const TLS_CERTIFICATE: &[u8] = b"certificate";
const TLS_SECRET: [u8; 32] = [1; 32];

/// The one relay, whose keys serve both ends of the link.
struct Relay {
    identity: RelayIdentity,
    identity_key: ExpandedKeypair,
    signing_key: Keypair,
    credentials: Arc<Credentials>,
}

static RELAY: LazyLock<Relay> = LazyLock::new(|| {
    let rng = &mut rng();
    let life = today()..today() + Duration::from_secs(3600);
    let rsa = rsa::KeyPair::generate(rng).unwrap();
    let identity_key = ExpandedKeypair::from(&Keypair::generate(rng));
    let credentials =
        Credentials::new(&rsa, &identity_key, vec![ADDRESS], TLS_CERTIFICATE.into(), life, rng);
    let identity = RelayIdentity {
        rsa: rsa.to_public_key().to_rsa_identity().to_bytes(),
        ed25519: Some(identity_key.public().to_bytes()),
    };
    let signing_key = Keypair::generate(rng);
    let credentials = credentials.unwrap().into();
    Relay { identity, identity_key, signing_key, credentials }
});

#[derive(Clone, Copy)]
enum Step {
    Bytes,
    /// Any command and body, under a circuit id of two bytes or of four.
    EarlyCell,
    Cell,
    SoundCerts,
    /// Entries of the script's choosing.
    Certs,
    /// The right proof under a mask, and then well signed.
    Authenticate,
}

#[derive(Clone, Copy)]
enum Entry {
    Bytes,
    SignedByIdentity,
    SignedBySigningKey,
    /// The relay's own certificate of that kind, under a mask.
    Sound,
}

/// The bytes that the peer sends, and whether they hold a proof that is right.
fn perform(mut script: Input<'_>, sound_certs: &[u8]) -> (Vec<u8>, bool) {
    use Step::*;
    let mut out = Vec::new();
    let mut has_proof = false;
    for _ in 0..16 {
        match script.pick(&[Bytes, EarlyCell, Cell, SoundCerts, Certs, Authenticate]) {
            Bytes => out.extend(script.chunk()),
            step @ (EarlyCell | Cell) => {
                let command = LinkCommand(script.u8());
                let body = script.chunk();
                let mut cell = Vec::new();
                negotiation::write(&mut cell, command, &body[..body.len().min(PAYLOAD_LEN)]);
                out.extend(&cell[if matches!(step, EarlyCell) { 2 } else { 0 }..]);
            }
            SoundCerts => negotiation::write(&mut out, LinkCommand::CERTS, sound_certs),
            Certs => {
                negotiation::write(&mut out, LinkCommand::CERTS, &certs(&mut script, sound_certs))
            }
            Authenticate => {
                let method = script.array::<2>();
                let right = authenticator(&out);
                let mut proof = masked(&[&right[..], &[0; 24]].concat(), script.chunk());
                proof.truncate(proof.len().saturating_sub(script.u8().into()));
                has_proof |= proof.starts_with(&right);
                proof.extend(RELAY.credentials.auth_key.sign(&proof).to_bytes());
                let body = [&method[..], &chunk(proof)].concat();
                negotiation::write(&mut out, LinkCommand::AUTHENTICATE, &body);
            }
        }
    }
    (out, has_proof)
}

fn certs(script: &mut Input<'_>, sound_certs: &[u8]) -> Vec<u8> {
    use Entry::*;
    let mut body = vec![script.u8()];
    for _ in 0..body[0].min(6) {
        let kind = script.u8();
        let bytes = script.chunk();
        let entry = match script.pick(&[Bytes, SignedByIdentity, SignedBySigningKey, Sound]) {
            Bytes => bytes.to_vec(),
            SignedByIdentity => [bytes, &RELAY.identity_key.sign(bytes).to_bytes()].concat(),
            SignedBySigningKey => [bytes, &RELAY.signing_key.sign(bytes).to_bytes()].concat(),
            Sound => {
                let mut list = Input(&sound_certs[1..]);
                let found = (0..4).map(|_| (list.u8(), list.chunk())).find(|it| it.0 == kind);
                masked(found.unwrap_or_default().1, bytes)
            }
        };
        body.extend([vec![kind], chunk(entry)].concat());
    }
    body
}

fn masked(bytes: &[u8], mask: &[u8]) -> Vec<u8> {
    let mask = mask.iter().chain(std::iter::repeat(&0));
    bytes.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
}

fn responder() -> Responder {
    Responder::new(RELAY.credentials.clone(), ADDRESS, [2; 32])
}

fn authenticator(sent: &[u8]) -> Vec<u8> {
    let mut greeting = Vec::new();
    let mut transcript = Transcript::new();
    responder().receive(&mut &Initiator::HELLO[..], &mut greeting, |_| None, today()).unwrap();
    transcript.initiator.update(sent);
    transcript.responder.update(&greeting[..greeting.len() - 5 - PAYLOAD_LEN]);
    let identity = &RELAY.credentials.auth_identity;
    transcript.authenticator(identity, identity, TLS_CERTIFICATE, &TLS_SECRET)
}

/// Offers `bytes` to `receive`, `step` more each time. Returns the outcome with what it has left.
fn feed<T>(
    bytes: &[u8],
    step: usize,
    mut receive: impl FnMut(&mut &[u8]) -> Result<Option<T>, Violation>,
) -> Result<(Option<T>, usize), Violation> {
    let mut taken = 0;
    let mut arrived = 0;
    while arrived < bytes.len() {
        arrived = bytes.len().min(arrived.saturating_add(step));
        let mut rest = &bytes[taken..arrived];
        let outcome = receive(&mut rest)?;
        taken = arrived - rest.len();
        if outcome.is_some() {
            return Ok((outcome, taken));
        }
    }
    Ok((None, taken))
}

pub(crate) const INITIATOR: Harness = Harness {
    check: |mut input| {
        let [is_relay, expects_another] = input.flags();
        let step = usize::from(input.u8()) + 1;
        let (bytes, _) = perform(input, &RELAY.credentials.as_responder);
        let rsa = if expects_another { [0; 20] } else { RELAY.identity.rsa };
        let [whole, pieces] = [usize::MAX, step].map(|step| {
            let expected = RelayIdentity { rsa, ed25519: None };
            let mut initiator = Initiator::new(expected, ADDRESS, TLS_CERTIFICATE.into());
            if is_relay {
                let credentials = RELAY.credentials.clone();
                let tls_secret = TLS_SECRET;
                initiator.authenticate(Authentication { credentials, tls_secret, nonce: [3; 24] });
            }
            feed(&bytes, step, |rest| {
                let link = initiator.receive(rest, today())?;
                Ok(link.map(|link| (link.version, link.identity, link.reply)))
            })
        });
        assert_eq!(whole, pieces);
        if let Ok((Some((version, identity, reply)), _)) = whole {
            assert!(!expects_another && identity == RELAY.identity && matches!(version, 4 | 5));
            let first = Frame::split(&reply).unwrap().0.command;
            assert_eq!(first, if is_relay { LinkCommand::CERTS } else { LinkCommand::NETINFO });
        }
    },
    seeds: || {
        let tls = CertifiedKey::X509Sha256Digest(sha256(TLS_CERTIFICATE));
        let challenge = cell(Step::Cell, LinkCommand::AUTH_CHALLENGE, &[0; 4]);
        let scripts = scripts(CertType::SIGNING_V_TLS_CERT, tls, &challenge);
        scripts
            .iter()
            .flat_map(|script| [0, 1].map(|it| [&[it, 9], &script[..]].concat()))
            .collect()
    },
};

pub(crate) const RESPONDER: Harness = Harness {
    check: |mut input| {
        let step = usize::from(input.u8()) + 1;
        let (bytes, has_proof) = perform(input, &RELAY.credentials.as_initiator);
        let [whole, pieces] = [usize::MAX, step].map(|step| {
            let mut responder = responder();
            let mut out = Vec::new();
            let export = |_: &_| Some(TLS_SECRET);
            (feed(&bytes, step, |rest| responder.receive(rest, &mut out, export, today())), out)
        });
        assert_eq!(whole, pieces);
        assert!(whole.1.len() < 2048, "it greeted twice");
        if let Ok((Some(Accepted { identity: Some(identity), .. }), _)) = whole.0 {
            assert!(has_proof && identity == RELAY.identity);
        }
    },
    seeds: || {
        let key = CertifiedKey::Ed25519(RELAY.credentials.auth_key.verifying_key().into());
        let proof = [&[Step::Authenticate as u8][..], &METHOD, &chunk([0; 9]), &[0]].concat();
        let scripts = scripts(CertType::SIGNING_V_LINK_AUTH, key, &proof);
        scripts.iter().map(|script| [&[9], &script[..]].concat()).collect()
    },
};

fn cell(step: Step, command: LinkCommand, body: &[u8]) -> Vec<u8> {
    [vec![step as u8, command.0], chunk(body)].concat()
}

/// Honest peers, whose last certificate is of `kind` and is followed by `next`.
fn scripts(kind: CertType, subject: CertifiedKey, next: &[u8]) -> [Vec<u8>; 3] {
    let Relay { identity_key, signing_key, .. } = &*RELAY;
    let signing = CertifiedKey::Ed25519(signing_key.verifying_key().into());
    let signing = certify(CertType::IDENTITY_V_SIGNING, signing, identity_key, today()).unwrap();
    let last = certify(kind, subject, signing_key, today()).unwrap();
    let entry =
        |kind, bytes: &[u8], how: Entry| [vec![kind], chunk(bytes), vec![how as u8]].concat();
    let own_certs = [
        vec![Step::Certs as u8, 4],
        entry(2, &[0; 9], Entry::Sound),
        entry(4, &signing[..signing.len() - 64], Entry::SignedByIdentity),
        entry(kind.into(), &last[..last.len() - 64], Entry::SignedBySigningKey),
        entry(7, &[0; 40], Entry::Sound),
    ];
    let versions = cell(Step::EarlyCell, LinkCommand::VERSIONS, &Initiator::HELLO[5..]);
    let padding = cell(Step::Cell, LinkCommand::VPADDING, &[0]);
    let netinfo = cell(Step::Cell, LinkCommand::NETINFO, &[1; 4]);
    [[&own_certs.concat(), next].concat(), [&[Step::SoundCerts as u8], next].concat(), Vec::new()]
        .map(|middle| [&versions[..], &padding, &middle, &netinfo].concat())
}
