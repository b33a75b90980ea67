//! Limits what one IP address may hold at a time. These limits are the relay's own and always
//! apply, unlike those in `dos`, which the consensus sets.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};

use tearless_host::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

type Counts = Arc<Mutex<HashMap<IpAddr, usize>>>;

/// The address under which `address` is counted. For IPv6 that is its /64, since one subscriber has
/// all of those.
pub(crate) fn subscriber(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ipv4 => ipv4,
    }
}

/// Counts how many of one kind of thing each address holds, up to a limit.
pub(crate) struct Counter {
    limit: usize,
    counts: Counts,
}

/// One thing that an address holds, until this is dropped.
pub(crate) struct Counted {
    address: IpAddr,
    counts: Counts,
}

impl Counter {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, counts: Counts::default() }
    }

    /// Counts one more thing for `address`, or returns `None` if it is at its limit.
    pub(crate) fn admit(&self, address: IpAddr) -> Option<Counted> {
        let address = subscriber(address);
        let mut counts = lock(&self.counts);
        (counts.get(&address).copied().unwrap_or(0) < self.limit).then(|| {
            *counts.entry(address).or_default() += 1;
            Counted { address, counts: self.counts.clone() }
        })
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(&self.counts).entry(self.address) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// A limit on work in progress, of which one address can take only a share.
pub(crate) struct WorkLimit {
    total: Arc<Semaphore>,
    shares: Counter,
}

/// Stands for one piece of work in progress, until it is dropped.
pub(crate) struct WorkPermit {
    _of_share: Counted,
    _of_total: OwnedSemaphorePermit,
}

impl WorkLimit {
    pub(crate) fn new(total: usize, share: usize) -> Self {
        Self { total: Arc::new(Semaphore::new(total)), shares: Counter::new(share) }
    }

    pub(crate) fn admit(&self, address: IpAddr) -> Option<WorkPermit> {
        Some(WorkPermit {
            _of_share: self.shares.admit(address)?,
            _of_total: self.total.clone().try_acquire_owned().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_leaves_permits_for_others() {
        let pending = WorkLimit::new(3, 2);
        let permits = [1, 1, 1, 2, 3].map(|host| pending.admit([192, 0, 2, host].into()));
        assert_eq!(permits.each_ref().map(Option::is_some), [true, true, false, true, false]);
    }

    #[test]
    fn an_address_counts_once_however_it_is_spelt() {
        let counter = Counter::new(1);
        let admit = |address: &str| counter.admit(address.parse().unwrap());
        let held = ["192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8:0:1::1"]
            .map(|address| admit(address).unwrap());
        assert!(
            ["192.0.2.1", "::ffff:192.0.2.2", "2001:db8::ffff"]
                .iter()
                .all(|address| admit(address).is_none())
        );
        drop(held);
        assert!(lock(&counter.counts).is_empty() && admit("192.0.2.1").is_some());
    }
}
