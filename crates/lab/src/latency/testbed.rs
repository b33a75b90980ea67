//! A network in this process, and what goes wrong with its relays.

mod machines;

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use tearless_channel::events::Event;
use tearless_circuits::Network;
use tearless_host::{Connection, Incoming, lock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::broadcast;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::links::{Links, State, Switch, SwitchedNode};
use super::{HOUR, Setup, whose_turn};
use crate::embedded::{Embedded, Layout, Memory, NodeAddress, Settings};
use crate::{Ports, Scratch, public_rules};
pub(super) use machines::{TestClient, TestService};

pub(super) struct Testbed {
    embedded: Embedded,
    /// Its first node is the authority, and the relays follow.
    links: Arc<Links>,
    /// The services' backend, which answers each byte with the nanoseconds from `epoch` to its arrival.
    backend: SocketAddr,
    pub(super) epoch: Instant,
    /// Counts stalls, so that the relays take turns.
    turn: Cell<usize>,
    _ports: Option<Ports>,
    directory: Scratch,
}

/// Relays that are stalled or failing. Dropping this brings them all back.
pub(super) struct Faults {
    switches: Vec<Switch>,
    tasks: JoinSet<()>,
}

impl Drop for Faults {
    fn drop(&mut self) {
        self.tasks.abort_all();
        for switch in &self.switches {
            switch.send_replace(State::Up);
        }
    }
}

impl Testbed {
    pub(super) async fn start(setup: &Setup) -> Result<Self> {
        let mut params = setup.network_config().params()?;
        let mut ports = None;
        if setup.is_virtual {
            // Days of padding would be nearly all the work, and it delays nothing.
            params.extend(["nf_ito_low", "nf_ito_high"].map(|name| (name.into(), 0)));
        } else {
            ports = Some(Ports::anywhere(setup.relays + 1)?);
        }
        let memory = setup.is_virtual.then(Memory::default);
        let directory = if setup.is_virtual { Scratch::in_memory() } else { Scratch::new() }?;
        let first = ports.as_ref().map_or(9000, Ports::first);
        let node = |index| SwitchedNode {
            address: (public_rules::address_of_node(index), first + index).into(),
            switch: Switch::new(State::Up),
        };
        let nodes = (0..=setup.relays).map(node).collect();
        let links = Arc::new(Links { memory, shape: setup.links.into(), nodes });

        let backend_host = links.plain_host(Ipv4Addr::LOCALHOST.into());
        let (incoming, backend) =
            backend_host.transport.listen((Ipv4Addr::LOCALHOST, 0).into()).await?;
        let epoch = Instant::now();
        tokio::spawn(serve(incoming, epoch));

        let address_of =
            |node: &SwitchedNode| NodeAddress { advertise: node.address, listen: node.address };
        let layout = Layout {
            absent_relays: 0,
            directory: directory.path().to_owned(),
            authority: address_of(&links.nodes[0]),
            relays: links.nodes[1..].iter().map(address_of).collect(),
            vote_interval: HOUR,
            params: params.into_iter().collect(),
        };
        let host_of =
            |node: usize| links.host(links.nodes[node].address.ip(), &links.nodes[node].switch);
        let behind_its_switch = |settings: &mut Settings| {
            let node = usize::from(settings.relay.listen[0].port() - first);
            settings.network.host = host_of(node);
        };
        let embedded = Embedded::start_with(host_of(0), &layout, behind_its_switch).await?;

        embedded.link_all_relays().await?;
        Ok(Self { embedded, links, backend, epoch, turn: 0.into(), _ports: ports, directory })
    }

    /// Sets the links as an experiment wants them.
    pub(super) fn begin(&self, setup: &Setup) {
        *lock(&self.links.shape) = setup.links;
        self.turn.set(0);
    }

    /// The events of each relay from now on.
    pub(super) fn relay_events(&self) -> impl Iterator<Item = broadcast::Receiver<Event>> {
        self.embedded.relays.iter().map(|relay| relay.network.events().subscribe())
    }

    /// Stalls the relays whose turn it is. The guards of `spared` never do: a stalled guard holds
    /// up everything, and anonymity forbids leaving it quickly.
    pub(super) fn stall(&self, setup: &Setup, spared: &[&Network]) -> Faults {
        let circuits = spared.iter().flat_map(|network| network.circuits());
        let long = circuits.filter(|(_, circuit)| circuit.path().len() > 1);
        let guards: Vec<_> = long.map(|(_, circuit)| *circuit.path()[0].identity()).collect();
        let relays = self.embedded.relays.iter().zip(&self.links.nodes[1..]);
        let candidates = relays.filter(|(relay, _)| !guards.contains(relay.target.identity()));
        let candidates: Vec<_> = candidates.map(|(_, node)| &node.switch).collect();

        let turn = self.turn.replace(self.turn.get() + 1);
        let mut switches = Vec::new();
        let mut tasks = JoinSet::new();
        for switch in whose_turn(&candidates, setup.stalling_relays(), turn) {
            switch.send_replace(State::Stalled);
            switches.push(switch.clone());
            tasks.spawn(recover(switch.clone(), setup.stall));
        }
        Faults { switches, tasks }
    }

    /// Takes each relay down at random, on average once in `lifetime`, and for `outage` each time.
    pub(super) fn fail_relays(&self, lifetime: Duration, outage: Duration) -> Faults {
        let switches: Vec<_> =
            self.links.nodes[1..].iter().map(|node| node.switch.clone()).collect();
        let fail = |switch: Switch| async move {
            loop {
                sleep(lifetime.mul_f64(-(1.0 - rand::random::<f64>()).ln())).await;
                switch.send_replace(State::Down);
                recover(switch.clone(), outage).await;
            }
        };
        Faults { tasks: switches.iter().cloned().map(fail).collect(), switches }
    }
}

async fn recover(switch: Switch, after: Duration) {
    sleep(after).await;
    switch.send_replace(State::Up);
}

async fn serve(mut incoming: Incoming, epoch: Instant) {
    let answer = move |mut connection: Connection| async move {
        while connection.read_u8().await.is_ok()
            && connection.write_u64(epoch.elapsed().as_nanos() as u64).await.is_ok()
        {}
    };
    while let Some(Ok((connection, _))) = incoming.next().await {
        tokio::spawn(answer(connection));
    }
}
