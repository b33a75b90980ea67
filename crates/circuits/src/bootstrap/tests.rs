//! The phases and the problems that links bring about.

use tearless_channel::events::{Event, LinkReport};
use tearless_proto::RelayIdentity;
use tokio::sync::broadcast::Receiver;

use super::*;

struct Scene {
    bootstrap: Arc<Bootstrap>,
    bus: EventBus,
    events: Receiver<Event>,
}

impl Scene {
    fn new(bridges: usize) -> Self {
        let bus = EventBus::default();
        let bootstrap = Bootstrap::new(bus.clone());
        bootstrap.follow_links(move |link| Ways {
            bridges,
            has_ipv4: true,
            bytes_read: 0,
            is_to_authority: link.address.port() == 9,
        });
        Self { bootstrap, events: bus.subscribe(), bus }
    }

    fn dial(&self, address: &str, route: Route) -> LinkReport {
        self.bus.link_launched(None, address.parse().unwrap(), route)
    }

    fn fail(&self, address: &str, reason: LinkEndReason) {
        self.dial(address, Route::Direct).end(reason, "it failed", 0);
    }

    /// What a controller has been told since the last call.
    fn told(&mut self) -> String {
        let events = std::iter::from_fn(|| self.events.try_recv().ok());
        let words = events.filter_map(|event| match event.kind {
            EventKind::Bootstrap(phase) => Some(phase.tag),
            EventKind::BootstrapProblem(it) => Some(if it.is_serious { "warn" } else { "ignore" }),
            EventKind::Status(Status::NetworkIsLive(it)) => Some(if it { "up" } else { "down" }),
            EventKind::Status(Status::CircuitEstablished) => Some("established"),
            EventKind::Status(Status::ClockSkew { seconds: 7200, .. }) => Some("skew"),
            _ => None,
        });
        words.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn a_cached_directory_counts_only_once_a_link_is_up() {
    let mut scene = Scene::new(1);
    scene.bootstrap.reach(ENOUGH_DIRECTORY);
    let link = scene.dial("192.0.2.1:1", Route::Transport);
    link.step(LinkStatus::ProxyReached);
    link.step(LinkStatus::Reached);
    link.step(LinkStatus::Handshaking);
    assert_eq!(scene.told(), "conn_pt conn_done_pt conn_done handshake");
    link.connected(RelayIdentity { rsa: [1; 20], ed25519: None }, None);
    drop(scene.dial("192.0.2.2:1", Route::Proxy));
    assert_eq!(scene.told(), "handshake_done enough_dirinfo up ap_conn_proxy");
    [BUILDING, DONE, BUILDING, DONE].into_iter().for_each(|phase| scene.bootstrap.reach(phase));
    assert_eq!(scene.told(), "ap_handshake_done circuit_create done established");

    drop(link);
    scene.fail("192.0.2.1:1", LinkEndReason::Timeout);
    scene.bootstrap.note_circuits_lost();
    scene.bootstrap.reach(DONE);
    assert_eq!(scene.told(), "down established");
}

#[test]
fn the_tenth_failure_is_serious_and_so_is_a_missing_route_but_not_one_for_ipv6() {
    let mut scene = Scene::new(0);
    scene.fail("[2001:db8::1]:1", LinkEndReason::NoRoute);
    scene.fail("192.0.2.1:1", LinkEndReason::NoRoute);
    assert_eq!(scene.told(), "conn warn");
    (0..9).for_each(|_| scene.fail("192.0.2.1:1", LinkEndReason::Refused));
    assert_eq!(scene.told(), "ignore ".repeat(8) + "warn");
    assert_eq!(
        log_line(&scene.bootstrap.problem().unwrap(), false),
        "Problem bootstrapping. Stuck at 5% (conn): Connecting to a relay. (it failed; \
         CONNECTREFUSED; count 10; recommendation warn; host ? at 192.0.2.1:1)"
    );
    scene.dial("192.0.2.1:1", Route::Direct).step(LinkStatus::Reached);
    assert!(scene.bootstrap.problem().is_none());
}

#[test]
fn a_dead_bridge_is_serious_only_once_every_bridge_has_failed() {
    let mut scene = Scene::new(2);
    for address in ["192.0.2.1:1", "192.0.2.1:1", "192.0.2.2:1"] {
        scene.fail(address, LinkEndReason::Refused);
    }
    assert_eq!(scene.told(), "conn ignore ignore warn");
    assert!(!log_line(&scene.bootstrap.problem().unwrap(), true).contains("192.0.2"));
}

#[test]
fn an_outage_lasts_from_a_failure_with_no_link_open_until_the_next_link() {
    let scene = Scene::new(0);
    let outage = || *scene.bootstrap.outage.borrow();
    let connect = || {
        let link = scene.dial("192.0.2.1:1", Route::Direct);
        link.connected(RelayIdentity { rsa: [1; 20], ed25519: None }, None);
        link
    };
    let link = connect();
    scene.fail("192.0.2.2:1", LinkEndReason::Refused);
    drop(link);
    scene.fail("[2001:db8::1]:1", LinkEndReason::NoRoute);
    assert_eq!(outage(), None);

    // When packets are dropped, the dials to two guards overlap for ever.
    let _hanging = scene.dial("192.0.2.1:1", Route::Direct);
    scene.fail("192.0.2.2:1", LinkEndReason::Timeout);
    assert_eq!(outage(), Some("connections time out"));
    let _link = connect();
    assert_eq!(outage(), None);
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_does_not_hide_an_outage() {
    let scene = Scene::new(0);
    let idle = scene.dial("192.0.2.1:1", Route::Direct);
    idle.connected(RelayIdentity { rsa: [1; 20], ed25519: None }, None);
    tokio::time::sleep(SILENCE).await;
    scene.fail("192.0.2.2:1", LinkEndReason::Timeout);
    assert!(scene.bootstrap.outage.borrow().is_some());
    scene.bootstrap.reach(DONE);
    assert!(scene.bootstrap.outage.borrow().is_none());
}

#[test]
fn only_an_authority_is_believed_about_the_time() {
    let mut scene = Scene::new(0);
    let relay = RelayIdentity { rsa: [1; 20], ed25519: None };
    scene.dial("192.0.2.1:1", Route::Direct).connected(relay, Some(7200));
    assert_eq!(scene.told(), "conn handshake_done up");
    scene.dial("192.0.2.1:9", Route::Direct).connected(relay, Some(7200));
    assert_eq!(scene.told(), "skew warn");
}
