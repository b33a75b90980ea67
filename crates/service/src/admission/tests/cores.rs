//! The CPU as the limit. Real cores differ in speed, so here each checks one request a second.

use tearless_proto::onion::Work;

use super::*;

/// Holds each thread that comes to a proof, until the second is over.
#[derive(Clone, Default)]
struct SlowCores(Arc<(Mutex<Progress>, Condvar)>);

#[derive(Default)]
struct Progress {
    second: u32,
    busy: usize,
    is_over: bool,
}

impl SlowCores {
    fn change(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut lock(&self.0.0));
        self.0.1.notify_all();
    }

    async fn are_busy(&self, count: usize) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while lock(&self.0.0).busy != count {
            assert!(Instant::now() < deadline, "there are not {count} threads");
            tokio::task::yield_now().await;
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The runtime waits for the threads, so they must be let go even if the test fails.
impl Drop for SlowCores {
    fn drop(&mut self) {
        self.change(|progress| progress.is_over = true);
    }
}

impl SeedStore for SlowCores {
    fn current(&self, now: SystemTime) -> CurrentSeed {
        LocalSeeds::new(now).current(now)
    }

    fn screen(&self, _: &Proof) -> Result<Seed, ProofRejection> {
        let mut progress = lock(&self.0.0);
        progress.busy += 1;
        let began = progress.second;
        drop(self.0.1.wait_while(progress, |it| it.second == began && !it.is_over));
        Err(ProofRejection::Replayed)
    }

    fn spend(&self, _: &Proof) -> Result<Confirmation, ProofRejection> {
        unreachable!("no proof passes the screen")
    }
}

#[tokio::test(start_paused = true)]
async fn the_cpu_is_the_limit_of_a_flood_that_one_core_cannot_check_until_there_are_more() {
    let cores = SlowCores::default();
    let service = Fixture::new();
    let stores = CredentialStores { seeds: Some(Box::new(cores.clone())), passes: None };
    let clock = service.admission.clock;
    let admission =
        Admission::new(Some(LaunchRate::default()), stores, PostQuantum::Auto, 1, clock);
    admission.accept_keys(lock(&service.admission.accepted_keys).clone());
    let seed_head = cores.current(clock.now()).seed.head();
    let work = Work { nonce: rand::random(), solution: rand::random() };
    let request = service.request(Credential::Work(Proof { effort: 100, seed_head, work }));

    let flood = async |threads: usize, seconds: u32| {
        admission.set_max_threads(threads);
        for _ in 0..seconds {
            (0..3).for_each(|_| admission.submit(&service.points[0], vec![request.clone()]));
            cores.are_busy(threads).await;
            cores.change(|it| *it = Progress { second: it.second + 1, ..Progress::default() });
            cores.are_busy(threads).await;
            tokio::time::advance(Duration::from_secs(1)).await;
            tokio::task::yield_now().await;
        }
        admission.limit()
    };
    let operator = async {
        admission.submit(&service.points[0], vec![request.clone(); 2048]);
        assert_eq!(flood(1, 10).await, Some(Limit::Checking));
        assert_eq!(flood(4, 15).await, None);
    };
    let defences = watch::Sender::default();
    tokio::select! {
        biased;
        () = keep_launching(&admission, &defences, &"It", || false, |_, _, _| {}) => {}
        () = operator => {}
    }
}
