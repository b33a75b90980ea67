//! The protocol core against honest and hostile peers, in memory.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

mod authentication;
mod building;
mod certified;
mod descriptors;
mod known_answers;
mod likeness;
mod link;
mod parsers;
mod peers;
mod proof_of_work;
mod relaying;
mod rendezvous;
mod shapes;
mod streams;
mod tagging;
mod tor_fixes;
mod upgrading;
