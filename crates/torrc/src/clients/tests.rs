//! Revocations against the copies, the damage and the links that could undo them.

use std::fs;
use std::os::unix::fs::{chown, symlink};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_onion::keys::{ClientKey, IdentityKey};
use tearless_onion::service::marks::SECRET_KEY;

use super::*;
use crate::tests::accepted;

fn client(name: &str, secret: u8) -> Client {
    Client::new(name, ClientKey::from_bytes(&[secret; 32]).public())
}

/// Makes a service's directory as it was before any revocation.
fn old_copy(site: &Path, key: &IdentityKey, clients: &[&Client]) {
    let _none_there = fs::remove_dir_all(site);
    fs::create_dir(site).unwrap();
    fs::write(site.join(SECRET_KEY), &*key.to_file()).unwrap();
    fs::write(site.join(PUBLIC_MARKER), "").unwrap();
    clients.iter().for_each(|client| add(site, client).unwrap());
}

fn admitted(home: &Path) -> Option<Vec<ClientPublicKey>> {
    let home = home.display();
    let torrc = format!("DataDirectory {home}\nHiddenServiceDir {home}/site\nHiddenServicePort 80");
    accepted(torrc).services[0].authorized_clients.clone()
}

#[test]
fn no_older_copy_of_a_directory_undoes_a_revocation() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    let site = home.join("site");
    let key = IdentityKey::generate();
    let alice = client("alice", 1);
    let bob = client("bob", 2);
    old_copy(&site, &key, &[&alice, &client("alice-again", 1), &bob]);
    revoke(&site, &alice).unwrap();
    assert_eq!(Listed::read(&site).clients, std::slice::from_ref(&bob));

    // Her file is copied back, and the record loses its contents.
    add(&site, &alice).unwrap();
    fs::write(site.join(REVOKED).join(alice.key_text()), "").unwrap();
    assert_eq!(admitted(home), Some(vec![bob.key]));

    old_copy(&site, &key, &[&alice, &bob]);
    assert_eq!(admitted(home), Some(vec![alice.key, bob.key]));
    revoke_on_machine(home, key.address(), std::slice::from_ref(&alice)).unwrap();
    assert_eq!(admitted(home), Some(vec![bob.key]));

    // A copy from the time when it was public admits nobody, and another address is left alone.
    old_copy(&site, &key, &[]);
    assert_eq!(admitted(home), Some(Vec::new()));
    old_copy(&site, &IdentityKey::generate(), &[&alice]);
    assert_eq!(admitted(home), Some(vec![alice.key]));

    // A record that cannot be read may revoke anyone.
    symlink("unmounted", site.join(REVOKED)).unwrap();
    assert_eq!(admitted(home), Some(Vec::new()));
}

#[test]
fn no_key_is_written_through_a_link_that_another_user_may_have_left() {
    let home = tempfile::tempdir().unwrap();
    let site = home.path().join("site");
    let elsewhere = home.path().join("elsewhere");
    fs::create_dir_all(site.join(AUTHORIZED_CLIENTS)).unwrap();
    fs::create_dir(&elsewhere).unwrap();
    symlink(elsewhere.join("victim"), site.join(AUTHORIZED_CLIENTS).join("a.auth")).unwrap();
    assert!(add(&site, &client("a", 1)).is_err());
    // Only root has another user to give a directory to.
    if chown(&site, Some(65534), None).is_ok() {
        symlink(&elsewhere, site.join(REVOKED)).unwrap();
        assert!(revoke(&site, &client("a", 1)).is_err());
    }
    assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_name_survives_a_revocation_as_one_safe_word(name in "[a./\\x00\\n\\r\\x1bé ]{0,220}", secret: u8) {
        let client = client(&name, secret);
        prop_assert!(!client.name.contains(['/', '\n', '\x1b']) && client.name.len() <= MAX_NAME_BYTES);
        prop_assert!(check_name(&name).is_err() || client.name == name);
        let read = Client::from_revocation(&client.key_text(), &client.revocation_file());
        prop_assert_eq!(read, Some(client));
    }
}
