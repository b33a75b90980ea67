//! What a program is told when its choice of relays leaves no path.

use std::time::Duration;

use tearless_lab::TestNetwork;
use tearless_onion::events::Role;
use tearless_onion::health::State;
use tearless_onion::{IsolationToken, Tor};
use tokio::time::{Instant, sleep};

use crate::{ephemeral, open, soon};

#[tokio::test(start_paused = true)]
async fn rules_that_leave_no_path_fail_closed_and_say_why_until_they_are_undone() {
    let network = TestNetwork::start().await.unwrap();
    let config = network.config();
    let tor = Tor::new(config.clone()).unwrap();
    let service = tor.host(ephemeral()).unwrap();
    let mut by_name = config.clone();
    by_name.path_rules.layer2_nodes = "nobody".parse().unwrap();
    let mut by_country = config.clone();
    by_country.path_rules.exclude_exit_nodes = "{de}".parse().unwrap();
    by_country.path_rules.geoip.ipv4 = "/nonexistent".into();

    for (hopeless, option) in [(by_name, "HSLayer2Nodes"), (by_country, "GeoIPFile")] {
        soon(service.reachable()).await;
        tor.reconfigure(&hopeless).unwrap();
        sleep(Duration::from_secs(60)).await;
        let health = service.health();
        assert!(health.state == State::Down && health.summary().contains(option), "{health}");
        assert!(tor.inspect().circuits().iter().all(|it| it.role != Role::ServiceIntroduction));

        let began = Instant::now();
        let visit = tor.connect(&service.hostname(), 80, IsolationToken::new()).await;
        let error = visit.err().unwrap().to_string();
        assert!(error.contains(option) && began.elapsed() < Duration::from_secs(1), "{error}");

        tor.reconfigure(&config).unwrap();
        soon(service.reachable()).await;
        open(&network.instance().await.unwrap(), &service, IsolationToken::new()).await;
    }
}
