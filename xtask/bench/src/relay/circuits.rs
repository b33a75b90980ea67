//! Builds many circuits through the relay under test.

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tearless_channel::Circuit;

use super::rig::Rig;
use super::subject::Subject;

/// Few enough that no relay's queue of handshakes overflows.
const AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub enum Length {
    /// A guard, and the relay.
    ToSubject,
    /// A guard, the relay and an exit.
    ToExit,
}

/// `count` circuits, spread evenly over the pairs of guard and exit.
pub async fn open(
    rig: &Rig,
    subject: &Subject,
    length: Length,
    count: usize,
) -> Result<Vec<Circuit>> {
    let one = async |index: usize| {
        let mut hops = vec![rig.guards[index % 2].clone(), subject.target.clone()];
        if let Length::ToExit = length {
            hops.push(rig.exits[index / 2 % 2].clone());
        }
        let circuit = rig.client.circuit_through(hops).await?;
        let all_cgo = circuit.hops().iter().all(|hop| hop.to_string() == "ntor-v3/CGO");
        ensure!(all_cgo, "its hops are {}, and not all CGO", circuit.describe());
        Ok(circuit)
    };
    let circuits = stream::iter(0..count).map(one).buffer_unordered(AT_ONCE).try_collect().await;
    circuits.with_context(|| subject.blame("a circuit failed"))
}
