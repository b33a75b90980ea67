//! Closes the introduction points of a member that has gone silent (`docs/spec/cluster.md`,
//! "Abandoned points").
//!
//! After a power cut, relays go on passing requests into the dead machine's circuits. A stock client
//! takes that silence for no failure, and fetches a newer descriptor only when every point has
//! refused it. A relay keeps one circuit for each authentication key, so establishing a point again
//! and hanging up makes it refuse
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html#EST_INTRO>).

use std::collections::HashMap;
use std::time::Duration;

use futures::future::join_all;
use tearless_channel::{Error, Role};
use tearless_dir::Purpose;
use tearless_proto::RelayIdentity;
use tearless_proto::onion::establish_intro;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tor_llcrypto::pk::ed25519::Keypair;

use crate::cluster::record::OpenPoint;
use crate::cluster::roster::Abandoned;
use crate::cluster::store::MAX_MEMBERS;
use crate::running::Running;

/// How long a member is left alone once its points have been closed. Whoever writes to the store can
/// make it seem dead again and again, and each closing has it draw a new path. This is not kept for
/// each point, since a point that fails often is replaced.
const REST: Duration = Duration::from_secs(3600);
/// The members whose points are closed together.
const BATCH: usize = 4;
/// How long a relay that does not answer can hold up the next batch.
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);

/// Closes the points of each member that comes to be in `abandoned`. Returns when no more can.
pub(super) async fn keep_closing(
    service: &Running,
    mut abandoned: watch::Receiver<Vec<Abandoned>>,
) {
    let mut closed = HashMap::<_, Instant>::new();
    loop {
        closed.retain(|_, at| at.elapsed() < REST);
        let room = BATCH.min(MAX_MEMBERS.saturating_sub(closed.len()));
        let is_due = |dead: &&Abandoned| !closed.contains_key(&dead.member);
        let batch: Vec<_> =
            abandoned.borrow_and_update().iter().filter(is_due).take(room).cloned().collect();
        if batch.is_empty() {
            if abandoned.changed().await.is_err() {
                return;
            }
            continue;
        }
        let mut closings = Vec::new();
        for Abandoned { member, points } in &batch {
            tracing::info!(
                "{service} closes {} introduction points of a silent machine.",
                points.len()
            );
            closed.insert(*member, Instant::now());
            for point in points {
                closings.push(close(service, point));
            }
        }
        if timeout(BATCH_TIMEOUT, join_all(closings)).await.is_err() {
            tracing::info!("{service} could not close all of a silent machine's points in time.");
        }
    }
}

async fn close(service: &Running, point: &OpenPoint) {
    if let Err(error) = try_close(service, point).await {
        tracing::info!("{service} failed to close another machine's introduction point: {error}.");
    }
}

/// The relay must be in our own consensus, so a record cannot name any other address. A member that
/// has been seized can still name a relay of its own, so the path is that to a rendezvous point,
/// which shows its last hop no vanguard.
async fn try_close(service: &Running, point: &OpenPoint) -> Result<(), Error> {
    let network = &service.network;
    let view = network.directory().view().await;
    let relay = view.relay(&RelayIdentity { rsa: point.name.relay, ed25519: None });
    let relay = relay.filter(|it| !network.excludes(&it.specifiers)).ok_or(Error::Closed)?;
    network.wait_for_background_rate().await;
    let circuit = network.circuit_for(Role::ServiceRendezvous, Purpose::Onion(&relay)).await?;
    let auth_key = Keypair::from_bytes(&point.auth_seed);
    let outcome = circuit.establish_introduction(|it| establish_intro(&auth_key, it, None)).await;
    circuit.close();
    outcome
}
