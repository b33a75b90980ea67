//! Keeps a message that strangers can cause from filling the log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{lock, now};

/// Something that is done at most once a minute.
#[derive(Default)]
pub struct OncePerMinute(Mutex<Option<Instant>>);

impl OncePerMinute {
    const INTERVAL: Duration = Duration::from_secs(60);

    /// Whether to do it now. If so, the next minute begins.
    pub fn is_due(&self) -> bool {
        let mut last = lock(&self.0);
        let now = now();
        let is_due = last.is_none_or(|last| now >= last + Self::INTERVAL);
        if is_due {
            *last = Some(now);
        }
        is_due
    }
}
