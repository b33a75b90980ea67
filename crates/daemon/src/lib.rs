//! The daemon: what turns a torrc into a running [`tearless_onion::Tor`], and lets other programs
//! use and watch it.
//!
//! Each module uses only those after it in this list. `process` starts and ends the program, and
//! `daemon` applies each configuration. `dispatch` passes on the library's events, and `notices`
//! logs some of them. `applications`,
//! `control`, `command`, `metrics`, `status` and `grant` answer on the daemon's sockets.
//! `drain` lets visitors finish before an exit.
//! `services`, `keyring` and `running_config` hold what a reload or a controller can change.

mod applications;
pub mod command;
mod control;
mod daemon;
mod dispatch;
mod drain;
mod grant;
mod keyring;
mod listeners;
mod logging;
mod metrics;
mod notices;
mod process;
mod running_config;
mod services;
mod socket;
pub mod status;
mod supervisor;
mod tasks;

pub use control::client::Controller;
pub use daemon::Handle;
pub use grant::{Grant, Granted, parse_circuit};
pub use process::{start, start_embedded};

/// The release of tor whose protocol and options we follow, by which tools pick features, and then
/// our own. stem allows no space inside the brackets.
pub const VERSION: &str = concat!("0.4.9.11 (Tearless-", env!("CARGO_PKG_VERSION"), ")");
