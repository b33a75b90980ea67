//! What an operator does: starting, reloading, keys and private services.
