//! What a site can learn from passes about a visitor with default settings: no more than from a
//! cookie under the same isolation.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use tearless_channel::events::{Event, EventKind, TransferStep};
use tearless_circuits::Network;
use tearless_client::{Client, Isolation, Spending, wallet};
use tearless_service::{Earning, PassConfig};
use tokio::io::DuplexStream;
use tokio::sync::broadcast::Receiver;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::machine::Machine;
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, Visitor, World, round_trip};

/// Long enough for a service to publish, and for a client to earn.
const SETTLE: Duration = Duration::from_secs(90);

struct Scene {
    _world: World,
    site: Machine,
    visitor: Visitor,
}

impl Scene {
    async fn start(earning: Earning, spending: Spending) -> Self {
        let mut world = World::typical(8, &UNPADDED).await;
        let passes = Some(PassConfig { price: 0, ..PassConfig::new(earning) });
        let with_passes_alone = |config: &mut tearless_service::Config| {
            config.passes = passes;
            config.proof_of_work = None;
        };
        let site = Machine::start(&mut world, with_passes_alone).await;
        sleep(SETTLE).await;
        // Circuits age quickly, so that each visit has a new one.
        let mut config =
            tearless_client::Config { max_dirtiness: SETTLE / 2, ..Default::default() };
        config.passes.spending = spending;
        let visitor = world.visitor_with(TYPICAL, config).await;
        Self { _world: world, site, visitor }
    }

    async fn connect(&self, user: &str) -> DuplexStream {
        let isolation = Isolation { credentials: true, ..Isolation::default() };
        self.visitor.connect_with(isolation, user, &self.site.address(), ECHO).await.unwrap()
    }

    /// What the site sees of a visit: the passes that it issues, and whether one was shown.
    async fn visit(&self, user: &str) -> (u64, bool) {
        let before = self.site.service.status();
        let _stream = self.connect(user).await;
        sleep(SETTLE).await;
        let after = self.site.service.status();
        let showed_pass = after.requests.pass.launched > before.requests.pass.launched;
        (after.passes_issued - before.passes_issued, showed_pass)
    }

    /// Whether a visit has to fetch the descriptor.
    async fn fetches_descriptor(&self, user: &str) -> bool {
        let events = self.visitor.network.events().subscribe();
        let _stream = self.connect(user).await;
        has_received_descriptor(events)
    }

    fn sites_on_disk(&self) -> usize {
        let network = &self.visitor.network;
        wallet::list(&network.config().data_directory, network.now()).unwrap().len()
    }
}

fn has_received_descriptor(mut events: Receiver<Event>) -> bool {
    std::iter::from_fn(|| events.try_recv().ok()).any(|event| {
        matches!(event.kind, EventKind::Descriptor(it) if matches!(it.step, TransferStep::Received(_)))
    })
}

const FIRST_VISIT: (u64, bool) = (30, false);
const RETURN: (u64, bool) = (0, true);

#[tokio::test(start_paused = true)]
async fn other_credentials_and_a_new_identity_look_like_a_first_visit_unless_the_site_is_kept() {
    let scene = Scene::start(Earning::Work, Spending::Always).await;
    let client = &scene.visitor.client;
    assert_eq!(scene.visit("alice").await, FIRST_VISIT);
    assert_eq!(scene.visit("alice").await, RETURN);
    assert_eq!(scene.visit("bob").await, FIRST_VISIT);
    client.new_identity();
    assert_eq!(scene.visit("alice").await, FIRST_VISIT);
    client.save_for_exit();
    assert_eq!(scene.sites_on_disk(), 0);

    let directory = &scene.visitor.network.config().data_directory;
    wallet::keep(directory, scene.site.service.address()).unwrap();
    assert_eq!(scene.visit("carol").await, RETURN);
    client.new_identity();
    assert_eq!(scene.visit("dave").await, RETURN);
    assert_eq!(scene.visit("example.com:0").await, (0, false));

    wallet::forget(directory, None).unwrap();
    assert_eq!((scene.visit("dave").await, scene.sites_on_disk()), (FIRST_VISIT, 0));
}

#[tokio::test(start_paused = true)]
async fn a_new_identity_ends_earning_but_not_the_stream() {
    let scene = Scene::start(Earning::Application, Spending::UnderLoad).await;
    let defaults = tearless_client::Config::default();
    scene.visitor.client.reconfigure(defaults);
    let mut stream = scene.connect("alice").await;
    let passes = scene.site.service.passes().unwrap();
    let issued_after_a_grant = async || {
        let circuits = scene.site.network.circuits();
        let granted = circuits.iter().filter(|(_, it)| passes.grant(it.id() as u32, 2).is_ok());
        assert!(granted.count() > 0);
        sleep(SETTLE).await;
        scene.site.service.status().passes_issued
    };
    assert_eq!(issued_after_a_grant().await, 2);
    scene.visitor.client.new_identity();
    assert_eq!(issued_after_a_grant().await, 2);
    round_trip(&mut stream).await;
}

/// The site changes its key, so that the visitor's enquiry is refused and it fetches a descriptor.
#[tokio::test(start_paused = true)]
async fn earning_plants_no_descriptor_in_another_isolation_or_a_new_identity() {
    let scene = Scene::start(Earning::Work, Spending::UnderLoad).await;
    assert_eq!(scene.visit("alice").await, FIRST_VISIT);
    scene.site.service.passes().unwrap().rotate().unwrap();
    sleep(2 * SETTLE).await;
    for user in ["bob", "carol"] {
        let events = scene.visitor.network.events().subscribe();
        assert_eq!(scene.visit(user).await, FIRST_VISIT);
        assert!(has_received_descriptor(events), "{user} used what another had fetched");
    }

    let _earning = scene.connect("dave").await;
    scene.visitor.client.new_identity();
    sleep(SETTLE).await;
    assert!(scene.fetches_descriptor("dave").await);
}

#[tokio::test(start_paused = true)]
async fn what_was_asked_for_before_a_new_identity_leaves_it_nothing() {
    let scene = Scene::start(Earning::Work, Spending::UnderLoad).await;
    let client = &scene.visitor.client;
    let fetch = client.fetch_descriptor(scene.site.service.address(), Vec::new());
    let new_identity = async {
        sleep(Duration::from_millis(1)).await;
        client.new_identity();
        fetch.await;
    };
    let (mut stream, ()) = tokio::join!(scene.connect("alice"), new_identity);
    round_trip(&mut stream).await;
    sleep(SETTLE).await;
    assert_eq!(scene.site.service.status().passes_issued, 0);
    assert!(scene.fetches_descriptor("alice").await);
}

#[tokio::test(start_paused = true)]
async fn an_embedded_onion_shares_no_descriptor_with_a_visit_to_it_or_with_another_page() {
    let scene = Scene::start(Earning::Work, Spending::UnderLoad).await;
    for user in [&format!("{}:0", scene.site.address()), "example.com:0", "example.net:0"] {
        assert!(scene.fetches_descriptor(user).await, "{user}");
    }
}

/// The file system keeps the time of the last replacement, which must not be that of a visit.
#[tokio::test(start_paused = true)]
async fn the_wallet_is_replaced_on_a_schedule_and_at_exit() {
    let mut world = World::start(6, &UNPADDED, |_| {}).await;
    for (avoid_disk_writes, expected) in [(false, 25), (true, 1)] {
        let host = world.new_host(TYPICAL);
        let mut config = tearless_client::Config::default();
        let path = host.data_directory.join("tearless-wallet");
        wallet::keep(&host.data_directory, [1; 32].into()).unwrap();
        config.passes.avoid_disk_writes = avoid_disk_writes;
        let client = Client::new(Network::new(host).unwrap(), config);
        let _tidying = JoinSet::from_iter([client.clone().keep_wallet_pruned()]);
        let is_replaced = |file: File| file.metadata().unwrap().nlink() == 0;

        sleep(HOUR / 2).await;
        let mut replacements = 0;
        for _ in 0..25 {
            let file = File::open(&path).unwrap();
            sleep(HOUR).await;
            replacements += u32::from(is_replaced(file));
        }
        assert_eq!(replacements, expected);
        let file = File::open(&path).unwrap();
        client.save_for_exit();
        assert!(is_replaced(file));
    }
}
