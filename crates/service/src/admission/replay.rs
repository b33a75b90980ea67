//! Makes sure that a request earns one rendezvous at most (rend-spec-v3, section 3.3).
//!
//! An introduction point that could replay a request could make the service build circuits at
//! will, and watch where the traffic shows up. A request is recorded when its circuit is launched,
//! so a flood that is not served fills nothing here, and wears out no introduction point.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tearless_net::lock;
use tearless_proto::X25519Secret;
use tearless_proto::onion::{Cookie, Offer, RequestId};

const COOKIE_MEMORY: Duration = Duration::from_secs(5 * 60);
const MAX_COOKIES: usize = 100_000;

/// The keys of one introduction point, and every request through it that has been served.
pub(crate) struct Gate {
    pub(super) auth_key: [u8; 32],
    pub(super) encryption_key: X25519Secret,
    /// What the descriptors that list the point offer.
    pub(crate) offer: Offer,
    /// Never trimmed: the point is replaced, with its keys, before this grows large.
    served: Mutex<HashSet<RequestId>>,
}

impl Gate {
    pub(crate) fn new(auth_key: [u8; 32], encryption_key: X25519Secret, offer: Offer) -> Self {
        Self { auth_key, encryption_key, offer, served: Mutex::default() }
    }

    /// How many requests have been served.
    pub(crate) fn count(&self) -> usize {
        lock(&self.served).len()
    }

    pub(super) fn has_served(&self, request: &RequestId) -> bool {
        lock(&self.served).contains(request)
    }

    /// Returns whether the request is new.
    pub(super) fn record(&self, request: RequestId) -> bool {
        lock(&self.served).insert(request)
    }
}

/// Recent rendezvous cookies, in two generations. Clients resend one through several points.
pub(super) struct Cookies {
    current: HashSet<Cookie>,
    previous: HashSet<Cookie>,
    since: Instant,
}

impl Cookies {
    pub(super) fn new(now: Instant) -> Self {
        Self { current: HashSet::new(), previous: HashSet::new(), since: now }
    }

    /// Returns whether the cookie is new.
    pub(super) fn record(&mut self, cookie: Cookie, now: Instant) -> bool {
        if self.since + COOKIE_MEMORY <= now || self.current.len() >= MAX_COOKIES {
            self.previous = std::mem::take(&mut self.current);
            self.since = now;
        }
        !self.previous.contains(&cookie) && self.current.insert(cookie)
    }
}
