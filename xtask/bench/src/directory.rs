//! What a directory of the public network's size costs a service.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tearless_dir::{AddressFamilies, ExitNeed, Guards, PathRules, Paths, Purpose};
use tearless_host::Clock;
use tearless_lab::{NetworkConfig, PrivateNetwork, Program, Scratch, Software};

use crate::report::{Report, Row};
use crate::samples::Samples;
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
    let () = sleep(IDLE);
    let after = service.cpu_time()?;
    let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    let readings = [
        ("idle", (after - before).as_secs_f64() * 1e3, "ms of CPU"),
        ("idle-written", mebibytes(service.written_bytes()? - written_before), "MiB"),
        ("idle-memory", mebibytes(service.resident_bytes()?), "MiB"),
        ("peak-memory", mebibytes(service.peak_resident_bytes()?), "MiB"),
    ];
    rows.extend(readings.map(|(name, ours, unit)| Row {
        name: name.into(),
        ours,
        peer: f64::NAN,
        unit,
    }));
    let method = format!(
        "A generated consensus of {RELAYS} relays, whose microdescriptors average 3.5 kB.\n\
         One in a hundred changes at each vote. Paths are the median of {ROUNDS} times {PATHS}.\n\
         Memory is a service's, after one visit and {IDLE:?} with a \
         consensus every {VOTE_SECONDS}s; only the peak counts mapped files."
    );
    Ok(Report { method, rows })
}

async fn paths(network: &PrivateNetwork) -> Result<Vec<Row>> {
    let homes = [Scratch::new()?, Scratch::new()?];
    let config = network.member_config(homes[0].path().into());
    let client = tearless_circuits::Network::new(config)?;
    tokio::spawn(client.clone().run());
    let mut view = client.directory().view().await;
    while view.relays().count() < RELAYS.into() {
        view = client.directory().view_after(&view).await;
    }
    let guards = Guards::open(homes[1].path(), AddressFamilies::default(), Clock::default())?;
    guards.update(view.clone());
    // The guard algorithm takes that in, in a task of its own.
    tokio::time::sleep(Duration::from_secs(1)).await;
    // The relays that have any weight to speak of share a subnet.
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
        Ok(Row { name: name.into(), ours: samples.micros(), peer: f64::NAN, unit: "µs of CPU" })
    };
    purposes.into_iter().map(time).collect()
}
