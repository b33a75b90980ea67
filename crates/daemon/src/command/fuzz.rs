//! The fuzzing harness and the property tests for both ends of the command socket.

use futures::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;
use tokio::io::AsyncReadExt;

use super::client::read_answer;
use super::{Envelope, FORMAT, HostedService, Request, answer};

/// Whatever is obeyed is answered, and no answer puts a control character on a terminal.
pub(crate) const REQUEST: Harness = Harness {
    check: |input| {
        let (obeyed, answer) = exchange(input.0, input.0.len() / 2);
        assert_eq!(read_answer::<usize>(&mut &answer[..]).ok(), obeyed.map(|_| 3));
        if let Err(error) = read_answer::<Vec<HostedService>>(&mut &input.0[..]) {
            assert!(!error.to_string().contains(['\n', '\x1b']));
        }
    },
    seeds: || {
        vec![
            line(FORMAT, Request::Disconnect { service: [7; 32] }),
            line(FORMAT, Request::Drain { seconds: 1 }),
            line(FORMAT + 1, Request::Setup),
            b"{\"Err\":\"a\\u001b\\n\"}\n".to_vec(),
            b"GET / HTTP/1.1\r\n".to_vec(),
        ]
    },
};

fn line(format: u32, request: Request) -> Vec<u8> {
    (serde_json::to_string(&Envelope { format, request }).unwrap() + "\n").into_bytes()
}

/// Sends `input` in two pieces, and returns what was obeyed and what was answered.
fn exchange(input: &[u8], split: usize) -> (Option<Request>, Vec<u8>) {
    let (first, second) = input.split_at(split);
    let mut stream = tokio::io::join(first.chain(second), Vec::new());
    let mut obeyed = None;
    let obey = |request| {
        obeyed = Some(request);
        Ok(3.into())
    };
    answer(&mut stream, obey).now_or_never().expect("memory never blocks").unwrap();
    (obeyed, stream.into_inner().1)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn one_request_is_taken_however_it_is_split_and_whatever_follows(
        service: [u8; 32],
        split: Index,
        more in prop_oneof![Just(line(FORMAT, Request::Setup)), vec(any::<u8>(), 0..50)],
    ) {
        let request = Request::Disconnect { service };
        let input = [line(FORMAT, request.clone()), more].concat();
        let (obeyed, answer) = exchange(&input, split.index(input.len()));
        prop_assert!(obeyed == Some(request));
        prop_assert_eq!(answer, b"{\"Ok\":3}\n".to_vec());
    }

    #[test]
    fn a_request_that_is_cut_short_too_long_or_of_another_version_is_not_obeyed(
        service: [u8; 32],
        at: Index,
    ) {
        let request = Request::Disconnect { service };
        let whole = line(FORMAT, request.clone());
        let padded = [&[b' '; 4096][..], &whole[..]].concat();
        let later = line(FORMAT + 1, request);
        for input in [&whole[..at.index(whole.len())], &padded[..], &later[..]] {
            prop_assert!(exchange(input, 0).0.is_none());
        }
    }
}
