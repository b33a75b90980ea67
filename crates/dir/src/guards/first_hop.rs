//! The first hop of a path, which is a guard or a bridge
//! (<https://spec.torproject.org/guard-spec/guard-selection/index.html>).

use std::net::IpAddr;

use tearless_proto::{RelayIdentity, Target};
use tor_linkspec::HasAddrs;
use tor_netdir::Relay;

use crate::view::View;

/// A first hop, with what the rest of its path must keep clear of.
pub(crate) struct FirstHop<'a> {
    /// How it is reached. A bridge has the address of its line.
    pub(crate) target: Target,
    /// Its entry in the consensus. A bridge seldom has one.
    pub(crate) listed: Option<Relay<'a>>,
    /// Every address at which it is known.
    pub(crate) addresses: Vec<IpAddr>,
}

impl<'a> FirstHop<'a> {
    pub(super) fn of_guard(view: &View, guard: Relay<'a>) -> Self {
        let target = view.target(&guard);
        let addresses = guard.addrs().map(|address| address.ip()).collect();
        Self { target, listed: Some(guard), addresses }
    }

    pub(crate) fn identity(&self) -> &RelayIdentity {
        self.target.identity()
    }
}
