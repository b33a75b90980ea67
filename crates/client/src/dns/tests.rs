//! What DNS queries are taken to mean, and the parser's fuzzing harness.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;

use super::*;

/// The most that a response over UDP may hold.
const MAX_RESPONSE_BYTES: usize = 512;

pub(crate) const HARNESS: Harness = Harness { check: |input| check(input.0), seeds };

fn query(name: &str, kind: RecordType) -> Vec<u8> {
    let mut message = Message::new(7, MessageType::Query, OpCode::Query);
    message.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    message.to_vec().unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let longest = format!("{0}.{0}.{0}.{1}.", "a".repeat(63), "b".repeat(61));
    vec![
        query("a.example.", RecordType::A),
        query(&longest, RecordType::AAAA),
        query("7.2.0.192.in-addr.arpa.", RecordType::PTR),
    ]
}

/// Whatever is asked, the response is small, and is never itself answered.
fn check(bytes: &[u8]) {
    let Some(mut response) = empty_response(bytes) else { return };
    if let Ok((host, ..)) = question(&response, &Listener::default()) {
        crate::destination::reversed_address(&host);
        add_answer(&mut response, Resolved::Address([0xfe; 16].into()));
    }
    let Some(encoded) = encode(response, ResponseCode::NoError) else { return };
    assert!(encoded.len() <= MAX_RESPONSE_BYTES && encoded[..2] == bytes[..2]);
    assert!(empty_response(&encoded).is_none());
}

#[test]
fn what_cannot_be_looked_up_gets_its_code_at_once() {
    let ipv4_only = Listener { addresses: Some(IpPreference::Ipv4Only), ..Listener::default() };
    let code = |bytes: &[u8]| question(&empty_response(bytes).unwrap(), &ipv4_only).err();
    let good = query("a.example.", RecordType::A);
    let changed = |index: usize, byte| [&good[..index], &[byte], &good[index + 1..]].concat();
    assert_eq!(code(&good), None);
    assert_eq!(code(&query("a.example.", RecordType::AAAA)), Some(ResponseCode::NoError));
    assert_eq!(code(&query("a.example.", RecordType::MX)), Some(ResponseCode::NotImp));
    let update = changed(2, 5 << 3);
    let two_questions = changed(5, 2);
    let looping = [&good[..12], &[0xc0, 12, 0, 1, 0, 1]].concat();
    assert_eq!(code(&update), Some(ResponseCode::NotImp));
    for malformed in [two_questions, good[..15].to_vec(), looping] {
        assert_eq!(code(&malformed), Some(ResponseCode::FormErr));
    }
    assert!(refuse_dns(&good[..11]).is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_query_gets_a_small_response_or_none(
        seed in 0..3usize, changes: Vec<(prop::sample::Index, u8)>,
    ) {
        let mut bytes = seeds().swap_remove(seed);
        for (index, byte) in changes.into_iter().take(3) {
            *index.get_mut(&mut bytes) = byte;
        }
        check(&bytes);
    }
}
