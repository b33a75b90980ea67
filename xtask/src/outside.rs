//! `cargo xtask outside`: shows that a crate elsewhere can depend on `tearless-onion` by a git URL.
//!
//! It commits the files of this checkout to a scratch repository, makes a crate outside the checkout
//! from the library's examples, and runs them on the network in memory.
//!
//! A workspace's lock file, profiles and `.cargo/config.toml` do not travel with a dependency. To
//! reuse what is built already, the crate is given them all the same. With `--fresh` it gets none,
//! and builds the newest versions that our manifests allow, as a new user would.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::{cargo, own_path, run, workspace_root};

const EXAMPLES: [&str; 3] = ["client.rs", "in_memory.rs", "site.rs"];
/// The TLS hello is tor's only with this series of OpenSSL, which our manifests must hold to.
const VENDORED_OPENSSL: &str = "name = \"openssl-src\"\nversion = \"300.5.";

pub fn check(arguments: &[String]) -> Result<()> {
    let is_fresh = match arguments {
        [] => false,
        [flag] if flag == "--fresh" => true,
        _ => bail!("the only argument is --fresh"),
    };
    let root = workspace_root();
    let xtask = own_path()?;
    let target = xtask.ancestors().nth(2).context("cannot find the target directory")?;
    // Cargo keeps a clone for each URL, so this one stays the same.
    let repository = target.join("outside/tearless.git");
    let revision = commit_checkout(&repository)?;

    let home = tempfile::tempdir()?;
    let mut manifest = manifest(&repository, &revision);
    for name in EXAMPLES {
        fs::copy(root.join("crates/onion/examples").join(name), home.path().join(name))?;
    }
    let mut command = cargo(None);
    command.current_dir(home.path()).arg("run");
    if is_fresh {
        command.env_remove("AWS_LC_SYS_NO_JITTER_ENTROPY").env_remove("CARGO_TARGET_DIR");
    } else {
        let ours = fs::read_to_string(root.join("Cargo.toml"))?;
        manifest += &ours[ours.find("\n[profile.").context("Cargo.toml has no profiles")?..];
        fs::copy(root.join("Cargo.lock"), home.path().join("Cargo.lock"))?;
        command.env("CARGO_TARGET_DIR", target);
    }
    fs::write(home.path().join("Cargo.toml"), manifest)?;
    run(&mut command)?;

    let lock = fs::read_to_string(home.path().join("Cargo.lock"))?;
    ensure!(lock.contains(VENDORED_OPENSSL), "the crate outside was not built with OpenSSL 3.5");
    Ok(())
}

/// Commits all files that git does not ignore, as they are now, and returns the commit's name.
fn commit_checkout(repository: &Path) -> Result<String> {
    fs::create_dir_all(repository)?;
    let git = |arguments: &[&str]| -> Result<String> {
        let mut git = Command::new("git");
        git.current_dir(workspace_root()).env("GIT_DIR", repository).env_remove("GIT_INDEX_FILE");
        git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@invalid"]).args(arguments);
        let output = git.stderr(Stdio::inherit()).output().context("cannot run git")?;
        ensure!(output.status.success(), "git {} failed", arguments.join(" "));
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    };
    git(&["init", "--quiet", "--bare", "--initial-branch=main"])?;
    git(&["--work-tree=.", "add", "--all"])?;
    let revision =
        git(&["commit-tree", "--no-gpg-sign", "-m", "The checkout", &git(&["write-tree"])?])?;
    git(&["update-ref", "refs/heads/main", &revision])?;
    Ok(revision)
}

fn manifest(repository: &Path, revision: &str) -> String {
    let source = format!("git = \"file://{}\", rev = \"{revision}\"", repository.display());
    format!(
        r#"[package]
name = "outside"
edition = "2024"

[[bin]]
name = "outside-example"
path = "in_memory.rs"

[workspace]

[dependencies]
anyhow = "1"
axum = {{ version = "0.8", default-features = false, features = ["form", "http1", "tokio"] }}
http-body-util = "0.1"
hyper = {{ version = "1", features = ["client", "http1"] }}
hyper-util = {{ version = "0.1", features = ["tokio"] }}
subtle = "2"
tearless-lab = {{ {source} }}
tearless-onion = {{ {source}, features = ["axum"] }}
tempfile = "3"
tokio = {{ version = "1", features = ["macros", "rt-multi-thread", "test-util"] }}
"#
    )
}
