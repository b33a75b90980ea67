//! A service's Onion Passes, as `docs/spec/onion-pass.md` specifies them.
//!
//! `store` keeps the keys and what has been spent, `pricing` says what earns passes, and `issue`
//! answers a client. Passes are redeemed in `admission`.

mod issue;
mod pricing;
pub(crate) mod store;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tearless_channel::events::{EventBus, EventKind, PassEvent};
use tearless_circuits::Network;
use tearless_host::{Clock, lock, off_reactor};
use tearless_pass::{Policy, ServiceId};
use tearless_proto::onion::Defences;
use tokio::sync::watch;
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use issue::OpenCircuit;
use pricing::{Demand, Pricing};
use store::{PassStore, StoreError};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);

/// What earns passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Earning {
    /// A proof of work.
    Work,
    /// The site's word, through [`Passes::grant`].
    Application,
}

/// The `HiddenServiceOnionPass` options.
#[derive(Clone, Debug, PartialEq)]
pub struct PassConfig {
    /// What earns passes.
    pub earning: Earning,
    /// The effort that one pass costs while the service is calm and few are issued.
    pub price: u32,
    /// The most that are issued on one circuit.
    pub per_circuit: u32,
    /// The most that are issued within an hour.
    pub per_hour: u32,
    /// When a new key takes over.
    pub rotation: Policy,
}

impl PassConfig {
    /// The defaults. At `per_hour`, a key is used up about when it is due for its age.
    pub fn new(earning: Earning) -> Self {
        Self { earning, price: 30, per_circuit: 100, per_hour: 6000, rotation: Policy::default() }
    }
}

/// The terms on which a service issues passes at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Issuing {
    /// What earns passes.
    pub earning: Earning,
    /// The effort that one pass costs now, if work earns them.
    pub price: Option<u32>,
    /// When its current key was made. A cluster's member has none at first.
    pub key_created: Option<SystemTime>,
    /// The passes that count against the hourly cap. Those of a cluster's other members do too.
    pub issued_this_hour: u32,
    /// That cap.
    pub per_hour: u32,
}

/// Why passes were not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    /// The circuit is not one of this service's, or has closed.
    #[error("no open circuit has that number")]
    UnknownCircuit,
    /// The service does not leave it to the application.
    #[error("that circuit's service has HiddenServiceOnionPass pow, not application")]
    EarnedByWork,
    /// The circuit has room for only this many.
    #[error("HiddenServiceOnionPassPerCircuit allows that circuit {0} more")]
    OverCap(u32),
}

/// Where a service's pass keys are kept.
pub(crate) enum KeyHome<'a> {
    /// In its directory.
    Directory(&'a Path),
    /// In memory, where they end with the record of what was spent.
    Memory,
    /// In the memory of a cluster's members, who agree on them.
    Cluster,
}

/// A handle on the passes of one service.
#[derive(Clone)]
pub struct Passes(Arc<Shared>);

struct Shared {
    address: HsId,
    config: Mutex<PassConfig>,
    clock: Clock,
    store: PassStore,
    defences: watch::Sender<Defences>,
    demand: Mutex<Demand>,
    /// The open circuits, by number.
    circuits: Mutex<HashMap<u32, Arc<OpenCircuit>>>,
    /// Keeps issuing to one thread.
    evaluating: Arc<tokio::sync::Mutex<()>>,
    bus: EventBus,
    issued: AtomicU64,
}

impl Passes {
    /// Loads the keys, or makes one, and lists them in `defences`.
    pub(crate) fn open(
        home: KeyHome<'_>,
        address: HsId,
        config: PassConfig,
        defences: watch::Sender<Defences>,
        network: &Network,
    ) -> Result<Self, StoreError> {
        let service = ServiceId(*address.as_ref());
        let clock = network.config().host.clock;
        let now = clock.now();
        let store = match home {
            KeyHome::Directory(directory) => {
                PassStore::open(directory, service, config.rotation, now)?
            }
            KeyHome::Memory => PassStore::in_memory(service, config.rotation, now),
            KeyHome::Cluster => PassStore::shared(service, config.rotation, now),
        };
        defences.send_modify(|defences| defences.pass_keys = store.published().borrow().clone());
        Ok(Self(Arc::new(Shared {
            address,
            config: Mutex::new(config),
            clock,
            store,
            defences,
            demand: Mutex::default(),
            circuits: Mutex::default(),
            evaluating: Arc::default(),
            bus: network.events().clone(),
            issued: AtomicU64::new(0),
        })))
    }

    pub(crate) fn reconfigure(&self, config: PassConfig) {
        off_reactor(|| self.0.store.set_policy(config.rotation));
        *lock(&self.0.config) = config;
    }

    fn config(&self) -> PassConfig {
        lock(&self.0.config).clone()
    }

    /// The service.
    pub fn address(&self) -> HsId {
        self.0.address
    }

    /// Lets the client on a circuit collect `count` more passes.
    pub fn grant(&self, circuit: u32, count: u32) -> Result<(), GrantError> {
        let open =
            lock(&self.0.circuits).get(&circuit).cloned().ok_or(GrantError::UnknownCircuit)?;
        if self.config().earning != Earning::Application {
            return Err(GrantError::EarnedByWork);
        }
        let mut account = lock(&open.account);
        let room = account.room(&self.config());
        if count > room {
            return Err(GrantError::OverCap(room));
        }
        account.granted += count;
        open.has_grant.notify_one();
        Ok(())
    }

    /// Makes a new key now, or in a cluster as soon as the store answers. Passes under the one that
    /// it replaces stay good; older ones do not.
    pub fn rotate(&self) -> Result<(), StoreError> {
        off_reactor(|| self.0.store.rotate(self.now()))
    }

    /// How many passes visitors have collected.
    pub(crate) fn issued(&self) -> u64 {
        self.0.issued.load(Relaxed)
    }

    /// Its terms, while its descriptors suggest this effort.
    pub(crate) fn issuing(&self, suggested_effort: u32) -> Issuing {
        let config = &self.config();
        let key_created = self.0.store.ring().keys().next().map(|newest| newest.created());
        let now = tearless_host::now();
        let demand = &mut *lock(&self.0.demand);
        let issued_this_hour = demand.issued(now);
        let price = Pricing { config, demand, suggested_effort, now }.price(1);
        Issuing {
            earning: config.earning,
            price: (config.earning == Earning::Work).then_some(price),
            key_created,
            issued_this_hour,
            per_hour: config.per_hour,
        }
    }

    /// Counts what other members of a cluster have issued, against the hour's cap and the key's.
    pub(crate) fn count_issued_elsewhere(&self, count: u64) {
        if count > 0 {
            let count = count.min(self.config().per_hour.into());
            lock(&self.0.demand).add(count as u32, tearless_host::now());
            let ring = self.0.store.ring();
            ring.keys().take(1).for_each(|newest| newest.restore_issued(newest.issued() + count));
        }
    }

    fn report(&self, event: PassEvent) {
        self.0.bus.emit(|| EventKind::Pass(self.0.address, event));
    }

    pub(crate) fn store(&self) -> PassStore {
        self.0.store.clone()
    }

    /// Rotates keys when they are due, and keeps the descriptor's list current. Never returns.
    pub(crate) async fn keep_rotating(&self) {
        let mut published = self.0.store.published();
        loop {
            let keys = published.borrow_and_update().clone();
            self.0.defences.send_if_modified(|defences| {
                let old = std::mem::replace(&mut defences.pass_keys, keys.clone());
                if keys.current(self.now()).is_ok_and(|key| Ok(key) != old.current(self.now())) {
                    self.report(PassEvent::Rotated);
                }
                old != keys
            });
            if timeout(UPKEEP_INTERVAL, published.changed()).await.is_err() {
                // Upkeep waits for the disk, and this task also launches circuits.
                let store = self.store();
                let now = self.now();
                let _done = tokio::task::spawn_blocking(move || store.maintain(now)).await;
            }
        }
    }

    fn now(&self) -> SystemTime {
        self.0.clock.now()
    }
}
