//! What a cluster needs of its store: two atomic operations (`docs/spec/cluster.md`).
//!
//! The store is trusted with nothing. Names are keyed hashes, and records are sealed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

/// Names a table or a set in the store.
pub type StoreName = [u8; 16];

/// The most machines in a cluster.
pub const MAX_MEMBERS: usize = 64;
/// No member's record is longer.
pub const MAX_RECORD_LEN: usize = 32 * 1024;

/// A server that the machines of a cluster share. Each method is one atomic operation, which must
/// not be repeated when its answer is lost. Any future may be dropped before it ends.
///
/// Each answer names the store's *incarnation*: bytes that differ after anything that may have lost
/// an acknowledged write, such as a restart, a failover or a flush. They are the same for all who
/// name the same `table`.
pub trait Store: Send + Sync {
    /// Keeps `record` in `table` for `lifetime`, in place of `member`'s last one, and lists the
    /// table. A new member is refused if the table has [`MAX_MEMBERS`] already.
    fn exchange(
        &self,
        table: StoreName,
        member: [u8; 8],
        record: Vec<u8>,
        lifetime: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>>;

    /// Adds `item` to `set`. If there is no such set, it is made with the lifetime `create`; without
    /// that, nothing is written.
    fn add(
        &self,
        table: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>>;
}

/// The answer to [`Store::exchange`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchanged {
    /// The store's incarnation.
    pub incarnation: Vec<u8>,
    /// The records whose lifetime is not over, in any order.
    pub records: Vec<Vec<u8>>,
}

/// The answer to [`Store::add`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Added {
    /// The store's incarnation.
    pub incarnation: Vec<u8>,
    /// Whether this operation put the item there.
    pub is_new: bool,
    /// The items in the set now, which is 0 if there is no such set.
    pub len: u64,
}

/// Why the store gave no answer, for the operator. It holds no password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StoreFailure(pub String);

/// The cluster that a service is a member of. Two are equal if they share one [`Store`] value.
#[derive(Clone)]
pub struct Cluster(pub Arc<dyn Store>);

impl PartialEq for Cluster {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}
