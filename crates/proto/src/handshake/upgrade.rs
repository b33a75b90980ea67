//! The post-quantum upgrade of a hop that has just had its classical handshake.
//! `docs/post-quantum-protocol.md` specifies it.
//!
//! ML-KEM fits in neither EXTEND2 nor INTRODUCE1, so it travels inside the new hop: the responder's
//! fresh key right behind its reply, and the ciphertext right ahead of the initiator's next message.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::{Agreement, Handshake};
use crate::cipher::{KeyMaterial, Side};
use crate::crypto::{Secret, shake};
use crate::kem::{CIPHERTEXT_LEN, KEY_LEN};
use crate::relay::Command;
use crate::{KemKey, KemSecret, Violation};

const LABEL: &[u8] = b"Tearless pq-upgrade v1";
/// What a cell holds after the fragment's number.
const PIECE_LEN: usize = 489;
/// The classical hop is CGO with AES-128, whose keys end here. What follows keys nothing else.
const CLASSICAL_SECRET_AT: usize = 180;

/// Our part in the upgrade that a handshake agreed on. With the relay's ML-KEM onion key, it also
/// proves who the responder is.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Upgrade {
    Initiate(Option<KemKey>),
    Respond(Option<Arc<KemSecret>>),
}

/// What a quantum computer can do against a hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// Read a recording of it.
    Classical,
    /// Impersonate the responder while the hop is made, but read no recording.
    Hybrid,
    /// Neither.
    Authenticated,
}

/// An upgrade that awaits the peer's fragments. The peer may send nothing else meanwhile.
pub(crate) struct Upgrading {
    role: Role,
    context: Context,
    received: Vec<u8>,
}

enum Role {
    Initiator { onion_key: Option<KemKey> },
    Responder { fresh: KemSecret, onion_key: Option<Arc<KemSecret>> },
}

/// What the classical handshake contributes.
struct Context {
    hop_type: u8,
    sendme_increment: u8,
    secret: Secret<32>,
}

/// One encapsulation.
struct Exchange<'a> {
    key: &'a KemKey,
    ciphertext: Vec<u8>,
    secret: Secret<32>,
}

/// A finished upgrade.
pub(crate) struct Upgraded {
    pub(crate) material: KeyMaterial,
    pub(crate) side: Side,
    pub(crate) protection: Protection,
    /// The bodies that an initiator must send under the old keys, before it uses the new.
    pub(crate) ciphertext: Vec<Vec<u8>>,
}

impl Upgrading {
    /// `None` if the agreement has no upgrade.
    pub(crate) fn start(agreement: &Agreement) -> Option<Box<Self>> {
        let role = match agreement.upgrade.clone()? {
            Upgrade::Initiate(onion_key) => Role::Initiator { onion_key },
            Upgrade::Respond(onion_key) => {
                Role::Responder { fresh: KemSecret::generate(), onion_key }
            }
        };
        Some(Box::new(Self { role, context: Context::of(agreement), received: Vec::new() }))
    }

    /// The bodies that a responder must send first. An initiator has none.
    pub(crate) fn key(&self) -> Vec<Vec<u8>> {
        match &self.role {
            Role::Initiator { .. } => Vec::new(),
            Role::Responder { fresh, .. } => fragments(fresh.public().as_bytes()),
        }
    }

    /// Takes the peer's next message. After an error the circuit must be destroyed.
    pub(crate) fn receive(
        &mut self,
        command: Command,
        body: &[u8],
    ) -> Result<Option<Upgraded>, Violation> {
        let (expected, total) = match &self.role {
            Role::Initiator { .. } => (Command::KemKey, KEY_LEN),
            Role::Responder { onion_key: None, .. } => (Command::KemCiphertext, CIPHERTEXT_LEN),
            Role::Responder { .. } => (Command::KemCiphertext, 2 * CIPHERTEXT_LEN),
        };
        if command != expected {
            return Err(Violation::Unsolicited(command));
        }
        let missing = total - self.received.len();
        match body.split_first() {
            Some((&number, piece))
                if usize::from(number) == self.received.len() / PIECE_LEN
                    && piece.len() == missing.min(PIECE_LEN) =>
            {
                self.received.reserve_exact(missing);
                self.received.extend(piece);
            }
            _ => return Err(Violation::Malformed("part of the post-quantum upgrade")),
        }
        if self.received.len() < total { Ok(None) } else { self.finish().map(Some) }
    }

    fn finish(&self) -> Result<Upgraded, Violation> {
        let fresh;
        let (side, exchanges): (_, Result<Vec<_>, Violation>) = match &self.role {
            Role::Initiator { onion_key } => {
                fresh = KemKey::parse(&self.received)?;
                let keys = std::iter::once(&fresh).chain(onion_key);
                (Side::Initiator, keys.map(Exchange::encapsulate).collect())
            }
            Role::Responder { fresh, onion_key } => {
                let pairs = std::iter::once(fresh).chain(onion_key.as_deref());
                let both = pairs.zip(self.received.chunks(CIPHERTEXT_LEN));
                (Side::Responder, both.map(Exchange::decapsulate).collect())
            }
        };
        let exchanges = exchanges?;
        let ours = exchanges.iter().filter(|_| side == Side::Initiator);
        Ok(Upgraded {
            material: self.context.derive(&exchanges),
            side,
            protection: if exchanges.len() == 1 {
                Protection::Hybrid
            } else {
                Protection::Authenticated
            },
            ciphertext: fragments(&ours.map(|it| &it.ciphertext[..]).collect::<Vec<_>>().concat()),
        })
    }
}

impl<'a> Exchange<'a> {
    fn encapsulate(key: &'a KemKey) -> Result<Self, Violation> {
        key.encapsulate().map(|(secret, ciphertext)| Self { key, ciphertext, secret })
    }

    fn decapsulate((pair, ciphertext): (&'a KemSecret, &[u8])) -> Result<Self, Violation> {
        let secret = pair.decapsulate(ciphertext)?;
        Ok(Self { key: pair.public(), ciphertext: ciphertext.to_vec(), secret })
    }
}

impl Context {
    fn of(agreement: &Agreement) -> Self {
        let unused = &agreement.material.0[CLASSICAL_SECRET_AT..];
        Self {
            hop_type: if agreement.handshake == Handshake::HsNtor { 2 } else { 1 },
            sendme_increment: agreement.sendme_increment.unwrap_or(0),
            secret: Zeroizing::new(std::array::from_fn(|index| unused[index])),
        }
    }

    /// Every part has a fixed length, and the header says how many there are.
    fn derive(&self, exchanges: &[Exchange<'_>]) -> KeyMaterial {
        let header = [self.hop_type, self.sendme_increment, exchanges.len() as u8];
        let mut parts = vec![LABEL, &header, &self.secret[..]];
        for Exchange { key, ciphertext, secret } in exchanges {
            parts.extend([&secret[..], key.as_bytes(), ciphertext]);
        }
        KeyMaterial(shake(&parts))
    }
}

fn fragments(whole: &[u8]) -> Vec<Vec<u8>> {
    (0..).zip(whole.chunks(PIECE_LEN)).map(|(number, piece)| [&[number], piece].concat()).collect()
}

#[cfg(test)]
mod tests;
