//! Tearless against unmodified tor, on private networks of its relays and of ours.
//!
//! Most know a daemon only as its users do: by torrc, SOCKS, files and log. Run them with
//! `cargo xtask test`, which finds tor; `docs/development/testing.md` says how to look into a failure.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

mod applications;
mod back_pressure;
mod bridges;
mod capped;
mod choosing;
mod ciphers;
mod control;
mod controllers;
mod crowding;
mod entrances;
mod exits;
mod failover;
mod forgeries;
mod harness;
mod introduction_limits;
mod lab;
mod library;
mod likeness;
mod listeners;
mod measuring;
mod migration;
mod mixed_network;
mod operating;
mod our_network;
mod passes;
mod post_quantum;
mod proof_of_work;
mod publishing;
mod punishments;
mod reaching;
mod refusals;
mod restarts;
mod returning;
mod rotation;
mod scarcity;
mod stalls;
mod transfers;
