//! The flags, the wording and the ways of taking over a daemon that tools know from tor.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tearless_lab::Scratch;

use super::{OFFLINE, pid_in, start_offline};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{Controller, PATIENCE, TEARLESS, eventually, stock_tor};

/// What the program prints when it ends by itself, with a private network as its defaults and `torrc`
/// as its torrc. It is an `Err` if it failed.
fn run(
    implementation: Implementation,
    home: &Path,
    torrc: &str,
    arguments: &str,
) -> Result<String, String> {
    fs::write(home.join("defaults"), format!("{OFFLINE}SafeSocks 1\nSocksPort 1")).unwrap();
    fs::write(home.join("torrc"), format!("DataDirectory {}/data\n{torrc}", home.display()))
        .unwrap();
    let program = if implementation == Ours { Path::new(TEARLESS) } else { stock_tor().tor() };
    let mut command = Command::new(program);
    command.current_dir(home).args(["--defaults-torrc", "defaults"]);
    if !arguments.contains("-f ") {
        command.args(["-f", "torrc"]);
    }
    let output = command.args(arguments.split_whitespace()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

#[test]
fn dumps_and_lists_are_tors() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let both = |torrc, arguments| [Ours, Stock].map(|it| run(it, home, torrc, arguments).unwrap());
    let torrc = "SocksPort 9089\nExtORPort 6001\nNickname me\nPublishServerDescriptor 0\nSafeSocks 0\n\
                 SocksTimeout 1 minute\nAvoidDiskWrites 0\nContactInfo \"a # b\"\n\
                 HiddenServiceDir /nonexistent\nHiddenServicePort 80";
    let arguments = "--dump-config short +SocksPort 9090 /ExtORPort +__ControlPort 9005";
    let [ours, tors] =
        both(torrc, arguments).map(|dump| BTreeSet::from_iter(dump.lines().map(String::from)));
    assert!(ours == tors && ours.contains("SocksTimeout 60"), "{ours:#?} {tors:#?}");

    // A full dump is a torrc for both, which says the same as the one that it came from.
    let full = run(Ours, home, torrc, "--dump-config full").unwrap();
    assert!(full.contains("\nMaxCircuitDirtiness 600\n") && full.contains("\nDirAuthority absent"));
    assert_eq!(run(Ours, home, &full, "--dump-config full"), Ok(full));
    assert_eq!(run(Ours, home, "SafeSocks maybe", "--dump-config short"), Err(String::new()));

    let names = |list: &str| -> BTreeSet<String> {
        list.lines()
            .filter(|line| !line.contains(" ["))
            .map(|line| line.split(':').next().unwrap().into())
            .collect()
    };
    for flag in ["--list-deprecated-options", "--list-modules"] {
        let [ours, tors] = both("", flag);
        assert_eq!(names(&ours), names(&tors), "{flag}");
    }
    let [ours, tors] = both("", "--list-torrc-options").map(|list| names(&list));
    let missing = Vec::from_iter(tors.difference(&ours));
    assert!(tors.len() > 300 && missing.is_empty(), "{missing:?}");
}

#[test]
fn launchers_find_tors_words_for_a_mistake() {
    let scratch = Scratch::new().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("ControlPort {}", taken.local_addr().unwrap());
    for (torrc, arguments, words) in [
        ("", "--hush --nothing", "[warn] Command-line option '--nothing' with no value. Failing."),
        (
            "",
            "--nothing 1",
            "[warn] Failed to parse/validate config: Unknown option 'nothing'.  Failing.",
        ),
        ("", "-f /absent --verify-config", "[warn] Unable to open configuration file \"/absent\"."),
        ("SocksPort invalid", "", "[warn] Failed to parse/validate config: Invalid SocksPort"),
        (
            &taken,
            "",
            "[warn] Failed to parse/validate config: Failed to bind one of the listener ports.",
        ),
        (
            "HiddenServiceSingleHopMode 1",
            "",
            "config: HiddenServiceSingleHopMode does not provide any",
        ),
        ("SafeSocks maybe", "", "[err] Reading config failed--see warnings above.\n"),
    ] {
        for implementation in [Ours, Stock] {
            let log = run(implementation, scratch.path(), torrc, arguments).unwrap_err();
            assert!(log.contains(words), "{implementation:?}: {log}");
        }
    }
}

#[test]
fn loadconf_replaces_the_torrc_or_changes_nothing() {
    for implementation in [Ours, Stock] {
        let scratch = Scratch::new().unwrap();
        let home = scratch.path();
        let _daemon = start_offline(implementation, home, "ControlSocket @/control").unwrap();
        let torrc = fs::read_to_string(home.join("torrc")).unwrap();
        let mut controller = Controller::connect(&home.join("control"));
        assert!(controller.ask("PROTOCOLINFO").contains("250-VERSION Tor=\"0.4.9."));
        assert!(!controller.ask("PROTOCOLINFO").contains('('));
        controller.ask("SETCONF SafeSocks=1");
        for (added, reply) in [
            ("ContactInfo loaded", "250 OK"),
            (
                "Blah 1",
                "552 Invalid config file: Failed to parse/validate config: Unknown option 'Blah'.  Failing.",
            ),
            (
                "RunAsDaemon 1",
                "553 Transition not allowed: Failed to parse/validate config: While Tor is running, \
                 changing RunAsDaemon is not allowed",
            ),
        ] {
            let answer = controller.reply_to(&format!("+LOADCONF\r\n{torrc}{added}\r\n."));
            assert!(answer.starts_with(reply), "{implementation:?}: {answer}");
            let values = controller.ask("GETCONF ContactInfo SafeSocks");
            assert_eq!(values, "250-ContactInfo=loaded\n250 SafeSocks=0\n");
        }
    }
}

#[test]
fn an_inherited_socket_controls_the_daemon_and_ends_it() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let torrc = "SocksPort 0\nCookieAuthentication 1\n__OwningControllerFD 0";
    let refusal = run(Ours, home, torrc, "").unwrap_err();
    assert!(refusal.contains("must be an inherited, connected socket"), "{refusal}");

    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let mut command = Command::new(TEARLESS);
    command.current_dir(home).args(["--defaults-torrc", "defaults", "-f", "torrc"]);
    let mut daemon = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    ours.write_all(b"GETCONF SafeSocks\r\n").unwrap();
    assert_eq!(BufReader::new(ours).lines().next().unwrap().unwrap(), "250 SafeSocks=1");
    eventually(|| daemon.try_wait().unwrap().is_some());
    assert!(daemon.wait().unwrap().success());
}

#[test]
fn sigusr2_logs_everything_until_the_next_reload() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let daemon = start_offline(Ours, home, "ControlSocket @/control\nPidFile @/pid").unwrap();
    let mut controller = Controller::connect(&home.join("control"));
    controller.ask("SETEVENTS SIGNAL INFO");
    // The daemon notes, at info, a controller that hangs up without a word.
    let hang_up = |controller: &mut Controller| {
        drop(UnixStream::connect(home.join("control")).unwrap());
        controller.event(&["A control connection ended"]);
        daemon.log().matches("A control connection ended").count()
    };
    assert_eq!(hang_up(&mut controller), 0);
    kill_process(pid_in(&home.join("pid")).unwrap(), Signal::USR2).unwrap();
    controller.event(&["SIGNAL DEBUG"]);
    assert_eq!(hang_up(&mut controller), 1);
    controller.ask("SIGNAL RELOAD");
    assert_eq!(hang_up(&mut controller), 1);
}

#[test]
fn memory_is_locked_or_the_daemon_does_not_start() {
    let limit = getrlimit(Resource::Memlock);
    let may_lock = setrlimit(Resource::Memlock, Rlimit { maximum: None, ..limit }).is_ok();
    let scratch = Scratch::new().unwrap();
    match start_offline(Ours, scratch.path(), "DisableAllSwap 1\nSandbox 1\nPidFile @/pid") {
        Ok(_daemon) => {
            let pid = pid_in(&scratch.path().join("pid")).unwrap().as_raw_pid();
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let locked = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
            assert_ne!(locked.trim(), "0 kB");
        }
        Err(log) => assert!(!may_lock && log.contains("Cannot keep memory out of swap"), "{log}"),
    }
}
