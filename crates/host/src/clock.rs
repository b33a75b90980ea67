//! The time of day: the system's, or one that follows tokio's clock when a test pauses that.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

/// A smaller step changes nothing that relays would notice.
const LEAST_JUMP: Duration = Duration::from_secs(60);
/// How often the system's clock is compared with our timers.
const COMPARISON: Duration = Duration::from_secs(1);

/// Tells the time of day.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock(Option<&'static watch::Sender<Reading>>);

/// What a clock read, and when.
type Reading = (SystemTime, Instant);

/// A change in the time of day that timers did not follow. To them, a suspend is one too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Jump {
    Forward(Duration),
    Back(Duration),
}

impl Clock {
    /// A clock that reads `now`, and from then on moves only with tokio's. Its few bytes are never
    /// freed, so that every clock can be copied.
    pub fn virtual_from(now: SystemTime) -> Self {
        Self(Some(Box::leak(Box::new(watch::Sender::new((now, Instant::now()))))))
    }

    /// Sets a virtual clock and its copies. The system's is left alone.
    pub fn set(&self, now: SystemTime) {
        if let Some(setting) = self.0 {
            setting.send_replace((now, Instant::now()));
        }
    }

    /// Whether it follows tokio's clock, and not the system's.
    pub fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// The time of day.
    pub fn now(&self) -> SystemTime {
        self.0.map_or_else(SystemTime::now, |setting| carried_forward(*setting.borrow()))
    }

    /// Waits for the next jump.
    pub async fn jumped(&self) -> Jump {
        loop {
            let before = (self.now(), Instant::now());
            match self.0 {
                Some(setting) => drop(setting.subscribe().changed().await),
                None => tokio::time::sleep(COMPARISON).await,
            }
            match self.now().duration_since(carried_forward(before)) {
                Ok(by) if by >= LEAST_JUMP => return Jump::Forward(by),
                Err(by) if by.duration() >= LEAST_JUMP => return Jump::Back(by.duration()),
                _ => {}
            }
        }
    }
}

fn carried_forward((then, since): Reading) -> SystemTime {
    then + since.elapsed()
}
