//! Tearless: dir.
