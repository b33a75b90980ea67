//! What 30 machines and a million spent passes cost a real store.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use tearless_cluster::{Dialler, Range, ServerStore};
use tearless_host::Connection;
use tearless_lab::StoreServer;
use tearless_service::Store;

const MACHINES: u64 = 30;
const PASSES: u64 = 1_000_000;
/// A little more than the 30 machines in virtual time write.
const RECORD_LEN: usize = 2500;
const HOUR: Duration = Duration::from_secs(3600);

/// A Unix socket needs no other way to connect.
struct OnlyLocal;

impl Dialler for OnlyLocal {
    fn range(&self) -> Range {
        Range::PrivateNetwork
    }

    fn tcp(&self, _: SocketAddr) -> BoxFuture<'_, io::Result<Connection>> {
        unreachable!("the URL names a socket")
    }

    fn onion<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Connection>> {
        unreachable!("the URL names a socket")
    }
}

/// One number from the server's `INFO`.
fn figure(server: &StoreServer, name: &str) -> f64 {
    let info = String::from_utf8(server.command(&["INFO"]).unwrap().concat()).unwrap();
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok()).unwrap()
}

#[tokio::test]
#[ignore = "it makes a million requests of the store"]
async fn thirty_machines_and_a_million_spent_passes_fit_in_100_megabytes() {
    let server = StoreServer::start().unwrap();
    let store = ServerStore::new(server.socket_url().parse().unwrap(), OnlyLocal);
    let [table, set] = rand::random();
    let megabytes = || figure(&server, "used_memory") / 1e6;
    let cpu = || figure(&server, "used_cpu_user") + figure(&server, "used_cpu_sys");
    let measure = async {
        let empty = megabytes();
        for member in 0..MACHINES {
            store.exchange(table, member.to_be_bytes(), vec![7; RECORD_LEN], HOUR).await.unwrap();
        }
        println!("{MACHINES} machines: {:.2} MB", megabytes() - empty);
        let (began, cpu_before) = (Instant::now(), cpu());
        let spend = |_| store.add(table, set, rand::random(), Some(HOUR));
        let spending = stream::iter(0..PASSES).map(spend).buffered(256);
        let held = spending.fold(0, async |_, added| added.unwrap().len).await;
        let used = megabytes() - empty;
        let each = (cpu() - cpu_before) * 1e6 / PASSES as f64;
        println!(
            "{held} passes: {used:.1} MB, {each:.0} µs of CPU each, in {:.0?}",
            began.elapsed()
        );
        assert!(held == PASSES && used < 100.0);
    };
    tokio::select! {
        () = measure => {}
        () = store.run() => unreachable!("it never returns"),
    }
}
