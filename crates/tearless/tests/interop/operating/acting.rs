//! How commands find a daemon that has no control port, and who may give them.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use tearless_lab::{Endpoint, Scratch, web};

use super::{NOBODY, OFFLINE, can_switch_user, start_offline, words};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Running, Scene, TEARLESS, fetch, port_of};

/// Debian's paths, in a mount namespace of their own. A second daemon runs in `~/.tor`, which is
/// where the torrc alone would lead.
const DEBIAN: &str = r#"
set -ex
mount -t tmpfs none /var/lib
mount -t tmpfs none /usr/share
mkdir /usr/share/tor
defaults=/usr/share/tor/tor-service-defaults-torrc
echo 'DataDirectory /var/lib/tor' >$defaults
"$0" --defaults-torrc /dev/null -f other >/dev/null &
other=$!
"$0" --defaults-torrc $defaults -f torrc >/dev/null &
debians=$!
trap 'kill $other $debians' EXIT
until test -s /var/lib/tor/site/hostname && "$0" status --data-directory .tor; do
    kill -0 $other $debians
    sleep 0.2
done
address=$(cat /var/lib/tor/site/hostname)
until "$0" status -f torrc | grep "$address"; do kill -0 $debians; sleep 0.2; done
"$0" status 2>&1 | grep 'several daemons'
"$0" pass rotate "$address" -f torrc
"$0" pass grant 1 1 -f torrc 2>&1 | grep 'No visitor has that circuit'
"$0" pass keep "$address" -f torrc | grep /var/lib/tor
"$0" disconnect "$address" -f torrc
"$0" client add "$address" alice | grep 'taken that up'
"$0" drain -f torrc
wait $debians
debians=
"$0" drain -f torrc 2>&1 | grep 'no daemon is running'
kill -STOP $other
refusal=$("$0" drain -f torrc 2>&1) || true
kill -CONT $other
echo "$refusal" | grep 'may be frozen; if you mean it'
"$0" drain
wait $other
trap - EXIT
"$0" pass list -f torrc | grep "$address"
"$0" client list "$address" -f torrc | grep 'alice  *admitted'
"#;

#[test]
fn every_command_finds_the_daemon_under_debians_defaults_file() {
    let scene = Scene::shared();
    let site =
        "HiddenServiceDir /var/lib/tor/site\nHiddenServicePort 80\nHiddenServiceOnionPass pow";
    fs::write(scene.path("torrc"), format!("{OFFLINE}SocksPort 0\n{site}")).unwrap();
    fs::write(scene.path("other"), format!("{OFFLINE}SocksPort 0")).unwrap();
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command.args(["--mount", "sh", "-c", DEBIAN, TEARLESS]).current_dir(scene.path(""));
    command.env("HOME", scene.path("")).env_remove("XDG_STATE_HOME");
    Running::start(&scene, "debian", &mut command).finish("");
}

#[test]
fn root_acts_for_the_daemons_user_and_another_user_cannot() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    if !can_switch_user(home) {
        return;
    }
    fs::set_permissions(home, fs::Permissions::from_mode(0o755)).unwrap();
    let lines = "User nobody\nDataDirectoryGroupReadable 1\nHiddenServiceDir @/data/site\n\
                 HiddenServicePort 80";
    let _daemon = start_offline(Ours, home, lines).unwrap();
    for name in ["alice", "bob"] {
        let said = words(home, &format!("client add data/site {name}")).unwrap();
        assert!(said.contains("taken that up"), "{said}");
    }
    words(home, "client revoke data/site alice").unwrap();
    assert!(words(home, "client list data/site").unwrap().contains("bob    admitted"));
    fs::write(home.join("passphrase"), "correct horse").unwrap();
    words(home, "backup saved.age data/site --passphrase-file passphrase").unwrap();
    fs::create_dir(home.join("new")).unwrap();
    chown(home.join("new"), Some(NOBODY), None).unwrap();
    words(home, "restore saved.age new --passphrase-file passphrase").unwrap();
    let mut paths = vec![home.join("data"), home.join("new")];
    while let Some(path) = paths.pop() {
        assert_eq!(path.metadata().unwrap().uid(), NOBODY, "{path:?}");
        paths.extend(fs::read_dir(path).into_iter().flatten().map(|it| it.unwrap().path()));
    }

    // Not even the group that may read the data directory can command the daemon.
    let program = home.join("tearless");
    fs::copy(TEARLESS, &program).unwrap();
    let mut drain = Command::new(program);
    drain.args(["drain", "--data-directory", "data"]).current_dir(home);
    drain.uid(NOBODY - 1).gid(home.join("data").metadata().unwrap().gid());
    // A child that another test is starting may still hold the new file open.
    let mut said = None;
    crate::harness::eventually(|| {
        said = drain.output().ok();
        said.is_some()
    });
    assert!(String::from_utf8(said.unwrap().stderr).unwrap().contains("cannot look in"));
    words(home, "status --data-directory data").unwrap();
}

#[test]
fn serve_takes_a_host_name_and_a_unix_socket() {
    let scene = Scene::shared();
    fs::write(scene.path("network.torrc"), scene.network.torrc()).unwrap();
    let named = web::serve(Endpoint::Tcp(0), "by name").unwrap();
    let _socket = web::serve(Endpoint::Unix(scene.path("a b.sock")), "by socket").unwrap();
    let targets = [format!("localhost:{}", port_of(named.endpoint())), "unix:a b.sock".into()];
    let serving = targets.map(|target| {
        let mut serve = Command::new(TEARLESS);
        serve.env_clear().env("HOME", scene.path("")).current_dir(scene.path(""));
        serve.args(["serve", &target, "-f", "network.torrc"]);
        Running::start(&scene, &target[..4], &mut serve)
    });
    let visitor = scene.daemon(Stock, "visitor", &[]);
    for (running, page) in serving.iter().zip(["by name", "by socket"]) {
        assert_eq!(fetch(&visitor.socks(), &running.wait_for_address(), 80), page);
    }
}
