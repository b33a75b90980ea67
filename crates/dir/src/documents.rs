//! The directory as text, which a cache or an authority serves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use tearless_proto::certified::KeyList;

/// A consensus, and everything that it refers to.
#[derive(Clone)]
pub struct Documents {
    /// The microdescriptor consensus.
    pub consensus: String,
    /// When it took effect.
    pub valid_after: SystemTime,
    /// The certificates of the authorities' signing keys.
    pub certificates: Vec<Certificate>,
    /// Microdescriptors, by their SHA-256 digests.
    pub microdescriptors: HashMap<[u8; 32], Arc<[u8]>>,
    /// The pinned authority's list for this consensus. Then that for the one before, which a client
    /// may have fetched just before we moved on.
    pub key_lists: Vec<KeyList>,
}

/// An authority's certificate.
#[derive(Clone)]
pub struct Certificate {
    /// The authority's fingerprint.
    pub authority: [u8; 20],
    /// The fingerprint of the key that it certifies.
    pub signing_key: [u8; 20],
    /// The document.
    pub text: Arc<[u8]>,
}
