//! Verdicts and solutions from tor's Equi-X, on every code path.
//!
//! The vectors are outside the repository, so these tests are ignored unless they are asked for.
//! `tests/known_answers.rs` has the answers that are always checked.

use std::path::Path;

use serde_json::Value;

use crate::{CodePath, Error, Solution, Solver, verify_on};

pub(crate) fn for_each_vector(file: &str, group: &str, check: impl Fn(CodePath, &Value)) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors").join(file);
    let text = std::fs::read_to_string(file).unwrap();
    let document: Value = serde_json::from_str(&text).unwrap();
    let vectors = document[group].as_array().unwrap();
    assert!(!vectors.is_empty());
    for path in CodePath::available() {
        for (i, vector) in vectors.iter().enumerate() {
            println!("{group} vector {i} on the {} path", path.name());
            check(path, vector);
        }
    }
}

pub(crate) fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn solution(value: &Value) -> Solution {
    let bytes = bytes(value).try_into().unwrap();
    let solution = Solution::from_bytes(bytes);
    assert_eq!(solution.to_bytes(), bytes);
    solution
}

fn solutions(list: &Value) -> Vec<Solution> {
    list.as_array().into_iter().flatten().map(solution).collect()
}

#[test]
#[ignore = "needs the reference data"]
fn valid_solutions_pass_even_those_that_tor_would_not_find() {
    for_each_vector("equix.json", "challenges", |path, vector| {
        for solution in
            [solutions(&vector["solutions"]), solutions(&vector["other_valid"])].concat()
        {
            assert_eq!(verify_on(path, &bytes(&vector["challenge"]), &solution), Ok(()));
        }
    });
}

#[test]
#[ignore = "needs the reference data"]
fn invalid_solutions_fail_for_the_reason_that_tor_gives() {
    for_each_vector("equix.json", "invalid", |path, vector| {
        let expected = match vector["error"].as_str().unwrap() {
            "order" => Error::Order,
            "challenge" => Error::Challenge,
            "partial_sum" => Error::PartialSum,
            "final_sum" => Error::FinalSum,
            other => panic!("unknown error {other}"),
        };
        let verdict = verify_on(path, &bytes(&vector["challenge"]), &solution(&vector["solution"]));
        assert_eq!(verdict, Err(expected));
    });
}

#[test]
#[ignore = "needs the reference data"]
fn the_solver_finds_what_tor_finds_and_nothing_invalid() {
    for_each_vector("equix.json", "challenges", |path, vector| {
        let challenge = bytes(&vector["challenge"]);
        let mut solver = Solver::on(path);
        let found = solver.solve(&challenge);
        for (i, solution) in found.iter().enumerate() {
            assert_eq!(verify_on(path, &challenge, solution), Ok(()));
            assert!(!found[..i].contains(solution));
        }
        for solution in solutions(&vector["solutions"]) {
            assert!(found.contains(&solution), "missed {solution:?}: {}", vector["labels"]);
        }
    });
}
