//! The directories that tor would start on, and those that a group may read.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use tearless_lab::{Scratch, onion_address};

use super::{NOBODY, ask, can_switch_user, start_offline, tearless};
use crate::harness::Implementation::{Ours, Stock};

const SERVICE: &str = "HiddenServiceDir @/site\nHiddenServicePort 80";
const SECRET: &str = "site/hs_ed25519_secret_key";
const PUBLIC: &str = "site/hs_ed25519_public_key";
const HOSTNAME: &str = "site/hostname";

/// What becomes of a service that tor starts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    SameAddress,
    NewAddress,
    /// tor would give it a new address in place of one that may still be wanted.
    Refused,
}

/// A file or directory gets these contents, or is removed.
type Edit = (&'static str, Option<&'static str>);

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

#[test]
fn whatever_tor_starts_on_is_taken_over_unless_an_identity_would_be_replaced() {
    use Outcome::*;
    let version_2 = (HOSTNAME, Some("expyuzz4wqqyqhjn.onion\n"));
    let cases: [(&[Edit], Outcome); 9] = [
        (
            &[(SECRET, None), (PUBLIC, None), version_2, ("site/private_key", Some("RSA"))],
            NewAddress,
        ),
        (&[(SECRET, Some("")), (PUBLIC, Some("")), (HOSTNAME, Some(""))], NewAddress),
        (&[(PUBLIC, None)], SameAddress),
        (&[(PUBLIC, Some("not a key"))], SameAddress),
        (&[(HOSTNAME, None)], SameAddress),
        (&[("site/private_key", Some("RSA")), ("site/client_keys", Some("old"))], SameAddress),
        (&[("data/state", Some("\0\0\0")), ("data/cached-certs", Some("junk"))], SameAddress),
        (&[(SECRET, None), (PUBLIC, None)], Refused),
        (&[(SECRET, Some("damaged")), (PUBLIC, None)], Refused),
    ];
    for (edits, ours) in cases {
        let outcome = |implementation| {
            let scratch = Scratch::new().unwrap();
            let home = scratch.path();
            start_offline(Stock, home, SERVICE).unwrap().stop().unwrap();
            let before = onion_address(&home.join("site")).unwrap();
            for (name, contents) in edits {
                match contents {
                    Some(text) => fs::write(home.join(name), text).unwrap(),
                    None => fs::remove_file(home.join(name)).unwrap(),
                }
            }
            set_mode(&home.join("data"), 0o755);
            let Ok(_daemon) = start_offline(implementation, home, SERVICE) else { return Refused };
            assert_eq!(mode(&home.join("data")), 0o700);
            let after = onion_address(&home.join("site")).unwrap();
            assert_eq!(after.len(), before.len());
            if after == before { SameAddress } else { NewAddress }
        };
        let tors = if ours == Refused { NewAddress } else { ours };
        assert_eq!((outcome(Stock), outcome(Ours)), (tors, ours), "{edits:?}");
    }
}

#[test]
fn an_address_that_root_left_unreadable_is_written_anew() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    if !can_switch_user(home) {
        return;
    }
    let address = tearless(home, &["key", "new", "site"], "").unwrap();
    for file in fs::read_dir(home.join("site")).unwrap().flatten() {
        chown(file.path(), Some(NOBODY), None).unwrap();
    }
    chown(home.join("site"), Some(NOBODY), None).unwrap();
    chown(home.join(HOSTNAME), Some(0), None).unwrap();
    let _daemon = start_offline(Ours, home, &format!("User nobody\n{SERVICE}")).unwrap();
    assert_eq!(home.join(HOSTNAME).metadata().unwrap().uid(), NOBODY);
    assert!(address.contains(&onion_address(&home.join("site")).unwrap()));
}

#[test]
fn directories_get_the_modes_that_tor_gives_them() {
    for lines in [
        "DataDirectoryGroupReadable 1",
        "DataDirectoryGroupReadable 1\nCacheDirectoryGroupReadable 0",
        "DataDirectoryGroupReadable 1\nCacheDirectory @/cache\nKeyDirectoryGroupReadable 0",
        "CacheDirectoryGroupReadable 1\nCacheDirectory @/cache\nKeyDirectoryGroupReadable 1",
    ] {
        let modes = |implementation| {
            let scratch = Scratch::new().unwrap();
            let _daemon = start_offline(implementation, scratch.path(), lines).unwrap();
            let names =
                if lines.contains("Key") { &["data", "cache", "data/keys"][..] } else { &["data"] };
            Vec::from_iter(names.iter().map(|name| mode(&scratch.path().join(name))))
        };
        assert_eq!(modes(Ours), modes(Stock), "{lines}");
    }
}

/// Bitcoin Core's advice.
#[test]
fn a_member_of_the_group_reads_the_cookie_and_nothing_else() {
    const MEMBER: u32 = 4242;
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    if !can_switch_user(home) {
        return;
    }
    set_mode(home, 0o755);
    let lines = "User nobody\nControlPort auto\nCookieAuthentication 1\nCookieAuthFileGroupReadable 1\n\
                 DataDirectoryGroupReadable 1\nHiddenServiceDir @/data/site\nHiddenServicePort 80";
    let _daemon = start_offline(Ours, home, lines).unwrap();
    let group = home.join("data").metadata().unwrap().gid();
    let reads = |group, name| {
        let mut cat = Command::new("cat");
        cat.arg(home.join("data").join(name)).uid(MEMBER).gid(group);
        cat.output().unwrap().status.success()
    };
    assert!(reads(group, "control_auth_cookie") && !reads(MEMBER, "control_auth_cookie"));
    assert!(!reads(group, "lock") && !reads(group, "site/hs_ed25519_secret_key"));
}

#[test]
fn a_controller_opens_the_data_directory_and_closes_it_again() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let _daemon = start_offline(Ours, home, "ControlSocket @/control").unwrap();
    for (change, expected) in [
        (
            "DataDirectoryGroupReadable=1 HiddenServiceDir=/dev/null/site HiddenServicePort=80",
            0o700,
        ),
        ("DataDirectoryGroupReadable=1", 0o750),
        ("DataDirectoryGroupReadable=0", 0o700),
    ] {
        ask(&home.join("control"), &format!("SETCONF {change}"));
        assert_eq!(mode(&home.join("data")), expected, "{change}");
    }
}
