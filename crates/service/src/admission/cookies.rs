//! Serves a visit once, though its client may send it through several introduction points.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tearless_proto::onion::Cookie;

const COOKIE_MEMORY: Duration = Duration::from_secs(5 * 60);
const MAX_COOKIES: usize = 100_000;

/// Recent rendezvous cookies, in two generations.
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
