//! Each check, against the attack that it stops.

mod cores;

use std::time::SystemTime;

use tearless_equix::Solver;
use tearless_pass::{Batch, Pass, Policy, ServiceId};
use tearless_proto::onion::{
    Blinded, Cookie, Credential, Defences, IntroductionPoint, PendingRendezvous, Proof, Puzzle,
    RendezvousPoint, Seed, ServiceCapabilities,
};
use tearless_proto::{LinkSpecifiers, RelayIdentity, X25519Secret};
use tempfile::TempDir;
use tokio::sync::watch;
use tor_hscrypto::time::TimePeriod;

use super::inbox::Lane;
use super::*;
use crate::keys::Identity;
use crate::passes::store::PassStore;
use crate::replay::point_file::{self, PointFile};
use crate::replay::{CurrentSeed, LocalSeeds, ProofRejection, SeedStore};

/// Where the body of the pass extension is.
const PASS: std::ops::Range<usize> = 58..58 + tearless_pass::EXTENSION_LEN;

struct Fixture {
    admission: Arc<Admission>,
    points: [Arc<IntroPoint>; 4],
    periods: [Blinded; 2],
    service: ServiceId,
    store: PassStore,
    directory: TempDir,
    rendezvous_key: [u8; 32],
}

fn period(number: u64) -> TimePeriod {
    TimePeriod::from_parts(1440, number, 43_200)
}

impl Fixture {
    fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap())
    }

    fn open(directory: TempDir) -> Self {
        let address = Identity::load_or_create(directory.path(), false).unwrap().address;
        let periods = [1, 2].map(|number| Blinded::new(address, period(number)).unwrap());
        let service = ServiceId(*address.as_ref());
        let now = SystemTime::now();
        let store = PassStore::open(directory.path(), service, Policy::default(), now).unwrap();
        let admission = Admission::new(
            Some(LaunchRate::default()),
            CredentialStores {
                seeds: Some(Box::new(LocalSeeds::new(now))),
                passes: Some(Box::new(store.clone())),
            },
            PostQuantum::Auto,
            2,
            Clock::virtual_from(now),
        );
        admission.accept_keys(AcceptedKey::all(address, &[], period(1)));
        // The last point is one that was stored with no period.
        let points = [(7, Some(1)), (8, Some(1)), (9, Some(2)), (10, None)].map(|(key, number)| {
            Arc::new(IntroPoint {
                auth_key: [key; 32],
                encryption_key: X25519Secret::from_bytes(&[key; 32]),
                offer: ServiceCapabilities::default(),
                period: number.map(period),
                replay_cache: ReplayCache::default(),
            })
        });
        Self { admission, points, periods, service, store, directory, rendezvous_key: [9; 32] }
    }

    fn request_with(
        &self,
        point: usize,
        period: usize,
        cookie: Cookie,
        credential: Credential,
    ) -> Vec<u8> {
        let identity = RelayIdentity { rsa: [1; 20], ed25519: None };
        let specifiers = LinkSpecifiers::new(&[([192, 0, 2, 1], 443).into()], identity);
        let entry = IntroductionPoint {
            specifiers: specifiers.clone(),
            onion_key: [9; 32],
            auth_key: self.points[point].auth_key,
            encryption_key: *self.points[point].encryption_key.public(),
        };
        let place = RendezvousPoint { specifiers, onion_key: self.rendezvous_key, cookie };
        let subcredential = &self.periods[period].subcredential;
        let rng = &mut rand::rng();
        PendingRendezvous::new(
            &entry,
            subcredential,
            ServiceCapabilities::default(),
            &place,
            credential,
            rng,
        )
        .unwrap()
        .1
    }

    fn request(&self, credential: Credential) -> Vec<u8> {
        self.request_with(0, 0, Cookie::random(&mut rand::rng()), credential)
    }

    fn proof(&self, period: usize, effort: u32) -> Proof {
        let seeds = self.admission.credentials.seeds.as_ref().unwrap();
        let seed = seeds.current(self.admission.clock.now()).seed;
        let puzzle = Puzzle::for_introduction(&self.periods[period].id, &seed, effort);
        let solver = &mut Solver::new();
        let work = (0..).find_map(|_| puzzle.attempt(solver, rand::random())).unwrap();
        Proof { effort, seed_head: seed.head(), work }
    }

    fn pass(&self) -> Pass {
        let keys = self.store.published().borrow().clone();
        let now = SystemTime::now();
        let batch = Batch::new(self.service, &keys, 1, now, &mut rand::rng()).unwrap();
        let evaluations = self.store.issue(&batch.request(), now).unwrap();
        batch.finish(&evaluations).unwrap().passes.remove(0)
    }

    /// One pass, shown on two requests. A wallet cannot do that, but a copy of its file can.
    fn pass_twice(&self) -> [Pass; 2] {
        let keys = self.store.published().borrow().clone();
        let now = SystemTime::now();
        let seed = rand::random();
        [(); 2].map(|()| {
            let rng = &mut <rand::rngs::StdRng as rand::SeedableRng>::from_seed(seed);
            let batch = Batch::new(self.service, &keys, 1, now, rng).unwrap();
            let evaluations = self.store.issue(&batch.request(), now).unwrap();
            batch.finish(&evaluations).unwrap().passes.remove(0)
        })
    }

    fn screen(&self, point: usize, body: &[u8]) -> Result<(Lane, Unchecked), Outcome> {
        let now = self.admission.clock.now();
        self.admission
            .screen(&self.points[point], body.to_vec(), now)
            .map_err(|(_, outcome)| outcome)
    }

    /// The lane and effort with which the request is launched.
    fn send(&self, body: &[u8]) -> Result<(Lane, u32), Outcome> {
        self.send_through(0, body)
    }

    fn send_through(&self, point: usize, body: &[u8]) -> Result<(Lane, u32), Outcome> {
        let (lane, request) = self.screen(point, body)?;
        self.admission.enqueue(self.admission.check(request)?);
        self.admission
            .next_launch(0)
            .map(|launched| (lane, launched.0.effort))
            .map_err(|_| Outcome::Queued)
    }
}

const PLAIN: Result<(Lane, u32), Outcome> = Ok((Lane::Work, 0));
const BY_PASS: Result<(Lane, u32), Outcome> = Ok((Lane::Pass, 0));

#[tokio::test(start_paused = true)]
async fn a_replay_is_refused_even_after_its_cookie_is_forgotten() {
    let service = Fixture::new();
    let request = service.request(Credential::None);
    assert_eq!(service.send(&request), PLAIN);
    for _ in 0..2 {
        tokio::time::advance(Duration::from_secs(3600)).await;
        assert_eq!(service.send(&service.request(Credential::None)), PLAIN);
    }
    assert_eq!(service.send(&request), Err(Outcome::Replayed));
}

#[tokio::test]
async fn copies_that_are_checked_before_any_is_launched_earn_one_rendezvous() {
    let service = Fixture::new();
    let request = service.request(Credential::None);
    for _ in 0..3 {
        let checked = service.admission.check(service.screen(0, &request).unwrap().1).unwrap();
        service.admission.enqueue(checked);
    }
    assert_eq!(std::iter::from_fn(|| service.admission.next_launch(0).ok()).count(), 1);
    assert_eq!(service.admission.requests().work.duplicate, 2);
}

#[tokio::test]
async fn an_altered_copy_neither_passes_nor_shuts_out_the_original() {
    let service = Fixture::new();
    let request = service.request(Credential::Work(service.proof(0, 8)));
    for at in 0..request.len() {
        let mut altered = request.clone();
        altered[at] ^= 0x80;
        assert_eq!(service.send(&altered), Err(Outcome::Invalid), "byte {at}");
    }
    assert_eq!(service.send(&request), Ok((Lane::Work, 8)));
}

#[tokio::test]
async fn one_cookie_earns_one_rendezvous() {
    let service = Fixture::new();
    let send = || service.send(&service.request_with(0, 0, Cookie([1; 20]), Credential::None));
    assert_eq!([send(), send()], [PLAIN, Err(Outcome::Queued)]);
}

#[tokio::test]
async fn a_request_counts_only_in_an_accepted_period_and_its_work_only_in_its_own() {
    let service = Fixture::new();
    let address = service.service.0.into();
    let request = |proof| service.request_with(2, 1, Cookie([1; 20]), Credential::Work(proof));
    let foreign = request(service.proof(0, 8));
    let own = request(service.proof(1, 8));
    service.admission.accept_keys(AcceptedKey::all(address, &[], period(4)));
    assert_eq!(service.send_through(2, &own), Err(Outcome::Invalid));
    service.admission.accept_keys(AcceptedKey::all(address, &[], period(3)));
    assert_eq!(
        [service.send_through(2, &foreign), service.send_through(2, &own)],
        [Err(Outcome::Forged), Ok((Lane::Work, 8))]
    );
}

#[tokio::test]
async fn a_point_takes_another_periods_requests_only_for_a_frontend_or_if_it_has_no_period() {
    let service = Fixture::new();
    let send = |point, period| {
        let cookie = Cookie::random(&mut rand::rng());
        service.send_through(point, &service.request_with(point, period, cookie, Credential::None))
    };
    assert_eq!([send(0, 1), send(2, 0)], [Err(Outcome::Invalid); 2]);
    assert_eq!([send(0, 0), send(2, 1), send(3, 0), send(3, 1)], [PLAIN; 4]);

    let [instance, frontend] = [Fixture::new().service, service.service].map(|it| it.0.into());
    service.admission.accept_keys(AcceptedKey::all(instance, &[frontend], period(1)));
    assert_eq!([send(0, 1), send(2, 0)], [PLAIN; 2]);
}

#[tokio::test]
async fn a_proof_counts_once_and_for_no_more_than_its_effort() {
    let service = Fixture::new();
    let send = |proof| service.send(&service.request(Credential::Work(proof)));
    let proof = service.proof(0, 9);
    // A failed proof records nothing, or anyone who guessed a nonce could burn it.
    assert_eq!(send(Proof { effort: 10, ..proof }), Err(Outcome::Forged));
    assert_eq!([send(proof), send(proof)], [Ok((Lane::Work, 9)), Err(Outcome::Replayed)]);
    let seed_head = proof.seed_head.map(|byte| !byte);
    assert_eq!(send(Proof { seed_head, ..proof }), PLAIN);
}

/// Stands for a store that is shared with another machine, where every proof has been used already.
struct SharedSeeds {
    local: LocalSeeds,
    asked: Arc<AtomicBool>,
}

impl SeedStore for SharedSeeds {
    fn current(&self, now: SystemTime) -> CurrentSeed {
        self.local.current(now)
    }

    fn screen(&self, proof: &Proof) -> Result<Seed, ProofRejection> {
        self.local.screen(proof)
    }

    fn spend(&self, _: &Proof) -> Result<Confirmation, ProofRejection> {
        let asked = self.asked.clone();
        Ok(Confirmation::after(async move {
            asked.store(true, Relaxed);
            false
        }))
    }
}

#[tokio::test]
async fn a_store_is_asked_to_confirm_a_proof_only_once_its_request_is_launched() {
    let mut service = Fixture::new();
    let asked = Arc::new(AtomicBool::new(false));
    let seeds = SharedSeeds { local: LocalSeeds::new(SystemTime::now()), asked: asked.clone() };
    Arc::get_mut(&mut service.admission).unwrap().credentials.seeds = Some(Box::new(seeds));
    let request = service.request(Credential::Work(service.proof(0, 8)));
    let admission = &service.admission;
    admission.enqueue(admission.check(service.screen(0, &request).unwrap().1).unwrap());
    let (launched, ..) = admission.next_launch(0).unwrap();
    assert!(!asked.load(Relaxed));
    assert!(!launched.confirmation.wait().await && asked.load(Relaxed));
}

#[tokio::test]
async fn a_pass_is_refused_if_it_is_forged_lifted_foreign_or_spent() {
    let service = Fixture::new();
    let other = Fixture::new();
    let request = service.request(Credential::Pass(service.pass()));
    assert_eq!(request.len(), 384);
    for at in PASS.skip(8) {
        let mut forged = request.clone();
        forged[at] ^= 1;
        assert_eq!(service.send(&forged), Err(Outcome::Forged), "byte {at}");
    }
    // An introduction point moves the pass to a request of its own.
    let mut lifted = service.request(Credential::Pass(service.pass()));
    lifted[PASS].copy_from_slice(&request[PASS]);
    assert_eq!(service.send(&lifted), Err(Outcome::Forged));
    assert_eq!(
        service.send(&service.request(Credential::Pass(other.pass()))),
        Err(Outcome::Expired)
    );

    assert_eq!(service.send(&request), BY_PASS);
    assert_eq!(service.screen(0, &request).err(), Some(Outcome::Replayed));
}

#[tokio::test]
async fn a_pass_raced_on_two_introduction_points_has_one_winner() {
    let service = Fixture::new();
    for _ in 0..20 {
        let mut points = 0..;
        let screened = service.pass_twice().map(|pass| {
            let point = points.next().unwrap();
            let cookie = Cookie::random(&mut rand::rng());
            service
                .screen(point, &service.request_with(point, 0, cookie, Credential::Pass(pass)))
                .unwrap()
                .1
        });
        let mut outcomes = std::thread::scope(|scope| {
            let threads = screened.map(|request| scope.spawn(|| service.admission.check(request)));
            threads.map(|thread| thread.join().unwrap().err())
        });
        outcomes.sort_by_key(Option::is_some);
        assert_eq!(outcomes, [None, Some(Outcome::Replayed)]);
    }
}

#[tokio::test]
async fn a_pass_stays_spent_after_a_crash_and_an_unspent_one_stays_good() {
    let service = Fixture::new();
    let [first, again] = service.pass_twice();
    let unspent = service.pass();
    let request = service.screen(0, &service.request(Credential::Pass(first))).unwrap().1;
    assert!(service.admission.check(request).unwrap().confirmation.wait().await);

    let Fixture { admission, store, directory, .. } = service;
    std::mem::forget((admission, store));
    let service = Fixture::open(directory);
    let send = |pass| service.send(&service.request(Credential::Pass(pass)));
    assert_eq!([send(again), send(unspent)], [Err(Outcome::Replayed), BY_PASS]);
}

#[tokio::test(start_paused = true)]
async fn a_pass_outlives_one_rotation_but_not_its_key() {
    let service = Fixture::new();
    let [early, late] = [(); 2].map(|()| service.request(Credential::Pass(service.pass())));
    service.store.rotate(SystemTime::now()).unwrap();
    assert_eq!(service.send(&early), BY_PASS);
    tokio::time::advance(Duration::from_secs(15 * 24 * 3600)).await;
    assert_eq!(service.send(&late), Err(Outcome::Expired));
}

#[tokio::test(start_paused = true)]
async fn junk_is_shed_around_a_pass_and_raises_the_effort_only_while_it_is() {
    let service = Fixture::new();
    let defences = watch::Sender::new(Defences::default());
    let launched = Mutex::new(Vec::new());
    let launch = |request: Admitted, _, _| lock(&launched).push(request.lane == Lane::Pass);
    let effort = || defences.borrow().pow.unwrap().suggested_effort;
    let mut junk = service.request(Credential::None);
    junk[200] ^= 1;
    let flood = async |count| {
        for _ in 0..5 {
            let mut bodies = vec![junk.clone(); count];
            bodies.insert(150, service.request(Credential::Pass(service.pass())));
            service.admission.submit(&service.points[0], bodies);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        effort()
    };
    let floods = async {
        let checked = flood(300).await;
        let shed = flood(3000).await;
        let expires = defences.borrow().pow.unwrap().expires;
        assert!(expires <= service.admission.clock.now() + Duration::from_secs(120));
        tokio::time::sleep(Duration::from_secs(30)).await;
        [checked, shed, effort()]
    };
    tokio::select! {
        () = keep_launching(&service.admission, &defences, &"", || false, launch) => unreachable!(),
        efforts = floods => assert_eq!(efforts, [0, 8, 0]),
    }
    let snapshot = service.admission.counts.snapshot();
    assert_eq!(
        (snapshot.of(Lane::Work, Outcome::Shed), snapshot.junk(Lane::Work)),
        (5 * (3000 - 2048), 16_500)
    );
    assert_eq!((&*lock(&launched), service.points[0].replay_cache.count()), (&vec![true; 10], 10));
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_refused_by_a_point_that_has_outlived_a_restart() {
    let service = Fixture::new();
    let home = service.directory.path();
    let file = PointFile::create(home, &point_file::tests::params()).unwrap();
    service.points[0].replay_cache.attach(file, Vec::new());
    let [served, unseen] = [(); 2].map(|()| service.request(Credential::None));
    let request = service.admission.check(service.screen(0, &served).unwrap().1).unwrap();
    assert!(request.point.replay_cache.commit(request.id));

    let Fixture { directory, points, .. } = service;
    // As in a crash, nothing is closed or cleaned up.
    std::mem::forget((request, points));
    let service = Fixture::open(directory);
    let restored = point_file::restore(service.directory.path()).remove(0);
    service.points[0].replay_cache.attach(restored.file, restored.served);
    assert_eq!([service.send(&served), service.send(&unseen)], [Err(Outcome::Replayed), PLAIN]);
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_rendezvous_key_is_zero_earns_no_circuit() {
    let service = Fixture { rendezvous_key: [0; 32], ..Fixture::new() };
    assert_eq!(service.send(&service.request(Credential::None)), Err(Outcome::Invalid));
}

#[tokio::test(start_paused = true)]
async fn a_request_that_causes_a_panic_holds_up_no_other() {
    let service = Fixture::new();
    let admission = &service.admission;
    let poison = service.request(Credential::None);
    // With every thread taken, the requests wait for the one below.
    lock(&admission.unchecked).threads = admission.max_threads.load(Relaxed);
    admission.submit(&service.points[0], vec![poison.clone(); 5]);
    admission.submit(&service.points[0], vec![service.request(Credential::None)]);
    admission.check_all(|admission, request| {
        assert!(request.body != poison, "on purpose");
        admission.check(request)
    });
    assert_eq!((admission.requests().work.invalid, admission.queued()), (5, 1));
}
