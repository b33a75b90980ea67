//! Streams and name lookups through exits (path-spec, section 3).

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tearless_channel::{Circuit, Error, Role, Stream};
use tearless_dir::{ExitNeed, Purpose};
use tearless_host::Backoff;
use tearless_proto::relay::{Answer, Begin, EndReason, IpPreference};
use tokio::time::timeout;

use crate::Client;
use crate::circuits::Goal;
use crate::failure::Failure;
use crate::isolation::Token;

/// How long one exit has to answer before the next is tried.
const PATIENCE: Duration = Duration::from_secs(15);
/// How many exits may refuse before we believe them.
const MAX_REFUSALS: u32 = 3;

impl Client {
    pub(crate) async fn connect_through_exit(
        &self,
        token: Token,
        begin: Begin<'_>,
    ) -> Result<Stream, Failure> {
        let need = match begin.preference {
            IpPreference::Ipv6Only => ExitNeed::Ipv6(begin.port),
            _ => ExitNeed::Ipv4(begin.port),
        };
        self.try_exits(token, need, |circuit| async move { circuit.connect(begin).await }).await
    }

    /// The first answer for `name` that `accept` takes.
    pub(crate) async fn resolve<T>(
        &self,
        token: Token,
        name: &str,
        accept: impl Fn(&[Answer]) -> Option<T>,
    ) -> Result<T, Failure> {
        let not_found = Error::Ended(EndReason::RESOLVE_FAILED);
        let ask = |circuit: Circuit| async move {
            let answers = circuit.resolve(name).await?;
            match answers.contains(&Answer::TransientFailure) {
                true => Err(Error::Ended(EndReason::RESOLVE_FAILED)),
                false => Ok(answers),
            }
        };
        Ok(accept(&self.try_exits(token, ExitNeed::Lookup, ask).await?).ok_or(not_found)?)
    }

    /// Tries `request` on one circuit after another. The caller sets the overall time limit.
    async fn try_exits<T, F: Future<Output = Result<T, Error>>>(
        &self,
        token: Token,
        need: ExitNeed,
        request: impl Fn(Circuit) -> F,
    ) -> Result<T, Failure> {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut refusals = 0;
        loop {
            let network = self.0.network.clone();
            let is_first_use = Arc::new(AtomicBool::new(false));
            let has_built = is_first_use.clone();
            let build = async move {
                has_built.store(true, Relaxed);
                Ok(network.circuit_for(Role::Exit, Purpose::Exit(need)).await?)
            };
            match self.0.circuits.find_or_build(token, Goal::Exit(need), build).await {
                Err(failure @ Failure::Network(Error::Path(_))) => return Err(failure),
                Err(failure) => tracing::debug!("An exit circuit failed: {failure}."),
                Ok(circuit) => {
                    let answer = request(circuit.clone());
                    // Each circuit counts once. With a rare port, a page could pick its own exits.
                    let result = if is_first_use.load(Relaxed) && need == ExitNeed::Ipv4(443) {
                        timeout(PATIENCE, self.0.network.count_use(&circuit, None, answer)).await
                    } else {
                        timeout(PATIENCE, answer).await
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
                    self.0.circuits.retire(token, &circuit);
                }
            }
            backoff.wait().await;
        }
    }
}

fn may_be_the_exits_fault(reason: EndReason) -> bool {
    !matches!(reason, EndReason::CONNECT_REFUSED | EndReason::CONNECTION_RESET | EndReason::DONE)
}
