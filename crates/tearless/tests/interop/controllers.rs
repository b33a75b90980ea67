//! The programs that people use with tor, as Debian ships them, and our own view of a daemon.

mod commands;
mod guards;
mod monitoring;
mod onionbalance;
mod prometheus;
mod serving;
mod tools;

use std::env;
use std::process::Command;

use crate::harness::{Controller, Running, controlled, debian, port_of};

/// Heeds neither a `.curlrc` nor a proxy in the environment.
fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.env_clear().env("PATH", env::var_os("PATH").unwrap());
    curl.args(["-q", "-fsS", "--max-time", "60", url]);
    curl
}
