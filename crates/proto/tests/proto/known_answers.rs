//! Answers that Arti's crates computed for inputs of our choosing, for the hop ciphers as a
//! handshake keys them, and for the proof of work. `xtask/bench/tests/known_answers.rs` makes them.

use serde_json::Value;
use tearless_equix::{CodePath, Solver};
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{HopKeys, Side, Suite};
use tearless_proto::onion::{BadWork, Proof, Puzzle, Seed, Work};

use crate::proof_of_work::bytes;

fn answers(group: &str) -> Vec<Value> {
    let document: Value = serde_json::from_str(include_str!("known_answers.json")).unwrap();
    let answers = document[group].as_array().unwrap().clone();
    assert!(!answers.is_empty());
    answers
}

/// Each step's output is the next one's input, so the last cell depends on every step.
#[test]
fn every_suite_is_keyed_and_encrypts_as_in_arti() {
    for answer in answers("ciphers") {
        let suite = match answer["cipher"].as_str().unwrap() {
            "tor1" => Suite::Tor1,
            "tor1-onion" => Suite::Tor1Onion,
            "cgo-128" => Suite::Cgo,
            "cgo-256" => Suite::Cgo256,
            other => panic!("unknown cipher {other}"),
        };
        let material = bytes(&answer["key_material"]).into();
        for (direction, from, to) in [
            ("forward", Side::Initiator, Side::Responder),
            ("backward", Side::Responder, Side::Initiator),
        ] {
            let mut sender = HopKeys::new(suite, from, &material).sender;
            let mut receiver = HopKeys::new(suite, to, &material).receiver;
            let mut cell = Cell::new(LinkCommand::RELAY, &[]);
            for step in answer[direction]["steps"].as_array().unwrap() {
                let message = cell.payload;
                let expected_tag = step["tag"].as_str().map(|tag| hex::decode(tag).unwrap());
                cell.command = LinkCommand(step["command"].as_u64().unwrap() as u8);
                match &expected_tag {
                    Some(tag) => assert_eq!(sender.originate(&mut cell).as_bytes(), tag),
                    None => sender.pass(&mut cell),
                }
                let mut received = cell.clone();
                let tag = receiver.receive(&mut received).map(|tag| tag.as_bytes().to_vec());
                assert_eq!(tag, expected_tag, "{suite:?} {direction}");
                assert_eq!(received.payload[16..], message[16..], "{suite:?} {direction}");
            }
            assert_eq!(
                cell.payload,
                bytes(&answer[direction]["last_cell"]),
                "{suite:?} {direction}"
            );
        }
    }
}

#[test]
fn a_proof_of_work_is_read_judged_and_found_as_with_artis_solver() {
    for answer in answers("proofs_of_work") {
        let seed = Seed(bytes(&answer["seed"]));
        let effort = answer["effort"].as_u64().unwrap() as u32;
        let puzzle =
            Puzzle::for_introduction(&bytes::<32>(&answer["blinded_id"]).into(), &seed, effort);
        let work = Work { nonce: bytes(&answer["nonce"]), solution: bytes(&answer["solution"]) };
        let proof = Proof { effort, seed_head: seed.head(), work };
        let extension: [u8; 41] = bytes(&answer["extension"]);
        assert_eq!(proof.encode(), extension);
        assert_eq!(Proof::parse(&extension), Ok(Some(proof)));

        if answer["meets_effort"] == false {
            assert_eq!(puzzle.check(&work), Err(BadWork::Effort));
            continue;
        }
        assert_eq!(puzzle.check(&work), Ok(()));
        for path in CodePath::available() {
            let found = puzzle.attempt(&mut Solver::on(path), u128::from_le_bytes(work.nonce));
            assert_eq!(found, Some(work), "on {path:?}");
        }
    }
}
