//! One try at reaching a guard or a bridge, and what its outcome means for the choice of the next
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).

use std::collections::HashSet;
use std::net::SocketAddr;

use futures::FutureExt;
use tokio::time::Instant;
use tor_guardmgr::{GuardMonitor, GuardUsable};
use tor_linkspec::RelayIds;

use super::Guards;

/// What we know of a possible outage of our own network. `tor-guardmgr` notices one only through a
/// clock that Arti's own links set, so we keep track ourselves.
#[derive(Default)]
pub(super) struct Outage {
    /// The guards that have not been reached since they last failed.
    pub(super) down: HashSet<RelayIds>,
    /// Whether any has failed since all were last given another try.
    pub(super) has_new_failures: bool,
    /// Counts the rechecks, in which a new connection causes all guards to be tried again.
    pub(super) rechecks: u64,
    /// When all were last given another try, for whatever reason.
    pub(super) retried_at: Option<Instant>,
    /// The guard whose connection caused the last recheck, until a guard that was down is reached.
    /// It causes no second one, or guards that are really down would be tried for ever.
    last_witness: Option<RelayIds>,
}

impl Outage {
    fn note_reached(&mut self, guard: &RelayIds) {
        if self.down.remove(guard) {
            self.last_witness = None;
        }
    }
}

/// One try at reaching a guard or a bridge. Dropping it says nothing about that relay.
pub struct GuardAttempt {
    guards: Guards,
    subject: Subject,
}

enum Subject {
    Guard(Box<PickedGuard>),
    Bridge(SocketAddr),
}

/// The algorithm's side of an attempt.
pub(super) struct PickedGuard {
    pub(super) rsa: [u8; 20],
    pub(super) ids: RelayIds,
    /// How many rechecks there had been when it was picked.
    pub(super) rechecks: u64,
    pub(super) monitor: GuardMonitor,
    pub(super) usable: GuardUsable,
}

impl GuardAttempt {
    pub(super) fn at_guard(guards: &Guards, guard: PickedGuard) -> Self {
        Self { guards: guards.clone(), subject: Subject::Guard(guard.into()) }
    }

    pub(super) fn at_bridge(guards: &Guards, address: SocketAddr) -> Self {
        Self { guards: guards.clone(), subject: Subject::Bridge(address) }
    }

    /// Whether it is for a bridge, which must not be dialled once bridges are turned off.
    pub fn is_for_bridge(&self) -> bool {
        matches!(self.subject, Subject::Bridge(_))
    }

    /// Only a primary guard is usable before anything is known of it.
    pub(super) fn is_for_primary_guard(&mut self) -> bool {
        let Subject::Guard(guard) = &mut self.subject else { return false };
        (&mut guard.usable).now_or_never().is_some_and(|answer| answer.is_ok())
    }

    /// The dial that `began` at that time made no connection.
    pub fn failed(self, began: Instant) {
        let guard = match self.subject {
            Subject::Guard(guard) => *guard,
            Subject::Bridge(address) => return self.guards.note_bridge_down(address, began),
        };
        let mut outage = self.guards.outage();
        // If the network has come back meanwhile, the guard has yet to have a fair try.
        if guard.rechecks == outage.rechecks && Some(began) >= outage.retried_at {
            outage.down.insert(guard.ids);
            outage.has_new_failures = true;
            guard.monitor.failed();
            self.guards.0.statuses.note_down(guard.rsa, self.guards.0.clock.now());
        }
    }

    /// A new connection was made. The guards that failed before it may have met an outage of ours,
    /// so they get another try first. Returns what [`Self::succeeded`] does.
    pub async fn connected(self) -> bool {
        if let Subject::Guard(guard) = &self.subject {
            let mut outage = self.guards.outage();
            outage.note_reached(&guard.ids);
            if std::mem::take(&mut outage.has_new_failures)
                && !outage.down.is_empty()
                && outage.last_witness.as_ref() != Some(&guard.ids)
            {
                outage.last_witness = Some(guard.ids.clone());
                outage.rechecks += 1;
                outage.retried_at = Some(Instant::now());
                self.guards.0.algorithm.mark_all_guards_retriable();
            }
        }
        self.succeeded().await
    }

    /// There is a link. Returns whether it may be used, which it may not while a better guard might
    /// work: an outage must not move us to new guards.
    pub async fn succeeded(self) -> bool {
        let guard = match self.subject {
            Subject::Guard(guard) => *guard,
            Subject::Bridge(address) => {
                self.guards.note_bridge_up(address);
                return true;
            }
        };
        self.guards.0.statuses.note_up(guard.rsa);
        {
            let mut outage = self.guards.outage();
            outage.note_reached(&guard.ids);
            // Every circuit that was begun before a recheck has passed over the same guards.
            if guard.rechecks != outage.rechecks {
                return false;
            }
        }
        guard.monitor.succeeded();
        guard.usable.await.unwrap_or(false)
    }
}
