//! Pads the silences of a link, and closes it when it is unused
//! (<https://spec.torproject.org/padding-spec/connection-level-padding.html>).

use std::convert::Infallible;
use std::time::Duration;

use tearless_host::lock;
use tearless_proto::cell::{Frame, LinkCommand};
use tearless_proto::link::Padding;
use tokio::time::{Instant, sleep_until};

use super::Link;
use super::disconnect::Disconnect;
use crate::Error;

/// The longest that we go without writing, so that firewalls keep the link.
const KEEPALIVE: Duration = Duration::from_secs(5 * 60);

impl Link {
    /// Returns some time after the link's last circuit has ended.
    pub(super) async fn watch_idleness(&self) -> Result<Infallible, Error> {
        let mut schedule = self.padding.subscribe();
        loop {
            let padding = *schedule.borrow_and_update();
            tokio::select! {
                result = self.pad_until_unused(padding) => return result,
                _ = schedule.changed() => {}
            }
        }
    }

    async fn pad_until_unused(&self, padding: Padding) -> Result<Infallible, Error> {
        let linger = padding.linger(&mut rand::rng());
        let mut users = self.carries_users.subscribe();
        // Traffic begins a new silence without waking this task. So the length of that silence is
        // drawn ahead, and we never sleep for longer: otherwise its padding would come late.
        let draw = || padding.next_silence(&mut rand::rng()).unwrap_or(KEEPALIVE);
        let mut since = self.opened;
        let mut silence = draw();
        let mut next_silence = draw();
        loop {
            let now = Instant::now();
            let (pad_at, look_at) = {
                let mut state = lock(&self.state);
                let unused_since =
                    if state.queues.has_circuits() { now } else { state.last_circuit };
                if now >= unused_since + linger {
                    state.disconnect = Some(Disconnect::Orderly(now));
                    state.queues.fail(Error::Closed);
                    return Err(Error::Closed);
                }
                if state.last_traffic != since {
                    since = state.last_traffic;
                    silence = next_silence;
                    next_silence = draw();
                }
                let mut pad_at = state.last_write + KEEPALIVE;
                let mut look_at = unused_since + linger;
                if *users.borrow_and_update() && !state.queues.padding_declined {
                    pad_at = pad_at.min(since + silence);
                    look_at = look_at.min(now + next_silence);
                }
                (pad_at, look_at)
            };
            if pad_at <= now {
                self.pad();
            }
            tokio::select! {
                () = sleep_until(pad_at.min(look_at).max(now + Duration::from_millis(1))) => {}
                _ = users.changed() => {}
            }
        }
    }

    /// Sends one padding cell, unless we are dormant.
    pub(super) fn pad(&self) {
        let mut state = lock(&self.state);
        state.last_traffic = Instant::now();
        state.last_write = state.last_traffic;
        if *self.context.dormant.borrow() {
            return;
        }
        state.queues.send_urgent(Frame { circuit: 0, command: LinkCommand::PADDING, body: &[] });
        self.has_cells.notify_one();
    }
}
