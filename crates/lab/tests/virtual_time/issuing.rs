//! Earning passes, honestly and not, on real circuits to a service.

mod isolation;

use std::time::Duration;

use tearless_channel::TokenTiming::AtOnce;
use tearless_channel::{Circuit, Error, Role};
use tearless_client::Spending;
use tearless_client::wallet::Storage;
use tearless_lab::embedded::HostLink;
use tearless_pass::{KeyId, Reassembly, Refusal, Reply, Request};
use tearless_service::{Earning, PassConfig};
use tokio::io::DuplexStream;
use tokio::time::{sleep, timeout};

use crate::machine::Machine;
use crate::world::{ECHO, Visitor, World, round_trip};

/// A circuit that has a stream open, and on which the client asks for nothing by itself.
async fn visit(world: &mut World, address: &str) -> (Circuit, DuplexStream) {
    let mut config = tearless_client::Config::default();
    config.passes.spending = Spending::Never;
    let visitor = world.visitor_with(HostLink::default(), config).await;
    let stream = visitor.connect(address, ECHO).await.unwrap();
    (visitor.client.circuits().remove(0), stream)
}

async fn is_closed_within(circuit: &Circuit, seconds: u64) -> bool {
    timeout(Duration::from_secs(seconds), circuit.closed()).await == Ok(Error::Destroyed)
}

/// The first part of a request that has this length in all.
fn first_part(total: u16) -> Vec<u8> {
    [&total.to_be_bytes()[..], &[0; 486]].concat()
}

fn enquiry() -> Vec<Vec<u8>> {
    Request::enquiry(KeyId([0; 8]), 30).encode()
}

#[tokio::test(start_paused = true)]
async fn an_oversized_unfinished_or_endless_request_costs_only_its_circuit() {
    let mut world = World::start(6, &[], |_| {}).await;
    let passes = Some(PassConfig::new(Earning::Work));
    let address = world.service_with(|config| config.passes = passes).await;
    let (_, mut bystander) = visit(&mut world, &address).await;

    let (oversized, _stream) = visit(&mut world, &address).await;
    oversized.request_passes(vec![first_part(4000)], AtOnce).unwrap();
    assert!(is_closed_within(&oversized, 1).await);

    let (unfinished, _stream) = visit(&mut world, &address).await;
    unfinished.request_passes(vec![first_part(1000)], AtOnce).unwrap();
    assert!(!is_closed_within(&unfinished, 25).await && is_closed_within(&unfinished, 10).await);

    let (hasty, _stream) = visit(&mut world, &address).await;
    hasty.request_passes(vec![enquiry(); 100].concat(), AtOnce).unwrap();
    assert!(is_closed_within(&hasty, 1).await);

    let (pestering, _stream) = visit(&mut world, &address).await;
    let mut replies = 0;
    while pestering.request_passes(enquiry(), AtOnce).is_ok()
        && let Ok(body) = pestering.next_token().await
    {
        assert_eq!(Reassembly::default().reply(&body), Ok(Some(Reply::Refused(Refusal::OldKey))));
        replies += 1;
        assert!(replies <= 16);
    }
    assert_eq!(replies, 16);
    round_trip(&mut bystander).await;
}

#[tokio::test(start_paused = true)]
async fn a_service_without_passes_takes_a_request_for_them_as_a_violation() {
    let mut world = World::start(6, &[], |_| {}).await;
    let address = world.service().await;
    let (circuit, _stream) = visit(&mut world, &address).await;
    circuit.request_passes(enquiry(), AtOnce).unwrap();
    assert!(is_closed_within(&circuit, 1).await);
}

/// Each step takes less than the shortest wait, so that nothing can go without data.
#[tokio::test(start_paused = true)]
async fn a_grant_and_the_request_for_it_each_wait_for_the_next_data_in_their_direction() {
    let mut world = World::start(6, &[], |_| {}).await;
    let passes = Some(PassConfig::new(Earning::Application));
    let machine = Machine::start(&mut world, |config| config.passes = passes).await;
    let visitor = world.visitor(HostLink::default()).await;
    let quiet = Duration::from_secs(40);
    sleep(quiet).await;
    let mut stream = visitor.connect(&machine.address(), ECHO).await.unwrap();
    sleep(quiet).await;
    let grant = || {
        let mut circuits = machine.network.circuits().into_iter().map(|entry| entry.1);
        let circuit = circuits.find(|it| it.role() == Role::ServiceRendezvous).unwrap();
        machine.service.passes().unwrap().grant(circuit.id() as u32, 4).unwrap();
    };
    let issued_after = async |time| {
        sleep(time).await;
        machine.service.status().passes_issued
    };

    grant();
    let step = Duration::from_millis(250);
    assert_eq!(issued_after(step).await, 0);
    // The echo brings the grant, and the next byte takes the request.
    for expected in [0, 4] {
        round_trip(&mut stream).await;
        assert_eq!(issued_after(step).await, expected);
    }

    // On a silent circuit they go alone in the end.
    sleep(quiet).await;
    grant();
    assert_eq!([issued_after(4 * step).await, issued_after(quiet).await], [4, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_wallet_is_topped_up_when_low_and_when_the_key_has_changed() {
    let mut world = World::start(6, &crate::world::UNPADDED, |_| {}).await;
    let mut passes = PassConfig { price: 0, ..PassConfig::new(Earning::Work) };
    passes.rotation.period = 24 * crate::world::HOUR;
    let address = world.service_with(|config| config.passes = Some(passes)).await;
    let mut config = tearless_client::Config::default();
    config.passes.spending = Spending::Always;
    config.passes.storage = Storage::Disk;
    let visitor = world.visitor_with(HostLink::default(), config).await;
    let count_after_a_visit = async || {
        let _stream = visitor.connect(&address, ECHO).await.unwrap();
        passes_held(&visitor).await
    };
    for expected in (10..=30).rev().chain([39, 38]) {
        assert_eq!(count_after_a_visit().await, expected);
    }
    sleep(25 * crate::world::HOUR).await;
    assert_eq!(count_after_a_visit().await, 37 + 30);
}

#[tokio::test(start_paused = true)]
async fn an_onion_that_another_site_embeds_neither_fills_the_wallet_nor_sees_it() {
    let mut world = World::start(6, &[], |_| {}).await;
    let passes = PassConfig { price: 0, ..PassConfig::new(Earning::Work) };
    let address = world.service_with(|config| config.passes = Some(passes)).await;
    let mut config = tearless_client::Config::default();
    config.passes.spending = Spending::Always;
    config.passes.storage = Storage::Disk;
    let visitor = world.visitor_with(HostLink::default(), config).await;
    let site = &*format!("{address}:0");
    let elsewhere = "example.com:0";
    for (address_bar, expected) in [(elsewhere, 0), (site, 30), (elsewhere, 30), (site, 29)] {
        let _stream = visitor.connect_as(address_bar, &address, ECHO).await.unwrap();
        assert_eq!(passes_held(&visitor).await, expected);
    }
}

/// After time for earning.
async fn passes_held(visitor: &Visitor) -> usize {
    sleep(Duration::from_secs(40)).await;
    let directory = &visitor.network.config().data_directory;
    let now = visitor.network.now();
    tearless_client::wallet::list(directory, now).unwrap().iter().map(|entry| entry.count).sum()
}
