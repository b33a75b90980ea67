//! Buys many passes from the lab's service, which gives them away.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use tearless_channel::{Circuit, TokenTiming};
use tearless_host::key_rng;
use tearless_pass::{Batch, MAX_BATCH, Pass, PublishedKeys, Reassembly, Reply, Request, ServiceId};
use tearless_proto::onion::Puzzle;
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::Visitor;

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn buy(
    visitor: &Visitor,
    address: &str,
    keys: &PublishedKeys,
    count: usize,
) -> Result<Vec<Pass>> {
    let _open = visitor.socks.connect_within(TIMEOUT, address, 80)?;
    let circuit = visitor.circuit()?;
    let service = ServiceId(*address.parse::<HsId>()?.as_ref());
    let ask = |request| visitor.block_on(async { timeout(TIMEOUT, ask(&circuit, request)).await? });
    let mut passes = Vec::new();
    let solver = &mut tearless_equix::Solver::new();
    while passes.len() < count {
        let size = MAX_BATCH.min(count - passes.len());
        let batch = Batch::new(service, keys, size, SystemTime::now(), &mut key_rng())?;
        let request = batch.request();
        let Reply::Price { effort, quote } = ask(Request::enquiry(request.key(), size))? else {
            bail!("the service named no price for passes");
        };
        let puzzle = Puzzle::for_passes(quote, request.digest(), effort);
        let work = (0..).find_map(|nonce| puzzle.attempt(solver, nonce));
        match ask(request.with_answer(work.map(|work| work.to_bytes()).unwrap_or_default()))? {
            Reply::Issued(evaluations) => passes.extend(batch.finish(&evaluations)?.passes),
            other => bail!("the service answered {other:?} after {} passes", passes.len()),
        }
    }
    Ok(passes)
}

async fn ask(circuit: &Circuit, request: Request) -> Result<Reply> {
    circuit.request_passes(request.encode(), TokenTiming::AtOnce)?;
    let mut parts = Reassembly::default();
    loop {
        if let Some(reply) = parts.reply(&circuit.next_token().await?)? {
            return Ok(reply);
        }
    }
}
