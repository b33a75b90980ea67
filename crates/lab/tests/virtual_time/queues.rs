//! What relays do with cells that cannot leave at once.

use std::time::Duration;

use tearless_host::Bandwidth;
use tearless_lab::embedded::{HostLink, Settings};
use tokio::time::sleep;

use crate::world::{ECHO, SOURCE, World, download, round_trip};

const SECOND: Duration = Duration::from_secs(1);

fn narrow(rate: u64) -> HostLink {
    HostLink { delay: Duration::from_millis(10), rate: Some(rate) }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_circuit_goes_ahead_of_a_downloads_backlog() {
    // A window that cannot shrink keeps 500 cells, five seconds' worth, waiting at the guard.
    let window = ["cc_cwnd_init", "cc_cwnd_min", "cc_cwnd_max"].map(|name| (name, 500));
    let mut world = World::start(6, &window, |_| {}).await;
    let address = world.service().await;
    let visitor = world.visitor(narrow(50_000)).await;
    let mut quiet = visitor.connect(&address, ECHO).await.unwrap();
    let mut bulk = visitor.connect(&address, SOURCE).await.unwrap();

    let probe = async {
        let mut slowest = Duration::ZERO;
        for _ in 0..10 {
            sleep(3 * SECOND).await;
            slowest = slowest.max(round_trip(&mut quiet).await);
        }
        slowest
    };
    let ((bytes, lasted), slowest) = tokio::join!(download(&mut bulk, 40 * SECOND), probe);
    assert!(lasted && bytes > 40 * 40_000, "the link was not kept full: {bytes}");
    assert!(slowest < SECOND, "{slowest:?}");
}

/// Whether a download survives a reader that takes almost nothing while `window` cells are sent
/// towards it. Whatever happens to it, another visitor must notice nothing.
async fn survives_a_stalled_peer(window: i32, adjust: impl Fn(&mut Settings)) -> bool {
    let mut world =
        World::start(6, &[("cc_cwnd_init", window), ("guard-n-primary-guards", 1)], adjust).await;
    let address = world.service().await;
    let stalled = world.visitor(narrow(5000)).await;
    let bystander = world.visitor(HostLink::default()).await;
    let mut echo = bystander.connect(&address, ECHO).await.unwrap();
    let lasted = match stalled.connect(&address, SOURCE).await {
        Ok(mut bulk) => download(&mut bulk, 60 * SECOND).await.1,
        Err(_) => false,
    };
    assert!(round_trip(&mut echo).await < SECOND);
    round_trip(&mut bystander.connect(&address, ECHO).await.unwrap()).await;
    lasted
}

#[tokio::test(start_paused = true)]
async fn a_backlog_within_the_limits_is_kept() {
    assert!(survives_a_stalled_peer(2000, |_| {}).await);
}

#[tokio::test(start_paused = true)]
async fn a_circuit_with_too_many_cells_waiting_is_destroyed_alone() {
    assert!(!survives_a_stalled_peer(4000, |_| {}).await);
}

#[tokio::test(start_paused = true)]
async fn the_memory_limit_destroys_the_stalled_circuit_alone() {
    assert!(
        !survives_a_stalled_peer(2000, |settings| settings.network.memory_limit = 500_000).await
    );
}

#[tokio::test(start_paused = true)]
async fn a_relay_keeps_to_its_bandwidth() {
    let limit = Bandwidth { rate: 100_000, burst: 300_000 };
    let mut world = World::start(9, &[], |settings| settings.network.bandwidth = Some(limit)).await;
    let address = world.service().await;
    let mut bulk =
        world.visitor(HostLink::default()).await.connect(&address, SOURCE).await.unwrap();
    let (bytes, lasted) = download(&mut bulk, 30 * SECOND).await;
    // A relay that is on the path twice or three times has that much less for each pass.
    assert!(lasted && (900_000..=3_300_000).contains(&bytes), "{bytes}");
}
