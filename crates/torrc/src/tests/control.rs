//! The options of the control port.

use std::path::Path;

use super::{accepted, address, load};
use crate::Severity;
use crate::{Access, Listen};

const HASH: &str = "16:660537E3E1CD49996044A3BF558097A981F539FEA2F9DA662B4626C1C2";

#[test]
fn ports_and_sockets_take_addresses_and_flags() {
    let control = accepted(
        "ControlPort auto\nControlPort unix:/run/a NoGroupWritable\nControlSocketsGroupWritable 1\n\
         ControlSocket \"\\\"/run/b c\\\" RelaxDirModeCheck\"",
    )
    .control;
    let shared = Access { group_writable: true, relax_dir_mode_check: true, ..Access::default() };
    assert_eq!(
        control.ports,
        [
            (Listen::Tcp(address("127.0.0.1:0")), Access::default()),
            (Listen::Unix("/run/a".into()), Access::default()),
            (Listen::Unix("/run/b c".into()), shared),
        ]
    );
    assert_eq!(accepted("ControlPort 0\nControlSocket 0").control, accepted("").control);
}

#[test]
fn there_is_a_cookie_only_on_request_and_by_default_in_the_data_directory() {
    let cookie = |torrc| accepted(torrc).control.cookie_file.map(|file| file.path);
    assert_eq!(cookie("CookieAuthFile /c"), None);
    assert_eq!(cookie("CookieAuthFile /c\nCookieAuthentication 1").unwrap(), Path::new("/c"));
    let default = cookie("DataDirectory /d\nCookieAuthentication 1");
    assert_eq!(default.unwrap(), Path::new("/d/control_auth_cookie"));
}

#[test]
fn an_open_port_is_refused_beyond_loopback_and_warned_about_on_it() {
    let session_password = format!("ControlPort 9051\n__HashedControlSessionPassword {HASH}");
    for (torrc, refused, warned) in [
        ("ControlPort 0.0.0.0:9051", true, false),
        ("ControlPort [::]:auto", true, false),
        ("ControlPort 0.0.0.0:9051\nCookieAuthentication 1", false, true),
        ("ControlPort 9051", false, true),
        ("ControlSocket /run/a WorldWritable", false, true),
        ("ControlSocket /run/a", false, false),
        (&session_password, false, false),
    ] {
        let (config, report) = load(torrc);
        let warns = report.notes().iter().any(|(severity, _)| *severity == Severity::Warn);
        assert_eq!((config.is_none(), warns), (refused, warned), "{torrc}");
    }
}

#[test]
fn mistakes_are_named_and_a_password_is_not_repeated() {
    for (torrc, cause) in [
        ("HashedControlPassword hunter2", "--hash-password"),
        ("ControlPort 9051 GroupWritable", "need a unix:"),
        ("ControlPort 9051 IsolateDestAddr", "unknown flag"),
        ("ControlPort 9051\nControlPort 0", "turns it off"),
        ("ControlPort unix:/a\nControlSocket /a", "has this address"),
    ] {
        let errors = load(torrc).1.errors().concat();
        assert!(errors.contains(cause) && !errors.contains("hunter2"), "{torrc}: {errors}");
    }
}
