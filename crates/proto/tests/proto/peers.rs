//! The other ends of the code under test.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rand::SeedableRng;
use rand::rngs::StdRng;
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{HopKeys, KeyMaterial, SendmeTag, Side, Suite};
use tearless_proto::circuit::Circuit;
use tearless_proto::handshake::{Agreement, Handshake};
use tearless_proto::onion::{BlindedSecret, IntroductionPoint};
use tearless_proto::relay::{Command, Message, StreamId};
use tearless_proto::{LinkSpecifiers, RelayIdentity, Violation, X25519Secret};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

pub fn rng(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

pub fn today() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

pub fn specifiers(number: u8) -> LinkSpecifiers {
    let identity = RelayIdentity { rsa: [number; 20], ed25519: Some([number; 32]) };
    LinkSpecifiers::new(&[([192, 0, 2, number], 443).into()], identity)
}

/// The keys of the service numbered `service`, for the period numbered `period`.
pub fn service_keys(service: u64, period: u64) -> BlindedSecret {
    let identity = ExpandedKeypair::from(&Keypair::generate(&mut rng(service))).into();
    BlindedSecret::new(
        &identity,
        TimePeriod::from_parts(1440, period, 43_200),
        &mut rng(service + 99),
    )
    .unwrap()
}

pub fn introduction_point(number: u8) -> (IntroductionPoint, X25519Secret) {
    let rng = &mut rng(number.into());
    let secret = X25519Secret::generate(rng);
    let point = IntroductionPoint {
        specifiers: specifiers(number),
        onion_key: [number; 32],
        auth_key: Keypair::generate(rng).verifying_key().to_bytes(),
        encryption_key: *secret.public(),
    };
    (point, secret)
}

pub fn material(seed: u8) -> KeyMaterial {
    std::array::from_fn(|index| seed ^ index as u8).into()
}

pub fn agreement(suite: Suite, sendme_increment: Option<u8>, seed: u8) -> Agreement {
    Agreement {
        handshake: Handshake::HsNtor,
        suite,
        sendme_increment,
        material: material(seed),
        upgrade: None,
    }
}

/// A message that a [`Puppet`] received.
pub struct Heard {
    pub hop: usize,
    pub is_early: bool,
    pub command: Command,
    pub body: Vec<u8>,
    pub tag: SendmeTag,
}

/// The far end of one hop.
pub struct PuppetHop {
    suite: Suite,
    pub keys: HopKeys,
}

/// The far end of each hop of a circuit, saying whatever the test wants.
pub struct Puppet {
    pub circuit: Circuit,
    pub hops: Vec<PuppetHop>,
    pub now: Instant,
}

impl Puppet {
    pub fn without_hops() -> Self {
        Self { circuit: Circuit::new(Arc::default()), hops: Vec::new(), now: Instant::now() }
    }

    /// A circuit on whose last hop the code under test has `side`.
    pub fn new(suites: &[Suite], increment: Option<u8>, side: Side) -> Self {
        let mut puppet = Self::without_hops();
        for (index, &suite) in suites.iter().enumerate() {
            let responds = index + 1 == suites.len() && side == Side::Responder;
            let (ours, theirs) = match responds {
                true => (Side::Responder, Side::Initiator),
                false => (Side::Initiator, Side::Responder),
            };
            let mut agreement = agreement(suite, increment, index as u8);
            if index + 1 < suites.len() {
                agreement.handshake = Handshake::NtorV3;
            }
            puppet.circuit.add_hop(&agreement, ours);
            puppet.play_hop(suite, theirs, &agreement.material);
        }
        puppet
    }

    /// Takes `side` of the circuit's newest hop.
    pub fn play_hop(&mut self, suite: Suite, side: Side, material: &KeyMaterial) {
        self.hops.push(PuppetHop { suite, keys: HopKeys::new(suite, side, material) });
    }

    pub fn seal(&mut self, hop: usize, command: Command, stream: u16, body: &[u8]) -> Cell {
        let message = Message { command, stream: StreamId::new(stream), body };
        let payload = self.hops[hop].suite.format().encode(message, &mut rand::rng());
        let mut cell = Cell { command: LinkCommand::RELAY, payload };
        self.hops[hop].keys.sender.originate(&mut cell);
        self.hops[..hop].iter_mut().rev().for_each(|hop| hop.keys.sender.pass(&mut cell));
        cell
    }

    /// Speaks as the last hop.
    pub fn say(&mut self, command: Command, stream: u16, body: &[u8]) -> Result<(), Violation> {
        let mut cell = self.seal(self.hops.len() - 1, command, stream, body);
        self.circuit.receive(&mut cell, self.now)
    }

    /// Everything that the circuit is willing to send.
    pub fn listen(&mut self) -> Vec<Heard> {
        let mut heard = Vec::new();
        while let Some(mut cell) = self.circuit.poll_transmit(self.now, &mut rand::rng()) {
            let link = cell.command;
            let mut hops = self.hops.iter_mut().zip(self.circuit.hops()).enumerate();
            let recognised = hops.find_map(|(index, (PuppetHop { keys, .. }, info))| {
                // A rendezvous point turns RELAY_EARLY into RELAY.
                let is_spliced = info.handshake == Handshake::HsNtor;
                cell.command = if is_spliced { LinkCommand::RELAY } else { link };
                Some((index, keys.receiver.receive(&mut cell)?))
            });
            let (hop, tag) = recognised.unwrap();
            let Message { command, body, .. } =
                self.hops[hop].suite.format().decode(&cell.payload).unwrap();
            let is_early = link == LinkCommand::RELAY_EARLY;
            assert!(is_early || command != Command::Extend2);
            heard.push(Heard { hop, is_early, command, body: body.to_vec(), tag });
        }
        heard
    }

    pub fn commands(&mut self) -> Vec<Command> {
        self.listen().iter().map(|heard| heard.command).collect()
    }
}
