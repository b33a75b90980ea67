//! A store in memory, which follows tokio's clock and fails as it is told to.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_host::lock;
use tearless_service::{Added, Exchanged, MAX_MEMBERS, Store, StoreFailure, StoreName};
use tokio::time::{Instant, sleep};

/// How long a machine that is cut off waits for an answer, as it would for a server's.
const TIMEOUT: Duration = Duration::from_secs(5);

/// A handle on a store for tests. Each machine gets a [connection](Self::connect) of its own.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Server>>);

/// One machine's way to a [`MemoryStore`].
pub struct MemoryConnection {
    store: MemoryStore,
    is_cut_off: AtomicBool,
}

/// All that a [`MemoryStore`] holds at one moment. Each record and each set has the end of its life.
#[derive(Clone, Default)]
pub struct Snapshot {
    records: BTreeMap<(StoreName, [u8; 8]), (Instant, Vec<u8>)>,
    sets: HashMap<(StoreName, StoreName), Set>,
}

#[derive(Clone)]
struct Set {
    end: Instant,
    items: HashSet<[u8; 8]>,
}

#[derive(Default)]
struct Server {
    data: Snapshot,
    incarnation: u64,
    is_down: bool,
    round_trip: Duration,
    exchanges: u64,
    adds: u64,
}

impl MemoryStore {
    /// A connection for one more machine.
    pub fn connect(&self) -> Arc<MemoryConnection> {
        Arc::new(MemoryConnection { store: self.clone(), is_cut_off: false.into() })
    }

    /// While it is down, it refuses every operation. It loses nothing by that.
    pub fn set_down(&self, is_down: bool) {
        lock(&self.0).is_down = is_down;
    }

    /// Makes each operation take this long, with its effect halfway.
    pub fn set_round_trip(&self, round_trip: Duration) {
        lock(&self.0).round_trip = round_trip;
    }

    /// What it holds.
    pub fn snapshot(&self) -> Snapshot {
        lock(&self.0).data.clone()
    }

    /// Comes back up as a new incarnation that holds `data`: stale with an earlier snapshot, or empty
    /// with the default one.
    pub fn restart(&self, data: Snapshot) {
        let mut server = lock(&self.0);
        server.data = data;
        server.incarnation += 1;
        server.is_down = false;
    }

    /// How many exchanges it has carried out.
    pub fn exchanges(&self) -> u64 {
        lock(&self.0).exchanges
    }

    /// How many additions to sets it has carried out.
    pub fn adds(&self) -> u64 {
        lock(&self.0).adds
    }
}

impl Snapshot {
    /// Each record, with its table and its member.
    pub fn records(&self) -> impl Iterator<Item = (StoreName, [u8; 8], &[u8])> {
        self.records.iter().map(|(&(table, member), (_, record))| (table, member, &record[..]))
    }

    /// Each item, with its set.
    pub fn items(&self) -> impl Iterator<Item = (StoreName, [u8; 8])> {
        self.sets.iter().flat_map(|(&(_, name), set)| set.items.iter().map(move |&it| (name, it)))
    }
}

impl MemoryConnection {
    /// While it is cut off, its operations time out. So does one whose answer was on its way.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.store(is_cut_off, Relaxed);
    }

    async fn ask<T>(
        &self,
        operation: impl FnOnce(&mut Server, Instant) -> Result<T, StoreFailure>,
    ) -> Result<T, StoreFailure> {
        self.travel().await?;
        let answer = {
            let mut server = lock(&self.store.0);
            if server.is_down {
                return Err(StoreFailure("it is down".into()));
            }
            let now = Instant::now();
            server.data.records.retain(|_, (end, _)| *end > now);
            server.data.sets.retain(|_, set| set.end > now);
            operation(&mut server, now)
        };
        self.travel().await?;
        answer
    }

    async fn travel(&self) -> Result<(), StoreFailure> {
        let one_way = lock(&self.store.0).round_trip / 2;
        if !one_way.is_zero() {
            sleep(one_way).await;
        }
        if self.is_cut_off.load(Relaxed) {
            sleep(TIMEOUT).await;
            return Err(StoreFailure("it did not answer".into()));
        }
        Ok(())
    }
}

impl Store for MemoryConnection {
    fn exchange(
        &self,
        table: StoreName,
        member: [u8; 8],
        record: Vec<u8>,
        lifetime: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>> {
        self.ask(move |server, now| {
            server.exchanges += 1;
            let others = server.data.records().filter(|it| it.0 == table && it.1 != member);
            let mut records: Vec<_> = others.map(|(.., record)| record.to_vec()).collect();
            if records.len() >= MAX_MEMBERS {
                return Err(StoreFailure("the cluster has as many machines as it can have".into()));
            }
            records.push(record.clone());
            server.data.records.insert((table, member), (now + lifetime, record));
            Ok(Exchanged { incarnation: server.incarnation.to_be_bytes().into(), records })
        })
        .boxed()
    }

    fn add(
        &self,
        table: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>> {
        self.ask(move |server, now| {
            server.adds += 1;
            let sets = &mut server.data.sets;
            if let Some(lifetime) = create {
                sets.entry((table, set)).or_insert(Set { end: now + lifetime, items: [].into() });
            }
            let (is_new, len) = match sets.get_mut(&(table, set)) {
                Some(set) => (set.items.insert(item), set.items.len() as u64),
                None => (false, 0),
            };
            Ok(Added { incarnation: server.incarnation.to_be_bytes().into(), is_new, len })
        })
        .boxed()
    }
}
