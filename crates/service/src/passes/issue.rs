//! Answers one client's requests for passes, on its rendezvous circuit (`docs/spec/onion-pass.md`,
//! "Issuance").

use std::convert::Infallible;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::{Circuit, Error, TokenTiming};
use tearless_host::{Priority, in_background, lock, now};
use tearless_pass::{Malformed, Reassembly, Refusal, Reply, Request};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::pricing::{Account, Pricing};
use super::{PassEvent, Passes};

/// How long the rest of a request may take once it has begun.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The requests on one circuit that may come to nothing. Each costs us a reply.
const MAX_FRUITLESS: u32 = 16;

#[derive(Debug, thiserror::Error)]
enum End {
    #[error(transparent)]
    Network(#[from] Error),
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("the peer keeps asking for passes that it has not earned")]
    Pestering,
}

/// One open circuit, as the application can reach it.
#[derive(Default)]
pub(super) struct OpenCircuit {
    pub(super) account: Mutex<Account>,
    pub(super) has_grant: Notify,
    has_asked: AtomicBool,
}

/// Lets the application find a circuit by its number, until this is dropped.
struct Registration<'a> {
    passes: &'a Passes,
    number: u32,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        lock(&self.passes.0.circuits).remove(&self.number);
    }
}

impl Passes {
    /// Whether the client on a circuit has asked for passes.
    pub fn has_asked(&self, circuit: u32) -> bool {
        lock(&self.0.circuits).get(&circuit).is_some_and(|open| open.has_asked.load(Relaxed))
    }

    /// Answers the requests on `circuit`, which backends know as `number`. They are refused unless
    /// `is_issuing`. Returns when the circuit has ended, or when the client has misbehaved.
    pub(crate) async fn serve(
        &self,
        is_issuing: &impl Fn() -> bool,
        circuit: &Circuit,
        number: u32,
    ) {
        let open = Arc::new(OpenCircuit::default());
        lock(&self.0.circuits).insert(number, open.clone());
        let _registration = Registration { passes: self, number };
        let Err(end) = self.answer_all(is_issuing, circuit, number, &open).await;
        tracing::trace!("An onion service stops issuing passes on a circuit: {end}.");
    }

    async fn answer_all(
        &self,
        is_issuing: &impl Fn() -> bool,
        circuit: &Circuit,
        number: u32,
        open: &OpenCircuit,
    ) -> Result<Infallible, End> {
        let mut fruitless = 0;
        let mut owes_approval = false;
        loop {
            let first = tokio::select! {
                first = circuit.next_token() => first?,
                () = open.has_grant.notified(), if owes_approval => {
                    let approval = lock(&open.account).approval(&self.config());
                    if approval != (Reply::Approval { granted: 0 }) {
                        circuit.reply_about_passes(approval.encode(), TokenTiming::BehindData)?;
                        owes_approval = false;
                    }
                    continue;
                }
            };
            open.has_asked.store(true, Relaxed);
            let request = timeout(TIMEOUT, rest_of_request(circuit, first)).await;
            let request = request.map_err(|_| Malformed::Unfinished)??;
            let count = request.count() as u32;
            let push = request.push_approval;
            let reply = self.answer(is_issuing, open, request).await;
            owes_approval = push && reply == Reply::Approval { granted: 0 };
            if matches!(reply, Reply::Issued(_)) {
                fruitless = 0;
                self.0.issued.fetch_add(count.into(), Relaxed);
                self.report(PassEvent::Issued { circuit: number, count });
            } else if fruitless == MAX_FRUITLESS {
                return Err(End::Pestering);
            } else {
                fruitless += 1;
            }
            // A request that came with data is answered with data. One that came alone looks like
            // a request to the site, which would be answered at once.
            let timing =
                if circuit.owes_data() { TokenTiming::BehindData } else { TokenTiming::AtOnce };
            circuit.reply_about_passes(reply.encode(), timing)?;
        }
    }

    async fn answer(
        &self,
        is_issuing: &impl Fn() -> bool,
        open: &OpenCircuit,
        request: Request,
    ) -> Reply {
        let shared = self.0.clone();
        let time = self.now();
        if !is_issuing() {
            return Reply::Refused(Refusal::Unavailable);
        }
        if let Err(refusal) = shared.store.check_key(&request, time) {
            return Reply::Refused(refusal);
        }
        let settled = {
            let suggested_effort =
                shared.defences.borrow().pow.map_or(0, |pow| pow.suggested_effort);
            let config = &self.config();
            let demand = &mut *lock(&shared.demand);
            let pricing = Pricing { config, demand, suggested_effort, now: now() };
            lock(&open.account).settle(&request, pricing, &mut rand::rng())
        };
        if let Err(reply) = settled {
            return reply;
        }
        let turn = self.0.evaluating.clone().lock_owned().await;
        let issue = move || {
            let _until_done_even_if_the_circuit_closes = turn;
            shared.store.issue(&request, time)
        };
        let issued = in_background(Priority::Low, issue).await;
        issued.unwrap_or(Err(Refusal::Unavailable)).map_or_else(Reply::Refused, Reply::Issued)
    }
}

async fn rest_of_request(circuit: &Circuit, mut body: Vec<u8>) -> Result<Request, End> {
    let mut parts = Reassembly::default();
    loop {
        if let Some(request) = parts.request(&body)? {
            return Ok(request);
        }
        body = circuit.next_token().await?;
    }
}
