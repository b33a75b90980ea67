//! Shares a limited number of places, such as sockets, between visitors' circuits.
//!
//! Nothing is taken from anyone while there is room. Once there is none, a newcomer takes the place
//! of another, so that filling them all shuts nobody out:
//!
//! 1. A circuit that holds many gives up its idlest. That stops a visitor with one circuit, however
//!    busy it keeps its streams.
//! 2. Otherwise the idlest goes, its idle time multiplied by the places that its circuit holds. That
//!    stops a visitor with many circuits, each of which costs it an admission.
//!
//! A circuit always gets its first place. It gets a further one only from a circuit that has more, or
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
    /// How many places each circuit holds, and the same in order of that number.
    counts: HashMap<u64, usize>,
    by_count: BTreeSet<(usize, u64)>,
    /// Where the next search begins, so that every holder has its turn as a candidate.
    hand: Key,
    next_serial: u64,
}

/// The places of one kind.
#[derive(Default)]
pub(crate) struct Places(Arc<Mutex<Table>>);

/// A visitor's right to a socket or a circuit. Drop it after what it stands for.
pub struct VisitorPermit {
    table: Arc<Mutex<Table>>,
    key: Key,
    evicted: Arc<Notify>,
    _released: oneshot::Sender<()>,
}

impl VisitorPermit {
    /// Waits until it has been given to another, who in turn waits until this is dropped.
    pub async fn evicted(&self) {
        self.evicted.notified().await;
    }
}

impl Drop for VisitorPermit {
    fn drop(&mut self) {
        lock(&self.table).remove(self.key);
    }
}

impl Places {
    /// One of `capacity` places for `circuit`, or `None` if it has no claim on any.
    pub(crate) async fn claim(
        &self,
        circuit: u64,
        activity: Arc<Activity>,
        capacity: usize,
    ) -> Option<VisitorPermit> {
        let (place, leaving) = {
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
        Some(place)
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

    /// Stops early if the `claimant` circuit has no claim on the next victim's place.
    fn evict_down_to(&mut self, most: usize, claimant: Option<u64>) -> Vec<oneshot::Receiver<()>> {
        let mut leaving = Vec::new();
        while self.holders.len() > most
            && let Some((victim, idle)) = self.choose_victim()
            && let held = claimant.map_or(0, |circuit| self.count(circuit))
            && (held == 0 || held + 1 < self.count(victim.circuit) || idle >= IDLE)
            && let Some(holder) = self.remove(victim)
        {
            holder.evicted.notify_one();
            leaving.push(holder.released);
        }
        leaving
    }

    fn choose_victim(&mut self) -> Option<(Key, Duration)> {
        let (first, last) = match *self.by_count.last()? {
            (count, circuit) if count > MANY => (circuit, circuit),
            _ => (0, u64::MAX),
        };
        let first = Key { circuit: first, serial: 0 };
        let last = Key { circuit: last, serial: u64::MAX };
        let start = self.hand.clamp(first, last);
        let now = now();
        let in_turn = self.holders.range(start..=last).chain(self.holders.range(first..start));
        let mut hand = start;
        let candidates = in_turn.take(CANDIDATES).map(|(key, holder)| {
            hand = *key;
            (*key, holder.activity.idle_time(now))
        });
        let victim = candidates.max_by_key(|(key, idle)| *idle * self.count(key.circuit) as u32);
        self.hand = hand;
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

    /// Holds a place until it is evicted.
    struct Visitor(Arc<Activity>, JoinHandle<()>);

    async fn enter(places: &Places, circuit: u64) -> Option<Visitor> {
        let activity = Activity::new();
        let place = places.claim(circuit, activity.clone(), CAPACITY).await?;
        Some(Visitor(activity, tokio::spawn(async move { place.evicted().await })))
    }

    async fn enter_all(places: &Places, circuits: impl IntoIterator<Item = u64>) -> Vec<Visitor> {
        let mut visitors = Vec::new();
        for circuit in circuits {
            visitors.extend(enter(places, circuit).await);
        }
        visitors
    }

    fn staying(visitors: &[Visitor]) -> usize {
        visitors.iter().filter(|visitor| !visitor.1.is_finished()).count()
    }

    #[tokio::test(start_paused = true)]
    async fn one_busy_circuit_gets_only_what_nobody_else_wants() {
        let places = Places::default();
        let sleeper = enter_all(&places, [1]).await;
        sleep(3600 * SECOND).await;
        let greedy = enter_all(&places, [2; 2 * CAPACITY]).await;
        assert_eq!(greedy.len(), CAPACITY - 1);
        let browser = enter_all(&places, [3; 6]).await;
        assert!(enter(&places, 2).await.is_none());
        assert_eq!([&sleeper, &greedy, &browser].map(|all| staying(all)), [1, CAPACITY - 7, 6]);

        let rival = enter_all(&places, [4; CAPACITY]).await;
        assert_eq!(staying(&greedy) + staying(&rival), CAPACITY - 7);
        assert!(staying(&greedy).abs_diff(staying(&rival)) <= 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_hundred_busy_circuits_take_from_each_other_and_not_from_a_sleeper() {
        let places = Places::default();
        let sleeper = enter_all(&places, [0]).await;
        sleep(3600 * SECOND).await;
        let crowd = enter_all(&places, (1..=100).flat_map(|circuit| [circuit; 32])).await;
        assert_eq!([staying(&sleeper), staying(&crowd)], [1, CAPACITY - 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn many_idle_circuits_evict_each_other_and_not_a_busy_one() {
        let places = Places::default();
        let browser = enter_all(&places, [1; 6]).await;
        let mut crowd = Vec::new();
        for circuit in 2..3 * CAPACITY as u64 {
            sleep(SECOND / 10).await;
            browser.iter().for_each(|stream| stream.0.note(now() - SECOND / 50));
            crowd.push(enter(&places, circuit).await.unwrap());
        }
        assert_eq!([staying(&browser), staying(&crowd)], [6, CAPACITY - 6]);
        // It can grow at their expense until it holds many itself.
        assert_eq!(enter_all(&places, [1; 6]).await.len(), MANY + 1 - 6);
    }

    #[tokio::test(start_paused = true)]
    async fn circuits_that_keep_every_place_busy_do_not_shut_a_newcomer_out() {
        let places = Places::default();
        let crowd = enter_all(&places, 1..=CAPACITY as u64).await;
        assert_eq!(enter_all(&places, [0, 0]).await.len(), 1);
        assert_eq!(staying(&crowd), CAPACITY - 1);
        places.shrink_to(0).await;
        assert_eq!(staying(&crowd), 0);
        let table = lock(&places.0);
        assert!(table.holders.is_empty() && table.counts.is_empty() && table.by_count.is_empty());
    }
}
