//! The bridges that take the place of guards (<https://spec.torproject.org/guard-spec/>).
//!
//! A bridge is a first hop that no consensus lists. While bridges are in use nothing else is ever
//! dialled, and the directory comes through them too.

use std::net::SocketAddr;

pub use tearless_channel::link::reach::{BridgeRoute, BridgeTransport};
pub use tearless_dir::MAX_BRIDGES;

/// The bridges that take the place of guards. By default guards are used.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bridges(Option<Vec<BridgeRoute>>);

impl Bridges {
    /// Uses these bridges and no other first hop. There must be from 1 to [`MAX_BRIDGES`]. Of
    /// several at one address, the last counts.
    pub fn only(bridges: impl IntoIterator<Item = BridgeRoute>) -> Self {
        let mut routes: Vec<BridgeRoute> = Vec::new();
        for bridge in bridges {
            routes.retain(|earlier| earlier.address != bridge.address);
            routes.push(bridge);
        }
        Self(Some(routes))
    }

    /// Whether bridges take the place of guards.
    pub fn are_in_use(&self) -> bool {
        self.0.is_some()
    }

    /// Whether there are neither too few nor too many.
    pub fn are_well_formed(&self) -> bool {
        self.0.as_ref().is_none_or(|routes| (1..=MAX_BRIDGES).contains(&routes.len()))
    }

    /// The bridges, if they are in use.
    pub fn routes(&self) -> Option<Vec<BridgeRoute>> {
        self.0.clone()
    }

    /// The bridge in use that has one of `addresses`.
    pub(crate) fn at(&self, addresses: &[SocketAddr]) -> Option<&BridgeRoute> {
        self.0.iter().flatten().find(|route| addresses.contains(&route.address))
    }
}
