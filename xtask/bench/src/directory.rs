//! What a directory of the public network's size costs a service.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tearless_dir::{ExitNeed, Guards, PathRules, Paths, Purpose};
use tearless_host::Clock;
use tearless_lab::{NetworkConfig, PrivateNetwork, Program, Scratch, Software};

use crate::report::{Report, Row, Samples, mebibytes};
use crate::service::Pair;

const RELAYS: u16 = 9000;
const PATHS: usize = 100;
const ROUNDS: usize = 21;
/// Long enough for several new consensuses, since an old one's memory must be given back.
const IDLE: Duration = Duration::from_secs(240);
const VOTE_SECONDS: u32 = 60;

/// Measures the `tearless` executable at this path, and the path selection that is linked in here.
pub fn run(tearless: &Path) -> Result<Report> {
    eprintln!("Starting a private network that lists {RELAYS} relays.");
    let plan = NetworkConfig {
        vote_interval: VOTE_SECONDS,
        public_rules: true,
        ..NetworkConfig::default()
    };
    let plan = NetworkConfig { absent_relays: RELAYS - plan.relays, ..plan };
    let network = PrivateNetwork::start_on(&Software::Ours, &plan)?;
    let mut rows = tokio::runtime::Runtime::new()?.block_on(paths(&network))?;

    eprintln!("Leaving a service idle for {IDLE:?}.");
    let hosting = Pair::start(&network, &Program::Tearless(tearless.to_owned()), 1)?.into_service();
    let service = &hosting.daemon;
    let written_before = service.written_bytes()?;
    let before = service.cpu_time()?;
    sleep(IDLE);
    let after = service.cpu_time()?;
    rows.extend([
        Row::new("idle", (after - before).as_secs_f64() * 1e3, None, "ms of CPU"),
        Row::new("idle-written", mebibytes(service.written_bytes()? - written_before), None, "MiB"),
        Row::new("idle-memory", mebibytes(service.resident_bytes()?), None, "MiB"),
        Row::new("peak-memory", mebibytes(service.peak_resident_bytes()?), None, "MiB"),
    ]);
    let method = format!(
        "A generated consensus lists {RELAYS} relays, whose microdescriptors are as large as real \
         ones. One in a hundred changes at each vote. A path's time is the median of {ROUNDS} \
         samples of {PATHS} paths. The service has one visit, and is then idle for {IDLE:?} with \
         a new consensus every {VOTE_SECONDS}s. Only its peak memory counts mapped files."
    );
    Ok(Report { method, rows })
}

async fn paths(network: &PrivateNetwork) -> Result<Vec<Row>> {
    let client_home = Scratch::new()?;
    let guards_home = Scratch::new()?;
    let config = network.member_config(client_home.path().into());
    let client = tearless_circuits::Network::new(config)?;
    tokio::spawn(client.clone().run());
    let mut view = client.directory().view().await;
    while view.relays().count() < RELAYS.into() {
        view = client.directory().view_after(&view).await;
    }
    let guards = Guards::open(guards_home.path(), Clock::default())?;
    guards.update(view.clone());
    // The guard algorithm reads the new directory in a task of its own.
    tokio::time::sleep(Duration::from_secs(1)).await;
    // Nearly all of the weight is with the running relays, which share a subnet.
    let paths =
        Paths::new(PathRules { allow_shared_subnets: true, ..PathRules::default() }, guards);
    let last = view.relays().next().context("there is no relay")?;
    let purposes = [
        ("path-onion", Purpose::Onion(&last)),
        ("path-rendezvous", Purpose::Rendezvous),
        ("path-exit", Purpose::Exit(ExitNeed::Ipv4(443))),
    ];
    let time = |(name, purpose): (&str, _)| {
        let pick = |_| paths.pick(&view, purpose, SystemTime::now(), &mut rand::rng()).map(drop);
        let mut samples = Samples::default();
        (0..ROUNDS).try_for_each(|_| samples.time(PATHS, || (0..PATHS).try_for_each(pick)))?;
        Ok(Row::new(name, samples.micros(), None, "µs of CPU"))
    };
    purposes.into_iter().map(time).collect()
}
