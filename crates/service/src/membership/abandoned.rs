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
use crate::running::Running;

/// How long a point is left alone once it has been closed. Whoever writes to the store can make a
/// member seem dead again and again, and each closing has that member draw a new path.
const REST: Duration = Duration::from_secs(3600);
/// No more points than this are closed within that time.
const MAX_CLOSED: usize = 1024;
/// The points that are closed together. A member usually has fewer.
const BATCH: usize = 12;
/// How long a relay that does not answer can hold up the next batch.
const BATCH_TIMEOUT: Duration = Duration::from_secs(20);

/// Closes each point that comes to be in `abandoned`. Returns when nothing more can.
pub(super) async fn keep_closing(
    service: &Running,
    mut abandoned: watch::Receiver<Vec<OpenPoint>>,
) {
    let mut closed = HashMap::<_, Instant>::new();
    loop {
        closed.retain(|_, at| at.elapsed() < REST);
        let room = BATCH.min(MAX_CLOSED.saturating_sub(closed.len()));
        let is_due = |point: &&OpenPoint| !closed.contains_key(&point.name);
        let batch: Vec<_> =
            abandoned.borrow_and_update().iter().filter(is_due).take(room).cloned().collect();
        if batch.is_empty() {
            if abandoned.changed().await.is_err() {
                return;
            }
            continue;
        }
        tracing::info!("{service} closes {} introduction points of a silent machine.", batch.len());
        closed.extend(batch.iter().map(|point| (point.name, Instant::now())));
        let closings: Vec<_> = batch.iter().map(|point| close(service, point)).collect();
        let _time_is_up = timeout(BATCH_TIMEOUT, join_all(closings)).await;
    }
}

async fn close(service: &Running, point: &OpenPoint) {
    if let Err(error) = try_close(service, point).await {
        tracing::debug!("{service} failed to close another machine's introduction point: {error}.");
    }
}

/// The relay must be in our own consensus, so a record cannot name any other address.
async fn try_close(service: &Running, point: &OpenPoint) -> Result<(), Error> {
    let network = &service.network;
    let view = network.directory().view().await;
    let relay = view.relay(&RelayIdentity { rsa: point.name.relay, ed25519: None });
    let relay = relay.filter(|it| !network.excludes(&it.specifiers)).ok_or(Error::Closed)?;
    network.wait_for_background_rate().await;
    let circuit = network.circuit_for(Role::ServiceIntroduction, Purpose::Onion(&relay)).await?;
    let auth_key = Keypair::from_bytes(&point.auth_seed);
    let outcome = circuit.establish_introduction(|it| establish_intro(&auth_key, it, None)).await;
    circuit.close();
    outcome
}
