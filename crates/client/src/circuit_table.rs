//! The circuits that may take new streams, and those being built for streams that wait
//! (<https://spec.torproject.org/path-spec/attaching-streams-to-circuits.html>).

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use tearless_channel::events::Stage;
use tearless_channel::{Circuit, Failure};
use tearless_circuits::Network;
use tearless_dir::ExitNeed;
use tearless_host::lock;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tor_hscrypto::pk::HsId;

use crate::isolation::IsolationToken;

/// Where a circuit must lead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    Onion(HsId),
    Exit(ExitNeed),
}

#[derive(Clone)]
pub(crate) struct CircuitTable {
    network: Network,
    table: Arc<Mutex<Table>>,
}

/// How far a request is, so that its failure or timeout can name the stage. Clones follow each other.
#[derive(Clone)]
pub(crate) struct Progress(Arc<Mutex<Stage>>);

/// A circuit that is being built.
struct Building {
    token: IsolationToken,
    goal: Goal,
    progress: Progress,
    /// The version of the rules under which it began. A stream that comes later may not share it.
    rules: u64,
    /// The waiting streams own the future, so a build stops when the last of them gives up.
    build: WeakShared<BoxFuture<'static, Result<Circuit, Failure>>>,
}

#[derive(Default)]
struct Table {
    max_dirtiness: Duration,
    /// Rises whenever circuits are retired wholesale. A circuit whose build began in an earlier era
    /// serves the streams that waited for it, but takes no others.
    era: u64,
    ready: HashMap<IsolationToken, Vec<Ready>>,
    building: Vec<Building>,
}

struct Ready {
    goal: Goal,
    circuit: Circuit,
    until: Instant,
    /// How many streams keep it from ageing.
    keepers: usize,
    /// Dropping it ends the task that watches the circuit, which would keep it open.
    _kept: oneshot::Sender<()>,
}

/// Keeps a circuit from ageing until it is dropped.
pub(crate) struct KeptAlive<'a> {
    circuits: &'a CircuitTable,
    token: IsolationToken,
    circuit: &'a Circuit,
}

impl Progress {
    pub(crate) fn new(stage: Stage) -> Self {
        Self(Arc::new(stage.into()))
    }

    pub(crate) fn stage(&self) -> Stage {
        *lock(&self.0)
    }

    pub(crate) fn reach(&self, stage: Stage) {
        *lock(&self.0) = stage;
    }
}

impl Table {
    fn entry(&mut self, token: IsolationToken, circuit: &Circuit) -> Option<&mut Ready> {
        self.ready.get_mut(&token)?.iter_mut().find(|ready| ready.circuit == *circuit)
    }
}

impl Drop for KeptAlive<'_> {
    fn drop(&mut self) {
        let mut table = lock(&self.circuits.table);
        let until = Instant::now() + table.max_dirtiness;
        if let Some(ready) = table.entry(self.token, self.circuit) {
            ready.keepers -= 1;
            ready.until = until;
        }
    }
}

impl CircuitTable {
    pub(crate) fn new(network: Network, max_dirtiness: Duration) -> Self {
        network.set_max_dirtiness(max_dirtiness);
        Self { network, table: Arc::new(Table { max_dirtiness, ..Table::default() }.into()) }
    }

    pub(crate) fn set_max_dirtiness(&self, max_dirtiness: Duration) {
        self.network.set_max_dirtiness(max_dirtiness);
        lock(&self.table).max_dirtiness = max_dirtiness;
    }

    pub(crate) fn all(&self) -> Vec<Circuit> {
        lock(&self.table).ready.values().flatten().map(|ready| ready.circuit.clone()).collect()
    }

    /// An open circuit that a stream with `token` may use to reach `goal`.
    pub(crate) fn find(&self, token: IsolationToken, goal: Goal) -> Option<Circuit> {
        self.find_in(&mut lock(&self.table), token, goal)
    }

    fn find_in(&self, table: &mut Table, token: IsolationToken, goal: Goal) -> Option<Circuit> {
        let now = Instant::now();
        let ready = table.ready.get_mut(&token)?.iter_mut().find(|ready| {
            let leads_there = match (ready.goal, goal) {
                (Goal::Exit(_), Goal::Exit(need)) => self.network.exit_allows(&ready.circuit, need),
                (held, wanted) => held == wanted,
            };
            leads_there
                && (now < ready.until || ready.keepers > 0)
                && !ready.circuit.is_closed()
                && !ready.circuit.is_steered()
                && self.network.obeys_rules(&ready.circuit)
        })?;
        // As in tor, an onion circuit ages from its last stream and an exit circuit from its first.
        if token.keep_alive || matches!(goal, Goal::Onion(_)) {
            ready.until = now + table.max_dirtiness;
        }
        Some(ready.circuit.clone())
    }

    /// A circuit that a stream with `token` may use to reach `goal`. It is made by `build`, unless
    /// one is open or another stream is already making one. `progress` then follows that stream's.
    pub(crate) async fn find_or_build(
        &self,
        token: IsolationToken,
        goal: Goal,
        progress: &mut Progress,
        build: impl Future<Output = Result<Circuit, Failure>> + Send + 'static,
    ) -> Result<Circuit, Failure> {
        if token.is_single_use {
            return build.boxed().await;
        }
        let building = {
            let mut table = lock(&self.table);
            if let Some(circuit) = self.find_in(&mut table, token, goal) {
                return Ok(circuit);
            }
            let is_running = |entry: &Building| {
                entry.build.upgrade().is_some_and(|build| build.peek().is_none())
            };
            table.building.retain(is_running);
            let rules = self.network.rules_version();
            let joined = (table.building.iter())
                .filter(|entry| entry.token == token && entry.goal == goal && entry.rules == rules)
                .find_map(|entry| Some((entry.build.upgrade()?, entry.progress.clone())));
            if let Some((build, its_progress)) = joined {
                *progress = its_progress;
                build
            } else {
                let circuits = self.clone();
                let era = table.era;
                let build = async move { Ok(circuits.insert(era, token, goal, build.await?)) };
                let shared = build.boxed().shared();
                if let Some(build) = shared.downgrade() {
                    let progress = progress.clone();
                    table.building.push(Building { token, goal, progress, rules, build });
                }
                shared
            }
        };
        building.await
    }

    /// With `KeepAliveIsolateSOCKSAuth`, a circuit ages from when its last stream ends. Otherwise
    /// a site could hold one stream open, and see a new path for the next.
    pub(crate) fn keep_alive<'a>(
        &'a self,
        token: IsolationToken,
        circuit: &'a Circuit,
    ) -> Option<KeptAlive<'a>> {
        if !token.keep_alive {
            return None;
        }
        lock(&self.table).entry(token, circuit)?.keepers += 1;
        Some(KeptAlive { circuits: self, token, circuit })
    }

    /// Gives `circuit` no more streams. Those that it has go on.
    pub(crate) fn retire(&self, token: IsolationToken, circuit: &Circuit) {
        let mut table = lock(&self.table);
        let Some(list) = table.ready.get_mut(&token) else { return };
        list.retain(|ready| ready.circuit != *circuit);
        if list.is_empty() {
            table.ready.remove(&token);
        }
    }

    /// Retires every circuit whose goal is `unwanted`, and all that are being built.
    pub(crate) fn retire_where(&self, unwanted: impl Fn(Goal) -> bool) {
        let mut table = lock(&self.table);
        table.era += 1;
        table.building.clear();
        table.ready.retain(|_, list| {
            list.retain(|ready| !unwanted(ready.goal));
            !list.is_empty()
        });
    }

    fn insert(&self, era: u64, token: IsolationToken, goal: Goal, circuit: Circuit) -> Circuit {
        let mut table = lock(&self.table);
        if table.era == era {
            let until = Instant::now() + table.max_dirtiness;
            let (kept, retired) = oneshot::channel();
            let ready = Ready { goal, circuit: circuit.clone(), until, keepers: 0, _kept: kept };
            table.ready.entry(token).or_default().push(ready);
            let due = self.clone().retire_when_due(token, circuit.clone());
            self.network.tasks().spawn(futures::future::select(Box::pin(due), retired).map(drop));
        }
        circuit
    }

    async fn retire_when_due(self, token: IsolationToken, circuit: Circuit) {
        let due = || {
            let mut table = lock(&self.table);
            let now = Instant::now();
            let fresh = now + table.max_dirtiness;
            let ready = table.entry(token, &circuit)?;
            let until = if ready.keepers > 0 { fresh } else { ready.until };
            (now < until).then_some(until)
        };
        while let Some(until) = due()
            && timeout_at(until, circuit.closed()).await.is_err()
        {}
        self.retire(token, &circuit);
    }
}
