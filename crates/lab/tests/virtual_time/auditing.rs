//! A service notices when directories lose its descriptor, or another daemon overwrites it.

use std::collections::HashSet;
use std::time::Duration;

use tearless_channel::Role;
use tearless_channel::events::{CircuitStatus, EventKind, TransferStep};
use tearless_circuits::Network;
use tearless_lab::embedded::Settings;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::{BlindedSecret, ClientKey, Descriptor};
use tokio::time::{Instant, sleep, timeout};
use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

use crate::machine::{Leaving, Machine, seen};
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, World, relay_place, round_trip};

const MINUTE: Duration = Duration::from_secs(60);
const SETTLE: Duration = Duration::from_secs(20);

async fn world(relays: u8, adjust: impl Fn(&mut Settings)) -> World {
    World::public_with(relays, TYPICAL.delay, &UNPADDED, adjust).await
}

/// All that this starts have the same key, and no files.
async fn daemon(world: &mut World, client: Option<&ClientKey>) -> Machine {
    let machine = Machine::start(world, |config| {
        config.directory = None;
        config.authorized_clients = client.map(|key| vec![key.public()]);
    });
    machine.await
}

async fn is_reachable(world: &mut World, machine: &Machine, key: Option<&ClientKey>) -> bool {
    let visitor = world.visitor(TYPICAL).await;
    let _leaving = Leaving(visitor.network.clone());
    visitor.client.set_key(machine.service.address(), key.cloned());
    match timeout(SETTLE, visitor.connect(&machine.address(), ECHO)).await {
        Ok(Ok(mut stream)) => round_trip(&mut stream).await < SETTLE,
        _ => false,
    }
}

fn repairs(machine: &Machine) -> u64 {
    machine.service.status().descriptor_repairs
}

/// Waits for `status` to admit that no directory is of use, and then to count them all again.
async fn sees_loss_and_repairs_it(machine: &Machine, since: Instant) {
    let directories = || machine.service.status().directories;
    for is_repaired in [false, true] {
        while !directories().iter().all(|it| it.have == if is_repaired { it.want } else { 0 }) {
            assert!(since.elapsed() < 10 * MINUTE, "{:?}", directories());
            sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Pushes other descriptors out of the caches of `directories`.
async fn post_junk(network: &Network, directories: Vec<RelayIdentity>) {
    let view = network.directory().view().await;
    let rng = &mut tearless_host::key_rng();
    let identity = ExpandedKeypair::from(&Keypair::generate(rng)).into();
    let keys = BlindedSecret::new(&identity, view.time_period(), rng).unwrap();
    let (offer, defences, introduction_points) = Default::default();
    let junk = Descriptor { revision: 1, offer, kem_key: None, defences, introduction_points };
    let text = junk.encode(&keys, network.now(), rng).unwrap();
    network.post_descriptor(&text, None, directories).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_private_service_outranks_a_dead_twin_whose_clock_was_ahead() {
    let mut world = world(8, |_| {}).await;
    let key = ClientKey::generate(&mut rand::rng());
    let first = daemon(&mut world, Some(&key)).await;
    sleep(SETTLE).await;
    let twin = daemon(&mut world, Some(&key)).await;
    twin.clock().set(twin.clock().now() + HOUR / 2);
    sleep(SETTLE).await;
    twin.network.set_offline(true);
    drop(twin);
    let killed = Instant::now();
    assert!(!is_reachable(&mut world, &first, Some(&key)).await);
    sees_loss_and_repairs_it(&first, killed).await;
    assert!(is_reachable(&mut world, &first, Some(&key)).await);
    sleep(20 * MINUTE).await;
    assert_eq!(repairs(&first), 1);
}

#[tokio::test(start_paused = true)]
async fn a_descriptor_that_every_directory_has_lost_is_back_within_ten_minutes() {
    // Room for three descriptors.
    let mut world = world(8, |settings| settings.relay.descriptor_cache_bytes = 50_000).await;
    let machine = daemon(&mut world, None).await;
    let stranger = world.visitor(TYPICAL).await;
    sleep(SETTLE).await;
    let everywhere: Vec<_> =
        stranger.network.directory().view().await.relays().map(|it| *it.identity()).collect();
    for _ in 0..3 {
        post_junk(&stranger.network, everywhere.clone()).await;
    }
    let lost = Instant::now();
    assert!(!is_reachable(&mut world, &machine, None).await);
    while repairs(&machine) < 3 {
        assert!(lost.elapsed() < 9 * MINUTE);
        sleep(SETTLE).await;
    }
    sleep(SETTLE).await;
    assert!(machine.service.status().directories.iter().all(|it| it.have == it.want));
    assert!(is_reachable(&mut world, &machine, None).await);
    sleep(20 * MINUTE).await;
    assert_eq!(repairs(&machine), 3);
}

#[tokio::test(start_paused = true)]
async fn two_live_daemons_with_one_key_take_turns_slowly() {
    let mut world = world(8, |_| {}).await;
    let first = daemon(&mut world, None).await;
    sleep(SETTLE).await;
    let second = daemon(&mut world, None).await;
    second.clock().set(second.clock().now() + 10 * MINUTE);
    sleep(SETTLE).await;
    let mut events = first.network.events().subscribe();
    let mut uploads = 0;
    for _ in 0..30 {
        sleep(MINUTE).await;
        let upload = |kind| match kind {
            EventKind::Descriptor(it) => matches!(it.step, TransferStep::Uploading).then_some(()),
            _ => None,
        };
        uploads += seen(&mut events, upload).len() as u64;
    }
    assert!([&first, &second].map(repairs).iter().all(|count| (1..=10).contains(count)));
    // A new time period may have begun meanwhile.
    assert!(uploads <= 16 * (repairs(&first) + 2), "{uploads}");
    assert!(is_reachable(&mut world, &first, None).await);
}

#[tokio::test(start_paused = true)]
async fn a_directory_that_keeps_losing_it_earns_one_upload_each_time_and_no_more_audits() {
    let forgetful = |settings: &mut Settings| {
        if settings.relay.listen[0] == relay_place(0).listen {
            settings.relay.descriptor_cache_bytes = 20_000;
        }
    };
    // So few that visitors ask every one.
    let mut world = world(5, forgetful).await;
    let machine = daemon(&mut world, None).await;
    let stranger = world.visitor(TYPICAL).await;
    let periods = async || machine.network.directory().view().await.publication_periods();
    let first_periods = periods().await;
    let forgetful = *world.targets::<1>()[0].identity();
    sleep(SETTLE).await;
    let mut events = machine.network.events().subscribe();
    let began = Instant::now();
    let mut fetches = HashSet::new();
    while repairs(&machine) == 0 {
        assert!(began.elapsed() < 12 * HOUR);
        post_junk(&stranger.network, vec![forgetful]).await;
        sleep(2 * MINUTE).await;
        let mut uploads = Vec::new();
        seen(&mut events, |kind| {
            match kind {
                EventKind::Circuit(it) if it.role == Role::ClientDirectory => {
                    fetches.extend(matches!(it.status, CircuitStatus::Built).then_some(it.id));
                }
                EventKind::Descriptor(it) if matches!(it.step, TransferStep::Uploading) => {
                    uploads.push(it.directory)
                }
                EventKind::Descriptor(it) => assert!(!matches!(it.step, TransferStep::Requested)),
                _ => {}
            }
            None::<()>
        });
        // Every directory gets an upload after an hour, and when a new time period begins.
        if began.elapsed() < HOUR - MINUTE && periods().await == first_periods {
            assert!(uploads.len() <= 1 && uploads.iter().all(|it| *it == forgetful));
        }
    }
    let audits = (began.elapsed() + SETTLE).div_duration_f32(3 * MINUTE) as usize;
    assert!((1..=audits + 1).contains(&fetches.len()), "{} in {audits}", fetches.len());
    assert_eq!(repairs(&machine), 1);
}
