//! Limits what all circuits may hold together: queued data, and the sockets and circuits of
//! visitors (<https://spec.torproject.org/dos-spec/>).
//!
//! Flow control bounds each stream, but a peer can open many. Past the limit, the circuits whose
//! data has waited longest are destroyed, which spares those that keep up.

mod permits;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tearless_host::{OncePerMinute, descriptors, lock};

pub(crate) use permits::Activity;
use permits::Permits;
pub use permits::VisitorPermit;

/// The memory limit divided by these gives the most circuits and streams that visitors may have.
/// An idle one takes about half as much, which is not counted as queued data.
const BYTES_PER_CIRCUIT: usize = 16 * 1024;
const BYTES_PER_STREAM: usize = 8 * 1024;

/// Something that holds memory for circuits.
pub(crate) trait Sheddable: Send + Sync {
    /// The approximate time at which its oldest data arrived.
    fn oldest(&self) -> Option<Instant>;

    /// Destroys the circuit with that data, and says whether that freed anything.
    fn shed(&self) -> bool;

    /// Whether the data is from a site that our client visits. That site could fill the budget on
    /// purpose, to leave a line in its visitor's log.
    fn is_a_visit(&self) -> bool {
        false
    }
}

/// The limit on the data that all streams and links of a daemon may queue.
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
    next_key: AtomicU64,
    /// Everything that holds data just now.
    holders: Mutex<BTreeMap<u64, Weak<dyn Sheddable>>>,
    warning: OncePerMinute,
    socket_permits: Permits,
    circuit_permits: Permits,
}

impl Budget {
    /// A budget of `limit` bytes, none of them used.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: limit.into(),
            used: 0.into(),
            next_key: 0.into(),
            holders: Mutex::default(),
            warning: OncePerMinute::default(),
            socket_permits: Permits::default(),
            circuit_permits: Permits::default(),
        })
    }

    /// Changes the limit. If more than that is held, the excess is shed when data next arrives.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    /// Sheds holders if the limit is exceeded. The caller must hold none of their locks.
    pub(crate) fn enforce(&self) {
        let limit = self.limit();
        if self.used.load(Ordering::Relaxed) <= limit {
            return;
        }
        let holders: Vec<_> = lock(&self.holders).values().filter_map(Weak::upgrade).collect();
        let ranked = |index: usize| Some(Reverse((holders[index].oldest()?, index)));
        let mut by_age: BinaryHeap<_> = (0..holders.len()).filter_map(ranked).collect();
        let mut only_visits = true;
        // We free a tenth more than is needed. Otherwise a peer could make us rank every holder
        // for each cell that it sends.
        while self.used.load(Ordering::Relaxed) > limit - limit / 10
            && let Some(Reverse((_, index))) = by_age.pop()
        {
            if holders[index].shed() {
                only_visits &= holders[index].is_a_visit();
                by_age.extend(ranked(index));
            }
        }
        if only_visits {
            tracing::debug!("A client's circuits were destroyed to keep within MaxMemInQueues.");
        } else if self.warning.is_due() {
            tracing::warn!(
                "More than {} MiB of data waits to be read or sent, so the circuits with the oldest \
                 are destroyed. Look for a program that does not read, or raise MaxMemInQueues.",
                limit >> 20
            );
        }
    }

    pub(crate) async fn claim_socket(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
    ) -> Option<VisitorPermit> {
        self.socket_permits.claim(circuit, activity, self.max_sockets()).await
    }

    pub(crate) async fn claim_circuit(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
    ) -> Option<VisitorPermit> {
        self.circuit_permits.claim(circuit, activity, self.limit() / BYTES_PER_CIRCUIT).await
    }

    /// Takes sockets from visitors if they have more than is now left for them.
    pub async fn reclaim_sockets(&self) {
        self.socket_permits.shrink_to(self.max_sockets()).await;
    }

    fn max_sockets(&self) -> usize {
        descriptors::for_visitors().min(self.limit() / BYTES_PER_STREAM)
    }
}

/// One holder's share of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    holder: Weak<dyn Sheddable>,
    bytes: usize,
    /// Holdings below this are left out, so that a holder that keeps up takes no shared lock.
    negligible: usize,
    /// It is set while the account has bytes in it.
    holding: Option<Holding>,
    /// The total of sent bytes at which all the data that was held at `Holding::since` has left.
    renewal: u64,
}

#[derive(Clone, Copy)]
struct Holding {
    /// The holder's key in `Budget::holders`.
    key: u64,
    since: Instant,
}

impl Account {
    /// An account for a link.
    pub(crate) fn new(budget: Arc<Budget>, holder: Weak<dyn Sheddable>) -> Self {
        Self { budget, holder, bytes: 0, negligible: 64 * 1024, holding: None, renewal: 0 }
    }

    /// Little is left out of a circuit's account, since one visitor may have thousands of them.
    pub(crate) fn for_circuit(budget: Arc<Budget>, holder: Weak<dyn Sheddable>) -> Self {
        Self { budget, holder, bytes: 0, negligible: 4 * 1024, holding: None, renewal: 0 }
    }

    pub(crate) fn budget(&self) -> Arc<Budget> {
        self.budget.clone()
    }

    /// The approximate time at which the holder's oldest data arrived.
    pub(crate) fn since(&self) -> Option<Instant> {
        self.holding.map(|holding| holding.since)
    }

    /// Takes the count of all bytes that have left. A busy circuit is never empty, and without this
    /// would be shed ahead of one that only hoards.
    pub(crate) fn note_progress(&mut self, moved: u64) {
        match &mut self.holding {
            Some(holding) if moved >= self.renewal => {
                holding.since = tearless_host::now();
                self.renewal = moved + self.bytes as u64;
            }
            Some(_) => {}
            None => self.renewal = 0,
        }
    }

    pub(crate) fn set(&mut self, bytes: usize) {
        let bytes = if bytes < self.negligible { 0 } else { bytes };
        if bytes == self.bytes {
            return;
        }
        let budget = &self.budget;
        budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
        self.bytes = bytes;
        if let Some(holding) = self.holding.take_if(|_| bytes == 0) {
            lock(&budget.holders).remove(&holding.key);
        } else if self.holding.is_none() {
            let key = budget.next_key.fetch_add(1, Ordering::Relaxed);
            self.holding = Some(Holding { key, since: tearless_host::now() });
            lock(&budget.holders).insert(key, self.holder.clone());
        }
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Holder(Mutex<Account>);

    impl Sheddable for Holder {
        fn oldest(&self) -> Option<Instant> {
            lock(&self.0).since()
        }

        fn shed(&self) -> bool {
            lock(&self.0).set(0);
            true
        }
    }

    #[test]
    fn the_oldest_data_goes_first_and_only_until_the_limit_is_met() {
        const MB: usize = 1 << 20;
        let budget = Budget::new(5 * MB);
        let holders = [(); 3].map(|()| {
            Arc::new_cyclic(|me: &Weak<Holder>| {
                Holder(Account::new(budget.clone(), me.clone()).into())
            })
        });
        // The first holder's reader catches up, so its later data is the newest.
        for (index, bytes) in [(0, MB), (1, 2 * MB), (2, 2 * MB), (0, 0), (0, 2 * MB)] {
            lock(&holders[index].0).set(bytes);
            budget.enforce();
        }
        assert_eq!(holders.each_ref().map(|holder| lock(&holder.0).bytes), [2 * MB, 0, 2 * MB]);
        budget.set_limit(3 * MB);
        budget.enforce();
        assert_eq!(holders.each_ref().map(|holder| lock(&holder.0).bytes), [2 * MB, 0, 0]);
        drop(holders);
        assert_eq!(budget.used.load(Ordering::Relaxed), 0);
    }
}
