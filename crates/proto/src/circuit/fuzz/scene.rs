//! One end of a circuit and its peer, and what each step of a script does to them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use tearless_fuzz::{Input, chunk};

use super::peer::Peer;
use crate::cell::{Cell, LinkCommand, PAYLOAD_LEN};
use crate::cipher::Side;
use crate::circuit::{Circuit, Inbound, Progress, RelayHop, Streams};
use crate::circuit::{MAX_QUEUED_INTRODUCTIONS, MAX_QUEUED_TOKENS};
use crate::flow::FlowParams;
use crate::fuzz::fixtures;
use crate::onion::ServiceCapabilities;
use crate::relay::{Command, EndReason, Message, StreamId};
use crate::{Violation, onion};

/// Enough to fill the windows many times, and few enough to try many scripts.
const MAX_CELLS: usize = 2500;

pub(super) enum End {
    Origin(Box<Circuit>),
    Relay(Box<RelayHop>),
}

/// Those up to `Wait` are the peer's, and the rest those of the circuit's user.
#[derive(Clone, Copy)]
pub(super) enum Step {
    /// Any message, perhaps many times, perhaps on ever new streams.
    Say,
    /// Any plaintext, or a cell that is not encrypted at all.
    Scrawl,
    /// The honest answer to a handshake.
    Answer,
    Upgrade,
    Acknowledge,
    /// Cells that only pass through a relay.
    Pass,
    Listen,
    /// Rounds of writing, listening, waiting and acknowledging.
    Transfer,
    Wait,
    Extend,
    Introduce,
    Request,
    Open,
    Accept,
    Read,
    Write,
    Finish,
    Release,
    Poll,
}

#[rustfmt::skip]
const STEPS: [Step; 19] = {
    use Step::*;
    [Say, Scrawl, Answer, Upgrade, Acknowledge, Pass, Listen, Transfer, Wait, Extend, Introduce,
     Request, Open, Accept, Read, Write, Finish, Release, Poll]
};

#[rustfmt::skip]
pub(super) const COMMANDS: [Command; 28] = {
    use Command::*;
    [Data, Sendme, Begin, End, Connected, Truncated, Drop, Resolve, Resolved, BeginDir, Extend2,
     Extended2, EstablishIntro, EstablishRendezvous, Introduce1, Introduce2, Rendezvous1,
     Rendezvous2, IntroEstablished, RendezvousEstablished, IntroduceAck, Xoff, Xon, KemKey,
     KemCiphertext, Token1, Token2, Upgrade]
};

pub(super) struct Scene {
    end: End,
    peer: Peer,
    params: Arc<FlowParams>,
    /// The introduction that the service has yet to answer.
    introduction: Option<(Vec<u8>, ServiceCapabilities)>,
    cells: usize,
    now: Instant,
    rng: StdRng,
}

impl Scene {
    pub(super) fn new(end: End, peer: Peer, params: Arc<FlowParams>) -> Self {
        let now = Instant::now();
        let rng = fixtures::rng();
        Self { end, peer, params, introduction: None, cells: 0, now, rng }
    }

    /// Returns the violation that ended the circuit, if one did.
    pub(super) fn play(mut self, mut script: Input<'_>) -> Result<(), Violation> {
        let mut outcome = Ok(());
        while outcome.is_ok() && !script.is_empty() && self.cells < MAX_CELLS {
            outcome = self.step(&mut script);
            self.audit();
        }
        if let End::Origin(circuit) = &mut self.end {
            circuit.close();
            let message = Message { command: Command::Drop, stream: None, body: &[] };
            let mut cell = self.peer.seal(0, LinkCommand::RELAY, message);
            assert!(circuit.receive(&mut cell, self.now).is_err());
            assert!(circuit.poll_transmit(self.now, &mut self.rng).is_none());
            assert!(circuit.send(Command::Drop, Vec::new()).is_err());
        }
        outcome
    }

    fn audit(&mut self) {
        let now = self.now;
        self.streams().inspect(|streams| streams.audit(now));
        if let End::Origin(circuit) = &self.end {
            assert!(circuit.tokens.len() <= MAX_QUEUED_TOKENS);
            let events = circuit.events.iter();
            let introductions = events.filter(|event| {
                matches!(event, crate::circuit::Event::Message(Command::Introduce2, _))
            });
            assert!(introductions.count() <= MAX_QUEUED_INTRODUCTIONS);
        }
    }

    fn streams(&mut self) -> Option<&mut Streams> {
        match &mut self.end {
            End::Origin(circuit) => Some(circuit.streams()),
            End::Relay(hop) => hop.streams(),
        }
    }

    fn step(&mut self, script: &mut Input<'_>) -> Result<(), Violation> {
        let step = script.pick(&STEPS);
        let number = script.u8();
        match step {
            Step::Say => self.say(number, script)?,
            Step::Scrawl => {
                let bytes = script.chunk();
                let mut cell =
                    Cell::new(LinkCommand(number), &bytes[..bytes.len().min(PAYLOAD_LEN)]);
                if let Some(last) = self.peer.hops.len().checked_sub(1) {
                    cell = self.peer.encrypt(last, cell);
                }
                self.peer.has_lied = true;
                self.deliver(cell)?;
            }
            Step::Answer => self.answer()?,
            Step::Upgrade => {
                for _ in 0..number.min(11) {
                    self.peer.fragment().map(|cell| self.deliver(cell)).transpose()?;
                }
            }
            Step::Acknowledge => self.acknowledge(number)?,
            Step::Pass => self.pass(number)?,
            Step::Listen => self.listen(number.into()),
            Step::Transfer => {
                for (pause, _) in script.chunk().iter().zip(0..200) {
                    self.act(Step::Write, number, 255);
                    self.listen(MAX_CELLS.saturating_sub(self.cells));
                    self.wait(*pause);
                    self.acknowledge(255)?;
                }
            }
            Step::Wait => self.wait(number),
            Step::Extend | Step::Introduce | Step::Request | Step::Poll => {
                self.ask(step, number, script);
            }
            _ => self.act(step, number, script.u8()),
        }
        Ok(())
    }

    fn deliver(&mut self, mut cell: Cell) -> Result<(), Violation> {
        self.cells += 1;
        let hop = match &mut self.end {
            End::Origin(circuit) => return circuit.receive(&mut cell, self.now),
            End::Relay(hop) => hop,
        };
        let was_upgrading = hop.is_upgrading();
        let link = cell.command;
        match hop.receive(std::slice::from_mut(&mut cell), self.now)?.1 {
            Some(Inbound::Handled) => {}
            Some(Inbound::Request(Command::Extend2, _)) if link != LinkCommand::RELAY_EARLY => {
                panic!("a circuit can grow without end");
            }
            Some(_) => assert!(!was_upgrading),
            None => assert!(self.peer.has_lied),
        }
        Ok(())
    }

    fn say(&mut self, stream: u8, script: &mut Input<'_>) -> Result<(), Violation> {
        let command = script.pick(&COMMANDS);
        let times = usize::from(script.u8());
        let [is_early, from_nearer_hop, is_full, counts_up, is_flood] = script.flags();
        let len = script.u8();
        let mut body = script.take(len.into()).to_vec();
        body.resize(if is_full { PAYLOAD_LEN } else { body.len() }, 0);
        let link = if is_early { LinkCommand::RELAY_EARLY } else { LinkCommand::RELAY };
        for count in 0..=if is_flood { times * 9 } else { times } as u16 {
            let stream = StreamId::new(u16::from(stream) + if counts_up { count } else { 0 });
            let back = usize::from(from_nearer_hop && self.peer.hops.len() > 1);
            let cell = self.peer.seal(back, link, Message { command, stream, body: &body });
            self.deliver(cell)?;
            let is_from_guard = self.peer.hops.len() == 2 && command == Command::Drop;
            assert!(back == 0 || is_from_guard, "a hop that is not the last was heeded");
        }
        Ok(())
    }

    fn tell(&mut self, command: Command, body: &[u8]) -> Result<(), Violation> {
        let cell = self.peer.seal(0, LinkCommand::RELAY, Message { command, stream: None, body });
        self.deliver(cell)
    }

    fn answer(&mut self) -> Result<(), Violation> {
        let agreement = if let Some((request, offer)) = self.introduction.take() {
            let (agreement, reply) = onion::fuzz::answer(&request, offer).unwrap();
            self.tell(Command::Rendezvous2, &reply)?;
            agreement
        } else if let Some(create) = self.peer.create.take() {
            let (agreement, created) = fixtures::answer(&create, &self.params).unwrap();
            if self.peer.hops.is_empty() {
                self.deliver(created).unwrap();
            } else {
                self.tell(Command::Extended2, crate::handshake::extended_body(&created)?)?;
            }
            agreement
        } else {
            return Ok(());
        };
        self.peer.add_hop(&agreement, Side::Responder);
        Ok(())
    }

    fn acknowledge(&mut self, most: u8) -> Result<(), Violation> {
        for _ in 0..most {
            let Some(tag) = self.peer.hops.last_mut().and_then(|hop| hop.tags.pop_front()) else {
                break;
            };
            let outcome = self.tell(Command::Sendme, &[vec![1], chunk(tag.as_bytes())].concat());
            assert_ne!(outcome, Err(Violation::BadSendme), "an honest SENDME was refused");
            outcome?;
        }
        Ok(())
    }

    /// Each way, cells come out of a relay as they went in at the other end of its hop.
    fn pass(&mut self, number: u8) -> Result<(), Violation> {
        let (End::Relay(hop), [far]) = (&mut self.end, &mut self.peer.hops[..]) else {
            return Ok(());
        };
        if hop.is_upgrading() || self.peer.has_lied {
            return Ok(());
        }
        let plain = Cell::new(LinkCommand::RELAY, &[number; PAYLOAD_LEN]);
        let mut cells = vec![plain.clone(); usize::from(number % 20)];
        self.cells += cells.len();
        cells.iter_mut().for_each(|cell| far.keys.sender.pass(cell));
        assert_eq!(hop.receive(&mut cells, self.now)?, (usize::from(number % 20), None));
        hop.pass_back(&mut cells)?;
        for cell in &mut cells {
            assert!(far.keys.receiver.receive(cell).is_none() && cell.payload == plain.payload);
        }
        Ok(())
    }

    fn listen(&mut self, most: usize) {
        for _ in 0..most {
            let cell = match &mut self.end {
                End::Origin(circuit) => circuit.poll_transmit(self.now, &mut self.rng),
                End::Relay(hop) => hop.poll_transmit(self.now, &mut self.rng),
            };
            let Some(cell) = cell else { break };
            self.cells += 1;
            self.peer.hear(cell);
        }
    }

    /// From a microsecond to an hour.
    fn wait(&mut self, scale: u8) {
        self.now += Duration::from_micros(u64::from(scale).pow(4));
        let now = self.now;
        let next = match &mut self.end {
            End::Origin(circuit) => {
                circuit.handle_timeout(now);
                circuit.poll_timeout()
            }
            End::Relay(hop) => hop.streams().and_then(|streams| {
                streams.handle_timeout(now);
                streams.poll_timeout()
            }),
        };
        assert!(next.is_none_or(|next| next > now), "its task would spin");
    }

    /// What the user does to the whole circuit. It may be refused.
    fn ask(&mut self, step: Step, number: u8, script: &mut Input<'_>) {
        use Command::{
            EstablishIntro, EstablishRendezvous, IntroEstablished, Introduce1, IntroduceAck,
            RendezvousEstablished, Token1, Token2,
        };
        let End::Origin(circuit) = &mut self.end else { return };
        let is_idle = circuit.handshake.is_none() && !circuit.is_upgrading();
        match step {
            Step::Extend if circuit.hops.len() < 8 => {
                let target = fixtures::target(&mut Input(&[number]));
                if !circuit.hops.is_empty() {
                    let _may_be_refused = circuit.extend(&target, &mut self.rng);
                } else if let Ok(cell) = circuit.create(&target, &mut self.rng) {
                    self.peer.create = Some(cell);
                }
            }
            Step::Introduce if is_idle && !circuit.hops.is_empty() => {
                let offer = onion::fuzz::offer(&mut Input(&[number]));
                let (pending, request) = onion::fuzz::introduce(offer);
                if circuit.await_rendezvous(pending).is_ok() {
                    self.introduction = Some((request, offer));
                }
            }
            Step::Request => {
                let (command, reply) = script.pick(&[
                    (EstablishIntro, IntroEstablished),
                    (EstablishRendezvous, RendezvousEstablished),
                    (Introduce1, IntroduceAck),
                ]);
                let _may_be_refused =
                    circuit.request(command, vec![0; 2 * usize::from(number)], reply);
            }
            Step::Poll => {
                circuit.take_tokens([None, Some(Token1), Some(Token2)][usize::from(number % 3)]);
                if number & 64 != 0 {
                    let bodies = vec![vec![0; 488]; usize::from(number % 8)];
                    let deadline = self.now + Duration::from_secs(1);
                    let _may_be_refused = circuit.send_tokens(Token1, bodies, deadline);
                }
                circuit.set_link_blocked(number >= 128);
                while circuit.poll_event().is_some() || circuit.poll_token().is_some() {}
                assert!(!circuit.has_events());
            }
            _ => {}
        }
    }

    /// What the user does to a stream. Every byte that it writes is the stream's number.
    fn act(&mut self, step: Step, number: u8, amount: u8) {
        let now = self.now;
        let len = usize::from(amount).pow(2);
        let (Some(streams), Some(id)) = (self.streams(), StreamId::new(number.into())) else {
            return;
        };
        match step {
            Step::Open => {
                let kinds = [Command::Begin, Command::BeginDir, Command::Resolve];
                let _may_be_refused = streams.open(kinds[usize::from(number % 3)], vec![0; len]);
            }
            Step::Accept if !streams.opens() => streams.accept(id),
            Step::Read => {
                let before = streams.buffered_bytes();
                let read = streams.read(id, &mut vec![0; 8 * len]);
                assert_eq!(streams.buffered_bytes(), before - read);
            }
            // Only the end that opened a stream may write ahead of the answer.
            Step::Write if streams.opens() || streams.progress(id) == Progress::Open => {
                streams.write(id, &vec![number; len]);
            }
            Step::Finish => streams.finish(id, EndReason(amount)),
            Step::Release => streams.release(id, EndReason(amount), now),
            _ => {}
        }
        streams.drain_changed().for_each(drop);
    }
}
