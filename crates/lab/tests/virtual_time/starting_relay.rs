//! A daemon opens its ORPort before it goes online.

use std::time::Duration;

use tearless_circuits::Network;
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
