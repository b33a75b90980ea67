//! The one-hop circuits to directory servers, which a client keeps for its next requests
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

use std::collections::HashMap;
use std::sync::Mutex;

use tearless_channel::{Circuit, Error, Role};
use tearless_dir::GuardAttempt;
use tearless_host::lock;
use tearless_proto::Target;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::{Network, bootstrap};

pub(super) struct KeptCircuits {
    network: Network,
    /// By the server's RSA identity.
    kept: Mutex<HashMap<[u8; 20], KeptCircuit>>,
    has_grown: Notify,
}

#[derive(Clone)]
struct KeptCircuit {
    circuit: Circuit,
    expires: Instant,
}

impl KeptCircuits {
    pub(super) fn new(network: Network) -> Self {
        Self { network, kept: Mutex::default(), has_grown: Notify::new() }
    }

    /// A circuit to `server`. `None` means that it was reached, but a better guard may be too.
    pub(super) async fn to(
        &self,
        server: Target,
        guard: Option<GuardAttempt>,
    ) -> Result<Option<Circuit>, Error> {
        let id = server.identity().rsa;
        let kept = lock(&self.kept).get(&id).cloned();
        if let Some(KeptCircuit { circuit, expires }) = kept
            && !circuit.is_closed()
            && Instant::now() < expires
        {
            let is_usable = match guard {
                Some(guard) => guard.succeeded().await,
                None => true,
            };
            return Ok(is_usable.then_some(circuit));
        }
        let entered = self.network.enter(Role::Directory, vec![server], guard).await?;
        let Some(circuit) = entered else { return Ok(None) };
        self.network.bootstrap().reach(bootstrap::ONE_HOP);
        circuit.note_built();
        if !self.network.config().directory_cache {
            // tor goes on using a circuit for this long, and only then closes it.
            let expires = Instant::now() + self.network.max_dirtiness();
            lock(&self.kept).insert(id, KeptCircuit { circuit: circuit.clone(), expires });
            self.has_grown.notify_one();
        }
        Ok(Some(circuit))
    }

    /// Lets go of each circuit at the end of its life, for ever.
    pub(super) async fn expire(&self) {
        loop {
            let soonest = lock(&self.kept).values().map(|kept| kept.expires).min();
            let Some(soonest) = soonest else {
                self.has_grown.notified().await;
                continue;
            };
            sleep_until(soonest).await;
            self.network.awake().await;
            lock(&self.kept).retain(|_, kept| kept.expires > soonest);
        }
    }
}
