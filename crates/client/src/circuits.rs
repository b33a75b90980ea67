//! The circuits that may take new streams, and those being built for streams that wait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use tearless_channel::Circuit;
use tearless_circuits::Network;
use tearless_dir::ExitNeed;
use tearless_host::lock;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tor_hscrypto::pk::HsId;

use crate::failure::Failure;
use crate::isolation::Token;

/// Where a circuit must lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Onion(HsId),
    Exit(ExitNeed),
}

#[derive(Clone)]
pub(crate) struct Circuits {
    network: Network,
    table: Arc<Mutex<Table>>,
}

type Build = WeakShared<BoxFuture<'static, Result<Circuit, Failure>>>;

#[derive(Default)]
struct Table {
    max_dirtiness: Duration,
    /// Rises whenever circuits are retired wholesale, so that those being built are too.
    era: u64,
    ready: HashMap<Token, Vec<Ready>>,
    /// The waiting streams own these, so a build stops when the last of them gives up.
    building: Vec<(Token, Goal, Build)>,
}

struct Ready {
    goal: Goal,
    circuit: Circuit,
    until: Instant,
    /// The streams that keep it from ageing.
    keepers: usize,
    /// Dropping it ends the task that watches the circuit, which would keep it open.
    _kept: oneshot::Sender<()>,
}

/// Keeps a circuit from ageing until it is dropped.
pub(crate) struct KeptAlive<'a>(&'a Circuits, Token, &'a Circuit);

impl Table {
    fn entry(&mut self, token: Token, circuit: &Circuit) -> Option<&mut Ready> {
        self.ready.get_mut(&token)?.iter_mut().find(|ready| ready.circuit == *circuit)
    }
}

impl Drop for KeptAlive<'_> {
    fn drop(&mut self) {
        let mut table = lock(&self.0.table);
        let until = Instant::now() + table.max_dirtiness;
        if let Some(ready) = table.entry(self.1, self.2) {
            ready.keepers -= 1;
            ready.until = until;
        }
    }
}

impl Circuits {
    pub(crate) fn new(network: Network, max_dirtiness: Duration) -> Self {
        Self { network, table: Arc::new(Table { max_dirtiness, ..Table::default() }.into()) }
    }

    pub(crate) fn set_max_dirtiness(&self, max_dirtiness: Duration) {
        lock(&self.table).max_dirtiness = max_dirtiness;
    }

    pub(crate) fn all(&self) -> Vec<Circuit> {
        lock(&self.table).ready.values().flatten().map(|ready| ready.circuit.clone()).collect()
    }

    /// An open circuit that a stream with `token` may use to reach `goal`.
    pub(crate) fn find(&self, token: Token, goal: Goal) -> Option<Circuit> {
        self.find_in(&mut lock(&self.table), token, goal)
    }

    fn find_in(&self, table: &mut Table, token: Token, goal: Goal) -> Option<Circuit> {
        let now = Instant::now();
        let ready = table.ready.get_mut(&token)?.iter_mut().find(|ready| {
            let leads_there = match (ready.goal, goal) {
                (Goal::Exit(_), Goal::Exit(need)) => self.network.exit_allows(&ready.circuit, need),
                (held, wanted) => held == wanted,
            };
            leads_there && (now < ready.until || ready.keepers > 0) && !ready.circuit.is_closed()
        })?;
        // As in tor, an onion circuit ages from its last stream and an exit circuit from its first.
        if token.keep_alive || matches!(goal, Goal::Onion(_)) {
            ready.until = now + table.max_dirtiness;
        }
        Some(ready.circuit.clone())
    }

    /// The same, made by `build` unless one is open or another stream is already making it.
    pub(crate) async fn find_or_build(
        &self,
        token: Token,
        goal: Goal,
        build: impl Future<Output = Result<Circuit, Failure>> + Send + 'static,
    ) -> Result<Circuit, Failure> {
        let building = {
            let mut table = lock(&self.table);
            if let Some(circuit) = self.find_in(&mut table, token, goal) {
                return Ok(circuit);
            }
            table
                .building
                .retain(|entry| entry.2.upgrade().is_some_and(|build| build.peek().is_none()));
            let same = table.building.iter().filter(|entry| (entry.0, entry.1) == (token, goal));
            same.filter_map(|entry| entry.2.upgrade()).next().unwrap_or_else(|| {
                let circuits = self.clone();
                let era = table.era;
                let build = async move { Ok(circuits.insert(era, token, goal, build.await?)) };
                let build = build.boxed().shared();
                table.building.extend(build.downgrade().map(|weak| (token, goal, weak)));
                build
            })
        };
        building.await
    }

    /// With `KeepAliveIsolateSOCKSAuth`, a circuit ages from when its last stream ends. Otherwise
    /// a site could hold one stream open, and see a new path for the next.
    pub(crate) fn keep_alive<'a>(
        &'a self,
        token: Token,
        circuit: &'a Circuit,
    ) -> Option<KeptAlive<'a>> {
        token.keep_alive.then_some(())?;
        lock(&self.table).entry(token, circuit)?.keepers += 1;
        Some(KeptAlive(self, token, circuit))
    }

    /// Gives `circuit` no more streams. Those that it has go on.
    pub(crate) fn retire(&self, token: Token, circuit: &Circuit) {
        let mut table = lock(&self.table);
        let Some(list) = table.ready.get_mut(&token) else { return };
        list.retain(|ready| ready.circuit != *circuit);
        if list.is_empty() {
            table.ready.remove(&token);
        }
    }

    /// The same for every circuit whose goal is `unwanted`, and for all that are being built.
    pub(crate) fn retire_where(&self, unwanted: impl Fn(Goal) -> bool) {
        let mut table = lock(&self.table);
        table.era += 1;
        table.building.clear();
        table.ready.retain(|_, list| {
            list.retain(|ready| !unwanted(ready.goal));
            !list.is_empty()
        });
    }

    fn insert(&self, era: u64, token: Token, goal: Goal, circuit: Circuit) -> Circuit {
        let mut table = lock(&self.table);
        if table.era == era {
            let until = Instant::now() + table.max_dirtiness;
            let (kept, retired) = oneshot::channel();
            let ready = Ready { goal, circuit: circuit.clone(), until, keepers: 0, _kept: kept };
            table.ready.entry(token).or_default().push(ready);
            let due = self.clone().retire_when_due(token, circuit.clone());
            tokio::spawn(futures::future::select(Box::pin(due), retired).map(drop));
        }
        circuit
    }

    async fn retire_when_due(self, token: Token, circuit: Circuit) {
        let due = || {
            let mut table = lock(&self.table);
            let now = Instant::now();
            let fresh = now + table.max_dirtiness;
            let ready = table.entry(token, &circuit)?;
            Some(if ready.keepers > 0 { fresh } else { ready.until }).filter(|&until| now < until)
        };
        while let Some(until) = due()
            && timeout_at(until, circuit.closed()).await.is_err()
        {}
        self.retire(token, &circuit);
    }
}
