//! Daemons that stop and start again.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tearless_lab::{Daemon, Endpoint, Ports, onion_address, quote, web};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{PATIENCE, Scene, fetch, host};

#[test]
fn a_restarted_client_works_from_its_cached_directory() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let _service = scene.daemon(Stock, "service", &host(&keys, &[(80, site.endpoint())]));
    let address = onion_address(&keys).unwrap();

    let client = scene.daemon(Ours, "client", &[]);
    assert_eq!(fetch(&client.socks(), &address, 80), "hello");
    assert!(client.stop().unwrap().success());
    let home = scene.path("client");
    let cached = stored_consensuses(&home.join("data"));
    assert!(!cached.is_empty(), "the client stored no consensus");

    // The authorities now seem to be down. A guard could still supply a consensus, but then the
    // stored one would be written again.
    let unused = Ports::anywhere(1).unwrap();
    let network = with_authorities_at(scene.network.torrc(), unused.first());
    let client = Daemon::start(&Ours.program(), &network, &home, &[]).unwrap();
    assert_eq!(fetch(&client.socks(), &address, 80), "hello");
    assert_eq!(stored_consensuses(&home.join("data")), cached);
}

/// The path, inode and modification time of each file under `directory` that holds a consensus.
fn stored_consensuses(directory: &Path) -> Vec<(PathBuf, u64, SystemTime)> {
    let mut found = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(stored_consensuses(&path));
        } else if fs::read_to_string(&path).is_ok_and(|text| text.contains("vote-status consensus"))
        {
            let metadata = path.metadata().unwrap();
            found.push((path, metadata.ino(), metadata.modified().unwrap()));
        }
    }
    found.sort();
    found
}

fn with_authorities_at(network: &str, port: u16) -> String {
    let redirect = |word: &str| {
        let prefix = ["orport=", "127.0.0.1:"].into_iter().find(|prefix| word.starts_with(prefix));
        prefix.map_or(word.to_owned(), |prefix| format!("{prefix}{port}"))
    };
    network.split(' ').map(redirect).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_data_directory_takes_one_daemon_at_a_time() {
    let scene = Scene::shared();
    let lines = [format!("DataDirectory {}", quote(&scene.path("data")))];
    let first = scene.daemon(Ours, "first", &lines);

    let home = scene.path("second");
    let mut second = Daemon::spawn(&Ours.program(), scene.network.torrc(), &home, &lines).unwrap();
    assert_eq!(second.wait(PATIENCE).unwrap().code(), Some(1));
    let log = second.log().to_lowercase();
    assert!(log.contains("another") && !log.contains("bootstrapped 100%"), "{log}");

    // SIGKILL, so the lock must not depend on an orderly exit.
    drop(first);
    scene.daemon(Ours, "third", &lines);
}

#[test]
fn our_client_finds_a_restarted_stock_service() {
    find_restarted_service(Stock);
}

#[test]
fn our_client_finds_our_restarted_service() {
    find_restarted_service(Ours);
}

fn find_restarted_service(implementation: Implementation) {
    let scene = Scene::shared();
    let keys = scene.path("keys");
    let [before, after] =
        ["before", "after"].map(|page| web::serve(Endpoint::Tcp(0), page).unwrap());
    let service = scene.daemon(implementation, "service", &host(&keys, &[(80, before.endpoint())]));
    let address = onion_address(&keys).unwrap();
    let client = scene.daemon(Ours, "client", &[]);
    assert_eq!(fetch(&client.socks(), &address, 80), "before");

    service.stop().unwrap();
    let _service = scene.daemon(implementation, "service", &host(&keys, &[(80, after.endpoint())]));
    let witness = scene.daemon(Stock, "witness", &[]);
    assert_eq!(fetch(&witness.socks(), &address, 80), "after");

    // The new descriptor is out, so one request is enough: the client has to try the old
    // introduction points, give them up and fetch again, all by itself.
    let stream = client.socks().connect(&address, 80).unwrap();
    assert_eq!(web::get(stream, &address, "/").unwrap(), "after");
}
