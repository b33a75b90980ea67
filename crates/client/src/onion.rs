//! Streams to onion services.

mod approaches;
mod credentials;
mod descriptors;
mod earn;
mod identity;
mod purses;
mod rendezvous;
mod visit;

use std::sync::Arc;

use tearless_channel::events::Stage;
use tearless_channel::{Circuit, Error, Stream};
use tearless_proto::RelayIdentity;
use tearless_proto::relay::{Begin, IpPreference};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::circuits::Goal;
use crate::failure::Failure;
use crate::isolation::{Party, Token};
use crate::{Client, Spending};
pub(crate) use identity::{Identity, Requester};
use visit::Visit;
pub use visit::VisitError;

impl Client {
    pub(crate) async fn connect_to_onion(
        &self,
        requester: Requester,
        address: HsId,
        port: u16,
    ) -> Result<Stream, Failure> {
        let circuits = &self.0.circuits;
        let token = requester.token;
        let goal = Goal::Onion(address);

        // A circuit from earlier may have died unnoticed, so its failure is not the last word.
        if let Some(circuit) = circuits.find(token, goal) {
            let stream = circuit.connect(begin(port));
            match timeout(self.0.network.timeouts().configured() / 2, stream).await {
                Ok(result @ (Ok(_) | Err(Error::Ended(_)))) => return Ok(result?),
                _ => circuits.retire(token, &circuit),
            }
        }
        let visit = Arc::new(Visit::new(self.0.clone(), address, requester));
        let connect = async {
            let circuit = circuits.find_or_build(token, goal, reach(visit.clone())).await?;
            Ok(circuit.connect(begin(port)).await?)
        };
        let outcome = connect.await;
        visit.end(&outcome);
        outcome
    }

    /// Opens a stream to a service, on a new circuit that nothing else will use.
    pub async fn visit(&self, address: HsId, port: u16) -> Result<Stream, VisitError> {
        let identity = self.0.identity();
        let token = Token::unique();
        let requester = Requester { identity, token, party: Party::First };
        let visit = Arc::new(Visit::new(self.0.clone(), address, requester));
        let connect = async { Ok(reach(visit.clone()).await?.connect(begin(port)).await?) };
        let outcome = timeout(self.0.config().timeout, connect).await;
        let outcome = outcome.unwrap_or(Err(Error::Timeout.into()));
        let stage = visit.end(&outcome);
        outcome.map_err(|failure| VisitError { stage, reason: failure.to_string() })
    }

    /// Makes the next visit fetch the service's descriptor.
    pub async fn forget_descriptor(&self, address: HsId) {
        self.0.identity().descriptors.forget(address);
    }

    /// Fetches the service's descriptor now, from one of `servers` or else from one of its
    /// directories. Events tell what came of it. It is for the identity that we have at this call,
    /// however late the result is awaited.
    pub fn fetch_descriptor(
        &self,
        address: HsId,
        servers: Vec<RelayIdentity>,
    ) -> impl Future<Output = ()> + Send + use<> {
        let slot = self.0.identity().descriptors.slot(address, None);
        let network = self.0.network.clone();
        async move { slot.lock().await.refresh(&network, address, &servers).await }
    }
}

fn begin(port: u16) -> Begin<'static> {
    Begin { host: "", port, preference: IpPreference::default() }
}

async fn reach(visit: Arc<Visit>) -> Result<Circuit, Failure> {
    visit.begin();
    let rendezvous::Met { circuit, known, .. } = rendezvous::meet(&visit).await?;
    tracing::debug!("Reached an onion service over {}.", circuit.describe());
    visit.reach(Stage::Stream);
    if visit.client.spending(visit.requester.party) != Spending::Never {
        earn::start(&visit, &circuit, known);
    }
    Ok(circuit)
}
