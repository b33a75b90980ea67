//! The fuzzing harness and the property tests for the request on the status socket.

use std::cell::RefCell;

use futures::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;
use tearless_onion::HsId;
use tokio::io::AsyncReadExt;

use super::take_request;

/// Visitors are disconnected for a whole request and for nothing else.
pub(crate) const REQUEST: Harness = Harness {
    check: |input| {
        let identity = input.0.strip_prefix(b"disconnect ").and_then(<[u8]>::first_chunk::<32>);
        let outcome = exchange(input.0, input.0.len() / 2, Some(3));
        assert!(outcome.disconnected == Vec::from_iter(identity.map(|&it| HsId::from(it))));
        assert_eq!(outcome.answer, if identity.is_some() { "ended 3\n" } else { "" });
    },
    seeds: || {
        vec![
            request([7; 32]),
            b"disconnect \n".to_vec(),
            b"drain for: 0000".to_vec(),
            b"GET / HTTP/1.1\r\n".to_vec(),
        ]
    },
};

struct Outcome {
    disconnected: Vec<HsId>,
    answer: String,
}

fn request(identity: [u8; 32]) -> Vec<u8> {
    [&b"disconnect "[..], &identity].concat()
}

/// Sends `input` in two pieces to a daemon whose service, if it has one, has this many `circuits`.
fn exchange(input: &[u8], split: usize, circuits: Option<usize>) -> Outcome {
    let (first, second) = input.split_at(split);
    let mut stream = tokio::io::join(first.chain(second), Vec::new());
    let disconnected = RefCell::new(Vec::new());
    let disconnect = |address| {
        disconnected.borrow_mut().push(address);
        circuits
    };
    let serve = async { take_request(stream.read_u8().await?, &mut stream, disconnect).await };
    let _may_be_cut_short = serve.now_or_never().expect("memory never blocks");
    let answer = String::from_utf8(stream.into_inner().1).unwrap();
    Outcome { disconnected: disconnected.into_inner(), answer }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn one_request_is_taken_however_it_is_split_and_whatever_follows(
        identity: [u8; 32],
        circuits: Option<usize>,
        split: Index,
        more in prop_oneof![Just(request([1; 32])), vec(any::<u8>(), 0..50)],
    ) {
        let input = [request(identity), more].concat();
        let outcome = exchange(&input, split.index(input.len()), circuits);
        prop_assert!(outcome.disconnected == [HsId::from(identity)]);
        let expected = circuits.map_or("unknown\n".into(), |count| format!("ended {count}\n"));
        prop_assert_eq!(outcome.answer, expected);
    }

    #[test]
    fn a_request_that_is_cut_short_or_misspelt_disconnects_nobody(
        identity: [u8; 32],
        at: Index,
        flip in 1..=u8::MAX,
    ) {
        let whole = request(identity);
        let mut misspelt = whole.clone();
        misspelt[at.index("disconnect ".len())] ^= flip;
        for input in [&whole[..at.index(whole.len())], &misspelt] {
            let outcome = exchange(input, 0, Some(1));
            prop_assert!(outcome.disconnected.is_empty() && outcome.answer.is_empty());
        }
    }
}
