//! A relay opens its ORPort before it is ready for circuits.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt};
use tearless_circuits::Network;
use tearless_host::{Connection, Incoming, Transport};
use tearless_lab::embedded::Settings;
use tearless_relay::Relay;
use tokio::time::sleep;

use crate::world::{TYPICAL, World, relay_place};

#[tokio::test(start_paused = true)]
async fn a_relay_that_is_dialled_just_before_it_goes_online_keeps_the_link() {
    let mut world = World::typical(4, &[]).await;
    let visitor = world.visitor(TYPICAL).await;
    let place = relay_place(100);
    let host = world.memory.host(place.listen.ip(), TYPICAL);
    let authorities = world.embedded.authorities().clone();
    let settings = Settings::new(host, authorities, &world.path("late"), place).unwrap();
    let network = Network::new(settings.network).unwrap();
    network.set_offline(true);
    let relay = Relay::open(settings.relay, network.clone()).await.unwrap();
    let target = relay.target();
    tokio::spawn(relay.run());

    let go_online = async {
        sleep(Duration::from_secs(1)).await;
        network.set_offline(false);
    };
    let (circuit, ()) = tokio::join!(visitor.network.circuit_through(vec![target]), go_online);
    assert_eq!(circuit.map(|circuit| circuit.is_closed()), Ok(false));
}

/// Accepts nothing for longer than a handshake may take.
#[derive(Debug)]
struct BusyAtFirst(Arc<dyn Transport>);

impl Transport for BusyAtFirst {
    fn dial(&self, peer: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.0.dial(peer)
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Connection>> {
        self.0.connect(address)
    }

    fn listen(&self, at: SocketAddr) -> BoxFuture<'static, io::Result<(Incoming, SocketAddr)>> {
        let late = |incoming| sleep(Duration::from_secs(30)).map(|()| incoming).flatten_stream();
        self.0.listen(at).map_ok(move |(incoming, at)| (late(incoming).boxed(), at)).boxed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_misses_the_authoritys_first_probe_is_in_the_first_consensus() {
    let slow_down_one = |settings: &mut Settings| {
        if settings.relay.listen[0] == relay_place(0).listen {
            let transport = &mut settings.network.host.transport;
            *transport = Arc::new(BusyAtFirst(transport.clone()));
        }
    };
    let mut world = World::start(4, &[], slow_down_one).await;
    let [slow] = world.targets();
    let view = world.visitor(TYPICAL).await.network.directory().view().await;
    assert!(view.relay(slow.identity()).is_some());
}
