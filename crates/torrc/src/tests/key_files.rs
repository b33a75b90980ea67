//! The files that make a service private, single-hop or an instance, and a client's keys.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use safelog::DisplayRedacted;
use tearless_onion::HsId;
use tearless_onion::keys::{ClientKey, ClientPublicKey, IdentityKey};
use tempfile::TempDir;

use super::{accepted, load};
use crate::key_text::{parse_private, parse_public, private_line, public_line};

const SINGLE_ONION: &str = "HiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";

fn public(seed: u8) -> ClientPublicKey {
    ClientKey::from_bytes(&[seed; 32]).public()
}

fn address(seed: u8) -> HsId {
    HsId::from([seed; 32])
}

fn directory(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

fn service(directory: &Path) -> String {
    format!("HiddenServiceDir {}\nHiddenServicePort 80\n", directory.display())
}

/// Who may visit, and what is said about it.
fn clients(dir: &TempDir) -> (Option<Vec<ClientPublicKey>>, String) {
    let (config, report) = load(service(dir.path()));
    let notes = report.notes().iter().map(|(_, text)| text.as_str()).collect();
    (config.unwrap().services.remove(0).authorized_clients, notes)
}

#[test]
fn a_service_is_public_only_with_no_sign_of_keys() {
    assert_eq!(clients(&directory(&[])).0, None);
    assert_eq!(clients(&directory(&[("authorized_clients/.gitkeep", "")])).0, None);
}

#[test]
fn a_key_without_its_directory_serves_everyone_only_once_that_is_confirmed() {
    let key = IdentityKey::generate();
    let secret = key.to_file();
    let own = key.address().display_unredacted().to_string();
    let other = address(1).display_unredacted().to_string();
    let folder = ("authorized_clients/.gitkeep", "");
    let client = public_line(&public(1));
    let is_accepted = |files: &[(&str, &str)]| {
        let dir = directory(files);
        fs::write(dir.path().join("hs_ed25519_secret_key"), &secret).unwrap();
        let errors = load(service(dir.path())).1.errors();
        assert!(errors.iter().all(|error| error.contains("truncate")), "{errors:?}");
        errors.is_empty()
    };
    for restored in [
        &[][..],
        &[("hostname", &*own), ("hs_ed25519_public_key", "")],
        &[folder],
        &[folder, ("hostname", &other)],
        &[folder, ("hostname", "")],
        // All three key files are copied over those of a first start.
        &[folder, ("hostname", &own), ("hs_ed25519_public_key", ""), ("tearless-public", &other)],
    ] {
        assert!(!is_accepted(restored), "{restored:?}");
        for answer in [
            ("tearless-public", ""),
            ("tearless-private", ""),
            ("authorized_clients/a.auth", &client),
        ] {
            assert!(is_accepted(&[restored, &[answer]].concat()), "{answer:?}");
        }
    }
    assert!(is_accepted(&[("tearless-public", &own)]));
    assert!(is_accepted(&[folder, ("hostname", &own)]));
    assert!(is_accepted(&[folder, ("hs_ed25519_public_key", "")]));
}

#[test]
fn a_key_is_read_however_it_was_saved() {
    let line = public_line(&public(1));
    for (text, tor_agrees) in [
        (line.clone(), true),
        (format!("{}\r\n", line.to_lowercase()), true),
        (format!("\u{feff}{line}\n"), false),
        (format!("{line}===="), false),
    ] {
        let (keys, notes) = clients(&directory(&[("authorized_clients/a.auth", &text)]));
        assert_eq!(keys, Some(vec![public(1)]));
        assert_eq!(notes.contains("tor would skip"), !tor_agrees, "{text:?}");
    }
}

/// `text` as Notepad, PowerShell and old Macs save it.
fn ways_of_saving(text: &str) -> [Vec<u8>; 4] {
    let windows = format!("\u{feff}{text}\r\n");
    let little_endian = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    [windows.into_bytes(), little_endian, big_endian, format!("\r{text}\r").into_bytes()]
}

#[test]
fn every_file_that_a_torrc_leads_to_is_decoded_as_the_torrc_is() {
    let frontend = format!("MasterOnionAddress {}", address(2).display_unredacted());
    let files = [
        ("site/authorized_clients/a.auth", public_line(&public(1))),
        ("site/ob_config", frontend),
        ("keys/a.auth_private", private_line(address(3), &[3; 32]).to_string()),
        ("included", "SafeSocks 1".to_owned()),
    ];
    let dir = directory(&files.each_ref().map(|(name, text)| (*name, text.as_str())));
    let root = dir.path().display();
    let torrc = service(&dir.path().join("site"))
        + &format!("HiddenServiceOnionbalanceInstance 1\nClientOnionAuthDir {root}/keys\n")
        + &format!("%include {root}/included");
    let clean = accepted(&torrc);
    assert_eq!(clean.services[0].authorized_clients, Some(vec![public(1)]));
    assert!(clean.client_keys.keys.len() == 1 && clean.options.safe_socks);

    for (name, text) in &files {
        let path = dir.path().join(name);
        let unmarked: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin_1 = [text.as_bytes(), b"\xa0"].concat();
        for (saved, cause) in [(unmarked, "without a byte order mark"), (latin_1, "not UTF-8")] {
            fs::write(&path, saved).unwrap();
            let report = format!("{:?}", load(&torrc).1);
            assert!(report.contains(cause), "{name}: {report}");
        }
        for saved in ways_of_saving(text) {
            fs::write(&path, &saved).unwrap();
            assert_eq!(accepted(&torrc), clean, "{name}: {saved:?}");
        }
    }
}

#[test]
fn a_malformed_or_misnamed_key_lets_nobody_in() {
    let good = public_line(&public(1));
    let secret = private_line(address(1), &[7; 32]);
    let zero = format!("descriptor:x25519:{}", "A".repeat(52));
    for (name, text, cause) in [
        ("authorized_clients/a.auth", "", "empty"),
        ("authorized_clients/a.auth", &good[..60], "52 characters"),
        ("authorized_clients/a.auth", &good[18..], "descriptor:x25519: must"),
        ("authorized_clients/a.auth", &format!("{good}\n{good}"), "several lines"),
        ("authorized_clients/a.auth", &good.repeat(100), "too long"),
        ("authorized_clients/a.auth", &zero, "anyone could use"),
        ("authorized_clients/a.auth", &secret, "secret key"),
        ("authorized_clients/a.auth/b", &good, "not a file"),
        ("authorized_clients/a.auth.txt", &good, "must end in .auth"),
        ("authorized_clients/a.AUTH", &good, "must end in .auth"),
        ("authorized_clients/alice", &good, "must end in .auth"),
        ("authorized_clients", &good, "cannot read"),
        ("authorised_clients/a.auth", &good, "belong in"),
        ("Authorized-Client/a.auth", &good, "belong in"),
        ("a.auth", &good, "belong in"),
    ] {
        let (keys, notes) = clients(&directory(&[(name, text)]));
        assert_eq!(keys, Some(Vec::new()), "{name}");
        assert!(notes.contains(cause) && notes.contains("nobody can connect"), "{name}: {notes}");
        assert!(!notes.contains(&secret[80..]), "{notes}");
    }
}

#[test]
fn a_link_to_keys_that_are_not_mounted_lets_nobody_in() {
    for link in ["authorized_clients", "authorized_clients/a.auth"] {
        let dir = directory(&[]);
        let link = dir.path().join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink("unmounted", link).unwrap();
        assert_eq!(clients(&dir).0, Some(Vec::new()));
    }
}

#[test]
fn a_bad_file_does_not_shut_out_a_good_key() {
    let good = public_line(&public(2));
    let dir =
        directory(&[("authorized_clients/a.auth", "x"), ("authorized_clients/b.auth", &good)]);
    assert_eq!(clients(&dir).0, Some(vec![public(2)]));
}

#[test]
fn a_clients_keys_are_stored_read_back_and_removed() {
    let old =
        private_line(address(1), &[1; 32]).to_uppercase().replace("DESCRIPTOR:X", "descriptor:x");
    let dir = directory(&[("old.auth_private", &old)]);
    let torrc = format!("ClientOnionAuthDir {}", dir.path().display());
    let read = || accepted(&torrc).client_keys;
    let secrets = || read().keys.iter().map(|key| key.secret[1]).collect::<Vec<_>>();
    assert_eq!(secrets(), [1]);

    read().store(address(1), &[2; 32]).unwrap();
    assert_eq!(secrets(), [2]);
    let files: Vec<PathBuf> = fs::read_dir(&dir).unwrap().map(|e| e.unwrap().path()).collect();
    let found = fs::metadata(&files[0]).unwrap();
    assert_eq!((files.len(), found.len(), found.mode() & 0o777), (1, 127, 0o600));

    assert!(!read().remove(address(2)).unwrap() && read().remove(address(1)).unwrap());
    assert!(secrets().is_empty());
    assert!(accepted("").client_keys.store(address(1), &[2; 32]).is_err());
}

#[test]
fn a_damaged_client_key_is_skipped_without_naming_its_service() {
    let line = private_line(address(1), &[1; 32]);
    let dir = directory(&[(&format!("{}.auth_private", &line[..56]), &line[..120])]);
    let (config, report) = load(format!("ClientOnionAuthDir {}", dir.path().display()));
    let notes = format!("{:?}", report.notes());
    assert!(config.unwrap().client_keys.keys.is_empty() && notes.contains("52 characters"));
    assert!(!notes.contains(&line[..10]) && !notes.contains(&line[80..100]), "{notes}");
}

#[test]
fn a_single_onion_service_needs_both_options_and_no_client() {
    for (torrc, cause) in [
        ("SocksPort 0\nHiddenServiceSingleHopMode 1", "set both"),
        ("SocksPort 0\nHiddenServiceNonAnonymousMode 1", "set both"),
        (SINGLE_ONION, "set SocksPort 0"),
    ] {
        let errors = load(torrc).1.errors().concat();
        assert!(errors.contains("line 2") && errors.contains(cause), "{errors}");
    }
}

#[test]
fn a_key_never_crosses_between_anonymous_and_single_hop() {
    let single = |dir: &TempDir| format!("SocksPort 0\n{SINGLE_ONION}\n{}", service(dir.path()));
    let anonymous = directory(&[("hs_ed25519_secret_key", "key")]);
    assert!(load(single(&anonymous)).1.errors()[0].contains("confirm with: touch"));

    let fresh = directory(&[]);
    let config = accepted(single(&fresh));
    config.services[0].prepare_directory(config.single_onion).unwrap();
    fs::write(fresh.path().join("hs_ed25519_secret_key"), "key").unwrap();
    assert!(accepted(single(&fresh)).single_onion);
    assert!(load(service(fresh.path())).1.errors()[0].contains("its location is known"));
}

#[test]
fn an_instance_needs_a_frontend_and_is_warned_about_its_defences() {
    let instance = |files: &[(&str, &str)]| {
        load(service(directory(files).path()) + "HiddenServiceOnionbalanceInstance 1")
    };
    let line = |seed| format!("MasterOnionAddress {}\n", address(seed).display_unredacted());
    let (config, report) = instance(&[("ob_config", &(line(1) + &line(2)))]);
    let service = config.unwrap().services.remove(0);
    assert!(service.frontends == [address(1), address(2)]);
    assert_eq!(service.service_config().proof_of_work, None);
    assert!(format!("{:?}", report.notes()).contains("neither proof of work nor Onion Pass"));

    assert!(instance(&[]).1.errors()[0].contains("torrc line 3"));
    assert!(instance(&[("ob_config", "# none")]).1.errors()[0].contains("names no frontend"));
    let mistyped = line(1) + &line(2).replace(" ai", " bi");
    assert!(instance(&[("ob_config", &mistyped)]).1.errors()[0].contains("ob_config line 2"));
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn keys_survive_their_text(secret: [u8; 32], seed: u8) {
        let key = ClientKey::from_bytes(&secret).public();
        prop_assert_eq!(parse_public(public_line(&key).as_bytes()), Ok(key));
        let (found, parsed) = parse_private(private_line(address(seed), &secret).as_bytes()).unwrap();
        prop_assert!(found == address(seed) && parsed.public() == key);
    }

    #[test]
    fn no_damage_to_a_key_file_makes_the_service_public(at in 0..70usize, junk: Vec<u8>) {
        let mut damaged = public_line(&public(1)).into_bytes();
        damaged.splice(at..=at, junk);
        let dir = directory(&[("authorized_clients/a.auth", "")]);
        fs::write(dir.path().join("authorized_clients/a.auth"), &damaged).unwrap();
        prop_assert!(clients(&dir).0.is_some() && parse_private(&damaged).is_err());
    }
}
