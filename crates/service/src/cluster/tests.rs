use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_pass::{Batch, Policy, ServiceId};
use tearless_proto::onion::{Proof, Seed, Work};
use tokio::time::Instant;

use super::fuzz::point;
use super::ledger::{SharedPasses, SharedSeeds};
use super::record::{OpenPoint, PointName, Record};
use super::roster::{BEAT, Interruption, Roster};
use super::seal::RecordKey;
use super::store::{Added, Exchanged, Store, StoreFailure, StoreName};
use super::*;
use crate::passes::store::PassStore;
use crate::replay::{SeedStore, SpentPasses};

const SERVICE: ServiceId = ServiceId([1; 32]);

#[derive(Clone, Default)]
struct Contents {
    incarnation: u8,
    is_down: bool,
    sets: HashMap<StoreName, HashSet<[u8; 8]>>,
}

/// A store that keeps only the sets. The tests carry the records themselves.
#[derive(Default)]
struct Sets(Mutex<Contents>);

impl Sets {
    fn answer<T: Send + 'static>(
        &self,
        act: impl FnOnce(&mut Contents, Vec<u8>) -> T,
    ) -> BoxFuture<'_, Result<T, StoreFailure>> {
        let contents = &mut *lock(&self.0);
        let incarnation = vec![contents.incarnation];
        let answer = (!contents.is_down).then(|| act(contents, incarnation));
        std::future::ready(answer.ok_or(StoreFailure("it is down".into()))).boxed()
    }
}

impl Store for Sets {
    fn exchange(
        &self,
        _: StoreName,
        _: [u8; 8],
        _: Vec<u8>,
        _: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>> {
        self.answer(|_, incarnation| Exchanged { incarnation, records: Vec::new() })
    }

    fn add(
        &self,
        _: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>> {
        self.answer(|contents, incarnation| {
            if create.is_some() {
                contents.sets.entry(set).or_default();
            }
            let set = contents.sets.get_mut(&set);
            let (is_new, len) = set.map_or((false, 0), |set| (set.insert(item), set.len() as u64));
            Added { incarnation, is_new, len }
        })
    }
}

struct Machine {
    seeds: SharedSeeds,
    passes: SharedPasses,
}

fn today() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

impl Machine {
    fn join(store: &Arc<Sets>) -> Self {
        let ledger = Arc::new(Ledger::new(store.clone(), &[2; 32], today()));
        let keys = PassStore::shared(SERVICE, Policy::default(), today());
        Self { seeds: SharedSeeds(ledger.clone()), passes: SharedPasses { ledger, keys } }
    }

    fn seed(&self) -> Seed {
        self.seeds.current(today()).seed
    }

    /// A pass, as it is shown in an empty request.
    fn earn(&self) -> Vec<u8> {
        let rng = &mut rand::rng();
        let keys = self.passes.keys.ring().published(today());
        let batch = Batch::new(SERVICE, &keys, 1, today(), rng).unwrap();
        let evaluations = self.passes.keys.issue(&batch.request(), today()).unwrap();
        batch.finish(&evaluations).unwrap().passes.remove(0).present(&[]).to_vec()
    }

    async fn takes_pass(&self, pass: &[u8]) -> bool {
        let verified = self.passes.screen(pass, today()).and_then(|claim| claim.verify(&[]));
        match verified.and_then(|pass| self.passes.spend(pass, today())) {
            Ok(confirmation) => confirmation.wait().await,
            Err(_) => false,
        }
    }

    async fn takes_proof(&self, seed: Seed, nonce: u8) -> bool {
        let work = Work { nonce: [nonce; 16], solution: [0; 16] };
        match self.seeds.spend(&Proof { effort: 8, seed_head: seed.head(), work }) {
            Ok(confirmation) => confirmation.wait().await,
            Err(_) => false,
        }
    }
}

/// Lets each machine hear the others a few times. The first holds the lease.
async fn confer(machines: &[Machine]) {
    let record = |machine: &Machine| {
        let (epoch, voided) = machine.passes.ledger.epochs();
        Record { epoch, voided, ..Record::default() }
    };
    for (index, machine) in machines.iter().enumerate().cycle().take(3 * machines.len()) {
        let SharedPasses { ledger, keys } = &machine.passes;
        if ledger.exchange([0; 8], Vec::new()).await.is_ok() {
            let records: Vec<_> = machines.iter().map(record).collect();
            ledger.agree(records.iter(), index == 0, Some(keys), today());
            ledger.rotate(keys, index == 0, today()).await;
        }
    }
}

async fn cluster() -> (Arc<Sets>, [Machine; 2]) {
    let store = Arc::new(Sets::default());
    let machines = [(); 2].map(|()| Machine::join(&store));
    confer(&machines).await;
    (store, machines)
}

#[tokio::test]
async fn a_pass_or_a_proof_that_is_raced_at_two_machines_counts_once() {
    let (_, [a, b]) = &cluster().await;
    let pass = a.earn();
    assert_eq!(tokio::join!(biased; b.takes_pass(&pass), a.takes_pass(&pass)), (true, false));
    let seed = a.seed();
    assert_eq!(tokio::join!(biased; b.takes_proof(seed, 1), a.takes_proof(seed, 1)), (true, false));
    assert!(a.takes_proof(seed, 2).await);
}

#[tokio::test]
async fn a_store_that_has_lost_a_spent_pass_in_any_way_is_noticed_and_the_keys_change() {
    let losses: [fn(Contents) -> Contents; 3] = [
        |stale| Contents { incarnation: 1, ..stale },
        // These two keep their incarnation, as a server does whose memory is rolled back.
        |_| Contents::default(),
        |stale| stale,
    ];
    for lose in losses {
        let (store, machines) = &cluster().await;
        let [a, b] = machines;
        let (seed, pass, unspent) = (a.seed(), a.earn(), a.earn());
        let stale = lock(&store.0).clone();
        assert!(a.takes_pass(&pass).await && a.takes_proof(seed, 1).await);
        confer(machines).await;
        *lock(&store.0) = lose(stale);
        assert!(!b.takes_pass(&pass).await && !b.takes_proof(seed, 1).await);

        confer(machines).await;
        assert!(!a.takes_pass(&unspent).await && !a.takes_proof(seed, 2).await);
        assert!(a.takes_pass(&b.earn()).await && a.takes_proof(b.seed(), 1).await);
        assert_eq!([a, b].map(|machine| machine.passes.ledger.losses()), [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn without_the_store_work_counts_for_days_and_no_pass_does() {
    let (store, machines) = &cluster().await;
    let [a, b] = machines;
    let (pass, kept) = (a.earn(), a.earn());
    lock(&store.0).is_down = true;
    assert!(!b.takes_pass(&pass).await && !b.passes.is_available());
    let hour = Duration::from_secs(3600);
    let old = a.seed();
    tokio::time::advance(50 * hour).await;
    let seed = a.seed();
    assert!(b.seed() == seed && b.takes_proof(seed, 1).await);
    assert!(!b.takes_proof(seed, 1).await && !b.takes_proof(old, 2).await);

    lock(&store.0).is_down = false;
    confer(machines).await;
    assert!(b.takes_pass(&kept).await);
}

#[tokio::test(start_paused = true)]
async fn members_agree_on_the_seed_whatever_their_clocks_say_and_whenever_they_join() {
    let hour = Duration::from_secs(3600);
    let (store, [a, b]) = cluster().await;
    let seed = a.seed();
    for (nonce, clock) in (0..).zip([today() + 20 * hour, today() - 20 * hour, today()]) {
        let current = b.seeds.current(clock);
        assert!(
            current.seed == seed && (clock + hour..clock + 3 * hour).contains(&current.expires)
        );
        assert!(b.takes_proof(seed, nonce).await && !a.takes_proof(seed, nonce).await);
    }
    let expires = a.seeds.current(today()).expires;
    assert_eq!(a.seeds.current(today() + hour / 3600).expires, expires);

    tokio::time::advance(9 * hour).await;
    let machines = &[a, Machine::join(&store)];
    confer(machines).await;
    let [a, newcomer] = machines;
    assert!(a.seed() != seed && newcomer.takes_proof(a.seed(), 1).await);
}

#[tokio::test]
async fn any_member_can_rotate_and_passes_of_the_key_before_stay_spent_or_good() {
    let (_, machines) = &cluster().await;
    let [a, b] = machines;
    let (spent, kept) = (a.earn(), a.earn());
    assert!(b.takes_pass(&spent).await);
    b.passes.keys.rotate(today()).unwrap();
    confer(machines).await;
    assert_eq!(a.passes.keys.ring().keys().count(), 2);
    assert!(!a.takes_pass(&spent).await && a.takes_pass(&kept).await);
    assert!(b.takes_pass(&a.earn()).await);
}

#[test]
fn only_the_same_period_key_opens_a_record_and_any_change_spoils_it() {
    let key = RecordKey::new(&[1; 32]);
    let sealed = key.seal(b"a point");
    assert!(key.open(&sealed).unwrap().starts_with(b"a point"));
    assert!(RecordKey::new(&[2; 32]).open(&sealed).is_none());
    for index in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[index] ^= 1;
        assert!(key.open(&changed).is_none() && key.open(&sealed[..index]).is_none());
    }
}

fn record_of(roster: &Roster) -> Record {
    let mut record = Record { presence: roster.presence(), ..Record::default() };
    record.report.can_publish = true;
    record
}

/// Has `roster` read `records`, and returns the name of the lease's holder.
fn beat(roster: &mut Roster, records: &[Record], now: Instant) -> Option<u8> {
    roster.next_beat();
    roster.read(records.iter().cloned(), Interruption::default(), now);
    roster.lease_holder(&record_of(roster)).map(|holder| holder.presence.id[0])
}

#[test]
fn the_lease_passes_from_the_dead_and_a_recording_brings_nobody_back() {
    let start = Instant::now();
    let at = |beats: u32| start + beats * BEAT;
    let [mut first, mut second, mut third] = [9, 8, 7].map(|id| Roster::new([id; 8], start));
    assert_eq!(beat(&mut first, &[], start), Some(9));
    assert_eq!(beat(&mut second, &[record_of(&first)], start), None);
    let mut recording = Vec::new();
    for beats in 1..=20 {
        assert_eq!(beat(&mut first, &[record_of(&second)], at(beats)), Some(9));
        recording.push(record_of(&first));
        assert_eq!(beat(&mut second, &[record_of(&first)], at(beats)), Some(9));
    }
    let holders = [24, 25].map(|beats| beat(&mut second, &recording, at(beats)));
    assert_eq!(holders, [Some(9), Some(8)]);

    let replay = (30..).zip(recording).map(|(beats, old)| beat(&mut third, &[old], at(beats)));
    assert_eq!(replay.collect::<Vec<_>>(), [vec![None; 4], vec![Some(7); 16]].concat());
}

#[test]
fn neither_a_store_that_keeps_restarting_nor_an_echo_of_the_future_keeps_a_member_alive() {
    let start = Instant::now();
    let mut roster = Roster::new([1; 8], start);
    let mut other = Record::default();
    for (echo, alive) in [(u64::MAX, 0), (0, 1)] {
        other.presence.beat += 1;
        other.presence.echoes = vec![([1; 8], echo)];
        beat(&mut roster, std::slice::from_ref(&other), start);
        assert_eq!(roster.alive().count(), alive);
    }
    let restart = Interruption { was_unreachable: false, has_restarted: true };
    let beats_alive = (1..30).filter(|&beats| {
        roster.read(std::iter::empty(), restart, start + beats * BEAT);
        roster.alive().count() == 1
    });
    assert_eq!(beats_alive.count(), 7);
}

#[test]
fn the_points_of_the_dead_are_abandoned_but_not_those_of_a_restart_or_an_old_reading() {
    let start = Instant::now();
    let mut roster = Roster::new([1; 8], start);
    let member = |id: u8, keys: &[u8]| {
        let mut record = Record::default();
        record.presence.id = [id; 8];
        record.presence.echoes = vec![([1; 8], 0)];
        record.report.open_points.extend(keys.iter().map(|&key| OpenPoint {
            name: PointName { relay: [0; 20], key: [key; 4] },
            auth_seed: [key; 32].into(),
        }));
        record
    };
    let abandoned = |roster: &Roster, asked| {
        let dead = roster.abandoned_points(&Record::default(), asked);
        dead.into_iter()
            .flat_map(|dead| dead.points)
            .map(|point| point.name.key[0])
            .collect::<Vec<_>>()
    };
    beat(&mut roster, &[member(2, &[7, 8])], start);
    beat(&mut roster, &[member(3, &[8, 9])], start + 4 * BEAT);
    assert!(abandoned(&roster, start + 4 * BEAT).is_empty());
    beat(&mut roster, &[], start + 5 * BEAT);
    assert_eq!(abandoned(&roster, start + 5 * BEAT), [7]);
    assert!(abandoned(&roster, start + 4 * BEAT).is_empty());
}

#[test]
fn thirty_members_share_the_directories_evenly_though_one_has_opened_more_points() {
    let points =
        |member: u8| (0..if member == 0 { 20 } else { 3 }).map(move |it| point(member, it));
    let members: Vec<Vec<_>> = (0..30).map(|member| points(member).collect()).collect();
    let all = pool::shares(&members.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let mut places = [0; 30];
    for point in (0..8).flat_map(|place| pool::select(&all, place, 0, false)) {
        places[usize::from(point.auth_key[0])] += 1;
    }
    assert!(places.iter().all(|count| (5..=6).contains(count)), "{places:?}");
    assert_eq!(pool::select(&all, 0, 300, false).len(), 6);
    assert!(pool::select(&all, 2, 0, true).contains(&all[0][0]));
    assert_eq!(pool::select(&[vec![point(1, 1)], vec![point(1, 1)]], 0, 0, false).len(), 1);
    // The first member gives way at the only relay of the second.
    let crowded = [vec![point(1, 1), point(1, 2)], vec![point(1, 1)]];
    assert_eq!(pool::select(&crowded, 0, 0, false), [point(1, 2), point(1, 1)]);
}

#[test]
fn a_revision_outranks_those_of_a_member_whose_clock_is_ahead() {
    let member = Member::new(&Cluster(Arc::new(Sets::default())), &[2; 32], today());
    let other = PeriodReport { number: 7, by_clock: 4600, signed: 4700, ..PeriodReport::default() };
    assert_eq!([(); 2].map(|()| member.follow(&other, 1000)), [true, false]);
    assert_eq!([1000, 2000].map(|by_clock| member.least_seconds(7, by_clock)), [4701, 5600]);
}
