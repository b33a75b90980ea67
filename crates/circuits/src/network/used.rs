//! Gives a finished circuit the padding and the lifetime that tor gives one with the same role
//! (<https://spec.torproject.org/padding-spec/circuit-level-padding.html>).
//!
//! tor does not close a circuit to a descriptor's directory when its request is answered, but lets
//! it grow old like any other. A guard would notice circuits that end seconds after they began.

use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::{Circuit, Role};
use tearless_host::lock;
use tearless_proto::circuit::PaddingMachine;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};

use super::Network;

const DEFAULT_MAX_DIRTINESS: Duration = Duration::from_secs(10 * 60);
/// tor looks for old circuits this often, and so closes them in batches.
const SWEEP_SECONDS: u64 = 31;
/// Beyond this many, circuits close when they are done. A flood makes a service upload again and
/// again, and a web page can have its reader look up any number of addresses.
const MAX_KEPT: usize = 512;

/// The way to the task that keeps used circuits open.
pub(super) struct UsedCircuits {
    sender: mpsc::Sender<Kept>,
    receiver: Mutex<Option<mpsc::Receiver<Kept>>>,
    retirements: watch::Sender<()>,
    max_dirtiness: Mutex<Duration>,
}

struct Kept {
    circuit: Circuit,
    /// What its path was chosen for.
    role: Role,
    expires: Instant,
    /// Whether it has carried a request, and so belongs to the present identity.
    is_dirty: bool,
}

impl Default for UsedCircuits {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_KEPT);
        Self {
            sender,
            receiver: Mutex::new(Some(receiver)),
            retirements: watch::Sender::new(()),
            max_dirtiness: DEFAULT_MAX_DIRTINESS.into(),
        }
    }
}

impl Network {
    /// Sets `MaxCircuitDirtiness`, which is how long circuits stay open after their first use.
    pub fn set_max_dirtiness(&self, max_dirtiness: Duration) {
        *lock(&self.0.used_circuits.max_dirtiness) = max_dirtiness;
    }

    pub(crate) fn max_dirtiness(&self) -> Duration {
        *lock(&self.0.used_circuits.max_dirtiness)
    }

    /// Leaves open a circuit that was built and then not needed, for as long as a spare would
    /// last. tor does so with the introduction circuits that finish last, and never uses them.
    pub fn keep_unused(&self, circuit: Circuit) {
        let role = circuit.role();
        circuit.repurpose(Role::Spare, circuit.path().to_vec());
        let expires = self.0.onion_spares.draw_expiry();
        let kept = Kept { circuit, role, expires, is_dirty: false };
        let _has_room = self.0.used_circuits.sender.try_send(kept);
    }

    /// To be called once `circuit` has all of its hops, before it is used.
    pub(super) fn pad_and_keep(&self, circuit: &Circuit) {
        let is_kept = match circuit.role() {
            Role::ClientDirectory | Role::ServiceDirectory => true,
            Role::ClientIntroduction => {
                self.pad(circuit, PaddingMachine::Introduction);
                true
            }
            Role::ClientRendezvous => {
                self.pad(circuit, PaddingMachine::Rendezvous);
                false
            }
            _ => false,
        };
        if is_kept {
            let expires = Instant::now() + self.max_dirtiness();
            let kept =
                Kept { circuit: circuit.clone(), role: circuit.role(), expires, is_dirty: true };
            let _has_room = self.0.used_circuits.sender.try_send(kept);
        }
    }

    fn pad(&self, circuit: &Circuit, machine: PaddingMachine) {
        // Neither machine runs under reduced padding.
        let is_allowed = self.directory().usable_view().is_some_and(|view| {
            let switches = ["circpad_padding_disabled", "circpad_padding_reduced"];
            switches.iter().all(|name| view.params().get(name, 0, 0..=1) == 0)
        });
        let is_offered = circuit.path().get(1).is_some_and(|middle| middle.capabilities.padding);
        if self.config().circuit_padding && is_allowed && is_offered {
            circuit.pad_with(machine);
        }
    }

    /// Makes the used circuits old, so that they close at the next sweep, as tor's do on NEWNYM.
    pub(super) fn retire_used_circuits(&self) {
        self.0.used_circuits.retirements.send_replace(());
    }

    /// Holds each circuit for as long as tor would. They close when this future is dropped.
    pub(super) async fn keep_used_circuits(&self) {
        let Some(mut arrivals) = lock(&self.0.used_circuits.receiver).take() else { return };
        let first_sweep = Instant::now();
        let mut kept = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(arrival) = arrivals.recv() => {
                    if kept.len() < MAX_KEPT {
                        let retirements = self.0.used_circuits.retirements.subscribe();
                        kept.push(hold(self, arrival, retirements, first_sweep));
                    }
                }
                Some(()) = kept.next() => {}
            }
        }
    }
}

async fn hold(
    network: &Network,
    kept: Kept,
    mut retirements: watch::Receiver<()>,
    first_sweep: Instant,
) {
    let Kept { circuit, role, expires, is_dirty } = kept;
    let is_ruled_out = async {
        let mut changes = network.rule_changes();
        while network.rules_version() == 0 || network.allows(role, circuit.path()) {
            changes.next().await;
        }
    };
    let is_swept = async {
        tokio::select! {
            () = sleep_until(expires) => {}
            _ = retirements.changed(), if is_dirty => {}
            // tor closes an unused circuit at once when the rules change.
            () = is_ruled_out => if !is_dirty { return },
        }
        let sweeps = first_sweep.elapsed().as_secs() / SWEEP_SECONDS + 1;
        sleep_until(first_sweep + Duration::from_secs(sweeps * SWEEP_SECONDS)).await;
        network.awake().await;
    };
    // tor closes an introduction circuit on its acknowledgement, unless padding is still arriving.
    let has_ended = async {
        if circuit.role() != Role::ClientIntroduction
            || circuit.padding_outlasts_acknowledgement().await
        {
            circuit.closed().await;
        }
    };
    tokio::select! {
        () = is_swept => {}
        () = has_ended => {}
    }
}
