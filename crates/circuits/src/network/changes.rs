//! Tells the tasks that sleep through long pauses when the reason for their pause may be gone:
//! the clock has jumped, or the network has returned.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tearless_channel::events::{EventKind, Status};
use tearless_host::Jump;
use tokio::sync::watch;

use super::Network;

/// Why a task should look again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NetworkChange {
    /// The clock was set, or the machine has slept.
    ClockJumped,
    /// A guard has answered after one had not, or the settings offer other first hops.
    NetworkReturned,
}

#[derive(Default)]
pub(super) struct Announcer {
    /// Counts clock jumps. When the network returns, watchers are woken without changing it.
    jumps: watch::Sender<u64>,
    /// Whether a dial to a guard has failed since one last succeeded.
    guard_has_failed: AtomicBool,
}

/// One task's subscription to changes. It misses none, but several in a row arrive as one.
pub struct NetworkChanges {
    jumps: watch::Receiver<u64>,
    known: u64,
}

impl Announcer {
    pub(super) fn note_guard_failed(&self) {
        self.guard_has_failed.store(true, Relaxed);
    }

    pub(super) fn note_guard_answered(&self) {
        if self.guard_has_failed.swap(false, Relaxed) {
            self.announce_return();
        }
    }

    /// Tells those who wait for the network that it may be there now.
    pub(super) fn announce_return(&self) {
        self.jumps.send_modify(|_| {});
    }
}

impl NetworkChanges {
    /// Waits for a change since the last call. If there were both kinds, it returns the clock jump.
    pub async fn next(&mut self) -> NetworkChange {
        if self.jumps.changed().await.is_err() {
            return std::future::pending().await;
        }
        let before = std::mem::replace(&mut self.known, *self.jumps.borrow_and_update());
        if before < self.known {
            NetworkChange::ClockJumped
        } else {
            NetworkChange::NetworkReturned
        }
    }
}

impl Network {
    /// The changes from now on.
    pub fn changes(&self) -> NetworkChanges {
        let mut jumps = self.0.changes.jumps.subscribe();
        let known = *jumps.borrow_and_update();
        NetworkChanges { jumps, known }
    }

    /// Announces each jump of the clock. Never returns.
    pub(super) async fn watch_clock(&self) {
        loop {
            let jump = self.0.clock.jumped().await;
            let (direction, sign, by) = match jump {
                Jump::Forward { by, .. } => ("forward, or this computer has slept,", 1, by),
                Jump::Back(by) => ("back", -1, by),
            };
            let seconds = sign * i64::try_from(by.as_secs()).unwrap_or(i64::MAX);
            self.0.bootstrap.note_circuits_lost();
            self.events().emit(|| EventKind::Status(Status::ClockJumped(seconds)));
            let by = humantime::format_duration(Duration::from_secs(by.as_secs()));
            if self.0.directory.latest().is_some() && self.directory().usable_view().is_none() {
                tracing::warn!(
                    "The clock has jumped {direction} by {by}, and the consensus is not valid at \
                     this time. If the clock is wrong, nothing will work until it is set right."
                );
            } else {
                tracing::info!("The clock has jumped {direction} by {by}.");
            }
            if let Jump::Forward { asleep, .. } = jump {
                self.0.links.note_waking(asleep);
            }
            // While the clock was wrong, our guards' certificates may have seemed out of date.
            self.guards().retry_all();
            self.0.directory.wake_waiters();
            self.0.changes.jumps.send_modify(|jumps| *jumps += 1);
        }
    }
}
