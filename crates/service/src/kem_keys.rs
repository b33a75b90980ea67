//! The ML-KEM keys in a service's descriptors, with which the post-quantum upgrade costs no round
//! trip. `docs/spec/post-quantum-upgrade.md` specifies their use.
//!
//! They live only in memory, and not for long: with a recording and a quantum computer, a key shows
//! what clients sent before their fresh exchange was over. A client that names a key which is gone
//! still gets the upgrade.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::lock;
use tearless_proto::{KemKey, KemSecret};
use tokio::time::{Instant, sleep_until};

/// How long a key goes into new descriptors.
const PUBLISHED_FOR: Duration = Duration::from_secs(3600);
/// How long a key is kept: the hour in which it is published, up to two more until the directory
/// gets the next descriptor, and three in a client's cache.
const KEPT_FOR: Duration = Duration::from_secs(6 * 3600);

/// Each key with the time at which it was made, oldest first.
#[derive(Default)]
pub(crate) struct KemKeys(Mutex<VecDeque<(Instant, Arc<KemSecret>)>>);

impl KemKeys {
    /// The key for a descriptor that is being made. A new key never causes an upload, since the
    /// guard would see uploads at times when tor makes none.
    pub(crate) fn current(&self) -> KemKey {
        let mut keys = lock(&self.0);
        if let Some((_, key)) = keys.back().filter(|(made, _)| made.elapsed() < PUBLISHED_FOR) {
            return key.public().clone();
        }
        let key = Arc::new(KemSecret::generate());
        keys.push_back((Instant::now(), key.clone()));
        key.public().clone()
    }

    /// The keys that clients may name.
    pub(crate) fn all(&self) -> Vec<Arc<KemSecret>> {
        lock(&self.0).iter().map(|(_, key)| key.clone()).collect()
    }

    /// Erases each key when its time is over. Never returns.
    pub(crate) async fn keep_erasing(&self) {
        loop {
            let oldest = lock(&self.0).front().map_or_else(Instant::now, |(made, _)| *made);
            sleep_until(oldest + KEPT_FOR).await;
            lock(&self.0).retain(|(made, _)| made.elapsed() < KEPT_FOR);
        }
    }

    pub(crate) fn erase_all(&self) {
        lock(&self.0).clear();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_key_is_published_for_an_hour_and_erased_after_six_even_if_nobody_asks() {
        let keys = KemKeys::default();
        let wait = async |minutes: u64| {
            timeout(Duration::from_secs(60 * minutes), keys.keep_erasing()).await.unwrap_err()
        };
        let first = keys.current();
        let secret = Arc::downgrade(&keys.all()[0]);
        wait(59).await;
        assert_eq!(keys.current(), first);
        wait(2).await;
        let second = keys.current();
        assert_ne!(second, first);

        wait(298).await;
        assert_eq!(keys.all().len(), 2);
        wait(2).await;
        assert!(secret.upgrade().is_none(), "something still holds the first key");
        assert_eq!(keys.all()[0].public(), &second);
        wait(61).await;
        assert!(keys.all().is_empty());
    }
}
