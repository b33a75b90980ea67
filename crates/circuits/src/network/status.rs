//! Says whether the network works, and tells listeners when that changes
//! (<https://spec.torproject.org/control-spec/replies.html>).

use std::time::Duration;

use tearless_channel::Role;
use tearless_channel::events::{BootstrapProblem, EventKind, Status};
use tearless_dir::Purpose;
use tearless_host::Backoff;

use super::Network;
use crate::bootstrap::{self, Ways};

/// How long the circuits that are built anyway get to show that circuits work again.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);

impl Network {
    /// Reports the first phase of bootstrapping, unless that has been done.
    pub fn announce_start(&self) {
        self.0.bootstrap.reach(bootstrap::STARTING);
    }

    /// The latest failure on the way to the first circuit, unless there has been progress since.
    pub fn bootstrap_problem(&self) -> Option<BootstrapProblem> {
        self.0.bootstrap.problem()
    }

    /// Whether a circuit has been built since the start, and since anything that put that in doubt.
    pub fn has_established_circuit(&self) -> bool {
        self.0.bootstrap.has_circuits()
    }

    /// Whether a link has been made, and no dial has failed since while there was no other.
    pub fn is_live(&self) -> bool {
        self.0.bootstrap.is_live()
    }

    /// Forgets how long circuits have taken.
    pub fn forget_timeouts(&self) {
        self.0.timeouts.forget();
        self.events().emit(|| EventKind::BuildTimes(self.0.timeouts.summary(true)));
    }

    pub(super) fn follow_links(&self) {
        let config = self.0.config.subscribe();
        let context = std::sync::Arc::downgrade(&self.0.context);
        self.0.bootstrap.follow_links(move |link| {
            let config = config.borrow().clone();
            let mut authorities = config.authorities.servers.iter().map(|it| it.identity().rsa);
            Ways {
                bytes_read: context.upgrade().map_or(0, |context| context.meter.traffic().read),
                bridges: config.bridges.routes().map_or(0, |routes| routes.len()),
                has_ipv4: config.families.ipv4,
                is_to_authority: authorities.any(|it| Some(it) == link.relay.map(|it| it.rsa)),
            }
        });
    }

    /// Never returns.
    pub(super) async fn keep_status_current(&self) {
        let follow_directory = async {
            loop {
                self.directory().view().await;
                self.events().emit(|| EventKind::Status(Status::HasDirectory(true)));
                self.directory().expired().await;
                self.0.bootstrap.note_circuits_lost();
                self.events().emit(|| EventKind::Status(Status::HasDirectory(false)));
            }
        };
        tokio::join!(follow_directory, self.keep_circuits_proven());
    }

    /// Messengers count themselves offline until a circuit is built again. So if nothing else builds
    /// one after a doubt, this does. tor then replaces all of its circuits.
    async fn keep_circuits_proven(&self) {
        let mut offline = self.0.context.offline.subscribe();
        loop {
            self.0.bootstrap.circuits_lost().await;
            let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
            loop {
                drop(offline.wait_for(|&is_offline| !is_offline).await);
                self.directory().view().await;
                backoff.wait().await;
                self.awake().await;
                if self.has_established_circuit() {
                    break;
                }
                if let Ok(circuit) = self.circuit_for(Role::Spare, Purpose::Rendezvous).await {
                    self.keep_unused(circuit);
                    break;
                }
            }
        }
    }
}
