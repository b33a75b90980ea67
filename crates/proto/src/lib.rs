//! Tearless: proto.
