//! Whole networks of our relays, clients and services, in memory and in virtual time.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

mod attacks;
mod auditing;
mod bootstrap;
mod capped;
mod choosing;
mod controlling;
mod delegating;
mod dormancy;
mod fetching;
mod first_hops;
mod fleet;
mod floods;
mod impostor;
mod issuing;
mod latency;
mod likeness;
mod live_options;
mod machine;
mod members;
mod panics;
mod queues;
mod reconfiguring;
mod recovery;
mod requests;
mod shortcuts;
mod simulation;
mod starting_relay;
mod strict;
mod tap_key;
mod tor_fixes;
mod traces;
mod upgrade;
mod vanguards;
mod visits;
mod week;
mod world;
