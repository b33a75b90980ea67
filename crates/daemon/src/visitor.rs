//! What a torrc means for a client that runs beside the daemon, as `tearless probe` does.

use std::path::Path;

use anyhow::{Context, ensure};
use tearless_proto::onion::ClientKey;
use tor_hscrypto::pk::HsId;

use crate::roles;
use tearless_torrc::Config;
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
        let (config, notes) = locate::read(torrc, defaults, |settings, report| {
            // Only the daemon's user can read the services' directories.
            settings.forget("HiddenServiceDir");
            (Config::interpret(settings, report), report.notes().to_vec())
        })?;
        let config = config.context("the configuration has mistakes")?;
        ensure!(!config.options.disable_network, "the configuration has DisableNetwork 1");
        let keys = config.client_keys.keys.iter();
        let notes = notes.into_iter().map(|(_, text)| text);
        Ok(Self {
            network: tearless_circuits::Config {
                directory_cache: false,
                single_onion: false,
                ..roles::network(&config)
            },
            client: roles::client(&config),
            keys: keys.map(|key| (key.address, ClientKey::from_bytes(&key.secret))).collect(),
            key_warnings: notes.filter(|text| text.contains("ClientOnionAuthDir")).collect(),
        })
    }
}
