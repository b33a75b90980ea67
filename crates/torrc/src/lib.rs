//! Reads tor's configuration: its syntax, and the table of options.

#![allow(missing_docs)]

mod command_line;
mod config;
pub mod controller;
pub mod directories;
mod encoding;
#[cfg(test)]
mod fuzz;
mod include;
pub mod locate;
mod names;
mod password;
mod report;
pub mod save;
mod settings;
mod snapshot;
mod sources;
mod syntax;

pub use command_line::CommandLine;
pub use config::authorized_clients::holds_a_stray_key;
pub use config::bandwidth::Bandwidth;
pub use config::client_keys::{ClientKeys, StoredKey};
pub use config::control::{Control, SharedFile};
pub use config::directory::{Authority, DirServer, Network};
pub use config::listen::{Access, Listen};
pub use config::log::{Destination, Log};
pub use config::metrics::Metrics;
pub use config::relay::Relay;
pub use config::service::{Service, ServiceOptions, ServicePort, Target};
pub use config::socks::{Isolation, SocksPort};
pub use config::socks_policy::SocksPolicy;
pub use config::{Config, Options, key_text};
use encoding::normalise;
pub use names::Kind;
pub use password::HashedPassword;
pub use report::{Origin, Report, Severity, quote};
pub use settings::{Setting, Settings};
pub use snapshot::Snapshot;
pub use sources::Sources;
use sources::{entries, expand_home};
use syntax::{CURLY_QUOTES, needs_quotes};
pub use syntax::{Entry, unquote};
