//! Tearless: service.
