//! Mixes faults of a cluster's store, lines, clocks and machines. During each and after it, a new
//! client is served in the promised time, and a pass that was spent before it stays spent. Passes
//! work again afterwards, with no repair.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tearless_service::{Earning, PassConfig};
use tokio::time::sleep;

use super::{seeds, up_to, visit_with};
use crate::fleet::Fleet;
use crate::world::{HOUR, TYPICAL, World};

const MACHINES: usize = 3;
const PROMISE: Duration = Duration::from_secs(30);
/// A machine without a usable consensus takes this long to give up a launch.
const LONGEST_LAUNCH: Duration = Duration::from_secs(60);

/// Those that strike one machine choose the publisher half of the time.
#[derive(Clone, Copy, Debug)]
enum Fault {
    StoreSilent,
    StoreEmptied,
    StoreStale,
    CutOffFromStore,
    CutOffFromEverything,
    /// By between these many minutes and ten times as many.
    ClockAhead(u32),
    ClockBehind(u32),
    Crash,
}

use Fault::*;

const FAULTS: [Fault; 12] = [
    StoreSilent,
    StoreEmptied,
    StoreStale,
    CutOffFromStore,
    CutOffFromEverything,
    ClockAhead(2),
    ClockBehind(2),
    ClockAhead(120),
    ClockBehind(120),
    // With these, the machine can no longer use its consensus.
    ClockAhead(1800),
    ClockBehind(1800),
    Crash,
];

#[tokio::test(start_paused = true)]
async fn mixed_faults_of_a_cluster_break_no_promise() {
    let mut broken = Vec::new();
    for seed in seeds("0..1") {
        let mut world = World::public(10, TYPICAL.delay).await;
        broken.extend(run(&mut world, seed).await);
        super::switch_off_relays(&world);
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// Returns the promises that were broken.
async fn run(world: &mut World, seed: u64) -> Vec<String> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut fleet = Fleet::start(world, MACHINES, |config| {
        config.passes =
            Some(PassConfig { price: 0, per_circuit: 1, ..PassConfig::new(Earning::Work) });
        config.proof_of_work = None;
    })
    .await;
    let address = fleet.machines[0].address();
    let mut broken = Vec::new();
    let mut faults = FAULTS;
    faults.shuffle(rng);
    for fault in faults {
        let steps_from_publisher = if rng.random() { 0 } else { rng.random_range(1..MACHINES) };
        let victim = (fleet.publisher().unwrap() + steps_from_publisher) % MACHINES;
        let unit = (HOUR / 60).mul_f64(rng.random_range(1.0..10.0));
        let length = up_to(HOUR / 12, rng);
        let name = format!("seed {seed}, {fault:?} ({steps_from_publisher}, {unit:.0?})");

        let wallet = visit_with(world, None, &address).await;
        let before_spending = fleet.store.snapshot();
        if !is_accepted(&fleet, world, &wallet).await {
            broken.push(format!("{name}: before it, a new pass was not accepted"));
        }

        let clock = fleet.machines[victim].clock();
        match fault {
            StoreSilent => fleet.connections.iter().for_each(|it| it.set_cut_off(true)),
            StoreEmptied => fleet.store.restart(Default::default()),
            StoreStale => fleet.store.restart(before_spending),
            CutOffFromStore => fleet.connections[victim].set_cut_off(true),
            CutOffFromEverything => {
                fleet.connections[victim].set_cut_off(true);
                fleet.machines[victim].trouble.send_modify(|now| now.lossy = true);
            }
            ClockAhead(least) => clock.set(clock.now() + least * unit),
            ClockBehind(least) => clock.set(clock.now() - least * unit),
            Crash => {
                let machine = fleet.machines.remove(victim).crash(async {}).await;
                fleet.machines.insert(victim, machine);
            }
        }
        broken.extend(check(&fleet, world, &wallet, &format!("{name}, at its start")).await);
        sleep(length).await;
        broken.extend(check(&fleet, world, &wallet, &format!("{name}, {length:.0?} on")).await);

        clock.set(world.clock().now());
        fleet.connections.iter().for_each(|it| it.set_cut_off(false));
        fleet.machines[victim].trouble.send_modify(|now| now.lossy = false);
        broken.extend(check(&fleet, world, &wallet, &format!("{name}, at its end")).await);
        sleep(2 * PROMISE).await;
    }
    if fleet.machines.iter().any(|machine| world.embedded.has_banned(machine.ip)) {
        broken.push(format!("seed {seed}: a guard has banned a machine"));
    }
    broken
}

/// Says what is wrong, unless a new client is served and the pass in `spent` is refused.
async fn check(fleet: &Fleet, world: &mut World, spent: &[u8], when: &str) -> Option<String> {
    let took = fleet.machines[0].time_to_serve(|| world.new_host(TYPICAL)).await;
    let before = by_pass(fleet);
    if is_accepted(fleet, world, spent).await {
        sleep(LONGEST_LAUNCH).await;
    }
    let is_respent = by_pass(fleet) > before;
    let finding = format!("{when}: served after {took:.1?}, respent: {is_respent}");
    println!("{finding}");
    (took > PROMISE || is_respent).then_some(finding)
}

/// The launches for a pass that have not failed. One fails if the store says that its pass was spent.
fn by_pass(fleet: &Fleet) -> u64 {
    fleet.requests(|requests| requests.pass.launched - requests.pass.failed)
}

async fn is_accepted(fleet: &Fleet, world: &mut World, wallet: &[u8]) -> bool {
    let before = by_pass(fleet);
    visit_with(world, Some(wallet), &fleet.machines[0].address()).await;
    by_pass(fleet) > before
}
