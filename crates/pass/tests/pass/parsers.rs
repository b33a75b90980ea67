//! Every parser, on seeded random and damaged input.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use sha2::{Digest, Sha256};
use tearless_pass::{
    EXTENSION_LEN, KeyId, KeyRing, Policy, PublishedKeys, Reassembly, Refusal, Rejection, Reply,
    Request, Unreadable, Wallet,
};

use crate::parties::{SERVICE, Service, fragment, hour, read_reply, read_request};

struct Samples {
    service: Service,
    request: Request,
    reply: Reply,
    wallet: Vec<u8>,
}

static SAMPLES: LazyLock<Samples> = LazyLock::new(|| {
    let mut service = Service::new();
    let mut wallet = Wallet::default();
    service.rotate();
    wallet.deposit(service.earn(2), service.now);
    let request = service.batch(20).request().with_answer([5; 32]);
    Samples { reply: service.reply(&request), request, service, wallet: wallet.encode().to_vec() }
});

type Damage = (Index, u8, Option<Index>);

/// Changes a byte, and sometimes cuts the end off.
fn damage() -> impl Strategy<Value = Damage> {
    (any::<Index>(), 1..=255u8, prop::option::weighted(0.2, any::<Index>()))
}

fn damaged(bytes: &[u8], (at, flip, cut): Damage) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    *at.get_mut(&mut bytes) ^= flip;
    bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
    bytes
}

/// Damage that the checksum does not catch.
fn resealed(bytes: &[u8], damage: Damage) -> Vec<u8> {
    let bytes = damaged(&bytes[..bytes.len() - 32], damage);
    [&bytes[..], &Sha256::digest(&bytes)].concat()
}

fn ring(bytes: &[u8]) -> Result<KeyRing, Unreadable> {
    KeyRing::decode(SERVICE, Policy::default(), bytes, |_| true)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn short_messages_read_back(key: [u8; 8], count in 1..=100usize, push: bool, quote: [u8; 32], effort: u32, granted: u16) {
        let mut enquiry = Request::enquiry(KeyId(key), count).with_answer(quote);
        enquiry.push_approval = push;
        prop_assert_eq!(read_request(&enquiry.encode()), enquiry);
        for reply in [Reply::Price { effort, quote }, Reply::Approval { granted }] {
            prop_assert_eq!(read_reply(&reply.encode()), reply);
        }
    }

    #[test]
    fn any_refusal_is_understood(code in 0..10u8) {
        let Reply::Refused(reason) = read_reply(&[fragment(&[4, code])]) else { panic!() };
        prop_assert_eq!(reason as u8, if (1..6).contains(&code) { code } else { Refusal::Unavailable as u8 });
    }

    #[test]
    fn a_damaged_request_is_refused_or_read_as_sent(which: Index, damage in damage()) {
        let mut bodies = SAMPLES.request.encode();
        *which.get_mut(&mut bodies) = damaged(which.get(&bodies).as_slice(), damage);
        let mut reassembly = Reassembly::default();
        if let Some(request) = bodies.iter().find_map(|body| reassembly.request(body).ok()?) {
            // Unknown flags are ignored.
            bodies[0][5] &= 1;
            prop_assert_eq!(request.encode(), bodies);
        }
    }

    #[test]
    fn a_damaged_reply_is_refused_or_read_as_sent(which: Index, damage in damage()) {
        let mut bodies = SAMPLES.reply.encode();
        *which.get_mut(&mut bodies) = damaged(which.get(&bodies).as_slice(), damage);
        let mut reassembly = Reassembly::default();
        if let Some(reply) = bodies.iter().find_map(|body| reassembly.reply(body).ok()?) {
            prop_assert_eq!(reply.encode(), bodies);
        }
    }

    #[test]
    fn an_error_leaves_nothing_half_received(
        cells in vec((select(&[0u16, 3, 484, 968, 3276, 65535][..]), 0..3u16, select(&[0usize, 3, 484, 485][..]), 0..5u8), 1..12),
    ) {
        let mut reassembly = Reassembly::default();
        for (total, index, len, fill) in cells {
            let body = [&total.to_be_bytes()[..], &(484 * index).to_be_bytes(), &vec![fill; len]].concat();
            let waiting = reassembly.request(&body) == Ok(None);
            prop_assert_eq!(reassembly.check_finished().is_err(), waiting);
        }
    }

    #[test]
    fn a_random_extension_admits_nobody(rest in vec(any::<u8>(), 60..68)) {
        let extension = [&SAMPLES.request.key().0[..], &rest].concat();
        let expected = if extension.len() == EXTENSION_LEN { Rejection::Forged } else { Rejection::Malformed };
        prop_assert_eq!(SAMPLES.service.redeem(&extension, &[]), Err(expected));
    }

    #[test]
    fn an_edited_key_line_is_refused_or_reads_back(at: Index, insert in "[ =0-9A-Zé+-]{0,12}", cut in 0..4usize) {
        let mut lines = SAMPLES.service.keys().encode();
        let at = at.index(lines[0].len());
        let len = lines[0].len();
        lines[0].replace_range(at..len.min(at + cut), &insert);
        if let Ok(keys) = PublishedKeys::parse(&lines) {
            prop_assert!(keys.current(hour(0)).map_or(true, |key| key.expires() <= hour(62 * 24)));
            prop_assert_eq!(PublishedKeys::parse(keys.encode()), Ok(keys));
        }
    }

    #[test]
    fn damage_to_what_is_stored_is_noticed(damage in damage()) {
        prop_assert!(Wallet::decode(&damaged(&SAMPLES.wallet, damage)).is_err());
        prop_assert!(ring(&damaged(&SAMPLES.service.ring.encode(), damage)).is_err());
    }

    #[test]
    fn damage_under_a_good_checksum_is_refused_or_read_as_stored(damage in damage()) {
        let bytes = resealed(&SAMPLES.wallet, damage);
        if let Ok(wallet) = Wallet::decode(&bytes) {
            prop_assert!(wallet.list(hour(0)).len() <= 1);
            prop_assert_eq!(&*wallet.encode(), &bytes);
        }
        let bytes = resealed(&SAMPLES.service.ring.encode(), damage);
        if let Ok(mut ring) = ring(&bytes) {
            prop_assert_eq!(&*ring.encode(), &bytes);
            ring.maintain(hour(0), &mut rand::rng());
            prop_assert!(ring.published(hour(0)).current(hour(0)).is_ok());
        }
    }
}

#[test]
fn a_later_format_is_told_from_a_flipped_version_digit() {
    assert_eq!(Wallet::decode(b"tearless-wallet 3\nanything").err(), Some(Unreadable::Later(3)));
    let mut flipped = SAMPLES.wallet.clone();
    flipped[16] = b'3';
    assert_eq!(Wallet::decode(&flipped).err(), Some(Unreadable::Damaged));
}
