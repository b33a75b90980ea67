//! The fuzzing harnesses and the property tests for what is read from a backup.

use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tar::{Builder, EntryType, Header};
use tearless_fuzz::{Harness, Input, texts};
use tearless_onion::keys::{ClientKey, Delegation, IdentityKey};
use tearless_torrc::clients::Client;

use super::archive::{pack, unpack};
use super::restore::write_all;
use super::saved::{Files, Keys, Saved};

/// Any bytes as the tar file.
pub const ARCHIVE: Harness = Harness {
    check: |Input(bytes)| check(bytes),
    seeds: || vec![pack(&[service(&["alice"], true)]).unwrap().to_vec()],
};

/// A path, a NUL and the contents of one file that is put into a sound archive. A search would seldom
/// get past tar's checksums otherwise.
pub const FILE: Harness = Harness {
    check: |Input(bytes)| {
        let mut parts = bytes.splitn(2, |&byte| byte == 0);
        let path = String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned();
        let path = if path.len() < 90 { path } else { String::new() };
        check(&with_file(&format!("site/{path}"), parts.next().unwrap_or_default()));
    },
    seeds: || {
        let bob = client("bob", 9);
        texts([
            "torrc\0HiddenServicePort \"80 unix:\\\"/a b\\\"\"\nHiddenServiceMaxStreams 3\n"
                .to_owned(),
            format!("authorized_clients/bob.auth\0descriptor:x25519:{}\n", bob.key_text()),
            format!("tearless-revoked/{}\0tearless-revoked 1\nbob\n", bob.key_text()),
            "ob_config\0MasterOnionAddress a.onion\n".to_owned(),
            "tearless-delegation\0tearless-delegation 1\n".to_owned(),
        ])
    },
};

/// Whatever is accepted stays in its own directory, and sets only its own options. No message puts a
/// control character on a terminal.
fn check(bytes: &[u8]) {
    let services = match unpack(bytes) {
        Ok(services) => services,
        Err(error) => return assert!(!format!("{error:#}").contains(['\x1b', '\r'])),
    };
    for service in &services {
        assert!(!service.name.starts_with('.') && !service.name.contains('/'));
        for path in service.files().keys() {
            assert!(
                path.split('/').count() <= 2
                    && path.split('/').all(|it| !["", ".", ".."].contains(&it))
            );
        }
        for line in &service.lines {
            assert!(line.starts_with("HiddenService") && !line.starts_with("HiddenServiceDir "));
            assert!(!line.contains(['\n', '\r', '\x1b']));
        }
        assert!(!service.to_string().contains(char::is_control));
    }
    assert_eq!(unpack(&pack(&services).unwrap()).unwrap().len(), services.len());
}

fn client(name: &str, secret: u8) -> Client {
    Client::new(name, ClientKey::from_bytes(&[secret; 32]).public())
}

fn service(clients: &[impl AsRef<str>], is_delegated: bool) -> Saved {
    let key = IdentityKey::from_expanded(&[0x48; 64]).unwrap();
    let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    let delegate = || Delegation::new(key.expanded(), 1440, now, now).unwrap().into();
    Saved {
        name: "site".into(),
        keys: if is_delegated { Keys::Delegation(delegate()) } else { Keys::Identity(key.clone()) },
        is_private: !clients.is_empty(),
        is_single_onion: false,
        clients: clients
            .iter()
            .zip(10..)
            .map(|(name, secret)| client(name.as_ref(), secret))
            .collect(),
        revoked: Vec::new(),
        frontends: vec![key.address()],
        lines: vec!["HiddenServicePort 80 127.0.0.1:8080".into()],
    }
}

/// A tar file with exactly these headers, which the library's own checks would refuse to write.
fn raw(entries: &[(&str, EntryType, &[u8])]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (path, kind, contents) in entries {
        let mut header = Header::new_gnu();
        let length = path.len().min(100);
        header.as_old_mut().name[..length].copy_from_slice(&path.as_bytes()[..length]);
        header.set_entry_type(*kind);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        builder.append(&header, *contents).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A private service's archive, without the file `left_out` and with the `extra` entries.
fn altered(left_out: &str, extra: &[(&str, EntryType, &[u8])]) -> Vec<u8> {
    let files = service(&["alice"], false).files();
    let files: Files =
        files.into_iter().map(|(path, file)| (format!("site/{path}"), file)).collect();
    let mut entries = vec![("tearless-backup", EntryType::Regular, &b"tearless-backup 1\n"[..])];
    entries.extend(files.iter().map(|(path, file)| (&path[..], EntryType::Regular, &file[..])));
    entries.retain(|(path, ..)| *path != left_out);
    entries.extend(extra);
    raw(&entries)
}

fn with_file(path: &str, contents: &[u8]) -> Vec<u8> {
    altered(path, &[(path, EntryType::Regular, contents)])
}

fn refusal(archive: &[u8]) -> String {
    format!("{:#}", unpack(archive).err().expect("it is refused"))
}

#[test]
fn a_hostile_archive_is_refused() {
    let key = client("mallory", 1).auth_file();
    assert!(unpack(&with_file("site/authorized_clients/mallory.auth", &key)).is_ok());
    for (path, contents, cause) in [
        ("../outside", &b""[..], "no name for a service"),
        ("/etc/passwd", b"", "no name for a service"),
        ("tearless-revoked/torrc", b"", "no name for a service"),
        ("outside", b"", "belongs to no service"),
        ("site/../outside", b"", "no part of a backup"),
        ("site/authorized_clients/../../a.auth", &key, "no part of a backup"),
        ("site/onion_pass/keys", b"", "no part of a backup"),
        ("site/introduction_points/revisions", b"", "no part of a backup"),
        ("site/tearless-public", b"", "no part of a backup"),
        ("site/hostname", b"another.onion\n", "damaged"),
        ("site/hs_ed25519_secret_key", b"", "key is missing or damaged"),
        ("site/torrc", b"ControlPort 9051\n", "no option of one service"),
        ("site/torrc", b"%include /etc/shadow\n", "no option of one service"),
        ("site/torrc", b"HiddenServiceDir /etc\n", "no option of one service"),
        ("site/torrc", b"HiddenServiceNonAnonymousMode 1\n", "no option of one service"),
        ("site/torrc", &vec![b'#'; (1 << 20) + 1], "larger than any file"),
    ] {
        let said = refusal(&with_file(path, contents));
        assert!(said.contains(cause), "{path}: {said}");
    }
    for kind in [EntryType::Symlink, EntryType::Link, EntryType::Fifo, EntryType::Char] {
        assert!(refusal(&altered("", &[("site/a", kind, b"")])).contains("only files"));
    }
    assert!(refusal(&altered("", &[("site/torrc", EntryType::Regular, b"")])).contains("twice"));
    assert!(refusal(&altered("site/tearless-private", &[])).contains("tearless-private"));
    assert!(refusal(&altered("tearless-backup", &[])).contains("no backup"));
    let later = raw(&[("tearless-backup", EntryType::Regular, b"tearless-backup 2\n")]);
    assert!(refusal(&later).contains("later version"));
}

#[test]
fn a_restore_that_fails_at_its_last_service_leaves_nothing() {
    let home = tempfile::tempdir().unwrap();
    let named = |name: &str| Saved { name: name.into(), ..service(&["alice"], false) };
    // No file system takes so long a name.
    let services = [named("first"), named(&"a".repeat(300))];
    assert!(write_all(&services, &home.path().join("new")).is_err());
    assert!(write_all(&services, home.path()).is_err());
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);

    fs::write(home.path().join("second"), "mine").unwrap();
    assert!(write_all(&[named("first"), named("second")], home.path()).is_err());
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_service_comes_back_with_its_address_and_audience_whatever_its_clients_are_called(
        names in vec(prop_oneof!["[./\\n]{0,2}", "[aé \\x1b]{90,220}"], 0..5),
        is_delegated: bool,
        revoked in 0..3u8,
    ) {
        let mut saved = service(&names, is_delegated);
        saved.revoke((0..revoked).map(|number| client("gone", 11 + number)).collect());
        let read = unpack(&pack(std::slice::from_ref(&saved)).unwrap()).unwrap().remove(0);
        let keys = |clients: &[Client]| clients.iter().map(|it| it.key).collect::<std::collections::BTreeSet<_>>();
        prop_assert!(read.address() == saved.address() && read.is_private == saved.is_private);
        prop_assert_eq!(keys(&read.clients), keys(&saved.clients));
        prop_assert_eq!((read.revoked, read.lines), (saved.revoked, saved.lines));
    }

    #[test]
    fn damage_never_opens_a_private_service(at: Index, byte: u8, is_cut: bool) {
        let mut bytes = pack(&[service(&["alice"], false)]).unwrap().to_vec();
        let at = at.index(bytes.len());
        if is_cut { bytes.truncate(at) } else { bytes[at] = byte }
        check(&bytes);
        prop_assert!(unpack(&bytes).unwrap_or_default().iter().all(|service| service.is_private));
    }
}
