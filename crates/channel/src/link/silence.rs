//! Finds out from TCP that a link to a first hop has gone silent.
//!
//! Padding puts data on an idle link every few seconds
//! (<https://spec.torproject.org/padding-spec/connection-level-padding.html>), so the kernel soon
//! knows when nothing is acknowledged. Only the first hop or the path to it can cause that. A flood
//! makes a link slow, but its packets still come, so no visitor can have a link given up.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use tearless_host::{Delivery, Socket, lock};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Link;
use super::disconnect::{Disconnect, GUARDS_TIMEOUT};
use crate::Error;

/// How often TCP is asked while something is unacknowledged.
const POLL: Duration = Duration::from_secs(1);
/// After this much silence, new circuits wait or take another guard.
const STALL: Duration = Duration::from_secs(2);
/// A link is given up when a retry after this much silence goes unanswered too. Just then we know
/// that it is still dead, and TCP's next retry is furthest away.
const LEAST_WAIT: Duration = Duration::from_secs(14);
/// A link is given up after this much silence in any case. With padding's longest pause before it,
/// a service is then back within 45 seconds.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(27);
/// The wait just after the machine has slept, when the link has most likely been dropped.
const WAIT_AFTER_SLEEP: Duration = Duration::from_secs(3);
/// How long a relay whose kernel acknowledges a request for a circuit may send nothing at all.
const LONGEST_UNANSWERED: Duration = Duration::from_secs(60);
/// At least this much of that must follow the acknowledgement, which a full uplink can delay.
const TIME_TO_ANSWER: Duration = Duration::from_secs(10);
const HUNG: &str = "the relay has hung";

impl Link {
    /// Returns when the link is given up.
    pub(super) async fn watch_for_silence(&self) -> Result<Infallible, Error> {
        let Some(socket) = &self.socket else { return pending().await };
        loop {
            self.has_written.notified().await;
            if let Some(since) = self.wait_for_acknowledgement(&**socket).await {
                self.note_disconnect(Disconnect::Silent { since, at: Instant::now() });
                return Err(Error::Link("it has gone silent".into()));
            }
        }
    }

    /// Waits until TCP has delivered all that we wrote. If it gives up instead, it returns the time
    /// at which the silence began.
    async fn wait_for_acknowledgement(&self, socket: &dyn Socket) -> Option<Instant> {
        let mut since = Instant::now();
        let mut known_retries = 0;
        let mut was_last_try = false;
        loop {
            sleep(POLL).await;
            let (retries, last_heard) = match socket.delivery() {
                Delivery::Pending { retries, last_heard } => (retries, last_heard),
                // The writer may be blocked, and would then not wake us if the path died next.
                Delivery::Unread => (0, Duration::ZERO),
                Delivery::Complete | Delivery::Closed => {
                    self.note_stall(None);
                    return None;
                }
            };
            let now = Instant::now();
            let silence = if retries == 0 { Duration::ZERO } else { last_heard.min(now - since) };
            since = now - silence;
            self.note_stall((silence >= STALL).then_some(since));

            let woke = lock(&self.state).woke;
            let has_just_woken = woke.is_some_and(|woke| now < woke + 2 * WAIT_AFTER_SLEEP);
            let longest = if has_just_woken { WAIT_AFTER_SLEEP } else { LONGEST_WAIT };
            if silence >= longest || (was_last_try && silence >= LEAST_WAIT) {
                return Some(since);
            }
            // A retransmission has just left. It has until the next poll to be acknowledged.
            was_last_try = retries > known_retries && silence >= LEAST_WAIT;
            known_retries = retries;
        }
    }

    fn note_stall(&self, since: Option<Instant>) {
        let mut state = lock(&self.state);
        if let (Some(began), None) = (state.stalled_since, since) {
            state.time_stalled += began.elapsed();
        }
        if state.stalled_since.is_some() != since.is_some() {
            self.stall_changed.notify_one();
        }
        state.stalled_since = since;
    }

    /// Keeps the socket of a silent link open, since only then can we reset it once the network is
    /// back. Returns when that has been done, or can no longer matter.
    pub(super) async fn hold_for_reset(&self) {
        let (Some(socket), Some(Disconnect::Silent { .. })) = (&self.socket, self.disconnect())
        else {
            return;
        };
        // Even if the relay answers after all, the link counts as lost in silence: a reset is sent
        // only once, and may not arrive.
        let hold = async {
            while matches!(socket.delivery(), Delivery::Pending { retries: 1.., .. }) {
                sleep(POLL).await;
            }
        };
        let mut offline = self.context.offline.subscribe();
        tokio::select! {
            _ = timeout(GUARDS_TIMEOUT, hold) => {}
            _ = offline.wait_for(|&offline| offline) => {}
        }
        socket.reset();
    }

    /// Finds out soon whether the link has outlived a suspend, by sending the next padding now.
    pub(super) fn note_waking(&self) {
        lock(&self.state).woke = Some(Instant::now());
        self.pad();
    }

    /// Whether TCP is waiting in vain for the relay's acknowledgement.
    pub fn is_stalled(&self) -> bool {
        lock(&self.state).stalled_since.is_some()
    }

    /// Whether the relay has sent nothing for a while, though it was asked for a circuit.
    pub fn is_unresponsive(&self) -> bool {
        lock(&self.state).unanswered_create.is_some_and(|sent| sent.elapsed() >= STALL)
    }

    /// Fails if the relay has hung before a request for a circuit could leave. The writer calls this
    /// for as long as it finds no room at all, and keeps in `since` when a request began to wait.
    pub(super) fn check_held_up(&self, since: &mut Option<Instant>) -> Result<(), Error> {
        // A relay that takes nothing is to blame. A path that is slow is not.
        if !self.socket.as_ref().is_some_and(|socket| socket.delivery() == Delivery::Unread) {
            return Ok(());
        }
        let state = lock(&self.state);
        since.take_if(|since| state.last_read > *since);
        *since = since.or_else(|| state.queues.holds_create().then(Instant::now));
        match since.is_some_and(|since| since.elapsed() >= LONGEST_UNANSWERED) {
            true => Err(Error::Link(HUNG.into())),
            false => Ok(()),
        }
    }

    /// Returns when the relay has hung: it was asked for a circuit, nothing is on its way there any
    /// more, and it has sent not one byte for a minute.
    pub(super) async fn watch_for_hanging(&self) -> Result<Infallible, Error> {
        let is_on_its_way =
            |socket: &_| matches!(Socket::delivery(socket), Delivery::Pending { .. });
        loop {
            self.has_sent_create.notified().await;
            let Some(sent) = lock(&self.state).unanswered_create else { continue };
            let is_unanswered = || lock(&self.state).unanswered_create == Some(sent);
            sleep_until(sent + LONGEST_UNANSWERED - TIME_TO_ANSWER).await;
            while is_unanswered() && self.socket.as_deref().is_some_and(is_on_its_way) {
                sleep(POLL).await;
            }
            if is_unanswered() {
                sleep(TIME_TO_ANSWER).await;
            }
            if is_unanswered() {
                return Err(Error::Link(HUNG.into()));
            }
        }
    }
}
