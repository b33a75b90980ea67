//! Who gets in during a flood, under the public network's rules. Time is virtual, so checking
//! requests costs nothing here: what is short is the link, the launches and the relays' queues.

mod cluster;
mod crowds;
mod flooder;
mod limits;
mod site;
pub mod stock;

use std::time::Duration;

use futures::future::join_all;
use tearless_service::{LaunchRate, Limit};
use tokio::time::{Instant, sleep, timeout};

use flooder::{Flood, Requests};
use site::{Link, Site};
use stock::StockClient;

const SECOND: Duration = Duration::from_secs(1);
/// How long a visitor waits for the page, over all of its tries.
const PATIENCE: Duration = Duration::from_secs(30);

/// The time that each visit took, or `None` if it was not served.
struct Visits(Vec<Option<Duration>>);

impl Visits {
    /// Begins `count` visits at even steps over `span`, whatever becomes of those before.
    async fn make(count: u32, span: Duration, visit: impl AsyncFn(u32) -> Option<()>) -> Self {
        let visit = &visit;
        let timed = async |number| {
            sleep(span * number / count).await;
            let began = Instant::now();
            timeout(PATIENCE, visit(number)).await.ok().flatten().map(|()| began.elapsed())
        };
        Self(join_all((0..count).map(timed)).await)
    }

    fn percent_served(&self) -> usize {
        100 * self.0.iter().flatten().count() / self.0.len()
    }

    /// A visit that was not served counts as slower than all that were.
    fn median(&self) -> Duration {
        let mut times: Vec<_> = self.0.iter().map(|took| took.unwrap_or(PATIENCE)).collect();
        times.sort_unstable();
        times[times.len() / 2]
    }
}

/// Floods a service with default settings and passes, while every class of visitor comes.
async fn every_class_gets_in(delay_ms: u64, link: Link, flood: Flood) {
    let mut site = Site::start(Duration::from_millis(delay_ms), link, |_| {}).await;
    let holders = site.pass_holders(5).await;
    let worker = site.worker().await;
    let stock = StockClient::start(&mut site).await;
    let calm_descriptor = stock.fetch().await;
    let by_pass = async |number: u32| site.visit(&holders[number as usize % holders.len()]).await;
    let calm = Visits::make(10, 10 * SECOND, by_pass).await;

    let span = 15 * SECOND;
    let visits = async {
        tokio::join!(
            Visits::make(100, span, by_pass),
            Visits::make(40, span, async |_| site.visit(&worker).await),
            Visits::make(40, span, async |_| stock.visit(stock.fetch().await).await),
            Visits::make(40, span, async |_| stock.visit(calm_descriptor.clone()).await),
        )
    };
    let (pass, work, fresh, returning) = flood.during(&site, visits).await;

    let served = [&pass, &work, &fresh, &returning].map(Visits::percent_served);
    assert!(
        served.iter().zip([99, 95, 95, 90]).all(|(&share, least)| share >= least),
        "{served:?}"
    );
    assert!(pass.median() <= calm.median() * 3 / 2, "{:?}, {:?}", pass.median(), calm.median());
    let requests = site.service.status().requests;
    // A holder that loses three passes to the old points comes by work for a minute.
    assert!(requests.pass.launched >= 40, "the pass holders came by work: {requests:?}");
    let flooded = requests.work.queued + requests.work.forged;
    // Old points refuse it for a moment, until it has the new descriptor.
    assert!(flooded >= u64::from(flood.per_second) * (span.as_secs() - 1), "{requests:?}");
    site.assert_unpunished();
}

#[tokio::test(start_paused = true)]
async fn everyone_gets_in_at_300_plain_requests_a_second_on_a_narrow_uplink() {
    let link = Link { up_kbit: Some(2000), ..Link::default() };
    every_class_gets_in(50, link, Flood { requests: Requests::Plain, per_second: 300 }).await;
}

#[tokio::test(start_paused = true)]
async fn everyone_gets_in_at_5000_plain_requests_a_second() {
    let flood = Flood { requests: Requests::Plain, per_second: 5000 };
    every_class_gets_in(50, Link::default(), flood).await;
}

#[tokio::test(start_paused = true)]
async fn everyone_gets_in_at_5000_bad_proofs_a_second() {
    let flood = Flood { requests: Requests::BadProof, per_second: 5000 };
    every_class_gets_in(50, Link::default(), flood).await;
}

/// A service that launches so few circuits that real proofs of work can outnumber them.
async fn slow_site(per_second: u32) -> Site {
    let rate = Some(LaunchRate { per_second, burst: per_second });
    Site::start(Duration::from_millis(50), Link::default(), |config| config.proof_of_work = rate)
        .await
}

#[tokio::test(start_paused = true)]
async fn an_honest_crowd_at_one_and_a_half_times_the_rate_is_served_with_calm_descriptors() {
    let mut site = slow_site(10).await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let crowd =
        Visits::make(150, 10 * SECOND, async |_| stock.visit(descriptor.clone()).await).await;
    assert_eq!(crowd.percent_served(), 100);
}

#[tokio::test(start_paused = true)]
async fn every_request_is_accounted_for_once_a_flood_is_over() {
    let site = slow_site(5).await;
    Flood { requests: Requests::Plain, per_second: 100 }
        .during(&site, async { sleep(5 * SECOND).await })
        .await;
    sleep(40 * SECOND).await;
    let status = site.service.status();
    let work = status.requests.work;
    assert!(status.queued == 0 && work.dropped >= 250 && work.launched >= 150, "{status:?}");
    assert_eq!(work.queued, work.launched + work.dropped);
    assert_eq!(work.launched, work.failed + work.abandoned);
}

#[tokio::test(start_paused = true)]
async fn a_flood_that_outbids_old_descriptors_makes_stock_clients_fetch_a_new_one() {
    let mut site = slow_site(3).await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let returning = async {
        sleep(25 * SECOND).await;
        Visits::make(10, 10 * SECOND, async |_| stock.visit(descriptor.clone()).await).await
    };
    let flood = Flood { requests: Requests::Paid(9), per_second: 5 };
    assert_eq!(flood.during(&site, returning).await.percent_served(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_stock_client_follows_a_further_raise_within_two_minutes_and_is_never_refused() {
    let mut site = slow_site(1).await;
    let stock = StockClient::start(&mut site).await;
    let fetch = async {
        sleep(15 * SECOND).await;
        stock.fetch().await
    };
    let early = Flood { requests: Requests::Plain, per_second: 20 }.during(&site, fetch).await;
    assert_eq!(early.descriptor.defences.pow.unwrap().suggested_effort, 8);
    let paths = site.introduction_paths();
    let returning = async {
        sleep(120 * SECOND).await;
        Visits::make(3, 10 * SECOND, async |_| stock.visit(early.clone()).await).await
    };
    let flood = Flood { requests: Requests::Paid(9), per_second: 2 };
    assert_eq!(flood.during(&site, returning).await.percent_served(), 100);
    assert!(site.introduction_paths() == paths, "a point was replaced");
}

#[tokio::test(start_paused = true)]
async fn a_flood_after_a_restart_makes_stock_clients_fetch_too() {
    let mut site = slow_site(3).await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let site = site.restart().await;
    let returning = async {
        sleep(10 * SECOND).await;
        Visits::make(10, 10 * SECOND, async |_| stock.visit(descriptor.clone()).await).await
    };
    let flood = Flood { requests: Requests::Plain, per_second: 100 };
    assert_eq!(flood.during(&site, returning).await.percent_served(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_stall_that_overflows_the_relays_queues_costs_no_point_and_no_path() {
    let link = Link { down_kbit: Some(100_000), ..Link::default() };
    let mut site = Site::start(Duration::from_millis(50), link, |_| {}).await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let paths = site.introduction_paths();
    let returning = async {
        sleep(2 * SECOND).await;
        site.stall_downlink(6 * SECOND).await;
        Visits::make(20, 5 * SECOND, async |_| stock.visit(descriptor.clone()).await).await
    };
    let flood = Flood { requests: Requests::BadProof, per_second: 1500 };
    assert_eq!(flood.during(&site, returning).await.percent_served(), 100);
    assert!(site.world.embedded.overflowed_circuits() >= 3);
    assert!(site.introduction_paths() == paths, "a path was drawn");
    assert_eq!(site.service.status().link_limit, None);
    site.assert_unpunished();
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_twice_the_downlink_is_limited_at_more_points_and_status_says_so() {
    // It carries some 470 cells a second.
    let link = Link { down_kbit: Some(2000), ..Link::default() };
    let mut site = Site::start(Duration::from_millis(50), link, |_| {}).await;
    let worker = site.worker().await;
    let stock = StockClient::start(&mut site).await;
    let descriptor = stock.fetch().await;
    let paths = site.introduction_paths();
    let visits = async {
        let began = Instant::now();
        while site.service.status().link_limit.is_none() {
            assert!(began.elapsed() < 40 * SECOND, "the link never counted as the limit");
            sleep(SECOND).await;
        }
        sleep(10 * SECOND).await;
        let overflowed = site.world.embedded.overflowed_circuits();
        let visits = tokio::join!(
            Visits::make(40, 40 * SECOND, async |_| site.visit(&worker).await),
            Visits::make(40, 40 * SECOND, async |_| stock.visit(descriptor.clone()).await),
        );
        assert_eq!(site.world.embedded.overflowed_circuits(), overflowed);
        visits
    };
    let flood = Flood { requests: Requests::BadProof, per_second: 940 };
    let (work, returning) = flood.during(&site, visits).await;

    let served = [work.percent_served(), returning.percent_served()];
    assert!(served.iter().all(|&share| share >= 85), "{served:?}");
    let status = site.service.status();
    assert!(status.link_limit.is_some() && status.introduction_points.have >= 10, "{status:?}");
    assert!(paths.is_subset(&site.introduction_paths()), "a point or its path was lost");
    site.assert_unpunished();

    assert_eq!(status.limit, status.link_limit.map(Limit::Downlink));
    let site = site.move_to_a_fast_link().await;
    flood.during(&site, async { sleep(6 * SECOND).await }).await;
    let status = site.service.status();
    assert!(status.requests.work.forged > 5 * 940 && status.limit.is_none(), "{status:?}");
}
