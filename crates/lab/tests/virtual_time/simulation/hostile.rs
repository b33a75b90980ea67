//! What visitors and later relays can do to make a service leave its guards or open more links.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tearless_channel::Role;
use tearless_dir::Purpose;
use tearless_host::{Bandwidth, Throttle};
use tearless_proto::{LinkSpecifiers, RelayIdentity, Target};
use tokio::time::{sleep, timeout};

use crate::machine::{Leaving, Machine};
use crate::world::{ECHO, SOURCE, TYPICAL, World, download, relay_place};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum Attack {
    /// A download fills a narrow uplink, so that even first hops time out.
    FillUplink,
    /// Visitors ask for rendezvous faster than the guards' buckets refill, and leave.
    AbandonVisits,
    /// Every circuit is destroyed beyond the guard, as when visitors name a false rendezvous point.
    DestroyCircuits,
}

/// Runs `attack` to its end, and says what it has done to the service's first hops, if anything.
pub async fn withstand(attack: Attack, machine: &Machine, world: &mut World) -> Result<(), String> {
    // A guard that an earlier fault silenced may come back at any time. A clock jump has it tried now.
    machine.trouble.send_modify(|now| now.silent.clear());
    machine.clock().set(machine.clock().now() + 120 * SECOND);
    sleep(SECOND).await;
    machine.clock().set(world.clock().now());
    sleep(30 * SECOND).await;
    let mut guards = machine.guards().await;
    // Three show that it was still leaving the guard that stood in for a silent one.
    if guards.len() > 2 {
        sleep(30 * SECOND).await;
        guards = machine.guards().await;
    }
    if guards.len() > 2 {
        return Err(format!("before the attack, it kept using {guards:?}"));
    }
    machine.take_dials();
    match attack {
        Attack::FillUplink => fill_uplink(machine, world).await,
        Attack::AbandonVisits => abandon_visits(machine, world).await,
        Attack::DestroyCircuits => destroy_circuits(machine, world).await,
    }
    match (machine.guards().await, machine.take_dials()) {
        (now, _) if now != guards => Err(format!("its guards were {guards:?}, and are {now:?}")),
        (_, dials) if !dials.is_empty() => Err(format!("it has dialled {dials:?}")),
        _ => Ok(()),
    }
}

async fn fill_uplink(machine: &Machine, world: &mut World) {
    let visitor = world.visitor(TYPICAL).await;
    let _leaving = Leaving(visitor.network.clone());
    let mut stream = visitor.connect(&machine.address(), SOURCE).await.unwrap();
    let uplink = Arc::new(Throttle::new(Bandwidth { rate: 100, burst: 0 }));
    machine.trouble.send_modify(|now| now.uplink = Some(uplink));
    let visitors = machine.keep_busy();
    download(&mut stream, 180 * SECOND).await;
    drop((stream, visitors));
    machine.trouble.send_modify(|now| now.uplink = None);
    // What was already waiting for the uplink still takes its time.
    sleep(120 * SECOND).await;
}

async fn abandon_visits(machine: &Machine, world: &mut World) {
    let visitor = world.visitor(TYPICAL).await;
    let address = machine.address();
    let _leaving = Leaving(visitor.network.clone());
    visitor.connect(&address, ECHO).await.unwrap();
    for _ in 0..10 {
        join_all((0..16).map(|_| timeout(SECOND, visitor.connect(&address, ECHO)))).await;
    }
}

async fn destroy_circuits(machine: &Machine, world: &mut World) {
    let [real] = world.targets();
    let identity = RelayIdentity { rsa: [9; 20], ed25519: None };
    let specifiers = LinkSpecifiers::new(&[relay_place(200).listen], identity);
    let nowhere = Target { specifiers, ..real };
    for _ in 0..10 {
        let meet =
            |_| machine.network.circuit_for(Role::ServiceRendezvous, Purpose::Onion(&nowhere));
        assert!(join_all((0..16).map(meet)).await.iter().all(Result::is_err));
    }
}
