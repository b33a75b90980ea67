//! What an operator does: starting, reloading, keys and private services.

mod acting;
mod clients;
mod cluster_store;
mod command_line;
mod container;
mod delegating;
mod directories;
mod draining;
mod keys;
mod launching;
mod logging;
mod private;
mod reloading;
mod sandbox;
mod single_onion;
mod verifying;
mod watching;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tearless_lab::{Daemon, quote};

use crate::harness::{Implementation, PATIENCE, Scene, TEARLESS, eventually};

/// For tests that need no network. The authority never has to exist.
const OFFLINE: &str = "DisableNetwork 1\nDirAuthority absent orport=1 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:2 \
    bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb\n";

const NOBODY: u32 = 65534;

/// Whether this process is root, and has other users to become. If so, `home` is given to nobody.
fn can_switch_user(home: &Path) -> bool {
    let can = chown(home, Some(NOBODY), None).is_ok();
    if !can {
        // Unlike `eprintln!`, this is not hidden by the test harness.
        std::io::stderr().write_all(b"skipped: switching user needs root\n").unwrap();
    }
    can
}

/// Starts a daemon with no network in `home`, for which `@` stands in `lines`. An error has its log.
fn start_offline(
    implementation: Implementation,
    home: &Path,
    lines: &str,
) -> Result<Daemon, String> {
    let lines: Vec<_> =
        lines.lines().map(|line| line.replace('@', home.to_str().unwrap())).collect();
    let mut daemon = Daemon::spawn(&implementation.program(), OFFLINE, home, &lines).unwrap();
    let ready = match implementation {
        Implementation::Ours => "DisableNetwork is set",
        Implementation::Stock => "Bootstrapped 0%",
    };
    daemon.wait_for_log(ready, PATIENCE).map_err(|_| daemon.log())?;
    Ok(daemon)
}

/// Runs `tearless` in `directory` to its end. Gives all that it wrote, as `Err` if it failed.
pub(crate) fn tearless(
    directory: &Path,
    arguments: &[impl AsRef<OsStr>],
    input: &str,
) -> Result<String, String> {
    let mut command = Command::new(TEARLESS);
    command.args(arguments).current_dir(directory);
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.unwrap();
    let _need_not_be_read = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

/// Runs a `script` that must succeed in `directory`, where `tearless` is ours. Returns its output.
#[track_caller]
fn shell(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args([
        "-ec",
        &format!("umask 022; tearless() {{ \"$0\" \"$@\"; }}\n{script}"),
        TEARLESS,
    ]);
    let output = command.current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// All that is at and below `path`, in a form that differs after any change.
fn tree(path: &Path) -> Vec<String> {
    let found = path.symlink_metadata().unwrap();
    let mut all =
        vec![format!("{path:?} {} {}.{}", found.ino(), found.ctime(), found.ctime_nsec())];
    if found.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|entry| tree(&entry.unwrap().path())));
    }
    all.sort();
    all
}

/// The same for arguments that have no spaces, and with no input.
fn words(directory: &Path, arguments: &str) -> Result<String, String> {
    tearless(directory, &arguments.split(' ').collect::<Vec<_>>(), "")
}

/// The lines that answer `commands`, on a control socket with no authentication.
pub(crate) fn ask(socket: &Path, commands: &str) -> String {
    // A socket's file appears a moment before the daemon listens on it.
    let mut connection = None;
    eventually(|| {
        connection = UnixStream::connect(socket).ok();
        connection.is_some()
    });
    let mut control = connection.unwrap();
    control.set_read_timeout(Some(PATIENCE)).unwrap();
    control.write_all(format!("AUTHENTICATE\r\n{commands}\r\nQUIT\r\n").as_bytes()).unwrap();
    BufReader::new(control).lines().map(|line| line.unwrap() + "\n").collect()
}

fn pid_in(file: &Path) -> Option<Pid> {
    Pid::from_raw(fs::read_to_string(file).ok()?.trim().parse().ok()?)
}

/// A daemon whose torrc the test edits.
pub(crate) struct Reloadable {
    pub(crate) daemon: Daemon,
    torrc: std::path::PathBuf,
    pub(crate) pid: Pid,
}

impl Reloadable {
    pub(crate) fn start(
        scene: &Scene,
        implementation: Implementation,
        name: &str,
        lines: &[String],
    ) -> Self {
        let pid_file = scene.path(&format!("{name}.pid"));
        let lines = [&[format!("PidFile {}", quote(&pid_file))], lines].concat();
        let daemon = scene.daemon(implementation, name, &lines);
        Self { daemon, torrc: scene.path(name).join("torrc"), pid: pid_in(&pid_file).unwrap() }
    }

    pub(crate) fn edit(&self, change: impl FnOnce(String) -> String) {
        fs::write(&self.torrc, change(fs::read_to_string(&self.torrc).unwrap())).unwrap();
    }

    /// Sends SIGHUP, and waits for one more `text` in the log.
    fn reload_until(&self, text: &str) {
        let count = || self.daemon.log().matches(text).count();
        let before = count();
        kill_process(self.pid, Signal::HUP).unwrap();
        eventually(|| count() > before);
    }

    /// Waits until the daemon has read the torrc. It may not have applied it yet.
    pub(crate) fn reload(&self) {
        self.reload_until(&format!("Read configuration file {:?}", self.torrc));
    }
}
