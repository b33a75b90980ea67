//! `tearless key`, judged by what stock tor makes of its keys.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::Value;
use tearless_lab::{Daemon, Endpoint, Scratch, onion_address, quote};

use super::{OFFLINE, ask, tearless};
use crate::harness::Implementation::Stock;
use crate::harness::{eventually, host};

fn key(directory: &Path, arguments: &str, input: &str) -> Result<String, String> {
    let arguments: Vec<_> = ["key"].into_iter().chain(arguments.split(' ')).collect();
    tearless(directory, &arguments, input).map(|text| text.trim_end().to_owned())
}

fn add_onion(socket: &Path, key: &str) -> String {
    ask(socket, &format!("ADD_ONION {key} Port=80"))
}

#[test]
fn stock_tor_gives_a_converted_key_the_same_address() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let socket = scratch.path().join("control");
    let made = key(root, "new ours", "").unwrap();
    for derived in ["hostname", "hs_ed25519_public_key"] {
        fs::remove_file(root.join("ours").join(derived)).unwrap();
    }
    let mut lines = host(&root.join("ours"), &[(80, &Endpoint::Tcp(1))]);
    lines.push(format!("ControlSocket {}", quote(&socket)));
    let _tor = Daemon::spawn(&Stock.program(), OFFLINE, &root.join("tor"), &lines).unwrap();
    eventually(|| onion_address(&root.join("ours")).is_ok() && socket.exists());
    assert_eq!(onion_address(&root.join("ours")).unwrap(), made);
    assert_eq!(key(root, "address ours/hs_ed25519_public_key", ""), Ok(made));

    let reply = add_onion(&socket, "NEW:ED25519-V3");
    let imported = key(root, "import - theirs --public", &reply).unwrap();
    assert!(reply.contains(&format!("ServiceID={}\n", &imported[..56])));
    assert_eq!(onion_address(&root.join("theirs")).unwrap(), imported);
    let exported: Value = key(root, "export theirs --json", "").unwrap().parse().unwrap();
    assert!(reply.contains(&format!("PrivateKey={}\n", exported["key"].as_str().unwrap())));
    assert_eq!(exported["address"], imported);

    let other = key(root, "new other", "").unwrap();
    let reply = add_onion(&socket, &key(root, "export other", "").unwrap());
    assert!(reply.contains(&format!("ServiceID={}\n", &other[..56])), "{reply}");
}

#[test]
fn no_key_is_replaced_and_no_half_of_a_pair_is_left() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let address = key(root, "new site", "").unwrap();
    key(root, "new other", "").unwrap();
    key(root, &format!("client {address} alice"), "").unwrap();
    fs::write(root.join("bob.auth"), "bob's").unwrap();
    let secrets = ["site/hs_ed25519_secret_key", "alice.auth_private"].map(|name| root.join(name));
    let contents = || secrets.each_ref().map(|path| fs::read(path).unwrap());
    let before = contents();

    for command in ["new site", "import other site", "client site alice", "client site bob"] {
        assert!(key(root, command, "").unwrap_err().contains("no key is ever replaced"));
    }
    assert!(contents() == before && !root.join("bob.auth_private").exists());
    assert!(secrets.iter().all(|path| fs::metadata(path).unwrap().mode() & 0o777 == 0o600));
    assert_eq!(key(root, "address alice.auth_private", ""), Ok(address));
}

#[test]
fn a_key_is_not_imported_without_the_files_that_guard_it() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    key(root, "new site", "").unwrap();
    for guard in ["authorized_clients/a.auth", "tearless-private", "onion_service_non_anonymous"] {
        fs::write(root.join("site").join(guard), "").unwrap();
        for command in
            ["import site copy", "import site/hs_ed25519_secret_key copy --public", "export site"]
        {
            assert!(key(root, command, "").unwrap_err().contains("left behind"), "{guard}");
        }
        fs::remove_file(root.join("site").join(guard)).unwrap();
    }
    key(root, "import site copy", "").unwrap();
}

#[test]
fn a_private_services_key_is_piped_or_restored_only_with_a_word_on_who_may_visit() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    key(root, "new site", "").unwrap();
    key(root, "client site alice", "").unwrap();
    fs::rename(root.join("alice.auth"), root.join("site/authorized_clients/alice.auth")).unwrap();
    let verify = |directory: &str| {
        let service = format!("HiddenServiceDir {directory}\nHiddenServicePort 80");
        let arguments = ["--defaults-torrc", "/dev/null", "-f", "-", "--verify-config"];
        tearless(root, &arguments, &format!("{OFFLINE}DataDirectory data\n{service}"))
    };

    fs::create_dir(root.join("backup")).unwrap();
    let file = |directory| root.join(directory).join("hs_ed25519_secret_key");
    fs::copy(file("site"), file("backup")).unwrap();
    assert!(verify("backup").unwrap_err().contains("may be that of a private service"));

    let secret = key(root, "export site --key-only", "").unwrap();
    for command in
        ["import - copy", "import backup copy", "import backup/hs_ed25519_secret_key copy"]
    {
        assert!(key(root, command, &secret).unwrap_err().contains("--public or --private"));
    }
    assert!(!root.join("copy").exists());
    key(root, "import - closed --private", &secret).unwrap();
    assert!(verify("closed").unwrap().contains("nobody can connect"));
    key(root, "import - open --public", &secret).unwrap();
    assert!(!verify("open").unwrap().contains("nobody can connect"));
}

#[test]
fn mistakes_are_named_without_showing_a_secret() {
    let scratch = Scratch::new().unwrap();
    let root = scratch.path();
    let address = key(root, "new site", "").unwrap();
    let secret = key(root, "export site", "").unwrap();
    for (command, input, cause) in [
        ("import - copy", &secret[..60], "damaged"),
        ("import - copy", "RSA1024:AAAA", "neither a key file"),
        (&format!("import {secret} copy"), "", "other users can see"),
        ("export site/hs_ed25519_public_key", "", "no secret key"),
        ("address /dev/zero", "", "neither a key file"),
        ("client site ../alice", "", "cannot name a key file"),
        (&format!("client a{address} alice"), "", "not an onion address"),
    ] {
        let error = key(root, command, input).unwrap_err();
        assert!(error.contains(cause) && !error.contains(&secret[11..30]), "{error}");
    }
    assert!(!root.join("copy").exists());
}
