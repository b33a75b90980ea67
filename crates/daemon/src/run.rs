//! Starts the roles that the configuration asks for, and stops them on a signal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tearless_client::Client;
use tearless_net::Network;
use tearless_relay::Relay;
use tearless_service::Service;
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::config::{self, Config};
use crate::control::{ControlPorts, Daemon, Events};
use crate::data_directory::{GROUP_READABLE_MODE, PRIVATE_MODE, make_private};
use crate::listen::Socket;
use crate::roles;

/// Runs until shutdown. The logs are open and the data directory is locked.
pub(crate) fn run(config: Config, torrc: Option<PathBuf>, events: Events) -> anyhow::Result<()> {
    let _unscrubbed = (!config.safe_logging).then(safelog::disable_safe_logging).transpose()?;
    // Every stream takes a descriptor, and the usual soft limit is 1024.
    let limit = getrlimit(Resource::Nofile);
    let _kept_as_it_was = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    let runtime = runtime(&config).context("Cannot start threads")?;
    let outcome = runtime.block_on(serve(config, torrc, events));
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

pub(crate) fn runtime(config: &Config) -> std::io::Result<Runtime> {
    let mut builder = runtime::Builder::new_multi_thread();
    if let Some(threads) = config.worker_threads {
        builder.worker_threads(threads);
    }
    builder.enable_all().build()
}

async fn serve(config: Config, torrc: Option<PathBuf>, events: Events) -> anyhow::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    // Whatever can fail does so before anything is dialled.
    let network = Network::new(roles::network(&config))?;
    let services = config.services.iter().map(|service| open_service(&config, service, &network));
    let services: Vec<_> = services.collect::<Result<_, _>>()?;
    let issuers: Vec<_> = services.iter().filter_map(Service::passes).collect();
    let mut tasks = JoinSet::new();
    for issuer in &issuers {
        tasks.spawn(events.clone().follow_passes(issuer.address(), issuer.events()));
    }
    let mut socks = Vec::new();
    for port in config.socks_ports.iter().filter(|_| !config.disable_network) {
        socks.push((Socket::open("Socks", &port.listen, port.access).await?, port));
    }
    let shutdown = Arc::new(Notify::new());
    let reported = network.clone();
    let daemon = Daemon {
        torrc,
        socks_listeners: socks.iter().map(|(socket, _)| socket.bound().clone()).collect(),
        circuits: Box::new(move || reported.circuits()),
        passes: Arc::new(issuers),
        events,
        shutdown: shutdown.clone(),
    };
    let _control_files = ControlPorts::open(&config.control, daemon).await?.serve(&mut tasks);
    if config.disable_network {
        tracing::info!("DisableNetwork is set: only controllers can connect.");
    } else {
        let relay = match &config.relay {
            Some(relay) => Some(Relay::open(roles::relay(&config, relay)?, network.clone()).await?),
            None => None,
        };
        let client = Client::new(network.clone(), roles::client(&config));
        let policy = Arc::new(config.socks_policy);
        for (index, (socket, port)) in socks.into_iter().enumerate() {
            let flags = roles::listener(index, port);
            tasks.spawn(socket.serve_socks(client.clone(), flags, policy.clone()));
        }
        tasks.spawn(client.keep_wallet_pruned());
        for service in services {
            tasks.spawn(service.run());
        }
        if let Some(relay) = relay {
            tasks.spawn(relay.run());
        }
        tasks.spawn(network.clone().run());
    }

    loop {
        tokio::select! {
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            () = shutdown.notified() => break,
            _ = hangup.recv() => tracing::warn!("Ignoring SIGHUP: restart to apply a new torrc."),
            // These tasks never end. Exiting lets a supervisor restart what would be silently dead.
            Some(ended) = tasks.join_next() => bail!("A part of the daemon stopped: {ended:?}"),
        }
    }
    tracing::info!("Caught a signal; exiting cleanly.");
    tasks.shutdown().await;
    network.save();
    Ok(())
}

fn open_service(
    config: &Config,
    service: &config::service::Service,
    network: &Network,
) -> anyhow::Result<Service> {
    let mode = if service.directory_group_readable { GROUP_READABLE_MODE } else { PRIVATE_MODE };
    if let Some(warning) = make_private(&service.directory, mode)? {
        tracing::warn!("{warning}");
    }
    Ok(Service::open(roles::service(config, service), network.clone())?)
}
