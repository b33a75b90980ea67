//! What redeeming a pass costs a service, in time and in the memory of its record of spent passes.

use std::collections::HashSet;
use std::fs;
use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use tearless_pass::{DEFAULT_BATCH, EXTENSION_LEN, Fingerprint, Key, MAX_BATCH, Pass, Rejection};
use voprf::{Ristretto255, VoprfServer};

use super::issuing::{Issuing, Service};
use crate::report::{Row, Samples, cpu_micros};

pub(super) const ROUNDS: usize = 101;
/// The passes that a round spends.
const CHECKED: usize = DEFAULT_BATCH / 2;
/// The different spent passes that a round shows again.
const REPLAYED: usize = 10 * MAX_BATCH;
/// The header, the client's key, and the ciphertext of an INTRODUCE1 that carries a pass.
const COVERED: &[&[u8]] = &[&[1; 55], &[2; 32], &[3; 296]];
/// The length of a token's input to the VOPRF.
const INPUT_LEN: usize = 86;
/// With those that the other rows spend, this makes ten million.
const SPENT: usize = 10_000_000 - ROUNDS * CHECKED - REPLAYED;
/// Reading the clock costs more than an insertion, so up to this many are timed together.
const STEP: usize = 10;

type Extension = [u8; EXTENSION_LEN];

/// Returns passes that have been spent once.
pub(super) fn spend_for_replay(service: &Service) -> Result<Vec<Extension>> {
    let mut spent = Vec::new();
    while spent.len() < REPLAYED {
        let passes = Issuing::new(MAX_BATCH).sample(service)?;
        spent.extend(passes.into_iter().map(|pass| pass.present(COVERED)));
    }
    spent.iter().try_for_each(|extension| redeem(service, extension, COVERED))?;
    Ok(spent)
}

fn redeem(service: &Service, extension: &[u8], covered: &[&[u8]]) -> Result<(), Rejection> {
    service.ring.record(service.ring.screen(extension, service.now)?.verify(covered)?).map(drop)
}

/// The cost per pass of each way through redemption, and of the bare evaluation.
#[derive(Default)]
pub(super) struct Redeeming {
    pub(super) present: Samples,
    pub(super) verify: Samples,
    pub(super) check: Samples,
    pub(super) forged: Samples,
    pub(super) spent: Samples,
    pub(super) evaluate: Samples,
}

impl Redeeming {
    /// The checks keep a row from measuring the wrong branch.
    pub(super) fn sample(
        &mut self,
        service: &Service,
        bare: &VoprfServer<Ristretto255>,
        passes: Vec<Pass>,
        replayed: &[Extension],
    ) -> Result<()> {
        let count = passes.len();
        let present = || passes.into_iter().map(|pass| pass.present(COVERED)).collect();
        let extensions: Vec<_> = self.present.time(count, present);
        let all_give = |extensions: &[Extension], covered, verdict| {
            extensions.iter().all(|extension| redeem(service, extension, covered) == verdict)
        };
        // The spent set has not seen these, so its entries for them are not in the CPU's cache.
        let (genuine, others) = extensions.split_at(CHECKED);
        ensure!(self.check.time(CHECKED, || all_give(genuine, COVERED, Ok(()))));
        let count = others.len();
        let another_request = [COVERED[0], &[9; 32], COVERED[2]];
        ensure!(self.forged.time(count, || all_give(
            others,
            &another_request,
            Err(Rejection::Forged)
        )));
        let claims = others.iter().map(|extension| service.ring.screen(extension, service.now));
        let mut claims = claims.collect::<Result<Vec<_>, _>>()?.into_iter();
        ensure!(self.verify.time(count, || claims.all(|claim| claim.verify(COVERED).is_ok())));

        let inputs: Vec<[u8; INPUT_LEN]> = (0..count).map(|_| rand::rng().random()).collect();
        let evaluate = || inputs.iter().all(|input| black_box(bare.evaluate(input)).is_ok());
        ensure!(self.evaluate.time(count, evaluate));

        // An attacker replays so many different passes that none is in the cache.
        flush_caches();
        ensure!(self.spent.time(REPLAYED, || all_give(replayed, COVERED, Err(Rejection::Spent))));
        Ok(())
    }
}

/// Fills the key's spent set with random passes, and a plain hash set with as many nonces.
pub(super) fn fill_spent_set(key: &Key) -> Result<[Row; 2]> {
    let rng = &mut rand::rng();
    let (our_bytes, our_pause) = grow(|| key.restore_spent(Fingerprint(rng.random())))?;
    let mut plain = HashSet::<[u8; 32]>::new();
    let (peer_bytes, peer_pause) = grow(|| _ = plain.insert(rng.random()))?;
    ensure!(plain.len() == SPENT);
    Ok([
        Row::new("spent-memory", our_bytes, peer_bytes, "peak bytes/pass"),
        Row::new("spent-pause", our_pause, peer_pause, "µs"),
    ])
}

/// Returns the rise of the process's peak memory per insertion, and the longest step.
fn grow(mut insert: impl FnMut()) -> Result<(f64, f64)> {
    let before = status_bytes("VmRSS:")?;
    let mut longest = 0.0;
    for done in (0..SPENT).step_by(STEP) {
        let step = done..SPENT.min(done + STEP);
        longest = cpu_micros(|| step.for_each(|_| insert())).1.max(longest);
    }
    Ok(((status_bytes("VmHWM:")? - before) / SPENT as f64, longest))
}

fn status_bytes(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status").context("this benchmark needs Linux")?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(1024.0 * value.with_context(|| format!("no {field}"))?.trim().parse::<f64>()?)
}

/// Writes more memory than the processor's caches hold.
fn flush_caches() {
    let mut lines = vec![[0u8; 64]; 1 << 20];
    lines.iter_mut().for_each(|line| line[0] = 1);
    black_box(lines);
}
