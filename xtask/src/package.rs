//! `cargo xtask package`: a Debian package, from the files in `packaging/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::cross::{ARCHITECTURE, Cross, Machine, TARGET, TOOL_PREFIX};
use crate::{cargo, workspace_root};

pub const PROGRAM: &str = "usr/bin/tearless";
const DOCS: &str = "usr/share/doc/tearless";
const MAN: &str = "usr/share/man/man1";

/// Each file of `packaging/`, where it goes, and its mode.
const FILES: [(&str, &str, u32); 7] = [
    ("torrc", "usr/share/tearless/torrc", 0o644),
    ("tearless.service", "usr/lib/systemd/system/tearless.service", 0o644),
    ("monitoring/alerts.yml", "usr/share/tearless/alerts.yml", 0o644),
    ("monitoring/dashboard.json", "usr/share/tearless/dashboard.json", 0o644),
    ("postinst", "DEBIAN/postinst", 0o755),
    ("prerm", "DEBIAN/prerm", 0o755),
    ("postrm", "DEBIAN/postrm", 0o755),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/tearless"),
    ("fish", "usr/share/fish/vendor_completions.d/tearless.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_tearless"),
];

/// The arguments of `cargo build`. Like Debian's tor the program links the system's OpenSSL, and so
/// has the same TLS hello and gets the same updates.
pub const BUILD: [&str; 3] = ["--no-default-features", "--features=lab", "--package=tearless"];

const USAGE: &str =
    "usage: cargo xtask package [--binary FILE] [--target aarch64-unknown-linux-gnu]";

/// Prints the path of the package.
pub fn run(arguments: &[String]) -> Result<()> {
    let mut binary = None;
    let mut cross = None;
    for option in arguments.chunks(2) {
        match option {
            [flag, path] if flag == "--binary" => binary = Some(PathBuf::from(path)),
            [flag, name] if flag == "--target" && name == TARGET => cross = Some(Cross::prepare()?),
            _ => bail!(USAGE),
        }
    }
    let binary = match (binary, &cross) {
        (Some(binary), _) => binary,
        (None, Some(cross)) => {
            crate::run(cross.cargo("build").arg("--release").args(BUILD))?;
            cross.built("release", "tearless")
        }
        (None, None) => {
            crate::run(cargo(None).args(["build", "--release", "--locked"]).args(BUILD))?;
            target_directory()?.join("release/tearless")
        }
    };
    println!("{}", assemble(&binary, cross.as_ref())?.display());
    Ok(())
}

fn target_directory() -> Result<&'static Path> {
    crate::own_path()?.ancestors().nth(2).context("cannot find the target directory")
}

/// Packages `binary`, which is for this machine unless there is a `cross`. Returns the file's path.
pub fn assemble(binary: &Path, cross: Option<&Cross>) -> Result<PathBuf> {
    let out = target_directory()?.join("package");
    let tree = Tree(out.join("tree"));
    if tree.0.exists() {
        fs::remove_dir_all(&tree.0)?;
    }
    tree.add_program(binary, cross)?;
    tree.add_documents()?;
    // `postinst` puts the torrc here.
    fs::create_dir_all(tree.0.join("etc/tearless"))?;
    let name = tree.add_control(&out, cross)?;
    output(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&tree.0))?;
    let package = out.join(name);
    let flags = ["--root-owner-group", "-Zgzip", "--build"];
    output(Command::new("dpkg-deb").args(flags).arg(&tree.0).arg(&package))?;
    fs::remove_dir_all(&tree.0)?;
    Ok(package)
}

/// The files as they will be installed.
struct Tree(PathBuf);

impl Tree {
    fn write(&self, name: &str, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap_or(&self.0))?;
        fs::write(&path, contents)?;
        Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
    }

    fn add_program(&self, binary: &Path, cross: Option<&Cross>) -> Result<()> {
        self.write(PROGRAM, read(binary)?, 0o755)?;
        let program = self.0.join(PROGRAM);
        let strip = format!("{}strip", if cross.is_some() { TOOL_PREFIX } else { "" });
        output(Command::new(strip).arg(&program))?;
        let emulator = cross.map(|it| it.emulator(Machine::WithAes)).transpose()?;
        let tearless = || {
            let mut command = Command::new("env");
            command.args(emulator.iter().flatten()).arg(&program);
            command
        };
        for (source, name, mode) in FILES {
            self.write(name, read(&workspace_root().join("packaging").join(source))?, mode)?;
        }
        for (shell, name) in COMPLETIONS {
            self.write(name, output(tearless().args(["completions", shell]))?, 0o644)?;
        }
        output(tearless().arg("manual").arg(self.0.join(MAN)))?;
        output(
            Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(self.0.join(MAN)),
        )?;
        Ok(())
    }

    /// Copies a file, or a directory with all that is in it.
    fn copy(&self, source: &Path, name: &str) -> Result<()> {
        if !source.is_dir() {
            return self.write(name, read(source)?, 0o644);
        }
        for entry in fs::read_dir(source)? {
            let entry = entry?;
            self.copy(&entry.path(), &format!("{name}/{}", entry.file_name().display()))?;
        }
        Ok(())
    }

    fn add_documents(&self) -> Result<()> {
        self.copy(&workspace_root().join("docs"), DOCS)?;
        let mut copyright = b"Tearless is under either licence below, at your option.\n\n".to_vec();
        for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
            copyright.extend(read(&workspace_root().join(licence))?);
        }
        self.write(&format!("{DOCS}/copyright"), copyright, 0o644)
    }

    /// Returns the name that Debian gives such a package.
    fn add_control(&self, scratch: &Path, cross: Option<&Cross>) -> Result<String> {
        let version = env!("CARGO_PKG_VERSION");
        let architecture = match cross {
            Some(_) => ARCHITECTURE.into(),
            None => output(Command::new("dpkg").arg("--print-architecture"))?,
        };
        // dpkg-shlibdeps works only in what looks like a source package.
        fs::create_dir_all(scratch.join("debian"))?;
        fs::write(scratch.join("debian/control"), "Source: tearless\n")?;
        let mut libraries = Command::new("dpkg-shlibdeps");
        if let Some(cross) = cross {
            libraries.arg(format!("-S{}", cross.libraries.display()));
            libraries.env("DEB_HOST_ARCH", ARCHITECTURE);
        }
        let libraries = output(libraries.arg("-O").arg(self.0.join(PROGRAM)).current_dir(scratch))?;
        let size = output(Command::new("du").arg("-sk").arg(&self.0))?;
        let control = format!(
            "{}Version: {version}\nArchitecture: {}\nInstalled-Size: {}\nDepends: adduser, procps, {}\n",
            fs::read_to_string(workspace_root().join("packaging/control"))?,
            architecture.trim(),
            size.split('\t').next().unwrap_or_default(),
            libraries.trim().trim_start_matches("shlibs:Depends="),
        );
        self.write("DEBIAN/control", control, 0o644)?;
        Ok(format!("tearless_{version}_{}.deb", architecture.trim()))
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}; install dpkg-dev"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}
