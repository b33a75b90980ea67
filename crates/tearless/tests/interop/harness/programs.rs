//! Other people's programs, which `cargo xtask test` fetches, and running them in a scene.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::{Scene, TEARLESS, eventually};

/// A file that `cargo xtask test` has fetched: a launcher such as `bin/obfs4proxy`, or a file of a
/// package, such as `files/usr/share/tor/geoip`.
#[track_caller]
pub fn unpacked(file: &str) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let path = workspace.join("target/controllers").join(file);
    assert!(path.exists(), "there is no {file}; run the tests with cargo xtask test");
    path
}

/// One of the programs that `cargo xtask test` unpacks. Any `tor` that it starts is Tearless on the
/// scene's network, and ends with the tests at the latest.
pub fn debian(scene: &Scene, program: &str) -> Command {
    let path = unpacked(&format!("bin/{program}"));
    let bin = scene.path("bin");
    let defaults = scene.path("network.torrc");
    if fs::create_dir(&bin).is_ok() {
        let owner = format!("__OwningControllerProcess {}", std::process::id());
        fs::write(&defaults, format!("{}\n{owner}\n", scene.network.torrc())).unwrap();
        // Written by a shell: a child that another test forks would hold it open, and so unusable.
        let script = format!("#!/bin/sh\nexec {TEARLESS:?} --defaults-torrc {defaults:?} \"$@\"");
        let mut write = Command::new("sh");
        write.args(["-c", "printf '%s\\n' \"$0\" >tor", &script]).current_dir(&bin);
        assert!(write.status().unwrap().success());
        fs::set_permissions(bin.join("tor"), Permissions::from_mode(0o755)).unwrap();
    }
    let inherited = env::var_os("PATH").unwrap();
    let search = env::join_paths([bin].into_iter().chain(env::split_paths(&inherited))).unwrap();
    let mut command = Command::new(path);
    command.env_clear().env("PATH", search).env("HOME", scene.path("")).env("LANG", "C.UTF-8");
    command.env("PYTHONUNBUFFERED", "1");
    command
}

/// A program that is killed on drop, with what it started. What it printed is shown on a failure.
pub struct Running {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Running {
    pub fn start(scene: &Scene, name: &str, command: &mut Command) -> Self {
        let log = scene.path(&format!("{name}.log"));
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: command.process_group(0).spawn().unwrap().into(), log }
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn succeeded(&self) -> Option<bool> {
        self.child.lock().unwrap().try_wait().unwrap().map(|status| status.success())
    }

    /// Waits for `find` to find something in the output.
    #[track_caller]
    pub fn wait_for<T>(&self, find: impl Fn(&str) -> Option<T>) -> T {
        eventually(|| self.succeeded().is_some() || find(&self.output()).is_some());
        find(&self.output()).expect("the program has ended")
    }

    #[track_caller]
    pub fn wait_for_address(&self) -> String {
        self.wait_for(|output| {
            Some(output.get(output.find(".onion")?.checked_sub(56)?..)?[..62].to_owned())
        })
    }

    pub fn signal(&self, signal: Signal) {
        assert_eq!(self.succeeded(), None);
        kill_process(Pid::from_child(&self.child.lock().unwrap()), signal).unwrap();
    }

    pub fn type_in(&self, keys: &str) {
        self.child.lock().unwrap().stdin.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Types `keys`, and waits for a happy end.
    #[track_caller]
    pub fn finish(&self, keys: &str) {
        self.type_in(keys);
        eventually(|| self.succeeded().is_some());
        assert_eq!(self.succeeded(), Some(true));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once the child has been reaped, its id may be someone else's.
        if let Ok(child) = self.child.get_mut()
            && let Ok(None) = child.try_wait()
        {
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
            let _ = child.wait();
        }
        if thread::panicking() {
            eprintln!(
                "---- {} ends with:\n{}",
                self.log.display(),
                tearless_lab::log_tail(&self.log, 40).replace('\x1b', "^")
            );
        }
    }
}
