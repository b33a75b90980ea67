//! An instance's settings that change while it runs.

use std::time::Duration;

use tearless_lab::TestNetwork;
use tearless_onion::config::ReconfigureError;
use tearless_onion::events::Failure;
use tearless_onion::keys::IdentityKey;
use tearless_onion::{IsolationToken, ServiceConfig, Tor};
use tokio::time::timeout;

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test(start_paused = true)]
async fn descriptors_travel_only_while_they_may() {
    let network = TestNetwork::start().await.unwrap();
    let mut hosting = network.config();
    hosting.publish_descriptors = false;
    let host = Tor::new(hosting.clone()).unwrap();
    let service = ServiceConfig::ephemeral(IdentityKey::generate()).granting_passes();
    let service = host.host(service).unwrap();
    let mut visiting = network.config();
    let visitor = Tor::new(visiting.clone()).unwrap();
    let visit = async || {
        visitor.new_identity();
        let address = service.hostname();
        let connect = visitor.connect(&address, 80, IsolationToken::new());
        let (opened, _accepted) = tokio::join!(connect, timeout(MINUTE, service.accept()));
        opened.map(drop).map_err(|error| error.failure)
    };
    assert!(timeout(10 * MINUTE, service.reachable()).await.is_err());
    assert_eq!(visit().await, Err(Failure::NoDescriptor));

    hosting.publish_descriptors = true;
    hosting.threads += 1;
    hosting.memory_limit /= 2;
    host.reconfigure(&hosting).unwrap();
    timeout(MINUTE, service.reachable()).await.unwrap();
    assert_eq!(visit().await, Ok(()));

    visiting.fetch_descriptors = false;
    visitor.reconfigure(&visiting).unwrap();
    assert_eq!(visit().await, Err(Failure::NoDescriptor));
}

#[tokio::test(start_paused = true)]
async fn new_fallbacks_are_used_but_the_network_stays() {
    let network = TestNetwork::start().await.unwrap();
    let mut config = network.config();
    // Without an authority's address, only a fallback leads to the directory.
    let servers = std::mem::take(&mut config.authorities.servers);
    config.authorities.fallbacks.clear();
    let tor = Tor::new(config.clone()).unwrap();
    assert!(timeout(MINUTE, tor.bootstrapped()).await.is_err());

    config.authorities.fallbacks = servers;
    tor.reconfigure(&config).unwrap();
    timeout(30 * MINUTE, tor.bootstrapped()).await.unwrap();

    config.authorities.signers = vec![[1; 20]];
    assert_eq!(tor.reconfigure(&config), Err(ReconfigureError::Fixed("authorities")));
}
