//! Tearless: daemon.
