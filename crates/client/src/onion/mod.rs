//! Streams to onion services.

mod descriptors;
mod earn;
mod rendezvous;
mod tickets;

use tearless_net::{Error, Stream};
use tearless_proto::relay::{Begin, IpPreference};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::circuits::Goal;
use crate::failure::Failure;
use crate::isolation::{Party, Token};
use crate::{Client, Spending};
pub(crate) use descriptors::Descriptors;

impl Client {
    pub(crate) async fn connect_to_onion(
        &self,
        token: Token,
        address: HsId,
        port: u16,
        party: Party,
    ) -> Result<Stream, Failure> {
        let begin = Begin { host: "", port, preference: IpPreference::default() };
        let (circuits, goal) = (&self.0.circuits, Goal::Onion(address));

        // A circuit from earlier may have died unnoticed, so its failure is not the last word.
        if let Some(circuit) = circuits.find(token, goal) {
            match timeout(self.0.network.build_timeout() / 2, circuit.connect(begin)).await {
                Ok(result @ (Ok(_) | Err(Error::Ended(_)))) => return Ok(result?),
                _ => circuits.retire(token, &circuit),
            }
        }
        let client = self.0.clone();
        let build = async move {
            let visit = tickets::Visit { client: &client, address, party };
            let rendezvous::Met { circuit, known, .. } = rendezvous::meet(visit).await?;
            tracing::debug!("Reached an onion service over {}.", circuit.describe());
            if client.spending(party) != Spending::Never {
                earn::start(client, address, &circuit, known);
            }
            Ok(circuit)
        };
        Ok(circuits.find_or_build(token, goal, build).await?.connect(begin).await?)
    }
}
