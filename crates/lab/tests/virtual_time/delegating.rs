//! A service without its identity key, through the end of its delegation and a renewal.

use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tearless_service::{Delegation, TermStage};
use tokio::time::sleep;

use crate::machine::Machine;
use crate::world::{ECHO, HOUR, TYPICAL, UNPADDED, World, round_trip};

/// Returns when the delegation ends.
fn delegate(key: u8, directory: &Path, now: SystemTime, length: Duration) -> SystemTime {
    let delegation = Delegation::new(&[key; 64], 1440, now, now + length).unwrap();
    fs::write(directory.join(Delegation::FILE), delegation.to_file()).unwrap();
    delegation.ends()
}

async fn is_reachable(world: &mut World, machine: &Machine) -> bool {
    let visitor = world.visitor(TYPICAL).await;
    let Ok(mut stream) = visitor.connect(&machine.address(), ECHO).await else { return false };
    round_trip(&mut stream).await;
    true
}

#[tokio::test(start_paused = true)]
async fn a_delegation_serves_to_its_end_and_a_reload_takes_up_the_next() {
    let mut world = World::typical(8, &UNPADDED).await;
    let clock = world.clock();
    let mut ends = clock.now();
    let machine = Machine::start(&mut world, |config| {
        config.proof_of_work = None;
        ends = delegate(64, config.directory.as_ref().unwrap(), clock.now(), 24 * HOUR);
    })
    .await;
    let directory = machine.config.directory.clone().unwrap();
    let stage = || machine.service.status().delegation.unwrap().stage;
    let reload = || machine.service.reconfigure(machine.config.clone()).unwrap();
    sleep(HOUR / 60).await;
    assert_eq!(stage(), TermStage::Valid);
    assert!(is_reachable(&mut world, &machine).await);

    let nearly_all = (ends - 3 * HOUR / 2).duration_since(clock.now()).unwrap();
    world.skip(nearly_all, machine.network.config().host.clock);
    sleep(5 * HOUR / 4).await;
    assert_eq!(stage(), TermStage::Ending);
    assert!(is_reachable(&mut world, &machine).await);

    sleep(3 * HOUR).await;
    assert_eq!(stage(), TermStage::Ended);
    assert!(!is_reachable(&mut world, &machine).await);

    // Neither another address's delegation nor a damaged one replaces it.
    delegate(72, &directory, clock.now(), 72 * HOUR);
    reload();
    fs::write(directory.join(Delegation::FILE), "tearless-delegation 2\n").unwrap();
    reload();
    assert_eq!(stage(), TermStage::Ended);

    delegate(64, &directory, clock.now(), 72 * HOUR);
    reload();
    sleep(HOUR / 60).await;
    assert_eq!(stage(), TermStage::Valid);
    assert!(is_reachable(&mut world, &machine).await);
    assert!(!directory.join("hs_ed25519_secret_key").exists());
}
