//! Tearless: net.
