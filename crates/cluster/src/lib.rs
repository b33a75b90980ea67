//! The stores through which the machines of a cluster meet: a Valkey or Redis server, and one in
//! memory for virtual time. The protocol above them is in `tearless-service`
//! (`docs/spec/cluster.md`).

mod memory;
mod server;
#[cfg(test)]
mod tests;
mod url;

pub use memory::{MemoryConnection, MemoryStore, Snapshot};
pub use server::{Dialler, Range, ServerStore};
pub use url::{StoreUrl, UrlError};
