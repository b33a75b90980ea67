//! Limits what one IP address may hold.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

type Counts = Arc<Mutex<HashMap<IpAddr, usize>>>;

/// One subscriber has a whole IPv6 /64.
fn subscriber(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
        ipv4 => ipv4,
    }
}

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

    /// `None` if the address is at its limit.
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
pub(crate) struct Pending {
    total: Arc<Semaphore>,
    shares: Counter,
}

/// One piece of such work, until this is dropped.
pub(crate) type Turn = (Counted, OwnedSemaphorePermit);

impl Pending {
    pub(crate) fn new((total, share): (usize, usize)) -> Self {
        Self { total: Arc::new(Semaphore::new(total)), shares: Counter::new(share) }
    }

    pub(crate) fn admit(&self, address: IpAddr) -> Option<Turn> {
        Some((self.shares.admit(address)?, self.total.clone().try_acquire_owned().ok()?))
    }
}

/// Each address's offences, and when the last was. An offence costs its sender a megabyte, which
/// keeps the table small.
#[derive(Default)]
pub(crate) struct Strikes(Mutex<HashMap<IpAddr, (u32, Instant)>>);

impl Strikes {
    const LIMIT: u32 = 3;
    const MEMORY: Duration = Duration::from_secs(3600);

    pub(crate) fn add(&self, address: IpAddr) {
        let (mut strikes, now) = (lock(&self.0), Instant::now());
        strikes.retain(|_, (_, last)| now < *last + Self::MEMORY);
        let entry = strikes.entry(subscriber(address)).or_insert((0, now));
        *entry = (entry.0 + 1, now);
    }

    pub(crate) fn bars(&self, address: IpAddr) -> bool {
        let entry = lock(&self.0).get(&subscriber(address)).copied();
        entry.is_some_and(|(count, last)| count >= Self::LIMIT && last.elapsed() < Self::MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_address_leaves_turns_for_others() {
        let pending = Pending::new((3, 2));
        let turns = [1, 1, 1, 2, 3].map(|host| pending.admit([192, 0, 2, host].into()));
        assert_eq!(turns.each_ref().map(Option::is_some), [true, true, false, true, false]);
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
