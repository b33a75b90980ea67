//! What one controller has established. It ends with the connection, however that ends
//! (<https://spec.torproject.org/control-spec/commands.html#takeownership>).

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::authentication::{Authentication, Credentials};
use super::context::Context;
use super::descriptors::Transfers;
use super::onion_pass::PassIssuers;
use super::subscribers::Subscription;
use crate::services::Owner;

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
        self.context.services.remove(|hosted| hosted.owner == self.owner);
        if self.owns_daemon {
            self.context.tasks.finish("Owning controller connection has closed");
        }
    }
}
