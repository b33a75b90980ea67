//! Answers that Arti's CGO computed for inputs of our choosing, in every role, at both key sizes and
//! on every code path. `xtask/bench/tests/known_answers.rs` makes them.
//!
//! Each step originates the cell, if it has a tag, and otherwise passes it. The first cell is all
//! zeros and each step's output is the next one's input, so the last cell depends on every step.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

use serde_json::Value;
use tearless_cgo::{
    CELL_LEN, ClientBackward, ClientForward, CodePath, KeySize, RelayBackward, RelayForward, Tag,
};

type Cell = [u8; CELL_LEN];

/// One step, with the cell before and after the sender's layer.
struct Sent {
    command: u8,
    tag: Option<Tag>,
    message: Cell,
    wire: Cell,
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(value.as_str().unwrap()).unwrap()
}

/// Calls `check` with each path and key size, the state of `direction`, and what Arti made of it.
fn for_each_answer(direction: &str, check: impl Fn(CodePath, KeySize, &[u8], &Value)) {
    let document: Value = serde_json::from_str(include_str!("known_answers.json")).unwrap();
    let answers = document["ciphers"].as_array().unwrap();
    for (name, size) in [("cgo-128", KeySize::Aes128), ("cgo-256", KeySize::Aes256)] {
        let answer = answers.iter().find(|answer| answer["cipher"] == name).unwrap();
        let material = bytes(&answer["key_material"]);
        let start = if direction == "forward" { 0 } else { size.state_len() };
        for path in CodePath::available() {
            println!("{name} on the {} path", path.name());
            check(path, size, &material[start..][..size.state_len()], &answer[direction]);
        }
    }
}

/// Runs the steps through `send`, which is told whether to originate, and checks what comes out.
fn send_all(answer: &Value, mut send: impl FnMut(bool, u8, &mut Cell) -> Option<Tag>) -> Vec<Sent> {
    let mut sent = Vec::new();
    let mut cell = [0; CELL_LEN];
    for step in answer["steps"].as_array().unwrap() {
        let command = step["command"].as_u64().unwrap() as u8;
        let tag = step["tag"].is_string().then(|| bytes(&step["tag"]).try_into().unwrap());
        let message = cell;
        assert_eq!(send(tag.is_some(), command, &mut cell), tag);
        sent.push(Sent { command, tag, message, wire: cell });
    }
    assert_eq!(cell[..], bytes(&answer["last_cell"]));
    sent
}

fn assert_receives(sent: &[Sent], mut receive: impl FnMut(u8, &mut Cell) -> Option<Tag>) {
    for step in sent {
        let mut cell = step.wire;
        assert_eq!(receive(step.command, &mut cell), step.tag);
        assert_eq!(cell[16..], step.message[16..]);
    }
}

#[test]
fn cells_from_the_client_are_artis() {
    for_each_answer("forward", |path, size, state, answer| {
        let mut client = ClientForward::with_path(path, size, state).unwrap();
        let sent = send_all(answer, |originates, command, cell| {
            if originates {
                return Some(client.originate(command, cell));
            }
            client.pass(command, cell);
            None
        });
        let mut relay = RelayForward::with_path(path, size, state).unwrap();
        assert_receives(&sent, |command, cell| relay.receive(command, cell));

        // A path may treat a batch differently, so the relay takes each run of cells at once too.
        let mut relay = RelayForward::with_path(path, size, state).unwrap();
        for run in sent.split_inclusive(|step| step.tag.is_some()) {
            let mut cells: Vec<_> = run.iter().map(|step| step.wire).collect();
            let mut batch: Vec<_> = run.iter().map(|step| step.command).zip(&mut cells).collect();
            let last = run.len() - 1;
            assert_eq!(relay.receive_batch(&mut batch), run[last].tag.map(|tag| (last, tag)));
            assert!(cells.iter().zip(run).all(|(cell, step)| cell[16..] == step.message[16..]));
        }
    });
}

#[test]
fn cells_from_a_relay_are_artis() {
    for_each_answer("backward", |path, size, state, answer| {
        let mut relay = RelayBackward::with_path(path, size, state).unwrap();
        let sent = send_all(answer, |originates, command, cell| {
            if originates {
                return Some(relay.originate(command, cell));
            }
            relay.pass(command, cell);
            None
        });
        let mut client = ClientBackward::with_path(path, size, state).unwrap();
        assert_receives(&sent, |command, cell| client.receive(command, cell));
    });
}
