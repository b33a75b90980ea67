//! The paper's Table 5: a message sent through three layers of each protocol.

use std::array;

use anyhow::{Result, ensure};

use super::onion::{self, Node};
use super::paper;
use super::schemes::{KeyPair, POST_QUANTUM, RSA_2048, Scheme};
use crate::report::{Row, Samples};

const HOPS: usize = 3;
const MESSAGE_LEN: usize = 32;
/// The paper divides by a whole cell, and leaves no room for its header.
const CELL_LEN: usize = 512;

/// One scheme's key for each hop.
type Keys = Vec<Box<dyn KeyPair>>;

pub(super) fn rows(rounds: usize) -> Result<Vec<Row>> {
    let keys = |scheme: &Scheme| (0..HOPS).map(|_| (scheme.generate)()).collect::<Result<Keys>>();
    let classical = keys(&RSA_2048)?;
    let quantum = POST_QUANTUM.iter().map(keys).collect::<Result<Vec<_>>>()?;

    let schemes = || POST_QUANTUM.iter().zip(&quantum);
    let mut circuits = vec![Circuit::new("SO", &RSA_2048, &[&classical])];
    circuits.extend(schemes().map(|(scheme, keys)| Circuit::new("QSO", scheme, &[keys])));
    circuits
        .extend(schemes().map(|(scheme, keys)| Circuit::new("HSO", scheme, &[&classical, keys])));
    for _ in 0..rounds {
        circuits.iter_mut().try_for_each(Circuit::sample)?;
    }
    Ok(circuits.iter().flat_map(Circuit::rows).collect())
}

#[derive(Default)]
struct Circuit<'a> {
    name: String,
    path: [Node<'a>; HOPS],
    wrap: Samples,
    remove: Samples,
    total: Samples,
    bytes: usize,
}

impl<'a> Circuit<'a> {
    fn new(protocol: &str, scheme: &Scheme, keys: &[&'a Keys]) -> Self {
        let path = array::from_fn(|hop| keys.iter().map(|keys| &*keys[hop]).collect());
        Self { name: format!("{protocol}/{}", scheme.name), path, ..Self::default() }
    }

    fn sample(&mut self) -> Result<()> {
        let message: [u8; MESSAGE_LEN] = rand::random();
        // One layer, untimed, brings the code back into the caches.
        onion::remove_layer(&self.path[0], &onion::wrap(&self.path[..1], &message)?)?;
        let delivered = self.total.time(1, || {
            let wrapped = self.wrap.time(1, || onion::wrap(&self.path, &message))?;
            self.bytes = wrapped.len();
            self.remove.time(HOPS, || {
                self.path.iter().try_fold(wrapped, |rest, node| onion::remove_layer(node, &rest))
            })
        })?;
        ensure!(delivered == message, "{} delivered another message", self.name);
        Ok(())
    }

    fn rows(&self) -> [Row; 5] {
        let columns = [
            ("wrap", self.wrap.micros(), "µs"),
            ("remove-layer", self.remove.micros(), "µs"),
            ("total", self.total.micros(), "µs"),
            ("size", self.bytes as f64, "bytes"),
            ("cells", self.bytes.div_ceil(CELL_LEN) as f64, "cells"),
        ];
        array::from_fn(|column| {
            let (what, ours, unit) = columns[column];
            let peer = paper::circuit(&self.name).map(|figures| figures[column]);
            Row::new(format!("table-5/{}/{what}", self.name), ours, peer, unit)
        })
    }
}
