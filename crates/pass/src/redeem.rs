//! Redemption (`docs/spec/onion-pass.md`): a pass in INTRODUCE1, and the service's three steps
//! to accept it.
//!
//! The token's secret never travels. It keys a MAC over the request, so the introduction point,
//! which reads the extension, cannot move the pass to a request of its own.

use std::sync::Arc;
use std::time::SystemTime;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::codec::read_all;
use crate::spent::InsertError;
use crate::token::{self, Nonce};
use crate::{Fingerprint, Key, KeyId, KeyRing};

/// The length of the extension's body: key id, nonce and MAC.
pub const EXTENSION_LEN: usize = 8 + 32 + 32;

/// Why a service does not accept a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The extension has the wrong length.
    #[error("the pass is malformed")]
    Malformed,
    /// Its key is unknown, expired or closed.
    #[error("the pass is under no live key")]
    DeadKey,
    /// It has been used before.
    #[error("the pass is already spent")]
    Spent,
    /// It was never issued by this service, or was made for another request.
    #[error("the pass is forged")]
    Forged,
}

/// One admission to one service. It cannot be copied, since showing it twice links two visits.
pub struct Pass {
    pub(crate) key: KeyId,
    /// Boxed, so that moving the pass leaves no copy behind.
    pub(crate) token: Box<Token>,
}

pub(crate) struct Token {
    pub(crate) nonce: Zeroizing<Nonce>,
    pub(crate) secret: Zeroizing<[u8; 32]>,
}

impl Pass {
    /// The body of the extension, good only for the request that `covered` makes up. The slices are
    /// simply concatenated, so all but the last must have a fixed length.
    pub fn present(self, covered: &[&[u8]]) -> [u8; EXTENSION_LEN] {
        let Token { nonce, secret } = &*self.token;
        let mut body = [0; EXTENSION_LEN];
        body[..8].copy_from_slice(&self.key.0);
        body[8..40].copy_from_slice(&**nonce);
        body[40..].copy_from_slice(&mac(secret, self.key, nonce, covered).finalize().into_bytes());
        body
    }
}

fn mac(secret: &[u8; 32], key: KeyId, nonce: &Nonce, covered: &[&[u8]]) -> Hmac<Sha256> {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    let own: [&[u8]; 3] = [b"Tearless pass v1 redeem", &key.0, nonce];
    own.iter().chain(covered).fold(mac, Mac::chain_update)
}

/// A pass that is worth checking. It borrows nothing, so it can wait in a queue for any thread.
pub struct Claim {
    key: Arc<Key>,
    nonce: Nonce,
    mac: [u8; 32],
    fingerprint: Fingerprint,
}

/// A genuine pass, which admits nobody until it is recorded.
#[must_use]
pub struct Verified {
    key: KeyId,
    fingerprint: Fingerprint,
}

impl KeyRing {
    /// The first step, which is cheap: parses the extension's body, and refuses dead keys and spent
    /// passes.
    pub fn screen(&self, extension: &[u8], now: SystemTime) -> Result<Claim, Rejection> {
        let fields = read_all(extension, |r| Some((KeyId(r.array()?), r.array()?, r.array()?)));
        let (id, nonce, mac) = fields.ok_or(Rejection::Malformed)?;
        let key = self.key(id).filter(|key| key.is_live(now)).ok_or(Rejection::DeadKey)?;
        let fingerprint = key.spent.fingerprint(&nonce);
        if key.spent.contains(fingerprint) {
            return Err(Rejection::Spent);
        }
        Ok(Claim { key: key.clone(), nonce, mac, fingerprint })
    }

    /// The third step, which is atomic: of all who record the same pass, one succeeds. Returns what
    /// to store.
    pub fn record(&self, pass: Verified) -> Result<(KeyId, Fingerprint), Rejection> {
        let key = self.key(pass.key).filter(|key| !key.is_closed()).ok_or(Rejection::DeadKey)?;
        key.spent.insert(pass.fingerprint).map_err(|error| match error {
            InsertError::AlreadySpent => Rejection::Spent,
            InsertError::Full => Rejection::DeadKey,
        })?;
        Ok((pass.key, pass.fingerprint))
    }
}

impl Claim {
    /// The second step, which costs one scalar multiplication and holds no lock. `covered` is as
    /// for [`Pass::present`]. A failure records nothing, so someone who has only seen the nonce of
    /// a pass cannot use that pass up.
    pub fn verify(self, covered: &[&[u8]]) -> Result<Verified, Rejection> {
        // Copies of one pass may have queued up behind the first.
        if self.key.spent.contains(self.fingerprint) {
            return Err(Rejection::Spent);
        }
        let output = self.key.server.evaluate(&token::input(self.key.service, &self.nonce));
        let secret = token::secret(output.map_err(|_| Rejection::Forged)?);
        let expected = mac(&secret, self.key.id(), &self.nonce, covered);
        // This compares in constant time.
        expected.verify_slice(&self.mac).map_err(|_| Rejection::Forged)?;
        Ok(Verified { key: self.key.id(), fingerprint: self.fingerprint })
    }
}
