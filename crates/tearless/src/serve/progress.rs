//! Follows a site's health through the library's events, and tells the user of it.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tearless_daemon::Handle;
use tearless_host::lock;
use tearless_onion::Service;
use tearless_onion::events::{EventKind, Events};
use tearless_onion::health::{Cause, State};

use super::site::Site;

/// Starting takes a while, and what it waits for is worth a line only after this long.
const QUIET_START: Duration = Duration::from_secs(30);

/// How a site is doing. It can be sent to the process of another command.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    hostname: String,
    state: State,
    causes: Vec<Cause>,
    /// The state and its problems, in words.
    description: String,
    /// Whether most directories hold its descriptor. A visitor who asks only directories that lack
    /// it gives up for a while.
    is_published: bool,
}

impl Progress {
    fn of(service: &Service) -> Self {
        let health = service.health();
        let directories = service.status().directories;
        Self {
            hostname: service.hostname(),
            state: health.state,
            causes: health.causes(),
            description: health.to_string(),
            is_published: directories.first().is_some_and(|held| held.have * 2 > held.want),
        }
    }
}

/// The changes in one site's progress, in the process whose daemon hosts it.
pub(super) struct ProgressFeed {
    daemon: Handle,
    site: Site,
    events: Events,
    last: Option<Progress>,
}

impl ProgressFeed {
    /// Tries the site's backend first, so that no address is announced for a port that is closed.
    pub(super) async fn open(daemon: Handle, site: Site) -> Self {
        if let Some(service) = daemon.service_in(&site.service_directory()) {
            service.check_backends(false).await;
        }
        Self { events: daemon.tor().events(), daemon, site, last: None }
    }

    /// The first comes at once, and each further one when it differs from the last.
    pub(super) async fn next(&mut self) -> Progress {
        loop {
            let service = self.daemon.service_in(&self.site.service_directory());
            if let Some(progress) = service.as_ref().map(Progress::of)
                && self.last.as_ref() != Some(&progress)
            {
                return self.last.insert(progress).clone();
            }
            // Any of the events that were missed may have been one of these.
            while let Ok(event) = self.events.next().await
                && !matches!(event.kind, EventKind::Health(..) | EventKind::Bootstrap(_))
            {
            }
        }
    }
}

/// Prints the address when it first works, and tells of each change of health.
#[derive(Clone)]
pub(super) struct Announcer(Arc<Latest>);

/// The progress that has yet to be told. A newer one replaces it, so that nothing piles up behind a
/// terminal that is stopped.
#[derive(Default)]
struct Latest {
    progress: Mutex<Option<Progress>>,
    has_come: Condvar,
}

impl Latest {
    fn put(&self, progress: Progress) {
        *lock(&self.progress) = Some(progress);
        self.has_come.notify_one();
    }

    fn take_within(&self, limit: Duration) -> Option<Progress> {
        let waited =
            self.has_come.wait_timeout_while(lock(&self.progress), limit, |it| it.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.take()
    }
}

impl Announcer {
    /// The printing has a thread of its own, so that a terminal that is stopped holds up no visitor.
    pub(super) fn start(site: Site, output: File) -> Self {
        let latest = Arc::<Latest>::default();
        let announcer = Self(latest.clone());
        let next_within = move |limit| latest.take_within(limit).ok_or(RecvTimeoutError::Timeout);
        thread::spawn(move || announce(&site, next_within, output, io::stderr(), QUIET_START));
        announcer
    }

    pub(super) fn take_in(&self, progress: Progress) {
        self.0.put(progress);
    }

    /// Takes in the progress of a site that this process hosts. Never returns.
    pub(super) async fn follow(self, daemon: Handle, site: Site) {
        let mut feed = ProgressFeed::open(daemon, site).await;
        loop {
            self.take_in(feed.next().await);
        }
    }
}

/// Writes the address to `output` and all else to `console`, until no more progress can come.
fn announce(
    site: &Site,
    mut next_within: impl FnMut(Duration) -> Result<Progress, RecvTimeoutError>,
    mut output: impl Write,
    mut console: impl Write,
    quiet_start: Duration,
) {
    let Ok(mut progress) = next_within(Duration::MAX) else { return };
    let target = &site.target;
    let directory = site.directory();
    let _unread = writeln!(console, "Publishing {target}. Its key is in {directory:?}.");
    let quiet_until = Instant::now() + quiet_start;
    let mut has_printed_address = false;
    let mut told = None;
    loop {
        let verdict = Some((progress.state, progress.causes.clone()));
        let quiet_for = quiet_until.saturating_duration_since(Instant::now());
        let is_quiet = !has_printed_address && !quiet_for.is_zero();
        if !has_printed_address && progress.state != State::Down && progress.is_published {
            let line = match site.onion_port.get() {
                80 => format!("{}\n", progress.hostname),
                port => format!("{}:{port}\n", progress.hostname),
            };
            let _unread = output.write_all(line.as_bytes());
            has_printed_address = true;
            told = verdict;
        } else if told != verdict && (!is_quiet || progress.causes == [Cause::Backend]) {
            let _unread = writeln!(console, "The service is {}.", progress.description);
            told = verdict;
        }
        match next_within(if is_quiet { quiet_for } else { Duration::MAX }) {
            Ok(next) => progress = next,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn progress(state: State, causes: &[Cause], is_published: bool) -> Progress {
        let description = format!("{state} {causes:?}");
        Progress {
            hostname: "a.onion".into(),
            state,
            causes: causes.into(),
            description,
            is_published,
        }
    }

    /// What goes to standard output, and the lines after the first that go to the console.
    fn announced(quiet_start: Duration, updates: &[Progress]) -> (String, Vec<String>) {
        let site = Site::new("/site".into(), "8080".parse().unwrap(), 22.try_into().unwrap());
        let mut updates = updates.iter().cloned();
        let next_within = |_| updates.next().ok_or(RecvTimeoutError::Disconnected);
        let mut output = Vec::new();
        let mut console = Vec::new();
        announce(&site, next_within, &mut output, &mut console, quiet_start);
        let console = String::from_utf8(console).unwrap();
        assert!(console.starts_with("Publishing 127.0.0.1:8080."));
        (String::from_utf8(output).unwrap(), console.lines().skip(1).map(String::from).collect())
    }

    #[test]
    fn the_address_waits_for_the_backend_and_most_directories_and_comes_once() {
        let hour = Duration::from_secs(3600);
        let updates = [
            progress(State::Down, &[Cause::Network], false),
            progress(State::Degraded, &[Cause::Directories], false),
            progress(State::Down, &[Cause::Backend], true),
            progress(State::Reachable, &[], true),
            progress(State::Degraded, &[Cause::Load], true),
            progress(State::Degraded, &[Cause::Load], true),
            progress(State::Reachable, &[], true),
        ];
        assert_eq!(announced(hour, &updates[..3]).0, "");
        let (output, told) = announced(hour, &updates);
        assert_eq!(output, "a.onion:22\n");
        let states = ["down [Backend]", "degraded [Load]", "reachable []"];
        assert_eq!(told, states.map(|state| format!("The service is {state}.")));
    }

    #[test]
    fn only_the_latest_progress_waits_to_be_told() {
        let latest = Latest::default();
        latest.put(progress(State::Down, &[Cause::Network], false));
        latest.put(progress(State::Reachable, &[], true));
        assert_eq!(latest.take_within(Duration::MAX).unwrap().state, State::Reachable);
        assert!(latest.take_within(Duration::ZERO).is_none());
    }

    #[test]
    fn a_start_that_takes_too_long_is_explained() {
        let joining = progress(State::Down, &[Cause::Network], false);
        assert_eq!(announced(Duration::ZERO, &[joining]).1, ["The service is down [Network]."]);
    }
}
