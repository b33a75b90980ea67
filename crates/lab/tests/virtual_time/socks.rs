//! What a SOCKS request's credentials do.

use std::time::Duration;

use tearless_client::Isolation;
use tearless_lab::embedded::HostLink;
use tokio::time::sleep;

use crate::world::{ECHO, UNPADDED, World};

#[tokio::test(start_paused = true)]
async fn a_circuit_that_is_kept_alive_ages_from_the_end_of_its_last_stream() {
    let mut world = World::start(6, &UNPADDED, |_| {}).await;
    let address = world.service().await;
    let minute = Duration::from_secs(60);
    let config = tearless_client::Config { max_dirtiness: minute, ..Default::default() };
    let visitor = world.visitor_with(HostLink::default(), config).await;
    let isolation = Isolation { credentials: true, keep_alive: true, ..Isolation::default() };
    let connect = async || visitor.connect_with(isolation, "site", &address, ECHO).await.unwrap();

    let stream = connect().await;
    let circuits = visitor.client.circuits();
    sleep(3 * minute).await;
    drop((stream, connect().await));
    sleep(minute * 3 / 4).await;
    assert!(circuits.len() == 1 && visitor.client.circuits() == circuits);
    sleep(minute / 2).await;
    assert!(visitor.client.circuits().is_empty());

    assert!(visitor.connect_as("<torS0X>0", &address, ECHO).await.is_ok());
    assert_eq!(visitor.connect_as("<torS0X>1", &address, ECHO).await.err(), Some(2));
}
