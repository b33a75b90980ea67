//! Benchmarks of Tearless beside its peers, and the adapters that let tests compare the two.

pub mod cgo;
pub mod directory;
pub mod equix;
pub mod kem;
pub mod pass;
pub mod relay;
pub mod report;
mod samples;
pub mod service;
pub mod soak;
