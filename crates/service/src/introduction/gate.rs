//! A point's keys and replay set: a request earns one rendezvous at most (rend-spec-v3, section 3.3).
//!
//! An introduction point that could replay a request could make the service build circuits at
//! will, and watch where the traffic shows up. A request is recorded when its circuit is launched,
//! so a flood that is not served fills nothing here, and wears out no introduction point.

use std::collections::HashSet;
use std::sync::Mutex;

use tearless_host::lock;
use tearless_proto::X25519Secret;
use tearless_proto::onion::{RequestId, ServiceCapabilities};

use super::kept::Kept;

/// The keys of one introduction point, and every request through it that has been served.
pub(crate) struct Gate {
    pub(crate) auth_key: [u8; 32],
    pub(crate) encryption_key: X25519Secret,
    /// What the descriptors that list the point offer.
    pub(crate) offer: ServiceCapabilities,
    /// Never trimmed: the point is replaced, with its keys, before this grows large.
    served: Mutex<HashSet<RequestId>>,
    file: Mutex<Keeping>,
}

/// Whether a point could come back after a restart.
#[derive(Default)]
enum Keeping {
    #[default]
    No,
    In(Kept),
    /// It serves nobody any more.
    Shut,
}

impl Gate {
    pub(crate) fn new(
        auth_key: [u8; 32],
        encryption_key: X25519Secret,
        offer: ServiceCapabilities,
    ) -> Self {
        Self { auth_key, encryption_key, offer, served: Mutex::default(), file: Mutex::default() }
    }

    /// From now on, adds served requests to `file`, which has these already.
    pub(crate) fn keep(&self, file: Kept, served: Vec<RequestId>) {
        lock(&self.served).extend(served);
        *lock(&self.file) = Keeping::In(file);
    }

    /// Returns whether `request` may be served: no restart will then accept it again.
    pub(crate) fn commit(&self, request: RequestId) -> bool {
        let mut keeping = lock(&self.file);
        if let Keeping::In(file) = &mut *keeping
            && let Err(error) = file.record(request)
        {
            tracing::warn!(
                "Cannot record a request to an introduction point: {error}. Check /dev/shm, and that \
                 no other daemon uses this HiddenServiceDir."
            );
            // The point may go on from memory only if nobody else has it, or ever will.
            *keeping = if file.delete().is_ok() { Keeping::No } else { Keeping::Shut };
        }
        !matches!(*keeping, Keeping::Shut)
    }

    pub(crate) fn is_shut(&self) -> bool {
        matches!(*lock(&self.file), Keeping::Shut)
    }

    /// Serves no more, and leaves the point for the next run. Waits for the disk.
    pub(crate) fn shut(&self) {
        if let Keeping::In(file) = std::mem::replace(&mut *lock(&self.file), Keeping::Shut) {
            let _then_the_next_run_takes_a_new_point = file.close();
        }
    }

    /// Serves no more, for good.
    pub(crate) fn destroy(&self) {
        if let Keeping::In(file) = std::mem::replace(&mut *lock(&self.file), Keeping::Shut) {
            let _then_it_is_refused_without_its_journal = file.delete();
        }
    }

    /// How many requests have been served.
    pub(crate) fn count(&self) -> usize {
        lock(&self.served).len()
    }

    pub(crate) fn has_served(&self, request: &RequestId) -> bool {
        lock(&self.served).contains(request)
    }

    /// Returns whether the request is new.
    pub(crate) fn record(&self, request: RequestId) -> bool {
        lock(&self.served).insert(request)
    }
}
