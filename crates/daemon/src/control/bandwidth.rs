//! The BW event and `bw-event-cache` (<https://spec.torproject.org/control-spec/replies.html#asynchronous-events>).
//!
//! As in tor, traffic is sampled only while a controller has asked for the event.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::{Traffic, lock};
use tearless_onion::inspect::Inspector;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::events::{Event, EventType};
use super::subscribers::Subscribers;

const SECOND: Duration = Duration::from_secs(1);
/// As many as tor remembers.
const REMEMBERED_SECONDS: usize = 300;

/// The traffic in the latest BW events.
#[derive(Clone, Default)]
pub(crate) struct TrafficHistory(Arc<Mutex<VecDeque<Traffic>>>);

impl TrafficHistory {
    /// Oldest first.
    pub(super) fn recent(&self) -> Vec<Traffic> {
        lock(&self.0).iter().copied().collect()
    }

    /// Sends and remembers the traffic of each second in which it is wanted. Never returns.
    pub(crate) async fn record(self, inspector: Inspector, subscribers: Subscribers) {
        loop {
            subscribers.wanted(EventType::Bw).await;
            let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            let mut before = inspector.traffic();
            while subscribers.want(EventType::Bw) {
                ticks.tick().await;
                let now = inspector.traffic();
                let second =
                    Traffic { read: now.read - before.read, written: now.written - before.written };
                before = now;
                self.remember(second);
                subscribers.emit(Event::Bw(second));
            }
        }
    }

    fn remember(&self, second: Traffic) {
        let mut seconds = lock(&self.0);
        if seconds.len() == REMEMBERED_SECONDS {
            seconds.pop_front();
        }
        seconds.push_back(second);
    }
}
