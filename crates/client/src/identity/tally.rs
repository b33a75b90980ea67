//! Counts what came of one identity's visits, for its user (`docs/reference/monitoring.md`).
//!
//! The counts by site are a record of visits. So they stay in memory, for few sites and not for
//! long, and go with the identity.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use tearless_host::lock;
use tokio::time::Instant;
use tor_hscrypto::pk::HsId;

const MAX_SITES: usize = 256;
const MEMORY: Duration = Duration::from_secs(3600);

/// What came of visits to onion services.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VisitCounts {
    /// The circuits that reached a service.
    pub connections: u64,
    /// Those of them whose end-to-end keys are post-quantum.
    pub post_quantum: u64,
    /// The passes that were collected.
    pub passes_earned: u64,
    /// The passes that were shown, and answered.
    pub passes_spent: u64,
    /// The passes that were shown, and got no answer that the visit used.
    pub passes_lost: u64,
}

/// A client's visits since its last new identity.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Visits {
    /// Of all sites.
    pub total: VisitCounts,
    /// Of up to 256 sites that it has visited within the hour, the latest first.
    pub sites: Vec<(HsId, VisitCounts)>,
}

#[derive(Default)]
pub(crate) struct Tally {
    total: Mutex<VisitCounts>,
    /// The latest comes first.
    sites: Mutex<VecDeque<Site>>,
}

struct Site {
    address: HsId,
    counted: Instant,
    counts: VisitCounts,
}

impl Tally {
    pub(crate) fn count(&self, address: HsId, add: impl Fn(&mut VisitCounts)) {
        add(&mut lock(&self.total));
        self.forget_old_sites();
        let mut sites = lock(&self.sites);
        let known = sites.iter().position(|site| site.address == address);
        let known = known.and_then(|index| sites.remove(index));
        let mut counts = known.map(|site| site.counts).unwrap_or_default();
        add(&mut counts);
        sites.push_front(Site { address, counted: Instant::now(), counts });
        sites.truncate(MAX_SITES);
    }

    pub(crate) fn forget_old_sites(&self) {
        lock(&self.sites).retain(|site| site.counted.elapsed() < MEMORY);
    }

    pub(crate) fn visits(&self) -> Visits {
        self.forget_old_sites();
        let sites = lock(&self.sites).iter().map(|site| (site.address, site.counts)).collect();
        Visits { total: *lock(&self.total), sites }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn few_sites_are_remembered_and_only_for_an_hour_but_the_total_stays() {
        let tally = Tally::default();
        for number in (0..300u16).chain([299]) {
            let mut address = [0; 32];
            address[..2].copy_from_slice(&number.to_be_bytes());
            tally.count(address.into(), |counts| counts.connections += 1);
        }
        let sites = tally.visits().sites;
        assert_eq!((sites.len(), sites[0].1.connections), (MAX_SITES, 2));
        tokio::time::sleep(MEMORY).await;
        let visits = tally.visits();
        assert_eq!((visits.sites.len(), visits.total.connections), (0, 301));
    }
}
