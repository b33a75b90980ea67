//! A client that runs in this process, so that its circuits can be shown and used.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tearless_channel::Circuit;
use tearless_circuits::Network;
use tearless_client::{Client, Isolation, Listener, PassConfig};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use crate::{Endpoint, Socks};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Accepting fails while file descriptors are short, and trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A client with a SOCKS port for onion addresses. It has no wallet, and ends on drop.
pub struct Visitor {
    client: Client,
    network: Network,
    /// Its SOCKS port.
    pub socks: Socks,
    runtime: Runtime,
}

impl Visitor {
    /// Starts one on `network`, with the default settings.
    pub fn join(network: &crate::PrivateNetwork, home: PathBuf) -> Result<Self> {
        Self::start(network.member_config(home))
    }

    /// Returns once it has the directory, which it keeps in a data directory that it creates.
    pub fn start(config: tearless_circuits::Config) -> Result<Self> {
        let home = &config.data_directory;
        fs::create_dir(home).with_context(|| format!("cannot create {}", home.display()))?;
        let runtime = Runtime::new()?;
        let (client, network, port) = runtime.block_on(async {
            let network = Network::new(config)?;
            tokio::spawn(network.clone().run());
            timeout(TIMEOUT, network.directory().view())
                .await
                .context("the client got no directory")?;
            let passes = PassConfig::off();
            let config = tearless_client::Config { passes, ..Default::default() };
            let client = Client::new(network.clone(), config);
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let port = listener.local_addr()?.port();
            tokio::spawn(accept(listener, client.clone()));
            anyhow::Ok((client, network, port))
        })?;
        Ok(Self { client, network, socks: Socks::new(Endpoint::Tcp(port)), runtime })
    }

    /// Its directory, guards and circuits.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Runs `task` on the client's runtime.
    pub fn block_on<T>(&self, task: impl Future<Output = T>) -> T {
        self.runtime.block_on(task)
    }

    /// The circuit that leads to the service that it visited.
    pub fn circuit(&self) -> Result<Circuit> {
        let open = self.client.circuits().into_iter().find(|circuit| !circuit.is_closed());
        open.context("the circuit closed before it could be shown")
    }
}

async fn accept(listener: TcpListener, client: Client) {
    let flags = Listener {
        isolation: Isolation { credentials: true, ..Isolation::default() },
        names: false,
        addresses: None,
        ..Listener::default()
    };
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let client = client.clone();
        tokio::spawn(async move { client.serve(socket, &flags, Some(peer.ip())).await });
    }
}
