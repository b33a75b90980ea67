//! A panic costs one circuit, link or introduction point, or else ends the service's task, and so
//! the daemon. Each is caused by a line of the log, which takes a process of its own.

use std::sync::Mutex;
use std::time::Duration;

use safelog::DisplayRedacted;
use tearless_channel::{Circuit, Role};
use tearless_host::lock;
use tearless_lab::embedded::HostLink;
use tearless_proto::onion::ClientKey;
use tearless_service::{Config, Service};
use tokio::time::{sleep, timeout};
use tracing::field::Field;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::capped::capped;
use crate::world::{ECHO, UNPADDED, Visitor, World, backends, round_trip};

const MINUTE: Duration = Duration::from_secs(60);

/// The next line of the log with this text panics.
static TRAP: Mutex<Option<&str>> = Mutex::new(None);
/// The client's lines that an operator sees by default.
static NOTICES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Trap;

impl<S: tracing::Subscriber> Layer<S> for Trap {
    fn enabled(&self, metadata: &tracing::Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.target().starts_with("tearless")
    }

    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            let line = format!("{value:?}");
            assert!(lock(&TRAP).take_if(|text| line.contains(*text)).is_none(), "on purpose");
            let about = event.metadata();
            if *about.level() <= tracing::Level::INFO
                && about.target().starts_with("tearless_client")
            {
                lock(&NOTICES).push(line);
            }
        });
    }
}

fn open(key: u8, config: &Config, host: &Visitor) -> (Service, String) {
    let service = Service::ephemeral(&[key; 64], config.clone(), host.network.clone()).unwrap();
    let name = service.address().display_unredacted().to_string();
    (service, name)
}

async fn break_keeper_uploader_and_launcher(host: &Visitor, config: &Config, visitor: &Visitor) {
    for (key, line) in (64..).zip([" lists ", "has published", "had requests"]) {
        *lock(&TRAP) = Some(line);
        let (service, name) = open(key, config, host);
        let running = tokio::spawn(service.run());
        sleep(MINUTE / 2).await;
        if !running.is_finished() {
            visitor.connect(&name, ECHO).await.unwrap();
        }
        assert!(timeout(2 * MINUTE, running).await.unwrap().unwrap_err().is_panic(), "{line}");
    }
}

async fn break_points_and_a_meeting(host: &Visitor, config: &Config, visitor: &Visitor) {
    let (service, name) = open(70, config, host);
    let running = tokio::spawn(service.clone().run());
    sleep(MINUTE / 2).await;
    for _ in 0..4 {
        let is_point = |(_, circuit): &(u64, Circuit)| circuit.role() == Role::ServiceIntroduction;
        *lock(&TRAP) = Some("lost an introduction circuit");
        host.network.circuits().into_iter().find(is_point).unwrap().1.close();
        sleep(MINUTE / 6).await;
        assert_eq!((*lock(&TRAP), service.status().introduction_points.have), (None, 3));
    }
    *lock(&TRAP) = Some("met a client");
    assert!(visitor.connect(&name, ECHO).await.is_err() && lock(&TRAP).is_none());
    round_trip(&mut visitor.connect(&name, ECHO).await.unwrap()).await;
    assert!(!running.is_finished());
    running.abort();
}

async fn be_refused(host: &Visitor, mut config: Config, visitor: &Visitor) {
    config.authorized_clients = Some(vec![ClientKey::from_bytes(&[1; 32]).public()]);
    let (service, name) = open(71, &config, host);
    let running = tokio::spawn(service.run());
    sleep(MINUTE / 2).await;
    for _ in 0..3 {
        assert_eq!(visitor.connect(&name, ECHO).await.err(), Some(0xf4));
        assert_eq!(visitor.connect("aaaaaaaaaaaaaaaa.onion", ECHO).await.err(), Some(0xf6));
    }
    let notices = lock(&NOTICES).clone();
    assert!(notices.is_empty(), "{notices:?}");
    running.abort();
}

/// They share a network, which takes longer to start than they do to run.
#[test]
fn no_panic_is_silent_death_and_refused_visits_leave_no_record() {
    capped(async {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Trap)).unwrap();
        let mut world = World::start(6, &UNPADDED, |_| {}).await;
        let host = world.visitor(HostLink::default()).await;
        let visitor = world.visitor(HostLink::default()).await;
        let config = Config::new(Default::default(), backends(&host.network.config().host).await);
        be_refused(&host, config.clone(), &visitor).await;
        break_points_and_a_meeting(&host, &config, &visitor).await;
        break_keeper_uploader_and_launcher(&host, &config, &visitor).await;
    });
}
