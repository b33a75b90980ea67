//! The post-quantum upgrade of a hop that has just had its classical handshake.
//! `docs/spec/post-quantum-upgrade.md` specifies it.
//!
//! ML-KEM fits in neither EXTEND2 nor INTRODUCE1, so it travels inside the new hop. A relay sends a
//! fresh key right behind its reply, and the ciphertext goes right ahead of the initiator's next
//! message. The hop between a client and a service has its own exchange, in `onion`.

mod onion;

use std::sync::Arc;

use zeroize::Zeroizing;

use super::Agreement;
use crate::cipher::{KeyMaterial, Side};
use crate::crypto::{Kdf, Secret};
use crate::kem::{CIPHERTEXT_LEN, KEY_LEN};
use crate::relay::Command;
use crate::{KemKey, KemSecret, Violation};
pub(crate) use onion::{OnionUpgrade, Turn};

const LABEL: &[u8] = b"Tearless pq-upgrade v1";
/// What a cell holds after the fragment's number.
const PIECE_LEN: usize = 489;
/// Where the keys of the classical hop, which is CGO with AES-128, end in the handshake's output.
/// The bytes that follow key nothing else, so the upgrade takes them as the classical secret.
const CLASSICAL_SECRET_AT: usize = 180;

/// Our part in the upgrade that a handshake agreed on.
#[derive(Clone)]
pub enum Upgrade {
    /// Towards a relay. With its ML-KEM onion key, the upgrade also proves who the relay is.
    Initiate(Option<KemKey>),
    /// As a relay, with the ML-KEM onion key that the initiator named, if it named one.
    Respond(Option<Arc<KemSecret>>),
    /// Towards a service, with an encapsulation to its descriptor's key if it still has that key.
    Visit(Option<Arc<Exchange>>),
    /// As a service, with the descriptor's key that the client named, if we still have it.
    Host(Option<Arc<KemSecret>>),
}

/// What a quantum computer can do against a hop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// It can read a recording of the hop.
    Classical,
    /// It can impersonate the responder while the hop is made, but it cannot read a recording.
    Hybrid,
    /// It can neither impersonate the responder nor read a recording.
    Authenticated,
}

/// A relay hop's upgrade that awaits the peer's fragments. Nothing else may come meanwhile.
pub(crate) struct RelayUpgrade {
    role: Role,
    classical: ClassicalSecret,
    received: Vec<u8>,
}

enum Role {
    Initiator { onion_key: Option<KemKey> },
    Responder { fresh: KemSecret, onion_key: Option<Arc<KemSecret>> },
}

/// What the classical handshake contributes.
struct ClassicalSecret {
    sendme_increment: u8,
    /// It is boxed, so that a move leaves no copy that is never wiped.
    secret: Box<Secret<32>>,
}

/// Which keys are derived. The numbers separate their derivations.
#[derive(Clone, Copy)]
enum Purpose {
    Relay = 1,
    /// The keys of a client and a service until their fresh exchange is over.
    Interim = 3,
    /// The keys of a client and a service after their fresh exchange.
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

impl RelayUpgrade {
    /// Starts the upgrade of a relay hop, or returns `None` if the agreement has none.
    pub(crate) fn start(agreement: &Agreement) -> Option<Box<Self>> {
        let role = match agreement.upgrade.clone()? {
            Upgrade::Initiate(onion_key) => Role::Initiator { onion_key },
            Upgrade::Respond(onion_key) => {
                Role::Responder { fresh: KemSecret::generate(), onion_key }
            }
            Upgrade::Visit(_) | Upgrade::Host(_) => return None,
        };
        Some(Box::new(Self {
            role,
            classical: ClassicalSecret::of(agreement),
            received: Vec::new(),
        }))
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
        let mut exchanges = Vec::with_capacity(2);
        let mut ciphertexts = Vec::new();
        let side = match &self.role {
            Role::Initiator { onion_key } => {
                let fresh = KemKey::parse(&self.received)?;
                for key in std::iter::once(&fresh).chain(onion_key) {
                    let exchange = Exchange::encapsulate(key)?;
                    ciphertexts.extend_from_slice(&exchange.ciphertext);
                    exchanges.push(exchange);
                }
                Side::Initiator
            }
            Role::Responder { fresh, onion_key } => {
                let keys = std::iter::once(fresh).chain(onion_key.as_deref());
                for (key, ciphertext) in keys.zip(self.received.chunks(CIPHERTEXT_LEN)) {
                    exchanges.push(Exchange::decapsulate(key, ciphertext)?);
                }
                Side::Responder
            }
        };
        let used_onion_key = exchanges.len() > 1;
        Ok(Upgraded {
            material: self.classical.derive(Purpose::Relay, &exchanges),
            side,
            protection: if used_onion_key { Protection::Authenticated } else { Protection::Hybrid },
            ciphertext: fragments(&ciphertexts),
        })
    }
}

impl Exchange {
    pub(crate) fn encapsulate(key: &KemKey) -> Result<Self, Violation> {
        let (secret, ciphertext) = key.encapsulate()?;
        Ok(Self { key: key.clone(), ciphertext, secret })
    }

    fn decapsulate(pair: &KemSecret, ciphertext: &[u8]) -> Result<Self, Violation> {
        let secret = pair.decapsulate(ciphertext)?;
        Ok(Self { key: pair.public().clone(), ciphertext: ciphertext.to_vec(), secret })
    }
}

impl ClassicalSecret {
    fn of(agreement: &Agreement) -> Self {
        let unused = &agreement.material.0[CLASSICAL_SECRET_AT..];
        Self {
            sendme_increment: agreement.sendme_increment.unwrap_or(0),
            secret: Box::new(Zeroizing::new(std::array::from_fn(|index| unused[index]))),
        }
    }

    /// Mixes the classical secret with those of the exchanges. The input is unambiguous, because
    /// every part has a fixed length and the header says how many there are.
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
        KeyMaterial(Kdf::new(&parts).take())
    }
}

/// Cuts a key or the ciphertexts into the bodies of messages, each of which starts with its number.
fn fragments(whole: &[u8]) -> Vec<Vec<u8>> {
    (0..).zip(whole.chunks(PIECE_LEN)).map(|(number, piece)| [&[number], piece].concat()).collect()
}

#[cfg(test)]
mod tests;
