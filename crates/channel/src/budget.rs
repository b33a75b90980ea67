//! One limit on the data that waits to be read or sent, in all streams and links.
//!
//! Flow control bounds each stream, but a peer can open many. Past the limit, the circuits whose
//! data has waited longest are destroyed, which spares those that keep up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tearless_host::lock;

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
}

impl Budget {
    /// A budget of `limit` bytes, none of them used.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: 0.into(), next_ticket: 0.into(), holders: Mutex::default() })
    }

    /// Sheds holders until the budget is met. The caller must hold none of their locks.
    pub(crate) fn enforce(&self) {
        while self.used.load(Ordering::Relaxed) > self.limit {
            let holders: Vec<_> = lock(&self.holders).values().filter_map(Weak::upgrade).collect();
            let oldest = holders
                .iter()
                .filter_map(|holder| Some((holder.oldest()?, holder)))
                .min_by_key(|entry| entry.0);
            if !oldest.is_some_and(|(_, holder)| holder.shed()) {
                return;
            }
            tracing::debug!("Over the memory limit: dropped the circuit with the oldest data.");
        }
    }
}

/// One holder's share of the budget.
pub(crate) struct Account {
    budget: Arc<Budget>,
    holder: Weak<dyn Sheddable>,
    bytes: usize,
    /// While it holds data: its key among the holders, and since when.
    ticket: Option<(u64, Instant)>,
    /// How many bytes must have left, in all, before that time is renewed.
    renewal: u64,
}

impl Account {
    /// Holdings below this are left out, so that a circuit that keeps up takes no shared lock.
    const NEGLIGIBLE: usize = 64 * 1024;

    pub(crate) fn new(budget: Arc<Budget>, holder: Weak<dyn Sheddable>) -> Self {
        Self { budget, holder, bytes: 0, ticket: None, renewal: 0 }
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
                (*since, self.renewal) = (tearless_host::now(), moved + self.bytes as u64);
            }
            Some(_) => {}
            None => self.renewal = 0,
        }
    }

    pub(crate) fn set(&mut self, bytes: usize) {
        let bytes = if bytes < Self::NEGLIGIBLE { 0 } else { bytes };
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
