//! The daemon tells of changes when they happen, and otherwise sleeps. The clock is virtual.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::*;

const SITE: &str = "HiddenServiceDir @/site\nHiddenServicePort 80\n";
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn a_change_of_health_is_announced_with_no_time_passing() {
    let server = TestServer::started(SITE).await;
    sleep(HOUR + Duration::from_millis(137)).await;
    let mut events = BufReader::new(server.subscribe("ONION_STATUS").await.0).lines();

    // With no key that anyone holds, the service now shuts everybody out.
    let began = Instant::now();
    let service = server.daemon.services.all().remove(0).service;
    let mut config = service.config();
    config.authorized_clients = Some(Vec::new());
    service.reconfigure(config).unwrap();

    let line = events.next_line().await.unwrap().unwrap();
    let address = bare(service.address());
    let expected = format!("650 ONION_STATUS {address} DOWN REASONS=NETWORK,CLIENTS ");
    assert!(line.starts_with(&expected), "{line}");
    assert_eq!(began.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn an_idle_daemon_builds_no_report_and_has_no_tick() {
    let wakeups_in_an_hour = async || {
        let wakeups = || Handle::current().metrics().worker_park_count(0);
        let before = wakeups();
        // The odd length keeps a new tick from falling together with an old one.
        sleep(HOUR + Duration::from_millis(137)).await;
        wakeups() - before
    };
    // Arti's guard manager ticks in every instance, so that is measured first.
    let server =
        TestServer::at(Home::new(SITE), Credentials { cookie: None, passwords: Vec::new() });
    let of_the_guards = wakeups_in_an_hour().await;

    server.daemon.start().await.unwrap();
    let _watcher = server.subscribe("ONION_STATUS CIRC").await;
    let added = wakeups_in_an_hour().await.saturating_sub(of_the_guards);
    assert!(added < HOUR.as_secs() / 2, "{added} wake-ups were added to {of_the_guards}");
    let reports_built = || server.daemon.reporter.reports_built.load(Ordering::Relaxed);
    assert_eq!(reports_built(), 0);

    server.ask("GETINFO onions/status").await;
    assert_eq!(reports_built(), 1);
}

#[tokio::test(start_paused = true)]
async fn traffic_is_sampled_only_while_a_controller_wants_it() {
    let server = TestServer::started("").await;
    let samples = || server.daemon.control.traffic.recent().len();
    sleep(HOUR).await;
    assert_eq!(samples(), 0);

    let (watcher, connection) = server.subscribe("BW").await;
    let began = Instant::now();
    let mut events = BufReader::new(watcher).lines();
    for _ in 0..3 {
        assert_eq!(events.next_line().await.unwrap().unwrap(), "650 BW 0 0");
    }
    assert_eq!((samples(), began.elapsed().as_secs()), (3, 3));

    drop(events);
    connection.await.unwrap();
    sleep(HOUR).await;
    assert!(samples() <= 4);
}
