//! A service that is killed at any moment, or runs out of disk or of file descriptors.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use tearless_lab::{Daemon, Endpoint, onion_address, quote, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, eventually, fetch, host, on_a_new_circuit};

fn with_passes(home: &Path, backend: &Endpoint) -> Vec<String> {
    let mut lines = host(&home.join("keys"), &[(80, backend)]);
    lines.extend(["HiddenServiceOnionPass pow".into(), "HiddenServiceOnionPassPrice 1".into()]);
    lines.push(format!("DataDirectory {}", quote(&home.join("data"))));
    lines
}

#[test]
fn being_killed_while_starting_loses_no_key_and_needs_no_repair() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let home = scene.path("service");
    let lines = with_passes(&home, site.endpoint());
    let keys = home.join("keys");
    let spawn = || Daemon::spawn(&Ours.program(), scene.network.torrc(), &home, &lines).unwrap();
    // The files appear in this order, and the daemon dies soon after each.
    let mut first_key = None;
    for file in
        ["keys", "keys/hs_ed25519_secret_key", "keys/onion_pass", "data/cached-microdesc-consensus"]
    {
        for milliseconds in [0, 1, 5, 50] {
            let mut daemon = spawn();
            while !home.join(file).exists() {
                assert!(daemon.wait(Duration::ZERO).is_err(), "{}", daemon.log());
                sleep(Duration::from_micros(200));
            }
            sleep(Duration::from_millis(milliseconds));
            drop(daemon);
            let key = fs::read(keys.join("hs_ed25519_secret_key")).ok();
            assert!(first_key.is_none() || key == first_key);
            first_key = key;
        }
    }
    let _service = scene.daemon(Ours, "service", &lines);
    let client = scene.daemon(Stock, "client", &[]);
    assert_eq!(fs::read(keys.join("hs_ed25519_secret_key")).ok(), first_key);
    assert_eq!(fetch(&client.socks(), &onion_address(&keys).unwrap(), 80), "hello");
}

/// A file system of one megabyte, mounted in a namespace that ends with this.
struct SmallDisk(Child, PathBuf);

impl SmallDisk {
    fn mount(at: &Path) -> Self {
        fs::create_dir(at).unwrap();
        let disk = Self::try_mount(at, &[]).or_else(|| Self::try_mount(at, &["--map-root-user"]));
        disk.expect("mounting a small disk takes root, or user namespaces")
    }

    fn try_mount(at: &Path, flags: &[&str]) -> Option<Self> {
        let script = r#"mount -t tmpfs -o size=1m,mode=700 none "$0" && echo mounted && exec cat"#;
        let mut command = Command::new("unshare");
        command.args(flags).args(["--mount", "sh", "-c", script]).arg(at);
        let holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        let path = format!("/proc/{}/root{}", holder.id(), at.display());
        let mut disk = Self(holder, path.into());
        BufReader::new(disk.0.stdout.take()?).lines().next().map(|_| disk)
    }

    fn fill(&self) {
        let mut filler =
            File::options().append(true).create(true).open(self.1.join("filler")).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ended = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_service_goes_on_with_a_full_disk_and_starts_again_on_it() {
    let scene = Scene::shared();
    let disk = SmallDisk::mount(&scene.path("disk"));
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let lines = with_passes(&disk.1, site.endpoint());
    let mut service = scene.daemon(Ours, "service", &lines);
    let address = onion_address(&disk.1.join("keys")).unwrap();
    let client =
        scene.daemon(Ours, "client", &["OnionPass always".into(), "OnionPassWallet disk".into()]);
    let visit = || {
        let socks = on_a_new_circuit(&client.socks());
        assert_eq!(fetch(&socks, &address, 80), "hello");
    };
    visit();
    eventually(|| scene.path("client/data/tearless-wallet").exists());
    for _ in 0..2 {
        disk.fill();
        visit();
        drop(service);
        disk.fill();
        service = scene.daemon(Ours, "service", &lines);
        visit();
    }
}

/// A full disk still takes what fits in a file's last page, so this fills that page with records.
fn fill_record_of_spent_passes(directory: &Path) {
    const HEADER: usize = 54;
    let mut paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.to_string_lossy().contains("/spent-")).unwrap();
    let count = (rustix::param::page_size() - HEADER) as u64 / 8;
    let records: Vec<u8> = (0..count).flat_map(|_| rand::random::<[u8; 8]>()).collect();
    let mut bytes = fs::read(&path).unwrap()[..HEADER - 16].to_vec();
    bytes.extend(count.to_be_bytes().into_iter().chain(crc32fast::hash(&records).to_be_bytes()));
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    fs::write(path, [bytes, records].concat()).unwrap();
}

#[test]
fn a_pass_that_a_full_disk_cannot_record_is_refused_and_its_holder_gets_in_without() {
    let scene = Scene::shared();
    let disk = SmallDisk::mount(&scene.path("disk"));
    let home = scene.path("service");
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let mut lines = with_passes(&home, site.endpoint());
    lines.push("Log info stdout".into());
    // Only the passes are on it, so nothing else can free a page.
    DirBuilder::new().recursive(true).mode(0o700).create(home.join("keys")).unwrap();
    symlink(&disk.1, home.join("keys/onion_pass")).unwrap();
    let first = Daemon::spawn(&Ours.program(), scene.network.torrc(), &home, &lines).unwrap();
    eventually(|| disk.1.join("keys").exists());
    drop(first);
    fill_record_of_spent_passes(&disk.1);
    disk.fill();

    let service = scene.daemon(Ours, "service", &lines);
    let address = onion_address(&home.join("keys")).unwrap();
    let client =
        scene.daemon(Ours, "client", &["OnionPass always".into(), "OnionPassWallet disk".into()]);
    eventually(|| {
        let socks = on_a_new_circuit(&client.socks());
        assert_eq!(fetch(&socks, &address, 80), "hello");
        service.log().contains("Cannot write the record of spent passes")
    });
    assert!(!service.log().contains("met a client with a pass"));
}

#[test]
fn without_file_descriptors_a_service_sheds_load_and_does_not_spin() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let mut lines = host(&keys, &[(80, site.endpoint())]);
    lines.push(format!("PidFile {}", quote(&scene.path("pid"))));
    let service = scene.daemon(Ours, "service", &lines);
    let client = scene.daemon(Ours, "client", &[]);
    let address = onion_address(&keys).unwrap();
    let open = client.socks().connect_within(crate::harness::PATIENCE, &address, 80).unwrap();

    let pid = fs::read_to_string(scene.path("pid")).unwrap().trim().parse().unwrap();
    let usual = getrlimit(Resource::Nofile);
    let limit =
        |current| prlimit(Pid::from_raw(pid), Resource::Nofile, Rlimit { current, ..usual });
    limit(Some(3)).unwrap();
    let _unaccepted: Vec<_> = (0..10).map(|_| service.socks().proxy().connect().unwrap()).collect();
    assert!(client.socks().connect(&address, 80).is_err());
    let before = service.cpu_time().unwrap();
    let watched = Duration::from_secs(10);
    sleep(watched);
    assert!(service.cpu_time().unwrap() - before < watched / 5);
    assert_eq!(service.log().matches("Cannot accept").count(), 1);
    assert_eq!(web::get(open, &address, "/").unwrap(), "hello");

    limit(usual.maximum).unwrap();
    assert_eq!(fetch(&client.socks(), &address, 80), "hello");
}
