//! The directory as text, which a cache or an authority serves.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

/// A consensus, and everything that it refers to.
pub struct Documents {
    /// The microdescriptor consensus.
    pub consensus: String,
    /// When it took effect.
    pub valid_after: SystemTime,
    /// The certificates of the authorities' signing keys.
    pub certificates: Vec<Certificate>,
    /// Microdescriptors, by their SHA-256 digests.
    pub microdescriptors: HashMap<[u8; 32], Arc<[u8]>>,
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
