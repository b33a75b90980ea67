//! Client authorisation with tor's files, between stock tor and us in each role.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::process::Command;

use tearless_lab::{Endpoint, Ports, Server, SocksError, quote, web};
use tearless_proto::onion::DescriptorError;

use super::{Reloadable, tearless};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::assert_ends;
use crate::harness::{
    Scene, TEARLESS, eventually, fetch, for_each_pairing, for_one_try, host, on_a_new_circuit,
    wait_for_log,
};

const INTRODUCTION_FAILED: u8 = 0xf2;
const MISSING_KEY: u8 = 0xf4;
const WRONG_KEY: u8 = 0xf5;
const DEAD_PORT: u16 = 81;

/// A service that has not started yet.
struct Site {
    scene: Scene,
    address: String,
    backend: Server,
    unused: Ports,
}

impl Site {
    fn new() -> Self {
        let scene = Scene::shared();
        let address = tearless(&scene.path(""), &["key", "new", "site"], "").unwrap();
        let backend = web::serve(Endpoint::Tcp(0), "members only").unwrap();
        Self { scene, address: address.trim().into(), backend, unused: Ports::anywhere(1).unwrap() }
    }

    /// Puts a new pair of keys in the directory `NAME-keys`, and the public one where `to` says.
    fn make_key(&self, name: &str, to: &str) {
        let arguments = ["key", "client", "site", name, "--out", &format!("{name}-keys")];
        tearless(&self.scene.path(""), &arguments, "").unwrap();
        let public = self.scene.path(&format!("{name}-keys/{name}.auth"));
        fs::rename(public, self.scene.path(to)).unwrap();
    }

    fn start(&self, implementation: Implementation) -> Reloadable {
        let ports =
            [(80, self.backend.endpoint()), (DEAD_PORT, &Endpoint::Tcp(self.unused.first()))];
        let lines = host(&self.scene.path("site"), &ports);
        Reloadable::start(&self.scene, implementation, "service", &lines)
    }

    /// A client with whatever is in `NAME-keys`.
    fn visitor(&self, implementation: Implementation, name: &str) -> Reloadable {
        let keys = self.scene.path(&format!("{name}-keys"));
        DirBuilder::new().recursive(true).mode(0o700).create(&keys).unwrap();
        let lines = [format!("ClientOnionAuthDir {}", quote(&keys)), "Log info stdout".into()];
        Reloadable::start(&self.scene, implementation, name, &lines)
    }

    #[track_caller]
    fn assert_admits(&self, visitor: &Reloadable) {
        assert_eq!(fetch(&visitor.daemon.socks(), &self.address, 80), "members only");
    }

    /// Waits out a descriptor that is not published yet, but never a success.
    #[track_caller]
    fn assert_refuses(&self, visitor: &Reloadable, code: u8) {
        eventually(|| match visitor.daemon.socks().connect(&self.address, 80) {
            Err(SocksError::Refused(given)) => given == code,
            other => panic!("expected a refusal, not {other:?}"),
        });
    }
}

for_each_pairing!(a_missing_key_a_wrong_key_and_a_dead_backend_are_told_apart);
fn a_missing_key_a_wrong_key_and_a_dead_backend_are_told_apart(
    client: Implementation,
    service: Implementation,
) {
    let site = Site::new();
    site.make_key("alice", "site/authorized_clients/alice.auth");
    site.make_key("mallory", "unlisted.auth");
    let _service = site.start(service);
    let [alice, mallory, stranger] =
        ["alice", "mallory", "stranger"].map(|n| site.visitor(client, n));

    site.assert_admits(&alice);
    site.assert_refuses(&stranger, MISSING_KEY);
    site.assert_refuses(&mallory, WRONG_KEY);
    let dead = alice.daemon.socks().connect(&site.address, DEAD_PORT);
    assert!(matches!(dead, Err(SocksError::Refused(0x01 | 0x05))), "{dead:?}");

    if client == Ours {
        eventually(|| stranger.daemon.log().contains(&DescriptorError::Restricted.to_string()));
        eventually(|| mallory.daemon.log().contains(&DescriptorError::WrongKey.to_string()));
        let is_notice = |line: &str| !line.contains("[info]") && line.contains("authoris");
        assert!(!(stranger.daemon.log() + &mallory.daemon.log()).lines().any(is_notice));
        assert!(!(stranger.daemon.log() + &mallory.daemon.log()).contains(&site.address[..16]));
        let key = |name| site.scene.path(&format!("{name}-keys/alice.auth_private"));
        fs::copy(key("alice"), key("stranger")).unwrap();
        stranger.reload();
        site.assert_admits(&stranger);
    }
}

#[test]
fn a_malformed_key_admits_nobody_until_it_is_mended() {
    let site = Site::new();
    site.make_key("alice", "alice.auth");
    let good = site.scene.path("alice.auth");
    let listed = site.scene.path("site/authorized_clients/a.auth");
    fs::write(&listed, &fs::read(&good).unwrap()[..60]).unwrap();
    let service = site.start(Ours);
    wait_for_log(&service.daemon, "nobody can connect");
    site.assert_refuses(&site.visitor(Stock, "stranger"), MISSING_KEY);

    fs::copy(good, listed).unwrap();
    service.reload();
    site.assert_admits(&site.visitor(Stock, "alice"));
}

#[test]
fn a_reload_revokes_keys_down_to_the_last() {
    let site = Site::new();
    let listed = |name| format!("site/authorized_clients/{name}.auth");
    for name in ["alice", "bob"] {
        site.make_key(name, &listed(name));
    }
    let service = site.start(Ours);
    let bob = site.visitor(Stock, "bob");
    site.assert_admits(&bob);

    fs::remove_file(site.scene.path(&listed("bob"))).unwrap();
    service.reload();
    // He holds the old descriptor. Each name takes a circuit of its own, as his first stays open.
    let bob_is_shut_out = || {
        let socks = for_one_try(&bob.daemon.socks());
        matches!(socks.connect(&site.address, 80), Err(SocksError::Refused(WRONG_KEY)))
    };
    eventually(bob_is_shut_out);
    site.assert_admits(&site.visitor(Stock, "alice"));

    fs::remove_file(site.scene.path(&listed("alice"))).unwrap();
    service.reload_until("no client key left");
    site.assert_refuses(&site.visitor(Stock, "stranger"), MISSING_KEY);
}

#[test]
fn a_typo_holds_up_no_revocation_and_the_revoked_clients_circuit_can_be_ended() {
    let site = Site::new();
    let listed = |name| format!("site/authorized_clients/{name}.auth");
    for name in ["alice", "bob"] {
        site.make_key(name, &listed(name));
    }
    // Without the dead port, so that nothing but the reload can make `status` fail.
    let lines = host(&site.scene.path("site"), &[(80, site.backend.endpoint())]);
    let service = Reloadable::start(&site.scene, Ours, "service", &lines);
    // Stock tor opens no more streams once it has a descriptor that it cannot read, but ours does.
    let bob = site.visitor(Ours, "bob");
    site.assert_admits(&bob);
    let run = |arguments: &[&str]| {
        let mut command = Command::new(TEARLESS);
        command.args(arguments).args(["--data-directory", "service/data"]);
        let output = command.current_dir(site.scene.path("")).output().unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };

    fs::remove_file(site.scene.path(&listed("bob"))).unwrap();
    service.edit(|torrc| torrc + "\nSockPort 1\n");
    service.reload_until("Keeping the old configuration");
    let newcomer = || on_a_new_circuit(&bob.daemon.socks());
    eventually(|| {
        let outcome = newcomer().connect(&site.address, 80);
        matches!(outcome, Err(SocksError::Refused(INTRODUCTION_FAILED | WRONG_KEY)))
    });
    let alice = site.visitor(Stock, "alice");
    site.assert_admits(&alice);
    eventually(|| run(&["status", "--check"]).0 == Some(3));
    let (_, shown) = run(&["status"]);
    assert!(shown.contains("reload was refused") && shown.contains("SockPort"), "{shown}");
    assert!(shown.lines().any(|line| line.split_whitespace().eq(["access", "private"])), "{shown}");

    // Bob's first circuit has outlasted his key.
    let held = bob.daemon.socks().connect(&site.address, 80).unwrap();
    let (code, said) = run(&["disconnect", "site"]);
    assert!(code == Some(0) && said.starts_with("Ended "), "{said}");
    assert_ends(&held);
    assert!(bob.daemon.socks().connect(&site.address, 80).is_err());
    site.assert_admits(&alice);

    tearless(&site.scene.path(""), &["key", "new", "other"], "").unwrap();
    assert!(run(&["disconnect", "other"]).1.contains("hosts no such service"));
    service.edit(|torrc| torrc.replace("SockPort 1", ""));
    service.reload();
    eventually(|| run(&["status", "--check"]).0 == Some(0));
}
