//! What all circuits of a daemon may hold together: queued data, and for visitors, sockets and
//! circuits.
//!
//! Flow control bounds each stream, but a peer can open many. Past the limit, the circuits whose
//! data has waited longest are destroyed, which spares those that keep up.

mod places;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tearless_host::{OncePerMinute, descriptors, lock};

pub(crate) use places::Activity;
use places::Places;
pub use places::VisitorPermit;

/// How much of the limit there must be for each circuit and stream of a visitor. An idle one takes
/// about half of that, which is not counted as queued data.
const BYTES_PER_CIRCUIT: usize = 16 * 1024;
const BYTES_PER_STREAM: usize = 8 * 1024;

/// Something that holds memory for circuits.
pub(crate) trait Sheddable: Send + Sync {
    /// About when its oldest data came.
    fn oldest(&self) -> Option<Instant>;

    /// Destroys the circuit with that data, and says whether that freed anything.
    fn shed(&self) -> bool;
}

/// The limit on the data that all streams and links of a daemon may queue.
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
    next_ticket: AtomicU64,
    /// Those who hold data, by ticket.
    holders: Mutex<BTreeMap<u64, Weak<dyn Sheddable>>>,
    warning: OncePerMinute,
    visitors_sockets: Places,
    visitors_circuits: Places,
}

impl Budget {
    /// A budget of `limit` bytes, none of them used.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: 0.into(),
            next_ticket: 0.into(),
            holders: Mutex::default(),
            warning: OncePerMinute::default(),
            visitors_sockets: Places::default(),
            visitors_circuits: Places::default(),
        })
    }

    /// Sheds holders if the limit is exceeded. The caller must hold none of their locks.
    pub(crate) fn enforce(&self) {
        if self.used.load(Ordering::Relaxed) <= self.limit {
            return;
        }
        let holders: Vec<_> = lock(&self.holders).values().filter_map(Weak::upgrade).collect();
        let ranked = |index: usize| Some(Reverse((holders[index].oldest()?, index)));
        let mut by_age: BinaryHeap<_> = (0..holders.len()).filter_map(ranked).collect();
        // A tenth more than is needed, or a peer could have us rank all holders for each cell.
        while self.used.load(Ordering::Relaxed) > self.limit - self.limit / 10
            && let Some(Reverse((_, index))) = by_age.pop()
        {
            if holders[index].shed() {
                by_age.extend(ranked(index));
            }
        }
        if self.warning.is_due() {
            tracing::warn!(
                "More than {} MiB of data waits to be read or sent, so the circuits with the oldest \
                 are destroyed. Look for a program that does not read, or raise MaxMemInQueues.",
                self.limit >> 20
            );
        }
    }

    pub(crate) async fn claim_socket(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
    ) -> Option<VisitorPermit> {
        self.visitors_sockets.claim(circuit, activity, self.max_sockets()).await
    }

    pub(crate) async fn claim_circuit(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
    ) -> Option<VisitorPermit> {
        self.visitors_circuits.claim(circuit, activity, self.limit / BYTES_PER_CIRCUIT).await
    }

    /// Takes sockets from visitors if they have more than is now left for them.
    pub async fn reclaim_sockets(&self) {
        self.visitors_sockets.shrink_to(self.max_sockets()).await;
    }

    fn max_sockets(&self) -> usize {
        descriptors::for_visitors().min(self.limit / BYTES_PER_STREAM)
    }
}

/// One holder's share of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    holder: Weak<dyn Sheddable>,
    bytes: usize,
    /// Holdings below this are left out, so that a holder that keeps up takes no shared lock.
    negligible: usize,
    /// While it holds data: its key among the holders, and since when.
    ticket: Option<(u64, Instant)>,
    /// How many bytes must have left, in all, before that time is renewed.
    renewal: u64,
}

impl Account {
    /// An account for a link.
    pub(crate) fn new(budget: Arc<Budget>, holder: Weak<dyn Sheddable>) -> Self {
        Self { budget, holder, bytes: 0, negligible: 64 * 1024, ticket: None, renewal: 0 }
    }

    /// Little is left out of a circuit's account, since one visitor may have thousands of them.
    pub(crate) fn for_circuit(budget: Arc<Budget>, holder: Weak<dyn Sheddable>) -> Self {
        Self { budget, holder, bytes: 0, negligible: 4 * 1024, ticket: None, renewal: 0 }
    }

    pub(crate) fn budget(&self) -> Arc<Budget> {
        self.budget.clone()
    }

    /// About when the holder's oldest data came.
    pub(crate) fn since(&self) -> Option<Instant> {
        self.ticket.map(|(_, since)| since)
    }

    /// Takes the count of all bytes that have left. A busy circuit is never empty, and without this
    /// would be shed ahead of one that only hoards.
    pub(crate) fn note_progress(&mut self, moved: u64) {
        match &mut self.ticket {
            Some((_, since)) if moved >= self.renewal => {
                *since = tearless_host::now();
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
        let Budget { used, next_ticket, holders, .. } = &*self.budget;
        used.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
        self.bytes = bytes;
        if let Some((ticket, _)) = self.ticket.take_if(|_| bytes == 0) {
            lock(holders).remove(&ticket);
        } else if self.ticket.is_none() {
            let ticket = next_ticket.fetch_add(1, Ordering::Relaxed);
            self.ticket = Some((ticket, tearless_host::now()));
            lock(holders).insert(ticket, self.holder.clone());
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
        drop(holders);
        assert_eq!(budget.used.load(Ordering::Relaxed), 0);
    }
}
