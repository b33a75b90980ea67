//! Brings about each limit that `status` names, and then does what it advises, under the same load.
//! Checking costs no virtual time, so the CPU's test is among admission's own.

use std::net::SocketAddr;

use futures::StreamExt;
use tearless_circuits::Network;
use tearless_host::{Bandwidth, Host};
use tearless_proto::Params;
use tearless_proto::link::{Padding, PaddingLevel};
use tearless_service::{Backend, Service};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::machine::Machine;
use crate::world::{ECHO, SOURCE, TYPICAL, UNPADDED, Visitor, World};

const MINUTE: Duration = Duration::from_secs(60);
const DELAY: Duration = Duration::from_millis(50);

/// Runs `load` for as long as `meanwhile` takes.
async fn under<T>(load: impl Future, meanwhile: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = meanwhile => outcome,
        _ = load => panic!("the load has ended"),
    }
}

/// Waits until the service has named the same `wanted` limit, or none, for five seconds on end.
async fn settles_on(service: &Service, wanted: Option<Limit>) {
    let mut seen = Vec::new();
    while !seen.ends_with(&[wanted; 5]) {
        assert!(seen.len() < 120, "never {wanted:?}: {seen:?}");
        sleep(SECOND).await;
        seen.push(service.status().limit);
    }
}

/// A remedy may clear the record of a limit, so this allows time for that to come back.
async fn is_lifted(service: &Service) {
    sleep(15 * SECOND).await;
    settles_on(service, None).await;
}

/// Visitors who come at a steady rate, for longer than any test waits.
async fn crowd(per_second: u32, visit: impl AsyncFn(u32) -> Option<()>) {
    Visits::make(300 * per_second, 300 * SECOND, visit).await;
}

#[tokio::test(start_paused = true)]
async fn a_crowd_beyond_the_rate_is_limited_by_the_queue_until_the_rate_is_doubled() {
    let mut site = slow_site(2).await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let operator = async {
        assert_eq!(site.service.status().limit, None);
        settles_on(&site.service, Some(Limit::LaunchRate)).await;
        let visits = site.service.status().visits;
        assert!(visits.count > 5 && visits.total > SECOND * visits.count as u32 / 2, "{visits:?}");
        site.reload(|config| config.proof_of_work = Some(LaunchRate { per_second: 4, burst: 4 }));
        is_lifted(&site.service).await;
    };
    under(crowd(3, async |_| stock.visit(descriptor.clone()).await), operator).await;
}

#[tokio::test(start_paused = true)]
async fn a_flood_in_the_queue_calls_for_proofs_of_work_and_then_for_nothing() {
    let link = Link { up_kbit: Some(400), ..Link::default() };
    let mut site = Site::start(DELAY, link, |config| config.proof_of_work = None).await;
    let worker = site.worker().await;
    let operator = async {
        settles_on(&site.service, Some(Limit::NoProofs)).await;
        site.reload(|config| config.proof_of_work = Some(LaunchRate::default()));
        settles_on(&site.service, Some(Limit::Unpaid)).await;
        Visits::make(5, 5 * SECOND, async |_| site.visit(&worker).await).await
    };
    let flood = Flood { requests: Requests::Plain, per_second: 100 };
    assert_eq!(flood.during(&site, operator).await.percent_served(), 100);
}

/// Four downloads, which together take 2.5 Mbit/s if they can.
async fn downloads(site: &Site, visitor: &Visitor) {
    let download = async |_| {
        let mut stream = visitor.connect(&site.address(), SOURCE).await.unwrap();
        let mut steps = tokio::time::interval(SECOND / 10);
        while stream.read_exact(&mut [0; 8000]).await.is_ok() {
            steps.tick().await;
        }
    };
    join_all((0..4).map(download)).await;
}

#[tokio::test(start_paused = true)]
async fn downloads_are_limited_by_the_uplink_and_by_bandwidth_rate_until_each_is_raised() {
    let link = Link { up_kbit: Some(1000), ..Link::default() };
    let mut site = Site::start(DELAY, link, |_| {}).await;
    let visitor = site.worker().await;
    under(downloads(&site, &visitor), settles_on(&site.service, Some(Limit::Uplink))).await;

    let site = site.move_to_a_fast_link().await;
    let ration = |bandwidth| {
        let config = site.network.config().as_ref().clone();
        site.network.reconfigure(tearless_circuits::Config { bandwidth, ..config });
    };
    let operator = async {
        is_lifted(&site.service).await;
        ration(Some(Bandwidth { rate: 100_000, burst: 100_000 }));
        settles_on(&site.service, Some(Limit::BandwidthRate)).await;
        ration(Some(Bandwidth { rate: 10_000_000, burst: 10_000_000 }));
        settles_on(&site.service, None).await;
    };
    under(downloads(&site, &visitor), operator).await;
}

#[tokio::test(start_paused = true)]
async fn a_crowd_whose_circuits_fill_the_uplink_is_limited_by_the_link_until_that_is_faster() {
    let link = Link { up_kbit: Some(128), ..Link::default() };
    let mut site = Site::start(DELAY, link, |_| {}).await;
    let visitors = site.pass_holders(4).await;
    let visit = async |site: &Site, number: u32| site.visit(&visitors[number as usize % 4]).await;
    let load = crowd(5, async |number| visit(&site, number).await);
    under(load, settles_on(&site.service, Some(Limit::Uplink))).await;
    let site = site.move_to_a_fast_link().await;
    // The guards may yet count the old links, and would ban an address that came back at full speed.
    let operator = async {
        sleep(30 * SECOND).await;
        assert!(site.network.link_state().paced_for().is_some());
        sleep(30 * SECOND).await;
        is_lifted(&site.service).await;
    };
    under(crowd(5, async |number| visit(&site, number).await), operator).await;
}

/// Starts an echo server that answers one visitor at a time, and takes a second for each.
async fn start_slow_backend(host: &Host, address: SocketAddr) {
    let (mut incoming, _) = host.transport.listen(address).await.unwrap();
    tokio::spawn(async move {
        while let Some(Ok((mut connection, _))) = incoming.next().await {
            if let Ok(byte) = connection.read_u8().await {
                sleep(SECOND).await;
                let _has_left = connection.write_u8(byte).await;
            }
        }
    });
}

#[tokio::test(start_paused = true)]
async fn a_dead_backend_is_the_limit_until_it_starts_and_a_slow_one_until_it_has_help() {
    let [first, second] = [8001, 8002].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let port = |address| (ECHO, Backend::Tcp(address));
    let mut site = Site::start(DELAY, Link::default(), |it| it.ports = vec![port(first)]).await;
    let host = site.network.config().host.clone();
    site.service.check_backends(false).await;
    assert_eq!(site.service.status().limit, Some(Limit::BackendFails(ECHO)));
    start_slow_backend(&host, first).await;
    let worker = site.worker().await;
    assert_eq!(site.service.status().limit, None);

    let operator = async {
        settles_on(&site.service, Some(Limit::BackendSlow(ECHO))).await;
        let replies = site.service.status().backend_replies;
        assert!(replies.total > SECOND * replies.count as u32, "{replies:?}");
        site.reload(|config| config.ports.push(port(second)));
        // Someone who is watching sees at once that the new backend has yet to start.
        site.service.check_backends(true).await;
        assert_eq!(site.service.status().limit, Some(Limit::BackendFails(ECHO)));
        start_slow_backend(&host, second).await;
        is_lifted(&site.service).await;
    };
    under(Visits::make(390, 300 * SECOND, async |_| site.visit(&worker).await), operator).await;
}

#[tokio::test(start_paused = true)]
async fn a_guard_is_the_limit_while_it_bans_us_or_is_paced_and_both_end_when_the_advice_says() {
    let mut world = World::public_with(8, TYPICAL.delay, &UNPADDED, |_| {}).await;
    let machine = Machine::published(&mut world).await;
    // Another program at the same address has a link to one of its guards.
    let guard = machine.introductions().pop().unwrap().remove(0);
    let mut neighbour = world.new_host(TYPICAL);
    neighbour.host = machine.network.config().host.clone();
    let neighbour = Network::new(neighbour).unwrap();
    let padding = Padding::new(PaddingLevel::Off, &Params::default());
    let link = neighbour.links().get(&guard.specifiers, padding).await.unwrap();
    let visitors = machine.keep_busy();
    settles_on(&machine.service, Some(Limit::GuardRefuses)).await;
    neighbour.set_offline(true);
    drop((link, visitors));
    sleep(90 * MINUTE).await;
    assert!(machine.guards().await.contains(&guard.specifiers.addresses()[0]));
    let visitors = machine.keep_busy();
    is_lifted(&machine.service).await;

    drop(visitors);
    let machine = machine.crash(sleep(SECOND)).await;
    let _visitors = machine.keep_busy();
    settles_on(&machine.service, Some(Limit::GuardPaced)).await;
    sleep(machine.network.link_state().paced_for().unwrap()).await;
    settles_on(&machine.service, None).await;
}

#[tokio::test(start_paused = true)]
async fn a_visitor_counts_each_pass_as_earned_and_then_as_spent_or_lost() {
    let mut site = Site::start(DELAY, Link::default(), |_| {}).await;
    let holder = site.pass_holders(1).await.remove(0);
    sleep(MINUTE).await;
    site.visit(&holder).await.unwrap();
    let counts = holder.client.visits().total;
    assert_eq!((counts.connections, counts.post_quantum), (2, 2));
    assert_eq!((counts.passes_earned, counts.passes_spent, counts.passes_lost), (30, 1, 0));
    let issuing = site.service.status().issuing.unwrap();
    assert_eq!((issuing.issued_this_hour, issuing.per_hour), (30, 6000));

    site.network.set_offline(true);
    assert_eq!(site.visit(&holder).await, None);
    let visits = holder.client.visits();
    assert!(visits.total.passes_spent == 1 && visits.total.passes_lost > 0, "{:?}", visits.total);
    assert!(visits.sites == [(site.service.address(), visits.total)]);
    holder.client.new_identity();
    assert!(holder.client.visits().sites.is_empty());
}
