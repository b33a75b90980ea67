//! What the paper left for later: real circuits, on a network with latency.
//!
//! Each mode has a client and a service of its own on one lab network. They measure at the same
//! time, and spend nearly all of it waiting.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use tearless_circuits::PostQuantum;
use tearless_dir::Purpose;
use tearless_lab::{
    Endpoint, NetworkConfig, PrivateNetwork, Scratch, Software, Visitor, onion_address, web,
};
use tearless_proto::handshake::Protection;
use tearless_service::{Backend, Service};

use crate::report::Row;
use crate::samples::median;

pub(super) const DELAY: Duration = Duration::from_millis(25);
pub(super) const SAMPLES: usize = 31;
/// Enough circuits to open every link between the relays, whose handshakes are not what is measured.
const WARM_UP: usize = 300;
const PATIENCE: Duration = Duration::from_secs(120);

/// Beside the classical times.
pub(super) fn rows() -> Result<Vec<Row>> {
    let plan = NetworkConfig { delay: DELAY, public_rules: true, ..NetworkConfig::default() };
    let network = PrivateNetwork::start_on(&Software::Ours, &plan)?;
    let scratch = Scratch::new()?;
    let site = web::serve(Endpoint::Tcp(0), "")?;
    let Endpoint::Tcp(port) = *site.endpoint() else { unreachable!("it was asked for TCP") };
    let modes = [
        (PostQuantum::Off, Protection::Classical),
        (PostQuantum::Auto, Protection::Hybrid),
        (PostQuantum::Strict, Protection::Authenticated),
    ];
    let pair = |mode| Pair::start(&network, mode, &scratch.path().join(format!("{mode:?}")), port);
    let pairs = modes.iter().map(|mode| pair(mode.0)).collect::<Result<Vec<_>>>()?;
    let times = thread::scope(|scope| {
        let threads =
            pairs.iter().zip(modes).map(|(pair, mode)| scope.spawn(move || pair.measure(mode.1)));
        let threads: Vec<_> = threads.collect();
        let joined = threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?);
        joined.collect::<Result<Vec<_>>>()
    })?;
    let mut rows = Vec::new();
    for (index, what) in ["build", "connect"].into_iter().enumerate() {
        for (mode, ours) in ["upgraded", "strict"].into_iter().zip(&times[1..]) {
            let name = format!("{what}/{mode}");
            rows.push(Row { name, ours: ours[index], peer: times[0][index], unit: "ms" });
        }
    }
    Ok(rows)
}

struct Pair {
    client: Visitor,
    address: String,
    _host: Visitor,
}

impl Pair {
    fn start(
        network: &PrivateNetwork,
        post_quantum: PostQuantum,
        home: &Path,
        port: u16,
    ) -> Result<Self> {
        let keys = home.join("keys");
        std::fs::create_dir_all(&keys)?;
        let start = |name| {
            let config = network.member_config(home.join(name));
            Visitor::start(tearless_circuits::Config { post_quantum, ..config })
        };
        let client = start("client")?;
        let host = start("host")?;
        let ports = vec![(80, Backend::Tcp(([127, 0, 0, 1], port).into()))];
        let config = tearless_service::Config::new(keys.clone(), ports);
        host.block_on(async {
            tokio::spawn(Service::open(config, host.network().clone())?.run());
            let relays: Vec<_> = host.network().directory().view().await.relays().collect();
            let ends = relays.iter().cycle().take(WARM_UP);
            let both = ends.flat_map(|end| {
                [&client, &host].map(|it| it.network().circuit(Purpose::Onion(end)))
            });
            try_join_all(both).await?;
            anyhow::Ok(())
        })?;
        let address = onion_address(&keys)?;
        client.socks.connect_within(PATIENCE, &address, 80)?;
        Ok(Self { client, address, _host: host })
    }

    /// The median milliseconds to build three hops, and to open a stream on a new onion circuit.
    fn measure(&self, expected: Protection) -> Result<[f64; 2]> {
        let mut builds = Vec::new();
        let mut connections = Vec::new();
        for number in 0..SAMPLES {
            let began = Instant::now();
            let circuit =
                self.client.block_on(self.client.network().circuit(Purpose::Rendezvous))?;
            builds.push(began.elapsed().as_secs_f64() * 1e3);
            ensure!(circuit.hops().iter().map(|hop| hop.protection).eq([expected; 3]));

            let socks = self.client.socks.with_credentials(&number.to_string(), "-");
            let began = Instant::now();
            socks.connect(&self.address, 80)?;
            connections.push(began.elapsed().as_secs_f64() * 1e3);
        }
        let end_to_end = self.client.circuit()?.hops().pop().context("the circuit has closed")?;
        ensure!(
            (end_to_end.protection == Protection::Classical) == (expected == Protection::Classical)
        );
        Ok([builds, connections].map(median))
    }
}
