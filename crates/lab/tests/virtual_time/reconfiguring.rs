//! Services that change while they run, and those that keep nothing on disk.

use std::time::Duration;

use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_proto::onion::ClientKey;
use tearless_service::{Config, Earning, PassConfig};
use tokio::time::sleep;

use crate::machine::Machine;
use crate::world::{ECHO, TYPICAL, World, round_trip};

const SETTLE: Duration = Duration::from_secs(10);

#[tokio::test(start_paused = true)]
async fn a_client_who_is_struck_off_cannot_use_the_descriptor_that_it_holds() {
    let mut world = World::typical(8, &[]).await;
    let keys = [(); 2].map(|()| ClientKey::generate(&mut rand::rng()));
    let both = Some(keys.iter().map(ClientKey::public).collect());
    let mut machine = Machine::start(&mut world, |config| config.authorized_clients = both).await;
    sleep(SETTLE).await;
    let address = machine.address();
    let [kept, struck] = [world.visitor(TYPICAL).await, world.visitor(TYPICAL).await];
    assert_eq!(kept.connect(&address, ECHO).await.err(), Some(0xf4));
    for (visitor, key) in [&kept, &struck].into_iter().zip(&keys) {
        visitor.client.set_key(machine.service.address(), Some(key.clone()));
        visitor.connect(&address, ECHO).await.unwrap();
    }

    // A restart must not bring the old points back either.
    machine.config.authorized_clients = Some(vec![keys[0].public()]);
    machine.service.reconfigure(machine.config.clone()).unwrap();
    for _ in 0..2 {
        sleep(SETTLE).await;
        assert!(matches!(struck.connect(&address, ECHO).await, Err(0xf2 | 0xf5)));
        round_trip(&mut kept.connect(&address, ECHO).await.unwrap()).await;
        machine = machine.restart(sleep(SETTLE)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_service_takes_up_passes_without_dropping_a_stream() {
    let mut world = World::typical(8, &[]).await;
    let machine = Machine::start(&mut world, |config| config.directory = None).await;
    sleep(SETTLE).await;
    let address = machine.address();
    let mut client = tearless_client::Config::default();
    let mut early = world.visitor(TYPICAL).await.connect(&address, ECHO).await.unwrap();

    let passes = Some(PassConfig { price: 0, ..PassConfig::new(Earning::Work) });
    machine.service.reconfigure(Config { passes, ..machine.config.clone() }).unwrap();
    client.passes.spending = Spending::Always;
    client.passes.storage = Storage::Disk;
    let visitor = world.visitor_with(TYPICAL, client).await;
    for _ in 0..2 {
        // Earning on a silent circuit takes up to half a minute.
        sleep(4 * SETTLE).await;
        let _earning = visitor.connect(&address, ECHO).await.unwrap();
    }
    let status = machine.service.status();
    assert_eq!((status.passes_issued, status.requests.pass.launched), (30, 1));
    round_trip(&mut early).await;
    let unused = machine.network.config().data_directory.join("service");
    assert_eq!(unused.read_dir().unwrap().count(), 0);
}
