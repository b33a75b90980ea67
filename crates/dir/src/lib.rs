//! The network as we know it: the verified directory and its cache, guards, vanguards, paths and
//! the hash ring. It touches files but no sockets; `tearless-circuits` fetches what it asks for.
//!
//! Document formats, weights and the guard algorithm come from Arti's crates.

mod authorities;
mod download;
mod guards;
pub mod key_file;
mod path;
mod state_file;
mod vanguards;
mod view;
mod weights;

pub use authorities::{Authorities, directory_server};
pub use download::{Directory, DirectoryError, DirectoryUse, Request};
pub use guards::{CircuitOutcome, GuardAttempt, GuardCandidates, Guards};
pub use path::{ExitNeed, Path, PathError, PathRules, Paths, Purpose, SpareRules};
pub use state_file::GuardsError;
pub use view::{AddressFamilies, Certificate, Documents, View, is_internal};
