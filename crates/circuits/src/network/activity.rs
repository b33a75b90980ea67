//! Notices that nobody uses the network, and makes it dormant until somebody does
//! (<https://spec.torproject.org/control-spec/commands.html#signal>).
//!
//! tor also stores how long it has been idle. We store only whether we were dormant, and only at the
//! exit, because the disk must not tell when the last visit was made.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::{file, lock};
use tokio::time::{Instant, sleep, timeout};

use super::Network;
use crate::Config;

/// Exists if the last process stopped while it was dormant.
const MARKER: &str = "tearless-dormant.json";
/// An earlier run of ours, or of tor's, has left one of these.
const SIGNS_OF_USE: [&str; 2] = ["tearless-guards.json", "state"];
/// tor looks this often whether it has been idle for long enough.
const CHECK_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// How soon data on a stream that was left open wakes us.
const STREAM_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Activity {
    /// It is locked while we fall dormant or wake, so that no request is overlooked.
    latest: Mutex<Instant>,
    streams: Arc<AtomicUsize>,
    services: Arc<AtomicUsize>,
}

/// Counts as one open stream of an application's, until it is dropped.
pub struct ActiveStream(Arc<AtomicUsize>);

impl ActiveStream {
    fn counted_in(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for ActiveStream {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Default for Activity {
    fn default() -> Self {
        Self { latest: Instant::now().into(), streams: Arc::default(), services: Arc::default() }
    }
}

/// Whether a network with this configuration starts dormant. Ask before any file is written.
pub(super) fn starts_dormant(config: &Config) -> bool {
    let exists = |name: &str| config.data_directory.join(name).exists();
    let dormancy = &config.dormancy;
    let is_first = dormancy.on_first_start && !SIGNS_OF_USE.into_iter().any(exists);
    let may_be = dormancy.timeout.is_some() && !dormancy.ended_by_start && !config.directory_cache;
    may_be && (is_first || exists(MARKER))
}

impl Network {
    /// Whether it has stopped using the network.
    pub fn is_dormant(&self) -> bool {
        *self.0.context.dormant.borrow()
    }

    /// Waits until it is not dormant.
    pub async fn awake(&self) {
        drop(self.0.context.dormant.subscribe().wait_for(|&is_dormant| !is_dormant).await);
    }

    /// Wakes it, and starts its time of idleness afresh.
    pub fn note_activity(&self) {
        let mut latest = lock(&self.0.activity.latest);
        *latest = Instant::now();
        if self.is_dormant() {
            self.0.context.dormant.send_replace(false);
            tracing::info!("Tor is no longer dormant.");
        }
    }

    /// Notes an application's request. Keep the result for as long as its stream is open.
    pub fn note_request(&self) -> ActiveStream {
        let stream = ActiveStream::counted_in(&self.0.activity.streams);
        self.note_activity();
        stream
    }

    /// Wakes it for a service, and keeps it awake until the result is dropped.
    pub fn stay_awake(&self) -> impl Send + use<> {
        let service = ActiveStream::counted_in(&self.0.activity.services);
        self.note_activity();
        service
    }

    /// Makes it dormant, unless it hosts a service or is a relay. Returns whether it is dormant now.
    pub fn become_dormant(&self) -> bool {
        self.become_dormant_after(Duration::ZERO)
    }

    fn become_dormant_after(&self, idleness: Duration) -> bool {
        let latest = lock(&self.0.activity.latest);
        let is_due = latest.elapsed() >= idleness && !self.serves_others();
        if is_due {
            self.0.context.dormant.send_replace(true);
        }
        is_due
    }

    fn serves_others(&self) -> bool {
        self.0.activity.services.load(Relaxed) > 0 || self.config().directory_cache
    }

    fn has_streams(&self) -> bool {
        self.0.activity.streams.load(Relaxed) > 0
    }

    /// Whether an application's stream has carried data in the last `time`.
    fn has_carried_data_within(&self, time: Duration) -> bool {
        let mut circuits = self.circuits().into_iter().map(|(_, circuit)| circuit);
        circuits.any(|circuit| circuit.role().is_a_clients() && circuit.idle_time() < time)
    }

    /// Makes the network dormant whenever it has been idle for long enough. Never returns.
    pub(super) async fn watch_activity(&self) {
        let mut dormant = self.0.context.dormant.subscribe();
        loop {
            if self.is_dormant() {
                self.doze().await;
            }
            let has_fallen = async { drop(dormant.wait_for(|&is_dormant| is_dormant).await) };
            if timeout(CHECK_INTERVAL, has_fallen).await.is_ok() {
                continue;
            }
            let dormancy = self.config().dormancy.clone();
            let is_in_use = self.has_streams()
                && (dormancy.idle_streams_count || self.has_carried_data_within(CHECK_INTERVAL));
            match dormancy.timeout {
                Some(idleness) if !is_in_use && !self.serves_others() => {
                    if self.become_dormant_after(idleness) {
                        tracing::info!("No user activity in a long time: becoming dormant.");
                    }
                }
                _ => self.note_activity(),
            }
        }
    }

    /// Returns once we are awake. Data on an open stream wakes us, so that it is padded as tor's is.
    async fn doze(&self) {
        let since = Instant::now();
        while self.is_dormant() && self.has_streams() {
            sleep(STREAM_INTERVAL).await;
            if self.has_carried_data_within(since.elapsed()) {
                self.note_activity();
            }
        }
        self.awake().await;
    }

    /// Tells the next process whether we are dormant.
    pub(super) fn save_dormancy(&self) {
        let marker = self.config().data_directory.join(MARKER);
        if let Err(error) = set_marker(&marker, self.is_dormant()) {
            tracing::warn!("Cannot note in {marker:?} whether we were dormant: {error}.");
        }
    }
}

fn set_marker(path: &Path, is_dormant: bool) -> std::io::Result<()> {
    match is_dormant {
        true => file::replace(path, br#"{"version":1}"#, file::PRIVATE),
        false if path.exists() => std::fs::remove_file(path),
        false => Ok(()),
    }
}
