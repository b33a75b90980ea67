//! Tearless: cgo.
