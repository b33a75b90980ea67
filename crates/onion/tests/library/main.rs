//! The library as a program sees it, on the network in memory. Every configuration here comes from
//! [`TestNetwork`], whose hosts have no way to a real socket.

#![allow(clippy::unwrap_used)]

mod choosing;
mod connecting;
mod draining;
mod health;
mod hosting;
#[allow(dead_code, reason = "its `main` only calls `run`")]
#[path = "../../examples/in_memory.rs"]
mod in_memory;
mod instances;
mod reaching;
mod streams;

use std::time::Duration;

use tearless_lab::TestNetwork;
use tearless_onion::keys::IdentityKey;
use tearless_onion::{IsolationToken, Service, ServiceConfig, Stream, Tor};
use tokio::time::timeout;

const MINUTE: Duration = Duration::from_secs(60);

/// A service that is reachable, and another instance to visit it from.
struct Scene {
    network: TestNetwork,
    host: Tor,
    service: Service,
    visitor: Tor,
}

impl Scene {
    async fn start() -> Self {
        Self::with(ephemeral()).await
    }

    async fn with(config: ServiceConfig) -> Self {
        let network = TestNetwork::start().await.unwrap();
        let host = network.instance().await.unwrap();
        let service = host.host(config).unwrap();
        soon(service.reachable()).await;
        let visitor = network.instance().await.unwrap();
        Self { network, host, service, visitor }
    }

    /// The visitor's end of a new stream, and the service's.
    async fn open(&self, isolation: IsolationToken) -> (Stream, Stream) {
        open(&self.visitor, &self.service, isolation).await
    }
}

/// It sells no passes, for which every visitor would really work while virtual time stands still.
fn ephemeral() -> ServiceConfig {
    ServiceConfig::ephemeral(IdentityKey::generate()).granting_passes()
}

async fn open(visitor: &Tor, service: &Service, isolation: IsolationToken) -> (Stream, Stream) {
    let connect = async { visitor.connect(&service.hostname(), 80, isolation).await.unwrap() };
    let accept = async { service.accept().await.unwrap() };
    soon(async { tokio::join!(connect, accept) }).await
}

/// Fails, instead of hanging, if `event` never comes.
async fn soon<T>(event: impl Future<Output = T>) -> T {
    timeout(10 * MINUTE, event).await.expect("waited in vain")
}

#[tokio::test(start_paused = true)]
async fn the_example_site_grants_passes_to_the_example_client_only_for_the_right_password() {
    in_memory::run().await.unwrap();
}

/// A doctest that ran could dial the public network, and so could a test that named it.
#[test]
fn no_test_of_this_crate_can_start_an_instance_on_the_public_network() {
    let public = ["Tor::new(Config", "::new("].concat();
    let mut checked = 0;
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut folders = vec![root.join("src"), root.join("tests")];
    while let Some(folder) = folders.pop() {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                folders.push(path);
                continue;
            }
            let text = std::fs::read_to_string(&path).unwrap();
            // The parts alternate between the text and the examples in its documentation.
            for (index, part) in text.split(&"`".repeat(3)).enumerate() {
                let starts_one = part.contains(if index % 2 == 0 { &public } else { "Tor::new(" });
                assert!(!starts_one || part.starts_with("no_run"), "{path:?}");
                checked += usize::from(starts_one);
            }
        }
    }
    assert!(checked > 0, "the crate's first example was not found");
}
