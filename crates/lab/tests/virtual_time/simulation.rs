//! Mixes faults and hostile peers over virtual days, under the public rules. After each, a new client
//! is served in the promised time at the same address, and a pass that has been spent stays spent.
//! No guard ever bans the service, and no peer makes it dial a relay or change its guards.
//!
//! Timers run for up to 40 minutes of a fault, and its other hours are skipped. A seed fixes the
//! faults, their lengths and their times. Keys and paths stay random.
//! `TEARLESS_SEEDS=0..1000` runs other seeds than the few that are usual.

mod cluster;
pub mod hostile;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tearless_channel::events::{
    CircuitChange, CircuitStatus, Event, EventKind, ServiceStep, Transfer, TransferStep,
};
use tearless_client::Spending;
use tearless_proto::RelayIdentity;
use tearless_service::{Earning, PassConfig};
use tokio::sync::broadcast::Receiver;
use tokio::time::{Instant, sleep};

use crate::machine::{Leaving, Machine};
use crate::recovery::{PROMISE, SILENT_PROMISE};
use crate::world::{ECHO, HOUR, TYPICAL, Visitor, World, relay_place};
use hostile::Attack;

const FAULTS_PER_SEED: usize = 8;
const SEEDS_PER_WORLD: usize = 10;
/// Long enough to empty the buckets of both guards.
const BUSY_TIME: Duration = Duration::from_secs(25);
const WALLET: &str = "tearless-wallet";

#[derive(Clone, Copy, Debug)]
enum Fault {
    Unplugged,
    Lossy,
    ClockAhead,
    ClockBehind,
    Restart,
    TruncatedFile,
    Suspend,
    ForgottenLinks,
    SilentGuard,
    CrashInOutage,
    Hostile(Attack),
}

use Fault::*;

const FAULTS: [Fault; 13] = [
    Unplugged,
    Lossy,
    ClockAhead,
    ClockBehind,
    Restart,
    TruncatedFile,
    Suspend,
    ForgottenLinks,
    SilentGuard,
    CrashInOutage,
    Hostile(Attack::FillUplink),
    Hostile(Attack::AbandonVisits),
    Hostile(Attack::DestroyCircuits),
];

impl Fault {
    fn promise(self) -> Duration {
        match self {
            Lossy | ForgottenLinks | SilentGuard | CrashInOutage => SILENT_PROMISE,
            _ => PROMISE,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn mixed_faults_break_no_promise() {
    let mut broken = Vec::new();
    for seeds in seeds("0..3").chunks(SEEDS_PER_WORLD) {
        let mut world = World::public(10, TYPICAL.delay).await;
        for &seed in seeds {
            let of_seed = run(&mut world, seed).await;
            println!("seed {seed} broke {of_seed:#?}");
            broken.extend(of_seed);
        }
        switch_off_relays(&world);
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

fn seeds(usual: &str) -> Vec<u64> {
    let range = std::env::var("TEARLESS_SEEDS").unwrap_or(usual.into());
    let (first, end) = range.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).collect()
}

fn switch_off_relays(world: &World) {
    (0..=u8::MAX).for_each(|number| world.memory.switch_off(relay_place(number).listen.ip()));
}

/// Returns the promises that were broken.
async fn run(world: &mut World, seed: u64) -> Vec<String> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let began = world.clock().now();
    // The wallet holds one pass. After three silences a client would show a second, and rightly get in.
    let passes = Some(PassConfig { price: 0, per_circuit: 1, ..PassConfig::new(Earning::Work) });
    // Visitors to a silent service would do ever more work, which takes real time.
    let with_passes_alone = |config: &mut tearless_service::Config| {
        config.passes = passes;
        config.proof_of_work = None;
    };
    let mut machine = Machine::start(world, with_passes_alone).await;
    let address = machine.address();
    let mut broken = Vec::new();
    let mut slowest = Duration::ZERO;
    machine.trouble.send_modify(|now| now.is_behind_nat = seed % 2 == 1);
    sleep(PROMISE).await;
    let wallet = visit_with(world, None, &address).await;
    assert_eq!(machine.service.status().passes_issued, 1);
    visit_with(world, Some(&wallet), &address).await;
    assert_eq!(machine.service.status().requests.pass.launched, 1);

    for _ in 0..FAULTS_PER_SEED {
        let fault = *FAULTS.choose(rng).unwrap();
        sleep(PROMISE + up_to(HOUR / 6, rng)).await;
        let is_busy = rng.random();
        let loses_resets = rng.random();
        println!("seed {seed}: {fault:?}, busy: {is_busy}, loses resets: {loses_resets}");
        machine.trouble.send_modify(|now| now.loses_resets = loses_resets);
        if let Hostile(attack) = fault {
            let outcome = hostile::withstand(attack, &machine, world).await;
            broken.extend(outcome.err().map(|harm| format!("seed {seed}, {fault:?}: {harm}")));
        } else {
            if is_busy {
                let _visitors = machine.keep_busy();
                sleep(BUSY_TIME).await;
            }
            machine = inflict(fault, machine, world, rng).await;
        }

        let events = machine.network.events().subscribe();
        let ended = Instant::now();
        let took = machine.time_to_serve(|| world.new_host(TYPICAL)).await;
        if took > fault.promise() {
            print_events(events, ended);
        }
        slowest = slowest.max(took);
        let spent = machine.service.status().requests.pass.launched;
        visit_with(world, Some(&wallet), &address).await;
        let is_respent = machine.service.status().requests.pass.launched > spent;
        if took > fault.promise() || is_respent || machine.address() != address {
            broken.push(format!("seed {seed}, {fault:?}: after {took:?}, respent: {is_respent}"));
        }
        if is_busy {
            let _visitors = machine.keep_busy();
            sleep(BUSY_TIME).await;
        }
        if world.embedded.has_banned(machine.ip) {
            broken.push(format!("seed {seed}, {fault:?}: a guard has banned the service"));
            break;
        }
    }
    let hours = world.clock().now().duration_since(began).unwrap().as_secs() / 3600;
    println!("seed {seed}: {hours} hours, slowest {slowest:?}");
    machine.network.set_offline(true);
    broken
}

/// Prints what the service did, because keys and paths are random and the seed may not fail again.
pub fn print_events(mut events: Receiver<Event>, since: Instant) {
    let name = |relay: &RelayIdentity| format!("{:02x}{:02x}", relay.rsa[0], relay.rsa[1]);
    while !events.is_empty() {
        let Ok(Event { at, kind }) = events.try_recv() else { continue };
        let what = match kind {
            EventKind::Circuit(CircuitChange { id, role, path, status, .. }) => {
                let path = path.iter().map(name).collect::<Vec<_>>().join(" ");
                let status = match status {
                    CircuitStatus::Launched => "launched".into(),
                    CircuitStatus::Extended => continue,
                    CircuitStatus::Built => "built".into(),
                    CircuitStatus::Failed(error) | CircuitStatus::Closed(error) => {
                        error.to_string()
                    }
                };
                format!("circuit {id}, {role:?} [{path}]: {status}")
            }
            EventKind::Descriptor(Transfer { directory, step, .. }) => match step {
                TransferStep::Uploaded => format!("uploaded to {}", name(&directory)),
                TransferStep::UploadFailed(error) => format!("{}: {error}", name(&directory)),
                _ => continue,
            },
            EventKind::Service(_, ServiceStep::Listed(count)) => format!("lists {count} points"),
            EventKind::Service(_, ServiceStep::Introduced(..)) => {
                "is introduced to a visitor".into()
            }
            _ => continue,
        };
        println!("{:>7.2?} {what}", at - since);
    }
}

/// Draws a length of at least a second, evenly on a logarithmic scale.
fn up_to(longest: Duration, rng: &mut StdRng) -> Duration {
    Duration::from_secs_f64(longest.as_secs_f64().powf(rng.random()))
}

/// Returns when the fault ends. For a permanent fault, the time counts from its start.
async fn inflict(fault: Fault, machine: Machine, world: &World, rng: &mut StdRng) -> Machine {
    let trouble = &machine.trouble;
    let clock = machine.clock();
    let length = up_to(HOUR / 3, rng);
    let skew = up_to(100 * HOUR, rng);
    let skipped = HOUR + (17 * HOUR).mul_f64(rng.random());
    let line = trouble.clone();
    let last = async {
        sleep(length).await;
        world.skip(skipped, clock);
        line.send_modify(|now| now.long_skips += 1);
        sleep(PROMISE + length).await;
    };
    trouble.send_modify(|now| now.silent.clear());
    match fault {
        Unplugged => trouble.send_modify(|now| now.unplugged = true),
        Lossy => trouble.send_modify(|now| now.lossy = true),
        ClockAhead => clock.set(clock.now() + skew),
        ClockBehind => clock.set(clock.now() - skew),
        Restart => return machine.restart(last).await,
        CrashInOutage => {
            trouble.send_modify(|now| now.lossy = true);
            sleep(length).await;
            let trouble = trouble.clone();
            return machine.crash(async { trouble.send_modify(|now| now.lossy = false) }).await;
        }
        Hostile(_) => return machine,
        TruncatedFile => {
            let home = machine.network.config().data_directory.clone();
            return machine.restart(last.map(|()| truncate_one(&home, rng))).await;
        }
        Suspend | ForgottenLinks => {
            trouble.send_modify(|now| now.router_resets += 1);
            if matches!(fault, Suspend) {
                world.skip(skipped, clock);
            }
            return machine;
        }
        SilentGuard => {
            let guard = machine.introductions().pop().unwrap()[0].specifiers.addresses()[0];
            trouble.send_modify(|now| now.silent = [guard].into());
            return machine;
        }
    }
    last.await;
    clock.set(world.clock().now());
    trouble.send_modify(|now| (now.unplugged, now.lossy) = (false, false));
    machine
}

/// Any file but the identity key, which is never rewritten.
fn truncate_one(home: &Path, rng: &mut StdRng) {
    let mut files = files_under(home);
    files.retain(|path| !path.ends_with("hs_ed25519_secret_key"));
    files.sort();
    let file = fs::File::options().write(true).open(files.choose(rng).unwrap()).unwrap();
    file.set_len((file.metadata().unwrap().len() as f64 * rng.random::<f64>()) as u64).unwrap();
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = path.read_dir() else { return vec![path.to_owned()] };
    entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect()
}

/// One visit by a new client that holds a copy of `wallet`. Returns its wallet afterwards.
async fn visit_with(world: &mut World, wallet: Option<&[u8]>, address: &str) -> Vec<u8> {
    let host = world.new_host(TYPICAL);
    let path = host.data_directory.join(WALLET);
    let mut config = tearless_client::Config::default();
    if let Some(wallet) = wallet {
        tearless_host::file::replace_hastily(&path, wallet).unwrap();
    }
    config.passes.spending = Spending::Always;
    config.passes.batch = 1;
    config.passes.storage = tearless_client::wallet::Storage::Disk;
    let visitor = Visitor::start(host, config);
    let _leaving = Leaving(visitor.network.clone());
    let _earning = visitor.connect(address, ECHO).await;
    sleep(PROMISE / 2).await;
    if wallet.is_none() {
        // The enquiry and the request each wait for data, of which there is none.
        sleep(2 * tearless_channel::TokenTiming::LONGEST_WAIT).await;
    }
    fs::read(path).unwrap()
}
