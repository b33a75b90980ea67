//! What a torrc means for a client that runs beside the daemon, as `tearless probe` does.

use std::path::Path;

use tearless_proto::onion::ClientKey;
use tor_hscrypto::pk::HsId;

use crate::roles;
use tearless_torrc::locate;

/// The settings that the daemon's own client would have.
pub struct Visitor {
    /// Its directories are the daemon's, and must be replaced.
    pub network: tearless_circuits::Config,
    /// The client's options.
    pub client: tearless_client::Config,
    /// From `ClientOnionAuthDir`.
    pub keys: Vec<(HsId, ClientKey)>,
    /// What was wrong with that directory.
    pub key_warnings: Vec<String>,
}

impl Visitor {
    /// From the files that `-f` and `--defaults-torrc` name. An option that the daemon refuses, such
    /// as `UseBridges`, is refused here too.
    pub fn read(torrc: Option<&Path>, defaults: Option<&Path>) -> anyhow::Result<Self> {
        let locate::Visitor { config, keys, key_warnings } =
            locate::Visitor::read(torrc, defaults)?;
        Ok(Self {
            network: roles::network_of(&config),
            client: roles::client_of(&config),
            keys,
            key_warnings,
        })
    }
}
