//! Runs the harnesses that the crates keep among their unit tests (`docs/development/fuzzing.md`).
//!
//! A target is one test, which calls [`run`]. In an ordinary build that replays the seeds and the
//! kept inputs. In the build that `cargo xtask fuzz` makes, it hands over to libFuzzer.

mod corpus;
mod input;
#[cfg(feature = "libfuzzer")]
#[allow(unsafe_code)]
mod libfuzzer;

pub use input::{Input, chunk};
pub use tempfile::TempDir;

/// Feeds one parser or state machine.
#[derive(Clone, Copy)]
pub struct Harness {
    /// Panics if the input shows a fault.
    pub check: fn(Input<'_>),
    /// Inputs to start from, made by our own encoders where there are any.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Runs the target `name`. An input's first byte is the index of its harness, so add new ones last.
pub fn run(name: &str, harnesses: &'static [Harness]) {
    #[cfg(feature = "libfuzzer")]
    if let Ok(arguments) = std::env::var("TEARLESS_FUZZ") {
        return libfuzzer::run(name, harnesses, &arguments);
    }
    for input in starting_inputs(name, harnesses) {
        let outcome = std::panic::catch_unwind(|| check(harnesses, &input));
        assert!(outcome.is_ok(), "{name} fails on b\"{}\"", input.escape_ascii());
    }
}

fn starting_inputs(name: &str, harnesses: &[Harness]) -> Vec<Vec<u8>> {
    let seeds = (0..).zip(harnesses).flat_map(|(index, harness)| {
        (harness.seeds)().into_iter().map(move |seed| [vec![index], seed].concat())
    });
    seeds.chain(corpus::read(name)).collect()
}

fn check(harnesses: &[Harness], input: &[u8]) {
    if let Some((&index, rest)) = input.split_first()
        && let Some(harness) = harnesses.get(usize::from(index))
    {
        (harness.check)(Input(rest));
    }
}

/// An empty directory for one input's files: if possible in memory, where syncing is free.
pub fn scratch() -> TempDir {
    let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
    directory.expect("a temporary directory can be made")
}

/// Seeds that are text.
pub fn texts(texts: impl IntoIterator<Item: AsRef<str>>) -> Vec<Vec<u8>> {
    texts.into_iter().map(|text| text.as_ref().into()).collect()
}
