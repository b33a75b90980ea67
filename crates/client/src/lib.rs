//! Tearless: client.
