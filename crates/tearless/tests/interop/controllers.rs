//! The programs that people use with tor, as Debian ships them, and our own view of a daemon.

mod commands;
mod guards;
mod monitoring;
mod onionbalance;
mod serving;
mod tools;

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tearless_lab::{Daemon, quote};

use crate::harness::Implementation::Ours;
use crate::harness::{PATIENCE, Scene, TEARLESS, eventually, port_of};

/// One of the programs that `cargo xtask test` unpacks. Any `tor` that it starts is Tearless on the
/// scene's network, and ends with the tests at the latest.
fn debian(scene: &Scene, program: &str) -> Command {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/controllers/bin").join(program);
    assert!(path.exists(), "there is no {program}; run the tests with cargo xtask test");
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
struct Running {
    child: Mutex<Child>,
    log: PathBuf,
}

impl Running {
    fn start(scene: &Scene, name: &str, command: &mut Command) -> Self {
        let log = scene.path(&format!("{name}.log"));
        let file = File::create(&log).unwrap();
        command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file);
        Self { child: command.process_group(0).spawn().unwrap().into(), log }
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    fn succeeded(&self) -> Option<bool> {
        self.child.lock().unwrap().try_wait().unwrap().map(|status| status.success())
    }

    /// Waits for `find` to find something in the output.
    #[track_caller]
    fn wait_for<T>(&self, find: impl Fn(&str) -> Option<T>) -> T {
        eventually(|| self.succeeded().is_some() || find(&self.output()).is_some());
        find(&self.output()).expect("the program has ended")
    }

    #[track_caller]
    fn wait_for_address(&self) -> String {
        self.wait_for(|output| {
            Some(output.get(output.find(".onion")?.checked_sub(56)?..)?[..62].to_owned())
        })
    }

    fn signal(&self, signal: Signal) {
        assert_eq!(self.succeeded(), None);
        kill_process(Pid::from_child(&self.child.lock().unwrap()), signal).unwrap();
    }

    /// Types `keys`, and waits for a happy end.
    #[track_caller]
    fn finish(&self, keys: &str) {
        self.child.lock().unwrap().stdin.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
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

/// A daemon of ours, and its control socket.
fn controlled(scene: &Scene, name: &str, lines: &[String]) -> (Daemon, PathBuf) {
    let socket = scene.path(name).join("control");
    let access = [format!("ControlSocket {}", quote(&socket))];
    (scene.daemon(Ours, name, &[&access, lines].concat()), socket)
}

/// Heeds neither a `.curlrc` nor a proxy in the environment.
fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.env_clear().env("PATH", env::var_os("PATH").unwrap());
    curl.args(["-q", "-fsS", "--max-time", "60", url]);
    curl
}

/// A controller that keeps the events that it has been sent.
struct Controller {
    stream: BufReader<UnixStream>,
    events: Vec<String>,
}

impl Controller {
    fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut controller = Self { stream: BufReader::new(stream), events: Vec::new() };
        controller.ask("AUTHENTICATE");
        controller
    }

    /// One whole reply or event, with plain line ends.
    fn receive(&mut self) -> String {
        let mut message = String::new();
        let mut in_data = false;
        for line in self.stream.by_ref().lines().map(Result::unwrap) {
            message += &format!("{line}\n");
            match line.get(3..4) {
                _ if in_data => in_data = line != ".",
                Some(" ") => return message,
                separator => in_data = separator == Some("+"),
            }
        }
        panic!("the connection has closed");
    }

    /// The reply, which must report success.
    #[track_caller]
    fn ask(&mut self, command: &str) -> String {
        self.stream.get_mut().write_all(format!("{command}\r\n").as_bytes()).unwrap();
        loop {
            let message = self.receive();
            if !message.starts_with("650") {
                assert!(message.starts_with("250"), "{command:.80}: {message}");
                return message;
            }
            self.events.push(message);
        }
    }

    /// The value of one key of the reply.
    #[track_caller]
    fn field(&mut self, command: &str, key: &str) -> String {
        let reply = self.ask(command);
        reply.split_once(&format!("{key}=")).unwrap().1.lines().next().unwrap().to_owned()
    }

    /// Takes the first event that holds all of `parts`.
    fn event(&mut self, parts: &[&str]) -> String {
        let deadline = std::time::Instant::now() + PATIENCE;
        loop {
            let is_wanted = |event: &String| parts.iter().all(|part| event.contains(part));
            if let Some(index) = self.events.iter().position(is_wanted) {
                return self.events.remove(index);
            }
            assert!(std::time::Instant::now() < deadline, "no {parts:?} in {:#?}", self.events);
            let event = self.receive();
            self.events.push(event);
        }
    }
}
