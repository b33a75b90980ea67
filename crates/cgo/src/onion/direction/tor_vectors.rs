//! tor's published vectors, on every code path. They set the previous tag, which the API cannot.
//!
//! The vectors are outside the repository, so these tests are ignored unless they are asked for.
//! `tests/known_answers.rs` has the answers that are always checked.

use std::path::Path;

use serde_json::Value;

use super::Direction;
use crate::onion::{ClientForward, RelayBackward, RelayForward};
use crate::uiv::{self, Block, Cell, Operation, Tweak, Uiv, split};
use crate::{CELL_LEN, CodePath, KeySize};

fn for_each_vector(group: &str, check: impl Fn(CodePath, &Value)) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/vectors/cgo.json");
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

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

fn join(left: &[u8], right: &[u8]) -> Cell {
    [left, right].concat().try_into().unwrap()
}

fn cell(vector: &Value, side: &str) -> Cell {
    join(&bytes(&vector[format!("{side}_left")]), &bytes(&vector[format!("{side}_right")]))
}

fn operation(vector: &Value) -> Operation {
    if vector["encrypt"].as_bool().unwrap() { Operation::Encrypt } else { Operation::Decrypt }
}

fn cipher(path: CodePath, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
    uiv::new(path, KeySize::Aes128, operation, key)
}

fn apply(cipher: &mut dyn Uiv, tweak: &[u8], mut cell: Cell) -> Cell {
    let tweak = Tweak { previous_tag: tweak.first_chunk().unwrap(), command: tweak[16] };
    let (left, right) = split(&mut cell);
    cipher.apply(tweak, left, right);
    cell
}

/// Keys cannot be read back, so compare what they do. One cell depends on all four parts.
fn assert_has_key(actual: &mut dyn Uiv, operation: Operation, key: &[u8]) {
    let mut expected = cipher(CodePath::available().last().unwrap(), operation, key);
    let probe = [0xA5; CELL_LEN];
    assert_eq!(apply(actual, &[1; 17], probe), apply(&mut *expected, &[1; 17], probe));
}

fn direction(path: CodePath, operation: Operation, state: &Value) -> Direction {
    let material = [bytes(&state["key"]), bytes(&state["nonce"])].concat();
    let mut direction = Direction::new(path, KeySize::Aes128, operation, &material).unwrap();
    direction.chain.previous_tag.copy_from_slice(&bytes(&state["prev_tag"]));
    direction
}

fn assert_has_state(mut direction: Direction, state: &Value) {
    assert_eq!(direction.chain.nonce[..], bytes(&state["nonce"]));
    assert_eq!(direction.chain.previous_tag[..], bytes(&state["prev_tag"]));
    assert_has_key(
        direction.cipher.as_deref_mut().unwrap(),
        direction.operation,
        &bytes(&state["key"]),
    );
}

#[test]
#[ignore = "needs the reference data"]
fn the_tweakable_block_cipher_matches() {
    for_each_vector("et", |path, vector| {
        let key = [bytes(&vector["key"]), vec![0; 32]].concat();
        let mut cipher = cipher(path, operation(vector), &key);
        let input = bytes(&vector["input"]);
        let tweak = bytes(&vector["tweak"]);
        let mut cell = join(&input, &tweak[17..]);
        if operation(vector) == Operation::Decrypt {
            // Decryption hashes the right part after adding the stream, so add it once before.
            cell = join(&input, &apply(&mut *cipher, &tweak, cell)[16..]);
        }
        assert_eq!(apply(&mut *cipher, &tweak, cell)[..16], bytes(&vector["output"]));
    });
}

/// Decrypts `input | zeros`, which lays `input`'s stream bare, and then updates.
fn stream_then_update(path: CodePath, key: &[u8], input: &[u8]) -> (Cell, Box<dyn Uiv>, Block) {
    let mut cipher = cipher(path, Operation::Decrypt, key);
    let stream = apply(&mut *cipher, &[0; 17], join(input, &[0; CELL_LEN - 16]));
    let mut nonce = Block::default();
    cipher.update(&mut nonce);
    (stream, cipher, nonce)
}

#[test]
#[ignore = "needs the reference data"]
fn both_branches_of_the_stream_match() {
    for_each_vector("prf", |path, vector| {
        let key = [vec![0; 32], bytes(&vector["key"])].concat();
        let (stream, mut next, nonce) = stream_then_update(path, &key, &bytes(&vector["input"]));
        let output = bytes(&vector["output"]);
        if vector["branch"] == 0 {
            assert_eq!(stream[16..], output);
        } else {
            assert_has_key(&mut *next, Operation::Decrypt, &output[..64]);
            assert_eq!(nonce, output[64..]);
        }
    });
}

#[test]
#[ignore = "needs the reference data"]
fn the_cipher_matches() {
    for_each_vector("uiv", |path, vector| {
        let mut cipher = cipher(path, operation(vector), &bytes(&vector["key"]));
        // A path may treat the first, second and later uses of a key differently.
        for _ in 0..3 {
            let output = apply(&mut *cipher, &bytes(&vector["tweak"]), cell(vector, "input"));
            assert_eq!(output, cell(vector, "output"));
        }
    });
}

#[test]
#[ignore = "needs the reference data"]
fn the_update_matches() {
    for_each_vector("uiv_update", |path, vector| {
        let (_, mut next, nonce) =
            stream_then_update(path, &bytes(&vector["key"]), &bytes(&vector["nonce"]));
        assert_has_key(&mut *next, Operation::Decrypt, &bytes(&vector["new_key"]));
        assert_eq!(nonce[..], bytes(&vector["new_nonce"]));
    });
}

#[test]
#[ignore = "needs the reference data"]
fn a_relay_passing_a_cell_matches() {
    for_each_vector("relay_process", |path, vector| {
        let state = direction(path, Operation::Encrypt, &vector["state"]);
        let command = bytes(&vector["cmd"])[0];
        let mut passed = cell(vector, "input");
        let state = if vector["direction"] == "forward" {
            let mut relay = RelayForward(state);
            assert_eq!(relay.receive(command, &mut passed), None);
            relay.0
        } else {
            let mut relay = RelayBackward(state);
            relay.pass(command, &mut passed);
            relay.0
        };
        assert_eq!(passed, cell(vector, "output"));
        assert_has_state(state, &vector["new_state"]);
    });
}

#[test]
#[ignore = "needs the reference data"]
fn a_relay_originating_a_cell_matches() {
    for_each_vector("relay_originate", |path, vector| {
        let mut relay = RelayBackward(direction(path, Operation::Encrypt, &vector["state"]));
        let mut sent = join(&[0; 16], &bytes(&vector["message"]));
        let tag = relay.originate(bytes(&vector["cmd"])[0], &mut sent);
        assert_eq!(sent, cell(vector, "output"));
        assert_eq!(tag, sent[..16]);
        assert_has_state(relay.0, &vector["new_state"]);
    });
}

#[test]
#[ignore = "needs the reference data"]
fn a_client_originating_a_cell_matches() {
    for_each_vector("client_originate", |path, vector| {
        let states = vector["states"].as_array().unwrap().iter();
        let mut hops: Vec<_> =
            states.map(|state| ClientForward(direction(path, Operation::Decrypt, state))).collect();
        let target = vector["target_hop"].as_u64().unwrap() as usize - 1;
        let command = bytes(&vector["cmd"])[0];

        let mut sent = join(&[0; 16], &bytes(&vector["message"]));
        hops[target].originate(command, &mut sent);
        for hop in hops[..target].iter_mut().rev() {
            hop.pass(command, &mut sent);
        }
        assert_eq!(sent, cell(vector, "output"));
        for (i, hop) in hops.into_iter().enumerate() {
            assert_has_state(hop.0, &vector["new_states"][i]);
        }
    });
}
