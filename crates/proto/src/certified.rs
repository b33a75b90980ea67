//! The chain from a pinned authority to each relay's ML-KEM onion key, with no classical link in
//! it. `docs/spec/post-quantum-keys.md` specifies it.
//!
//! A value of these types has been verified, or was signed here. The caller must check that it is
//! still valid at the present time.

mod certificate;
#[cfg(test)]
pub(crate) mod fuzz;
mod list;
mod signature;

pub use certificate::RelayCertificate;
pub use list::KeyList;
pub use signature::{MlDsaId, MlDsaSecret};
