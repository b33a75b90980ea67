//! What the control port needs from the rest of the daemon.

use std::sync::{Arc, Weak};

use tearless_onion::Tor;
use tearless_torrc::controller::Change;

use super::bandwidth::TrafficHistory;
use super::reply::{Code, Reply};
use super::subscribers::Subscribers;
use crate::keyring::Keyring;
use crate::listeners::Listeners;
use crate::running_config::{Refusal, RunningConfig};
use crate::services::Services;
use crate::status::Reporter;
use crate::tasks::Tasks;

/// What every controller can read and change.
pub(crate) struct Context {
    pub(crate) tor: Tor,
    pub(crate) config: RunningConfig,
    pub(crate) services: Services,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) subscribers: Subscribers,
    pub(crate) reporter: Reporter,
    pub(crate) tasks: Tasks,
    pub(crate) traffic: TrafficHistory,
    pub(crate) reconfigurer: Weak<dyn Reconfigure>,
}

/// Applies a new configuration. That opens and closes control ports too, so it is the work of the
/// daemon above them.
pub(crate) trait Reconfigure: Send + Sync {
    /// Reads the torrc again, as for SIGHUP. The reason for a refusal has been logged.
    fn reload(&self) -> Result<(), String>;

    /// Changes some options. After an error the old configuration is still in force.
    fn change(&self, change: Change) -> Result<(), ChangeError>;
}

/// Why options were not changed.
pub(crate) enum ChangeError {
    /// The new configuration is wrong, or needs a restart.
    Refused(Refusal),
    /// It could not be applied, as when a port is taken.
    Failed(anyhow::Error),
}

impl Context {
    /// A connection can outlast its daemon while the process exits.
    pub(super) fn reconfigurer(&self) -> Result<Arc<dyn Reconfigure>, Reply> {
        let stopping = || Reply::new(Code::Impossible, "The daemon is stopping");
        self.reconfigurer.upgrade().ok_or_else(stopping)
    }
}
