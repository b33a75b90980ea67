//! The daemon: reads tor's command line and torrc, takes its directories, and starts the roles.

mod control;
mod current;
mod daemon;
mod data_directory;
mod grant;
mod heap;
mod listen;
mod logging;
mod metrics;
mod pid_file;
mod roles;
mod run;
mod startup;
pub mod status;
mod visitor;

pub use control::client::Controller;
pub use grant::{Grant, parse_circuit};
pub use run::Handle;
pub use startup::{start, start_with};
pub use tearless_torrc::holds_a_stray_key;
pub use tearless_torrc::key_text::{self, parse_address};
pub use tearless_torrc::locate::{WalletPlace, data_directory, granting_sockets, has_control_port};
pub use visitor::Visitor;

/// The release of tor whose protocol and options we follow, by which tools pick features, and then
/// our own. stem allows no space inside the brackets.
pub const VERSION: &str = concat!("0.4.9.11 (Tearless-", env!("CARGO_PKG_VERSION"), ")");
