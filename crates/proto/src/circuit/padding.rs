//! tor's two circuit-padding machines, which make the opening of a client's introduction and
//! rendezvous circuits resemble that of other circuits
//! (<https://spec.torproject.org/padding-spec/circuit-level-padding.html>).
//!
//! The client asks its second hop to run one. This file is the client's part, and [`middle`] the
//! relay's. The client accepts what the machine can send and nothing more, since any further cell
//! could mark the circuit.

#[cfg(test)]
pub(crate) mod fuzz;
mod middle;

use super::{Circuit, Queued};
use crate::Violation;
use crate::handshake::Handshake;
use crate::onion::parse_introduce_ack;
use crate::relay::{Command, Message};
pub use middle::MiddlePadding;

/// The index of the hop that pads.
const MIDDLE: usize = 1;
const VERSION: u8 = 0;
const STOP: u8 = 1;
const START: u8 = 2;
const ACCEPTED: u8 = 1;
const REFUSED: u8 = 2;

/// The machines, by the numbers that tor gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PaddingMachine {
    /// Starts behind INTRODUCE1. The relay sends a burst of padding, and then says that it has stopped.
    Introduction = 0,
    /// Starts on RENDEZVOUS_ESTABLISHED. Each side sends one cell of padding.
    Rendezvous = 1,
}

impl PaddingMachine {
    fn most_drops(self) -> u8 {
        match self {
            Self::Introduction => 10,
            Self::Rendezvous => 1,
        }
    }
}

/// The body of PADDING_NEGOTIATED.
fn negotiated(command: u8, response: u8, machine: u8, counter: [u8; 4]) -> Vec<u8> {
    [[VERSION, command, response, machine], counter].concat()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The machine waits for the message that starts it.
    Ready,
    Requested,
    Running,
    Stopped,
}

/// The client's end of a machine.
pub(super) struct ClientPadding {
    machine: PaddingMachine,
    stage: Stage,
    /// How many machines we have asked for on this circuit. Each message names the latest by it.
    counter: u32,
    drops_received: u8,
    /// Whether the machine had yet to stop when INTRODUCE_ACK came, once that has come.
    outlasted_acknowledgement: Option<bool>,
}

impl ClientPadding {
    fn new(machine: PaddingMachine) -> Self {
        Self {
            machine,
            stage: Stage::Ready,
            counter: 0,
            drops_received: 0,
            outlasted_acknowledgement: None,
        }
    }

    /// Moves on to a new machine, and returns the body of the PADDING_NEGOTIATE that asks for it.
    fn start(&mut self) -> Vec<u8> {
        self.stage = Stage::Requested;
        self.counter += 1;
        self.drops_received = 0;
        self.negotiate(START)
    }

    fn negotiate(&self, command: u8) -> Vec<u8> {
        [[VERSION, command, self.machine as u8, 0], self.counter.to_be_bytes()].concat()
    }

    fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Requested | Stage::Running)
    }

    /// Whether the relay's machine can have sent this message now.
    fn accepts(&mut self, command: Command, body: &[u8]) -> bool {
        // tor's first DROP can overtake its answer, if it draws a delay of zero.
        if command == Command::Drop && self.is_active() && body.is_empty() {
            self.drops_received += 1;
            return self.drops_received <= self.machine.most_drops();
        }
        let says = |verb, response| {
            command == Command::PaddingNegotiated
                && body
                    == negotiated(verb, response, self.machine as u8, self.counter.to_be_bytes())
        };
        let ends_by_itself = self.machine == PaddingMachine::Introduction;
        self.stage = match self.stage {
            Stage::Requested if says(START, ACCEPTED) => Stage::Running,
            Stage::Requested if says(START, REFUSED) => Stage::Stopped,
            Stage::Running if ends_by_itself && says(STOP, ACCEPTED) => Stage::Stopped,
            _ => return false,
        };
        true
    }
}

impl Circuit {
    /// Has the second hop run `machine`, once the circuit gets to where that starts. The hop must
    /// offer `Padding=2`, and there must be a hop beyond it. A circuit keeps its first kind of
    /// machine. Call this again for each further introduction point that it is extended to.
    pub fn pad_with(&mut self, machine: PaddingMachine) {
        if self.hops.len() > MIDDLE + 1 {
            let padding = self.padding.get_or_insert_with(|| ClientPadding::new(machine));
            padding.outlasted_acknowledgement = None;
        }
    }

    /// Whether padding was still under way when INTRODUCE_ACK came, in which case tor keeps the
    /// circuit open. It is `None` while a padded circuit has had no acknowledgement.
    pub fn padding_outlasted_acknowledgement(&self) -> Option<bool> {
        self.padding.as_ref().map_or(Some(false), |padding| padding.outlasted_acknowledgement)
    }

    /// Tells the machine of a request that we have queued, or of the reply to one.
    pub(super) fn advance_padding(&mut self, command: Command, body: &[u8]) {
        use PaddingMachine::{Introduction, Rendezvous};
        let Some(padding) = &mut self.padding else { return };
        match (padding.machine, command, padding.stage) {
            (Introduction, Command::Introduce1, Stage::Ready | Stage::Stopped) => {
                let request = padding.start();
                self.enqueue_for_middle(Command::PaddingNegotiate, request);
            }
            (Rendezvous, Command::RendezvousEstablished, Stage::Ready) => {
                let request = padding.start();
                self.enqueue_for_middle(Command::PaddingNegotiate, request);
                self.enqueue_for_middle(Command::Drop, Vec::new());
            }
            (Introduction, Command::IntroduceAck, _) => {
                let is_refusal = parse_introduce_ack(body).is_ok_and(|status| status != 0);
                padding.outlasted_acknowledgement = Some(padding.is_active() && !is_refusal);
                // tor stops the machine on a refusal. The relay says once that it has stopped,
                // whether or not this reaches it in time.
                if padding.is_active() && is_refusal {
                    let request = padding.negotiate(STOP);
                    self.enqueue_for_middle(Command::PaddingNegotiate, request);
                }
            }
            _ => {}
        }
    }

    fn enqueue_for_middle(&mut self, command: Command, body: Vec<u8>) {
        self.queue.push_back(Queued { hop: MIDDLE, command, body, rekey: None });
    }

    /// Whether this is a DROP from the first hop. tor ignores those, so ending the circuit would
    /// give us away. A guard has no need to mark a circuit, as it already sees who built it.
    pub(super) fn is_padding_from_guard(&self, hop: usize, command: Command) -> bool {
        let is_relay = self.hops[hop].info.handshake != Handshake::HsNtor;
        command == Command::Drop && hop == 0 && is_relay
    }

    /// Takes in a message from a hop other than the last, which only negotiated padding may be.
    pub(super) fn receive_padding(
        &mut self,
        hop: usize,
        Message { command, body, .. }: Message<'_>,
    ) -> Result<(), Violation> {
        let padding = self.padding.as_mut().filter(|_| hop == MIDDLE);
        match padding.is_some_and(|padding| padding.accepts(command, body)) {
            true => Ok(()),
            false => Err(Violation::Unsolicited(command)),
        }
    }
}
