//! Benchmarks of Tearless beside its peers, and the adapters that let tests compare the two.
//!
//! Each benchmark returns a [`report::Report`]. [`suite`] runs them all and saves their [`results`],
//! from which [`page`] writes `docs/benchmarks.md`.

pub mod arm;
pub mod cgo;
pub mod crowds;
pub mod directory;
pub mod equix;
pub mod junk;
pub mod kem;
pub mod page;
pub mod pass;
pub mod relay;
pub mod report;
pub mod results;
mod sections;
pub mod service;
pub mod store;
pub mod suite;
