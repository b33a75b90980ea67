//! For how long a relay may go on counting a connection that has ended on our side.
//!
//! A relay counts it until it hears of the end: from our FIN or reset, from the reset that one of
//! its own packets draws, or from its own timeout. We can see none of these arrive, so the times
//! here are bounds.

use std::time::Duration;

use tokio::time::Instant;

/// A relay sends something on every link within five minutes, and Linux tries for 15.5 more.
pub const GUARDS_TIMEOUT: Duration = Duration::from_secs(21 * 60);
/// Linux sends a lost packet again at least every two minutes.
pub const GUARDS_RETRY: Duration = Duration::from_secs(130);
/// Time enough for a few tries on a path that works.
const IN_TRANSIT: Duration = Duration::from_secs(10);

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Parting {
    /// The relay closed it.
    Theirs,
    /// We closed it while the path worked.
    Sent(Instant),
    /// The system ended it, as for a reset, which a router may have sent in the relay's name.
    Broken(Instant),
    /// Nothing was acknowledged `since` then, and we gave it up `at` that time.
    Silent { since: Instant, at: Instant },
}

/// What the next connection has shown about the path to the relay.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// The relay sees our own address, so no router translates it and could have forgotten how.
    pub(super) is_direct: bool,
    /// Our whole network was down. If not, something on the way has picked out the old connection
    /// or its relay, and may go on dropping its packets.
    pub(super) was_down: bool,
}

impl Parting {
    /// The time by which the relay has stopped counting it, if nothing is known of the path.
    pub(super) fn latest_end(self) -> Option<Instant> {
        match self {
            Self::Theirs => None,
            Self::Sent(at) => Some(at + IN_TRANSIT),
            Self::Broken(at) | Self::Silent { at, .. } => Some(at + GUARDS_TIMEOUT),
        }
    }

    /// The same, now that a new connection has come over `route`.
    pub(super) fn end_over(self, route: Route) -> Option<Instant> {
        let next_retry = match self {
            // The relay's pauses double, so the next is no longer than the silence so far.
            Self::Silent { since, .. } if route.is_direct && route.was_down => {
                GUARDS_RETRY.min(since.elapsed() + IN_TRANSIT)
            }
            Self::Broken(_) if route.is_direct => GUARDS_RETRY,
            _ => return self.latest_end(),
        };
        self.latest_end().min(Some(Instant::now() + next_retry))
    }
}
