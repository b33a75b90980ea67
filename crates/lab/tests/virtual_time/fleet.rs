//! The machines of a cluster, each with a connection of its own to a store in memory.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use tearless_cluster::{MemoryConnection, MemoryStore};
use tearless_dir::key_file;
use tearless_service::{Cluster, Config, Requests};
use tokio::time::sleep;

use crate::machine::Machine;
use crate::world::World;

pub struct Fleet {
    pub store: MemoryStore,
    pub machines: Vec<Machine>,
    pub connections: Vec<Arc<MemoryConnection>>,
}

impl Fleet {
    /// Starts `count` machines with one new key, and gives them a minute to find each other.
    pub async fn start(world: &mut World, count: usize, adjust: impl Fn(&mut Config)) -> Self {
        let key = key_file::generate_ed25519(&mut rand::rng());
        let store = MemoryStore::default();
        store.set_round_trip(Duration::from_millis(10));
        let mut fleet = Self { store, machines: Vec::new(), connections: Vec::new() };
        for _ in 0..count {
            let connection = fleet.store.connect();
            let join = |config: &mut Config| {
                let directory = config.directory.as_ref().unwrap();
                fs::write(directory.join("hs_ed25519_secret_key"), &key).unwrap();
                config.cluster = Some(Cluster(connection.clone()));
                adjust(config);
            };
            fleet.machines.push(Machine::start(world, join).await);
            fleet.connections.push(connection);
        }
        sleep(Duration::from_secs(60)).await;
        fleet
    }

    /// The sum over the machines of one count of requests.
    pub fn requests(&self, count: impl Fn(Requests) -> u64) -> u64 {
        self.machines.iter().map(|machine| count(machine.service.status().requests)).sum()
    }

    /// The first machine that thinks that it publishes.
    pub fn publisher(&self) -> Option<usize> {
        self.machines.iter().position(|machine| {
            let members = machine.service.status().cluster.unwrap().members;
            members.iter().any(|member| member.is_self && member.is_publisher)
        })
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.machines.iter().for_each(|machine| machine.network.set_offline(true));
    }
}
