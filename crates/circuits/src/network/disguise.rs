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
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Network;

/// tor's default `MaxCircuitDirtiness`.
const LIFETIME: Duration = Duration::from_secs(10 * 60);
/// tor looks for old circuits this often, and so closes them in batches.
const SWEEP_SECONDS: u64 = 31;
/// Beyond this many, circuits close when they are done. A flood makes a service upload again and
/// again, and a web page can have its reader look up any number of addresses.
const MAX_KEPT: usize = 512;

/// The way to the task that keeps used circuits open.
pub(super) struct UsedCircuits {
    sender: mpsc::Sender<Circuit>,
    receiver: Mutex<Option<mpsc::Receiver<Circuit>>>,
}

impl Default for UsedCircuits {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_KEPT);
        Self { sender, receiver: Mutex::new(Some(receiver)) }
    }
}

impl Network {
    /// To be called once `circuit` has all of its hops, before it is used.
    pub(super) fn disguise(&self, circuit: &Circuit) {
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
            let _has_room = self.0.used_circuits.sender.try_send(circuit.clone());
        }
    }

    fn pad(&self, circuit: &Circuit, machine: PaddingMachine) {
        // Neither machine runs under reduced padding.
        let is_allowed = self.usable_view().is_some_and(|view| {
            let switches = ["circpad_padding_disabled", "circpad_padding_reduced"];
            switches.iter().all(|name| view.params().get(name, 0, 0..=1) == 0)
        });
        let is_offered = circuit.path().get(1).is_some_and(|middle| middle.capabilities.padding);
        if self.0.config.circuit_padding && is_allowed && is_offered {
            circuit.pad_with(machine);
        }
    }

    /// Holds each circuit for as long as tor would. They close when this future is dropped.
    pub(super) async fn keep_used_circuits(&self) {
        let Some(mut arrivals) = lock(&self.0.used_circuits.receiver).take() else { return };
        let started = Instant::now();
        let mut kept = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(circuit) = arrivals.recv() => {
                    let sweeps = (started.elapsed() + LIFETIME).as_secs() / SWEEP_SECONDS + 1;
                    let until = started + Duration::from_secs(sweeps * SWEEP_SECONDS);
                    if kept.len() < MAX_KEPT {
                        kept.push(timeout_at(until, hold(circuit)));
                    }
                }
                Some(_) = kept.next() => {}
            }
        }
    }
}

/// tor closes an introduction circuit on its acknowledgement, unless padding is still arriving.
async fn hold(circuit: Circuit) {
    if circuit.role() != Role::ClientIntroduction
        || circuit.padding_outlasts_acknowledgement().await
    {
        circuit.closed().await;
    }
}
