//! The time that our upgrade adds to real circuits on a network with latency, which the paper left for
//! later work.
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

use crate::report::{Row, median};

pub(super) const DELAY: Duration = Duration::from_millis(25);
pub(super) const SAMPLES: usize = 15;
/// Enough circuits to open every link between the relays, whose handshakes are not what is measured.
const WARM_UP: usize = 300;
const TIMEOUT: Duration = Duration::from_secs(120);

/// Median times, in milliseconds.
struct Times {
    /// To build three hops.
    build: f64,
    /// To open a stream on a new onion circuit.
    connect: f64,
}

/// The upgraded times, each beside the classical one.
pub(super) fn rows() -> Result<Vec<Row>> {
    let plan = NetworkConfig { delay: DELAY, public_rules: true, ..NetworkConfig::default() };
    let network = PrivateNetwork::start_on(&Software::Ours, &plan)?;
    let scratch = Scratch::new()?;
    let site = web::serve(Endpoint::Tcp(0), "")?;
    let Endpoint::Tcp(port) = *site.endpoint() else { unreachable!("it was asked for TCP") };
    let start = |mode| Pair::start(&network, mode, &scratch.path().join(format!("{mode:?}")), port);
    let pairs = [
        (start(PostQuantum::Off)?, Protection::Classical),
        (start(PostQuantum::Auto)?, Protection::Hybrid),
        (start(PostQuantum::Strict)?, Protection::Authenticated),
    ];
    let [classical, upgraded, strict] = thread::scope(|scope| {
        let threads =
            pairs.each_ref().map(|(pair, expected)| scope.spawn(|| pair.measure(*expected)));
        threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    });
    let classical = classical?;
    let mut rows = Vec::new();
    for (mode, times) in [("upgraded", upgraded?), ("strict", strict?)] {
        rows.push(Row::new(format!("build/{mode}"), times.build, classical.build, "ms"));
        rows.push(Row::new(format!("connect/{mode}"), times.connect, classical.connect, "ms"));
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
        client.socks.connect_within(TIMEOUT, &address, 80)?;
        Ok(Self { client, address, _host: host })
    }

    fn measure(&self, expected: Protection) -> Result<Times> {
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
        Ok(Times { build: median(builds), connect: median(connections) })
    }
}
