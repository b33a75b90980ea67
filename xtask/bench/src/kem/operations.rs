//! The paper's Tables 3 and 4: the sizes of each scheme, and the times of its three operations.

use anyhow::{Result, ensure};

use super::schemes::{CLASSICAL, POST_QUANTUM, Scheme};
use super::{ROUNDS, paper, row};
use crate::report::Row;
use crate::samples::Samples;

pub(super) struct Costs {
    pub(super) scheme: Scheme,
    /// The bytes of a public key, a private key and a ciphertext.
    sizes: [usize; 3],
    /// Generating a key, encapsulating and decapsulating.
    times: [Samples; 3],
}

impl Costs {
    pub(super) fn micros(&self) -> [f64; 3] {
        self.times.each_ref().map(Samples::micros)
    }

    fn sample(&mut self) -> Result<()> {
        let [generate, encapsulate, decapsulate] = &mut self.times;
        // Otherwise the first of the schemes that share code pays to cache it for the rest.
        (self.scheme.generate)()?;
        let key = generate.time(1, self.scheme.generate)?;
        // RSA precomputes on a key's first use, which a relay would pay only once.
        key.decapsulate(&key.encapsulate()?.ciphertext)?;
        let sent = encapsulate.time(1, || key.encapsulate())?;
        let received = decapsulate.time(1, || key.decapsulate(&sent.ciphertext))?;
        ensure!(
            received == sent.secret,
            "{} gave its two sides different secrets",
            self.scheme.name
        );
        let [public, private] = key.lengths()?;
        self.sizes = [public, private, sent.ciphertext.len()];
        Ok(())
    }
}

pub(super) fn measure() -> Result<Vec<Costs>> {
    let mut costs: Vec<_> = (CLASSICAL.into_iter().chain(POST_QUANTUM))
        .map(|scheme| Costs { scheme, sizes: [0; 3], times: Default::default() })
        .collect();
    for _ in 0..ROUNDS {
        costs.iter_mut().try_for_each(Costs::sample)?;
    }
    Ok(costs)
}

pub(super) fn size_rows(costs: &[Costs]) -> Vec<Row> {
    let mut rows = Vec::new();
    for Costs { scheme: Scheme { name, .. }, sizes, .. } in costs {
        for (column, part) in ["public-key", "private-key", "ciphertext"].iter().enumerate() {
            let peer = paper::sizes(name).map(|sizes| sizes[column]);
            rows.push(row(format!("table-3/{name}/{part}"), sizes[column] as f64, peer, "bytes"));
        }
    }
    rows
}

pub(super) fn time_rows(costs: &[Costs]) -> Vec<Row> {
    let mut rows = Vec::new();
    for Costs { scheme: Scheme { name, .. }, times, .. } in costs {
        for (column, step) in ["generate", "encapsulate", "decapsulate"].iter().enumerate() {
            let peer = paper::times(name).map(|times| times[column]);
            rows.push(row(format!("table-4/{name}/{step}"), times[column].micros(), peer, "µs"));
        }
    }
    rows
}
