//! Earns passes in the background, on a circuit that is open anyway (`docs/spec/onion-pass.md`;
//! section III-D of the Onion Pass paper).

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::{Circuit, Error, TokenTiming};
use tearless_host::{Priority, in_background, key_rng};
use tearless_pass::{
    BadBatch, BadKeys, Batch, MAX_BATCH, Malformed, PublishedKeys, Reassembly, Refusal, Reply,
    Request,
};
use tearless_proto::onion::{MAX_EFFORT, Puzzle};
use tokio::time::{sleep, timeout};
use tor_hscrypto::pk::HsId;

use super::visit::Visit;
use crate::identity::Requester;
use crate::identity::descriptors::Verified;
use crate::identity::purses::Purse;
use crate::state::State;
use crate::wallet::service_id;

/// The most effort for one batch. It buys a pass even while the highest effort is suggested.
const MAX_PRICE: u32 = MAX_EFFORT + MAX_EFFORT / 2;
/// How many enquiries one circuit makes, whatever the service answers.
const MAX_ROUNDS: usize = 8;
/// How often a wait for the application's approval checks that the circuit is still in use.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error(transparent)]
    Network(#[from] Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    BadKeys(#[from] BadKeys),
    #[error(transparent)]
    BadBatch(#[from] BadBatch),
    #[error("the site granted none")]
    NotGranted,
    #[error("a new identity has begun")]
    NewIdentity,
    #[error("{0}")]
    Other(&'static str),
}

const NO_THREAD: Stop = Stop::Other("no thread could be started");

/// Tops up the visitor's purse over `circuit`, if the service in `verified` has passes and the purse is
/// short of them.
pub(super) fn start(visit: &Visit, circuit: &Circuit, verified: Arc<Verified>) {
    let keys = verified.descriptor.defences.pass_keys.clone();
    if keys.is_empty() {
        return;
    }
    let state = visit.state.clone();
    let requester = visit.requester.clone();
    let address = visit.address;
    let circuit = circuit.clone();
    visit.state.network.tasks().spawn(async move {
        let earn = async {
            let purse = requester.purse(address, state.network.now()).await;
            let purse = purse.ok_or(Stop::NewIdentity)?;
            let earner =
                Earner { state: &state, requester: &requester, address, purse, circuit: &circuit };
            earner.top_up(keys).await
        };
        let outcome = tokio::select! {
            biased;
            () = requester.identity.ended() => Err(Stop::NewIdentity),
            outcome = earn => outcome,
            error = circuit.closed() => Err(error.into()),
        };
        // A reply that is still owed must not cost the streams their circuit.
        if !matches!(outcome, Err(Stop::NotGranted | Stop::NewIdentity | Stop::Network(_))) {
            circuit.stop_taking_tokens();
        }
        match outcome {
            Ok(()) => {}
            Err(Stop::BadBatch(error)) => tracing::debug!("Discarded a batch of passes: {error}."),
            Err(stop) => {
                tracing::debug!("Earning no more passes on this circuit: {stop}.");
                if matches!(stop, Stop::Malformed(_)) {
                    circuit.close();
                }
            }
        }
    });
}

/// The work that a service asks for one batch.
struct Price {
    quote: [u8; 32],
    effort: u32,
}

struct Earner<'a> {
    state: &'a State,
    requester: &'a Requester,
    address: HsId,
    purse: Arc<Purse>,
    circuit: &'a Circuit,
}

impl Earner<'_> {
    async fn top_up(&self, mut keys: PublishedKeys) -> Result<(), Stop> {
        let network = &self.state.network;
        let mut count = self.state.config().passes.batch;
        for _ in 0..MAX_ROUNDS {
            if self.purse.wanted(keys.clone(), network.now()).await? == 0 {
                break;
            }
            let mut enquiry = Request::enquiry(keys.current(network.now())?.id(), count);
            enquiry.push_approval = true;
            let mut terms = self.ask(enquiry).await?;
            if terms == (Reply::Approval { granted: 0 }) {
                terms = self.approval().await?;
            }
            match terms {
                Reply::Approval { granted } => {
                    self.collect(&keys, MAX_BATCH.min(granted.into()), None).await?;
                }
                Reply::Price { effort, quote } if effort <= MAX_PRICE => {
                    let Ok(_working) = self.purse.working.try_lock() else { break };
                    // Another circuit may have filled the purse while our enquiry waited for data.
                    if self.purse.wanted(keys.clone(), network.now()).await? == 0 {
                        break;
                    }
                    self.collect(&keys, count, Some(Price { quote, effort })).await?;
                }
                Reply::Price { effort, .. } => {
                    count = count * MAX_PRICE as usize / effort as usize;
                    if count == 0 {
                        return Err(Stop::Other("even one pass would take too much work"));
                    }
                }
                Reply::Refused(Refusal::CircuitCap) if count > 1 => count /= 2,
                Reply::Refused(Refusal::OldKey) => keys = self.newer_keys().await?,
                Reply::Refused(refusal) => return Err(refusal.into()),
                Reply::Issued(_) => return Err(Malformed::Contents.into()),
            }
        }
        Ok(())
    }

    /// Only a descriptor can tell us a key. One sent on this circuit could be for us alone.
    ///
    /// The service chooses when we fetch it. So it stays out of the cache, where other isolations
    /// would wait for it, and then show by using it that they belong to the same client.
    async fn newer_keys(&self) -> Result<PublishedKeys, Stop> {
        sleep(crate::identity::descriptors::FRESH_AFTER_FAILURE).await;
        let mut record = self.requester.identity.descriptors.blank_record(self.address);
        let verified = record.descriptor(&self.state.network, self.address, false).await;
        Ok(verified.map_err(|_| Refusal::OldKey)?.descriptor.defences.pass_keys.clone())
    }

    /// Gets one batch, which the site has approved unless it has a `price`. If the terms have
    /// changed meanwhile, the next round learns the new ones.
    async fn collect(
        &self,
        keys: &PublishedKeys,
        count: usize,
        price: Option<Price>,
    ) -> Result<(), Stop> {
        let service = service_id(self.address);
        let keys = keys.clone();
        let now = self.state.network.now();
        let blind = move || Batch::new(service, &keys, count, now, &mut key_rng());
        let batch = in_background(Priority::Lowest, blind).await.ok_or(NO_THREAD)??;
        let mut request = batch.request();
        if let Some(Price { quote, effort }) = price {
            let solver = self.requester.background_solver();
            let puzzle = Puzzle::for_passes(quote, request.digest(), effort);
            let work = solver.solve(puzzle, self.state.config().compiles_puzzles);
            let work = work.await.ok_or(Stop::Other("the work took too long"))?;
            request = request.with_answer(work.to_bytes());
        }
        let evaluations = match self.ask(request).await? {
            Reply::Issued(evaluations) => evaluations,
            Reply::Refused(refusal) if refusal != Refusal::OldKey => return Err(refusal.into()),
            _ => return Ok(()),
        };
        let unblind = in_background(Priority::Lowest, move || batch.finish(&evaluations));
        let earned = unblind.await.ok_or(NO_THREAD)??;
        if !self.purse.deposit(earned, self.state.network.now()).await {
            return Err(Stop::Other("the wallet cannot be written"));
        }
        let tally = &self.requester.identity.tally;
        tally.count(self.address, |counts| counts.passes_earned += count as u64);
        tracing::debug!("Earned {count} passes.");
        Ok(())
    }

    async fn ask(&self, request: Request) -> Result<Reply, Stop> {
        self.circuit.request_passes(request.encode(), TokenTiming::BehindData)?;
        let reply = async { self.rest_of_reply(self.circuit.next_token().await?).await };
        let limit = self.state.network.timeouts().configured() + 2 * TokenTiming::LONGEST_WAIT;
        timeout(limit, reply).await.map_err(Error::from)?
    }

    /// Waits for the application to grant passes, for as long as the circuit takes new streams.
    async fn approval(&self) -> Result<Reply, Stop> {
        while self.state.circuits.all().contains(self.circuit) {
            if let Ok(first) = timeout(CHECK_INTERVAL, self.circuit.next_token()).await {
                let reply = timeout(CHECK_INTERVAL, self.rest_of_reply(first?)).await;
                return reply.map_err(|_| Malformed::Unfinished)?;
            }
        }
        Err(Stop::NotGranted)
    }

    async fn rest_of_reply(&self, mut body: Vec<u8>) -> Result<Reply, Stop> {
        let mut parts = Reassembly::default();
        loop {
            if let Some(reply) = parts.reply(&body)? {
                return Ok(reply);
            }
            body = self.circuit.next_token().await?;
        }
    }
}
