//! Our relay cell ciphers and Arti's behind one interface, for the benchmarks and tests that compare
//! them. It is apart from `tearless-bench` so that it can be cross-built without the rest.

pub mod hop;
pub mod role;
