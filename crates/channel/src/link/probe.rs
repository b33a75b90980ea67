//! Finds out that a link to a guard has gone silent: after a suspend or a change of address, or
//! when a router has forgotten it.
//!
//! TCP takes a minute to say so, and a service that waits for visitors would notice nothing else.
//! The guard's padding is too rare and too optional to go by. So a quiet link asks for a circuit of
//! one hop, which every relay answers. Clients do so too, or the rhythm would mark out services.
//!
//! A silent link is retired, and never cut: it may only be slow, and its streams may yet go on.

use std::future::pending;
use std::time::Duration;

use tearless_host::lock;
use tearless_proto::link::Padding;
use tokio::time::{Instant, sleep_until};

use super::Link;

/// The least wait for an answer. It covers one lost packet.
const PATIENCE: Duration = Duration::from_secs(1);

impl Link {
    /// Never returns.
    pub(super) async fn watch_for_silence<T>(&self, padding: Padding) -> T {
        drop(self.carries_users.subscribe().wait_for(|&carries| carries).await);
        let mut now = Instant::now();
        while let Some(quiet) = { padding.quiet_before_probe(&mut rand::rng()) } {
            let due = || lock(&self.state).last_heard.max(now) + quiet;
            while Instant::now() < due() {
                sleep_until(due()).await;
            }
            now = Instant::now();
            let has_asked = self.change_queues(|queues| queues.probe());
            self.has_cells.notify_one();
            if has_asked {
                sleep_until(now + PATIENCE.max(self.peer.handshake_took)).await;
                if lock(&self.state).last_heard < now {
                    tracing::debug!("A link has gone silent.");
                    self.retire();
                    self.context.silence.notify_waiters();
                    break;
                }
            }
        }
        pending().await
    }

    /// A link that is idle, or only fetches the directory, is not probed, and what silenced another
    /// may have killed it too. Dialling again is quicker than finding that out. Returns if it is idle.
    pub(super) async fn give_up_with_others(&self) {
        loop {
            self.context.silence.notified().await;
            let state = lock(&self.state);
            if !state.queues.has_circuits() {
                return;
            }
            if !*self.carries_users.borrow() && state.last_heard.elapsed() >= PATIENCE {
                self.retire();
            }
        }
    }

    /// Gives it no more circuits. Those that it has go on, and it ends with the last.
    pub fn retire(&self) {
        self.is_retired.send_replace(true);
    }

    /// Whether it takes no more circuits.
    pub fn is_retired(&self) -> bool {
        *self.is_retired.borrow()
    }

    /// Waits until it takes no more circuits.
    pub async fn retired(&self) {
        drop(self.is_retired.subscribe().wait_for(|&retired| retired).await);
    }
}
