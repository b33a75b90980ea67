//! Streams to onion services (<https://spec.torproject.org/rend-spec/protocol-overview.html>).
//!
//! A `visit` is the making of one new circuit to a service. `rendezvous` runs its attempts, each of
//! which takes two `circuits` and one of the `credentials`. Once it is open, `earn` collects passes.

mod circuits;
mod credentials;
mod earn;
mod rendezvous;
mod visit;

use std::sync::Arc;

use tearless_channel::events::{Stage, StreamEnd};
use tearless_channel::{Circuit, Error, Failure, Stream};
use tearless_proto::relay::{Begin, IpPreference};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::circuit_table::{Goal, Progress};
use crate::config::Spending;
use crate::identity::Requester;
use crate::state::State;
use crate::streams::Listed;
use visit::Visit;

/// Opens a stream to a service. The caller sets the time limit.
pub(crate) async fn connect(
    state: &Arc<State>,
    requester: Requester,
    address: HsId,
    port: u16,
    listed: Option<&Listed>,
    progress: &mut Progress,
) -> Result<Stream, Failure> {
    let token = requester.token;
    let goal = Goal::Onion(address);
    let begin = Begin { host: "", port, preference: IpPreference::default() };
    let report_sent = |circuit: &Circuit| {
        if let Some(listed) = listed {
            listed.sent(circuit);
        }
    };

    // A circuit from earlier may have died unnoticed, so its failure is not the last word.
    if let Some(circuit) = state.circuits.find(token, goal) {
        progress.reach(Stage::Stream);
        report_sent(&circuit);
        let answer = timeout(state.network.timeouts().configured() / 2, circuit.connect(begin));
        let error = match answer.await.unwrap_or(Err(Error::Timeout)) {
            result @ (Ok(_) | Err(Error::Ended(_))) => return Ok(result?),
            Err(error) => error,
        };
        state.circuits.retire(token, &circuit);
        drop(circuit);
        if let Some(listed) = listed {
            let end = StreamEnd::from(&Failure::Network(error));
            listed.detached(end, state.leaves_unattached()).await;
        }
    }
    let visit = Arc::new(Visit::new(state.clone(), address, requester, progress.clone()));
    let connect = async {
        let build = build_circuit(visit.clone());
        let circuit = state.circuits.find_or_build(token, goal, progress, build).await?;
        progress.reach(Stage::Stream);
        report_sent(&circuit);
        Ok(circuit.connect(begin).await?)
    };
    let outcome = connect.await;
    visit.end(&outcome);
    outcome
}

async fn build_circuit(visit: Arc<Visit>) -> Result<Circuit, Failure> {
    visit.begin();
    let rendezvous::Joined { circuit, verified, .. } = rendezvous::join(&visit).await?;
    tracing::debug!("Reached an onion service over {}.", circuit.describe());
    visit.reach(Stage::Stream);
    if visit.state.spending(visit.requester.party) != Spending::Never {
        earn::start(&visit, &circuit, verified);
    }
    Ok(circuit)
}
