//! A relay's end of the circuit-padding machines
//! (<https://spec.torproject.org/padding-spec/circuit-level-padding.html>).

use std::time::{Duration, Instant};

use rand::{Rng, RngExt};

use super::{ACCEPTED, PaddingMachine, REFUSED, START, STOP, VERSION, negotiated};
use crate::Violation;
use crate::relay::Command;

/// One request draws up to eleven cells, so a circuit gets only so many. tor asks again each time
/// that it extends a refused introduction circuit, which its RELAY_EARLY cells allow a few times.
const MAX_REQUESTS: u8 = 8;

/// The padding that one circuit has asked of this relay.
#[derive(Default)]
pub struct MiddlePadding {
    requests: u8,
    running: Option<Running>,
}

struct Running {
    machine: PaddingMachine,
    counter: [u8; 4],
    drops_left: u8,
    next_at: Instant,
}

impl PaddingMachine {
    fn draw_drops(self, rng: &mut impl Rng) -> u8 {
        match self {
            Self::Introduction => rng.random_range(7..self.most_drops()),
            Self::Rendezvous => self.most_drops(),
        }
    }

    fn draw_delay(self, rng: &mut impl Rng) -> Duration {
        Duration::from_micros(match self {
            Self::Introduction => rng.random_range(1_000..10_000),
            Self::Rendezvous => rng.random_range(0..1_000),
        })
    }
}

impl MiddlePadding {
    /// Takes in the body of PADDING_NEGOTIATE, and returns that of the answer, if one is owed.
    pub fn negotiate(
        &mut self,
        body: &[u8],
        now: Instant,
        rng: &mut impl Rng,
    ) -> Result<Option<Vec<u8>>, Violation> {
        let &[[VERSION, command @ (START | STOP), number, 0 | 1], counter, ..] = body.as_chunks().0
        else {
            return Err(Violation::Malformed("PADDING_NEGOTIATE"));
        };
        if command == STOP {
            // A machine that has ended has said so already.
            let is_meant = |running: &mut Running| {
                running.machine as u8 == number && running.counter == counter
            };
            let stopped = self.running.take_if(is_meant);
            return Ok(stopped.map(|_| negotiated(STOP, ACCEPTED, number, counter)));
        }
        if self.requests == MAX_REQUESTS {
            return Err(Violation::Overflow);
        }
        self.requests += 1;
        let machines = [PaddingMachine::Introduction, PaddingMachine::Rendezvous];
        let Some(machine) = machines.into_iter().find(|&machine| machine as u8 == number) else {
            return Ok(Some(negotiated(START, REFUSED, number, counter)));
        };
        let drops_left = machine.draw_drops(rng);
        let next_at = now + machine.draw_delay(rng);
        self.running = Some(Running { machine, counter, drops_left, next_at });
        Ok(Some(negotiated(START, ACCEPTED, number, counter)))
    }

    /// The next message for the client, if one is due.
    pub fn poll_transmit(
        &mut self,
        now: Instant,
        rng: &mut impl Rng,
    ) -> Option<(Command, Vec<u8>)> {
        let running = self.running.as_mut()?;
        let Running { machine, counter, .. } = *running;
        match running.drops_left {
            0 if machine == PaddingMachine::Introduction => {
                self.running = None;
                let body = negotiated(STOP, ACCEPTED, machine as u8, counter);
                Some((Command::PaddingNegotiated, body))
            }
            1.. if running.next_at <= now => {
                running.drops_left -= 1;
                running.next_at = now + machine.draw_delay(rng);
                Some((Command::Drop, Vec::new()))
            }
            _ => None,
        }
    }

    /// When the next is due, once [`Self::poll_transmit`] has no more.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let running = self.running.as_ref()?;
        (running.drops_left > 0).then_some(running.next_at)
    }
}
