//! Client authorisation: who may read a descriptor's inner layer
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).
//!
//! The key of that layer depends on the descriptor cookie. The middle layer has an `auth-client`
//! entry for each client, which holds the cookie encrypted to that client.

use data_encoding::{BASE64, BASE64_NOPAD};
use rand::seq::SliceRandom;
use rand::{CryptoRng, RngExt};

use crate::X25519Secret;
use crate::crypto::{Kdf, Secret, aes256_ctr, authenticate, random_secret};
use crate::document::{self, Item};
use crate::onion::Blinded;

/// Decoys round the entries up to a multiple of this, to hide how many clients there are, if any.
pub(super) const ENTRIES_UNIT: usize = 16;
const EPHEMERAL_KEY: &str = "desc-auth-ephemeral-key";
const ENTRY: &str = "auth-client";

/// The secret that only authorised clients learn. The specification says 32 bytes, but tor uses 16.
pub(super) type DescriptorCookie = Secret<16>;

/// A client's secret key to a private service. It wipes itself.
#[derive(Clone)]
pub struct ClientKey(Secret<32>);

/// The half of a client's key that the service holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientPublicKey([u8; 32]);

impl ClientKey {
    /// A fresh key, clamped as X25519 uses it.
    pub fn generate(rng: &mut impl CryptoRng) -> Self {
        let mut key = random_secret::<32>(rng);
        key[0] &= 0b1111_1000;
        key[31] = key[31] & 0b0111_1111 | 0b0100_0000;
        Self(key)
    }

    /// Any 32 bytes are a key.
    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        Self((*bytes).into())
    }

    /// The secret, for storage.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The half that the service needs.
    pub fn public(&self) -> ClientPublicKey {
        ClientPublicKey(*X25519Secret::from_bytes(&self.0).public())
    }

    /// The cookie in the entry that is meant for this key, if there is one.
    pub(super) fn cookie(
        &self,
        middle: &[Item<'_>],
        blinded: &Blinded,
    ) -> Option<DescriptorCookie> {
        let ephemeral = document::required(middle, EPHEMERAL_KEY, |item| item.decoded(0)).ok()?;
        let keys = EntryKeys::derive(&X25519Secret::from_bytes(&self.0), &ephemeral, blinded)?;
        let mut found = None;
        // The search goes on to the end, so that its duration does not tell the service which entry
        // is ours.
        for entry in middle.iter().filter(|item| item.keyword == ENTRY) {
            if entry
                .decoded::<[u8; 8]>(0)
                .is_some_and(|id| authenticate(&*keys.client_id, &id).is_ok())
            {
                found = Some(entry);
            }
        }
        let entry = found?;
        let iv = entry.decoded(1)?;
        let mut cookie = DescriptorCookie::new(entry.decoded(2)?);
        aes256_ctr(&keys.cookie_key, &iv, &mut *cookie);
        Some(cookie)
    }
}

impl PartialEq for ClientKey {
    fn eq(&self, other: &Self) -> bool {
        authenticate(&*self.0, &*other.0).is_ok()
    }
}

impl std::fmt::Debug for ClientKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ClientKey(..)")
    }
}

impl ClientPublicKey {
    /// `None` for a point of small order, whose entry anyone could read.
    pub fn from_bytes(bytes: [u8; 32]) -> Option<Self> {
        X25519Secret::from_bytes(&[1; 32]).agree(&bytes).ok().map(|_| Self(bytes))
    }

    /// The X25519 public key.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// What one client and the service derive for that client's entry.
struct EntryKeys {
    client_id: Secret<8>,
    cookie_key: Secret<32>,
}

impl EntryKeys {
    fn derive(ours: &X25519Secret, theirs: &[u8; 32], blinded: &Blinded) -> Option<Self> {
        let mut kdf = Kdf::new(&[&blinded.subcredential.0, &*ours.agree(theirs).ok()?]);
        Some(Self { client_id: kdf.take(), cookie_key: kdf.take() })
    }
}

/// The arguments of one `auth-client` line.
struct Entry {
    client_id: [u8; 8],
    iv: [u8; 16],
    encrypted_cookie: [u8; 16],
}

/// The middle layer's lines for `clients`, and the cookie that they hide. Without a list there is no
/// cookie, and with an empty one nobody can find it.
pub(super) fn encode(
    clients: Option<&[ClientPublicKey]>,
    blinded: &Blinded,
    rng: &mut impl CryptoRng,
) -> (String, Option<DescriptorCookie>) {
    let ephemeral = X25519Secret::generate(rng);
    let cookie = random_secret::<16>(rng);
    let mut entries = Vec::new();
    for client in clients.unwrap_or_default() {
        let Some(keys) = EntryKeys::derive(&ephemeral, &client.0, blinded) else { continue };
        let iv = rng.random();
        let mut encrypted_cookie = *cookie;
        aes256_ctr(&keys.cookie_key, &iv, &mut encrypted_cookie);
        entries.push(Entry { client_id: *keys.client_id, iv, encrypted_cookie });
    }
    let decoy =
        || Entry { client_id: rng.random(), iv: rng.random(), encrypted_cookie: rng.random() };
    entries.resize_with(entries.len().max(1).next_multiple_of(ENTRIES_UNIT), decoy);
    entries.shuffle(rng);

    let mut text =
        format!("desc-auth-type x25519\n{EPHEMERAL_KEY} {}\n", BASE64.encode(ephemeral.public()));
    for entry in entries {
        let client_id = BASE64_NOPAD.encode(&entry.client_id);
        let iv = BASE64_NOPAD.encode(&entry.iv);
        let encrypted_cookie = BASE64_NOPAD.encode(&entry.encrypted_cookie);
        text += &format!("{ENTRY} {client_id} {iv} {encrypted_cookie}\n");
    }
    (text, clients.map(|_| cookie))
}
