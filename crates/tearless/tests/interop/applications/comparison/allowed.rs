//! Where our control port differs from tor's on purpose.

/// Each reason, with the steps that it covers. A final `*` stands for any ending.
pub const ALLOWED: &[(&str, &[&str])] = &[
    ("We keep no schedule of attempts for each document.", &["GETINFO downloads/*"]),
    ("tor sends it only on a testing network.", &["650 CONN_BW TYPE=OR"]),
];
