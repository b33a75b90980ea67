//! The image of `packaging/container`, laid out in namespaces as an engine would: a read-only root,
//! read-only keys of root's, a volume for state, and the image's own user, torrc, command and health
//! check. The machine's `/usr` stands in for the base image.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tearless_lab::{Scratch, SocksError, public_rules, quote};

use super::{OFFLINE, can_switch_user, shell, tree};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, TEARLESS, eventually, fetch, on_a_new_circuit};

const DOCKERFILE: &str = include_str!("../../../../../packaging/container/Dockerfile");
const TORRC: &str = include_str!("../../../../../packaging/container/torrc");
const COMPOSE: &str = include_str!("../../../../../packaging/container/compose.yaml");
const BY_PASS: &str = "met a client with a pass";
const MISSING_KEY: u8 = 0xf4;

/// Mounts the container's files, and runs its arguments in there as `$ID`.
const ENGINE: &str = r#"
set -e
mount -t tmpfs -o mode=755 image root
mkdir root/usr root/dev root/proc root/etc root/etc/tearless
mount --bind -o ro /usr root/usr
for name in bin lib lib64 sbin; do ln -s usr/$name root/$name; done
mount -t tmpfs -o mode=755 programs root/usr/local
mkdir root/usr/local/bin
touch root/usr/local/bin/tearless root/dev/null root/dev/urandom
mount --bind "$TEARLESS" root/usr/local/bin/tearless
for device in null urandom; do mount --bind /dev/$device root/dev/$device; done
mkdir root/dev/shm
mount -t tmpfs shm root/dev/shm
mount -t proc proc root/proc
cp torrc root/etc/tearless/torrc
chroot root sh -c "$SET_UP"
mount --bind state root/var/lib/tearless
mount --bind -o ro torrc.d root/etc/tearless/torrc.d
if [ -d each ]; then
    for file in each/*; do
        touch "root/keys/${file#each/}"
        mount --bind -o ro "$file" "root/keys/${file#each/}"
    done
else
    mount --bind -o ro keys root/keys
    mount -o remount,bind,ro root
fi
exec chroot root setpriv --reuid "$ID" --regid "$ID" --clear-groups --no-new-privs \
    --pdeathsig KILL "$@"
"#;

/// Puts the files of `$FILES` in `keys` with `$MODE` as a kubelet does, in place of any before.
const KUBELET: &str = r#"
mkdir -p keys && chmod 1777 keys && cd keys
new=$(mktemp -d ..2026_XXXXXX)
(cd ../made && cp -r --parents $FILES "../keys/$new")
chgrp -R "$ID" "$new"
find "$new" -type d -exec chmod 755 {} + -o -exec chmod "$MODE" {} +
old=$(readlink ..data || true)
ln -s "$new" ..data_tmp && mv -T ..data_tmp ..data
for path in "$new"/*; do ln -sfn "..data/${path##*/}" .; done
find . -maxdepth 1 -xtype l -delete
rm -rf "$old"
"#;

/// What follows the last such instruction in the Dockerfile.
fn instruction(name: &str) -> String {
    let text = DOCKERFILE.replace("\\\n", "");
    text.lines().rev().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
}

fn words(name: &str) -> Vec<String> {
    serde_json::from_str(&instruction(name)).unwrap()
}

fn user() -> String {
    instruction("USER").split(':').next().unwrap().to_owned()
}

/// The directory with what is mounted into a container.
struct Host(PathBuf);

impl Host {
    /// `lines` must name a private network. There is none without root.
    fn new(home: PathBuf, lines: &str) -> Option<Self> {
        assert!(lines.contains("DirAuthority "));
        fs::create_dir_all(home.join("root")).unwrap();
        if !can_switch_user(&home.join("root")) {
            return None;
        }
        let host = Self(home);
        host.shell("install -d -m 700 -o $ID -g $ID state; mkdir torrc.d");
        fs::write(host.0.join("torrc"), TORRC).unwrap();
        fs::write(host.0.join("torrc.d/network"), lines).unwrap();
        Some(host)
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        shell(&self.0, &format!("ID={}\n{script}", user()))
    }

    fn mount_as_kubernetes(&self, mode: &str, files: &str) {
        self.shell(&format!("MODE={mode} FILES='{files}'\n{KUBELET}"));
    }

    /// Answers `hello` on loopback, and puts that in the torrc for the compose file's address.
    fn serve_site(&self) {
        let address = Ipv4Addr::new(127, 77, rand::random(), rand::random_range(1..255));
        let site = COMPOSE.split_once("ipv4_address: ").unwrap().1.split_once('}').unwrap().0;
        assert!(TORRC.contains(&format!("HiddenServicePort 80 {site}:8080")));
        fs::write(self.0.join("torrc"), TORRC.replace(site, &address.to_string())).unwrap();
        let listener = TcpListener::bind((address, 8080)).unwrap();
        let is_over = self.0.join("site-is-down");
        thread::spawn(move || {
            for mut visit in listener.incoming().flatten().take_while(|_| !is_over.exists()) {
                thread::spawn(move || {
                    let mut lines = BufReader::new(&visit).lines().map_while(Result::ok);
                    if lines.any(|line| line.is_empty()) {
                        let _gone = visit.write_all(b"HTTP/1.0 200 OK\r\n\r\nhello");
                    }
                });
            }
        });
    }

    fn run(&self, more: &[&str]) -> Container {
        let log = self.0.join("log");
        let output = File::create(&log).unwrap();
        let mut engine = Command::new("setpriv");
        engine.args([
            "--pdeathsig",
            "KILL",
            "unshare",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
        ]);
        engine.args(["sh", "-c", ENGINE, "engine"]).args(words("ENTRYPOINT")).args(words("CMD"));
        engine.args(more).current_dir(&self.0).env_clear();
        engine.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin").env("TEARLESS", TEARLESS);
        engine.env("ID", user()).env("SET_UP", instruction("RUN"));
        let engine = engine.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
        Container { engine, log }
    }

    /// A container that has started, or else its log. `--verify-config` must foretell which.
    #[track_caller]
    fn start(&self) -> Result<Container, String> {
        let before = tree(&self.0.join("state"));
        let mut check = self.run(&["--verify-config"]);
        let is_valid = check.engine.wait().unwrap().success();
        let foretold = check.log();
        assert_eq!(tree(&self.0.join("state")), before);
        let mut container = self.run(&[]);
        let has_started = |it: &Container| it.log().contains("Bootstrapped 0%");
        eventually(|| container.engine.try_wait().unwrap().is_some() || has_started(&container));
        assert_eq!(is_valid, has_started(&container), "{foretold}");
        if is_valid { Ok(container) } else { Err(container.log()) }
    }
}

struct Container {
    engine: Child,
    log: PathBuf,
}

impl Container {
    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Its process 1, by the id that it has outside.
    fn first_process(&self) -> Option<Pid> {
        let id = self.engine.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?;
        Pid::from_raw(children.trim().parse().ok()?)
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.first_process().unwrap(), signal).unwrap();
    }

    /// Runs `script` inside, as `docker exec` does. Returns its output if it succeeds.
    fn exec(&self, script: &str) -> Option<String> {
        let target = self.first_process().unwrap().as_raw_pid().to_string();
        let mut enter = Command::new("nsenter");
        enter.args(["--target", &target, "--mount", "--pid", "--root", "--wd"]);
        enter.args(["--setuid", &user(), "--setgid", &user(), "sh", "-c", script]).env_clear();
        let output = enter.env("PATH", "/usr/local/bin:/usr/bin").output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
    }

    fn is_healthy(&self) -> bool {
        self.exec(instruction("HEALTHCHECK").split_once(" CMD ").unwrap().1).is_some()
    }

    fn stop(mut self) {
        self.signal(Signal::TERM);
        assert!(self.engine.wait().unwrap().success());
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if let Ok(None) = self.engine.try_wait() {
            // The engine ends once all in the container has, and so has let go of the lock.
            match self.first_process() {
                Some(first) => drop(kill_process(first, Signal::KILL)),
                None => drop(self.engine.kill()),
            }
            let _reaped = self.engine.wait();
        }
        if thread::panicking() {
            eprintln!(
                "---- the container's log ends with:\n{}",
                tearless_lab::log_tail(&self.log, 40)
            );
        }
    }
}

fn on_network(scene: &Scene, more: &str) -> Option<Host> {
    let home = scene.path("container");
    let lines = format!(
        "{}\nOutboundBindAddress {}\n+Log info stdout\nHiddenServiceOnionPassPrice 1\n{more}",
        scene.network.torrc(),
        public_rules::address_of(&home),
    );
    let host = Host::new(home, &lines)?;
    host.serve_site();
    Some(host)
}

/// Each pass that is spent makes one of these logs longer.
fn bytes_of_spent_logs(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).unwrap().flatten();
    let logs = files.filter(|file| file.file_name().to_string_lossy().starts_with("spent-"));
    logs.flat_map(|log| log.metadata()).map(|found| found.len()).sum()
}

#[test]
fn the_image_serves_a_site_and_its_passes_outlast_a_kill() {
    let scene = Scene::public_rules(Stock);
    let Some(host) = on_network(&scene, "") else { return };
    let address = host.shell("tearless key new keys; chgrp -R $ID keys; chmod -R g+rX keys");
    let address = address.trim();
    let keys = tree(&host.0.join("keys"));

    let container = host.start().unwrap();
    eventually(|| container.is_healthy());
    assert_eq!(container.exec("tearless key address /keys").unwrap().trim(), address);
    assert!(container.exec("tearless status").unwrap().contains(address));
    assert!(!container.log().contains("secret key"));
    assert_eq!(fetch(&scene.daemon(Stock, "stock", &[]).socks(), address, 80), "hello");

    let lines = ["OnionPass always", "OnionPassBatch 4", "OnionPassWallet disk", "Log info stdout"];
    let lines = lines.map(String::from);
    let visitor = scene.daemon(Ours, "visitor", &lines);
    let visit_by_pass = |container: &Container| {
        eventually(|| {
            assert_eq!(fetch(&on_a_new_circuit(&visitor.socks()), address, 80), "hello");
            container.log().contains(BY_PASS)
        });
    };
    let passes = host.0.join(host.shell("echo state/tearless-services/*/onion_pass").trim());
    let unspent = bytes_of_spent_logs(&passes);
    visit_by_pass(&container);
    let pass_keys = fs::read(passes.join("keys")).unwrap();
    drop(container);
    let spent = bytes_of_spent_logs(&passes);
    assert!(spent > unspent);

    let container = host.start().unwrap();
    eventually(|| container.is_healthy());
    visit_by_pass(&container);
    assert!(bytes_of_spent_logs(&passes) > spent);
    assert_eq!(fs::read(passes.join("keys")).unwrap(), pass_keys);

    host.shell("touch site-is-down");
    eventually(|| !container.is_healthy());
    container.stop();
    assert_eq!(tree(&host.0.join("keys")), keys);
}

#[test]
fn a_confined_private_service_runs_on_a_delegation_in_a_kubernetes_secret() {
    let scene = Scene::public_rules(Stock);
    let Some(host) = on_network(&scene, "Sandbox 1") else { return };
    let address = host.shell("tearless key new offline");
    let address = address.trim();
    host.shell(
        "tearless key client offline alice --out alice
         mv alice/alice.auth offline/authorized_clients
         tearless key delegate offline made --days 2",
    );
    let files = "tearless-delegation authorized_clients/alice.auth";
    host.mount_as_kubernetes("0440", files);
    let container = host.start().unwrap();
    eventually(|| container.is_healthy());
    let key = [format!("ClientOnionAuthDir {}", quote(&host.0.join("alice")))];
    assert_eq!(fetch(&scene.daemon(Stock, "alice", &key).socks(), address, 80), "hello");
    let stranger = scene.daemon(Stock, "stranger", &[]);
    eventually(|| {
        matches!(stranger.socks().connect(address, 80), Err(SocksError::Refused(MISSING_KEY)))
    });
    container.exec(&format!("tearless pass rotate {address}")).unwrap();

    // The kubelet swaps in a longer delegation, without the client.
    let ends = || {
        let report = container.exec("tearless status --json")?;
        let report: Value = serde_json::from_str(&report).unwrap();
        report["services"][0]["delegation_ends"].as_str().map(str::to_owned)
    };
    eventually(|| ends().is_some());
    let first = ends();
    host.shell("tearless key delegate offline made --days 9");
    host.mount_as_kubernetes("0440", "tearless-delegation");
    container.signal(Signal::HUP);
    eventually(|| ends() > first && container.log().contains("nobody can connect"));
    container.stop();
    assert!(host.start().unwrap().log().contains("nobody can connect"));
}

#[test]
fn keys_are_taken_as_each_platform_mounts_them_and_its_advice_works() {
    const BARE: &str = "hs_ed25519_secret_key tearless-public";
    const EXPOSED: &str = "give it mode 0440 and group 65532 where it is mounted from";
    let scratch = Scratch::new().unwrap();
    let Some(host) = Host::new(scratch.path().join("host"), OFFLINE) else { return };
    let log = || host.start().unwrap().log();
    let refusal = || host.start().err().unwrap();

    host.shell("mkdir keys");
    assert!(refusal().contains("Make one with `tearless key new DIR`, and mount DIR there"));
    let address = host.shell("rmdir keys; tearless key new keys; cp -a keys made");
    assert!(refusal().contains("Give it mode 0750 and group 65532 where it is mounted from"));
    host.shell("chmod 0750 keys; chgrp $ID keys");
    assert!(refusal().contains("Give it mode 0440 and group 65532 where it is mounted from"));
    host.shell("chmod -R g+rX keys; chgrp -R $ID keys; chown 1234 keys");
    assert!(refusal().contains("Give it to root where it is mounted from"));
    host.shell("chown root keys");
    for fault in ["touch", "install -d -m 700", "install -d -m 755"] {
        host.shell(&format!("{fault} state/tearless-services"));
        assert!(refusal().contains("Check the path, its owner"), "{fault}");
        host.shell("rm -r state/tearless-services");
    }
    let said = log();
    assert!(!said.contains("secret key") && !said.contains(&address[..20]), "{said}");
    let state = said.split_once("state goes in \"").unwrap().1.split('"').next().unwrap();

    host.shell("rm -r keys");
    for (mode, is_exposed) in [("0644", true), ("0444", true), ("0440", false)] {
        host.mount_as_kubernetes(mode, BARE);
        let container = host.start().unwrap();
        assert_eq!(container.log().contains(EXPOSED), is_exposed, "{mode}");
        container.exec(&format!("test -s {state}/onion_pass/keys")).unwrap();
    }

    // A secret holds no empty directory, so nothing shows that this key's service was public.
    host.mount_as_kubernetes("0440", "hs_ed25519_secret_key hs_ed25519_public_key hostname");
    assert!(refusal().contains("leaving an empty file tearless-public where it is mounted from"));
    host.shell("truncate -s 0 made/tearless-public");
    host.mount_as_kubernetes("0440", BARE);
    log();

    // The mount still says that the service is public, and cannot be marked otherwise.
    host.shell("tearless key client made bob --out bob; mv bob/bob.auth made/authorized_clients");
    host.mount_as_kubernetes("0440", &format!("{BARE} authorized_clients/bob.auth"));
    assert!(!log().contains("nobody can connect"));
    host.mount_as_kubernetes("0440", BARE);
    let closed = log();
    assert!(closed.contains("nobody can connect"), "{closed}");
    assert!(closed.contains(&format!("with: rm '{state}/tearless-private'\n")), "{closed}");
    host.shell("rm state/tearless-services/*/tearless-private");
    assert!(!log().contains("nobody can connect"));

    // Docker's secrets are single files, in a directory of root's that is not read-only.
    host.shell(&format!("mkdir each; cd made; install -m 0444 {BARE} ../each"));
    assert!(log().contains(EXPOSED));
}

#[test]
fn pass_keys_beside_keys_that_become_read_only_are_never_copied_and_can_be_moved() {
    let scratch = Scratch::new().unwrap();
    let Some(host) = Host::new(scratch.path().join("host"), OFFLINE) else { return };
    let lines = "HiddenServiceDir @/keys\nHiddenServicePort 80\nHiddenServiceOnionPass pow";
    let earlier = host.0.join("earlier");
    super::start_offline(Ours, &earlier, lines).unwrap().stop().unwrap();
    host.shell("mv earlier/keys .; chgrp -R $ID keys; chmod -R g+rX keys");
    let old = fs::read(host.0.join("keys/onion_pass/keys")).unwrap();
    let in_use = || host.shell("cat state/tearless-services/*/onion_pass/keys | sha256sum");
    let beside = host.shell("sha256sum <keys/onion_pass/keys");

    assert!(host.start().unwrap().log().contains("visitors will have to earn new passes"));
    assert_ne!(in_use(), beside);
    assert_eq!(fs::read(host.0.join("keys/onion_pass/keys")).unwrap(), old);
    assert!(!host.start().unwrap().log().contains("earn new passes"));

    host.shell(
        "cd state/tearless-services/*; rm -r onion_pass
         mv ../../../keys/onion_pass .; chown -R $ID onion_pass",
    );
    assert!(!host.start().unwrap().log().contains("earn new passes"));
    assert_eq!(in_use(), beside);
}
