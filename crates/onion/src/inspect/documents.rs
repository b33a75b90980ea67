//! What an instance knows of single relays and services
//! (<https://spec.torproject.org/control-spec/commands.html#getinfo>).

use std::sync::Arc;

use tearless_channel::events::Transfer;
use tearless_dir::Directory;
use tearless_host::off_reactor;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::Blinded;
use tor_hscrypto::pk::HsId;

use super::Inspector;

impl Inspector {
    /// The nickname of a listed relay, or of a bridge whose descriptor has come.
    pub fn nickname(&self, relay: &RelayIdentity) -> Option<String> {
        let view = self.network.directory().usable_view();
        let listed = view.and_then(|view| Some(view.nickname(relay)?.to_owned()));
        listed.or_else(|| {
            let mut bridges = self.bridges().into_iter();
            Some(bridges.find(|bridge| bridge.relay.rsa == relay.rsa)?.nickname)
        })
    }

    /// A bridge or else a listed relay with this nickname. Anyone can take any nickname.
    pub fn relay_named(&self, nickname: &str) -> Option<RelayIdentity> {
        let mut bridges = self.bridges().into_iter();
        match bridges.find(|bridge| bridge.nickname.eq_ignore_ascii_case(nickname)) {
            Some(bridge) => Some(bridge.relay),
            None => self.network.directory().usable_view()?.relay_named(nickname),
        }
    }

    /// The text of the cached microdescriptor with this SHA-256 digest.
    pub fn microdescriptor(&self, digest: [u8; 32]) -> Option<String> {
        let cache = &self.network.config().cache_directory;
        off_reactor(|| Directory::cached_microdescriptor(cache, digest))
    }

    /// The text of the descriptor that the client holds of a service, unless it is fetching another.
    /// Those of services that a site has only embedded are not shown.
    pub fn cached_descriptor(&self, address: HsId) -> Option<Arc<str>> {
        self.client.cached_descriptor(address)
    }

    /// The place on the hash ring of the directory that takes part in `transfer`.
    pub fn ring_index(&self, transfer: &Transfer) -> Option<[u8; 32]> {
        let view = self.network.directory().usable_view()?;
        let address = transfer.address?;
        let period = view.publication_periods().into_iter().find(|&period| {
            Blinded::new(address, period).is_some_and(|blinded| blinded.id == transfer.blinded_id)
        })?;
        view.ring_index(&transfer.directory, period)
    }
}
