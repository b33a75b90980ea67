//! What surrounds the relay under test: a private network of stock tor, and a client in it.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::HEXUPPER_PERMISSIVE;
use tearless_circuits::Config;
use tearless_lab::{NetworkConfig, Scratch, StockTor, public_rules};
use tearless_proto::Target;
use tokio::time::timeout;

/// Every circuit comes from one address, which tor would take for an attack.
pub(super) const NO_FLOOD_LIMITS: [&str; 2] =
    ["DoSCircuitCreationEnabled 0", "DoSConnectionEnabled 0"];
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Testbed {
    pub client: tearless_circuits::Network,
    /// Two of each, so that the relay has four links to spread over its threads.
    pub guards: [Target; 2],
    pub exits: [Target; 2],
    /// The lines with which a relay joins.
    pub torrc: String,
    _client_directory: Scratch,
}

/// The public network's parameters, without its limits on each address. To have an address of its
/// own, tor would have to dial through the lab's gateway, which would change its costs and not ours.
pub(crate) fn public_rules_at_one_address() -> NetworkConfig {
    let params = public_rules::PARAMS.map(|(name, value)| format!("{name}={value}"));
    let node_lines = NO_FLOOD_LIMITS.map(String::from).into();
    NetworkConfig { consensus_params: params.into(), node_lines, ..NetworkConfig::default() }
}

pub(crate) fn start_network(tor: &StockTor) -> Result<tearless_lab::PrivateNetwork> {
    let mut plan = NetworkConfig { relays: 5, ..public_rules_at_one_address() };
    // The relay under test joins after the consensus is made.
    plan.node_lines.push("RefuseUnknownExits 0".into());
    tearless_lab::PrivateNetwork::start(tor, &plan)
}

impl Testbed {
    pub async fn join(network: &tearless_lab::PrivateNetwork) -> Result<Self> {
        let directory = Scratch::new()?;
        let authorities = network.authorities().clone();
        let client =
            tearless_circuits::Network::new(Config::new(authorities, directory.path().into()))?;
        tokio::spawn(client.clone().run());
        let nodes = network.directory().join("nodes");
        let [guard0, guard1, exit0, exit1] = ["relay0", "relay1", "exit0", "exit1"]
            .map(|nickname| listed(&client, nodes.join(nickname)));
        let guards = [guard0.await?, guard1.await?];
        let exits = [exit0.await?, exit1.await?];
        Ok(Self {
            client,
            guards,
            exits,
            torrc: network.torrc().to_owned(),
            _client_directory: directory,
        })
    }
}

/// The node with this data directory, once the client has its microdescriptor.
async fn listed(client: &tearless_circuits::Network, data: impl AsRef<Path>) -> Result<Target> {
    let rsa = fingerprint(data.as_ref())?;
    let found = timeout(BOOTSTRAP_TIMEOUT, async {
        let mut view = client.directory().view().await;
        loop {
            if let Some(relay) = view.relays().find(|relay| relay.identity().rsa == rsa) {
                return relay;
            }
            view = client.directory().view_after(&view).await;
        }
    });
    found.await.context("the client did not get the network's directory")
}

/// The RSA fingerprint that a relay has written in its data directory.
pub fn fingerprint(data: &Path) -> Result<[u8; 20]> {
    digest(&last_word(&data.join("fingerprint"))?).context("the fingerprint file is malformed")
}

pub fn last_word(file: &Path) -> Result<String> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {file:?}"))?;
    Ok(text.split_whitespace().last().unwrap_or_default().to_owned())
}

fn digest(hex: &str) -> Option<[u8; 20]> {
    HEXUPPER_PERMISSIVE.decode(hex.as_bytes()).ok()?.try_into().ok()
}
