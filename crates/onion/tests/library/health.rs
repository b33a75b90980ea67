//! A service's health is announced when it changes, and only then.

use std::time::Duration;

use tearless_lab::TestNetwork;
use tearless_onion::events::{EventKind, Events};
use tearless_onion::health::{Cause, Health, State};
use tearless_onion::service::Backend;
use tearless_onion::{IsolationToken, Service, Tor};
use tokio::time::{Instant, sleep};

use crate::{MINUTE, Scene, ephemeral, soon};

/// A change may wait for a tenth of a second after the one before it.
const LAG: Duration = Duration::from_millis(150);

async fn next_health(events: &mut Events) -> Health {
    loop {
        if let EventKind::Health(_, health) = events.next().await.unwrap().kind {
            return health;
        }
    }
}

/// Reads a service's health by both ways, and fails if the events fall behind.
struct Comparison<'a> {
    service: &'a Service,
    events: Events,
    announced: Option<Health>,
}

impl Comparison<'_> {
    async fn until(&mut self, is_reached: impl Fn(&Health) -> bool) {
        let deadline = Instant::now() + 10 * MINUTE;
        loop {
            let health = self.service.health();
            let status = self.service.status();
            sleep(LAG).await;
            while let Some(event) = self.events.try_next() {
                if let EventKind::Health(_, health) = event.kind {
                    self.announced = Some(health);
                }
            }
            if health == self.service.health() && status == self.service.status() {
                let announced = self.announced.as_ref().unwrap();
                assert_eq!((announced.state, announced.causes()), (health.state, health.causes()));
                if health.to_string().contains('%') {
                    assert_eq!(announced.to_string(), health.to_string());
                }
                if is_reached(&health) {
                    return;
                }
            }
            assert!(Instant::now() < deadline, "it is still {health}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_events_keep_up_with_a_start_and_with_going_offline() {
    // Slow links make each step last long enough to be compared.
    let network = TestNetwork::with_delay(Duration::from_millis(100)).await.unwrap();
    let mut config = network.config();
    let tor = Tor::new(config.clone()).unwrap();
    let events = tor.events();
    let service = tor.host(ephemeral()).unwrap();
    let mut comparison = Comparison { service: &service, events, announced: None };
    let is_part_way = |text: String| text.contains("%)") && !text.contains("(0%)");
    comparison.until(|health| is_part_way(health.to_string())).await;
    comparison.until(|health| health.state == State::Reachable).await;

    // Just after the circuits of a start, a dropped link could count as paced, which lapses by time.
    sleep(2 * MINUTE).await;
    config.offline = true;
    tor.reconfigure(&config).unwrap();
    comparison.until(|health| health.causes() == [Cause::Network]).await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_refuses_a_visitor_is_announced_before_the_visitor_hears_of_it() {
    let mut config = ephemeral();
    config.ports.push((81, Backend::Tcp(([127, 0, 0, 1], 1).into())));
    let scene = Scene::with(config).await;
    let mut events = scene.host.events();
    let hostname = scene.service.hostname();
    let visit = async {
        assert!(scene.visitor.connect(&hostname, 81, IsolationToken::new()).await.is_err());
        Instant::now()
    };
    let announcement = async {
        while !next_health(&mut events).await.causes().contains(&Cause::Backend) {}
        Instant::now()
    };
    let (refused, announced) = soon(async { tokio::join!(visit, announcement) }).await;
    assert!(announced < refused);
}
