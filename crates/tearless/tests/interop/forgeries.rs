//! Impostors and altered documents, made from what a stock network really serves.

use std::time::{Duration, SystemTime};

use tearless_channel::Error;
use tearless_dir::{Authorities, Directory, DirectoryError, DirectoryUse};
use tearless_lab::Daemon;
use tearless_proto::{LinkSpecifiers, RelayIdentity, Target, Violation};

use crate::harness::Implementation::Ours;
use crate::harness::{Observer, PATIENCE, Scene};

#[test]
fn a_relay_with_the_wrong_identity_or_onion_key_is_refused() {
    let scene = Scene::shared();
    let observer = Observer::join(&scene);
    let [relay, other, first]: [Target; 3] =
        observer.view.relays().take(3).collect::<Vec<_>>().try_into().unwrap();
    let claiming = |identity| Target {
        specifiers: LinkSpecifiers::new(relay.specifiers.addresses(), identity),
        ..relay.clone()
    };
    let wrong_identity = Some(Error::Violation(Violation::WrongIdentity));
    let wrong_rsa = claiming(RelayIdentity { rsa: [7; 20], ..*relay.identity() });
    let wrong_ed25519 =
        claiming(RelayIdentity { ed25519: other.identity().ed25519, ..*relay.identity() });
    let refusal = |hops: &[&Target]| {
        observer.circuit(&hops.iter().copied().cloned().collect::<Vec<_>>()).err()
    };

    assert_eq!(refusal(&[&wrong_rsa]), wrong_identity);
    assert_eq!(refusal(&[&wrong_ed25519]), wrong_identity);
    assert_eq!(refusal(&[&relay]), None);
    // An open link to the real relay must not vouch for the false name.
    assert_eq!(refusal(&[&wrong_ed25519]), wrong_identity);
    let wrong_key = Target { onion_key: other.onion_key, ..relay.clone() };
    assert_eq!(refusal(&[&first, &wrong_key]), Some(Error::Destroyed));
}

#[test]
fn the_daemon_says_when_an_authority_is_an_impostor() {
    let scene = Scene::shared();
    let misname = |line: &str| match line.rsplit_once(' ') {
        Some((rest, _)) if line.starts_with("DirAuthority") => {
            format!("{rest} {}\n", "AB".repeat(20))
        }
        _ => format!("{line}\n"),
    };
    let torrc: String = scene.network.torrc().lines().map(misname).collect();
    let mut client = Daemon::spawn(&Ours.program(), &torrc, &scene.path("client"), &[]).unwrap();
    client.wait_for_log("a different identity than expected", PATIENCE).unwrap();
    assert!(!client.log().contains("Bootstrapped 15%"));
}

/// Feeds a new directory from a stock relay, with `forge` applied to every answer.
fn bootstrap(
    observer: &Observer,
    authorities: &Authorities,
    now: SystemTime,
    forge: impl Fn(String) -> String,
) -> Result<(), DirectoryError> {
    let cache = tempfile::tempdir().unwrap();
    let rng = &mut rand::rng();
    let circuit = observer.circuit(&observer.authorities.servers[..1]).unwrap();
    let mut directory = Directory::open(authorities, DirectoryUse::Client, cache.path(), now, rng);
    while directory.take_view().is_none() {
        for request in directory.requests(now) {
            let path = match request.path.split_once("consensus-microdesc") {
                Some((prefix, _)) => format!("{prefix}consensus-microdesc"),
                None => request.path.clone(),
            };
            let answer = forge(observer.get(&circuit, &path).unwrap());
            directory.receive(&request, answer.into_bytes(), now, rng)?;
        }
    }
    Ok(())
}

#[test]
fn a_forged_consensus_is_refused() {
    let scene = Scene::shared();
    let observer = Observer::join(&scene);
    let real = &observer.authorities;
    let now = SystemTime::now();
    let forged = |forge: &dyn Fn(String) -> String| bootstrap(&observer, real, now, forge);
    assert_eq!(forged(&|text| text), Ok(()));

    let heavier = |text: String| text.replacen("w Bandwidth=", "w Bandwidth=9", 1);
    assert_eq!(forged(&heavier), Err(DirectoryError::Forged));

    for digest in ["sha1", "sha512"] {
        let relabelled =
            |text: String| text.replace("signature sha256", &format!("signature {digest}"));
        assert!(forged(&relabelled).is_err());
    }

    // One authority of three is no majority, however often it signs.
    for copies in [1, 3] {
        let one_signer = |text: String| match text.split_once("directory-signature") {
            Some((body, rest)) => {
                let first = rest.split("directory-signature").next().unwrap();
                format!("{body}{}", format!("directory-signature{first}").repeat(copies))
            }
            None => text,
        };
        assert_eq!(forged(&one_signer), Err(DirectoryError::Forged));
    }

    // Real signatures and certificates, of which only one is from an authority that we trust.
    let strangers =
        Authorities { signers: vec![real.signers[0], [1; 20], [2; 20]], ..real.clone() };
    assert_eq!(bootstrap(&observer, &strangers, now, |text| text), Err(DirectoryError::Forged));

    let longer_lived = |text: String| text.replace("dir-key-expires 2", "dir-key-expires 3");
    assert_eq!(forged(&longer_lived), Err(DirectoryError::Incomplete));
    let other_exits = |text: String| text.replace("\nid ed25519", "\np accept 25\nid ed25519");
    assert_eq!(forged(&other_exits), Err(DirectoryError::Incomplete));

    let later = now + Duration::from_secs(3 * 24 * 3600);
    assert_eq!(bootstrap(&observer, real, later, |text| text), Err(DirectoryError::Untimely));
}

#[test]
fn a_cached_consensus_is_verified_again_and_cannot_be_replayed() {
    let scene = Scene::shared();
    let observer = Observer::join(&scene);
    let authorities = observer.authorities.clone();
    // It may still be writing its cache.
    drop(observer);
    let cache = scene.path("observer");
    let rng = &mut rand::rng();
    let mut directory =
        Directory::open(&authorities, DirectoryUse::Client, &cache, SystemTime::now(), rng);
    assert!(directory.take_view().is_some());

    let path = cache.join("cached-microdesc-consensus");
    let cached = std::fs::read_to_string(&path).unwrap();
    let due = directory.refresh_at();
    let same = cached.as_str();
    let request = directory.requests(due).remove(0);
    assert_eq!(directory.receive(&request, same.into(), due, rng), Err(DirectoryError::NotNewer));

    std::fs::write(&path, cached.replacen("w Bandwidth=", "w Bandwidth=9", 1)).unwrap();
    let mut directory =
        Directory::open(&authorities, DirectoryUse::Client, &cache, SystemTime::now(), rng);
    assert!(directory.take_view().is_none());
}
