//! Services that change while they run, and those that keep nothing on disk.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_dir::Purpose;
use tearless_proto::onion::ClientKey;
use tearless_service::{Config, Earning, PassConfig};
use tokio::time::sleep;

use crate::machine::Machine;
use crate::world::{ECHO, TYPICAL, World, round_trip};

const SETTLE: Duration = Duration::from_secs(10);

#[tokio::test(start_paused = true)]
async fn a_client_who_is_struck_off_cannot_use_the_descriptor_that_it_holds() {
    let mut world = World::typical(8, &[]).await;
    let keys = [(); 2].map(|()| ClientKey::generate(&mut rand::rng()));
    let both = Some(keys.iter().map(ClientKey::public).collect());
    let mut machine = Machine::start(&mut world, |config| config.authorized_clients = both).await;
    sleep(SETTLE).await;
    let address = machine.address();
    let [kept, struck] = [world.visitor(TYPICAL).await, world.visitor(TYPICAL).await];
    assert_eq!(kept.connect(&address, ECHO).await.err(), Some(0xf4));
    for (visitor, key) in [&kept, &struck].into_iter().zip(&keys) {
        visitor.client.set_key(machine.service.address(), Some(key.clone()));
        visitor.connect(&address, ECHO).await.unwrap();
    }

    // A restart must not bring the old points back either.
    machine.config.authorized_clients = Some(vec![keys[0].public()]);
    machine.service.reconfigure(machine.config.clone()).unwrap();
    for _ in 0..2 {
        sleep(SETTLE).await;
        assert!(matches!(struck.connect(&address, ECHO).await, Err(0xf2 | 0xf5)));
        round_trip(&mut kept.connect(&address, ECHO).await.unwrap()).await;
        machine = machine.restart(sleep(SETTLE)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_service_takes_up_passes_without_dropping_a_stream() {
    let mut world = World::typical(8, &[]).await;
    let machine = Machine::start(&mut world, |config| config.directory = None).await;
    sleep(SETTLE).await;
    let address = machine.address();
    let mut client = tearless_client::Config::default();
    let mut early = world.visitor(TYPICAL).await.connect(&address, ECHO).await.unwrap();

    let passes = Some(PassConfig { price: 0, ..PassConfig::new(Earning::Work) });
    machine.service.reconfigure(Config { passes, ..machine.config.clone() }).unwrap();
    client.passes.spending = Spending::Always;
    client.passes.storage = Storage::Disk;
    let visitor = world.visitor_with(TYPICAL, client).await;
    for _ in 0..2 {
        // Earning on a silent circuit takes up to half a minute.
        sleep(4 * SETTLE).await;
        let _earning = visitor.connect(&address, ECHO).await.unwrap();
    }
    let status = machine.service.status();
    assert_eq!((status.passes_issued, status.requests.pass.launched), (30, 1));
    round_trip(&mut early).await;
    let unused = machine.network.config().data_directory.join("service");
    assert_eq!(unused.read_dir().unwrap().count(), 0);
}

/// Each file under `path`, with its contents and the time of its inode's last change.
fn traces(path: &Path) -> Vec<(PathBuf, Vec<u8>, (i64, i64))> {
    let Ok(entries) = path.read_dir() else {
        let found = path.metadata().unwrap();
        return vec![(path.into(), fs::read(path).unwrap(), (found.ctime(), found.ctime_nsec()))];
    };
    let mut all: Vec<_> = entries.flat_map(|entry| traces(&entry.unwrap().path())).collect();
    all.sort();
    all
}

#[tokio::test(start_paused = true)]
async fn visits_change_no_file_of_the_service_and_avoid_disk_writes_keeps_no_points() {
    let mut world = World::public(8, TYPICAL.delay).await;
    for avoids_writes in [false, true] {
        let machine = Machine::start(&mut world, |_| {}).await;
        machine.network.set_avoids_disk_writes(avoids_writes);
        sleep(6 * SETTLE).await;
        // Revisions are written when descriptors are renewed, whether or not anyone visits.
        let points = || {
            let mut files = traces(machine.config.directory.as_ref().unwrap());
            files.retain(|(path, ..)| !path.ends_with("revisions"));
            files
        };
        let before = points();
        let is_point = |path: &Path| path.extension() == Some("point".as_ref());
        assert_eq!(before.iter().any(|(path, ..)| is_point(path)), !avoids_writes);
        let visitor = world.visitor(TYPICAL).await;
        for _ in 0..3 {
            round_trip(&mut visitor.connect(&machine.address(), ECHO).await.unwrap()).await;
        }
        assert!(points() == before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_circuits_does_not_rewrite_a_clients_record_of_its_links() {
    let mut world = World::public(8, TYPICAL.delay).await;
    let network = &world.visitor(TYPICAL).await.network;
    sleep(6 * SETTLE).await;
    let record = network.config().data_directory.join("tearless-links.json");
    let before = traces(&record);
    while !network.link_state().is_busy() {
        join_all([(); 20].map(|()| network.circuit(Purpose::Rendezvous))).await;
    }
    sleep(20 * SETTLE).await;
    assert!(traces(&record) == before);
}
