//! What a confined process can and cannot do. Confinement is for good, so each case runs in a process
//! of its own, and then once more without the sandbox to show that nothing else stopped it.

use std::fs::File;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Signal, getppid, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tearless_host::file;

use super::*;

const HOME: &str = "TEARLESS_TEST_SANDBOX_HOME";
const TORRC: &str = "Sandbox 1\nDataDirectory @/data\nLog notice file @/log\n%include @/*.conf\n\
    ControlSocket @/run/control\nCookieAuthentication 1\nCookieAuthFile @/cookie\n\
    HiddenServiceDir @/site\nHiddenServicePort 80\n";

/// In the test's own process, runs it again in another with a new home, and returns `None`. In that
/// one it returns the home.
fn in_own_process(cases: &[&str]) -> Option<(PathBuf, String)> {
    if let Some(home) = std::env::var_os(HOME).map(PathBuf::from) {
        let case = fs::read_to_string(home.join("case")).unwrap();
        return Some((home, case));
    }
    for case in cases {
        let home = tempfile::tempdir().unwrap();
        let path = |name| home.path().join(name);
        fs::create_dir(path("data")).unwrap();
        fs::create_dir(path("site")).unwrap();
        fs::write(path("torrc"), TORRC.replace('@', home.path().to_str().unwrap())).unwrap();
        for name in ["case", "stranger", "linked"] {
            fs::write(path(name), case).unwrap();
        }
        symlink(path("linked"), path("site/ob_config")).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        let output = command.env(HOME, home.path()).output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains("1 passed"), "{case}: {said}");
    }
    None
}

fn confine_in(home: &Path) -> anyhow::Result<()> {
    let torrc = Some(home.join("torrc"));
    let sources = Sources { defaults: Some("/dev/null".into()), torrc, ..Sources::default() };
    let mut report = Report::default();
    let config = Config::interpret(&sources.read(&mut report), &mut report).unwrap();
    confine_this_thread(&config, &sources, &report)
}

#[test]
fn a_confined_daemon_reaches_no_strangers_file_and_starts_no_program() {
    let Some((home, case)) = in_own_process(&["confined", "free"]) else { return };
    let is_free = case == "free";
    let parent = getppid().unwrap();
    if !is_free {
        confine_in(&home).unwrap();
    }
    let attack = move || {
        let stranger = home.join("stranger");
        let mode = |mode| fs::set_permissions(home.join("site"), fs::Permissions::from_mode(mode));
        let socket = |family, kind| rustix::net::socket(family, kind, None).map(drop);
        let attempts: [(&str, io::Result<()>); 15] = [
            ("reading beside the torrc", fs::read(&stranger).map(drop)),
            ("reading through the deputy", file::read(&stranger, 99).map(drop)),
            (
                "reading past an own directory",
                file::read(&home.join("data/../stranger"), 99).map(drop),
            ),
            ("reading the users", file::read(Path::new("/etc/passwd"), 1 << 20).map(drop)),
            ("listing /etc", fs::read_dir("/etc").map(drop)),
            ("writing", File::options().append(true).open(&stranger).map(drop)),
            ("creating", file::replace(&home.join("more.conf"), b"", file::PRIVATE)),
            ("linking", symlink(&stranger, home.join("data/link"))),
            ("linking hard", fs::hard_link(&stranger, home.join("data/hard"))),
            ("moving", fs::rename(home.join("case"), home.join("data/case"))),
            ("removing", file::remove(&stranger)),
            ("setting the user id", mode(0o4700)),
            ("running a program", Command::new("/bin/sh").args(["-c", ":"]).status().map(drop)),
            ("signalling", kill_process(parent, Signal::CONT).map_err(Into::into)),
            ("asking netlink", socket(AddressFamily::NETLINK, SocketType::RAW).map_err(Into::into)),
        ];
        for (attempt, outcome) in attempts {
            assert_eq!(outcome.is_ok(), is_free, "{attempt}: {outcome:?}");
        }
        // If this were allowed, it would get as far as finding no such program.
        let becoming = Command::new("/no such program").exec();
        assert_eq!(becoming.kind() == io::ErrorKind::NotFound, is_free, "{becoming}");
    };
    std::thread::spawn(attack).join().unwrap();
}

#[test]
fn a_confined_daemon_still_has_its_own_files_by_name() {
    let Some((home, _)) = in_own_process(&["confined"]) else { return };
    confine_in(&home).unwrap();
    for name in ["torrc", "torrc.orig.1", "cookie", "data/state", "site/hostname"] {
        let path = home.join(name);
        file::replace(&path, b"new", 0o640).unwrap();
        assert_eq!(file::read(&path, 3).unwrap(), b"new", "{name}");
        file::remove(&path).unwrap();
    }
    assert_eq!(file::read(&home.join("site/ob_config"), 99).unwrap(), b"confined");
    let log = file::open(&home.join("log"), File::options().append(true).create(true)).unwrap();
    io::Write::write_all(&mut &log, b"line").unwrap();
    drop(std::os::unix::net::UnixListener::bind(home.join("run/control")).unwrap());
    file::remove(&home.join("run/control")).unwrap();
    drop(std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
}

#[test]
fn a_kernel_that_cannot_confine_stops_the_start() {
    let Some((home, case)) = in_own_process(&["Landlock", "seccomp"]) else { return };
    let call =
        if case == "Landlock" { libc::SYS_landlock_create_ruleset } else { libc::SYS_seccomp };
    let older_kernel = SeccompFilter::new(
        [(call, Vec::new())].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOSYS as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(older_kernel.unwrap()).unwrap()).unwrap();
    let error = confine_in(&home).unwrap_err().to_string();
    assert!(error.contains(&format!("needs {case}")), "{error}");
}
