//! A client's passes, and its memory of each service's keys.
//!
//! A service could tag a visitor with a key that it shows to nobody else. So a pass is spent only
//! while the descriptor lists its key, is thrown away once new keys have displaced that key, and
//! stays unused while keys come faster than an honest operator would make them.

mod encoding;

use std::time::SystemTime;

use crate::published::{DAY, HOUR, MAX_LIFE, seconds};
use crate::{BadKeys, DEFAULT_BATCH, Earned, Pass, PublishedKey, PublishedKeys, ServiceId};

/// Leaves room for the two keys of a first visit and three rotations by hand.
const MAX_NEW_KEYS_A_DAY: usize = 5;
const REMEMBERED_KEYS: usize = 8;
/// With fewer passes than this under the current key, it is time to earn more.
const TOP_UP_BELOW: usize = DEFAULT_BATCH / 3;

/// The passes for every service. Only a deposit, or [`Wallet::keep`], makes it remember a service.
#[derive(Default)]
pub struct Wallet {
    /// In order of arrival.
    accounts: Vec<Account>,
}

/// What a wallet holds for one service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Balance {
    /// The service.
    pub service: ServiceId,
    /// Its unexpired passes.
    pub count: usize,
    /// When the last of them expires.
    pub expires: SystemTime,
}

/// Why a wallet remembers a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Passes were deposited. The service is forgotten when its last key expires.
    Deposited = 0,
    /// Passes were deposited in a wallet of version 1, which took those of every service unasked.
    Inherited = 1,
    /// The user asked for it, so it is remembered even without passes.
    Chosen = 2,
}

struct Account {
    service: ServiceId,
    reason: Reason,
    /// The oldest first.
    holdings: Vec<Holding>,
}

/// A key that was seen, and any passes under it. With another expiry time it is another key.
struct Holding {
    key: PublishedKey,
    /// When the key was first seen. That is the time of a visit, so it is never stored, and a key
    /// that was read from storage has none.
    first_seen: Option<u64>,
    passes: Vec<Pass>,
}

impl Wallet {
    /// The most services that it remembers.
    pub const MAX_SERVICES: usize = 256;
    /// The most passes that it holds for one service.
    pub const MAX_PASSES: usize = 200;

    /// How many passes to earn from the service whose descriptor has `keys`: a batch if few are left
    /// under the current key, as after a rotation, and otherwise none. This may change the wallet.
    pub fn wanted(
        &mut self,
        service: ServiceId,
        keys: &PublishedKeys,
        now: SystemTime,
    ) -> Result<usize, BadKeys> {
        if !self.has_room_for(service) {
            return Ok(0);
        }
        let account =
            self.account(service).map(|account| account.observe(keys, now)).transpose()?;
        let current = keys.current(now)?;
        let holding = account.and_then(|account| account.holding(current));
        Ok(if holding.is_some_and(|held| held.passes.len() >= TOP_UP_BELOW) {
            0
        } else {
            DEFAULT_BATCH
        })
    }

    /// Adds a batch. Beyond [`Self::MAX_PASSES`], the oldest passes go.
    pub fn deposit(&mut self, earned: Earned, now: SystemTime) {
        self.prune(now);
        let Earned { service, key, keys, passes } = earned;
        let Some(Ok(account)) = self.open_account(service).map(|it| it.observe(&keys, now)) else {
            return;
        };
        if let Some(holding) = account.holding(&key) {
            holding.passes.extend(passes);
        }
        account.drop_excess();
    }

    /// Remembers `service` until it is forgotten. Returns false if there is no room for it.
    pub fn keep(&mut self, service: ServiceId) -> bool {
        self.open_account(service).map(|account| account.reason = Reason::Chosen).is_some()
    }

    /// Takes over the passes of `other`, as far as there is room.
    pub fn absorb(&mut self, other: Self) {
        for Account { service, holdings, .. } in other.accounts {
            let Some(account) = self.open_account(service) else { continue };
            for holding in holdings {
                match account.holding(&holding.key) {
                    Some(ours) => ours.passes.extend(holding.passes),
                    None => account.holdings.push(holding),
                }
            }
            account.holdings.drain(..account.holdings.len().saturating_sub(REMEMBERED_KEYS));
            account.drop_excess();
        }
    }

    /// Every service that it remembers, with or without passes.
    pub fn services(&self) -> impl Iterator<Item = (ServiceId, Reason)> {
        self.accounts.iter().map(|account| (account.service, account.reason))
    }

    /// Removes a pass under a key that `keys` lists, the older key first. The wallet may change even
    /// if there is none.
    pub fn take(
        &mut self,
        service: ServiceId,
        keys: &PublishedKeys,
        now: SystemTime,
    ) -> Option<Pass> {
        let account = self.account(service)?.observe(keys, now).ok()?;
        // A key's last hour goes unused: a late pass would be wasted, and betray a slow clock.
        let mut usable = keys.0.iter().rev().filter(|key| seconds(now) + HOUR < key.expires);
        usable.find_map(|key| account.holding(key)?.passes.pop())
    }

    /// The services for which it holds unexpired passes.
    pub fn list(&self, now: SystemTime) -> Vec<Balance> {
        let balance = |account: &Account| {
            let held = account.holdings.iter().filter(|h| h.is_live(now) && !h.passes.is_empty());
            let expires = held.clone().map(|holding| holding.key.expires()).max()?;
            let count = held.map(|holding| holding.passes.len()).sum();
            Some(Balance { service: account.service, count, expires })
        };
        self.accounts.iter().filter_map(balance).collect()
    }

    /// Drops expired keys with their passes, and forgets unchosen services that have no key left.
    pub fn prune(&mut self, now: SystemTime) {
        self.accounts.retain_mut(|account| {
            account.holdings.retain(|holding| holding.is_live(now));
            account.reason == Reason::Chosen || !account.holdings.is_empty()
        });
    }

    /// Removes every trace of one service, or of all, and returns how many passes went.
    pub fn forget(&mut self, service: Option<ServiceId>) -> usize {
        let chosen = |account: &mut Account| service.is_none_or(|one| one == account.service);
        self.accounts.extract_if(.., chosen).map(|account| account.count()).sum()
    }

    /// Whether it remembers no service.
    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    fn account(&mut self, service: ServiceId) -> Option<&mut Account> {
        self.accounts.iter_mut().find(|account| account.service == service)
    }

    fn has_room_for(&self, service: ServiceId) -> bool {
        self.accounts.len() < Self::MAX_SERVICES
            || self.services().any(|(known, reason)| known == service || reason != Reason::Chosen)
    }

    /// The account of `service`, which is made if need be. A chosen service never makes room.
    fn open_account(&mut self, service: ServiceId) -> Option<&mut Account> {
        if self.account(service).is_none() {
            if self.accounts.len() == Self::MAX_SERVICES {
                // The newest makes room, so a page that leads to many onions cannot flush the rest.
                let may_go = |account: &Account| account.reason != Reason::Chosen;
                let empty = self.accounts.iter().position(|it| may_go(it) && it.count() == 0);
                self.accounts.remove(empty.or_else(|| self.accounts.iter().rposition(may_go))?);
            }
            let account = Account { service, reason: Reason::Deposited, holdings: Vec::new() };
            self.accounts.push(account);
        }
        self.account(service)
    }
}

impl Account {
    /// Notes a descriptor's keys, and gives the account back unless they are churning.
    fn observe(&mut self, keys: &PublishedKeys, now: SystemTime) -> Result<&mut Self, BadKeys> {
        let now = seconds(now);
        // A far-off expiry time must not pin a service in the wallet.
        let is_plausible = |key: &&PublishedKey| now < key.expires && key.expires <= now + MAX_LIFE;
        for &key in keys.0.iter().rev().filter(is_plausible) {
            if self.holding(&key).is_some() {
                continue;
            }
            // Only a new key displaces passes. A stale descriptor, with known keys, costs none.
            let unlisted = |holding: &Holding| !keys.0.contains(&holding.key);
            for holding in self.holdings.iter_mut().filter(|holding| unlisted(holding)) {
                holding.passes.clear();
            }
            if self.holdings.len() == REMEMBERED_KEYS {
                self.holdings.remove(self.holdings.iter().position(unlisted).unwrap_or(0));
            }
            self.holdings.push(Holding { key, first_seen: Some(now), passes: Vec::new() });
        }
        let sightings = self.holdings.iter().filter_map(|holding| holding.first_seen);
        let recent = sightings.filter(|&first_seen| now.abs_diff(first_seen) < DAY);
        if recent.count() > MAX_NEW_KEYS_A_DAY { Err(BadKeys::Churning) } else { Ok(self) }
    }

    fn holding(&mut self, key: &PublishedKey) -> Option<&mut Holding> {
        self.holdings.iter_mut().find(|holding| holding.key == *key)
    }

    fn count(&self) -> usize {
        self.holdings.iter().map(|holding| holding.passes.len()).sum()
    }

    /// The oldest passes go first.
    fn drop_excess(&mut self) {
        let mut excess = self.count().saturating_sub(Wallet::MAX_PASSES);
        for holding in &mut self.holdings {
            excess -= holding.passes.drain(..excess.min(holding.passes.len())).count();
        }
    }
}

impl Holding {
    fn is_live(&self, now: SystemTime) -> bool {
        seconds(now) < self.key.expires
    }
}
