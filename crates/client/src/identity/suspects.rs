//! Which of a service's introduction points have failed lately.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::lock;
use tearless_proto::onion::IntroductionPoint;
use tokio::time::Instant;

/// How long an introduction point that failed is tried last.
const SUSPICION: Duration = Duration::from_secs(120);

/// A clone shares the same notes. They are apart from the service's record, so that an attempt
/// which is under way can end while another visit fetches the descriptor.
#[derive(Clone, Default)]
pub(crate) struct Suspects(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    /// By authentication key.
    failures: HashMap<[u8; 32], Instant>,
    has_worked: bool,
}

impl Suspects {
    pub(crate) fn contains(&self, point: &IntroductionPoint) -> bool {
        lock(&self.0).failures.get(&point.auth_key).is_some_and(|at| at.elapsed() < SUSPICION)
    }

    pub(crate) fn note_attempt(&self, auth_key: &[u8; 32], worked: bool) {
        let notes = &mut *lock(&self.0);
        notes.failures.retain(|key, at| key != auth_key && at.elapsed() < SUSPICION);
        if worked {
            notes.has_worked = true;
        } else {
            notes.failures.insert(*auth_key, Instant::now());
        }
    }

    /// Whether any introduction point has worked since this was last asked.
    pub(super) fn take_success(&self) -> bool {
        std::mem::take(&mut lock(&self.0).has_worked)
    }
}
