//! Reach and host Tor onion services from a Rust program.
