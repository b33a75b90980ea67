//! The post-quantum upgrade of a hop that has just had its classical handshake.
//! `docs/post-quantum-protocol.md` specifies it.
//!
//! ML-KEM fits in neither EXTEND2 nor INTRODUCE1, so it travels inside the new hop. A relay sends a
//! fresh key right behind its reply, and the ciphertext goes right ahead of the initiator's next
//! message. The hop between a client and a service has its own exchange, in `onion`.

mod onion;

use std::sync::Arc;

use zeroize::Zeroizing;

use super::Agreement;
use crate::cipher::{KeyMaterial, Side};
use crate::crypto::{Secret, shake};
use crate::kem::{CIPHERTEXT_LEN, KEY_LEN};
use crate::relay::Command;
use crate::{KemKey, KemSecret, Violation};
pub(crate) use onion::{OnionUpgrade, Turn};

const LABEL: &[u8] = b"Tearless pq-upgrade v1";
/// What a cell holds after the fragment's number.
const PIECE_LEN: usize = 489;
/// The classical hop is CGO with AES-128, whose keys end here. What follows keys nothing else.
const CLASSICAL_SECRET_AT: usize = 180;

/// Our part in the upgrade that a handshake agreed on.
#[derive(Clone)]
pub enum Upgrade {
    /// Towards a relay. With its ML-KEM onion key, the upgrade also proves who the relay is.
    Initiate(Option<KemKey>),
    /// As that relay.
    Respond(Option<Arc<KemSecret>>),
    /// Towards a service, with an encapsulation to its descriptor's key if it still has that key.
    Visit(Option<Arc<Exchange>>),
    /// As that service.
    Host(Option<Arc<KemSecret>>),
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

/// A relay hop's upgrade that awaits the peer's fragments. Nothing else may come meanwhile.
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
    sendme_increment: u8,
    /// Boxed, so that moving the context leaves no copy that is never wiped.
    secret: Box<Secret<32>>,
}

/// Which keys are derived. The numbers separate their derivations.
#[derive(Clone, Copy)]
enum Purpose {
    Relay = 1,
    /// Those of a client and a service, until the fresh exchange is over.
    Interim = 3,
    /// Theirs from then on.
    Final = 4,
}

/// One encapsulation, with its secret.
pub struct Exchange {
    key: KemKey,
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
    /// `None` if the agreement has no such upgrade.
    pub(crate) fn start(agreement: &Agreement) -> Option<Box<Self>> {
        let role = match agreement.upgrade.clone()? {
            Upgrade::Initiate(onion_key) => Role::Initiator { onion_key },
            Upgrade::Respond(onion_key) => {
                Role::Responder { fresh: KemSecret::generate(), onion_key }
            }
            Upgrade::Visit(_) | Upgrade::Host(_) => return None,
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
        let (side, exchanges): (_, Result<Vec<_>, Violation>) = match &self.role {
            Role::Initiator { onion_key } => {
                let fresh = KemKey::parse(&self.received)?;
                let keys = std::iter::once(&fresh).chain(onion_key);
                (Side::Initiator, keys.map(Exchange::encapsulate).collect())
            }
            Role::Responder { fresh, onion_key } => {
                let pairs = std::iter::once(fresh).chain(onion_key.as_deref());
                let both = pairs.zip(self.received.chunks(CIPHERTEXT_LEN));
                (
                    Side::Responder,
                    both.map(|(pair, part)| Exchange::decapsulate(pair, part)).collect(),
                )
            }
        };
        let exchanges = exchanges?;
        let ours = exchanges.iter().filter(|_| side == Side::Initiator);
        Ok(Upgraded {
            material: self.context.derive(Purpose::Relay, &exchanges),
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

impl Exchange {
    pub(crate) fn encapsulate(key: &KemKey) -> Result<Self, Violation> {
        key.encapsulate().map(|(secret, ciphertext)| Self { key: key.clone(), ciphertext, secret })
    }

    fn decapsulate(pair: &KemSecret, ciphertext: &[u8]) -> Result<Self, Violation> {
        let secret = pair.decapsulate(ciphertext)?;
        Ok(Self { key: pair.public().clone(), ciphertext: ciphertext.to_vec(), secret })
    }
}

impl Context {
    fn of(agreement: &Agreement) -> Self {
        let unused = &agreement.material.0[CLASSICAL_SECRET_AT..];
        Self {
            sendme_increment: agreement.sendme_increment.unwrap_or(0),
            secret: Box::new(Zeroizing::new(std::array::from_fn(|index| unused[index]))),
        }
    }

    /// Every part has a fixed length, and the header says how many there are.
    fn derive<'a>(
        &self,
        purpose: Purpose,
        exchanges: impl IntoIterator<Item = &'a Exchange>,
    ) -> KeyMaterial {
        let exchanges: Vec<_> = exchanges.into_iter().collect();
        let header = [purpose as u8, self.sendme_increment, exchanges.len() as u8];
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
