//! `cargo xtask test`: which tests are quick, and what they need around them
//! (`docs/development/testing.md`).
//!
//! Every test is in exactly one of [`quick_runs`] and [`other_runs`]. A new test is quick unless it
//! is in one of [`SLOW_TARGETS`] or named in [`SLOW_TESTS`].

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{cargo, namespace, tools, workspace_root};

/// Tests on a network mostly wait, so more of them run at once than there are cores.
const TEST_THREADS: &str = "24";
/// The nice value of the tests. Passes are earned at 19, and from 0 the other tests would starve that.
const NICENESS: i32 = 10;
/// The test programs that run in real time, or compare us with other libraries.
const SLOW_TARGETS: [&str; 4] = ["interop", "flood", "against_arti", "against_equix"];
/// Parts of the names of the tests in other programs that take too much CPU time to be quick.
const SLOW_TESTS: [&str; 4] = ["floods::", "recovery::", "simulation::", "week::"];
/// The one test in `interop` that is quick.
const VISIT: &str = "transfers::a_first_visit";
/// How the names start of the tests that use what [`tools::controllers`] gets.
const WITH_CONTROLLERS: [&str; 4] = ["applications::", "bridges::", "controllers::", "reaching::"];
/// These compare what stock tor and Tearless do in a calm network, so they run by themselves.
const COMPARISONS: &str = "likeness::";
/// It waits seven minutes for a time period to end, so it runs beside all the others.
const LONGEST_TEST: &str = "rotation::our_service_is_reachable_across";
/// The tests that are marked `#[ignore]` for their length. All others so marked need the reference
/// data, and run when that is there.
const EXHAUSTIVE_TESTS: [&str; 9] = [
    "floods::cluster::thirty_machines_absorb",
    "onionbalance::measured",
    "applications::firefox::",
    "applications::on_stock_tor::",
    "likeness::differences::",
    "a_million_challenges_agree",
    "thousands_of_solves_agree",
    "four_hundred_services",
    "a_second_daemon_with_a_copy",
];

/// One `cargo test`.
#[derive(Default)]
struct Run {
    for_cargo: Vec<String>,
    for_tests: Vec<String>,
}

impl Run {
    fn of_targets<'a>(targets: impl IntoIterator<Item = &'a str>) -> Self {
        Self { for_cargo: each_after("--test", targets), ..Self::default() }
    }

    fn only(mut self, names: &[&str]) -> Self {
        self.for_tests.extend(names.iter().map(|name| name.to_string()));
        self
    }

    fn without(mut self, names: &[&str]) -> Self {
        self.for_tests.extend(each_after("--skip", names.iter().copied()));
        self
    }
}

fn each_after<'a>(flag: &str, values: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    values.into_iter().flat_map(|value| [flag.to_owned(), value.to_owned()]).collect()
}

/// The unit tests, and the test programs that are not slow.
fn quick_targets(all_targets: &[String]) -> Run {
    let quick = all_targets.iter().map(String::as_str).filter(|name| !SLOW_TARGETS.contains(name));
    let mut run = Run::of_targets(quick);
    run.for_cargo.extend(["--lib", "--bins"].map(String::from));
    run
}

fn quick_runs(all_targets: &[String]) -> Vec<Run> {
    vec![
        Run::of_targets(["interop"]).only(&[VISIT]),
        quick_targets(all_targets).without(&SLOW_TESTS),
    ]
}

/// All the others but [`LONGEST_TEST`].
fn other_runs(all_targets: &[String]) -> Vec<Run> {
    vec![
        quick_targets(all_targets).only(&SLOW_TESTS),
        Run::of_targets(SLOW_TARGETS).without(&[VISIT, LONGEST_TEST, COMPARISONS]),
        Run::of_targets(["interop"]).only(&[COMPARISONS]),
        Run { for_cargo: vec!["--doc".into()], ..Run::default() },
    ]
}

/// The names of the workspace's test programs.
fn test_targets() -> Result<Vec<String>> {
    let mut metadata = cargo(None);
    metadata.args(["metadata", "--no-deps", "--format-version", "1"]).stderr(Stdio::inherit());
    let output = metadata.output().context("cannot run cargo")?;
    let metadata: Value =
        serde_json::from_slice(&output.stdout).context("cargo metadata failed")?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = packages.filter_map(|package| package["targets"].as_array()).flatten();
    let tests = targets.filter(|target| target["kind"][0] == "test");
    Ok(tests.filter_map(|target| Some(target["name"].as_str()?.to_owned())).collect())
}

/// What every run has in common.
struct Runner {
    tor: PathBuf,
    path: OsString,
    has_reference_data: bool,
    /// The arguments for cargo that the user gave or implied.
    common: Vec<String>,
}

impl Runner {
    fn command(&self, run: &Run) -> Result<Command> {
        let mut command = cargo(namespace::wrapper()?);
        command.arg("test").args(&self.common).args(&run.for_cargo).arg("--").args(&run.for_tests);
        let has_chosen = run.for_tests.iter().any(|argument| argument.ends_with("-ignored"));
        let is_for_docs = self.common.iter().chain(&run.for_cargo).any(|it| it == "--doc");
        if self.has_reference_data && !has_chosen && !is_for_docs {
            command.arg("--include-ignored").args(each_after("--skip", EXHAUSTIVE_TESTS));
        }
        command.env("CARGO_NET_OFFLINE", "true");
        command.env("TEARLESS_TOR", &self.tor).env("PATH", &self.path);
        if env::var_os("RUST_TEST_THREADS").is_none() {
            command.env("RUST_TEST_THREADS", TEST_THREADS);
        }
        Ok(command)
    }

    fn run(&self, run: &Run) -> Result<()> {
        crate::run(&mut self.command(run)?)
    }

    fn run_in_turn(&self, runs: &[Run]) -> Result<()> {
        if !self.common.iter().any(|argument| argument == "--no-fail-fast") {
            return runs.iter().try_for_each(|run| self.run(run));
        }
        let outcomes: Vec<_> = runs.iter().map(|run| self.run(run)).collect();
        outcomes.into_iter().collect()
    }

    fn needs_controllers(&self, run: &Run) -> Result<bool> {
        let listing = self.command(run)?.arg("--list").output().context("cannot run cargo")?;
        let listing = String::from_utf8_lossy(&listing.stdout);
        Ok(listing.lines().any(|line| WITH_CONTROLLERS.iter().any(|it| line.starts_with(it))))
    }
}

/// Runs the tests in `interop` with these `names`, with `program` in the place of our daemon.
pub fn run_on(program: &Path, names: &[&str]) -> Result<()> {
    let common = vec!["--workspace".to_owned()];
    let run = Run::of_targets(["interop"]).only(names);
    crate::run(cargo(None).args(["test", "--no-run"]).args(&common).args(&run.for_cargo))?;
    let runner =
        Runner { tor: tools::tor()?, path: tools::path()?, has_reference_data: false, common };
    crate::run(runner.command(&run)?.env("TEARLESS_UNDER_TEST", program))
}

pub fn run(arguments: &[String]) -> Result<()> {
    let mut parts = arguments.splitn(2, |argument| argument == "--");
    let mut common = parts.next().unwrap_or_default().to_vec();
    let for_tests = parts.next().unwrap_or_default().to_vec();
    let wants_all = common.iter().any(|argument| argument == "--all");
    common.retain(|argument| argument != "--all");
    let is_a_selection = !for_tests.is_empty()
        || common.iter().any(|argument| !["--no-fail-fast", "--quiet"].contains(&&**argument));
    let chooses_packages = common
        .iter()
        .any(|it| it.starts_with("-p") || it.starts_with("--package") || it == "--workspace");
    if !chooses_packages {
        common.push("--workspace".into());
    }

    let reference_data = workspace_root().join("../shared");
    let has_reference_data = reference_data.join("vectors").is_dir();
    ensure!(
        has_reference_data || env::var_os("CI").is_none(),
        "CI must run the tests that read {}, and it is not there",
        reference_data.display()
    );
    let runner = Runner { tor: tools::tor()?, path: tools::path()?, has_reference_data, common };
    tools::store()?;

    // There is no registry inside the namespace, so everything is downloaded and built first.
    let to_build = runner.common.iter().filter(|it| !["--doc", "--no-run"].contains(&it.as_str()));
    crate::run(cargo(None).args(["test", "--no-run"]).args(to_build))?;
    rustix::process::nice(NICENESS).context("cannot lower the tests' priority")?;
    if namespace::wrapper()?.is_none() {
        eprintln!("xtask: cannot make a network namespace; tests will use the machine's loopback");
    }

    if is_a_selection {
        let selection = Run { for_tests, ..Run::default() };
        tools::curl()?;
        if runner.needs_controllers(&selection)? {
            tools::controllers()?;
        }
        return runner.run(&selection);
    }
    let targets = test_targets()?;
    let mut runs = quick_runs(&targets);
    if !wants_all {
        return runner.run_in_turn(&runs);
    }
    tools::curl()?;
    tools::controllers()?;
    runs.extend(other_runs(&targets));
    thread::scope(|threads| {
        let longest = Run::of_targets(["interop"]).only(&[LONGEST_TEST]);
        let runner = &runner;
        let longest = threads.spawn(move || runner.run(&longest));
        let others = runner.run_in_turn(&runs);
        longest.join().expect("it does not panic").and(others)
    })
}
