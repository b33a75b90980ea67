//! The control port (<https://spec.torproject.org/control-spec/index.html>).
//!
//! `connection` drives one controller: `reader` and `syntax` take its bytes apart, `authentication`
//! decides whether it may go on, and `commands` finds what answers it. A command works on the
//! controller's `session`, which leads to the daemon. `events` puts what happens into tor's
//! words, and `subscribers` sends them. `client` is the other end, for our own command line.

mod add_onion;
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
mod reader;
mod reply;
mod session;
mod signals;
mod subscribers;
mod syntax;
#[cfg(test)]
mod tests;

pub(crate) use connection::accept;
pub(crate) use events::{ClientStatus, Event, EventType, Signal};
pub(crate) use files::Files;
pub(crate) use session::{ChangeError, Context, Reconfigure};
pub(crate) use subscribers::{Subscribers, TrafficHistory};
