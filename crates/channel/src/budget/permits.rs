//! Shares a limited number of permits, for sockets or for circuits, between visitors' circuits.
//!
//! Nothing is taken from anyone while there is room. Once there is none, a newcomer takes the permit
//! of another, so that filling them all shuts nobody out:
//!
//! 1. A circuit that holds many gives up its idlest. That stops a visitor with one circuit, however
//!    busy it keeps its streams.
//! 2. Otherwise the idlest goes, its idle time multiplied by the permits that its circuit holds. That
//!    stops a visitor with many circuits, each of which costs it an admission.
//!
//! A circuit always gets its first permit. It gets a further one only from a circuit that has more, or
//! from a holder that has been idle for a while.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tearless_host::{lock, now};
use tokio::sync::{Notify, oneshot};

/// A browser opens six connections to a site. The lower this is, the more circuits a visitor needs
/// before its busy streams outlast the idle ones of others.
const MANY: usize = 8;
const IDLE: Duration = Duration::from_secs(10);
/// How many holders are compared for one eviction, so that its cost does not grow with their number.
const CANDIDATES: usize = 256;

/// When a stream or a circuit last carried data.
pub(crate) struct Activity(Mutex<Instant>);

impl Activity {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(now().into()))
    }

    pub(crate) fn note(&self, now: Instant) {
        *lock(&self.0) = now;
    }

    pub(crate) fn idle_time(&self, now: Instant) -> Duration {
        now.saturating_duration_since(*lock(&self.0))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    circuit: u64,
    serial: u64,
}

struct Holder {
    activity: Arc<Activity>,
    evicted: Arc<Notify>,
    /// Closes when the holder has let go.
    released: oneshot::Receiver<()>,
}

#[derive(Default)]
struct Table {
    holders: BTreeMap<Key, Holder>,
    /// How many permits each circuit holds.
    counts: HashMap<u64, usize>,
    /// The same counts with their circuits, smallest first.
    by_count: BTreeSet<(usize, u64)>,
    /// Where the next search begins, so that every holder becomes a candidate in time.
    cursor: Key,
    next_serial: u64,
}

/// The permits of one kind.
#[derive(Default)]
pub(crate) struct Permits(Arc<Mutex<Table>>);

/// A visitor's right to a socket or a circuit. Drop it only once that has been closed.
pub struct VisitorPermit {
    table: Arc<Mutex<Table>>,
    key: Key,
    evicted: Arc<Notify>,
    _released: oneshot::Sender<()>,
}

impl VisitorPermit {
    /// Waits until another visitor has claimed the permit. That visitor waits until this is dropped.
    pub async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

impl Drop for VisitorPermit {
    fn drop(&mut self) {
        lock(&self.table).remove(self.key);
    }
}

impl Permits {
    /// One of `capacity` permits for `circuit`, or `None` if it has no claim on any.
    pub(crate) async fn claim(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
        capacity: usize,
    ) -> Option<VisitorPermit> {
        let (permit, leaving) = {
            let mut table = lock(&self.0);
            let leaving = table.evict_down_to(capacity.saturating_sub(1), Some(circuit));
            if table.holders.len() >= capacity {
                return None;
            }
            let evicted = Arc::new(Notify::new());
            let (_released, released) = oneshot::channel();
            let key =
                table.insert(circuit, Holder { activity, evicted: evicted.clone(), released });
            (VisitorPermit { table: self.0.clone(), key, evicted, _released }, leaving)
        };
        futures::future::join_all(leaving).await;
        Some(permit)
    }

    /// Evicts the holders beyond `capacity`, and waits until they have gone.
    pub(crate) async fn shrink_to(&self, capacity: usize) {
        let leaving = lock(&self.0).evict_down_to(capacity, None);
        futures::future::join_all(leaving).await;
    }
}

impl Table {
    fn count(&self, circuit: u64) -> usize {
        self.counts.get(&circuit).copied().unwrap_or(0)
    }

    fn set_count(&mut self, circuit: u64, count: usize) {
        if let Some(old) = self.counts.remove(&circuit) {
            self.by_count.remove(&(old, circuit));
        }
        if count > 0 {
            self.counts.insert(circuit, count);
            self.by_count.insert((count, circuit));
        }
    }

    fn insert(&mut self, circuit: u64, holder: Holder) -> Key {
        let key = Key { circuit, serial: self.next_serial };
        self.next_serial += 1;
        self.holders.insert(key, holder);
        self.set_count(circuit, self.count(circuit) + 1);
        key
    }

    fn remove(&mut self, key: Key) -> Option<Holder> {
        let holder = self.holders.remove(&key)?;
        self.set_count(key.circuit, self.count(key.circuit) - 1);
        Some(holder)
    }

    /// Stops early if the `claimant` circuit has no claim on the next victim's permit.
    fn evict_down_to(&mut self, most: usize, claimant: Option<u64>) -> Vec<oneshot::Receiver<()>> {
        let mut leaving = Vec::new();
        while self.holders.len() > most {
            let Some((victim, idle)) = self.choose_victim() else { break };
            let held = claimant.map_or(0, |circuit| self.count(circuit));
            let has_claim = held == 0 || held + 1 < self.count(victim.circuit) || idle >= IDLE;
            if !has_claim {
                break;
            }
            let Some(holder) = self.remove(victim) else { break };
            holder.evicted.notify_one();
            leaving.push(holder.released);
        }
        leaving
    }

    /// The holder to evict next, and how long it has been idle.
    fn choose_victim(&mut self) -> Option<(Key, Duration)> {
        let (count, greediest) = *self.by_count.last()?;
        let circuits = if count > MANY { greediest..=greediest } else { 0..=u64::MAX };
        let first = Key { circuit: *circuits.start(), serial: 0 };
        let last = Key { circuit: *circuits.end(), serial: u64::MAX };
        let start = self.cursor.clamp(first, last);
        let now = now();
        let from_cursor = self.holders.range(start..=last).chain(self.holders.range(first..start));
        let mut cursor = start;
        let candidates = from_cursor.take(CANDIDATES).map(|(key, holder)| {
            cursor = *key;
            (*key, holder.activity.idle_time(now))
        });
        let victim = candidates.max_by_key(|(key, idle)| *idle * self.count(key.circuit) as u32);
        self.cursor = cursor;
        victim
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinHandle;
    use tokio::time::sleep;

    use super::*;

    const CAPACITY: usize = 1000;
    const SECOND: Duration = Duration::from_secs(1);

    /// Holds a permit until it is evicted.
    struct Visitor {
        activity: Arc<Activity>,
        task: JoinHandle<()>,
    }

    async fn enter(permits: &Permits, circuit: u64) -> Option<Visitor> {
        let activity = Activity::new();
        let permit = permits.claim(circuit, activity.clone(), CAPACITY).await?;
        let task = tokio::spawn(async move { permit.evicted().await });
        Some(Visitor { activity, task })
    }

    async fn enter_all(permits: &Permits, circuits: impl IntoIterator<Item = u64>) -> Vec<Visitor> {
        let mut visitors = Vec::new();
        for circuit in circuits {
            visitors.extend(enter(permits, circuit).await);
        }
        visitors
    }

    fn staying(visitors: &[Visitor]) -> usize {
        visitors.iter().filter(|visitor| !visitor.task.is_finished()).count()
    }

    #[tokio::test(start_paused = true)]
    async fn one_busy_circuit_gets_only_what_nobody_else_wants() {
        let permits = Permits::default();
        let sleeper = enter_all(&permits, [1]).await;
        sleep(3600 * SECOND).await;
        let greedy = enter_all(&permits, [2; 2 * CAPACITY]).await;
        assert_eq!(greedy.len(), CAPACITY - 1);
        let browser = enter_all(&permits, [3; 6]).await;
        assert!(enter(&permits, 2).await.is_none());
        assert_eq!([&sleeper, &greedy, &browser].map(|all| staying(all)), [1, CAPACITY - 7, 6]);

        let second = enter_all(&permits, [4; CAPACITY]).await;
        assert_eq!(staying(&greedy) + staying(&second), CAPACITY - 7);
        assert!(staying(&greedy).abs_diff(staying(&second)) <= 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hundred_busy_circuits_take_from_each_other_and_not_from_a_sleeper() {
        let permits = Permits::default();
        let sleeper = enter_all(&permits, [0]).await;
        sleep(3600 * SECOND).await;
        let crowd = enter_all(&permits, (1..=100).flat_map(|circuit| [circuit; 32])).await;
        assert_eq!([staying(&sleeper), staying(&crowd)], [1, CAPACITY - 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_idle_circuits_evict_each_other_and_not_a_busy_one() {
        let permits = Permits::default();
        let browser = enter_all(&permits, [1; 6]).await;
        let mut crowd = Vec::new();
        for circuit in 2..3 * CAPACITY as u64 {
            sleep(SECOND / 10).await;
            browser.iter().for_each(|stream| stream.activity.note(now() - SECOND / 50));
            crowd.push(enter(&permits, circuit).await.unwrap());
        }
        assert_eq!([staying(&browser), staying(&crowd)], [6, CAPACITY - 6]);
        // It can grow at their expense until it holds many itself.
        assert_eq!(enter_all(&permits, [1; 6]).await.len(), MANY + 1 - 6);
    }

    #[tokio::test(start_paused = true)]
    async fn circuits_that_keep_every_permit_busy_do_not_shut_a_newcomer_out() {
        let permits = Permits::default();
        let crowd = enter_all(&permits, 1..=CAPACITY as u64).await;
        assert_eq!(enter_all(&permits, [0, 0]).await.len(), 1);
        assert_eq!(staying(&crowd), CAPACITY - 1);
        permits.shrink_to(0).await;
        assert_eq!(staying(&crowd), 0);
        let table = lock(&permits.0);
        assert!(table.holders.is_empty() && table.counts.is_empty() && table.by_count.is_empty());
    }
}
