//! Limits how many circuits of each kind are being built at once. The others wait in line.

use tearless_channel::Role;
use tokio::sync::{Semaphore, SemaphorePermit};

/// As in tor. A page full of addresses must not be able to have us draw any number of paths at once.
const MAX_CLIENT_BUILDS: usize = 32;
/// Of introduction circuits, and as many for uploads. One service never needs more. Hundreds that
/// start together would queue at the guard until every hop timed out, and none would be published.
const MAX_SERVICE_BUILDS: usize = 64;

pub(super) struct Turns {
    clients: Semaphore,
    /// These have a line of their own, because an upload is of no use without them.
    introductions: Semaphore,
    uploads: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self {
            clients: Semaphore::new(MAX_CLIENT_BUILDS),
            introductions: Semaphore::new(MAX_SERVICE_BUILDS),
            uploads: Semaphore::new(MAX_SERVICE_BUILDS),
        }
    }
}

impl Turns {
    /// Waits for a turn, if circuits of this role take turns.
    pub(super) async fn take(&self, role: Role) -> Option<SemaphorePermit<'_>> {
        let line = match role {
            Role::ServiceIntroduction => &self.introductions,
            Role::ServiceDirectory => &self.uploads,
            _ if role.is_a_clients() => &self.clients,
            _ => return None,
        };
        line.acquire().await.ok()
    }
}
