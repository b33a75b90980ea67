//! A client's INTRODUCE1, which reaches the service as INTRODUCE2
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>), and the service's
//! RENDEZVOUS1, which reaches the client as RENDEZVOUS2
//! (<https://spec.torproject.org/rend-spec/rendezvous-protocol.html>).

use std::net::SocketAddr;
use std::sync::Arc;

use rand::{CryptoRng, RngExt};
use tearless_pass::Pass;
use tor_hscrypto::pk::HsBlindId;
use zeroize::Zeroizing;

use super::establish::AUTH_KEY_HEADER;
use super::hs_ntor::{Transcript, UpgradeStatus};
use super::{Blinded, Descriptor, IntroductionPoint, Proof, ServiceCapabilities, Subcredential};
use crate::cipher::{KeyMaterial, Suite};
use crate::crypto::{RequestKeys, authenticate, onion_mac};
use crate::handshake::{Agreement, Exchange, Features, Handshake, Upgrade, extensions};
use crate::kem::SHORT_ID_LEN;
use crate::violation::parse;
use crate::{KemKey, KemSecret, LinkSpecifiers, Violation, X25519Secret};

/// The longest INTRODUCE1 that fits a cell in either format.
const MAX_INTRODUCE_LEN: usize = 490;
/// The size to which tor pads the encrypted part. An introduction point sees the length.
const PLAINTEXT_LEN: usize = 190;
/// Asks for the upgrade without naming a key.
const NO_KEM_KEY: [u8; SHORT_ID_LEN] = [0; SHORT_ID_LEN];
/// The size to which tor pads RENDEZVOUS1.
const RENDEZVOUS_LEN: usize = 168;
const LEGACY_KEY_ID: [u8; 20] = [0; 20];
const NTOR_KEY_HEADER: [u8; 3] = [1, 0, 32];
/// All that comes before the outer extensions.
const HEADER_LEN: usize = 55;
const PASS_EXTENSION: u8 = 225;
const MAC_LEN: usize = 32;

/// The rendezvous cookie, which pairs a client's and a service's circuits at the rendezvous point.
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
pub enum Credential {
    /// Nothing, which is an effort of 0.
    None,
    /// A proof of work, which travels encrypted.
    Work(Proof),
    /// An Onion Pass, which travels outside the encryption so that it can be checked first.
    Pass(Pass),
}

/// A client's one-time key for one introduction point. Two requests under one key would give away
/// what both say, so only a benchmark or a lab has reason to use this directly.
pub struct IntroduceSealer {
    secret: X25519Secret,
    transcript: Transcript,
    keys: RequestKeys,
}

impl IntroduceSealer {
    /// Draws the key, and derives from it the keys of a request to `point`.
    pub fn new(
        point: &IntroductionPoint,
        subcredential: &Subcredential,
        rng: &mut impl CryptoRng,
    ) -> Result<Self, Violation> {
        let secret = X25519Secret::generate(rng);
        let auth_key = point.auth_key;
        let b = point.encryption_key;
        let transcript = Transcript { auth_key, b, x: *secret.public(), xb: secret.agree(&b)? };
        Ok(Self { keys: transcript.introduction_keys(subcredential), secret, transcript })
    }

    /// The body of INTRODUCE1.
    #[cfg(feature = "back-doors")]
    pub fn seal(
        &self,
        offer: ServiceCapabilities,
        rendezvous: &RendezvousPoint,
        credential: Credential,
    ) -> Vec<u8> {
        self.seal_naming(None, offer, rendezvous, credential)
    }

    fn seal_naming(
        &self,
        kem_key: Option<&KemKey>,
        offer: ServiceCapabilities,
        rendezvous: &RendezvousPoint,
        credential: Credential,
    ) -> Vec<u8> {
        let Transcript { auth_key, x, .. } = &self.transcript;
        let (proof, pass) = match credential {
            Credential::None => (None, None),
            Credential::Work(proof) => (Some(proof.encode()), None),
            Credential::Pass(pass) => (None, Some(pass)),
        };
        let kem_key = kem_key.map_or(NO_KEM_KEY, KemKey::short_id);
        let extensions = offer.best().encode(proof.as_deref(), &kem_key);
        let RendezvousPoint { specifiers, onion_key, cookie } = rendezvous;
        let plaintext = |relay: &LinkSpecifiers| {
            [&cookie.0[..], &extensions, &NTOR_KEY_HEADER, onion_key, relay.as_bytes()].concat()
        };
        let mut secret = plaintext(specifiers);
        // With a proof of work and the upgrade, an IPv6 address would make it longer than tor's.
        if secret.len() > PLAINTEXT_LEN
            && let Some(ipv4) = specifiers.addresses().iter().copied().find(SocketAddr::is_ipv4)
        {
            secret = plaintext(&LinkSpecifiers::new(&[ipv4], *specifiers.identity()));
        }
        secret.resize(secret.len().max(PLAINTEXT_LEN), 0);
        self.keys.apply_keystream(&mut secret);

        let mut body = Vec::with_capacity(MAX_INTRODUCE_LEN);
        body.extend(LEGACY_KEY_ID);
        body.extend(AUTH_KEY_HEADER);
        body.extend(auth_key);
        let shown = pass.map(|pass| pass.present(&[&body, x, &secret]));
        let outer = shown.as_ref().map(|shown| (PASS_EXTENSION, &shown[..]));
        body.extend(extensions::encode_list(outer.as_slice()));
        body.extend(x);
        body.extend(secret);
        body.extend(onion_mac(&*self.keys.mac_key, &body));
        body
    }
}

/// A client's half of the handshake, which awaits RENDEZVOUS2.
pub struct PendingRendezvous {
    secret: X25519Secret,
    transcript: Transcript,
    offer: ServiceCapabilities,
    kem_key: Option<KemKey>,
}

impl PendingRendezvous {
    /// Starts a handshake that takes all of `offer`, and returns the body of INTRODUCE1. It names no
    /// ML-KEM key, so an upgrade costs a round trip.
    pub fn new(
        point: &IntroductionPoint,
        subcredential: &Subcredential,
        offer: ServiceCapabilities,
        rendezvous: &RendezvousPoint,
        credential: Credential,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let sealer = IntroduceSealer::new(point, subcredential, rng)?;
        Ok(Self::start(sealer, offer, None, rendezvous, credential))
    }

    /// Like [`Self::new`], with the offer and the ML-KEM key of the `descriptor` that lists the
    /// introduction point.
    pub fn for_descriptor(
        point: &IntroductionPoint,
        subcredential: &Subcredential,
        descriptor: &Descriptor,
        rendezvous: &RendezvousPoint,
        credential: Credential,
        rng: &mut impl CryptoRng,
    ) -> Result<(Self, Vec<u8>), Violation> {
        let sealer = IntroduceSealer::new(point, subcredential, rng)?;
        Ok(Self::start(
            sealer,
            descriptor.offer,
            descriptor.kem_key.clone(),
            rendezvous,
            credential,
        ))
    }

    fn start(
        sealer: IntroduceSealer,
        offer: ServiceCapabilities,
        kem_key: Option<KemKey>,
        rendezvous: &RendezvousPoint,
        credential: Credential,
    ) -> (Self, Vec<u8>) {
        let body = sealer.seal_naming(kem_key.as_ref(), offer, rendezvous, credential);
        let IntroduceSealer { secret, transcript, .. } = sealer;
        (Self { secret, transcript, offer, kem_key }, body)
    }

    /// Checks the body of RENDEZVOUS2, which only the service can have made.
    pub fn finish(self, reply: &[u8]) -> Result<Agreement, Violation> {
        let (y, proof) = parse("RENDEZVOUS2", reply, |r| Ok((r.extract()?, r.take(MAC_LEN)?)))?;
        let xy = self.secret.agree(&y)?;
        let check = |status| {
            let (material, expected) = self.transcript.rendezvous(&y, &xy, status);
            authenticate(&expected, proof).map(|()| material)
        };
        let (material, upgrade) = if !self.offer.upgrades() {
            (check(UpgradeStatus::Classical)?, None)
        } else if let Some(key) = &self.kem_key
            && let Ok(material) = check(UpgradeStatus::KeyHeld)
        {
            (material, Some(Upgrade::Visit(Some(Exchange::encapsulate(key)?.into()))))
        } else {
            (check(UpgradeStatus::KeyMissing)?, Some(Upgrade::Visit(None)))
        };
        Ok(agreement(self.offer.best(), self.offer, material, upgrade))
    }
}

fn agreement(
    features: Features,
    offer: ServiceCapabilities,
    material: KeyMaterial,
    upgrade: Option<Upgrade>,
) -> Agreement {
    Agreement {
        handshake: Handshake::HsNtor,
        suite: if features >= Features::Cgo { Suite::Cgo } else { Suite::Tor1Onion },
        sendme_increment: offer.sendme_increment.filter(|_| features != Features::Plain),
        material,
        upgrade,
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
    /// Splits the body of either message, since the introduction point passes it on unchanged.
    pub fn parse(body: &'a [u8]) -> Result<Self, Violation> {
        let malformed = Violation::Malformed("INTRODUCE2");
        let parts = body.split_last_chunk::<MAC_LEN>().filter(|_| body.len() <= MAX_INTRODUCE_LEN);
        let (authenticated, mac) = parts.ok_or(malformed)?;
        let (legacy, kind, sealed) = parse("INTRODUCE2", authenticated, |reader| {
            let header = reader.peek(HEADER_LEN)?;
            let legacy = reader.take(20)?;
            let kind = reader.take(3)?;
            let auth_key = reader.extract()?;
            let pass = extensions::find(&extensions::take_list(reader)?, PASS_EXTENSION);
            let client_key = reader.extract()?;
            let ciphertext = reader.take_rest();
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

    /// The id that a replay of this request would have too. Until the request is opened, anyone can
    /// have chosen it.
    pub fn id(&self) -> RequestId {
        RequestId(std::array::from_fn(|index| self.mac[index]))
    }

    /// The body of the extension that shows a pass, if there is one.
    pub fn pass(&self) -> Option<&'a [u8]> {
        self.pass
    }

    /// The parts of the request that the MAC of its pass must cover.
    pub fn covered_by_pass(&self) -> [&[u8]; 3] {
        [self.header, &self.client_key, self.ciphertext]
    }

    /// Decrypts a request for the introduction point with these keys, made in any of `periods`.
    pub fn open<'p>(
        &self,
        auth_key: &[u8; 32],
        encryption_key: &X25519Secret,
        periods: impl IntoIterator<Item = &'p Blinded>,
    ) -> Result<Introduction, Violation> {
        authenticate(auth_key, &self.auth_key)?;
        let b = *encryption_key.public();
        let x = self.client_key;
        let transcript = Transcript { auth_key: *auth_key, b, x, xb: encryption_key.agree(&x)? };
        let (blinded_id, keys) = periods
            .into_iter()
            .map(|period| (period.id, transcript.introduction_keys(&period.subcredential)))
            .find(|(_, keys)| {
                authenticate(&onion_mac(&*keys.mac_key, self.authenticated), self.mac).is_ok()
            })
            .ok_or(Violation::BadHandshake)?;

        let mut plaintext = Zeroizing::new(self.ciphertext.to_vec());
        keys.apply_keystream(&mut plaintext);
        let fields = parse("INTRODUCE2", &plaintext, |reader| {
            Ok(Plaintext {
                cookie: Cookie(reader.extract()?),
                extensions: extensions::take_list(reader)?,
                key_header: reader.take(NTOR_KEY_HEADER.len())?,
                onion_key: reader.extract()?,
                link_specifiers: reader.take_rest(),
            })
        })?;
        let Plaintext { cookie, extensions: list, key_header, onion_key, link_specifiers } = fields;
        if key_header != NTOR_KEY_HEADER {
            return Err(Violation::Malformed("INTRODUCE2"));
        }
        let specifiers = LinkSpecifiers::parse(link_specifiers)?;
        let proof = extensions::find(&list, extensions::PROOF_OF_WORK);
        let (features, named) = Features::requested(&list)?;
        let kem_key = (features == Features::PostQuantum).then(|| named.try_into());
        let kem_key = kem_key.transpose().map_err(|_| Violation::BadNegotiation)?;
        Ok(Introduction {
            rendezvous: RendezvousPoint { specifiers, onion_key, cookie },
            proof: proof.map_or(Ok(None), Proof::parse)?,
            blinded_id,
            features,
            kem_key,
            transcript,
        })
    }
}

/// The fields in the encrypted part of the message. The key and the link specifiers are those of the
/// rendezvous point.
struct Plaintext<'a> {
    cookie: Cookie,
    extensions: Vec<(u8, &'a [u8])>,
    key_header: &'a [u8],
    onion_key: [u8; 32],
    link_specifiers: &'a [u8],
}

/// An INTRODUCE2 message that has been authenticated and decrypted.
pub struct Introduction {
    /// Where the client waits.
    pub rendezvous: RendezvousPoint,
    /// Its proof of work, unchecked.
    pub proof: Option<Proof>,
    /// The key of the descriptor that the client used, which that work must cover.
    pub blinded_id: HsBlindId,
    features: Features,
    /// The descriptor's key that it names, if it asks for the upgrade.
    kem_key: Option<[u8; SHORT_ID_LEN]>,
    transcript: Transcript,
}

impl Introduction {
    /// Whether it asks for the post-quantum upgrade.
    pub fn is_post_quantum(&self) -> bool {
        self.features == Features::PostQuantum
    }

    /// Completes the handshake, and returns the body of RENDEZVOUS1. The client may have asked
    /// for no more than `offer`. `kem_keys` are those of our descriptors that we still have.
    pub fn answer(
        &self,
        offer: ServiceCapabilities,
        kem_keys: &[Arc<KemSecret>],
        rng: &mut impl CryptoRng,
    ) -> Result<(Agreement, Vec<u8>), Violation> {
        if self.features > offer.best() {
            return Err(Violation::BadNegotiation);
        }
        let secret = X25519Secret::generate(rng);
        let xy = secret.agree(&self.transcript.x)?;
        let find = |id| kem_keys.iter().find(|held| held.public().short_id() == id).cloned();
        let held = self.kem_key.map(find);
        let status = match held {
            None => UpgradeStatus::Classical,
            Some(Some(_)) => UpgradeStatus::KeyHeld,
            Some(None) => UpgradeStatus::KeyMissing,
        };
        let (material, proof) = self.transcript.rendezvous(secret.public(), &xy, status);
        let mut body = [&self.rendezvous.cookie.0[..], secret.public(), &proof].concat();
        let padding_from = body.len();
        body.resize(RENDEZVOUS_LEN, 0);
        rng.fill_bytes(&mut body[padding_from..]);
        Ok((agreement(self.features, offer, material, held.map(Upgrade::Host)), body))
    }
}
