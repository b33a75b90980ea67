//! A visit leaves its time neither on the disk nor in the default log, and a new key no passes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use futures::future::join_all;
use safelog::DisplayRedacted;
use tearless_circuits::Config;
use tearless_dir::{ExitNeed, Purpose};
use tearless_host::lock;
use tearless_proto::onion::ClientKey;
use tearless_service::{Earning, PassConfig, Service};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tracing::field::Field;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::capped::capped;
use crate::machine::Machine;
use crate::world::{
    ECHO, HOUR, SOURCE, TYPICAL, UNPADDED, Visitor, World, backends, download, round_trip,
};

const SETTLE: Duration = Duration::from_secs(10);
const MINUTE: Duration = Duration::from_secs(60);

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

/// Sets the time of modification of `path` to 1970, so that any later write shows.
fn backdate(path: &Path) {
    fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
}

fn is_backdated(path: &Path) -> bool {
    path.metadata().unwrap().mtime() == 0
}

#[tokio::test(start_paused = true)]
async fn guards_vanguards_and_counts_are_written_with_each_consensus_and_at_no_visit() {
    let mut world = World::typical(8, &UNPADDED).await;
    let address = world.service().await;
    let config = Config { full_vanguards: true, ..world.new_host(TYPICAL) };
    let files = ["guards", "vanguards", "path-bias"]
        .map(|name| config.data_directory.join(format!("tearless-{name}.json")));
    let visitor = Visitor::start(config, Default::default());
    let directory = visitor.network.directory();
    sleep(MINUTE).await;
    files.iter().for_each(|file| backdate(file));

    let mut view = directory.view().await;
    round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;
    sleep(MINUTE).await;
    assert!(files.iter().all(|file| is_backdated(file)));

    // The files must not show either that nobody has made a visit since.
    for _ in 0..2 {
        directory.view_after(&view).await;
        sleep(MINUTE).await;
        view = directory.view().await;
        assert!(!files.iter().any(|file| is_backdated(file)));
        files.iter().for_each(|file| backdate(file));
    }
}

/// The record of links is passed over for three hours once in 60 million runs.
#[tokio::test(start_paused = true)]
async fn a_service_that_nobody_visits_rewrites_the_files_that_visits_write() {
    let mut world = World::typical(6, &UNPADDED).await;
    let passes = Some(PassConfig::new(Earning::Work));
    let machine = Machine::start(&mut world, |config| config.passes = passes).await;
    sleep(5 * MINUTE).await;
    let home = &machine.network.config().data_directory;
    let files = || {
        let entries = home.join("service/onion_pass").read_dir().unwrap();
        let logs = entries.map(|entry| entry.unwrap().path()).filter(|it| !it.ends_with("keys"));
        logs.chain([home.join("tearless-links.json")]).collect::<Vec<_>>()
    };
    assert_eq!(files().len(), 2);
    files().iter().for_each(|file| backdate(file));
    let all_rewritten = async {
        while files().iter().any(|file| is_backdated(file)) {
            sleep(MINUTE).await;
        }
    };
    timeout(3 * HOUR, all_rewritten).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn passes_that_were_earned_under_one_client_key_are_not_held_under_the_next() {
    let mut world = World::typical(8, &[]).await;
    let keys = [(); 2].map(|()| ClientKey::generate(&mut rand::rng()));
    let machine = Machine::start(&mut world, |config| {
        config.authorized_clients = Some(keys.iter().map(ClientKey::public).collect());
        config.passes = Some(PassConfig { price: 0, ..PassConfig::new(Earning::Work) });
    })
    .await;
    sleep(SETTLE).await;
    let address = machine.address();
    let visitor = world.visitor(TYPICAL).await;
    for (key, issued) in [(0, 30), (0, 30), (1, 60)] {
        visitor.client.set_key(machine.service.address(), Some(keys[key].clone()));
        let _open =
            visitor.connect_with(Default::default(), "reader", &address, ECHO).await.unwrap();
        sleep(MINUTE).await;
        assert_eq!(machine.service.status().passes_issued, issued);
    }
}

/// The lines that the default log has been given.
static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct DefaultLog;

impl<S: tracing::Subscriber> Layer<S> for DefaultLog {
    fn enabled(&self, metadata: &tracing::Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("tearless") && *metadata.level() <= tracing::Level::INFO
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            lock(&LINES).push(format!("{value:?}"));
        });
    }
}

fn was_logged(text: &str) -> bool {
    lock(&LINES).iter().any(|line| line.contains(text))
}

/// A machine with little memory, whose last run has emptied the guards' buckets and lost its links.
fn short_of_everything(world: &mut World) -> Visitor {
    let config = Config { memory_limit: 200_000, ..world.new_host(TYPICAL) };
    let record = r#"{"version":1,"counted_until":99999999999,"busy":true}"#;
    fs::write(config.data_directory.join("tearless-links.json"), record).unwrap();
    Visitor::start(config, Default::default())
}

#[test]
fn what_a_site_can_provoke_is_logged_for_a_service_but_not_for_its_visitor() {
    const PACING: &str = "Circuits are being held back";
    const MEMORY: &str = "waits to be read or sent";
    capped(async {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(DefaultLog))
            .unwrap();
        let mut world = World::public(6, TYPICAL.delay).await;
        let address = world.service().await;
        let visitor = short_of_everything(&mut world);
        let mut unread = visitor.connect(&address, SOURCE).await.unwrap();
        sleep(SETTLE).await;
        assert!(!download(&mut unread, SETTLE).await.1, "the stream fitted in the memory");
        assert!(visitor.network.circuit(Purpose::Exit(ExitNeed::Ipv4(25))).await.is_err());
        for text in [PACING, MEMORY, "Cannot build a circuit"] {
            assert!(!was_logged(text), "{text}");
        }

        let host = short_of_everything(&mut world);
        let ports = backends(&host.network.config().host).await;
        let config = tearless_service::Config::new(Default::default(), ports);
        let service = Service::ephemeral(&[64; 64], config, host.network.clone()).unwrap();
        let address = service.address().display_unredacted().to_string();
        tokio::spawn(service.run());
        sleep(3 * SETTLE).await;
        assert!(was_logged(PACING));

        // The server behind this port never reads.
        let sender = world.visitor(TYPICAL).await;
        let mut upload = sender.connect(&address, SOURCE).await.unwrap();
        let _may_be_shed = timeout(SETTLE, upload.write_all(&vec![0; 2 << 20])).await;
        assert!(was_logged(MEMORY));
    });
}
