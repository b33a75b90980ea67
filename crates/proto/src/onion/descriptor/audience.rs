//! Who may read a descriptor's inner layer (rend-spec-v3, section 2.5.1.2, and appendix G).
//!
//! Its key takes in a cookie, which the middle layer holds encrypted once for each client.

use data_encoding::{BASE64, BASE64_NOPAD};
use rand::seq::SliceRandom;
use rand::{CryptoRng, RngExt};

use super::items::{self, Item};
use crate::X25519Secret;
use crate::crypto::{Secret, aes256_ctr, authenticate, random_secret, shake};
use crate::onion::Blinded;

/// Decoys round the entries up to a multiple of this, to hide how many clients there are, if any.
const ENTRIES_UNIT: usize = 16;
const EPHEMERAL_KEY: &str = "desc-auth-ephemeral-key";
const ENTRY: &str = "auth-client";

/// The specification says 32 bytes, and tor uses 16.
pub(super) type Cookie = Secret<16>;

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

    /// What the service needs.
    pub fn public(&self) -> ClientPublicKey {
        ClientPublicKey(*X25519Secret::from_bytes(&self.0).public())
    }

    /// The cookie in the entry that is meant for this key, if there is one.
    pub(super) fn cookie(&self, middle: &[Item<'_>], blinded: &Blinded) -> Option<Cookie> {
        let ephemeral = items::required(middle, EPHEMERAL_KEY, |item| item.decoded(0)).ok()?;
        let keys = entry_keys(&X25519Secret::from_bytes(&self.0), &ephemeral, blinded)?;
        let mut found = None;
        // To the end, so that the time taken does not tell the service which entry is ours.
        for entry in middle.iter().filter(|item| item.keyword == ENTRY) {
            if entry.decoded::<[u8; 8]>(0).is_some_and(|id| authenticate(&keys[..8], &id).is_ok()) {
                found = Some(entry);
            }
        }
        let (iv, mut cookie): ([u8; 16], Cookie) =
            (found?.decoded(1)?, found?.decoded::<[u8; 16]>(2)?.into());
        aes256_ctr(&keys[8..], &iv, &mut *cookie);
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

    /// The point.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// The entry's id (8), and the key to its cookie (32).
fn entry_keys(ours: &X25519Secret, theirs: &[u8; 32], blinded: &Blinded) -> Option<Secret<40>> {
    Some(shake(&[&blinded.subcredential.0, &*ours.agree(theirs).ok()?]))
}

/// The middle layer's lines for `clients`, and the cookie that they hide. Without a list there is no
/// cookie, and with an empty one nobody can find it.
pub(super) fn encode(
    clients: Option<&[ClientPublicKey]>,
    blinded: &Blinded,
    rng: &mut impl CryptoRng,
) -> (String, Option<Cookie>) {
    let ephemeral = X25519Secret::generate(rng);
    let cookie = random_secret::<16>(rng);
    let mut entries: Vec<([u8; 8], [u8; 16], [u8; 16])> = Vec::new();
    let keys = |client: &ClientPublicKey| entry_keys(&ephemeral, &client.0, blinded);
    for keys in clients.unwrap_or_default().iter().filter_map(keys) {
        let (iv, mut hidden): ([u8; 16], _) = (rng.random(), *cookie);
        aes256_ctr(&keys[8..], &iv, &mut hidden);
        entries.push((std::array::from_fn(|index| keys[index]), iv, hidden));
    }
    entries.resize_with(entries.len().max(1).next_multiple_of(ENTRIES_UNIT), || rng.random());
    entries.shuffle(rng);

    let mut text =
        format!("desc-auth-type x25519\n{EPHEMERAL_KEY} {}\n", BASE64.encode(ephemeral.public()));
    for (id, iv, hidden) in entries {
        let [id, iv, hidden] = [&id[..], &iv, &hidden].map(|field| BASE64_NOPAD.encode(field));
        text += &format!("{ENTRY} {id} {iv} {hidden}\n");
    }
    (text, clients.map(|_| cookie))
}
