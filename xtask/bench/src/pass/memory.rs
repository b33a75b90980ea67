//! The memory and the pauses of ten million spent passes, beside those of a plain hash set of nonces.

use std::collections::HashSet;
use std::fs;
use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use rand::RngExt;
use tearless_pass::{Fingerprint, Key};

use super::{CHECKED, REPLAYED, ROUNDS, row};
use crate::report::Row;
use crate::samples::cpu_micros;

/// With those that the other rows spend, this makes ten million.
const SPENT: usize = 10_000_000 - ROUNDS * CHECKED - REPLAYED;
/// Reading the clock costs more than an insertion, so up to this many are timed together.
const STEP: usize = 10;

/// Fills the key's spent set with random passes.
pub(super) fn fill(key: &Key) -> Result<[Row; 2]> {
    let rng = &mut rand::rng();
    let (our_bytes, our_pause) = grow(|| key.restore_spent(Fingerprint(rng.random())))?;
    let mut plain = HashSet::<[u8; 32]>::new();
    let (peer_bytes, peer_pause) = grow(|| _ = plain.insert(rng.random()))?;
    ensure!(plain.len() == SPENT);
    Ok([
        row("spent-memory", our_bytes, peer_bytes, "peak bytes/pass"),
        row("spent-pause", our_pause, peer_pause, "µs"),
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
pub(super) fn flush_caches() {
    let mut lines = vec![[0u8; 64]; 1 << 20];
    lines.iter_mut().for_each(|line| line[0] = 1);
    black_box(lines);
}
