//! Where our control port differs from tor's on purpose.

/// Each reason, with the steps that it covers. A final `*` stands for any ending.
pub const ALLOWED: &[(&str, &[&str])] = &[
    ("We keep no schedule of attempts for each document.", &["GETINFO downloads/*"]),
    (
        "A circuit has SOCKS_USERNAME and SOCKS_PASSWORD only once a stream has been sent on it.",
        &[
            "650 CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSCI_INTRO_SENT",
            "650 CIRC_MINOR PURPOSE_CHANGED HS_STATE=HSCR_JOINED",
        ],
    ),
    ("Only a bridge has clients to count.", &["GETINFO status/clients-seen"]),
    ("We have more events. Each of tor's has a step of its own.", &["GETINFO events/names"]),
    ("tor refuses it too, as obsolete.", &["SETROUTERPURPOSE *"]),
    ("tor sends it only on a testing network.", &["650 CONN_BW TYPE=OR"]),
];
