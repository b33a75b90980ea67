//! The CPU time of making one hop, for both ends together, with our upgrade and without.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use tearless_host::key_rng;
use tearless_proto::circuit::{Circuit, Event, RelayHop};
use tearless_proto::handshake::{OnionKeys, answer_create};
use tearless_proto::{
    Capabilities, KemSecret, LinkSpecifiers, RelayIdentity, Target, X25519Secret,
};

use crate::report::{Row, Samples};

const HOPS_A_ROUND: usize = 20;

/// One kind of hop.
struct Case {
    target: Target,
    /// The cells that it takes beyond CREATE2 and CREATED2, which show that the right kind was made.
    extra_cells: usize,
    samples: Samples,
}

/// The upgraded hops, each beside the classical one.
pub(super) fn rows(rounds: usize) -> Result<Vec<Row>> {
    let ntor = [X25519Secret::generate(&mut key_rng())];
    let kem = [Arc::new(KemSecret::generate())];
    let identity = RelayIdentity { rsa: [1; 20], ed25519: Some([2; 32]) };
    let upgraded = Target {
        specifiers: LinkSpecifiers::new(&[([127, 0, 0, 1], 1).into()], identity),
        onion_key: Some(*ntor[0].public()),
        kem_key: None,
        capabilities: Capabilities::ALL,
    };
    let capabilities = Capabilities { post_quantum: false, ..Capabilities::ALL };
    let case = |target, extra_cells| Case { target, extra_cells, samples: Samples::default() };
    let mut cases = [
        case(Target { capabilities, ..upgraded.clone() }, 0),
        case(upgraded.clone(), 6),
        case(Target { kem_key: Some(kem[0].public().clone()), ..upgraded }, 8),
    ];
    for _ in 0..rounds {
        for Case { target, extra_cells, samples } in &mut cases {
            let hop = |_| {
                ensure!(make_hop(target, OnionKeys { ntor: &ntor, kem: &kem })? == *extra_cells);
                Ok(())
            };
            samples.time(HOPS_A_ROUND, || (0..HOPS_A_ROUND).try_for_each(hop))?;
        }
    }
    let [classical, upgraded, strict] = cases.map(|case| case.samples.micros());
    Ok(vec![
        Row::new("hop-cpu/upgraded", upgraded, classical, "µs/hop"),
        Row::new("hop-cpu/strict", strict, classical, "µs/hop"),
    ])
}

/// Runs until both ends have their final keys, and returns the cells beyond CREATE2 and CREATED2.
fn make_hop(target: &Target, keys: OnionKeys<'_>) -> Result<usize> {
    let now = Instant::now();
    let params = Arc::default();
    let rng = &mut rand::rng();
    let mut client = Circuit::new(Arc::clone(&params));
    let create = client.create(target, &mut key_rng())?;
    let (agreement, mut created) =
        answer_create(&create, target.identity(), keys, &params, &mut key_rng())?;
    let mut relay = RelayHop::new(&agreement, params);
    client.receive(&mut created, now)?;
    let mut key = relay.greeting(rng);
    key.iter_mut().try_for_each(|cell| client.receive(cell, now))?;
    let mut ciphertext: Vec<_> = std::iter::from_fn(|| client.poll_transmit(now, rng)).collect();
    ciphertext.chunks_mut(1).try_for_each(|cell| relay.receive(cell, now).map(drop))?;
    ensure!(
        client.poll_event() == Some(Event::HopAdded) && client.binding() == Some(relay.binding())
    );
    Ok(key.len() + ciphertext.len())
}
