//! The time of day: the system's, or one that follows tokio's clock when a test pauses that.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, Sleep};
use tor_rtcompat::SleepProvider;

/// Tells the time of day.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock(Option<(SystemTime, Instant)>);

impl Clock {
    /// A clock that reads `now`, and from then on moves only with tokio's.
    pub fn virtual_from(now: SystemTime) -> Self {
        Self(Some((now, Instant::now())))
    }

    /// The time of day.
    pub fn now(&self) -> SystemTime {
        self.0.map_or_else(SystemTime::now, |(then, since)| then + since.elapsed())
    }
}

/// The clock of the guard algorithm.
#[derive(Clone, Debug)]
pub(crate) struct GuardClock(pub(crate) Clock);

impl SleepProvider for GuardClock {
    type SleepFuture = Sleep;

    fn sleep(&self, duration: Duration) -> Sleep {
        // It tidies up every second, which would be most of the work of a virtual week.
        let least = if self.0.0.is_some() { Duration::from_secs(600) } else { Duration::ZERO };
        tokio::time::sleep(duration.max(least))
    }

    fn now(&self) -> std::time::Instant {
        Instant::now().into_std()
    }

    fn wallclock(&self) -> SystemTime {
        self.0.now()
    }
}
