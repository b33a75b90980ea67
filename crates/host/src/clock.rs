//! The time of day: the system's, or one that follows tokio's clock when a test pauses that.

use std::path::Path;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::Instant;

/// A smaller step changes nothing that relays would notice.
const LEAST_JUMP: Duration = Duration::from_secs(60);
/// How often the system's clock is compared with our timers.
const COMPARISON: Duration = Duration::from_secs(1);

/// Tells the time of day.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clock(
    /// A virtual clock has the reading at which it was last set. The system's has none.
    Option<&'static watch::Sender<Reading>>,
);

/// What a clock read, and when.
#[derive(Clone, Copy, Debug)]
struct Reading {
    time: SystemTime,
    uptime: Duration,
    taken: Instant,
}

/// A change in the time of day that timers did not follow. A suspend is such a change too, since
/// timers stand still during it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Jump {
    /// The clock was set forward, or the machine has slept.
    Forward {
        /// The whole step.
        by: Duration,
        /// The part of it that has really passed, while the machine slept.
        asleep: Duration,
    },
    /// The clock was set back.
    Back(Duration),
}

impl Clock {
    /// A clock that reads `now`, and from then on moves only with tokio's. Its few bytes are never
    /// freed, so that every clock can be copied.
    pub fn virtual_from(now: SystemTime) -> Self {
        let reading = Reading { time: now, uptime: Duration::ZERO, taken: Instant::now() };
        Self(Some(Box::leak(Box::new(watch::Sender::new(reading)))))
    }

    /// Sets a virtual clock and its copies. The system's is left alone.
    pub fn set(&self, now: SystemTime) {
        if let Some(setting) = self.0 {
            setting.send_replace(Reading { time: now, ..self.read() });
        }
    }

    /// Moves a virtual clock as a suspend of this length would. The system's is left alone.
    pub fn suspend(&self, length: Duration) {
        if let Some(setting) = self.0 {
            let Reading { time, uptime, taken } = self.read();
            setting.send_replace(Reading { time: time + length, uptime: uptime + length, taken });
        }
    }

    /// Whether it follows tokio's clock, and not the system's.
    pub fn is_virtual(&self) -> bool {
        self.0.is_some()
    }

    /// The time of day.
    pub fn now(&self) -> SystemTime {
        self.0.map_or_else(SystemTime::now, |setting| setting.borrow().carried_forward().time)
    }

    /// The time since the machine started, with the time that it slept. It is zero on a system that
    /// does not tell.
    pub fn uptime(&self) -> Duration {
        match self.0 {
            Some(setting) => setting.borrow().carried_forward().uptime,
            None => system_uptime().unwrap_or_default(),
        }
    }

    /// Waits for the next jump.
    pub async fn jumped(&self) -> Jump {
        let mut expected = self.read();
        loop {
            match self.0 {
                Some(setting) => drop(setting.subscribe().changed().await),
                None => tokio::time::sleep(COMPARISON).await,
            }
            expected = expected.carried_forward();
            let now = self.now();
            match now.duration_since(expected.time) {
                Ok(by) if by >= LEAST_JUMP => {
                    let asleep = self.uptime().saturating_sub(expected.uptime).min(by);
                    return Jump::Forward { by, asleep };
                }
                Err(by) if by.duration() >= LEAST_JUMP => return Jump::Back(by.duration()),
                _ => expected.time = now,
            }
        }
    }

    fn read(&self) -> Reading {
        Reading { uptime: self.uptime(), time: self.now(), taken: Instant::now() }
    }
}

impl Reading {
    /// What the clock would read now, had it moved only with our timers.
    fn carried_forward(self) -> Self {
        let now = Instant::now();
        let passed = now - self.taken;
        Self { time: self.time + passed, uptime: self.uptime + passed, taken: now }
    }
}

fn system_uptime() -> Option<Duration> {
    let text = String::from_utf8(crate::file::read(Path::new("/proc/uptime"), 256).ok()?).ok()?;
    Some(Duration::from_secs(text.split('.').next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_suspend_is_told_from_a_clock_that_was_set() {
        let clock = Clock::virtual_from(SystemTime::UNIX_EPOCH);
        let by = 60 * LEAST_JUMP;
        let hours_asleep = |jump| match jump {
            Jump::Forward { asleep, .. } => asleep.div_duration_f64(by).round(),
            Jump::Back(_) => panic!("the clock went back"),
        };
        let set = async { clock.set(clock.now() + by) };
        assert_eq!(hours_asleep(futures::join!(clock.jumped(), set).0), 0.0);
        let suspend = async { clock.suspend(by) };
        assert_eq!(hours_asleep(futures::join!(clock.jumped(), suspend).0), 1.0);
    }
}
