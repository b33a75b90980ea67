//! The post-quantum upgrade between a client and a service, in the shape of a stock connection.
//! `docs/spec/post-quantum-upgrade.md` specifies it.
//!
//! Both guards see the direction, number and time of the cells, and they know who we are. So the
//! upgrade has no flight of its own. Each of its three parts waits for a stream's message and goes
//! just ahead of it, where it looks like more of that stream's data:
//!
//! | Part | From | Holds | Goes ahead of |
//! |---|---|---|---|
//! | Opening | The client | A ciphertext for the descriptor's key, and a fresh key | The first BEGIN |
//! | Answer | The service | A ciphertext for the fresh key | The first CONNECTED |
//! | Switch | The client | Nothing | Its next data |
//!
//! The sender changes its key behind each part. The descriptor's key protects what the client sends
//! before it has the answer. If the service lacks that key, the streams wait for the answer.

use std::sync::Arc;

use rand::{CryptoRng, RngExt};

use super::{ClassicalSecret, Exchange, Purpose, Upgrade};
use crate::cipher::{HopKeys, Receiver, Sender, Side, Suite};
use crate::handshake::Agreement;
use crate::kem::{CIPHERTEXT_LEN, KEY_LEN};
use crate::relay::{Command, Format};
use crate::{KemKey, KemSecret, Violation};

const MAX_PIECE_LEN: usize = Format::V1.capacity(Command::Upgrade);
/// How many more cells than it needs a part may be spread over. With fixed numbers, a guard could
/// look for one exact sequence. Requests are usually short, and responses vary more.
const SPARE_OPENING_CELLS: usize = 2;
const SPARE_ANSWER_CELLS: usize = 8;
/// No honest part has more pieces than this.
const MAX_PIECES: usize = CIPHERTEXT_LEN.div_ceil(MAX_PIECE_LEN) + SPARE_ANSWER_CELLS;
const UNSOLICITED: Violation = Violation::Unsolicited(Command::Upgrade);

/// One end's part in an upgrade that is not finished.
pub(crate) struct OnionUpgrade {
    /// Whether both ends have the descriptor's key. If not, the interim keys are only classical.
    is_interim_hybrid: bool,
    awaited: AwaitedPart,
    received: Vec<u8>,
    pieces: usize,
    unsent: Option<Part>,
}

/// The part that the peer has yet to send.
enum AwaitedPart {
    Opening { classical: ClassicalSecret, descriptor_key: Option<Arc<KemSecret>> },
    Answer { classical: ClassicalSecret, first: Option<Arc<Exchange>>, fresh: KemSecret },
    Switch { next_key: Receiver },
    Nothing,
}

/// What is left of a part of ours.
struct Part {
    bytes: Vec<u8>,
    spare_cells: usize,
    /// Set once the part has begun, after which nothing comes between its pieces.
    cells_left: Option<usize>,
    /// The key for all that follows it.
    next_key: Sender,
}

/// What the hop may send next.
pub(crate) enum Turn {
    /// This body in an UPGRADE message, and then everything under the new key if there is one.
    Piece(Vec<u8>, Option<Sender>),
    /// Whatever the streams have.
    Streams,
    /// Nothing.
    Wait,
}

impl OnionUpgrade {
    /// Starts the upgrade between a client and a service, or returns `None` if the agreement has
    /// none. `keys` are the hop's classical keys.
    pub(crate) fn start(agreement: &Agreement, keys: &mut HopKeys) -> Option<Box<Self>> {
        let classical = ClassicalSecret::of(agreement);
        let is_interim_hybrid;
        let mut unsent = None;
        let awaited = match agreement.upgrade.clone()? {
            Upgrade::Visit(first) => {
                is_interim_hybrid = first.is_some();
                let fresh = KemSecret::generate();
                let ciphertext = first.as_ref().map_or(&[][..], |first| &first.ciphertext);
                let opening = [ciphertext, fresh.public().as_bytes()].concat();
                let interim = classical.keys(Purpose::Interim, Side::Initiator, first.as_deref());
                keys.receiver = interim.receiver;
                unsent = Some(Part::new(opening, SPARE_OPENING_CELLS, interim.sender));
                AwaitedPart::Answer { classical, first, fresh }
            }
            Upgrade::Host(descriptor_key) => {
                is_interim_hybrid = descriptor_key.is_some();
                AwaitedPart::Opening { classical, descriptor_key }
            }
            Upgrade::Initiate(_) | Upgrade::Respond(_) => return None,
        };
        Some(Box::new(Self { is_interim_hybrid, awaited, received: Vec::new(), pieces: 0, unsent }))
    }

    /// Whether both directions have their final keys.
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.awaited, AwaitedPart::Nothing) && self.unsent.is_none()
    }

    /// Checks that a message other than UPGRADE may come under the present key.
    pub(crate) fn admit(&self, command: Command) -> Result<(), Violation> {
        let is_allowed = match self.awaited {
            AwaitedPart::Opening { .. } => false,
            AwaitedPart::Answer { .. } => {
                self.is_interim_hybrid && self.unsent.is_none() && !needs_final_key(command)
            }
            AwaitedPart::Switch { .. } => self.is_interim_hybrid,
            AwaitedPart::Nothing => true,
        };
        if is_allowed && self.pieces == 0 { Ok(()) } else { Err(Violation::Unsolicited(command)) }
    }

    /// Takes the body of an UPGRADE message, and changes `keys` if it ends a part. After an error
    /// the circuit must be destroyed.
    pub(crate) fn receive(&mut self, piece: &[u8], keys: &mut HopKeys) -> Result<(), Violation> {
        let total = match self.awaited {
            // Each part replies to the one before, so none can be honest until ours has gone.
            _ if self.unsent.is_some() => return Err(UNSOLICITED),
            AwaitedPart::Opening { .. } if self.is_interim_hybrid => CIPHERTEXT_LEN + KEY_LEN,
            AwaitedPart::Opening { .. } => KEY_LEN,
            AwaitedPart::Answer { .. } => CIPHERTEXT_LEN,
            AwaitedPart::Switch { .. } => 0,
            AwaitedPart::Nothing => return Err(UNSOLICITED),
        };
        let missing = total - self.received.len();
        if piece.len() > missing || (piece.is_empty() && missing > 0) || self.pieces == MAX_PIECES {
            return Err(Violation::Malformed("part of the post-quantum upgrade"));
        }
        self.received.reserve_exact(missing);
        self.received.extend(piece);
        self.pieces += 1;
        if self.received.len() < total {
            return Ok(());
        }
        self.pieces = 0;
        let part = std::mem::take(&mut self.received);
        self.take_part(&part, keys)
    }

    /// Acts on a whole part, and wipes the ML-KEM secrets that it was encrypted to.
    fn take_part(&mut self, part: &[u8], keys: &mut HopKeys) -> Result<(), Violation> {
        match std::mem::replace(&mut self.awaited, AwaitedPart::Nothing) {
            AwaitedPart::Opening { classical, descriptor_key } => {
                let (ciphertext, fresh_key) = part.split_at(part.len() - KEY_LEN);
                let first = descriptor_key.map(|key| Exchange::decapsulate(&key, ciphertext));
                let first = first.transpose()?;
                let fresh = Exchange::encapsulate(&KemKey::parse(fresh_key)?)?;
                let both = first.iter().chain([&fresh]);
                let final_keys = classical.keys(Purpose::Final, Side::Responder, both);
                *keys = classical.keys(Purpose::Interim, Side::Responder, &first);
                self.unsent =
                    Some(Part::new(fresh.ciphertext, SPARE_ANSWER_CELLS, final_keys.sender));
                self.awaited = AwaitedPart::Switch { next_key: final_keys.receiver };
            }
            AwaitedPart::Answer { classical, first, fresh } => {
                let fresh = Exchange::decapsulate(&fresh, part)?;
                let both = first.as_deref().into_iter().chain([&fresh]);
                let final_keys = classical.keys(Purpose::Final, Side::Initiator, both);
                keys.receiver = final_keys.receiver;
                self.unsent = Some(Part::new(Vec::new(), 0, final_keys.sender));
            }
            AwaitedPart::Switch { next_key } => keys.receiver = next_key,
            AwaitedPart::Nothing => return Err(UNSOLICITED),
        }
        Ok(())
    }

    /// Decides what is sent next, given the message that the streams have `ready`.
    pub(crate) fn turn(&mut self, ready: Option<Command>, rng: &mut impl CryptoRng) -> Turn {
        let Some(part) = &mut self.unsent else {
            return match self.awaited {
                AwaitedPart::Opening { .. } => Turn::Wait,
                AwaitedPart::Answer { .. } if !self.is_interim_hybrid => Turn::Wait,
                _ => Turn::Streams,
            };
        };
        if part.cells_left.is_none() {
            let is_opening = matches!(self.awaited, AwaitedPart::Answer { .. });
            if is_opening && ready.is_none() {
                return Turn::Wait;
            }
            if !is_opening && self.is_interim_hybrid && !ready.is_some_and(needs_final_key) {
                return Turn::Streams;
            }
        }
        let piece = part.cut_piece(rng);
        let sent = self.unsent.take_if(|part| part.cells_left == Some(0));
        Turn::Piece(piece, sent.map(|part| part.next_key))
    }
}

/// Whether a message must wait for the final keys, and so take the next part of the upgrade along.
/// The exceptions only end a stream or change its pace. A stock peer sends each of those as a
/// single cell, so a part ahead of one would stand out.
fn needs_final_key(command: Command) -> bool {
    !matches!(command, Command::End | Command::Sendme | Command::Xoff | Command::Xon)
}

impl Part {
    fn new(bytes: Vec<u8>, spare_cells: usize, next_key: Sender) -> Self {
        Self { bytes, spare_cells, cells_left: None, next_key }
    }

    fn cut_piece(&mut self, rng: &mut impl CryptoRng) -> Vec<u8> {
        let needed = self.bytes.len().div_ceil(MAX_PIECE_LEN).max(1);
        let cells =
            self.cells_left.unwrap_or_else(|| needed + rng.random_range(0..=self.spare_cells));
        self.cells_left = Some(cells - 1);
        self.bytes.drain(..self.bytes.len().div_ceil(cells)).collect()
    }
}

impl ClassicalSecret {
    fn keys<'a>(
        &self,
        purpose: Purpose,
        side: Side,
        exchanges: impl IntoIterator<Item = &'a Exchange>,
    ) -> HopKeys {
        HopKeys::new(Suite::Cgo256, side, &self.derive(purpose, exchanges))
    }
}

#[cfg(test)]
mod tests;
