//! What commands work on: the parts of the daemon that all controllers share, and what one controller
//! has established. The latter ends with its connection, however that ends
//! (<https://spec.torproject.org/control-spec/commands.html#takeownership>).

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use tearless_onion::Tor;
use tearless_torrc::controller::Change;

use super::authentication::{Authentication, Credentials};
use super::descriptors::Transfers;
use super::onion_pass::PassIssuers;
use super::reply::{Code, Reply};
use super::subscribers::{Subscribers, Subscription, TrafficHistory};
use crate::keyring::Keyring;
use crate::listeners::Listeners;
use crate::running_config::{Refusal, RunningConfig};
use crate::services::{Owner, Services};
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

    /// Takes `torrc` in place of the file's text, by the same rules.
    fn load(&self, torrc: &str) -> Result<(), ChangeError>;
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

/// What the connections to one listener share.
pub(super) struct Server {
    pub(super) context: Arc<Context>,
    pub(super) issuers: Arc<dyn PassIssuers>,
    /// A connection keeps those that it came under, so that a stranger who waits on an exposed port
    /// gains nothing when a reload removes that port and its password.
    pub(super) credentials: Credentials,
}

/// What follows a reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    Continue,
    Close,
    ShutDown,
    Halt,
}

pub(super) struct Session<'a> {
    pub(super) context: &'a Context,
    pub(super) issuers: &'a dyn PassIssuers,
    pub(super) credentials: &'a Credentials,
    pub(super) subscription: &'a Subscription,
    pub(super) authentication: Authentication,
    pub(super) transfers: Transfers,
    /// Marks the services that end with this session.
    pub(super) owner: Owner,
    /// Whether the daemon ends with it too.
    pub(super) owns_daemon: bool,
    /// What is to follow the reply to the current command.
    pub(super) then: Then,
}

impl Server {
    pub(super) fn new(context: Arc<Context>, credentials: Credentials) -> Self {
        Self { issuers: Arc::new(context.services.clone()), context, credentials }
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(server: &'a Server, subscription: &'a Subscription) -> Self {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        Self {
            context: &server.context,
            issuers: &*server.issuers,
            credentials: &server.credentials,
            subscription,
            authentication: Authentication::default(),
            transfers: Transfers::default(),
            owner: Owner::Controller(SESSIONS.fetch_add(1, Ordering::Relaxed)),
            owns_daemon: false,
            then: Then::Continue,
        }
    }

    pub(super) fn is_authenticated(&self) -> bool {
        self.authentication.is_done
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.context.subscribers.set(self.subscription, Vec::new());
        let why = "its controller has disconnected, and had not added it with Flags=Detach";
        self.context.services.remove(why, |hosted| hosted.owner == self.owner);
        if self.owns_daemon {
            self.context.tasks.finish("Owning controller connection has closed");
        }
    }
}
