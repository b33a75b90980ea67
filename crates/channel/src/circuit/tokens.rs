//! The messages about passes on a circuit between a client and a service.
//! `docs/spec/onion-pass.md` specifies them.

use std::time::Duration;

use tearless_host::{lock, now};
use tearless_proto::relay::Command;

use super::Circuit;
use crate::Error;

/// When a message about passes is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenTiming {
    /// Without waiting.
    AtOnce,
    /// Right behind a stream's next data, where it looks like more of that. If none comes, it goes
    /// alone after a random time, as a page's own later request might.
    BehindData,
}

impl TokenTiming {
    const SHORTEST_WAIT: Duration = Duration::from_secs(1);
    /// The longest that a message waits for data.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(15);

    fn draw_wait(self) -> Duration {
        match self {
            Self::AtOnce => Duration::ZERO,
            Self::BehindData => rand::random_range(Self::SHORTEST_WAIT..=Self::LONGEST_WAIT),
        }
    }
}

impl Circuit {
    /// As a client, sends the parts of a request for passes, and lets the service reply.
    pub fn request_passes(&self, bodies: Vec<Vec<u8>>, timing: TokenTiming) -> Result<(), Error> {
        self.act(|circuit| {
            circuit.take_tokens(Some(Command::Token2));
            circuit.send_tokens(Command::Token1, bodies, now() + timing.draw_wait())
        })
    }

    /// As a service, sends the parts of a reply.
    pub fn reply_about_passes(
        &self,
        bodies: Vec<Vec<u8>>,
        timing: TokenTiming,
    ) -> Result<(), Error> {
        self.act(|circuit| circuit.send_tokens(Command::Token2, bodies, now() + timing.draw_wait()))
    }

    /// Whether the other end sent the latest DATA, so that a reply from us is likely to follow.
    pub fn owes_data(&self) -> bool {
        lock(&self.0.shared.state).circuit.owes_data()
    }

    /// The next part of a request for passes, or of a reply.
    pub async fn next_token(&self) -> Result<Vec<u8>, Error> {
        let shared = &self.0.shared;
        let next = shared.until(&shared.has_event, |state| {
            state.end.clone().map(Err).or_else(|| state.circuit.poll_token().map(Ok))
        });
        next.await
    }

    /// Makes any further message about passes a protocol violation.
    pub fn stop_taking_tokens(&self) {
        lock(&self.0.shared.state).circuit.take_tokens(None);
    }
}
