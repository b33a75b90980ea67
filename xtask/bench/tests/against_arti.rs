//! Our ciphers and Arti's run the same circuits, and must agree on every byte and tag.

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tearless_bench::cgo::tor1;
use tearless_cgo::{CELL_LEN, CodePath, KeySize};
use tearless_ciphers::hop::{self, Hop, KEY_STREAM_LEN, KeyStream, RELAY};

const RELAY_EARLY: u8 = 9;
const HOPS: usize = 4;

/// The cell after one step, and the tag if the step gave one.
type Step = (Vec<u8>, Option<Vec<u8>>);

fn step<H: Hop>(cell: &mut H::Cell, tag: Option<H::Tag>) -> Step {
    (H::bytes(cell).to_vec(), tag.map(|tag| tag.as_ref().to_vec()))
}

/// Sends cells to and from random hops of a circuit, and records every layer's work.
fn transcript<H: Hop>(new_hop: impl Fn(&KeyStream) -> H) -> Vec<Step> {
    let mut rng = StdRng::seed_from_u64(1);
    let mut hops: [H; HOPS] = std::array::from_fn(|_| {
        let mut keys = [0; KEY_STREAM_LEN];
        rng.fill_bytes(&mut keys);
        new_hop(&keys)
    });
    let mut steps = Vec::new();
    for _ in 0..400 {
        let cell = &mut Box::new([0; CELL_LEN]).into();
        rng.fill_bytes(H::bytes(cell));
        let command = if rng.random() { RELAY } else { RELAY_EARLY };
        let target = rng.random_range(0..HOPS);
        let forward: bool = rng.random();

        let originate = if forward { H::client_originate } else { H::relay_originate };
        let pass = if forward { H::client_pass } else { H::relay_pass };
        let receive = if forward { H::relay_receive } else { H::client_receive };

        let tag = originate(&mut hops[target], command, cell);
        steps.push(step::<H>(cell, Some(tag)));
        for hop in hops[..target].iter_mut().rev() {
            pass(hop, command, cell);
            steps.push(step::<H>(cell, None));
        }
        for (position, hop) in hops[..=target].iter_mut().enumerate() {
            let tag = receive(hop, command, cell);
            assert_eq!(tag.is_some(), position == target);
            steps.push(step::<H>(cell, tag));
        }
    }
    steps
}

fn assert_every_path_gives(size: KeySize, arti: &[Step]) {
    for path in CodePath::available() {
        let ours = transcript(|keys| hop::our_cgo(path, size, keys));
        assert_eq!(ours.len(), arti.len());
        for (i, (ours, arti)) in ours.iter().zip(arti).enumerate() {
            assert_eq!(ours, arti, "step {i} on the {} path", path.name());
        }
    }
}

#[test]
fn cgo_matches_arti_in_every_role_with_aes_128() {
    assert_every_path_gives(KeySize::Aes128, &transcript(hop::arti_cgo_128));
}

#[test]
fn cgo_matches_arti_in_every_role_with_aes_256() {
    assert_every_path_gives(KeySize::Aes256, &transcript(hop::arti_cgo_256));
}

#[test]
fn tor1_matches_arti_in_every_role() {
    assert!(transcript(tor1::our_tor1) == transcript(hop::arti_tor1));
}
