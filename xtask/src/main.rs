//! `cargo xtask`: the project's test, benchmark and packaging commands.

mod debian;
mod fuzz;
mod licences;
mod namespace;
mod package;
mod tools;

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

const USAGE: &str = "\
usage: cargo xtask test [CARGO TEST ARGUMENTS]   run every test, fetching stock tor if need be
       cargo xtask bench NAME [--json]           run one benchmark beside its peers
       cargo xtask fuzz [TARGET] [--seconds N]   fuzz each target, or one; --keep stores its inputs
       cargo xtask licences                      check the licences of all that is in the binary
       cargo xtask package [--binary FILE]       build the Debian package, and print its path
       cargo xtask stock-tor                     only fetch stock tor, and print its path";

/// Tests on a network mostly wait, and the longest takes minutes however many cores there are.
const TEST_THREADS: &str = "48";
/// It waits seven minutes for a time period to end, so it runs beside all the others.
const LONGEST_TEST: &str = "rotation::our_service_is_reachable_across";

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.split_first().map(|(task, rest)| (task.as_str(), rest)) {
        Some(("test", rest)) => test(rest),
        Some(("bench", rest @ [_, ..])) => bench(rest),
        Some(("fuzz", rest)) => fuzz::run(rest),
        Some(("licences", [])) => licences::check(),
        Some(("package", rest)) => package::run(rest),
        Some(("stock-tor", [])) => tools::tor().map(|tor| println!("{}", tor.display())),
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

fn test(arguments: &[String]) -> Result<()> {
    let tor = tools::tor()?;
    let path = tools::path_with_tools()?;

    let for_cargo = || arguments.iter().take_while(|argument| *argument != "--");
    let chooses_packages = for_cargo()
        .any(|a| a.starts_with("-p") || a.starts_with("--package") || a == "--workspace");
    let scope = (!chooses_packages).then_some("--workspace");

    // There is no registry inside the namespace, so everything is downloaded and built first.
    let build_arguments = for_cargo().filter(|a| !["--doc", "--no-run"].contains(&a.as_str()));
    run(cargo(None).args(["test", "--no-run"]).args(scope).args(build_arguments))?;

    if namespace::wrapper()?.is_none() {
        eprintln!("xtask: cannot make a network namespace; tests will use the machine's loopback");
    }
    let tests = |selection: &[&str]| {
        let mut tests = cargo(namespace::wrapper()?);
        tests.arg("test").args(scope).args(arguments).args(selection);
        tests.env("CARGO_NET_OFFLINE", "true").env("TEARLESS_TOR", &tor).env("PATH", &path);
        if env::var_os("RUST_TEST_THREADS").is_none() {
            tests.env("RUST_TEST_THREADS", TEST_THREADS);
        }
        run(&mut tests)
    };
    if arguments.iter().any(|argument| argument != "--no-fail-fast") {
        return tests(&[]);
    }
    std::thread::scope(|threads| {
        let longest = threads.spawn(|| tests(&["--test", "interop", LONGEST_TEST]));
        let others = tests(&["--", "--skip", LONGEST_TEST]);
        longest.join().expect("it does not panic").and(others)
    })
}

fn bench(arguments: &[String]) -> Result<()> {
    let packages = ["--release", "--package", "tearless-bench"];
    let on_a_network = ["directory", "relay", "service", "soak"];
    if !arguments.iter().any(|argument| on_a_network.contains(&argument.as_str())) {
        return run(cargo(None).arg("run").args(packages).arg("--").args(arguments));
    }
    // These run a network, with stock tor and the `tearless` that is built beside it.
    let tor = tools::tor()?;
    run(cargo(None).arg("build").args(packages).args(["--package", "tearless"]))?;
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("cannot find the target directory")?;
    let program = target.join("release/tearless-bench");
    let mut benchmark = match namespace::wrapper()? {
        Some(mut wrapper) => {
            wrapper.arg(&program);
            wrapper
        }
        None => Command::new(&program),
    };
    let status = benchmark.args(arguments).env("TEARLESS_TOR", tor).status();
    let status = status.with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "the benchmark failed ({status})");
    Ok(())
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
