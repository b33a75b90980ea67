//! Key rotation (`docs/spec/onion-pass.md`): a service's current and previous key.
//!
//! Rotation bounds a hoard of passes and the memory for spent ones. A key issues for one period and
//! is accepted for one more, so that a visitor has time to come back and top up.

use std::sync::Arc;
use std::time::SystemTime;

use rand::CryptoRng;
use zeroize::Zeroizing;

use crate::codec::{Format, read_all};
use crate::published::{HOUR, MAX_KEYS, seconds};
use crate::{Key, KeyId, Policy, PublishedKeys, ServiceId, Unreadable};

const FORMAT: Format = Format { name: "tearless-pass-keys", version: 1 };

/// A service's keys. A clone shares them and their spent sets, so a rotation can be made on a clone
/// and stored before it takes effect.
#[derive(Clone)]
pub struct KeyRing {
    service: ServiceId,
    pub(crate) policy: Policy,
    /// The newest first.
    pub(crate) keys: Vec<Arc<Key>>,
}

impl KeyRing {
    /// An empty ring. [`Self::maintain`] makes the first key.
    pub fn new(service: ServiceId, policy: Policy) -> Self {
        let period = policy.period.clamp(Policy::MIN_PERIOD, Policy::MAX_PERIOD);
        let max_issued = policy.max_issued.clamp(1, Policy::MAX_ISSUED);
        Self { service, policy: Policy { period, max_issued }, keys: Vec::new() }
    }

    /// Rotates by `policy` from now on.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = Self::new(self.service, policy).policy;
    }

    /// Its keys, the newest first.
    pub fn keys(&self) -> impl Iterator<Item = &Arc<Key>> {
        self.keys.iter()
    }

    /// What the descriptor lists.
    pub fn published(&self, now: SystemTime) -> PublishedKeys {
        PublishedKeys(self.keys().filter(|key| key.is_live(now)).map(|key| key.public).collect())
    }

    /// Replaces a current key that is old, used up or closed, and deletes dead keys with their spent
    /// sets. Returns whether anything changed.
    pub fn maintain(&mut self, now: SystemTime, rng: &mut impl CryptoRng) -> bool {
        if self.keys.first().is_none_or(|current| self.is_due(current, now)) {
            self.rotate(now, rng);
            return true;
        }
        let before = self.keys.len();
        self.keys.retain(|key| key.is_live(now));
        self.keys.len() != before
    }

    /// Makes a new current key. Passes under the one it replaces stay good; older ones do not.
    pub fn rotate(&mut self, now: SystemTime, rng: &mut impl CryptoRng) {
        let mut seed = Zeroizing::new([0; 32]);
        rng.fill_bytes(&mut *seed);
        let created = seconds(now);
        let expires = (created + 2 * self.policy.period.as_secs()).next_multiple_of(HOUR);
        self.keys.retain(|key| key.is_live(now));
        self.keys.splice(..0, Key::derive(self.service, seed, created, expires).map(Arc::new));
        self.keys.truncate(MAX_KEYS);
    }

    /// Takes the keys of another machine's `encoded` ring, or none if that cannot be read. A key that
    /// it has already keeps its counts. Returns whether anything changed.
    ///
    /// A new key knows of no spent pass, so the caller must share a record of those.
    pub fn adopt(&mut self, encoded: &[u8]) -> bool {
        if *self.encode() == encoded {
            return false;
        }
        let other = Self::decode(self.service, self.policy, encoded, |_| true);
        let keys = other.map(|other| other.keys).unwrap_or_default();
        let keys: Vec<_> =
            keys.iter().map(|key| self.key(key.id()).unwrap_or(key).clone()).collect();
        let has_changed = !(keys.is_empty() && self.keys.is_empty());
        self.keys = keys;
        has_changed
    }

    fn is_due(&self, key: &Key, now: SystemTime) -> bool {
        // The key may have been made under a shorter period than today's.
        let period = self.policy.period.as_secs().min((key.public.expires - key.created) / 2);
        key.is_closed()
            || key.issued() >= self.policy.max_issued
            || seconds(now) >= key.created + period
            || key.public.check_life(now).is_err()
    }

    pub(crate) fn key(&self, id: KeyId) -> Option<&Arc<Key>> {
        self.keys().find(|key| key.id() == id)
    }

    /// The secret keys, for storage. What they issued and what was spent is stored apart.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        FORMAT.seal(33 + 48 * self.keys.len(), |out| {
            out.extend(self.service.0);
            out.push(self.keys.len() as u8);
            for key in &self.keys {
                out.extend(key.seed.iter());
                out.extend(key.created.to_be_bytes());
                out.extend(key.public.expires.to_be_bytes());
            }
        })
    }

    /// Reads a stored ring. `restore` gives each key back its count and all its spent passes, or
    /// returns false, which closes that key.
    ///
    /// Another service's ring counts as damaged: publishing its keys would link the two addresses.
    pub fn decode(
        service: ServiceId,
        policy: Policy,
        bytes: &[u8],
        mut restore: impl FnMut(&Arc<Key>) -> bool,
    ) -> Result<Self, Unreadable> {
        let keys = read_all(FORMAT.open(bytes)?, |reader| {
            reader.array().filter(|owner| *owner == service.0)?;
            reader.list(MAX_KEYS, |reader| {
                let seed = Zeroizing::new(reader.array()?);
                Key::derive(service, seed, reader.u64()?, reader.u64()?).map(Arc::new)
            })
        });
        let keys = keys.ok_or(Unreadable::Damaged)?;
        for key in &keys {
            if !restore(key) {
                key.close();
            }
        }
        Ok(Self { keys, ..Self::new(service, policy) })
    }
}
