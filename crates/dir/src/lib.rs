//! The network as we know it: the verified directory and its cache, guards, vanguards, paths and
//! the hash ring. It touches files but no sockets; `tearless-circuits` fetches what it asks for.
//!
//! Document formats, weights and the guard algorithm come from Arti's crates.

mod authorities;
mod download;
mod geoip;
mod guards;
pub mod key_file;
mod path;
mod relay_set;
mod rules;
mod state_file;
mod vanguards;
mod view;
mod weights;

pub use authorities::{Authorities, directory_server};
pub use download::{Directory, DirectoryError, DirectoryUse, Request};
pub use geoip::GeoIpFiles;
pub use guards::{
    BridgeDescriptor, BridgeDescriptorError, BridgeLine, BridgeStatus, CircuitOutcome,
    GuardAttempt, GuardCandidates, GuardChange, GuardInfo, GuardLimits, GuardRules, GuardState,
    Guards, MAX_BRIDGES,
};
pub use path::{ExitNeed, Path, PathError, Paths, Purpose, SpareRules};
pub use relay_set::{RelayFacts, RelaySet, RelaySetError};
pub use rules::{PathRules, RelayRules};
pub use state_file::GuardsError;
pub use vanguards::VanguardChange;
pub use view::{AddressFamilies, Certificate, Documents, View, is_internal};
