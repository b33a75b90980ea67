//! `cargo xtask`: the project's test, benchmark and packaging commands.

mod arm;
mod cross;
mod debian;
mod fuzz;
mod licences;
mod namespace;
mod outside;
mod package;
mod systemd;
mod tests;
mod tools;
mod without_lab;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

const USAGE: &str = "\
usage: cargo xtask test                          run the quick tests, fetching stock tor if need be
       cargo xtask test --all                    run every test
       cargo xtask test [CARGO TEST ARGUMENTS]   run the tests that these select, such as by name
       cargo xtask arm                           check the AArch64 build under an emulator
       cargo xtask bench NAME [--json]           run one benchmark beside its peers
       cargo xtask bench all                     run them all, and write docs/benchmarks.md
       cargo xtask debian-root                   only install Debian for `systemd`, and print its path
       cargo xtask fuzz [TARGET] [--seconds N]   fuzz each target, or one; --keep stores its inputs
       cargo xtask licences                      check the licences of all that is in the binary
       cargo xtask outside [--fresh]             run the library's examples from a crate elsewhere
       cargo xtask package [--binary FILE]       build the Debian package, and print its path
       cargo xtask package --target TRIPLE       the same for aarch64-unknown-linux-gnu
       cargo xtask stock-tor                     only fetch stock tor, and print its path
       cargo xtask store                         only fetch a cluster's store, and print its path
       cargo xtask systemd DEB [OLDER_DEB]       run the package under systemd, in a container
       cargo xtask without-lab                   check that a build without the lab has none of it";

static OWN_PATH: LazyLock<Option<PathBuf>> = LazyLock::new(|| env::current_exe().ok());

fn main() -> ExitCode {
    LazyLock::force(&OWN_PATH);
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.split_first().map(|(task, rest)| (task.as_str(), rest)) {
        Some(("test", rest)) => tests::run(rest),
        Some(("arm", [])) => arm::check(),
        Some(("bench", rest @ [_, ..])) => bench(rest),
        Some(("debian-root", [])) => systemd::debian_root().map(|it| println!("{}", it.display())),
        Some(("fuzz", rest)) => fuzz::run(rest),
        Some(("licences", [])) => licences::check(),
        Some(("outside", rest)) => outside::check(rest),
        Some(("package", rest)) => package::run(rest),
        Some(("stock-tor", [])) => tools::tor().map(|tor| println!("{}", tor.display())),
        Some(("store", [])) => tools::store().map(|server| println!("{}", server.display())),
        Some(("systemd", rest)) => systemd::run(rest),
        Some(("without-lab", [])) => without_lab::check(),
        Some((namespace::ENTER, rest)) => namespace::enter(rest),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn bench(arguments: &[String]) -> Result<()> {
    let packages = ["--release", "--package", "tearless-bench"];
    if arguments.iter().any(|argument| argument == "all" || argument == "store") {
        tools::store()?;
    }
    let on_a_network = ["all", "crowds", "directory", "relay", "service", "soak"];
    let counters = counters_for(arguments)?.map(|directory| ("TEARLESS_COUNTERS", directory));
    if !arguments.iter().any(|argument| on_a_network.contains(&argument.as_str())) {
        return run(cargo(None).arg("run").args(packages).arg("--").args(arguments).envs(counters));
    }
    // These run a network, with stock tor and the `tearless` that is built beside it.
    let tor = tools::tor()?;
    run(cargo(None).arg("build").args(packages).args(["--package", "tearless"]))?;
    let xtask = own_path()?;
    let target = xtask.ancestors().nth(2).context("cannot find the target directory")?;
    let program = target.join("release/tearless-bench");
    let mut benchmark = match namespace::wrapper()? {
        Some(mut wrapper) => {
            wrapper.arg(&program);
            wrapper
        }
        None => Command::new(&program),
    };
    let status = benchmark.args(arguments).env("TEARLESS_TOR", tor).envs(counters).status();
    let status = status.with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "the benchmark failed ({status})");
    Ok(())
}

/// Builds what the benchmark `arm` runs, if `arguments` select it. A run of all the benchmarks goes
/// on without it, and that section then fails.
fn counters_for(arguments: &[String]) -> Result<Option<PathBuf>> {
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let names = arguments.iter().filter(|it| it.starts_with(char::is_alphabetic)).count();
    if has("arm") {
        arm::counters().map(Some)
    } else if has("all") && names == 1 && !has("--render") && !has("--help") {
        Ok(arm::counters().inspect_err(|error| eprintln!("xtask: {error:#}")).ok())
    } else {
        Ok(None)
    }
}

/// Where this program was when it started. Building the tests can replace the file with another build
/// of it, and the system then gives a path that ends in "(deleted)".
fn own_path() -> Result<&'static Path> {
    OWN_PATH.as_deref().context("cannot find the path of xtask itself")
}

fn workspace_root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// The cargo that started us, as the last argument of `wrapper` if there is one.
fn cargo(wrapper: Option<Command>) -> Command {
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    let mut command = match wrapper {
        Some(mut wrapper) => {
            wrapper.arg(cargo);
            wrapper
        }
        None => Command::new(cargo),
    };
    // Some build scripts watch these, and would run again after every plain `cargo build`.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command.current_dir(workspace_root());
    command
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run cargo")?;
    ensure!(status.success(), "cargo failed ({status})");
    Ok(())
}
