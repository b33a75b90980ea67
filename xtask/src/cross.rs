//! Building for AArch64 on another Debian machine, and running the result under `qemu-user`.
//!
//! Nothing is registered with the kernel, and no foreign architecture is added to dpkg: the ARM
//! libraries are unpacked under `target/cross/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::{self, output};
use crate::workspace_root;

pub const TARGET: &str = "aarch64-unknown-linux-gnu";
/// Debian's name for it.
pub const ARCHITECTURE: &str = "arm64";
/// How the names of its compiler and other tools start.
pub const TOOL_PREFIX: &str = "aarch64-linux-gnu-";

const QEMU: &str = "qemu-aarch64";
const WHAT_TO_INSTALL: &str = "building for ARM needs Debian's gcc-aarch64-linux-gnu, \
    libc6-dev-arm64-cross and qemu-user, and `rustup target add aarch64-unknown-linux-gnu`";

/// The machine that the emulator stands in for.
#[derive(Clone, Copy)]
pub enum Machine {
    /// A Cortex-A76, as in a Raspberry Pi 5 and in many servers.
    WithAes,
    /// A Cortex-A72 without the cryptographic extension, as in a Raspberry Pi 4.
    WithoutAes,
}

/// The tools are there, and the libraries are unpacked.
pub struct Cross {
    /// Cargo's target directory, and the home of all else that is made here.
    pub directory: PathBuf,
    /// The C library and OpenSSL, as they would be installed.
    pub libraries: PathBuf,
}

impl Cross {
    pub fn prepare() -> Result<Self> {
        for tool in [&format!("{TOOL_PREFIX}gcc"), QEMU] {
            output(Command::new(tool).arg("--version")).context(WHAT_TO_INSTALL)?;
        }
        let standard_library =
            output(Command::new("rustc").args(["--print=target-libdir", "--target", TARGET]))?;
        ensure!(Path::new(standard_library.trim()).is_dir(), WHAT_TO_INSTALL);

        let directory = workspace_root().join("target/cross");
        fs::create_dir_all(&directory)?;
        let directory = directory.canonicalize()?;
        let libraries = directory.join("libraries");
        if !libraries.exists() {
            unpack_libraries(&libraries)?;
        }
        Ok(Self { directory, libraries })
    }

    /// Runs one of cargo's tasks for the target.
    pub fn cargo(&self, task: &str) -> Command {
        let mut command = crate::cargo(None);
        command.args([task, "--locked", "--target", TARGET, "--target-dir"]).arg(&self.directory);
        let for_target = TARGET.to_uppercase().replace('-', "_");
        command.env(format!("CARGO_TARGET_{for_target}_LINKER"), format!("{TOOL_PREFIX}gcc"));
        let openssl = [("LIB", "usr/lib/aarch64-linux-gnu"), ("INCLUDE", "usr/include")];
        for (kind, place) in openssl {
            command.env(format!("{for_target}_OPENSSL_{kind}_DIR"), self.libraries.join(place));
        }
        command
    }

    /// `cargo test`, with the tests running on `machine`.
    pub fn cargo_test(&self, machine: Machine) -> Result<Command> {
        let runner = serde_json::to_string(&self.emulator(machine)?)?;
        let mut command = self.cargo("test");
        command.arg(format!("--config=target.{TARGET}.runner={runner}"));
        Ok(command)
    }

    /// Where cargo puts `program`. The profile is `debug` or `release`.
    pub fn built(&self, profile: &str, program: &str) -> PathBuf {
        self.directory.join(TARGET).join(profile).join(program)
    }

    /// A command line that runs its further arguments on `machine`.
    pub fn emulator(&self, machine: Machine) -> Result<Vec<String>> {
        let mut words = vec![QEMU.into(), "-L".into(), self.libraries.display().to_string()];
        match machine {
            Machine::WithAes => words.extend(["-cpu", "cortex-a76"].map(String::from)),
            Machine::WithoutAes => {
                let source = include_str!("cross/without_aes.c");
                let library = self.shared_library(TOOL_PREFIX, "without_aes", source)?;
                words.extend(["-E".into(), format!("LD_PRELOAD={library}")]);
                words.extend(["-cpu", "cortex-a72"].map(String::from));
            }
        }
        Ok(words)
    }

    /// The emulator's flags with which it prints a count of instructions whenever the program yields.
    pub fn counting(&self) -> Result<[String; 2]> {
        Ok(["-plugin".into(), self.shared_library("", "count", include_str!("cross/count.c"))?])
    }

    /// Writes a script that runs `words` and its own arguments, after the shell commands in `first`.
    pub fn launcher(&self, name: &str, first: &str, words: &[String]) -> Result<PathBuf> {
        let quoted = words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''")));
        let command = Vec::from_iter(quoted).join(" ");
        let path = self.directory.join(name);
        fs::write(&path, format!("#!/bin/sh\n{first}\nexec {command} \"$@\"\n"))?;
        fs::set_permissions(&path, Permissions::from_mode(0o755))?;
        Ok(path)
    }

    fn shared_library(&self, tool_prefix: &str, name: &str, source: &str) -> Result<String> {
        let [file, library] = ["c", "so"].map(|it| self.directory.join(name).with_extension(it));
        fs::write(&file, source)?;
        let mut gcc = Command::new(format!("{tool_prefix}gcc"));
        output(gcc.args(["-O2", "-Wall", "-shared", "-fPIC", "-o"]).args([&library, &file]))?;
        Ok(library.display().to_string())
    }
}

/// Lays the libraries out as one built package, in which `dpkg-shlibdeps` can look their symbols up.
fn unpack_libraries(libraries: &Path) -> Result<()> {
    eprintln!("xtask: unpacking Debian's {ARCHITECTURE} libraries into {}", libraries.display());
    let scratch = tempfile::tempdir_in(libraries.parent().unwrap_or(libraries))?;
    let root = scratch.path().join("root");
    let mut symbols = String::new();
    for archive in debian::download_foreign("libssl-dev", ARCHITECTURE, scratch.path())? {
        output(Command::new("dpkg-deb").arg("--extract").args([&archive, &root]))?;
        // Only a package with a shared library has this file.
        let listed = output(Command::new("dpkg-deb").arg("--info").arg(&archive).arg("symbols"));
        symbols.extend(listed);
    }
    fs::create_dir(root.join("DEBIAN"))?;
    fs::write(root.join("DEBIAN/symbols"), symbols)?;
    // `openssl-sys` takes one directory of headers.
    for header in fs::read_dir(root.join("usr/include/aarch64-linux-gnu/openssl"))? {
        let header = header?;
        fs::rename(header.path(), root.join("usr/include/openssl").join(header.file_name()))?;
    }
    Ok(fs::rename(root, libraries)?)
}
