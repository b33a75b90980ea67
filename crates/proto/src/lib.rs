//! Tor's protocols as state machines: cells, link and circuit handshakes, hop ciphers, flow
//! control, and the messages and descriptors of onion services.
//!
//! Nothing here does I/O. Time and randomness are arguments, so tests run in virtual time.

pub mod cell;
pub mod certified;
pub mod cipher;
pub mod circuit;
mod command;
mod crypto;
pub mod document;
pub mod flow;
#[cfg(test)]
mod fuzz;
pub mod handshake;
mod kem;
pub mod link;
pub mod onion;
pub mod relay;
mod target;
mod violation;

pub use crypto::X25519Secret;
pub use document::Params;
pub use kem::{KemKey, KemSecret};
pub use target::{Capabilities, LinkSpecifiers, RelayIdentity, Target};
pub use violation::Violation;
