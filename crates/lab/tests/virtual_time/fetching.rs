//! How the visits to one service share its descriptor.

use std::time::Duration;

use crate::floods::stock::Fetched;
use crate::machine::Machine;
use crate::world::{ECHO, TYPICAL, World};

#[tokio::test(start_paused = true)]
async fn a_visit_that_has_its_descriptor_does_not_wait_for_another_fetch() {
    let mut world = World::public(16, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    let visitor = world.visitor(TYPICAL).await;
    let service = machine.service.address();
    let blinded = Fetched::from_directories(&visitor.network, service).await.blinded;
    let mut without_it = None;
    for relay in world.embedded.relays() {
        if Fetched::from_directory(&visitor.network, &blinded, &relay.target).await.is_none() {
            without_it = Some(*relay.target.identity());
        }
    }
    let address = machine.address();
    visitor.connect(&address, ECHO).await.unwrap();
    let long_fetch = async {
        tokio::time::sleep(Duration::from_millis(10)).await;
        visitor.client.fetch_descriptor(service, vec![without_it.unwrap(); 20]).await
    };
    tokio::select! {
        biased;
        () = long_fetch => panic!("the visit has waited for the fetch"),
        stream = visitor.connect(&address, ECHO) => drop(stream.unwrap()),
    }
}
