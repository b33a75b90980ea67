//! Our network code inside the test, for what a daemon does not show: hops and documents.

use std::sync::Arc;
use std::time::SystemTime;

use data_encoding::{BASE64_NOPAD, HEXUPPER_PERMISSIVE};
use tearless_dir::{Authorities, View, directory_server};
use tearless_net::{Circuit, Config, Error, Network, http};
use tearless_proto::onion::{Blinded, Descriptor};
use tearless_proto::{RelayIdentity, Target};
use tokio::runtime::Runtime;
use tor_hscrypto::time::TimePeriod;

use super::{PATIENCE, Scene};

pub struct Observer {
    pub authorities: Authorities,
    pub view: Arc<View>,
    network: Network,
    runtime: Runtime,
}

impl Observer {
    /// Bootstraps on the scene's network.
    pub fn join(scene: &Scene) -> Self {
        let authorities = authorities(scene.network.torrc());
        let directory = scene.path("observer");
        std::fs::create_dir_all(&directory).unwrap();
        let runtime = Runtime::new().unwrap();
        let (network, view) = runtime.block_on(async {
            let network = Network::new(Config::new(authorities.clone(), directory)).unwrap();
            tokio::spawn(network.clone().run());
            let view = tokio::time::timeout(PATIENCE, network.view()).await.unwrap();
            (network, view)
        });
        Self { authorities, view, network, runtime }
    }

    pub fn circuit(&self, hops: &[Target]) -> Result<Circuit, Error> {
        self.runtime.block_on(self.network.circuit_through(hops.to_vec()))
    }

    /// A document from the directory of the circuit's last hop.
    pub fn get(&self, circuit: &Circuit, path: &str) -> Result<String, Error> {
        let body = self.runtime.block_on(http::get(circuit, path, &[], 1 << 20))?;
        Ok(String::from_utf8(body).unwrap())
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

    /// The same, verified.
    pub fn descriptors(&self, address: &str, period: TimePeriod) -> Vec<Descriptor> {
        let blinded = Blinded::new(address.parse().unwrap(), period).unwrap();
        let decode =
            |text: &String| Descriptor::decode(text, &blinded, SystemTime::now()).unwrap().0;
        self.descriptor_texts(&blinded, period).iter().map(decode).collect()
    }
}

/// Reads the lab's `DirAuthority` lines.
fn authorities(torrc: &str) -> Authorities {
    let digest =
        |hex: &str| HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).unwrap().try_into().unwrap();
    let lines = torrc.lines().filter(|line| line.starts_with("DirAuthority"));
    let (signers, servers) = lines
        .map(|line| {
            let field = |name| line.split(' ').find_map(|word| word.strip_prefix(name)).unwrap();
            let address = ([127, 0, 0, 1], field("orport=").parse().unwrap()).into();
            let identity =
                RelayIdentity { rsa: digest(line.rsplit(' ').next().unwrap()), ed25519: None };
            (digest(field("v3ident=")), directory_server(&[address], identity))
        })
        .unzip();
    Authorities { signers, servers, fallbacks: Vec::new(), testing: true }
}
