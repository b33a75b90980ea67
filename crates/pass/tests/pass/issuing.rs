//! Issuance: honest batches, a service that tries to tag its visitors, and malformed requests.

use std::collections::HashSet;

use tearless_pass::{
    BadBatch, MAX_BODY_LEN, Malformed, Policy, Reassembly, Refusal, Reply, Request,
};

use crate::parties::{REQUEST, SERVICE, Service, fragment, read_reply, read_request};

#[test]
fn every_pass_of_a_batch_of_any_size_admits_once() {
    let mut service = Service::new();
    for count in [1, 30, 100] {
        let passes = service.earn(count).passes;
        assert_eq!(passes.len(), count);
        for pass in passes {
            assert_eq!(service.redeem(&pass.present(REQUEST), REQUEST), Ok(()));
        }
    }
    assert_eq!(service.ring.keys().next().unwrap().issued(), 131);
}

#[test]
fn a_batch_under_an_unpublished_key_is_discarded() {
    let mut honest = Service::new();
    let mut tagging = Service::with(SERVICE, Policy::default(), 2);
    let batch = honest.batch(3);
    let mut bodies = batch.request().encode();
    bodies[0][6..14].copy_from_slice(&tagging.batch(1).request().key().0);
    let Reply::Issued(evaluations) = tagging.reply(&read_request(&bodies)) else { panic!() };
    assert_eq!(batch.finish(&evaluations).err(), Some(BadBatch));
}

#[test]
fn a_batch_with_one_evaluation_wrong_missing_or_extra_is_discarded() {
    let edits: [fn(&mut Vec<u8>); 5] = [
        |whole| whole.copy_within(2..34, 34),
        |whole| whole[2..66].rotate_left(32),
        |whole| whole[2..34].fill(0),
        |whole| drop(whole.splice(1..34, [2])),
        |whole| *whole = [&[1, 4], &whole[2..34], &whole[2..]].concat(),
    ];
    let mut service = Service::new();
    for edit in edits {
        let batch = service.batch(3);
        let mut whole = service.reply(&batch.request()).encode()[0].split_off(4);
        edit(&mut whole);
        let Reply::Issued(evaluations) = read_reply(&[fragment(&whole)]) else { panic!() };
        assert_eq!(batch.finish(&evaluations).err(), Some(BadBatch));
    }
}

#[test]
fn nothing_seen_at_issuance_but_the_key_id_appears_at_redemption() {
    let mut service = Service::new();
    let batch = service.batch(30);
    let request = batch.request();
    let reply = service.reply(&batch.request());
    let seen = [request.encode().concat(), reply.encode().concat(), request.digest().into()];
    let seen: HashSet<_> = seen.iter().flat_map(|bytes| bytes.windows(5)).collect();
    let Reply::Issued(evaluations) = reply else { panic!() };
    for pass in batch.finish(&evaluations).unwrap().passes {
        let extension = pass.present(REQUEST);
        assert_eq!(extension[..8], request.key().0);
        assert!(extension[8..].windows(5).all(|window| !seen.contains(window)));
    }
}

#[test]
fn the_digest_covers_the_key_and_every_token_but_not_the_answer() {
    let request = Service::new().batch(2).request();
    let mut answered = request.clone().with_answer([9; 32]);
    answered.push_approval = true;
    assert_eq!(answered.digest(), request.digest());
    for at in (6..14).chain(15..79) {
        let mut bodies = request.encode();
        bodies[0][at] ^= 1;
        assert_ne!(read_request(&bodies).digest(), request.digest());
    }
}

#[test]
fn tokens_are_not_decoded_until_they_are_issued() {
    let mut service = Service::new();
    for byte in [0, 0xff] {
        let mut bodies = service.batch(2).request().encode();
        bodies[0][47..79].fill(byte);
        let request = read_request(&bodies);
        assert_eq!(service.ring.check_key(&request, service.now), Ok(()));
        assert_eq!(service.reply(&request), Reply::Refused(Refusal::BadTokens));
    }
    assert_eq!(service.ring.keys().next().unwrap().issued(), 0);
}

#[test]
fn an_enquiry_takes_one_cell_and_earns_nothing() {
    let mut service = Service::new();
    let bodies = Request::enquiry(service.batch(1).request().key(), 100).encode();
    let enquiry = read_request(&bodies);
    assert_eq!((bodies.len(), enquiry.is_enquiry(), enquiry.count()), (1, true, 100));
    assert_eq!(service.reply(&enquiry), Reply::Refused(Refusal::BadTokens));
}

#[test]
fn an_oversized_batch_is_refused_at_its_first_cell() {
    let mut bodies = Service::new().batch(100).request().with_answer([0; 64]).encode();
    assert!(bodies.len() == 7 && bodies.iter().all(|body| body.len() <= MAX_BODY_LEN));
    assert_eq!(read_request(&bodies).count(), 100);
    bodies[0][1] += 1;
    assert_eq!(Reassembly::default().request(&bodies[0]), Err(Malformed::Oversized));
    assert_eq!(Reassembly::default().reply(&bodies[0]), Err(Malformed::Oversized));

    for (count, answer_len) in [(0, 0), (101, 0), (1, 65)] {
        let whole = [&[1; 10][..], &[count, answer_len], &vec![0; answer_len.into()]].concat();
        assert_eq!(Reassembly::default().request(&fragment(&whole)), Err(Malformed::Contents));
    }
}

#[test]
fn a_restarted_overlong_dribbled_or_unfinished_batch_is_an_error() {
    let bodies = Service::new().batch(40).request().encode();
    let [first, second, last] = &bodies[..] else { panic!() };
    let overlong = [&last[..], &[0]].concat();
    let mut resized = second.clone();
    resized[1] ^= 1;
    let cases: [(&[&[u8]], _); 7] = [
        (&[first, first], Malformed::OutOfTurn),
        (&[first, last], Malformed::OutOfTurn),
        (&[second], Malformed::OutOfTurn),
        (&[first, &resized], Malformed::OutOfTurn),
        (&[first, second, &overlong], Malformed::Length),
        (&[&first[..5]], Malformed::Length),
        (&[first, second], Malformed::Unfinished),
    ];
    for (bodies, expected) in cases {
        let mut reassembly = Reassembly::default();
        let fed = bodies.iter().try_for_each(|body| reassembly.request(body).map(drop));
        assert_eq!(fed.and(reassembly.check_finished()), Err(expected));
    }
}
