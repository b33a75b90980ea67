//! The settings of a relay for private networks, which is neither an exit nor a bridge. Start one with
//! [`Tor::start_relay`](crate::Tor::start_relay).

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

pub use tearless_proto::Params;
pub use tearless_relay::RelayError;

/// A relay's settings. Its keys are in the instance's data directory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RelayConfig {
    /// Its name in the consensus: 1 to 19 letters and digits.
    pub nickname: String,
    /// A way to contact its operator, which is published.
    pub contact: Option<String>,
    /// The addresses that it binds.
    pub listen: Vec<SocketAddr>,
    /// The addresses that it publishes, an IPv4 one first. Port 0 stands for the port that was bound.
    pub advertise: Vec<SocketAddr>,
    /// Whether clients may extend circuits to private addresses, and so probe its own network.
    pub extend_to_private_addresses: bool,
    /// The most links that it takes from one IP address.
    pub max_links_per_address: usize,
    /// The most circuits that one IP address may have begun at it.
    pub max_circuits_per_address: usize,
    /// Values that override consensus parameters such as `DoSConnectionEnabled`.
    pub dos_options: Params,
    /// How many bytes of onion services' descriptors it stores.
    pub descriptor_cache_bytes: usize,
}

impl RelayConfig {
    /// The defaults for a relay that binds and publishes `address`.
    pub fn new(nickname: impl Into<String>, address: SocketAddr) -> Self {
        let defaults = tearless_relay::Config::new(nickname, address, PathBuf::new());
        Self {
            nickname: defaults.nickname,
            contact: defaults.contact,
            listen: defaults.listen,
            advertise: defaults.advertise,
            extend_to_private_addresses: defaults.extend_to_private_addresses,
            max_links_per_address: defaults.max_links_per_address,
            max_circuits_per_address: defaults.max_circuits_per_address,
            dos_options: defaults.dos_options,
            descriptor_cache_bytes: defaults.descriptor_cache_bytes,
        }
    }

    /// Says whether a relay could start with these settings and the keys in `data_directory`. It
    /// changes nothing, and opens no port.
    pub fn check(&self, data_directory: &Path) -> Result<(), RelayError> {
        self.clone().in_directory(data_directory.to_owned()).check()
    }

    pub(crate) fn in_directory(self, data_directory: PathBuf) -> tearless_relay::Config {
        tearless_relay::Config {
            nickname: self.nickname,
            contact: self.contact,
            listen: self.listen,
            advertise: self.advertise,
            data_directory,
            extend_to_private_addresses: self.extend_to_private_addresses,
            max_links_per_address: self.max_links_per_address,
            max_circuits_per_address: self.max_circuits_per_address,
            dos_options: self.dos_options,
            descriptor_cache_bytes: self.descriptor_cache_bytes,
            authority: None,
        }
    }
}
