//! The control port (<https://spec.torproject.org/control-spec/index.html>).
//!
//! `connection` drives one controller: `reader` and `syntax` take its bytes apart, `authentication`
//! decides whether it may go on, and `commands` finds what answers it. A command works on the
//! controller's `session`, which leads to the daemon. `announcer` and `events` put what
//! happens into tor's words, and `subscribers` sends them. `client` is the other end, for our own command line.

mod add_onion;
mod addresses;
mod announcer;
mod authentication;
mod circuits;
pub(crate) mod client;
mod client_keys;
mod commands;
mod configuration;
mod connection;
mod descriptors;
mod events;
mod files;
#[cfg(test)]
mod fuzz;
mod info;
mod onion_pass;
mod paths;
mod reader;
mod relays;
mod reply;
mod session;
mod signals;
mod status;
mod streams;
mod subscribers;
mod syntax;
#[cfg(test)]
mod tests;

pub(crate) use addresses::announce as announce_mapping;
pub(crate) use announcer::{Announcer, report_circuit_traffic};
pub(crate) use connection::{accept, serve_owner};
pub(crate) use events::{Event, Signal};
pub(crate) use files::Files;
pub(crate) use session::{ChangeError, Context, Reconfigure};
pub(crate) use streams::{announce_traffic, announce_warning, follow as follow_streams};
pub(crate) use subscribers::{Subscribers, TrafficHistory};
