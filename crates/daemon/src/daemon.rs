//! The running daemon, and how it moves from one configuration to the next.
//!
//! A change does whatever can fail first, and closes nothing until all of that has worked. What
//! the new configuration leaves as it was is kept, with its connections. A change never waits, so
//! it cannot be cancelled half-way.

pub(crate) mod keyring;
pub(crate) mod listeners;
pub(crate) mod pulse;
pub(crate) mod services;
pub(crate) mod tasks;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::ensure;
use tearless_circuits::Network;
use tearless_client::Client;
use tearless_host::{lock, off_reactor};
use tearless_relay::Relay;
use tor_hscrypto::pk::HsId;

use crate::control::{self, Events};
use crate::current::{Candidate, Current};
use crate::startup::supervisor;
use crate::{metrics, roles, status};
use keyring::Keyring;
use listeners::Listeners;
use services::Services;
use tasks::{Task, Tasks};
use tearless_torrc::Config;

pub(crate) struct Daemon {
    pub current: Current,
    pub events: Events,
    pub network: Network,
    pub client: Client,
    pub services: Services,
    pub(crate) keyring: Keyring,
    pub listeners: Listeners,
    pub gate: control::Gate,
    pub bandwidth: pulse::Bandwidth,
    pub times: metrics::Times,
    pub tasks: Tasks,
    pub started: Instant,
    /// Why the last reload was refused, if it was.
    pub(crate) refused_reload: Mutex<Option<String>>,
    /// Its lock is held for the whole of a change.
    lasting: Mutex<Lasting>,
}

/// The tasks that no change ends.
#[derive(Default)]
struct Lasting {
    network: Option<Task>,
    others: Vec<Task>,
    has_stopped: bool,
}

/// The right to make the next configuration, which is thus made from the one that it replaces.
pub(crate) struct Change<'a> {
    daemon: &'a Arc<Daemon>,
    lasting: &'a mut Lasting,
}

impl Daemon {
    /// Nothing listens or dials yet.
    pub(crate) fn new(current: Current, events: Events) -> anyhow::Result<Arc<Self>> {
        let config = current.config();
        let network = Network::new(roles::network(&config))?;
        let client = Client::new(network.clone(), roles::client(&config));
        let tasks = Tasks::default();
        Ok(Arc::new(Self {
            services: Services::new(network.clone(), events.clone(), tasks.clone()),
            keyring: Keyring::new(client.clone()),
            listeners: Listeners::default(),
            gate: control::Gate::default(),
            bandwidth: pulse::Bandwidth::default(),
            times: metrics::Times::default(),
            started: Instant::now(),
            refused_reload: Mutex::default(),
            lasting: Mutex::default(),
            current,
            events,
            network,
            client,
            tasks,
        }))
    }

    pub(crate) async fn start(self: &Arc<Self>) -> anyhow::Result<()> {
        let config = self.current.config();
        let tasks = &self.tasks;
        let relay = match config.relay.as_ref().filter(|_| !config.options.disable_network) {
            Some(relay) => {
                Some(Relay::open(roles::relay(&config, relay)?, self.network.clone()).await?)
            }
            None => None,
        };
        let events = self.events.clone();
        self.network.events().follow_circuits_while(move || events.is_wanted("CIRC"));
        let mut others = vec![
            tasks.keep(
                "reporter",
                pulse::report_news(self.clone(), self.network.events().subscribe()),
            ),
            tasks.keep("consensus reporter", pulse::report_consensuses(self.clone())),
            tasks.keep("clock", pulse::beat(self.clone())),
            tasks.keep("backend checker", pulse::retry_backends(self.clone())),
            tasks.keep("wallet", self.client.clone().keep_wallet_pruned()),
            tasks.keep("watchdog", supervisor::feed_watchdog()),
        ];
        match status::socket::open(&config.data_directory) {
            Ok(socket) => {
                others
                    .push(tasks.keep("status socket", status::socket::serve(socket, self.clone())));
            }
            Err(error) => tracing::warn!("tearless status will not find this daemon: {error:#}."),
        }
        self.change(|change| {
            change.converge(&config)?;
            others.extend(relay.map(|relay| tasks.keep("relay", relay.run())));
            change.lasting.others = others;
            Ok(())
        })
    }

    /// Closes the listeners, removes their files and saves the guards and the wallet.
    pub(crate) fn stop(&self) {
        let mut lasting = lock(&self.lasting);
        *lasting = Lasting { has_stopped: true, ..Lasting::default() };
        self.listeners.close();
        self.services.clear();
        self.gate.withdraw_files();
        self.network.save_for_exit();
        self.client.save_for_exit();
    }

    pub(crate) fn change<T>(self: &Arc<Self>, act: impl FnOnce(&mut Change<'_>) -> T) -> T {
        let _fatal = self.tasks.fail_on_panic("change of configuration");
        off_reactor(|| act(&mut Change { daemon: self, lasting: &mut lock(&self.lasting) }))
    }

    /// SIGHUP. The reason for a refusal has been logged.
    pub(crate) fn reload(self: &Arc<Self>) -> Result<(), String> {
        tracing::info!("Received reload signal (hup). Reloading config.");
        supervisor::reloading();
        let outcome = self.change(|change| {
            let outcome = change.reload();
            if outcome.is_err() {
                change.revoke();
                tracing::warn!(
                    "Keeping the old configuration. Correct the above, and reload again."
                );
            }
            *lock(&self.refused_reload) = outcome.clone().err();
            outcome
        });
        supervisor::ready();
        self.events.emit("SIGNAL", "RELOAD");
        outcome
    }

    /// Ends the circuits of one service's visitors, and returns how many there were, if there is such
    /// a service. Revocations come first, or a client could come back before a reload shuts it out.
    pub(crate) fn disconnect_visitors(self: &Arc<Self>, address: HsId) -> Option<usize> {
        let mut all = self.services.all().into_iter().map(|entry| entry.service);
        let service = all.find(|service| service.address() == address)?;
        self.change(|change| change.revoke());
        let count = service.disconnect_visitors();
        tracing::info!("Ended {count} circuits of an onion service's visitors, as asked.");
        Some(count)
    }

    /// SIGUSR1.
    pub(crate) fn dump(&self) {
        status::log(self);
        self.events.emit("SIGNAL", "DUMP");
    }
}

impl Change<'_> {
    fn reload(&mut self) -> Result<(), String> {
        let candidate = self.daemon.current.reload().map_err(|refusal| refusal.to_string())?;
        let applied = self.apply(candidate).map_err(|error| format!("{error:#}"));
        applied.inspect_err(|cause| tracing::warn!("{cause}"))
    }

    /// Shuts out the clients whose keys have been deleted, and changes nothing else.
    fn revoke(&self) {
        self.daemon.services.follow_revocations(&self.daemon.current.revoke());
    }

    /// On an error the old configuration is still in force.
    pub(crate) fn apply(&mut self, candidate: Candidate) -> anyhow::Result<()> {
        let Daemon { current, events, tasks, .. } = &**self.daemon;
        let old = current.config();
        let new = candidate.config();
        ensure!(!self.lasting.has_stopped, "The daemon is stopping.");
        ensure!(
            old.relay.is_none() || old.options.disable_network == new.options.disable_network,
            "DisableNetwork cannot change while a relay runs; undo that, or restart."
        );
        if let Err(error) = self.converge(new) {
            if let Err(cause) = self.restore(&old) {
                tasks.fail(cause.context("Cannot go back to the old configuration"));
            }
            return Err(error);
        }
        events.configuration_changed(current.commit(candidate));
        Ok(())
    }

    fn converge(&mut self, config: &Arc<Config>) -> anyhow::Result<()> {
        let Daemon { services, listeners, gate, network, client, keyring, tasks, .. } =
            &**self.daemon;
        // Listeners come first, so that a second daemon leaves the first one's cookie alone.
        let sockets = listeners.open(config)?;
        services.follow(config, || gate.follow(&config.control, &sockets.control()))?;
        listeners.serve(sockets, self.daemon, config);
        client.reconfigure(roles::client(config));
        keyring.follow(&config.client_keys);
        network.set_avoids_disk_writes(config.options.avoid_disk_writes);
        network.set_offline(config.options.disable_network);
        if config.options.disable_network {
            tracing::info!("DisableNetwork is set: only controllers can connect.");
        } else if self.lasting.network.is_none() {
            self.lasting.network = Some(tasks.keep("network", network.clone().run()));
        }
        Ok(())
    }

    /// Undoes what a failed change may have done: closed a port that was in its way, or replaced
    /// the controllers' files.
    fn restore(&self, config: &Arc<Config>) -> anyhow::Result<()> {
        let Daemon { listeners, gate, .. } = &**self.daemon;
        let sockets = listeners.open(config)?;
        if let Err(error) = gate.follow(&config.control, &sockets.control()) {
            tracing::warn!("{error:#}");
        }
        listeners.serve(sockets, self.daemon, config);
        Ok(())
    }
}
