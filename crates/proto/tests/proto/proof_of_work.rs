//! tor's proof of work: its published vectors, what it is bound to, and its place in an
//! introduction. The vectors are outside the repository; `known_answers` has those that are always
//! checked.

use std::path::Path;

use serde_json::Value;
use tearless_equix::Solver;
use tearless_proto::onion::{
    BadWork, Cookie, Credential, PendingRendezvous, Proof, Puzzle, RendezvousPoint, Sealed, Seed,
    ServiceCapabilities, Work,
};

use crate::peers::{introduction_point, rng, service_keys, specifiers};

fn vectors(group: &str) -> Vec<Value> {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors/pow-v1.json");
    let text = std::fs::read_to_string(file).unwrap();
    let vectors = serde_json::from_str::<Value>(&text).unwrap()[group].as_array().unwrap().clone();
    assert!(!vectors.is_empty());
    vectors
}

pub fn bytes<const N: usize>(value: &Value) -> [u8; N] {
    hex::decode(value.as_str().unwrap()).unwrap().try_into().unwrap()
}

fn puzzle(vector: &Value, effort: &str) -> (Puzzle, Work) {
    let blinded = bytes::<32>(&vector["blinded_id"]).into();
    let seed = Seed(bytes(&vector["seed"]));
    let effort = vector[effort].as_u64().unwrap() as u32;
    let work = Work { nonce: bytes(&vector["nonce"]), solution: bytes(&vector["solution"]) };
    (Puzzle::for_introduction(&blinded, &seed, effort), work)
}

#[test]
#[ignore = "needs the reference data"]
fn tors_solutions_verify_and_we_find_them_at_the_same_nonces() {
    let solver = &mut Solver::new();
    for vector in vectors("solve") {
        let (puzzle, work) = puzzle(&vector, "effort");
        assert_eq!(puzzle.check(&work), Ok(()), "{vector}");
        // Of a long search, only the end.
        let last = u128::from_le_bytes(work.nonce);
        let length = last.wrapping_sub(u128::from_le_bytes(bytes(&vector["start_nonce"]))).min(5);
        let mut nonces = (0..=length).rev().map(|before| last.wrapping_sub(before));
        let found = nonces.find_map(|nonce| puzzle.attempt(solver, nonce)).unwrap();
        assert_eq!((found.nonce, puzzle.check(&found)), (work.nonce, Ok(())), "{vector}");
    }
}

#[test]
#[ignore = "needs the reference data"]
fn tors_extensions_get_tors_verdicts() {
    let mut seen = Vec::new();
    for vector in vectors("extension") {
        let (puzzle, work) = puzzle(&vector, "claimed_effort");
        let body: [u8; 41] = bytes(&vector["extension_body"]);
        let seed_head = Seed(bytes(&vector["seed"])).head();
        let proof = Proof { effort: puzzle.effort(), seed_head, work };
        assert_eq!((proof.encode(), Proof::parse(&body)), (body.to_vec(), Ok(Some(proof))));
        let accepted = !seen.contains(&proof) && puzzle.check(&work).is_ok();
        assert_eq!(accepted, vector["accepted"], "{vector}");
        seen.push(proof);
    }
}

#[test]
fn work_is_good_for_one_service_seed_and_effort_and_never_for_passes() {
    let [ours, other] = [1, 2].map(|service| service_keys(service, 1).public().id);
    let seed = Seed([3; 32]);
    let solver = &mut Solver::new();
    let puzzle = Puzzle::for_introduction(&ours, &seed, 1);
    let work = (0..).find_map(|nonce| puzzle.attempt(solver, nonce)).unwrap();
    assert_eq!(puzzle.check(&work), Ok(()));
    for another in [
        Puzzle::for_introduction(&other, &seed, 1),
        Puzzle::for_introduction(&ours, &Seed([4; 32]), 1),
        Puzzle::for_introduction(&ours, &seed, 0),
        Puzzle::for_passes(*ours.as_ref(), seed.0, 1),
    ] {
        assert!(matches!(another.check(&work), Err(BadWork::Solution(_))));
    }
    assert_eq!(Puzzle::for_introduction(&ours, &seed, u32::MAX).check(&work), Err(BadWork::Effort));
}

#[test]
fn a_proof_travels_encrypted_and_names_its_period() {
    let periods = [0, 1].map(|period| *service_keys(1, period).public());
    let (point, secret) = introduction_point(1);
    let place =
        RendezvousPoint { specifiers: specifiers(9), onion_key: [9; 32], cookie: Cookie([5; 20]) };
    let work = Work { nonce: [1; 16], solution: [2; 16] };
    let proof = Proof { effort: 77, seed_head: [3; 4], work };
    let offer = ServiceCapabilities { sendme_increment: Some(31), cgo: true, post_quantum: false };
    let credential = Credential::Work(proof);
    let subcredential = &periods[1].subcredential;
    let (_, body) =
        PendingRendezvous::new(&point, subcredential, offer, &place, credential, &mut rng(1))
            .unwrap();
    assert!(body.len() == 310 && !body.windows(16).any(|bytes| bytes == work.nonce));
    let opened = Sealed::parse(&body).unwrap().open(&point.auth_key, &secret, &periods).unwrap();
    assert_eq!((opened.proof, opened.blinded_id), (Some(proof), periods[1].id));
}
