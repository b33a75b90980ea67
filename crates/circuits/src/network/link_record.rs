//! The file in which a process tells the next what its guards may still count against our address
//! (<https://spec.torproject.org/param-spec.html#dos>).
//!
//! After a crash, or a stop during an outage, a guard may go on counting the old link. A busy
//! service that came back at full speed would be banned. The file names no relay.
//!
//! A write leaves its time on the disk, so no visit may cause one. While a process runs, the file
//! therefore says that links are open, whether or not they are. Without a service it says too that
//! we are busy, since any page can make us so.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tearless_channel::link::{DRAIN_TIME, GUARDS_TIMEOUT, LinkHistory};
use tearless_host::{Clock, cover_pause, file, lock, off_reactor};
use tokio::time::{Instant, sleep, timeout};

use super::Network;

const NAME: &str = "tearless-links.json";
/// The mean time between the writes that hide when a service was last busy.
const COVER_INTERVAL: Duration = Duration::from_secs(10 * 60);
const VERSION: u32 = 1;
const MAX_BYTES: usize = 4096;
/// The least time between two writes.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// How often a history that shrinks by itself is looked at.
const REVIEW_INTERVAL: Duration = Duration::from_secs(60);
/// How long a relay may count a link that we have closed for being idle, some time after a visit.
const ORDERLY_CLOSE: Duration = Duration::from_secs(10);

#[derive(Deserialize, Serialize)]
struct Contents {
    version: u32,
    /// While links are open, the system's boot id.
    open_in_boot: Option<String>,
    /// In seconds since 1970.
    counted_until: Option<u64>,
    busy: bool,
    /// In seconds since 1970.
    draining_until: Option<u64>,
}

pub(super) struct LinkRecord {
    path: PathBuf,
    state: Mutex<State>,
    has_service: AtomicBool,
}

struct State {
    written: LinkHistory,
    is_final: bool,
}

impl LinkRecord {
    /// Opens the record, and returns it with the history that the previous process left.
    pub(super) fn open(directory: &Path, now: SystemTime) -> (Self, LinkHistory) {
        let path = directory.join(NAME);
        let history = match file::read(&path, MAX_BYTES) {
            Ok(bytes) => parse(&bytes, now, Clock::default().uptime()),
            Err(_) => LinkHistory::default(),
        };
        let state = State { written: history, is_final: false }.into();
        (Self { path, state, has_service: false.into() }, history)
    }

    fn write(&self, history: LinkHistory, now: SystemTime, is_final: bool) {
        let mut state = lock(&self.state);
        if state.is_final {
            return;
        }
        state.is_final = is_final;
        if state.written != history {
            self.store(&mut state, history, now);
        }
    }

    /// Writes the same again.
    fn rewrite(&self, now: SystemTime) {
        let mut state = lock(&self.state);
        if !state.is_final {
            let history = state.written;
            self.store(&mut state, history, now);
        }
    }

    fn store(&self, state: &mut State, history: LinkHistory, now: SystemTime) {
        let seconds = |until: Instant| {
            unix_seconds(now + until.saturating_duration_since(Instant::now())) + 1
        };
        let contents = Contents {
            version: VERSION,
            open_in_boot: history.has_open_links.then(boot_id),
            counted_until: history.counted_until.map(seconds),
            busy: history.is_busy,
            draining_until: history.draining_until.map(seconds),
        };
        let text = serde_json::json!(contents).to_string();
        match file::replace(&self.path, text.as_bytes(), file::PRIVATE) {
            Ok(()) => state.written = history,
            Err(error) => tracing::debug!("Cannot write {:?}: {error}.", self.path),
        }
    }
}

/// What cannot be understood is taken for a crash.
fn parse(bytes: &[u8], now: SystemTime, uptime: Duration) -> LinkHistory {
    let contents = serde_json::from_slice::<Contents>(bytes).ok();
    let Some(contents) = contents.filter(|contents| contents.version == VERSION) else {
        return LinkHistory { has_open_links: true, ..LinkHistory::default() };
    };
    let left_until = |until: Option<u64>, longest: Duration| {
        Some(Duration::from_secs(until?.checked_sub(unix_seconds(now))?).min(longest))
    };
    let left = match &contents.open_in_boot {
        // No kernel was left to close the links, and a firewall may hide the new one's resets.
        Some(boot) if *boot != boot_id() => GUARDS_TIMEOUT.checked_sub(uptime),
        _ => left_until(contents.counted_until, GUARDS_TIMEOUT),
    };
    let draining = left_until(contents.draining_until, DRAIN_TIME);
    LinkHistory {
        has_open_links: contents.open_in_boot.is_some(),
        counted_until: left.map(|left| Instant::now() + left),
        is_busy: contents.busy,
        draining_until: draining.map(|left| Instant::now() + left),
    }
}

fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

/// The id that Linux draws at each boot. It is empty on a system that has none.
fn boot_id() -> String {
    let id = file::read(Path::new("/proc/sys/kernel/random/boot_id"), MAX_BYTES);
    String::from_utf8_lossy(&id.unwrap_or_default()).trim().to_owned()
}

impl Network {
    /// Rewrites the record whenever the history changes. Never returns.
    pub(super) async fn keep_links_recorded(&self) {
        loop {
            let mut history = self.0.links.history();
            history.has_open_links = true;
            history.is_busy |= !self.0.link_record.has_service.load(Relaxed);
            // The record says that links are open, so the next process waits longer than this
            // anyway.
            history.counted_until.take_if(|until| *until <= Instant::now() + ORDERLY_CLOSE);
            off_reactor(|| self.0.link_record.write(history, self.now(), false));
            sleep(WRITE_INTERVAL).await;
            if history.is_busy || history.counted_until.is_some() {
                let _unchanged = timeout(REVIEW_INTERVAL, self.0.links.changed()).await;
            } else {
                self.0.links.changed().await;
            }
        }
    }

    /// Rewrites a service's record at random times. A burst of visits changes the record, and the
    /// time of that write would otherwise stay on the disk until the next burst. Never returns.
    pub(super) async fn keep_record_covered(&self) {
        loop {
            sleep(cover_pause(COVER_INTERVAL)).await;
            if self.0.link_record.has_service.load(Relaxed) {
                off_reactor(|| self.0.link_record.rewrite(self.now()));
            }
        }
    }

    /// Notes that this process hosts a service. After a crash it must be back at once unless it was
    /// busy, so the record then tells the truth about that.
    pub fn note_service(&self) {
        self.0.link_record.has_service.store(true, Relaxed);
        self.0.links.log_pacing();
    }

    /// Saves all that the next process needs. This one is about to end, and so close its links.
    pub fn save_for_exit(&self) {
        self.save();
        self.save_dormancy();
        self.0.link_record.write(self.0.links.history_at_exit(), self.now(), true);
    }
}

#[cfg(test)]
mod fuzz;

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_next_process_reads_what_the_last_wrote_and_no_damage_paces_it_for_ever() {
        let directory = tempfile::tempdir().unwrap();
        let now = SystemTime::UNIX_EPOCH + REVIEW_INTERVAL;
        let (record, found) = LinkRecord::open(directory.path(), now);
        assert_eq!(found, LinkHistory::default());
        let counted_until = Some(Instant::now() + REVIEW_INTERVAL);
        let draining_until = Some(Instant::now() + DRAIN_TIME);
        let left =
            LinkHistory { has_open_links: true, counted_until, is_busy: true, draining_until };
        record.write(left, now, true);
        record.write(LinkHistory::default(), now, false);
        let found = LinkRecord::open(directory.path(), now + Duration::from_secs(1)).1;
        assert_eq!(found, left);

        let whole = std::fs::read(&record.path).unwrap();
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut bytes = whole.clone();
            let place = rng.random_range(0..bytes.len());
            match rng.random_range(0..3) {
                0 => bytes[place] = rng.random(),
                1 => drop(bytes.splice(place..place, vec![b'9'; rng.random_range(1..22)])),
                _ => bytes.truncate(place),
            }
            let found = parse(&bytes, now, WRITE_INTERVAL);
            assert!(found.counted_until <= Some(Instant::now() + GUARDS_TIMEOUT));
            assert!(found.draining_until <= draining_until);
        }
        assert!(parse(b"{", now, WRITE_INTERVAL).has_open_links);
    }

    #[tokio::test(start_paused = true)]
    async fn links_that_were_open_when_the_machine_went_down_count_for_longest() {
        let text = br#"{"version":1,"open_in_boot":"another","busy":false}"#;
        let until = parse(text, SystemTime::now(), REVIEW_INTERVAL).counted_until;
        assert_eq!(until, Some(Instant::now() + GUARDS_TIMEOUT - REVIEW_INTERVAL));
    }
}
