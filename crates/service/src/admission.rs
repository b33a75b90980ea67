//! Decides which INTRODUCE2 messages earn a rendezvous (rend-spec-v3, section 3.3).
//!
//! An introduction point that could replay a request could make the service build circuits at
//! will, and watch where the traffic shows up.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_net::lock;
use tearless_proto::onion::{Cookie, Introduction, Sealed, Subcredential};
use tearless_proto::{Violation, X25519Secret};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

/// The rendezvous circuits that may be under construction at once.
const MAX_PENDING: usize = 512;
const COOKIE_MEMORY: Duration = Duration::from_secs(5 * 60);
const MAX_COOKIES: usize = 100_000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(transparent)]
    Invalid(#[from] Violation),
    #[error("it is a replay")]
    Replay,
    #[error("its client has asked through another introduction point")]
    Duplicate,
    #[error("too many rendezvous are in progress")]
    Busy,
}

/// The keys of one introduction point, and every request that they have opened.
pub(crate) struct Gate {
    auth_key: [u8; 32],
    encryption_key: X25519Secret,
    /// Never trimmed: the point is replaced, with its keys, before this grows large.
    seen: HashSet<[u8; 32]>,
}

impl Gate {
    pub(crate) fn new(auth_key: [u8; 32], encryption_key: X25519Secret) -> Self {
        Self { auth_key, encryption_key, seen: HashSet::new() }
    }

    /// How many authentic requests have come through.
    pub(crate) fn count(&self) -> usize {
        self.seen.len()
    }
}

/// What all of a service's introduction points share.
pub(crate) struct Admission {
    subcredentials: Mutex<Arc<[Subcredential]>>,
    cookies: Mutex<Cookies>,
    pending: Arc<Semaphore>,
}

/// Recent rendezvous cookies, in two generations. Clients resend one through several points.
struct Cookies {
    current: HashSet<Cookie>,
    previous: HashSet<Cookie>,
    since: Instant,
}

impl Default for Admission {
    fn default() -> Self {
        let cookies =
            Cookies { current: HashSet::new(), previous: HashSet::new(), since: Instant::now() };
        let pending = Arc::new(Semaphore::new(MAX_PENDING));
        Self { subcredentials: Mutex::default(), cookies: Mutex::new(cookies), pending }
    }
}

impl Admission {
    /// Sets the time periods whose descriptors clients may be holding, likeliest first.
    pub(crate) fn accept_periods(&self, subcredentials: Arc<[Subcredential]>) {
        *lock(&self.subcredentials) = subcredentials;
    }

    /// Opens a request. The permit must be held until its circuit is built.
    pub(crate) fn admit(
        &self,
        gate: &mut Gate,
        body: &[u8],
    ) -> Result<(Introduction, OwnedSemaphorePermit), Refusal> {
        let sealed = Sealed::parse(body)?;
        if gate.seen.contains(sealed.client_key()) {
            return Err(Refusal::Replay);
        }
        let permit = self.pending.clone().try_acquire_owned().map_err(|_| Refusal::Busy)?;
        let subcredentials = lock(&self.subcredentials).clone();
        let introduction = sealed.open(&gate.auth_key, &gate.encryption_key, &subcredentials)?;
        // Only now, or a forgery that borrows a client's key could shut that client out.
        gate.seen.insert(*sealed.client_key());
        if !lock(&self.cookies).insert(introduction.rendezvous.cookie) {
            return Err(Refusal::Duplicate);
        }
        Ok((introduction, permit))
    }
}

impl Cookies {
    fn insert(&mut self, cookie: Cookie) -> bool {
        if self.since.elapsed() >= COOKIE_MEMORY || self.current.len() >= MAX_COOKIES {
            self.previous = std::mem::take(&mut self.current);
            self.since = Instant::now();
        }
        !self.previous.contains(&cookie) && self.current.insert(cookie)
    }
}

#[cfg(test)]
mod tests {
    use tearless_proto::onion::{
        Blinded, IntroductionPoint, Offer, PendingRendezvous, RendezvousPoint,
    };
    use tearless_proto::{LinkSpecifiers, RelayIdentity};
    use tor_hscrypto::time::TimePeriod;

    use super::*;
    use crate::keys::Identity;

    struct Fixture {
        admission: Admission,
        gate: Gate,
        periods: [Subcredential; 2],
    }

    fn fixture() -> Fixture {
        let directory = tempfile::tempdir().unwrap();
        let address = Identity::load_or_create(directory.path(), false).unwrap().address;
        let period = |number| TimePeriod::from_parts(1440, number, 43_200);
        let periods =
            [1, 2].map(|number| Blinded::new(address, period(number)).unwrap().subcredential);
        let admission = Admission::default();
        admission.accept_periods([periods[0]].into());
        let gate = Gate::new([7; 32], X25519Secret::generate(&mut rand::rng()));
        Fixture { admission, gate, periods }
    }

    impl Fixture {
        fn request(&self, period: usize, cookie: Cookie) -> Vec<u8> {
            let identity = RelayIdentity { rsa: [1; 20], ed25519: None };
            let specifiers = LinkSpecifiers::new(&[([192, 0, 2, 1], 443).into()], identity);
            let point = IntroductionPoint {
                specifiers: specifiers.clone(),
                onion_key: [9; 32],
                auth_key: self.gate.auth_key,
                encryption_key: *self.gate.encryption_key.public(),
            };
            let place = RendezvousPoint { specifiers, onion_key: [9; 32], cookie };
            let (offer, rng) = (Offer::default(), &mut rand::rng());
            PendingRendezvous::new(&point, &self.periods[period], offer, &place, rng).unwrap().1
        }

        fn refusal(&mut self, request: &[u8]) -> Option<Refusal> {
            self.admission.admit(&mut self.gate, request).err()
        }
    }

    #[test]
    fn a_replay_is_refused_even_after_its_cookie_is_forgotten() {
        let mut service = fixture();
        let request = service.request(0, Cookie([1; 20]));
        assert_eq!(service.refusal(&request), None);
        lock(&service.admission.cookies).current.clear();
        assert_eq!(service.refusal(&request), Some(Refusal::Replay));
    }

    #[test]
    fn an_altered_copy_neither_passes_nor_shuts_out_the_original() {
        let mut service = fixture();
        let request = service.request(0, Cookie([1; 20]));
        for at in 0..request.len() {
            let mut altered = request.clone();
            altered[at] ^= 0x80;
            assert!(matches!(service.refusal(&altered), Some(Refusal::Invalid(_))), "byte {at}");
        }
        assert_eq!(service.refusal(&request), None);
    }

    #[test]
    fn one_cookie_earns_one_rendezvous() {
        let mut service = fixture();
        let [first, second] = [(); 2].map(|()| service.request(0, Cookie([1; 20])));
        assert_eq!(
            [service.refusal(&first), service.refusal(&second)],
            [None, Some(Refusal::Duplicate)]
        );
    }

    #[test]
    fn a_request_counts_only_in_an_accepted_period() {
        let mut service = fixture();
        let request = service.request(1, Cookie([1; 20]));
        assert_eq!(service.refusal(&request), Some(Violation::BadHandshake.into()));
        service.admission.accept_periods(service.periods.into());
        assert_eq!(service.refusal(&request), None);
    }

    #[test]
    fn requests_beyond_the_pending_limit_are_dropped() {
        let mut service = fixture();
        let request = service.request(0, Cookie([1; 20]));
        let all = service.admission.pending.clone().try_acquire_many_owned(MAX_PENDING as u32);
        assert_eq!(service.refusal(&request), Some(Refusal::Busy));
        drop(all);
        assert_eq!(service.refusal(&request), None);
    }
}
