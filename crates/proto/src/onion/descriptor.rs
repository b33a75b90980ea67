//! Onion service descriptors: a signed wrapper
//! (<https://spec.torproject.org/rend-spec/hsdesc-outer.html>) around two encrypted layers
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).

mod certificate;
mod client_auth;
mod defences;
#[cfg(test)]
pub(super) mod fuzz;
mod inner;
mod layer;

use std::time::{Duration, SystemTime};

use data_encoding::BASE64_NOPAD;
use rand::CryptoRng;
use tor_llcrypto::pk::ed25519::{PublicKey, Signature};

use super::{Blinded, BlindedSecret};
use crate::KemKey;
use crate::document::{self, BadItem};
use certificate::{CertificateItem, Certified};
pub use client_auth::{ClientKey, ClientPublicKey};
pub use defences::Defences;
pub use inner::{IntroductionPoint, ServiceCapabilities};
use layer::Layer;

const SIGNATURE_PREFIX: &[u8] = b"Tor onion service descriptor sig v3";
const MESSAGE: &str = "MESSAGE";
/// The middle layer is padded to a multiple of this, to hide the number of introduction points.
const PADDING_UNIT: usize = 10_000;

/// Why a descriptor cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DescriptorError {
    /// The named item is missing, repeated or unreadable.
    #[error("the descriptor has no usable {0}")]
    Malformed(&'static str),
    /// The service's key did not sign it.
    #[error("the descriptor is not signed by the service")]
    Forged,
    /// Its certificate is out of date.
    #[error("the descriptor has expired")]
    Expired,
    /// It is authentic, but only the service's authorised clients can read it.
    #[error("the service requires client authorisation")]
    Restricted,
    /// Only authorised clients can read it, and the key that we have is not one of theirs.
    #[error("the service does not accept our client key")]
    WrongKey,
    /// It is longer than directories accept.
    #[error("the descriptor is too large")]
    TooLarge,
}

impl From<BadItem> for DescriptorError {
    fn from(BadItem(keyword): BadItem) -> Self {
        Self::Malformed(keyword)
    }
}

/// How to reach a service during one time period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// A later descriptor for the same period has a higher number.
    pub revision: u64,
    /// What a client may ask for.
    pub offer: ServiceCapabilities,
    /// The short-lived key with which the upgrade that is offered costs no round trip.
    pub kem_key: Option<KemKey>,
    /// How to get in during a flood.
    pub defences: Defences,
    /// The relays that pass requests on to the service.
    pub introduction_points: Vec<IntroductionPoint>,
}

/// How a descriptor is published.
#[derive(Clone, Copy, Default)]
pub struct Publication<'a> {
    /// If set, only these can read it.
    pub clients: Option<&'a [ClientPublicKey]>,
    /// Whether it says that the service is not anonymous.
    pub single_onion: bool,
}

impl Descriptor {
    /// The longest text that directories store.
    pub const MAX_LEN: usize = 50_000;
    /// How long directories and clients keep our descriptors.
    pub const LIFETIME: Duration = Duration::from_secs(180 * 60);

    /// How many authorised clients surely fit beside this many introduction points.
    pub fn room_for_clients(introduction_points: usize) -> usize {
        // In base64, only three units of padding stay within `MAX_LEN`.
        const MAX_MIDDLE_LAYER_LEN: usize = 3 * PADDING_UNIT;
        const CLIENT_LEN: usize = 70;
        const INTRODUCTION_POINT_LEN: usize = 1200;
        const OTHER_LINES_LEN: usize = 1200;
        let taken = OTHER_LINES_LEN + INTRODUCTION_POINT_LEN * introduction_points;
        let clients = MAX_MIDDLE_LAYER_LEN.saturating_sub(taken) / CLIENT_LEN;
        // Decoys fill up the last unit, so only whole units fit.
        clients - clients % client_auth::ENTRIES_UNIT
    }

    /// Encrypts and signs the descriptor.
    pub fn encode(
        &self,
        keys: &BlindedSecret,
        now: SystemTime,
        rng: &mut impl CryptoRng,
    ) -> Result<String, DescriptorError> {
        self.encode_as(Publication::default(), keys, now, rng)
    }

    /// Encrypts and signs the descriptor of a private or a single onion service. If the authorised
    /// clients leave no room for the ML-KEM key, it is left out: a slower connection is better than
    /// none.
    pub fn encode_as(
        &self,
        publication: Publication<'_>,
        keys: &BlindedSecret,
        now: SystemTime,
        rng: &mut impl CryptoRng,
    ) -> Result<String, DescriptorError> {
        match self.encode_whole(publication, keys, now, rng) {
            Err(DescriptorError::TooLarge) if self.kem_key.is_some() => {
                Self { kem_key: None, ..self.clone() }.encode_whole(publication, keys, now, rng)
            }
            outcome => outcome,
        }
    }

    fn encode_whole(
        &self,
        publication: Publication<'_>,
        keys: &BlindedSecret,
        now: SystemTime,
        rng: &mut impl CryptoRng,
    ) -> Result<String, DescriptorError> {
        let (entries, cookie) = client_auth::encode(publication.clients, &keys.public, rng);
        let inner = inner::encode(self, publication.single_onion, &keys.signing, now)?;
        let inner = Layer::inner(&keys.public, self.revision, cookie.as_ref())
            .seal(inner.into_bytes(), rng);
        let mut middle =
            (entries + &document::with_object("encrypted", MESSAGE, &inner)).into_bytes();
        middle.resize(middle.len().next_multiple_of(PADDING_UNIT), 0);
        let middle = Layer::middle(&keys.public, self.revision).seal(middle, rng);

        let mut text = format!(
            "hs-descriptor 3\ndescriptor-lifetime {}\n{}\nrevision-counter {}\n{}\n",
            Self::LIFETIME.as_secs() / 60,
            CertificateItem::of_signing_key(keys, now),
            self.revision,
            document::with_object("superencrypted", MESSAGE, &middle),
        );
        let signature = keys.signing.sign(&[SIGNATURE_PREFIX, text.as_bytes()].concat());
        text += &format!("signature {}\n", BASE64_NOPAD.encode(&signature.to_bytes()));
        if text.len() < Self::MAX_LEN { Ok(text) } else { Err(DescriptorError::TooLarge) }
    }

    /// Verifies and decrypts the descriptor of `blinded`, and says until when it may be kept.
    pub fn decode(
        text: &str,
        blinded: &Blinded,
        now: SystemTime,
    ) -> Result<(Self, SystemTime), DescriptorError> {
        Self::decode_with(None, text, blinded, now)
    }

    /// Like [`Self::decode`], with our `key` to a private service. For a public service the key is
    /// ignored.
    pub fn decode_with(
        key: Option<&ClientKey>,
        text: &str,
        blinded: &Blinded,
        now: SystemTime,
    ) -> Result<(Self, SystemTime), DescriptorError> {
        let DescriptorEnvelope { blinded_id, revision, expires, signing_key, sealed } =
            DescriptorEnvelope::verify(text, now)?;
        if blinded_id != *blinded.id.as_ref() {
            return Err(DescriptorError::Forged);
        }
        let middle = Layer::middle(blinded, revision)
            .open(&sealed)
            .ok_or(DescriptorError::Malformed("superencrypted"))?;
        let middle = document::split(&middle)?;
        let inner = document::required(&middle, "encrypted", |item| item.object(MESSAGE))?;
        let cookie = key.and_then(|key| key.cookie(&middle, blinded));
        let shut_out = key.map_or(DescriptorError::Restricted, |_| DescriptorError::WrongKey);
        let inner =
            Layer::inner(blinded, revision, cookie.as_ref()).open(&inner).ok_or(shut_out)?;
        Ok((inner::decode(&inner, revision, &signing_key, now)?, expires))
    }
}

/// What a directory can check of a descriptor, not knowing the service's address.
#[derive(Debug)]
pub struct DescriptorEnvelope {
    /// The blinded key that signed it, and under which it is filed.
    pub blinded_id: [u8; 32],
    /// A later descriptor under the same key has a higher number.
    pub revision: u64,
    /// Until when it may be kept.
    pub expires: SystemTime,
    signing_key: [u8; 32],
    sealed: Vec<u8>,
}

impl DescriptorEnvelope {
    /// Whether it was made with these very `keys`. Another program that has the service's identity
    /// makes a short-term key of its own.
    pub fn is_signed_by(&self, keys: &BlindedSecret) -> bool {
        self.signing_key == keys.signing.verifying_key().to_bytes()
    }

    /// Checks the outer layer and its signatures.
    pub fn verify(text: &str, now: SystemTime) -> Result<Self, DescriptorError> {
        if text.len() > Descriptor::MAX_LEN {
            return Err(DescriptorError::TooLarge);
        }
        let outer = document::split(text)?;
        document::required(outer.first(), "hs-descriptor", |item| {
            (item.parsed(0) == Some(3)).then_some(())
        })?;
        // The signature must come last, so that it covers every other item.
        let (signed_len, signature) = document::required(outer.last(), "signature", |item| {
            Some((item.offset, Signature::from_bytes(&item.decoded(0)?)))
        })?;
        let blinded_id = CertificateItem::SIGNING.signer(&outer)?;
        let Certified { key: signing_key, expires: certified_until } =
            CertificateItem::SIGNING.check(&outer, &blinded_id, now)?;
        let signed = [SIGNATURE_PREFIX, &text.as_bytes()[..signed_len]].concat();
        PublicKey::from_bytes(&signing_key)
            .and_then(|key| key.verify(&signed, &signature))
            .map_err(|_| DescriptorError::Forged)?;

        let revision = document::required(&outer, "revision-counter", |item| item.parsed(0))?;
        let minutes = document::required(&outer, "descriptor-lifetime", |item| {
            item.parsed(0).filter(|minutes: &u64| (1..=720).contains(minutes))
        })?;
        let sealed = document::required(&outer, "superencrypted", |item| item.object(MESSAGE))?;
        let expires = certified_until.min(now + Duration::from_secs(minutes * 60));
        Ok(Self { blinded_id, revision, expires, signing_key, sealed })
    }
}
