//! What the daemon keeps an eye on: the network's news, and each second its traffic, its owner and
//! the health of its services.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tearless_channel::events::Event;
use tearless_host::{Traffic, lock};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::time::{MissedTickBehavior, interval};

use super::Daemon;
use crate::status;

/// As many as tor remembers.
const REMEMBERED_SECONDS: usize = 300;
const BACKEND_INTERVAL: Duration = Duration::from_secs(5);

/// The traffic of each recent second, oldest first.
#[derive(Default)]
pub(crate) struct Bandwidth(Mutex<VecDeque<Traffic>>);

impl Bandwidth {
    pub(crate) fn recent(&self) -> Vec<Traffic> {
        lock(&self.0).iter().copied().collect()
    }

    fn note(&self, second: Traffic) {
        let mut seconds = lock(&self.0);
        if seconds.len() == REMEMBERED_SECONDS {
            seconds.pop_front();
        }
        seconds.push_back(second);
    }
}

pub(super) async fn beat(daemon: Arc<Daemon>) {
    let mut ticks = interval(Duration::from_secs(1));
    let mut before = Traffic::default();
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut verdicts = HashMap::new();
    loop {
        ticks.tick().await;
        let now = daemon.network.link_state().traffic();
        let second =
            Traffic { read: now.read - before.read, written: now.written - before.written };
        before = now;
        daemon.bandwidth.note(second);
        daemon.events.emit("BW", &format!("{} {}", second.read, second.written));

        if daemon.current.config().options.owning_process.is_some_and(has_ended) {
            daemon.tasks.finish("Owning controller process has vanished");
        }

        let hosted: HashSet<_> =
            daemon.services.all().iter().map(|e| e.service.address()).collect();
        daemon.times.retain(|address| hosted.contains(address));

        let mut earlier = std::mem::take(&mut verdicts);
        for service in status::report(&daemon).services {
            let causes: Vec<_> = service.problems.iter().map(|problem| problem.cause).collect();
            let verdict = (service.state, causes);
            if earlier.remove(&service.address).as_ref() != Some(&verdict) {
                daemon.events.service_changed(&service);
            }
            verdicts.insert(service.address, verdict);
        }
    }
}

/// Otherwise a backend that has come back would count as failing until the next visitor.
pub(super) async fn retry_backends(daemon: Arc<Daemon>) {
    loop {
        tokio::time::sleep(BACKEND_INTERVAL).await;
        let services = daemon.services.all();
        join_all(services.iter().map(|entry| entry.service.check_backends(true))).await;
    }
}

/// Another user's process answers that we may not signal it.
fn has_ended(process: u32) -> bool {
    let pid = i32::try_from(process).ok().and_then(Pid::from_raw);
    pid.is_none_or(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

pub(super) async fn report_news(daemon: Arc<Daemon>, mut news: Receiver<Event>) {
    loop {
        match news.recv().await {
            Ok(event) => {
                daemon.events.network_news(&event.kind);
                daemon.times.note(&event);
            }
            Err(RecvError::Lagged(count)) => {
                tracing::debug!("Controllers and metrics have missed {count} events.");
            }
            Err(RecvError::Closed) => return,
        }
    }
}

pub(super) async fn report_consensuses(daemon: Arc<Daemon>) {
    let mut view = daemon.network.directory().view().await;
    let mut reported = None;
    loop {
        // A view is also replaced when more microdescriptors come.
        if reported.replace(view.valid_after()) != Some(view.valid_after()) {
            daemon.events.consensus_arrived(&daemon.network);
        }
        view = daemon.network.directory().view_after(&view).await;
    }
}
