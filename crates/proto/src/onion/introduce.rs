//! A client's request to meet, and the service's answer (rend-spec-v3, sections 3.2 to 4.2).

use rand::{CryptoRng, RngExt};
use zeroize::Zeroizing;

use super::establish::AUTH_KEY_HEADER;
use super::hs_ntor::Transcript;
use super::{IntroductionPoint, Offer, Subcredential};
use crate::cipher::{KeyMaterial, Suite};
use crate::crypto::{aes256_ctr, authenticate, onion_mac};
use crate::handshake::{Agreement, Features, Handshake, extensions};
use crate::violation::parse;
use crate::{LinkSpecifiers, Violation, X25519Secret};

/// Every INTRODUCE1 has the largest size allowed, so that its length tells nothing.
const INTRODUCE_LEN: usize = 490;
/// The size to which tor pads RENDEZVOUS1.
const RENDEZVOUS_LEN: usize = 168;
const LEGACY_KEY_ID: [u8; 20] = [0; 20];
const NTOR_KEY_HEADER: [u8; 3] = [1, 0, 32];
const MAC_LEN: usize = 32;
const ZERO_IV: [u8; 16] = [0; 16];

/// Pairs a client's and a service's circuits at the rendezvous point.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cookie(pub [u8; 20]);

impl Cookie {
    /// A fresh cookie.
    pub fn random(rng: &mut impl CryptoRng) -> Self {
        Self(rng.random())
    }
}

/// Where a client waits.
#[derive(Clone, PartialEq, Eq)]
pub struct RendezvousPoint {
    /// The relay.
    pub specifiers: LinkSpecifiers,
    /// Its ntor key.
    pub onion_key: [u8; 32],
    /// Names the client's circuit there.
    pub cookie: Cookie,
}

/// A client's half of the handshake, which awaits RENDEZVOUS2.
pub struct PendingRendezvous {
    secret: X25519Secret,
    transcript: Transcript,
    features: Features,
    offer: Offer,
}

impl PendingRendezvous {
    /// Starts a handshake that takes all of `offer`, and returns the body of INTRODUCE1.
    pub fn new(
        point: &IntroductionPoint,
        subcredential: &Subcredential,
        offer: Offer,
        rendezvous: &RendezvousPoint,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let secret = X25519Secret::generate(rng);
        let (auth_key, b) = (point.auth_key, point.encryption_key);
        let transcript = Transcript { auth_key, b, x: *secret.public(), xb: secret.agree(&b)? };
        let features = offer.best();

        let no_extensions = [0];
        let mut body =
            [&LEGACY_KEY_ID[..], &AUTH_KEY_HEADER, &auth_key, &no_extensions, &transcript.x]
                .concat();
        let secret_from = body.len();
        body.reserve_exact(INTRODUCE_LEN);
        body.extend(rendezvous.cookie.0);
        body.extend(features.encode());
        body.extend(NTOR_KEY_HEADER);
        body.extend(rendezvous.onion_key);
        body.extend(rendezvous.specifiers.as_bytes());
        // Link specifiers are capped, so this never cuts anything off.
        body.resize(INTRODUCE_LEN - MAC_LEN, 0);

        let keys = transcript.introduction_keys(subcredential);
        aes256_ctr(&keys[..32], &ZERO_IV, &mut body[secret_from..]);
        body.extend(onion_mac(&keys[32..], &body));
        Ok((Self { secret, transcript, features, offer }, body))
    }

    /// Checks the body of RENDEZVOUS2, which only the service can have made.
    pub fn finish(self, reply: &[u8]) -> Result<Agreement, Violation> {
        let (y, proof) = parse("RENDEZVOUS2", reply, |r| Ok((r.extract()?, r.take(MAC_LEN)?)))?;
        let (material, expected) = self.transcript.rendezvous(&y, &self.secret.agree(&y)?);
        authenticate(&expected, proof)?;
        Ok(agreement(self.features, self.offer, material))
    }
}

fn agreement(features: Features, offer: Offer, material: KeyMaterial) -> Agreement {
    Agreement {
        handshake: Handshake::HsNtor,
        suite: if features == Features::Cgo { Suite::Cgo } else { Suite::Tor1Onion },
        sendme_increment: offer.sendme_increment.filter(|_| features != Features::Plain),
        material,
    }
}

/// An INTRODUCE1 or INTRODUCE2 message, parsed as far as is possible without public-key work.
pub struct Sealed<'a> {
    auth_key: [u8; 32],
    client_key: [u8; 32],
    ciphertext: &'a [u8],
    authenticated: &'a [u8],
    mac: &'a [u8],
}

impl<'a> Sealed<'a> {
    /// Splits the body, which is the same in both.
    pub fn parse(body: &'a [u8]) -> Result<Self, Violation> {
        let malformed = Violation::Malformed("INTRODUCE2");
        let parts = body.split_last_chunk::<MAC_LEN>().filter(|_| body.len() <= INTRODUCE_LEN);
        let (authenticated, mac) = parts.ok_or(malformed)?;
        let (legacy, header, sealed) = parse("INTRODUCE2", authenticated, |reader| {
            let (legacy, header, auth_key) = (reader.take(20)?, reader.take(3)?, reader.extract()?);
            extensions::take_list(reader)?;
            let (client_key, ciphertext) = (reader.extract()?, reader.take_rest());
            Ok((legacy, header, Self { auth_key, client_key, ciphertext, authenticated, mac }))
        })?;
        (legacy == LEGACY_KEY_ID && header == AUTH_KEY_HEADER).then_some(sealed).ok_or(malformed)
    }

    /// The key that names the service's circuit at the introduction point.
    pub fn auth_key(&self) -> &[u8; 32] {
        &self.auth_key
    }

    /// The client's one-time key. The MAC covers it, so it identifies a replay.
    pub fn client_key(&self) -> &[u8; 32] {
        &self.client_key
    }

    /// Decrypts a request for the introduction point with these keys, made in any of the periods
    /// of `subcredentials`.
    pub fn open(
        &self,
        auth_key: &[u8; 32],
        encryption_key: &X25519Secret,
        subcredentials: &[Subcredential],
    ) -> Result<Introduction, Violation> {
        authenticate(auth_key, &self.auth_key)?;
        let (b, x) = (*encryption_key.public(), self.client_key);
        let transcript = Transcript { auth_key: *auth_key, b, x, xb: encryption_key.agree(&x)? };
        let keys = (subcredentials.iter())
            .map(|subcredential| transcript.introduction_keys(subcredential))
            .find(|keys| {
                authenticate(&onion_mac(&keys[32..], self.authenticated), self.mac).is_ok()
            })
            .ok_or(Violation::BadHandshake)?;

        let mut plaintext = Zeroizing::new(self.ciphertext.to_vec());
        aes256_ctr(&keys[..32], &ZERO_IV, &mut plaintext);
        let (cookie, list, header, onion_key, rest) = parse("INTRODUCE2", &plaintext, |r| {
            Ok((r.extract()?, extensions::take_list(r)?, r.take(3)?, r.extract()?, r.take_rest()))
        })?;
        if header != NTOR_KEY_HEADER {
            return Err(Violation::Malformed("INTRODUCE2"));
        }
        let specifiers = LinkSpecifiers::parse(rest)?;
        let rendezvous = RendezvousPoint { specifiers, onion_key, cookie: Cookie(cookie) };
        Ok(Introduction { rendezvous, features: Features::requested(&list)?, transcript })
    }
}

/// An authentic request to meet.
pub struct Introduction {
    /// Where the client waits.
    pub rendezvous: RendezvousPoint,
    features: Features,
    transcript: Transcript,
}

impl Introduction {
    /// Completes the handshake, and returns the body of RENDEZVOUS1. The client may have asked
    /// for no more than `offer`.
    pub fn answer(
        &self,
        offer: Offer,
        rng: &mut impl CryptoRng,
    ) -> Result<(Agreement, Vec<u8>), Violation> {
        if self.features > offer.best() {
            return Err(Violation::BadNegotiation);
        }
        let secret = X25519Secret::generate(rng);
        let xy = secret.agree(&self.transcript.x)?;
        let (material, proof) = self.transcript.rendezvous(secret.public(), &xy);
        let mut body = [&self.rendezvous.cookie.0[..], secret.public(), &proof].concat();
        let padding_from = body.len();
        body.resize(RENDEZVOUS_LEN, 0);
        rng.fill_bytes(&mut body[padding_from..]);
        Ok((agreement(self.features, offer, material), body))
    }
}
