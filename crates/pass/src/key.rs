//! One of a service's secret keys, with its counts of what was issued and spent, and the policy
//! that says how long a key serves.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use voprf::{Group, VoprfServer};
use zeroize::Zeroizing;

use crate::published::{DAY, seconds};
use crate::spent::SpentSet;
use crate::token::Suite;
use crate::{Fingerprint, KeyId, MAX_BATCH, PublishedKey, ServiceId};

/// When a new key takes over. A value out of range counts as the nearest one in range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// A new key takes over after this long. A key is valid for twice as long.
    pub period: Duration,
    /// A new key takes over after this many passes. The last batch may run over.
    pub max_issued: u64,
}

impl Policy {
    /// The shortest period whose keys clients accept throughout.
    pub const MIN_PERIOD: Duration = Duration::from_secs(DAY);
    /// The longest period whose keys clients accept throughout.
    pub const MAX_PERIOD: Duration = Duration::from_secs(30 * DAY);
    /// The highest `max_issued`.
    pub const MAX_ISSUED: u64 = 10_000_000;
}

impl Default for Policy {
    fn default() -> Self {
        Self { period: Duration::from_secs(7 * DAY), max_issued: 1_000_000 }
    }
}

/// A key in a [`KeyRing`](crate::KeyRing). Its public methods are for whoever stores the ring.
pub struct Key {
    pub(crate) service: ServiceId,
    pub(crate) seed: Zeroizing<[u8; 32]>,
    pub(crate) server: VoprfServer<Suite>,
    pub(crate) public: PublishedKey,
    pub(crate) created: u64,
    pub(crate) issued: AtomicU64,
    pub(crate) spent: SpentSet,
    closed: AtomicBool,
}

impl Key {
    /// No key issues more than this, so only a fault can fill its spent set.
    pub const MAX_SPENT: usize = Policy::MAX_ISSUED as usize + MAX_BATCH;

    pub(crate) fn derive(
        service: ServiceId,
        seed: Zeroizing<[u8; 32]>,
        created: u64,
        expires: u64,
    ) -> Option<Self> {
        let server = VoprfServer::<Suite>::new_from_seed(&*seed, b"Tearless pass v1").ok()?;
        let element = Suite::serialize_elem(server.get_public_key()).into();
        let public = PublishedKey::new(element, expires).filter(|_| created <= expires)?;
        let hash = Hmac::<Sha256>::new_from_slice(&*seed).ok()?;
        let hash = hash.chain_update(b"Tearless pass v1 spent").finalize().into_bytes();
        let hash = Zeroizing::new(<[u8; 32]>::from(hash));
        let spent = SpentSet::new(Zeroizing::new(*hash.first_chunk()?), Self::MAX_SPENT);
        let issued = AtomicU64::new(0);
        let closed = AtomicBool::new(false);
        Some(Self { service, seed, server, public, created, issued, spent, closed })
    }

    /// The id by which requests and passes name it.
    pub fn id(&self) -> KeyId {
        self.public.id()
    }

    /// When it was made.
    pub fn created(&self) -> SystemTime {
        let since_1970 = Duration::from_secs(self.created);
        SystemTime::UNIX_EPOCH.checked_add(since_1970).unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// How many passes it has issued.
    pub fn issued(&self) -> u64 {
        self.issued.load(SeqCst)
    }

    /// Restores the stored count of issued passes.
    pub fn restore_issued(&self, count: u64) {
        self.issued.fetch_max(count, SeqCst);
    }

    /// Restores one stored spent pass.
    pub fn restore_spent(&self, pass: Fingerprint) {
        // A repeat is harmless, and a set that is full closes the key.
        let _ = self.spent.insert(pass);
    }

    /// Refuses its passes from now on, because the record of spent ones is in doubt.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(SeqCst) || self.spent.is_full()
    }

    pub(crate) fn is_live(&self, now: SystemTime) -> bool {
        !self.is_closed() && seconds(now) < self.public.expires
    }
}
