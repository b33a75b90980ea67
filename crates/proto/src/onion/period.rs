//! A service's keys for one time period
//! (<https://spec.torproject.org/rend-spec/deriving-keys.html>).

use std::time::Duration;

use curve25519_dalek::edwards::CompressedEdwardsY;
use rand::CryptoRng;
use tor_hscrypto::ope::AesOpeKey;
use tor_hscrypto::pk::{HsBlindId, HsId, HsIdKey, HsIdKeypair};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};
use zeroize::Zeroizing;

use crate::crypto::join_secret;

/// Shows that its holder knows a service's address. It changes with every period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subcredential(pub(super) [u8; 32]);

/// What anyone who knows the address can derive for a period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Blinded {
    /// The blinded key, under which directories file the descriptor.
    pub id: HsBlindId,
    /// The key to the descriptor and to introductions.
    pub subcredential: Subcredential,
}

impl Blinded {
    /// Returns `None` if the address does not hold a usable key. A torsion component would give one
    /// key several addresses, and anyone can sign for a key of small order.
    pub fn new(address: HsId, period: TimePeriod) -> Option<Self> {
        let point = CompressedEdwardsY(*address.as_ref()).decompress();
        point.filter(|point| point.is_torsion_free() && !point.is_small_order())?;
        let (key, subcredential) =
            HsIdKey::try_from(address).ok()?.compute_blinded_key(period).ok()?;
        Some(Self { id: key.id(), subcredential: Subcredential(subcredential.into()) })
    }
}

/// What only the service can derive for a period.
pub struct BlindedSecret {
    pub(super) public: Blinded,
    pub(super) blinded: ExpandedKeypair,
    /// The short-term key that signs this period's descriptors.
    pub(super) signing: Keypair,
    counter_key: AesOpeKey,
}

impl BlindedSecret {
    /// Returns `None` if the key or the period is degenerate.
    pub fn new(
        identity: &HsIdKeypair,
        period: TimePeriod,
        rng: &mut impl CryptoRng,
    ) -> Option<Self> {
        let (key, blinded, subcredential) = identity.compute_blinded_key(period).ok()?;
        let blinded = ExpandedKeypair::from(blinded);
        // tor hashes its label with the terminating NUL. Matching it makes our counters continue
        // tor's, so that directories accept our descriptor in place of the one that tor left.
        let secret = Zeroizing::new(blinded.to_secret_key_bytes());
        let counter_key = AesOpeKey::from_secret(&join_secret(&[&[0], &secret[..]]));
        Some(Self {
            public: Blinded { id: key.id(), subcredential: Subcredential(subcredential.into()) },
            blinded,
            signing: Keypair::generate(rng),
            counter_key,
        })
    }

    /// The public half.
    pub fn public(&self) -> &Blinded {
        &self.public
    }

    /// The revision counter at this `age` of the period's shared random value. It rises every
    /// second, without showing our clock to directories.
    pub fn revision(&self, age: Duration) -> u64 {
        // The cost is linear in the input, which a wrong clock could make huge.
        const MAX_SECONDS: u64 = 1 << 22;
        self.counter_key.encrypt((age.as_secs().min(MAX_SECONDS) as u32).into())
    }
}
