//! The far end of every hop, which holds the keys and checks all that it hears.

use std::collections::{BTreeSet, VecDeque};

use rand::rngs::StdRng;

use crate::cell::{Cell, LinkCommand};
use crate::cipher::{HopKeys, SendmeTag, Side, Suite};
use crate::fuzz::fixtures::rng;
use crate::handshake::{Agreement, Handshake, OnionUpgrade, RelayUpgrade, Turn, parse_extend};
use crate::relay::{Command, Message, StreamId};

pub(super) struct Peer {
    pub(super) hops: Vec<PeerHop>,
    /// The CREATE cell that it has yet to answer.
    pub(super) create: Option<Cell>,
    /// Set once it may have made up a part of an upgrade, after which the keys may differ.
    pub(super) has_lied: bool,
    rng: StdRng,
}

pub(super) struct PeerHop {
    pub(super) keys: HopKeys,
    suite: Suite,
    is_end_to_end: bool,
    relay_upgrade: Option<Box<RelayUpgrade>>,
    onion_upgrade: Option<Box<OnionUpgrade>>,
    has_heard_token: bool,
    /// The fragments of an honest upgrade that it has yet to send, and its keys after those.
    fragments: VecDeque<(Command, Vec<u8>)>,
    next_keys: Option<HopKeys>,
    increment: Option<u8>,
    cells: usize,
    /// What honest SENDMEs would quote.
    pub(super) tags: VecDeque<SendmeTag>,
    ended: BTreeSet<StreamId>,
}

impl Peer {
    pub(super) fn new() -> Self {
        Self { hops: Vec::new(), create: None, has_lied: false, rng: rng() }
    }

    pub(super) fn add_hop(&mut self, agreement: &Agreement, side: Side) {
        let upgrading = RelayUpgrade::start(agreement);
        let key = upgrading.iter().flat_map(|upgrading| upgrading.key());
        let mut keys = HopKeys::new(agreement.suite, side, &agreement.material);
        self.hops.push(PeerHop {
            onion_upgrade: OnionUpgrade::start(agreement, &mut keys),
            has_heard_token: false,
            keys,
            suite: agreement.suite,
            is_end_to_end: agreement.handshake == Handshake::HsNtor,
            fragments: key.map(|body| (Command::KemKey, body)).collect(),
            relay_upgrade: upgrading,
            next_keys: None,
            increment: agreement.sendme_increment,
            cells: 0,
            tags: VecDeque::new(),
            ended: BTreeSet::new(),
        });
    }

    /// A cell from the hop that is `back` before the last. A body that is too long is cut.
    pub(super) fn seal(&mut self, back: usize, link: LinkCommand, message: Message<'_>) -> Cell {
        let Some(index) = self.hops.len().checked_sub(back + 1) else {
            return Cell::new(link, &[]);
        };
        let command = message.command;
        let format = self.hops[index].suite.format();
        self.has_lied |=
            matches!(command, Command::KemKey | Command::KemCiphertext | Command::Upgrade);
        let body = &message.body[..message.body.len().min(format.capacity(command))];
        let payload = format.encode(Message { body, ..message }, &mut self.rng);
        self.encrypt(index, Cell { command: link, payload })
    }

    pub(super) fn encrypt(&mut self, index: usize, mut cell: Cell) -> Cell {
        self.hops[index].keys.sender.originate(&mut cell);
        self.hops[..index].iter_mut().rev().for_each(|hop| hop.keys.sender.pass(&mut cell));
        cell
    }

    /// The next cell of an honest upgrade.
    pub(super) fn fragment(&mut self) -> Option<Cell> {
        let hop = self.hops.last_mut()?;
        let turn = hop.onion_upgrade.as_mut().map(|it| it.turn(Some(Command::Data), &mut self.rng));
        let ((command, body), next_key) = match turn {
            Some(Turn::Piece(body, next_key)) => ((Command::Upgrade, body), next_key),
            _ => (hop.fragments.pop_front()?, None),
        };
        let has_lied = self.has_lied;
        let cell = self.seal(0, LinkCommand::RELAY, Message { command, stream: None, body: &body });
        self.has_lied = has_lied;
        let hop = self.hops.last_mut()?;
        hop.rekey();
        if let Some(sender) = next_key {
            hop.keys.sender = sender;
        }
        Some(cell)
    }

    pub(super) fn hear(&mut self, mut cell: Cell) {
        let link = cell.command;
        let recognised = self.hops.iter_mut().find_map(|hop| {
            cell.command = if hop.is_end_to_end { LinkCommand::RELAY } else { link };
            Some((hop.keys.receiver.receive(&mut cell)?, hop))
        });
        let Some((tag, hop)) = recognised else {
            return assert!(self.has_lied, "no hop recognises our cell");
        };
        let Message { command, stream, body } = hop.suite.format().decode(&cell.payload).unwrap();
        assert!(link == LinkCommand::RELAY_EARLY || command != Command::Extend2);
        if let Some(upgrading) = &mut hop.relay_upgrade {
            // This refuses all else, so nothing else goes out under the classical keys.
            if let Some(upgraded) = upgrading.receive(command, body).unwrap() {
                let ciphertext = upgraded.ciphertext.into_iter();
                hop.fragments.extend(ciphertext.map(|body| (Command::KemCiphertext, body)));
                hop.next_keys =
                    Some(HopKeys::new(Suite::Cgo256, upgraded.side, &upgraded.material));
                hop.relay_upgrade = None;
                hop.rekey();
            }
            return;
        }
        if let Some(upgrade) = &mut hop.onion_upgrade {
            let outcome = match command {
                Command::Upgrade => upgrade.receive(body, &mut hop.keys),
                _ => upgrade.admit(command),
            };
            assert!(outcome.is_ok() || self.has_lied, "{command:?} went out under the wrong keys");
        }
        match (command, stream) {
            (Command::Upgrade, _) => hop.count(tag),
            (Command::Token1, _) if hop.has_heard_token => hop.count(tag),
            (Command::Token1, _) => hop.has_heard_token = true,
            (Command::Extend2, _) => self.create = Some(parse_extend(body).unwrap().1),
            (Command::End, Some(id)) => drop(hop.ended.insert(id)),
            (Command::Sendme, Some(_)) => assert!(hop.increment.is_none()),
            (Command::Xoff | Command::Xon, _) => assert!(hop.increment.is_some()),
            (Command::Data, Some(id)) => {
                assert!(!hop.ended.contains(&id), "data follows END");
                assert!(!body.is_empty() && body.iter().all(|&byte| byte == id.get() as u8));
                hop.count(tag);
            }
            (
                Command::Begin | Command::BeginDir | Command::Resolve | Command::Connected,
                Some(id),
            ) => {
                hop.ended.remove(&id);
            }
            _ => {}
        }
    }
}

impl PeerHop {
    fn count(&mut self, tag: SendmeTag) {
        self.cells += 1;
        if self.cells.is_multiple_of(self.increment.unwrap_or(100).into()) {
            self.tags.push_back(tag);
        }
        assert!(self.increment.is_some() || self.tags.len() <= 10, "the window is overrun");
    }

    fn rekey(&mut self) {
        if let Some(keys) = self.next_keys.take_if(|_| self.fragments.is_empty()) {
            self.keys = keys;
            self.suite = Suite::Cgo256;
        }
    }
}
