//! The link handshake, against relays that lie.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use tearless_proto::cell::{Frame, LinkCommand};
use tearless_proto::link::{Established, Initiator};
use tearless_proto::{RelayIdentity, Violation};
use tor_cert::rsa::EncodedRsaCrosscert;
use tor_cert::{CertType, CertifiedKey, Ed25519Cert, x509};
use tor_llcrypto::pk::{ed25519, rsa};

use crate::peers::{rng, today};

const DAY: Duration = Duration::from_secs(24 * 3600);

pub struct Relay {
    pub identity: RelayIdentity,
    tls: Vec<u8>,
    /// Types 2, 4, 5 and 7.
    certs: Vec<(u8, Vec<u8>)>,
}

pub static RELAYS: LazyLock<[Relay; 2]> = LazyLock::new(|| [1, 2].map(relay));

fn relay(seed: u8) -> Relay {
    let rng = &mut rng(seed.into());
    let rsa = rsa::KeyPair::generate(rng).unwrap();
    let [identity, signing] = [(); 2].map(|()| ed25519::Keypair::generate(rng));
    let tls = vec![seed; 100];
    let expiry = today() + DAY;
    let certify = |kind, subject, signer: &ed25519::Keypair| {
        let mut builder = Ed25519Cert::builder();
        builder.cert_type(kind).expiration(expiry).cert_key(subject);
        builder.signing_key(signer.verifying_key().into()).encode_and_sign(signer).unwrap().to_vec()
    };
    let tls_digest =
        CertifiedKey::X509Sha256Digest(digest(&SHA256, &tls).as_ref().try_into().unwrap());
    let cross =
        EncodedRsaCrosscert::encode_and_sign(&rsa, &identity.verifying_key().into(), expiry);
    let certs = vec![
        (2, x509::create_legacy_rsa_id_cert(rng, today(), "www.a.net", &rsa).unwrap()),
        (
            4,
            certify(
                CertType::IDENTITY_V_SIGNING,
                CertifiedKey::Ed25519(signing.verifying_key().into()),
                &identity,
            ),
        ),
        (5, certify(CertType::SIGNING_V_TLS_CERT, tls_digest, &signing)),
        (7, cross.unwrap().to_vec()),
    ];
    let rsa = rsa.to_public_key().to_rsa_identity();
    let ed25519 = identity.verifying_key();
    Relay {
        identity: RelayIdentity { rsa: rsa.to_bytes(), ed25519: Some(ed25519.to_bytes()) },
        tls,
        certs,
    }
}

impl Relay {
    /// What it sends if it speaks these versions and shows these certificates.
    fn greeting_with(&self, versions: &[u8], certs: &[(u8, Vec<u8>)]) -> Vec<u8> {
        let mut bytes = vec![0, 0, 7, 0, 2 * versions.len() as u8];
        bytes.extend(versions.iter().flat_map(|&version| [0, version]));
        let mut list = vec![certs.len() as u8];
        for (kind, body) in certs {
            list.extend([&[*kind][..], &(body.len() as u16).to_be_bytes(), body].concat());
        }
        let cells = [
            (LinkCommand::CERTS, &list[..]),
            (LinkCommand::VPADDING, &[0; 3]),
            (LinkCommand::AUTH_CHALLENGE, &[0; 34]),
            (LinkCommand::NETINFO, &[0; 4]),
        ];
        cells
            .iter()
            .for_each(|&(command, body)| Frame { circuit: 0, command, body }.write(&mut bytes));
        bytes
    }

    pub fn greeting(&self) -> Vec<u8> {
        self.greeting_with(&[3, 4, 5], &self.certs)
    }

    /// Dials this relay's identity and certificate, and hears `bytes` in small pieces.
    pub fn dial(&self, bytes: &[u8], now: SystemTime) -> Result<Option<Established>, Violation> {
        let mut initiator = Initiator::new(self.identity, [192, 0, 2, 1].into(), self.tls.clone());
        let mut consumed = 0;
        for arrived in (0..bytes.len()).step_by(37).chain([bytes.len()]) {
            let mut input = &bytes[consumed..arrived];
            if let Some(established) = initiator.receive(&mut input, now)? {
                return Ok(Some(established));
            }
            consumed = arrived - input.len();
        }
        Ok(None)
    }
}

#[test]
fn the_highest_common_version_is_used() {
    let relay = &RELAYS[0];
    let version = |offered: &[u8]| {
        let established = relay.dial(&relay.greeting_with(offered, &relay.certs), today())?;
        Ok(established.unwrap().version)
    };
    assert_eq!(version(&[3, 4, 5, 6]), Ok(5));
    assert_eq!(version(&[3, 4]), Ok(4));
    assert_eq!(version(&[3]), Err(Violation::NoCommonVersion));
}

#[test]
fn another_relays_certificates_prove_nothing() {
    let [relay, other] = &*RELAYS;
    let refusal = |dialled: &Relay, certs: &[_]| {
        dialled.dial(&relay.greeting_with(&[5], certs), today()).err()
    };
    assert_eq!(refusal(relay, &relay.certs), None);

    // A man in the middle has his own TLS key, with his own certificates or with replayed ones.
    let middleman = Relay { identity: relay.identity, tls: other.tls.clone(), certs: Vec::new() };
    assert_eq!(refusal(&middleman, &other.certs), Some(Violation::WrongIdentity));
    assert_eq!(refusal(&middleman, &relay.certs), Some(Violation::BadCertificate("link")));
    for mix in 1..15 {
        let choose = |index: usize| RELAYS[mix >> index & 1].certs[index].clone();
        for dialled in [relay, &middleman] {
            assert!(matches!(
                refusal(dialled, &[0, 1, 2, 3].map(choose)),
                Some(Violation::BadCertificate(_))
            ));
        }
    }
    for index in 0..4 {
        let mut certs = relay.certs.clone();
        certs.push(certs[index].clone());
        assert_eq!(refusal(relay, &certs), Some(Violation::Malformed("CERTS cell")));
        certs.retain(|cert| cert.0 != relay.certs[index].0);
        assert!(matches!(refusal(relay, &certs), Some(Violation::BadCertificate(_))));
    }
}

#[test]
fn expired_certificates_are_refused() {
    let relay = &RELAYS[0];
    assert_eq!(
        relay.dial(&relay.greeting(), today() + 2 * DAY).err(),
        Some(Violation::ExpiredCertificate)
    );
}

#[test]
fn a_relay_cannot_skip_its_certificates() {
    let mut bytes = vec![0, 0, 7, 0, 2, 0, 5];
    Frame { circuit: 0, command: LinkCommand::NETINFO, body: &[] }.write(&mut bytes);
    assert_eq!(RELAYS[0].dial(&bytes, today()).err(), Some(Violation::UnexpectedCell(8)));
}
