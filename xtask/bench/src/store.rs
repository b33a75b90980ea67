//! What a cluster of 30 machines with a million spent passes costs its store
//! (`docs/spec/cluster.md`, "The store").

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use tearless_cluster::{Dialler, Range, ServerStore};
use tearless_host::{Connection, Host};
use tearless_lab::StoreServer;
use tearless_service::{Store, StoreName};

use crate::report::{Report, Row, mebibytes};

const MACHINES: u8 = 30;
const PASSES: u64 = 1_000_000;
/// The passes that are spent one by one. The others are loaded in bulk, which is far quicker.
const TIMED_PASSES: u64 = 30_000;
const BULK: u64 = 10_000;
/// The longest sealed record of 30 calm machines in virtual time.
const RECORD_LEN: usize = 3101;
/// Each machine makes an exchange this often.
const BEAT_SECONDS: f64 = 2.0;
const ROUNDS: u32 = 30;
const LIFETIME: Duration = Duration::from_secs(3600);
const TABLE: StoreName = [1; 16];
const SET: StoreName = [0xee; 16];

struct Loopback;

impl Dialler for Loopback {
    fn range(&self) -> Range {
        Range::PrivateNetwork
    }

    fn tcp(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Connection>> {
        Host::default().transport.connect(address)
    }

    fn onion<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Connection>> {
        async { Err(io::ErrorKind::Unsupported.into()) }.boxed()
    }
}

/// What the server says that it has used so far.
struct Usage {
    cpu_seconds: f64,
    sent_bytes: f64,
    memory_bytes: u64,
}

impl Usage {
    fn of(server: &StoreServer) -> Result<Self> {
        let info = String::from_utf8(server.command(&["INFO"])?.concat())?;
        let field = |name: &str| {
            let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            let value = value.and_then(|value| value.parse::<f64>().ok());
            value.with_context(|| format!("the store does not report {name}"))
        };
        Ok(Self {
            cpu_seconds: field("used_cpu_user")? + field("used_cpu_sys")?,
            sent_bytes: field("total_net_output_bytes")?,
            memory_bytes: field("used_memory")? as u64,
        })
    }
}

/// Starts a server, and measures it.
pub fn run() -> Result<Report> {
    let server = StoreServer::start()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let rows = runtime.block_on(measure(&server))?;
    let version = std::process::Command::new(StoreServer::find()?).arg("--version").output()?;
    let version = String::from_utf8_lossy(&version.stdout);
    let version = version.split(" sha=").next().unwrap_or_default();
    let method = format!(
        "{MACHINES} connections run a cluster's two operations on {version}, with records of \
         {RECORD_LEN} bytes. The last {TIMED_PASSES} passes are spent as a machine spends them, and \
         the others are loaded in bulk. CPU time, traffic and memory are by the server's own count."
    );
    Ok(Report { method, rows })
}

async fn measure(server: &StoreServer) -> Result<Vec<Row>> {
    let mut machines = Vec::new();
    for _ in 0..MACHINES {
        let store = Arc::new(ServerStore::new(server.url().parse()?, Loopback));
        machines.push(store.clone());
        tokio::spawn(async move { store.run().await });
    }
    let exchange_all = async || {
        for (number, store) in (0..).zip(&machines) {
            let record = rand::random_iter().take(RECORD_LEN).collect();
            store.exchange(TABLE, [number; 8], record, LIFETIME).await?;
        }
        anyhow::Ok(())
    };
    exchange_all().await?;
    let joined = Usage::of(server)?;
    for _ in 0..ROUNDS {
        exchange_all().await?;
    }
    let calm = Usage::of(server)?;

    machines[0].add(TABLE, SET, [0; 8], Some(LIFETIME)).await?;
    let name = server.command(&["KEYS", "*eeeeeeee"])?.concat();
    for _ in 0..(PASSES - TIMED_PASSES) / BULK {
        let mut command = vec![b"SADD".to_vec(), name.clone()];
        command.extend((0..BULK).map(|_| rand::random::<[u8; 8]>().to_vec()));
        server.command(&command)?;
    }
    let loaded = Usage::of(server)?;
    let spend = async |store: &Arc<ServerStore>| {
        for _ in 0..TIMED_PASSES / u64::from(MACHINES) {
            store.add(TABLE, SET, rand::random(), None).await?;
        }
        anyhow::Ok(())
    };
    try_join_all(machines.iter().map(spend)).await?;
    let full = Usage::of(server)?;
    ensure!(server.recorded()? > PASSES, "the store has lost passes");

    let calm_seconds = f64::from(ROUNDS) * BEAT_SECONDS;
    let calm_cpu = (calm.cpu_seconds - joined.cpu_seconds) / calm_seconds;
    let calm_traffic = (calm.sent_bytes - joined.sent_bytes) / calm_seconds;
    let per_pass = (full.cpu_seconds - loaded.cpu_seconds) / TIMED_PASSES as f64;
    Ok(vec![
        Row::new("calm-cpu", calm_cpu * 1e3, None, "ms/s"),
        Row::new("calm-traffic", calm_traffic / 1e3, None, "kB/s"),
        Row::new("calm-memory", mebibytes(calm.memory_bytes), None, "MiB"),
        Row::new("spend", per_pass * 1e6, None, "µs"),
        Row::new("full-memory", mebibytes(full.memory_bytes), None, "MiB"),
    ])
}
