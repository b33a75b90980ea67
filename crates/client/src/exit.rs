//! Streams and name lookups through exits
//! (<https://spec.torproject.org/path-spec/attaching-streams-to-circuits.html>).

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tearless_channel::events::{Stage, StreamEnd};
use tearless_channel::{Circuit, Error, Failure, Role, Stream};
use tearless_dir::{ExitNeed, Purpose};
use tearless_host::Backoff;
use tearless_proto::relay::{Answer, Begin, EndReason, IpPreference};
use tokio::time::timeout;

use crate::circuit_table::{Goal, Progress};
use crate::isolation::IsolationToken;
use crate::state::State;
use crate::streams::Listed;

/// How long one exit has to answer before the next is tried.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How many exits may refuse before we believe them.
const MAX_REFUSALS: u32 = 3;

/// What decides which circuits a request is sent on.
pub(crate) struct Route<'a> {
    pub(crate) state: &'a State,
    pub(crate) token: IsolationToken,
    pub(crate) listed: &'a Listed,
    /// The circuit that a controller wants tried first.
    pub(crate) chosen: Option<Circuit>,
}

pub(crate) async fn connect(
    route: Route<'_>,
    begin: Begin<'_>,
    progress: &mut Progress,
) -> Result<Stream, Failure> {
    let need = match begin.preference {
        IpPreference::Ipv6Only => ExitNeed::Ipv6(begin.port),
        _ => ExitNeed::Ipv4(begin.port),
    };
    let request = |circuit: Circuit| async move { circuit.connect(begin).await };
    try_exits(route, need, progress, request).await
}

/// Looks `name` up.
pub(crate) async fn resolve(route: Route<'_>, name: &str) -> Result<Vec<Answer>, Failure> {
    const FAILED: Error = Error::Ended(EndReason::RESOLVE_FAILED);
    let request = |circuit: Circuit| async move {
        let answers = circuit.resolve(name).await?;
        if answers.contains(&Answer::TransientFailure) { Err(FAILED) } else { Ok(answers) }
    };
    try_exits(route, ExitNeed::Lookup, &mut Progress::new(Stage::Exit), request).await
}

/// Tries `request` on one circuit after another. The caller sets the overall time limit.
async fn try_exits<T, F: Future<Output = Result<T, Error>>>(
    Route { state, token, listed, mut chosen }: Route<'_>,
    need: ExitNeed,
    progress: &mut Progress,
    request: impl Fn(Circuit) -> F,
) -> Result<T, Failure> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    loop {
        let network = state.network.clone();
        let is_first_use = Arc::new(AtomicBool::new(false));
        let has_built = is_first_use.clone();
        let build = async move {
            has_built.store(true, Relaxed);
            Ok(network.circuit_for(Role::Exit, Purpose::Exit(need)).await?)
        };
        *progress = Progress::new(Stage::Exit);
        let circuit = match chosen.take() {
            Some(circuit) => Ok(circuit),
            None => state.circuits.find_or_build(token, Goal::Exit(need), progress, build).await,
        };
        match circuit {
            Err(failure @ Failure::Network(Error::Path(_))) => return Err(failure),
            Err(failure) => tracing::debug!("An exit circuit failed: {failure}."),
            Ok(circuit) => {
                *progress = Progress::new(Stage::Stream);
                listed.sent(&circuit);
                let answer = request(circuit.clone());
                // Path bias counts each circuit's use once, and only for the commonest port. With a
                // rare port, a page could pick the exits whose failures count against our guard.
                let result = if is_first_use.load(Relaxed) && need == ExitNeed::Ipv4(443) {
                    timeout(ANSWER_TIMEOUT, state.network.count_use(&circuit, None, answer)).await
                } else {
                    timeout(ANSWER_TIMEOUT, answer).await
                };
                let error = match result.unwrap_or(Err(Error::Timeout)) {
                    Ok(value) => return Ok(value),
                    Err(error) => error,
                };
                if let Error::Ended(reason) = error
                    && (listed.count_refusal() >= MAX_REFUSALS || !may_be_the_exits_fault(reason))
                {
                    return Err(error.into());
                }
                tracing::debug!("An exit failed: {error}.");
                state.circuits.retire(token, &circuit);
                drop(circuit);
                let end = StreamEnd::from(&Failure::Network(error));
                listed.detached(end, state.leaves_unattached()).await;
            }
        }
        backoff.wait().await;
    }
}

fn may_be_the_exits_fault(reason: EndReason) -> bool {
    !matches!(reason, EndReason::CONNECT_REFUSED | EndReason::CONNECTION_RESET | EndReason::DONE)
}
