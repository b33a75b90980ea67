//! Runs stock tor and Tearless through the same steps, and compares what their guards see.
//! `docs/security.md` lists the differences, and which test measures each.
//!
//! On a busy machine cells cross, circuits fail, and either program may miss a timer. So these tests
//! make two kinds of claim. What no timing can change is asserted of every circuit or link. What
//! holds only in calm weather is looked for with [`repeat_until`], until each program has shown it.

mod circuits;
mod differences;
mod tap;
mod trace;
mod watched;
mod wire;

use std::thread;
use std::time::{Duration, Instant};

use crate::harness::PATIENCE;

/// How long one round waits for something that takes a few seconds on an idle machine.
const ROUND: Duration = Duration::from_secs(40);
/// However slow the rounds are, this many must fail before a test does.
const LEAST_ROUNDS: usize = 8;

/// Plays `round` again and again, until it says that the guards have seen what was looked for.
#[track_caller]
fn repeat_until(goal: &str, mut round: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let mut rounds = 1;
    while !round() {
        assert!(rounds < LEAST_ROUNDS || Instant::now() < deadline, "the guards never saw {goal}");
        rounds += 1;
    }
    println!("Seen in round {rounds}: {goal}");
}

/// Waits for `condition`, and says whether it came within `limit`.
fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if deadline <= Instant::now() {
            return false;
        }
        thread::sleep(Duration::from_millis(250));
    }
    true
}
