//! Answers that Arti's `hashx` and `equix` crates computed for inputs of our choosing, on every code
//! path. `xtask/bench/tests/known_answers.rs` makes them.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

use serde_json::Value;
use tearless_equix::{CodePath, Error, HashX, Solution, Solver, verify_on};

fn for_each_answer(group: &str, check: impl Fn(CodePath, &Value)) {
    let document: Value = serde_json::from_str(include_str!("known_answers.json")).unwrap();
    let answers = document[group].as_array().unwrap();
    assert!(!answers.is_empty());
    for path in CodePath::available() {
        for answer in answers {
            println!("on the {} path: {answer}", path.name());
            check(path, answer);
        }
    }
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn solution(value: &Value) -> Solution {
    Solution::from_bytes(bytes(value).try_into().unwrap())
}

#[test]
fn seeds_are_refused_or_hash_as_in_arti() {
    for_each_answer("hashx", |path, answer| {
        let function = HashX::on(path, &bytes(&answer["seed"]));
        let Some(hashes) = answer["hashes"].as_object() else {
            return assert_eq!(function.err(), Some(Error::Challenge));
        };
        let function = function.unwrap();
        for (input, hash) in hashes {
            assert_eq!(function.hash(input.parse().unwrap())[..], bytes(hash));
        }
    });
}

#[test]
fn the_solver_finds_artis_solutions_and_no_others() {
    for_each_answer("solutions", |path, answer| {
        let mut solver = Solver::on(path);
        let found = solver.solve(&bytes(&answer["challenge"]));
        let expected = answer["solutions"].as_array().unwrap();
        assert_eq!(found.len(), expected.len());
        assert!(expected.iter().all(|value| found.contains(&solution(value))));
    });
}

#[test]
fn good_and_bad_solutions_get_artis_verdicts() {
    for_each_answer("verdicts", |path, answer| {
        let outcome = verify_on(path, &bytes(&answer["challenge"]), &solution(&answer["solution"]));
        let verdict = match outcome {
            Ok(()) => "valid",
            Err(Error::Order) => "order",
            Err(Error::Challenge) => "challenge",
            // Arti does not tell these two apart.
            Err(Error::PartialSum | Error::FinalSum) => "sum",
        };
        assert_eq!(verdict, answer["verdict"]);
    });
}
