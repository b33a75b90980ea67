//! Starts the roles that the configuration asks for.

use crate::config::Config;

/// Runs until shutdown. The logs are open and the data directory is locked.
pub(crate) fn run(_config: Config) -> anyhow::Result<()> {
    anyhow::bail!("this build can check a configuration but cannot run one")
}
