//! Our network code inside the test, for what a daemon does not show: hops and documents.

use std::sync::Arc;
use std::time::SystemTime;

use data_encoding::BASE64_NOPAD;
use tearless_channel::{Circuit, Error, http};
use tearless_circuits::{Config, Network};
use tearless_dir::{Authorities, View};
use tearless_host::key_rng;
use tearless_proto::Target;
use tearless_proto::onion::{
    Blinded, Cookie, Credential, Descriptor, PendingRendezvous, RendezvousPoint,
    parse_introduce_ack,
};
use tearless_proto::relay::Command;
use tokio::runtime::Runtime;
use tor_hscrypto::time::TimePeriod;

use super::{PATIENCE, Scene};

/// Builds a circuit that nothing should prevent. A stock relay destroys a circuit whose handshake has
/// waited five seconds for a core, so on a machine that stalls this may take another attempt. A ban
/// or a fault in a handshake fails them all.
pub async fn build_despite_overload(network: &Network, hops: &[Target]) -> Result<Circuit, Error> {
    for _ in 0..2 {
        match network.circuit_through(hops.to_vec()).await {
            Err(error @ (Error::Destroyed | Error::Timeout)) => {
                eprintln!("building again: {error}")
            }
            outcome => return outcome,
        }
    }
    network.circuit_through(hops.to_vec()).await
}

pub struct Observer {
    pub authorities: Authorities,
    pub view: Arc<View>,
    network: Network,
    runtime: Runtime,
}

impl Observer {
    /// Bootstraps on the scene's network.
    pub fn join(scene: &Scene) -> Self {
        let authorities = scene.network.authorities().clone();
        let directory = scene.path("observer");
        std::fs::create_dir_all(&directory).unwrap();
        let runtime = Runtime::new().unwrap();
        let (network, view) = runtime.block_on(async {
            let config = Config::new(authorities.clone(), directory);
            let network =
                Network::new(Config { post_quantum_relays: Some(true), ..config }).unwrap();
            tokio::spawn(network.clone().run());
            let view = tokio::time::timeout(PATIENCE, network.directory().view()).await.unwrap();
            (network, view)
        });
        Self { authorities, view, network, runtime }
    }

    pub fn circuit(&self, hops: &[Target]) -> Result<Circuit, Error> {
        self.runtime.block_on(build_despite_overload(&self.network, hops))
    }

    /// A document from the directory of the circuit's last hop.
    pub fn get(&self, circuit: &Circuit, path: &str) -> Result<String, Error> {
        let body = self.runtime.block_on(http::get(circuit, path, &[], 1 << 20))?;
        Ok(String::from_utf8(body).unwrap())
    }

    /// Sends INTRODUCE1 to the circuit's last hop, and returns the status in its answer.
    pub fn introduce(&self, circuit: &Circuit, request: Vec<u8>) -> u16 {
        let reply = circuit.request(Command::Introduce1, request, Command::IntroduceAck);
        let reply = self.runtime.block_on(async { tokio::time::timeout(PATIENCE, reply).await });
        parse_introduce_ack(&reply.unwrap().unwrap()).unwrap()
    }

    /// Requests with no credential for one of a service's introduction points, each with a circuit to it.
    pub fn plain_requests(&self, address: &str, count: u64) -> Vec<(Circuit, Vec<u8>)> {
        let period = self.view.time_period();
        let blinded = Blinded::new(address.parse().unwrap(), period).unwrap();
        let descriptor = self.descriptors(address, period).remove(0);
        let point = &descriptor.introduction_points[0];
        let relay = self.view.named_by_peer(&point.specifiers, point.onion_key).unwrap();
        let other = self.view.relays().find(|other| other.identity() != relay.identity()).unwrap();
        let prepare = |_| {
            let meeting = RendezvousPoint {
                specifiers: other.specifiers.clone(),
                onion_key: other.onion_key.unwrap(),
                cookie: Cookie::random(&mut key_rng()),
            };
            let subcredential = &blinded.subcredential;
            let offer = descriptor.offer;
            let rng = &mut key_rng();
            let request = PendingRendezvous::new(
                point,
                subcredential,
                offer,
                &meeting,
                Credential::None,
                rng,
            );
            (self.circuit(&[other.clone(), relay.clone()]).unwrap(), request.unwrap().1)
        };
        (0..count).map(prepare).collect()
    }

    /// The text of a service's descriptor at each of its directories that has one.
    pub fn descriptor_texts(&self, blinded: &Blinded, period: TimePeriod) -> Vec<String> {
        let path = format!("/tor/hs/3/{}", BASE64_NOPAD.encode(blinded.id.as_ref()));
        let fetch = |directory: &Target| {
            // Directories serve descriptors only to circuits that come through another relay.
            let first = self.view.relays().find(|relay| relay != directory).unwrap();
            self.get(&self.circuit(&[first, directory.clone()]).ok()?, &path).ok()
        };
        self.view.directories_to_fill(blinded.id, period).iter().filter_map(fetch).collect()
    }

    /// A service's descriptor at each of its directories that has one, verified and decrypted.
    pub fn descriptors(&self, address: &str, period: TimePeriod) -> Vec<Descriptor> {
        let blinded = Blinded::new(address.parse().unwrap(), period).unwrap();
        let decode =
            |text: &String| Descriptor::decode(text, &blinded, SystemTime::now()).unwrap().0;
        self.descriptor_texts(&blinded, period).iter().map(decode).collect()
    }
}
