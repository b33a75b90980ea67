//! From one configuration to the next.

use std::fs;
use std::path::PathBuf;

use tearless_onion::keys::{ClientKey, ClientPublicKey};
use tearless_torrc::key_text::public_line;
use tempfile::TempDir;

use super::{Refusal, RunningConfig};

const AUTHORITY: &str = "DirAuthority test orport=5000 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:7000 \
    BBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBBB";

fn public(seed: u8) -> ClientPublicKey {
    ClientKey::from_bytes(&[seed; 32]).public()
}

fn service(directory: &std::path::Path) -> String {
    format!("HiddenServiceDir {}\nHiddenServicePort 80\n", directory.display())
}

fn running(text: &str) -> (TempDir, PathBuf, RunningConfig) {
    let dir = tempfile::tempdir().unwrap();
    let torrc = dir.path().join("torrc");
    fs::write(&torrc, text).unwrap();
    let config = RunningConfig::from_file(&torrc);
    (dir, torrc, config)
}

fn reload(config: &RunningConfig) -> Result<Vec<String>, Refusal> {
    config.reload().map(|candidate| config.commit(candidate))
}

#[test]
fn a_reload_changes_nothing_until_it_is_committed() {
    let (_dir, torrc, config) = running("SocksTimeout 1 minute\nLog warn stderr");
    fs::write(torrc, "SocksTimeout 60\nSafeSocks 1").unwrap();
    let candidate = config.reload().unwrap();
    assert!(candidate.config().options.safe_socks && !config.get().options.safe_socks);
    assert_eq!(config.commit(candidate), ["Log", "SafeSocks=1"]);
    assert!(config.get().options.safe_socks);
}

#[test]
fn a_bad_torrc_keeps_the_old_configuration_and_names_every_mistake() {
    let (_dir, torrc, config) = running("SafeSocks 1");
    let before = config.get();
    for (text, causes) in [
        ("SockPort 1\nSafeSocks maybe", &["line 1", "line 2"][..]),
        ("Log notice file /dev/null/log", &["Cannot open the log"]),
        ("DataDirectory /elsewhere\nSandbox 1", &["line 1: DataDirectory", "line 2", "restart"]),
        (AUTHORITY, &["DirAuthority", "restart"]),
        ("ORPort 127.0.0.1:9001 NoAdvertise\nORPort 9.9.9.9:9001 NoListen", &["ORPort", "restart"]),
    ] {
        fs::write(&torrc, text).unwrap();
        let refusal = reload(&config).unwrap_err().to_string();
        assert!(causes.iter().all(|cause| refusal.contains(cause)), "{refusal}");
        assert_eq!(config.get(), before);
    }
    fs::remove_file(torrc).unwrap();
    assert!(reload(&config).unwrap_err().to_string().contains("does not exist"));
}

#[test]
fn an_option_that_is_fixed_may_be_respelt() {
    let (_dir, torrc, config) = running("PostQuantum required");
    fs::write(torrc, "postquantum required\nRunAsDaemon 0\nContactInfo me").unwrap();
    assert_eq!(reload(&config).unwrap(), ["ContactInfo=me"]);
}

#[test]
fn a_launcher_can_turn_rereading_off() {
    let (_dir, torrc, config) = running("__ReloadTorrcOnSIGHUP 0\nSafeSocks 1");
    fs::remove_file(torrc).unwrap();
    assert!(reload(&config).unwrap().is_empty() && config.get().options.safe_socks);
}

#[test]
fn revoking_the_last_key_closes_a_service_instead_of_opening_it() {
    let keys = tempfile::tempdir().unwrap();
    let file = keys.path().join("authorized_clients/a.auth");
    fs::create_dir(file.parent().unwrap()).unwrap();
    let (_dir, torrc, config) = running(&service(keys.path()));
    let clients = || {
        reload(&config).unwrap();
        config.get().services[0].authorized_clients.clone()
    };
    assert_eq!(clients(), None);
    fs::write(&file, public_line(&public(1))).unwrap();
    assert_eq!(clients(), Some(vec![public(1)]));
    fs::remove_file(&file).unwrap();
    let restarted =
        || RunningConfig::from_file(&torrc).get().services[0].authorized_clients.clone();
    assert_eq!([clients(), restarted()], [Some(Vec::new()), Some(Vec::new())]);
    fs::remove_file(keys.path().join("tearless-private")).unwrap();
    assert_eq!([clients(), restarted()], [Some(Vec::new()), None]);
}
