//! The ways in which init systems and tools start tor.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::fs::{CWD, Mode, mkfifoat};
use rustix::process::{Pid, Signal, getsid, kill_process};
use tearless_lab::{Scratch, quote};

use super::{NOBODY, OFFLINE, ask, can_switch_user, pid_in, tearless};
use crate::harness::{PATIENCE, TEARLESS, eventually};

const NO_DEFAULTS: [&str; 2] = ["--defaults-torrc", "/dev/null"];

/// A directory for a daemon, which is killed on drop if its `PidFile` is still there.
struct Home(Scratch);

impl Home {
    fn new() -> Self {
        Self(Scratch::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `lines`, with `@` for this directory, after those that every test needs.
    fn torrc(&self, lines: &str) -> String {
        let owner = std::process::id();
        let all = format!(
            "{OFFLINE}DataDirectory @/data\nPidFile @/pid\n__OwningControllerProcess {owner}\n{lines}\n"
        );
        all.replace('@', self.0.path().to_str().unwrap())
    }

    fn run(&self, lines: &str, flags: &[&str]) -> Result<String, String> {
        let arguments = [&NO_DEFAULTS, &["-f", "-"], flags].concat();
        tearless(self.0.path(), &arguments, &self.torrc(lines))
    }

    /// Waits until the daemon answers on its control socket. Before that it may not have written its
    /// process id, nor be ready for a signal.
    fn wait_until_running(&self) {
        let answers = || {
            let mut control = UnixStream::connect(self.path("control"))?;
            control.set_read_timeout(Some(PATIENCE))?;
            control.write_all(b"PROTOCOLINFO\r\n")?;
            control.read_exact(&mut [0; 3])
        };
        eventually(|| answers().is_ok() && pid_in(&self.path("pid")).is_some());
    }

    fn pid(&self) -> Pid {
        pid_in(&self.path("pid")).unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    fn status(&self, field: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid().as_raw_pid()));
        let value = status.as_ref().unwrap().lines().find_map(|line| line.strip_prefix(field));
        value.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Some(pid) = pid_in(&self.path("pid")) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

/// Reads standard output up to `text`, and then closes it, as launchers do.
fn await_line(child: &mut Child, text: &str) {
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains(text)), "no {text:?}");
}

fn log_has(log: &Path, text: &str) -> bool {
    fs::read_to_string(log).is_ok_and(|log| log.contains(text))
}

#[test]
fn the_version_names_both_programs_unless_it_is_a_password() {
    let run = |arguments: &[&str]| tearless(Path::new("/"), arguments, "").unwrap();
    let version = run(&["--version"]);
    let (first, rest) = version.split_once('\n').unwrap();
    assert!(first.starts_with("Tor version 0.4.9.") && first.ends_with('.'), "{first}");
    assert!(rest.contains("This is Tearless"));
    assert!(run(&["--hash-password", "--version"]).starts_with("16:"));
}

#[test]
fn a_torrc_in_a_named_pipe_is_never_read_twice() {
    let home = Home::new();
    mkfifoat(CWD, home.path("pipe"), Mode::RWXU).unwrap();
    let start = |lines: &str| {
        let mut command = Command::new(TEARLESS);
        command.args(NO_DEFAULTS).arg("-f").arg(home.path("pipe")).stdout(Stdio::piped());
        let child = command.spawn().unwrap();
        fs::write(home.path("pipe"), home.torrc(lines)).unwrap();
        child
    };
    let refused = start("RunAsDaemon 1").wait_with_output().unwrap();
    assert!(String::from_utf8(refused.stdout).unwrap().contains("Send it to -f - instead"));

    let mut child = start("ControlSocket @/control\nLog notice file @/log\nHardwareAccel 1");
    home.wait_until_running();
    fs::remove_file(home.path("log")).unwrap();
    home.signal(Signal::HUP);
    eventually(|| log_has(&home.path("log"), "HardwareAccel"));
    home.signal(Signal::TERM);
    assert!(child.wait().unwrap().success());
}

#[test]
fn defaults_in_a_pipe_outlast_a_reload() {
    let home = Home::new();
    mkfifoat(CWD, home.path("pipe"), Mode::RWXU).unwrap();
    let start = |lines: &str| {
        fs::write(home.path("torrc"), home.torrc(lines)).unwrap();
        let mut command = Command::new(TEARLESS);
        command.arg("--defaults-torrc").arg(home.path("pipe")).arg("-f").arg(home.path("torrc"));
        let child = command.stdout(Stdio::piped()).spawn().unwrap();
        fs::write(home.path("pipe"), "SafeSocks 1").unwrap();
        child
    };
    let refused = start("RunAsDaemon 1").wait_with_output().unwrap();
    assert!(String::from_utf8(refused.stdout).unwrap().contains("Put them in a file"));

    let mut child = start("ControlSocket @/control");
    home.wait_until_running();
    let replies = super::ask(&home.path("control"), "SIGNAL RELOAD\r\nGETCONF SafeSocks");
    assert!(replies.contains("SafeSocks=1") && !replies.contains("553"), "{replies}");
    home.signal(Signal::TERM);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_piped_torrc_outlasts_a_closed_console_and_a_reload() {
    let home = Home::new();
    let mut command = Command::new(TEARLESS);
    command.args(NO_DEFAULTS).args(["-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // What OnionShare adds, even without bridges.
    let torrc = home.torrc(
        "SocksPort auto\nControlSocket @/control\nCookieAuthentication 1\nCookieAuthFile @/cookie\n\
         AvoidDiskWrites 1\nLog notice stdout\nLog notice file @/log\nGeoIPFile @/geoip\n\
         GeoIPv6File @/geoip6\nClientTransportPlugin meek_lite,obfs4 exec /usr/bin/obfs4proxy\n\
         ClientTransportPlugin snowflake exec /usr/bin/snowflake-client\nHardwareAccel 1",
    );
    child.stdin.take().unwrap().write_all(torrc.as_bytes()).unwrap();
    await_line(&mut child, "Opened Control listener");
    home.wait_until_running();

    fs::rename(home.path("log"), home.path("log.1")).unwrap();
    home.signal(Signal::HUP);
    eventually(|| log_has(&home.path("log"), "HardwareAccel"));
    assert!(home.path("control").exists());
    home.signal(Signal::TERM);
    assert!(child.wait().unwrap().success() && !home.path("pid").exists());
}

#[test]
fn the_log_keeps_to_its_granularity_and_can_be_emptied_at_each_start() {
    let home = Home::new();
    fs::write(home.path("log"), "an old line\n").unwrap();
    let lines = "RunAsDaemon 1\nSocksPort 0\nLog notice file @/log\nTruncateLogFile 1\n\
                 LogTimeGranularity 1 minute";
    home.run(lines, &[]).unwrap();
    eventually(|| log_has(&home.path("log"), "DisableNetwork is set"));
    let log = fs::read_to_string(home.path("log")).unwrap();
    assert!(log.lines().all(|line| line.contains(":00.000 [")), "{log}");
}

#[test]
fn txtorcon_gives_every_option_on_the_command_line() {
    let home = Home::new();
    let torrc = home.torrc("ControlPort unix:@/control\nSocksPort 0");
    let mut command = Command::new(TEARLESS);
    command.args(NO_DEFAULTS).args(["-f", "/dev/null/absent", "--ignore-missing-torrc"]);
    command.args(torrc.lines().flat_map(|line| line.splitn(2, ' ')));
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    await_line(&mut child, "Opening Control listener");
    home.wait_until_running();
    home.signal(Signal::INT);
    assert!(child.wait().unwrap().success());
}

#[test]
fn run_as_daemon_returns_once_it_is_ready_or_has_failed() {
    let home = Home::new();
    let lines = "RunAsDaemon 1\nSocksPort 0\nControlSocket @/control";
    assert_eq!(home.run(lines, &[]).unwrap().matches("is starting").count(), 1);
    assert!(home.path("control").exists());
    assert_eq!(getsid(Some(home.pid())), Ok(home.pid()));

    assert!(home.run(lines, &[]).unwrap_err().contains("Another Tearless"));
    home.signal(Signal::TERM);
    eventually(|| !home.path("pid").exists());
}

#[test]
fn what_a_controller_changes_takes_effect_and_once_saved_outlasts_a_restart() {
    let home = Home::new();
    let torrc = home.torrc("RunAsDaemon 1\nSocksPort 0\nControlSocket @/control");
    fs::write(home.path("torrc"), torrc).unwrap();
    let owner = std::process::id().to_string();
    let arguments =
        [&NO_DEFAULTS[..], &["-f", "torrc", "__OwningControllerProcess", &owner]].concat();
    let ask = |commands: &str| ask(&home.path("control"), commands);
    let service = format!("HiddenServiceDir={} HiddenServicePort=80", quote(&home.path("site")));

    tearless(home.0.path(), &arguments, "").unwrap();
    let changes = format!("SETCONF SafeSocks=1 SocksTimeout=5 {service}\r\nRESETCONF SocksTimeout");
    assert_eq!(ask(&format!("{changes}\r\nSAVECONF")).matches("250 OK").count(), 4);
    assert!(home.path("site/hostname").exists());
    // This passes the checks, and fails only when it is applied.
    assert!(
        ask("SETCONF SafeSocks=0 HiddenServiceDir=/dev/null/site HiddenServicePort=22")
            .contains("\n553 ")
    );
    let expected = "250-SafeSocks=1\n250-SocksTimeout=120\n250 HiddenServicePort=80\n";
    let assert_in_force = || {
        let reply = ask("GETCONF SafeSocks SocksTimeout HiddenServicePort");
        assert!(reply.contains(expected), "{reply}");
    };
    assert_in_force();

    home.signal(Signal::TERM);
    eventually(|| !home.path("pid").exists());
    // Nothing but the saved torrc keeps the next daemon off the network.
    let saved = fs::read_to_string(home.path("torrc")).unwrap();
    assert!(OFFLINE.lines().all(|line| saved.contains(line)), "{saved}");
    eventually(|| tearless(home.0.path(), &arguments, "").is_ok());
    assert_in_force();
}

#[test]
fn debians_unit_hears_of_readiness_reloading_and_stopping() {
    let home = Home::new();
    let systemd = UnixDatagram::bind(home.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let expect = |state: &str| {
        let mut message = [0; 256];
        while !message.starts_with(state.as_bytes()) {
            systemd.recv(&mut message).unwrap();
        }
    };
    let defaults = home.torrc(
        "RunAsDaemon 1\nControlSocket @/control GroupWritable RelaxDirModeCheck\n\
         ControlSocketsGroupWritable 1\nSocksPort unix:@/socks WorldWritable\n\
         CookieAuthentication 1\nCookieAuthFileGroupReadable 1\nCookieAuthFile @/cookie\n\
         Log notice file @/log",
    );
    fs::write(home.path("defaults"), defaults).unwrap();
    File::create(home.path("torrc")).unwrap();
    let flags = "--defaults-torrc defaults -f torrc --RunAsDaemon 0";
    let verify: Vec<_> = flags.split(' ').chain(["--verify-config"]).collect();
    assert!(tearless(home.0.path(), &verify, "").unwrap().ends_with("Configuration was valid\n"));

    // Only the shell knows the process id in time, as systemd does.
    let mut unit = Command::new("sh");
    unit.args(["-c", "WATCHDOG_PID=$$ exec \"$0\" \"$@\"", TEARLESS]).args(flags.split(' '));
    unit.env("NOTIFY_SOCKET", home.path("notify")).env("WATCHDOG_USEC", "300000");
    let mut child = unit.current_dir(home.0.path()).stdout(Stdio::null()).spawn().unwrap();
    expect("READY=1");
    assert_eq!(fs::metadata(home.path("cookie")).unwrap().mode() & 0o777, 0o640);
    expect("WATCHDOG=1");
    for torrc in ["SafeSocks 1", "SafeSocks maybe"] {
        fs::write(home.path("torrc"), torrc).unwrap();
        home.signal(Signal::HUP);
        expect("RELOADING=1");
        expect("READY=1");
    }
    home.signal(Signal::INT);
    expect("STOPPING=1");
    assert!(child.wait().unwrap().success());
}

#[test]
fn root_is_given_up_before_anything_is_written() {
    for (port, capabilities) in
        [("auto", "0000000000000000"), ("127.0.0.1:951", "0000000000000400")]
    {
        let home = Home::new();
        if !can_switch_user(home.0.path()) {
            return;
        }
        let lines = format!("User nobody\nRunAsDaemon 1\nControlPort {port}\nLog warn file @/log");
        home.run(&lines, &[]).unwrap();
        assert_eq!(home.status("Uid:"), "65534 65534 65534 65534");
        assert!(
            !(home.status("Gid:") + " " + &home.status("Groups:")).split(' ').any(|id| id == "0")
        );
        assert_eq!(home.status("CapPrm:"), capabilities);
        for name in ["data", "data/lock", "pid", "log"] {
            assert_eq!(fs::metadata(home.path(name)).unwrap().uid(), NOBODY);
        }
    }
}

#[test]
fn what_root_left_unreadable_is_reported_with_both_ids_and_the_fix() {
    let home = Home::new();
    if !can_switch_user(home.0.path()) {
        return;
    }
    let verify = || {
        let lines = "User nobody\nHiddenServiceDir @/site\nHiddenServicePort 80";
        home.run(lines, &["--verify-config"])
    };
    let complaint = |name: &str| {
        let path = home.path(name);
        format!(
            "{path:?} belongs to user 0, but Tearless runs as user 65534. Run it as the owner, or \
             run: chown -R 65534 '{}'",
            path.display()
        )
    };
    tearless(home.0.path(), &["key", "new", "site"], "").unwrap();
    // One of the public key and the address is enough, as the other is written anew.
    for name in ["site", "site/hs_ed25519_secret_key", "site/hs_ed25519_public_key"] {
        assert!(verify().unwrap_err().contains(&complaint(name)), "{name}");
        chown(home.path(name), Some(NOBODY), None).unwrap();
    }
    let make_client = ["key", "client", "site", "alice", "--out", "site/authorized_clients"];
    tearless(home.0.path(), &make_client, "").unwrap();
    let said = verify().unwrap();
    assert!(said.contains(&complaint("site/authorized_clients")), "{said}");
    assert!(said.contains("nobody can connect"), "{said}");
}

#[test]
fn the_manual_and_the_completions_cover_the_daemon_and_the_commands() {
    let home = Home::new();
    tearless(home.0.path(), &["manual", "man"], "").unwrap();
    let page = fs::read_to_string(home.path("man/tearless.1")).unwrap().replace('\\', "");
    let script = tearless(home.0.path(), &["completions", "bash"], "").unwrap();
    assert!(
        [page, script].iter().all(|text| text.contains("--verify-config") && text.contains("key"))
    );
    assert!(home.path("man/tearless-key-import.1").exists());
}
