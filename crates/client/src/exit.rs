//! Streams and name lookups through exits
//! (<https://spec.torproject.org/path-spec/attaching-streams-to-circuits.html>).

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tearless_channel::events::Stage;
use tearless_channel::{Circuit, Error, Failure, Role, Stream};
use tearless_dir::{ExitNeed, Purpose};
use tearless_host::Backoff;
use tearless_proto::relay::{Answer, Begin, EndReason, IpPreference};
use tokio::time::timeout;

use crate::circuit_table::{Goal, Progress};
use crate::isolation::IsolationToken;
use crate::state::State;

/// How long one exit has to answer before the next is tried.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How many exits may refuse before we believe them.
const MAX_REFUSALS: u32 = 3;

pub(crate) async fn connect(
    state: &State,
    token: IsolationToken,
    begin: Begin<'_>,
    progress: &mut Progress,
) -> Result<Stream, Failure> {
    let need = match begin.preference {
        IpPreference::Ipv6Only => ExitNeed::Ipv6(begin.port),
        _ => ExitNeed::Ipv4(begin.port),
    };
    let request = |circuit: Circuit| async move { circuit.connect(begin).await };
    try_exits(state, token, need, progress, request).await
}

/// Looks `name` up, and returns the answer that `choose` picks.
pub(crate) async fn resolve<T>(
    state: &State,
    token: IsolationToken,
    name: &str,
    choose: impl Fn(&[Answer]) -> Option<T>,
) -> Result<T, Failure> {
    const NOT_FOUND: Error = Error::Ended(EndReason::RESOLVE_FAILED);
    let request = |circuit: Circuit| async move {
        let answers = circuit.resolve(name).await?;
        if answers.contains(&Answer::TransientFailure) { Err(NOT_FOUND) } else { Ok(answers) }
    };
    let progress = &mut Progress::new(Stage::Exit);
    let answers = try_exits(state, token, ExitNeed::Lookup, progress, request).await?;
    Ok(choose(&answers).ok_or(NOT_FOUND)?)
}

/// Tries `request` on one circuit after another. The caller sets the overall time limit.
async fn try_exits<T, F: Future<Output = Result<T, Error>>>(
    state: &State,
    token: IsolationToken,
    need: ExitNeed,
    progress: &mut Progress,
    request: impl Fn(Circuit) -> F,
) -> Result<T, Failure> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
    let mut refusals = 0;
    loop {
        let network = state.network.clone();
        let is_first_use = Arc::new(AtomicBool::new(false));
        let has_built = is_first_use.clone();
        let build = async move {
            has_built.store(true, Relaxed);
            Ok(network.circuit_for(Role::Exit, Purpose::Exit(need)).await?)
        };
        *progress = Progress::new(Stage::Exit);
        match state.circuits.find_or_build(token, Goal::Exit(need), progress, build).await {
            Err(failure @ Failure::Network(Error::Path(_))) => return Err(failure),
            Err(failure) => tracing::debug!("An exit circuit failed: {failure}."),
            Ok(circuit) => {
                *progress = Progress::new(Stage::Stream);
                let answer = request(circuit.clone());
                // Path bias counts each circuit's use once, and only for the commonest port. With a
                // rare port, a page could pick the exits whose failures count against our guard.
                let result = if is_first_use.load(Relaxed) && need == ExitNeed::Ipv4(443) {
                    timeout(ANSWER_TIMEOUT, state.network.count_use(&circuit, None, answer)).await
                } else {
                    timeout(ANSWER_TIMEOUT, answer).await
                };
                match result.unwrap_or(Err(Error::Timeout)) {
                    Ok(value) => return Ok(value),
                    Err(error @ Error::Ended(reason)) => {
                        refusals += 1;
                        if refusals == MAX_REFUSALS || !may_be_the_exits_fault(reason) {
                            return Err(error.into());
                        }
                    }
                    Err(error) => tracing::debug!("An exit failed: {error}."),
                }
                state.circuits.retire(token, &circuit);
            }
        }
        backoff.wait().await;
    }
}

fn may_be_the_exits_fault(reason: EndReason) -> bool {
    !matches!(reason, EndReason::CONNECT_REFUSED | EndReason::CONNECTION_RESET | EndReason::DONE)
}
