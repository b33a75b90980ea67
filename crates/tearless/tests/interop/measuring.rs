//! `tearless probe` and `tearless lab latency`. They assert no speed: every test runs at once.

mod latency;
mod probe;

use std::process::{Command, Output};

use serde_json::Value;

use crate::harness::TEARLESS;

fn tearless(arguments: &str) -> Command {
    let mut command = Command::new(TEARLESS);
    command.args(arguments.split(' '));
    command
}

/// Runs `command`, which must exit with `code`, and returns what it printed.
#[track_caller]
fn finish(command: &mut Command, code: i32) -> [String; 2] {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let printed = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(status.code(), Some(code), "{}", printed.concat());
    printed
}

#[track_caller]
fn json(command: &mut Command, code: i32) -> Value {
    serde_json::from_str(&finish(command.arg("--json"), code)[0]).unwrap()
}

/// The `field` of each item of `list`.
#[track_caller]
fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap()).collect()
}
