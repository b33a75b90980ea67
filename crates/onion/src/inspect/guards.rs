//! The first hops of an instance: its guards, or its bridges
//! (<https://spec.torproject.org/guard-spec/>).

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use tearless_dir::{BridgeStatus, GuardInfo};
use tearless_proto::RelayIdentity;

use super::Inspector;

/// A bridge whose descriptor is known. A bridge is of use only while all this stays secret.
#[derive(Clone)]
#[non_exhaustive]
pub struct BridgeInfo {
    /// Its keys.
    pub relay: RelayIdentity,
    /// The name that it gives itself.
    pub nickname: String,
    /// The address at which it is configured.
    pub address: SocketAddr,
    /// When its descriptor was made.
    pub published: SystemTime,
    /// The bytes per second that it claims to carry.
    pub bandwidth: u64,
    /// The SHA-1 digest of the signed part of its descriptor.
    pub digest: [u8; 20],
    /// The text of its descriptor.
    pub descriptor: Arc<str>,
}

impl BridgeInfo {
    fn of(bridge: BridgeStatus) -> Option<Self> {
        let descriptor = bridge.descriptor?;
        Some(Self {
            relay: descriptor.identity,
            nickname: descriptor.nickname.clone(),
            address: bridge.address,
            published: descriptor.published,
            bandwidth: descriptor.bandwidth,
            digest: descriptor.digest,
            descriptor: descriptor.text.clone(),
        })
    }
}

impl Inspector {
    /// The sample from which its guards are taken, in the order in which it was drawn. With bridges
    /// in use, these are the bridges whose identities are known, in the order of preference.
    pub fn guards(&self) -> Vec<GuardInfo> {
        self.network.guard_list()
    }

    /// The bridges in use whose descriptors are known.
    pub fn bridges(&self) -> Vec<BridgeInfo> {
        self.network.bridges().into_iter().flatten().filter_map(BridgeInfo::of).collect()
    }

    /// Forgets that sample and draws another, or draws a new order of the bridges. Open circuits
    /// stay. Every new guard is one more chance of a hostile one, so this is for tests and research.
    pub fn drop_guards(&self) {
        self.network.drop_guards();
    }
}
