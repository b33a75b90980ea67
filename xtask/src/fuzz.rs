//! Builds the unit tests with coverage counters, and runs their harnesses under libFuzzer
//! (`docs/development/fuzzing.md`).

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::{cargo, namespace, workspace_root};

/// Each target's name, the crate whose tests hold it, and its longest input.
const TARGETS: [(&str, &str, usize); 15] = [
    ("messages", "tearless_proto", 4096),
    ("documents", "tearless_proto", 16_384),
    ("links", "tearless_proto", 4096),
    ("circuits", "tearless_proto", 2048),
    ("directory", "tearless_dir", 16_384),
    ("guards", "tearless_dir", 2048),
    ("network", "tearless_channel", 4096),
    ("record", "tearless_circuits", 512),
    ("relay", "tearless_relay", 4096),
    ("client", "tearless_client", 2048),
    ("service", "tearless_service", 4096),
    ("cluster", "tearless_cluster", 512),
    ("torrc", "tearless_torrc", 2048),
    ("control", "tearless_daemon", 2048),
    ("commands", "tearless", 16_384),
];

const LIMITS: [&str; 3] = ["-rss_limit_mb=1024", "-malloc_limit_mb=64", "-timeout=20"];

pub fn run(arguments: &[String]) -> Result<()> {
    let mut names = Vec::new();
    let mut seconds = 300u32;
    let mut keeps = false;
    let mut arguments = arguments.iter().map(String::as_str);
    while let Some(argument) = arguments.next() {
        match argument {
            "--keep" => keeps = true,
            "--seconds" => {
                let number = arguments.next().and_then(|text| text.parse().ok());
                seconds = number.context("--seconds takes a number")?;
            }
            name if TARGETS.iter().any(|target| target.0 == name) => names.push(name),
            other => bail!("{other} is none of {}", TARGETS.map(|target| target.0).join(", ")),
        }
    }
    let executables = build()?;
    for (name, library, max_len) in TARGETS {
        if !names.is_empty() && !names.contains(&name) {
            continue;
        }
        let home = install(name, library, &executables)?;
        launch(&home, &["--unpack"])?;
        let max_len = format!("-max_len={max_len}");
        if seconds > 0 {
            let budget = format!("--cpu-seconds={seconds}");
            // Without this, the harnesses that sign would take the time of those that do not.
            let fairly = "-entropic_scale_per_exec_time=1";
            launch(&home, &["corpus", &budget, &max_len, fairly, "-print_final_stats=1"])
                .with_context(|| format!("{name} failed; the input is in {}", home.display()))?;
        }
        if keeps {
            let _not_there_yet = fs::remove_dir_all(home.join("minimal"));
            fs::create_dir(home.join("minimal"))?;
            launch(&home, &["-merge=1", "-use_counters=0", &max_len, "minimal", "corpus"])?;
            launch(&home, &["--pack"])?;
        }
    }
    Ok(())
}

/// The whole workspace is named so that its dependencies keep their features, and are not rebuilt.
fn build() -> Result<Vec<PathBuf>> {
    let mut build = cargo(None);
    build.env("RUSTC_WORKSPACE_WRAPPER", workspace_root().join("xtask/fuzz/instrument"));
    build.args(["test", "--workspace", "--lib", "--bins", "--no-run"]);
    build.args(["--features", "tearless-fuzz/libfuzzer"]);
    build.args(["--config", "profile.dev.package.libfuzzer-sys.opt-level=2"]);
    build.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = build.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo failed ({})", output.status);
    let messages = String::from_utf8_lossy(&output.stdout);
    let paths = messages.split("\"executable\":\"").skip(1).flat_map(|rest| rest.split('"').next());
    Ok(paths.map(PathBuf::from).collect())
}

/// Makes the target's directory, with a script that takes libFuzzer's arguments.
fn install(name: &str, library: &str, executables: &[PathBuf]) -> Result<PathBuf> {
    let is_its = |path: &&PathBuf| {
        path.file_name()
            .is_some_and(|file| file.to_string_lossy().split('-').next() == Some(library))
    };
    let executable = executables.iter().find(is_its).context("cargo built no such test")?;
    let target = executable.ancestors().nth(3).context("cannot find the target directory")?;
    let home = target.join("fuzz").join(name);
    fs::create_dir_all(home.join("corpus"))?;
    // A link of its own, which the next build leaves alone.
    let _not_there_yet = fs::remove_file(home.join("tests"));
    fs::hard_link(executable, home.join("tests"))?;
    let script = format!(
        "#!/bin/sh\ncd \"$(dirname \"$0\")\" &&\n\
         TEARLESS_FUZZ=\"$*\" exec ./tests --nocapture fuzz::{name}_\n"
    );
    fs::write(home.join("run"), script)?;
    fs::set_permissions(home.join("run"), fs::Permissions::from_mode(0o755))?;
    Ok(home)
}

fn launch(home: &Path, arguments: &[&str]) -> Result<()> {
    let mut command = match namespace::wrapper()? {
        Some(mut wrapper) => {
            wrapper.arg(home.join("run"));
            wrapper
        }
        None => Command::new(home.join("run")),
    };
    command.args(arguments).args(LIMITS.iter().filter(|_| arguments.len() > 1));
    let status = command.stdout(Stdio::null()).status().context("cannot run the fuzzer")?;
    ensure!(status.success(), "the fuzzer failed ({status})");
    Ok(())
}
