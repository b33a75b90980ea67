//! Judges a service again whenever something happens to it or to the network, and announces each
//! new verdict. While nothing happens, it does nothing.

use std::sync::Mutex;
use std::time::Duration;

use tearless_channel::events::{Cause, EventKind, Health};
use tearless_circuits::Network;
use tearless_host::lock;
use tearless_service::Service;
use tokio::sync::watch;
use tokio::time::sleep;

use super::load::{self, History, RequestCounts};
use super::verdict::{self, NetworkState};
use crate::events::Events;
use crate::inspect::pacing_left;

/// A flood changes the counts all the time. This bounds the judgements that it can cause.
const LEAST_INTERVAL: Duration = Duration::from_millis(100);
/// A loss, a guard's refusals and pacing all stop counting after a while, with no event to say so.
/// For as long as one of them counts, the service is judged this often.
const LAPSE_INTERVAL: Duration = Duration::from_secs(1);
/// Without these attempts, a backend that has come back would count as failing until a visitor came.
const BACKEND_RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Monitor {
    service: Service,
    network: Network,
    history: Mutex<History>,
}

/// A verdict, and what says when to make the next.
struct Judgement {
    health: Health,
    has_directory: bool,
    bootstrapped_percent: u8,
    /// Whether time alone may change the verdict.
    may_lapse: bool,
}

impl Monitor {
    pub(crate) fn new(service: Service, network: Network) -> Self {
        Self { service, network, history: Mutex::default() }
    }

    pub(crate) fn health(&self) -> Health {
        self.judge().health
    }

    fn judge(&self) -> Judgement {
        let links = self.network.link_state();
        let network = NetworkState {
            is_offline: links.is_offline(),
            outage: links.outage(),
            has_directory: self.network.directory().usable_view().is_some(),
            bootstrapped_percent: self.network.bootstrap_phase().percent,
            obstacle: self.network.obstacle(),
            is_strict: self.network.relay_rules().is_strict(),
            refusing_guards: links.refusing_guards(),
            paced_for: pacing_left(&self.network),
        };
        // The counts are read under the lock, since older ones after newer would look like a restart.
        let mut history = lock(&self.history);
        let status = self.service.status();
        let recent = history.recent(RequestCounts::of(&status));
        let load = load::findings(&status, &recent);
        Judgement {
            health: verdict::judge(&network, &status, self.service.admits_nobody(), load),
            has_directory: network.has_directory,
            bootstrapped_percent: network.bootstrapped_percent,
            may_lapse: recent.has_losses()
                || status.streams.is_short_of_room
                || network.refusing_guards > 0
                || network.paced_for.is_some(),
        }
    }

    /// Never returns.
    pub(crate) async fn run(&self) {
        let has_failing_backend = watch::Sender::new(false);
        tokio::join!(
            self.announce_changes(&has_failing_backend),
            self.retry_backends(has_failing_backend.subscribe())
        );
    }

    async fn announce_changes(&self, has_failing_backend: &watch::Sender<bool>) {
        let mut announced = None;
        loop {
            // These come before the judgement, so that no change can fall between it and the wait.
            let status_changed = self.service.status_changed();
            let links_changed = self.network.link_state().changed();

            let Judgement { health, has_directory, bootstrapped_percent, may_lapse } = self.judge();
            if announced.as_ref() != Some(&health) {
                has_failing_backend.send_replace(health.causes().contains(&Cause::Backend));
                let event = || EventKind::Health(self.service.address(), health.clone());
                self.network.events().emit(event);
                announced = Some(health);
            }

            sleep(LEAST_INTERVAL).await;
            let directory = self.network.directory();
            tokio::select! {
                () = status_changed => {}
                () = links_changed => {}
                () = directory.expired(), if has_directory => {}
                _ = directory.view(), if !has_directory => {}
                () = self.bootstrapped_beyond(bootstrapped_percent), if !has_directory => {}
                () = sleep(LAPSE_INTERVAL), if may_lapse => {}
            }
        }
    }

    async fn bootstrapped_beyond(&self, percent: u8) {
        let mut events = Events::new(self.network.events());
        while self.network.bootstrap_phase().percent == percent {
            let _look_again = events.next().await;
        }
    }

    async fn retry_backends(&self, mut has_failing_backend: watch::Receiver<bool>) {
        while has_failing_backend.wait_for(|&is_failing| is_failing).await.is_ok() {
            sleep(BACKEND_RETRY_INTERVAL).await;
            self.service.check_backends(true).await;
        }
    }
}
