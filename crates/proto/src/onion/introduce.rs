//! A client's request to meet, and the service's answer (rend-spec-v3, sections 3.2 to 4.2).

use rand::{CryptoRng, RngExt};
use tearless_pass::Pass;
use tor_hscrypto::pk::HsBlindId;
use zeroize::Zeroizing;

use super::establish::AUTH_KEY_HEADER;
use super::hs_ntor::Transcript;
use super::{Blinded, IntroductionPoint, Offer, Proof, Subcredential};
use crate::cipher::{KeyMaterial, Suite};
use crate::crypto::{Secret, aes256_ctr, authenticate, onion_mac};
use crate::handshake::{Agreement, Features, Handshake, Upgrade, extensions};
use crate::violation::parse;
use crate::{LinkSpecifiers, Violation, X25519Secret};

/// Every INTRODUCE1 has the largest size allowed, so that its length tells nothing.
const INTRODUCE_LEN: usize = 490;
/// The size to which tor pads RENDEZVOUS1.
const RENDEZVOUS_LEN: usize = 168;
const LEGACY_KEY_ID: [u8; 20] = [0; 20];
const NTOR_KEY_HEADER: [u8; 3] = [1, 0, 32];
/// All that comes before the outer extensions.
const HEADER_LEN: usize = 55;
const PASS_EXTENSION: u8 = 225;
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

/// What a client shows to be served in a flood.
pub enum Ticket {
    /// Nothing, which is an effort of 0.
    None,
    /// A proof of work, which travels encrypted.
    Work(Proof),
    /// An Onion Pass, which travels outside the encryption so that it can be checked first.
    Pass(Pass),
}

/// A client's one-time key for one introduction point. Two requests under one key would give away
/// what both say, so only a benchmark or a lab has reason to use this directly.
#[doc(hidden)]
pub struct Sealer {
    secret: X25519Secret,
    transcript: Transcript,
    keys: Secret<64>,
}

impl Sealer {
    pub fn new(
        point: &IntroductionPoint,
        subcredential: &Subcredential,
        rng: &mut impl CryptoRng,
    ) -> Result<Self, Violation> {
        let secret = X25519Secret::generate(rng);
        let (auth_key, b) = (point.auth_key, point.encryption_key);
        let transcript = Transcript { auth_key, b, x: *secret.public(), xb: secret.agree(&b)? };
        Ok(Self { keys: transcript.introduction_keys(subcredential), secret, transcript })
    }

    /// The body of INTRODUCE1.
    pub fn seal(&self, offer: Offer, rendezvous: &RendezvousPoint, ticket: Ticket) -> Vec<u8> {
        let Transcript { auth_key, x, .. } = &self.transcript;
        let (proof, pass) = match ticket {
            Ticket::None => (None, None),
            Ticket::Work(proof) => (Some(proof.encode()), None),
            Ticket::Pass(pass) => (None, Some(pass)),
        };
        let outer_len = 1 + pass.as_ref().map_or(0, |_| 2 + tearless_pass::EXTENSION_LEN);

        let mut secret = Vec::with_capacity(INTRODUCE_LEN);
        secret.extend(rendezvous.cookie.0);
        secret.extend(offer.best().encode(proof.as_deref(), &[]));
        secret.extend(NTOR_KEY_HEADER);
        secret.extend(rendezvous.onion_key);
        secret.extend(rendezvous.specifiers.as_bytes());
        // Link specifiers are capped, so this never cuts anything off.
        secret.resize(INTRODUCE_LEN - HEADER_LEN - outer_len - x.len() - MAC_LEN, 0);
        aes256_ctr(&self.keys[..32], &ZERO_IV, &mut secret);

        let mut body = Vec::with_capacity(INTRODUCE_LEN);
        body.extend(LEGACY_KEY_ID);
        body.extend(AUTH_KEY_HEADER);
        body.extend(auth_key);
        let shown = pass.map(|pass| pass.present(&[&body, x, &secret]));
        let outer = shown.as_ref().map(|shown| (PASS_EXTENSION, &shown[..]));
        body.extend(extensions::encode_list(outer.as_slice()));
        body.extend(x);
        body.extend(secret);
        body.extend(onion_mac(&self.keys[32..], &body));
        body
    }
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
        ticket: Ticket,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let sealer = Sealer::new(point, subcredential, rng)?;
        let body = sealer.seal(offer, rendezvous, ticket);
        let Sealer { secret, transcript, .. } = sealer;
        Ok((Self { secret, transcript, features: offer.best(), offer }, body))
    }

    /// Checks the body of RENDEZVOUS2, which only the service can have made.
    pub fn finish(self, reply: &[u8]) -> Result<Agreement, Violation> {
        let (y, proof) = parse("RENDEZVOUS2", reply, |r| Ok((r.extract()?, r.take(MAC_LEN)?)))?;
        let (material, expected) = self.transcript.rendezvous(&y, &self.secret.agree(&y)?);
        authenticate(&expected, proof)?;
        Ok(agreement(self.features, self.offer, material, Upgrade::Initiate(None)))
    }
}

fn agreement(features: Features, offer: Offer, material: KeyMaterial, role: Upgrade) -> Agreement {
    Agreement {
        handshake: Handshake::HsNtor,
        suite: if features >= Features::Cgo { Suite::Cgo } else { Suite::Tor1Onion },
        sendme_increment: offer.sendme_increment.filter(|_| features != Features::Plain),
        material,
        upgrade: (features == Features::PostQuantum).then_some(role),
    }
}

/// Tells a request from all others: the start of its MAC, which covers every other byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub [u8; 16]);

/// An INTRODUCE1 or INTRODUCE2 message, parsed as far as is possible without public-key work.
pub struct Sealed<'a> {
    header: &'a [u8],
    auth_key: [u8; 32],
    pass: Option<&'a [u8]>,
    client_key: [u8; 32],
    ciphertext: &'a [u8],
    authenticated: &'a [u8],
    mac: &'a [u8; MAC_LEN],
}

impl<'a> Sealed<'a> {
    /// Splits the body, which is the same in both.
    pub fn parse(body: &'a [u8]) -> Result<Self, Violation> {
        let malformed = Violation::Malformed("INTRODUCE2");
        let parts = body.split_last_chunk::<MAC_LEN>().filter(|_| body.len() <= INTRODUCE_LEN);
        let (authenticated, mac) = parts.ok_or(malformed)?;
        let (legacy, kind, sealed) = parse("INTRODUCE2", authenticated, |reader| {
            let header = reader.peek(HEADER_LEN)?;
            let (legacy, kind, auth_key) = (reader.take(20)?, reader.take(3)?, reader.extract()?);
            let pass = extensions::find(&extensions::take_list(reader)?, PASS_EXTENSION);
            let (client_key, ciphertext) = (reader.extract()?, reader.take_rest());
            let sealed =
                Self { header, auth_key, pass, client_key, ciphertext, authenticated, mac };
            Ok((legacy, kind, sealed))
        })?;
        (legacy == LEGACY_KEY_ID && kind == AUTH_KEY_HEADER).then_some(sealed).ok_or(malformed)
    }

    /// The key that names the service's circuit at the introduction point.
    pub fn auth_key(&self) -> &[u8; 32] {
        &self.auth_key
    }

    /// What a replay of it would have too. Until the request is opened, anyone can have set it.
    pub fn id(&self) -> RequestId {
        RequestId(std::array::from_fn(|index| self.mac[index]))
    }

    /// The body of the extension that shows a pass, if there is one.
    pub fn pass(&self) -> Option<&'a [u8]> {
        self.pass
    }

    /// What that pass must have been shown for.
    pub fn covered_by_pass(&self) -> [&[u8]; 3] {
        [self.header, &self.client_key, self.ciphertext]
    }

    /// Decrypts a request for the introduction point with these keys, made in any of `periods`.
    pub fn open(
        &self,
        auth_key: &[u8; 32],
        encryption_key: &X25519Secret,
        periods: &[Blinded],
    ) -> Result<Introduction, Violation> {
        authenticate(auth_key, &self.auth_key)?;
        let (b, x) = (*encryption_key.public(), self.client_key);
        let transcript = Transcript { auth_key: *auth_key, b, x, xb: encryption_key.agree(&x)? };
        let (blinded_id, keys) = (periods.iter())
            .map(|period| (period.id, transcript.introduction_keys(&period.subcredential)))
            .find(|(_, keys)| {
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
        let proof = extensions::find(&list, extensions::PROOF_OF_WORK);
        // A service has no ML-KEM onion key to name.
        let (features, []) = Features::requested(&list)? else {
            return Err(Violation::BadNegotiation);
        };
        Ok(Introduction {
            rendezvous: RendezvousPoint { specifiers, onion_key, cookie: Cookie(cookie) },
            proof: proof.map_or(Ok(None), Proof::parse)?,
            blinded_id,
            features,
            transcript,
        })
    }
}

/// An authentic request to meet.
pub struct Introduction {
    /// Where the client waits.
    pub rendezvous: RendezvousPoint,
    /// Its proof of work, unchecked.
    pub proof: Option<Proof>,
    /// The key of the descriptor that the client used, which that work must cover.
    pub blinded_id: HsBlindId,
    features: Features,
    transcript: Transcript,
}

impl Introduction {
    /// Whether it asks for the post-quantum upgrade.
    pub fn is_post_quantum(&self) -> bool {
        self.features == Features::PostQuantum
    }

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
        Ok((agreement(self.features, offer, material, Upgrade::Respond(None)), body))
    }
}
