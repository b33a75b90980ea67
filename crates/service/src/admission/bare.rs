//! Admission with one introduction point and no network around it, so that a benchmark can time
//! the way that junk takes.

use std::sync::Arc;

use tearless_circuits::PostQuantum;
use tearless_host::{Clock, key_rng};
use tearless_pass::{Evaluations, Policy, PublishedKeys, Request, ServiceId};
use tearless_proto::X25519Secret;
use tearless_proto::onion::{Seed, ServiceCapabilities};
use tor_hscrypto::pk::HsId;
use tor_hscrypto::time::TimePeriod;

use super::{AcceptedKey, Admission, IntroPoint, LaunchRate, Requests};
use crate::passes::store::PassStore;
use crate::replay::{CredentialStores, LocalSeeds, ReplayCache, SeedStore};

/// The admission of a service that takes proofs of work and passes, and launches only when told to.
pub struct BareAdmission {
    admission: Arc<Admission>,
    point: Arc<IntroPoint>,
    passes: PassStore,
    /// The seed of its puzzles.
    pub seed: Seed,
}

impl BareAdmission {
    /// One for the service at `address` in this `period`, which checks on up to `threads`.
    pub fn new(address: HsId, period: TimePeriod, threads: usize) -> Self {
        let clock = Clock::default();
        let seeds = LocalSeeds::new(clock.now());
        let seed = seeds.current(clock.now()).seed;
        let service = ServiceId(*address.as_ref());
        let passes = PassStore::in_memory(service, Policy::default(), clock.now());
        let stores = CredentialStores {
            seeds: Some(Box::new(seeds)),
            passes: Some(Box::new(passes.clone())),
        };
        let rate = Some(LaunchRate::default());
        let admission = Admission::new(rate, stores, PostQuantum::default(), threads, clock);
        admission.accept_keys(AcceptedKey::all(address, &[], period));
        let point = IntroPoint {
            auth_key: rand::random(),
            encryption_key: X25519Secret::generate(&mut key_rng()),
            offer: ServiceCapabilities::default(),
            period: Some(period),
            replay_cache: ReplayCache::default(),
        };
        Self { admission, point: point.into(), passes, seed }
    }

    /// The authentication key of its introduction point.
    pub fn auth_key(&self) -> [u8; 32] {
        self.point.auth_key
    }

    /// The key to which requests are encrypted.
    pub fn encryption_key(&self) -> [u8; 32] {
        *self.point.encryption_key.public()
    }

    /// The keys under which it issues passes.
    pub fn pass_keys(&self) -> PublishedKeys {
        self.passes.published().borrow().clone()
    }

    /// Issues passes for nothing.
    pub fn issue(&self, request: &Request) -> Option<Evaluations> {
        self.passes.issue(request, self.admission.clock.now()).ok()
    }

    /// Takes the bodies of INTRODUCE2 messages. It needs a tokio runtime.
    pub fn submit(&self, bodies: Vec<Vec<u8>>) {
        self.admission.submit(&self.point, bodies);
    }

    /// Marks the requests that wait as served, as far as the rate of launches allows.
    pub fn serve_queued(&self) {
        while self.admission.next_launch(0).is_ok() {}
    }

    /// What has become of all requests so far.
    pub fn requests(&self) -> Requests {
        self.admission.requests()
    }
}
