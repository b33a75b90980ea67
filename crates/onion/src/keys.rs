//! A service's identity key, its delegations, and the keys of the clients that a private service authorises
//! (<https://spec.torproject.org/rend-spec/restricted-discovery.html>).

use std::fmt;

use subtle::ConstantTimeEq;
use tearless_dir::key_file;
pub use tearless_dir::key_file::{KeyError, read as read_key_file};
pub use tearless_proto::onion::{ClientKey, ClientPublicKey};
pub use tearless_service::{DelegateError, Delegation};
use tor_hscrypto::pk::HsId;
use zeroize::Zeroizing;

/// The secret Ed25519 key that is a service's address. Whoever has it can pose as the service.
///
/// It is wiped when dropped, and `Debug` shows nothing of it.
///
/// ```
/// use tearless_onion::keys::IdentityKey;
///
/// let key = IdentityKey::generate();
/// let restored = IdentityKey::from_file(&key.to_file()).expect("the file is whole");
/// assert!(restored.address() == key.address());
/// assert!(IdentityKey::from_file(&key.to_file()[1..]).is_none());
/// ```
#[derive(Clone)]
pub struct IdentityKey {
    /// Boxed, so that moving the key leaves no copies behind.
    expanded: Box<Zeroizing<[u8; 64]>>,
    address: HsId,
}

impl IdentityKey {
    /// A new key, and so a new address.
    pub fn generate() -> Self {
        let file = key_file::generate_ed25519(&mut tearless_host::key_rng());
        Self::from_file(&file).expect("a new key is valid")
    }

    /// The key with this scalar and hash prefix, as tor's ADD_ONION gives it. `None` if it is
    /// degenerate.
    pub fn from_expanded(key: &[u8; 64]) -> Option<Self> {
        let address = HsId::from(*key_file::expanded_ed25519(key)?.public().as_bytes());
        let mut expanded = Box::new(Zeroizing::new([0; 64]));
        expanded.copy_from_slice(key);
        Some(Self { expanded, address })
    }

    /// The key in the contents of tor's `hs_ed25519_secret_key`. `None` if that is damaged.
    pub fn from_file(contents: &[u8]) -> Option<Self> {
        Self::from_expanded(contents.strip_prefix(key_file::SECRET_HEADER)?.try_into().ok()?)
    }

    /// The scalar and the hash prefix.
    pub fn expanded(&self) -> &[u8; 64] {
        &self.expanded
    }

    /// The contents of `hs_ed25519_secret_key`.
    pub fn to_file(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new([&key_file::SECRET_HEADER[..], self.expanded()].concat())
    }

    /// The contents of `hs_ed25519_public_key`.
    pub fn public_file(&self) -> Vec<u8> {
        [&key_file::PUBLIC_HEADER[..], self.address.as_ref()].concat()
    }

    /// The service's address.
    pub fn address(&self) -> HsId {
        self.address
    }
}

impl PartialEq for IdentityKey {
    fn eq(&self, other: &Self) -> bool {
        self.expanded().ct_eq(other.expanded()).into()
    }
}

impl fmt::Debug for IdentityKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdentityKey").finish_non_exhaustive()
    }
}
