//! Reads tor's configuration, and turns it into the settings of `tearless-onion`.
//!
//! An option passes through these modules in turn:
//!
//! 1. `command_line` and `sources` find the files. `text`, `syntax` and `include` turn their bytes
//!    into [`Entry`]s.
//! 2. `settings` looks each key up in `table`, and lays each source over the one before.
//! 3. `config` reads the values with the table's types and defaults, and checks them against each other.
//! 4. `library` gives the result to the library, and `snapshot` and [`controller`] to the control port.
//!
//! Every step goes on after a mistake, so that one [`Report`] lists them all.
//!
//! To add an option, write its row under `table/obeyed/`, and use the field that the row gives. A test
//! then says how to regenerate `docs/reference/options.md`.

pub mod clients;
mod command_line;
mod config;
pub mod controller;
pub mod directories;
#[cfg(test)]
mod fuzz;
mod include;
pub mod key_text;
mod library;
mod listen;
mod listing;
pub mod locate;
mod owned_directory;
mod password;
mod report;
mod row;
pub mod sandbox;
mod setting;
mod settings;
mod snapshot;
mod sources;
mod syntax;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod value;

pub use command_line::{Action, CommandLine};
pub use config::Config;
pub use config::authorized_clients::is_private_service;
pub use config::client_keys::{ClientKeys, StoredKey};
pub use config::control::{Control, SharedFile};
pub use config::directory::Network;
pub use config::log::{Destination, Log};
pub use config::metrics::Metrics;
pub use config::policy::SocksPolicy;
pub use config::relay::Relay;
pub use config::service::{Service, parse_backend};
pub use config::socks::{ClientPort, PortKind};
pub use listen::{Access, Listen};
pub use listing::{Dump, Listing};
pub use owned_directory::OwnedDirectory;
pub use password::HashedPassword;
pub use report::{Report, Severity, quote};
pub use row::Kind;
pub use setting::{Entry, Origin, Setting};
pub use settings::Settings;
pub use snapshot::Snapshot;
pub use sources::Sources;
pub use syntax::unquote;
pub use table::{Options, ServiceOptions};
