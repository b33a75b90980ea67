//! Which passes a connection may spend, and where those that it earns go
//! (`docs/spec/onion-pass.md`).
//!
//! A service sees whether a visitor asks for passes, and so whether it has some. Passes are thus as
//! good as a cookie, and are confined like one: each isolation has its own purse for each service,
//! in memory. Only a service that the user keeps has one purse for all, which is in the wallet.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tearless_host::lock;
use tearless_pass::{BadKeys, Earned, Pass, PublishedKeys, Wallet as Passes};
use tokio::time::Instant;
use tor_hscrypto::pk::HsId;

use crate::isolation::IsolationToken;
use crate::wallet::{Wallet, service_id};

const MAX_PURSES: usize = 1024;
/// How many passes from one purse may go unanswered within [`UNANSWERED_WINDOW`].
pub(crate) const MAX_UNANSWERED: usize = 3;
pub(crate) const UNANSWERED_WINDOW: Duration = Duration::from_secs(60);

/// When each pass was sent that one service has not answered. Counting from the sending covers
/// every way to lose one: a flood, a hostile introduction point, and an application that hangs up.
#[derive(Clone, Default)]
pub(crate) struct Unanswered(Arc<Mutex<Vec<Instant>>>);

impl Unanswered {
    pub(crate) fn has_room(&self) -> bool {
        let mut sent = lock(&self.0);
        sent.retain(|at| at.elapsed() < UNANSWERED_WINDOW);
        sent.len() < MAX_UNANSWERED
    }

    pub(crate) fn note_sent(&self) {
        lock(&self.0).push(Instant::now());
    }

    pub(crate) fn note_answer(&self) {
        lock(&self.0).pop();
    }
}

/// The passes for one service, and all else about them that the service could observe.
pub(crate) struct Purse {
    address: HsId,
    place: Place,
    pub(crate) unanswered: Unanswered,
    /// Held while a circuit works for a batch, so that others do not work for one too.
    pub(crate) working: tokio::sync::Mutex<()>,
}

enum Place {
    /// They belong to this isolation, and hold the keys that it alone has seen.
    Memory(IsolationToken, Mutex<Passes>),
    Wallet(Arc<Wallet>),
}

impl Purse {
    /// Whether it has any pass.
    pub(crate) async fn holds(&self, now: SystemTime) -> bool {
        let service = service_id(self.address);
        let balances = self.change(now, move |passes| passes.list(now)).await;
        balances.is_some_and(|all| all.iter().any(|balance| balance.service == service))
    }

    /// Removes a pass under one of `keys`. If that cannot be stored, there is no pass.
    pub(crate) async fn take(&self, keys: PublishedKeys, now: SystemTime) -> Option<Pass> {
        let service = service_id(self.address);
        self.change(now, move |passes| passes.take(service, &keys, now)).await?
    }

    /// How many passes to earn now, or why this service's keys are not to be used.
    pub(crate) async fn wanted(
        &self,
        keys: PublishedKeys,
        now: SystemTime,
    ) -> Result<usize, BadKeys> {
        if matches!(&self.place, Place::Wallet(wallet) if wallet.failed_lately(now)) {
            return Ok(0);
        }
        let service = service_id(self.address);
        self.change(now, move |passes| passes.wanted(service, &keys, now)).await.unwrap_or(Ok(0))
    }

    /// Adds a batch, and returns whether it could be stored.
    pub(crate) async fn deposit(&self, earned: Earned, now: SystemTime) -> bool {
        self.change(now, move |passes| passes.deposit(earned, now)).await.is_some()
    }

    async fn change<T: Send + 'static>(
        &self,
        now: SystemTime,
        edit: impl FnOnce(&mut Passes) -> T + Send + 'static,
    ) -> Option<T> {
        match &self.place {
            Place::Memory(_, passes) => Some(edit(&mut lock(passes))),
            Place::Wallet(wallet) => {
                let wallet = wallet.clone();
                let address = self.address;
                tokio::task::spawn_blocking(move || wallet.change(address, now, edit)).await.ok()?
            }
        }
    }

    fn in_memory(&self) -> Option<&Mutex<Passes>> {
        match &self.place {
            Place::Memory(_, passes) => Some(passes),
            Place::Wallet(_) => None,
        }
    }
}

/// The purses of one identity. All methods wait for the disk.
pub(crate) struct Purses {
    wallet: Arc<Wallet>,
    /// The one that was used longest ago comes first.
    all: Mutex<Vec<Arc<Purse>>>,
}

impl Purses {
    pub(crate) fn new(wallet: Arc<Wallet>) -> Self {
        Self { wallet, all: Mutex::default() }
    }

    /// The purse for a connection to `address` under the isolation `token`.
    pub(crate) fn find(&self, token: IsolationToken, address: HsId, now: SystemTime) -> Arc<Purse> {
        let is_kept = self.wallet.kept_sites().contains(address);
        if is_kept {
            self.move_to_wallet(|kept| kept == address, now);
        }
        let is_meant = |purse: &Arc<Purse>| match purse.place {
            Place::Memory(owner, _) => purse.address == address && !is_kept && owner == token,
            Place::Wallet(_) => purse.address == address && is_kept,
        };
        let mut all = lock(&self.all);
        let found = all.iter().position(is_meant).map(|index| all.remove(index));
        let purse = found.unwrap_or_else(|| {
            let place = match is_kept {
                true => Place::Wallet(self.wallet.clone()),
                false => Place::Memory(token, Mutex::default()),
            };
            let unanswered = Unanswered::default();
            Arc::new(Purse { address, place, unanswered, working: Default::default() })
        });
        all.push(purse.clone());
        if all.len() > MAX_PURSES {
            evict_one(&mut all);
        }
        purse
    }

    /// Saves the passes of sites that the user has begun to keep, and forgets what has expired.
    pub(crate) fn tidy(&self, now: SystemTime) {
        let kept = self.wallet.kept_sites();
        self.move_to_wallet(|address| kept.contains(address), now);
        lock(&self.all).retain(|purse| {
            let is_in_use = Arc::strong_count(purse) > 1;
            let Some(mut passes) = purse.in_memory().map(lock) else { return true };
            passes.prune(now);
            is_in_use || !passes.is_empty()
        });
    }

    /// Wipes the passes in memory, even those of a purse that a connection still holds.
    pub(crate) fn clear(&self, now: SystemTime) {
        self.tidy(now);
        for purse in lock(&self.all).drain(..) {
            if let Some(passes) = purse.in_memory() {
                lock(passes).forget(None);
            }
        }
    }

    /// Wipes one service's passes in memory. Unlike the other methods, it never waits for the disk.
    pub(crate) fn forget(&self, address: HsId) {
        for purse in lock(&self.all).extract_if(.., |purse| purse.address == address) {
            if let Some(passes) = purse.in_memory() {
                lock(passes).forget(None);
            }
        }
    }

    /// Hands over what was earned from a site before it was kept.
    fn move_to_wallet(&self, is_kept: impl Fn(HsId) -> bool, now: SystemTime) {
        let kept: Vec<_> =
            lock(&self.all).iter().filter(|it| is_kept(it.address)).cloned().collect();
        for purse in kept {
            let Some(passes) = purse.in_memory() else { continue };
            let passes = std::mem::take(&mut *lock(passes));
            if !passes.is_empty() {
                self.wallet.change(purse.address, now, |stored| stored.absorb(passes));
            }
        }
    }
}

/// Drops the oldest purse of the service that has most. So an application that gives each of its
/// connections new credentials displaces only its own passes.
fn evict_one(all: &mut Vec<Arc<Purse>>) {
    let mut counts = HashMap::<HsId, usize>::new();
    all.iter().for_each(|purse| *counts.entry(purse.address).or_default() += 1);
    let most = counts.values().max();
    if let Some(index) = all.iter().position(|purse| counts.get(&purse.address) == most) {
        all.remove(index);
    }
}

#[cfg(test)]
mod tests;
