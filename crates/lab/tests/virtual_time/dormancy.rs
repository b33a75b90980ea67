//! A dormant client is silent, and wakes when it is needed.

use std::time::Duration;

use tearless_channel::events::EventKind;
use tearless_circuits::{Config, Network};
use tokio::time::sleep;

use crate::machine::{Machine, seen};
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, Visitor, World, round_trip};

const MINUTE: Duration = Duration::from_secs(60);

fn written(network: &Network) -> u64 {
    network.link_state().traffic().written
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_told_to_sleep_sends_nothing_until_its_stream_is_used() {
    let mut world = World::public(5, TYPICAL.delay).await;
    let machine = Machine::published(&mut world).await;
    assert!(!machine.network.become_dormant());
    let visitor = world.visitor(TYPICAL).await;
    let network = &visitor.network;
    let mut stream = visitor.connect(&machine.address(), ECHO).await.unwrap();
    round_trip(&mut stream).await;
    sleep(MINUTE).await;

    assert!(network.become_dormant());
    let before = written(network);
    sleep(15 * MINUTE).await;
    assert!(network.is_dormant());
    assert_eq!(written(network), before, "it padded a link, or built or closed a circuit");

    round_trip(&mut stream).await;
    sleep(MINUTE).await;
    assert!(!network.is_dormant());
}

#[tokio::test(start_paused = true)]
async fn an_idle_client_stops_fetching_the_directory_but_a_service_and_an_open_stream_do_not() {
    let mut world = World::public_with(5, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let hasty = |config: &mut Config| config.dormancy.timeout = Some(10 * MINUTE);
    let machine = Machine::start(&mut world, |config| config.proof_of_work = None).await;
    let machine = machine.with_network(hasty).await;
    sleep(MINUTE).await;
    let mut visitors = Vec::new();
    let mut streams = Vec::new();
    for idle_streams_count in [true, false] {
        let mut config = world.new_host(TYPICAL);
        hasty(&mut config);
        config.dormancy.idle_streams_count = idle_streams_count;
        let visitor = Visitor::start(config, Default::default());
        streams.push(visitor.connect(&machine.address(), ECHO).await.unwrap());
        visitors.push(visitor);
    }
    sleep(25 * MINUTE).await;
    let networks = [&machine.network, &visitors[0].network, &visitors[1].network];
    assert_eq!(networks.map(Network::is_dormant), [false, false, true]);
    drop(streams.remove(0));
    sleep(25 * MINUTE).await;
    assert_eq!(networks.map(Network::is_dormant), [false, true, true]);

    let sleeper = &visitors[0];
    let before = written(&sleeper.network);
    for _ in 0..3 {
        world.skip(10 * HOUR, machine.clock());
        sleep(10 * MINUTE).await;
    }
    assert_eq!(written(&sleeper.network), before);
    assert!(sleeper.network.directory().usable_view().is_none());
    round_trip(&mut sleeper.connect(&machine.address(), ECHO).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_client_starts_as_it_stopped_unless_its_settings_say_otherwise() {
    let mut world = World::public_with(5, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let mut config = world.new_host(TYPICAL);
    config.dormancy.on_first_start = true;
    // Each run says whether it dialled, and is then left awake or dormant.
    let run = async |config: &Config, ends_dormant: bool| {
        let visitor = Visitor::start(config.clone(), Default::default());
        let network = &visitor.network;
        let mut events = network.events().subscribe();
        sleep(MINUTE).await;
        let links = seen(&mut events, |kind| matches!(kind, EventKind::Link(_)).then_some(()));
        network.note_activity();
        sleep(MINUTE).await;
        assert!(network.has_established_circuit());
        assert!(!ends_dormant || network.become_dormant());
        network.save_for_exit();
        network.stop();
        !links.is_empty()
    };
    assert!(!run(&config, false).await);
    assert!(run(&config, true).await);
    assert!(!run(&config, true).await);
    config.dormancy.ended_by_start = true;
    assert!(run(&config, false).await);
}
