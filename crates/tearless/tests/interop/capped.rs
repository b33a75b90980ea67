//! The daemon under the kernel's limits on memory and CPU time, against a torrc and local peers
//! that never end. It needs no network.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use rustix::fs::{CWD, Mode, mkfifoat};
use tearless_lab::Scratch;

use crate::harness::{PATIENCE, TEARLESS, eventually};
use crate::operating::ask;

const MEBIBYTES: usize = 64;
const CPU_SECONDS: u32 = 60;
/// The only authority, which takes connections and never speaks.
static AUTHORITY: LazyLock<TcpListener> =
    LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());

fn capped(mebibytes: usize, home: &Path, lines: &str) -> Command {
    let torrc = home.join("torrc");
    let at = AUTHORITY.local_addr().unwrap();
    let port = at.port();
    let key = "a".repeat(40);
    let text = format!(
        "DirAuthority mute orport={port} v3ident={key} {at} {key}\n\
         DataDirectory @/data\nNumCPUs 2\n{lines}"
    );
    fs::write(&torrc, text.replace('@', home.to_str().unwrap())).unwrap();
    let limits = format!("ulimit -c 0; ulimit -d {}; ulimit -t {CPU_SECONDS}", mebibytes << 10);
    let mut command = Command::new("sh");
    command.args(["-ec", &format!(r#"{limits}; exec "$@""#), "sh", TEARLESS]);
    command.args(["--defaults-torrc", "/dev/null", "-f"]).arg(torrc);
    command
}

#[test]
fn include_loops_and_endless_files_are_refused() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let include = |name| format!("%include @/{name}\n");
    let write = |name: &str, text: String| {
        fs::write(home.join(name), text.replace('@', home.to_str().unwrap())).unwrap();
    };
    write("loop", include("loop".to_owned()));
    (0..30).for_each(|level| write(&level.to_string(), include((level + 1).to_string()).repeat(2)));
    write("30", String::new());
    let verify = |mebibytes, name: &str| {
        let mut command = capped(mebibytes, home, &format!("%include {name}"));
        command.arg("--verify-config").output().unwrap()
    };
    for (name, refusal) in [("@/loop", "itself"), ("@/0", "10000 files"), ("/dev/zero", "4 MB")] {
        let output = verify(MEBIBYTES, name);
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.code() == Some(1) && text.contains(refusal), "{name}: {output:?}");
    }
    let starved = verify(3, "/dev/zero").stdout;
    assert!(!String::from_utf8_lossy(&starved).contains("4 MB"), "the cap does not bite");
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ended = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn a_page_that_fills_the_socks_port_leaves_no_line_in_the_default_log() {
    let scratch = Scratch::new().unwrap();
    let home = scratch.path();
    let lines = format!(
        "SocksPort unix:@/data/socks\nLog notice file @/notice\nLog info file @/info\n\
         __OwningControllerProcess {}",
        std::process::id()
    );
    let inner = capped(MEBIBYTES, home, &lines);
    let mut command = Command::new("sh");
    // This leaves room for 91 connections.
    command.args(["-ec", r#"ulimit -n 200; exec "$@""#, "sh"]);
    command.arg(inner.get_program()).args(inner.get_args()).stdout(Stdio::null());
    let _daemon = Running(command.spawn().unwrap());
    let connect = || UnixStream::connect(home.join("data/socks"));
    eventually(|| connect().is_ok());

    let _held: Vec<_> = (0..100).map(|_| connect().unwrap()).collect();
    let has_line = |log| {
        fs::read_to_string(home.join(log)).is_ok_and(|text| text.contains("refusing any more"))
    };
    eventually(|| has_line("info"));
    assert!(!has_line("notice") && home.join("notice").exists());
}

#[test]
fn silent_slow_and_endless_control_and_socks_peers_are_dropped() {
    let scratch = Scratch::new().unwrap();
    let lines = format!(
        "SocksPort unix:@/data/socks\nControlSocket @/data/control\nSocksTimeout 5\n\
         __OwningControllerProcess {}",
        std::process::id()
    );
    let daemon = capped(MEBIBYTES, scratch.path(), &lines).stdout(Stdio::null()).spawn();
    let _daemon = Running(daemon.unwrap());
    let connect = |name| {
        let stream = UnixStream::connect(scratch.path().join("data").join(name))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        std::io::Result::Ok(stream)
    };
    eventually(|| connect("control").is_ok() && connect("socks").is_ok());
    let open = |name, opening: &[u8]| {
        let mut stream = connect(name).unwrap();
        let _may_be_closed = stream.write_all(opening);
        stream
    };

    let chunk = vec![b'a'; 1 << 20];
    let socks4 = [4, 1, 0, 80, 0, 0, 0, 1];
    for (name, opening) in
        [("control", &b""[..]), ("control", b"AUTHENTICATE\n+A\n"), ("socks", &socks4)]
    {
        let mut stream = open(name, opening);
        let refusal = (0..2 * MEBIBYTES).find_map(|_| stream.write_all(&chunk).err());
        assert_ne!(refusal.unwrap().kind(), ErrorKind::WouldBlock);
    }

    // Every other one sends a byte each second.
    let kinds = [("control", &b"A"[..]), ("socks", &[5, 255])];
    let mut peers: Vec<_> = (0..200)
        .map(|number| (number % 4 < 2, open(kinds[number % 2].0, kinds[number % 2].1)))
        .collect();
    for _ in 0..PATIENCE.as_secs() {
        peers.retain_mut(|(trickles, stream)| {
            stream.set_nonblocking(true).unwrap();
            let _may_be_closed = stream.write(&[0][..usize::from(*trickles)]);
            stream.read(&mut [0; 64]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
        if peers.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    assert_eq!(peers.len(), 0);
    let mut reply = String::new();
    open("control", b"AUTHENTICATE\nQUIT\n").read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("250 OK"), "{reply}");
}

#[test]
fn a_reply_that_repeats_a_long_value_is_refused_and_the_daemon_goes_on() {
    let scratch = Scratch::new().unwrap();
    let lines = "SocksPort 0\nDisableNetwork 1\nControlSocket @/data/control";
    let daemon = capped(MEBIBYTES, scratch.path(), lines).stdout(Stdio::null()).spawn();
    let _daemon = Running(daemon.unwrap());
    let socket = scratch.path().join("data/control");
    eventually(|| UnixStream::connect(&socket).is_ok());
    let value = "a".repeat(900_000);
    assert!(ask(&socket, &format!("SETCONF ContactInfo={value}")).contains("250 OK\n250 OK"));
    for (command, key) in [("GETINFO", " config-text"), ("GETCONF", " ContactInfo")] {
        let refusal = ask(&socket, &format!("{command}{}", key.repeat(1000)));
        assert!(refusal.contains("551 The reply would be too long"), "{refusal:.200}");
        assert_eq!(ask(&socket, &format!("{command}{key}{key}")).matches(&value).count(), 2);
    }
}

#[test]
fn a_pipe_or_a_huge_file_in_place_of_any_of_ours_is_refused_at_once() {
    let lines = format!(
        "SocksPort 0\nDisableNetwork 1\nPidFile @/pid\nLog notice stdout\nLog warn file @/log\n\
         %include @/more\n__OwningControllerProcess {}\nHiddenServiceDir @/keys\n\
         HiddenServicePort 80\nHiddenServiceOnionPass pow",
        std::process::id()
    );
    let that_are_read = [
        "keys/hs_ed25519_secret_key",
        "keys/hs_ed25519_public_key",
        "keys/hostname",
        "keys/onion_pass/keys",
        "data/tearless-guards.json",
        "more",
    ];
    let pipes = that_are_read.into_iter().chain(["data/lock", "pid", "log"]);
    let huge_files = that_are_read.map(|name| (name, false));
    for (name, is_pipe) in pipes.map(|name| (name, true)).chain(huge_files) {
        let scratch = Scratch::new().unwrap();
        let home = scratch.path();
        let path = scratch.path().join(name);
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap()).unwrap();
        if name != "more" {
            fs::write(home.join("more"), "").unwrap();
        }
        if name == "keys/hs_ed25519_public_key" {
            let secret = [&b"== ed25519v1-secret: type0 ==\0\0\0"[..], &[64; 64]].concat();
            fs::write(home.join("keys/hs_ed25519_secret_key"), secret).unwrap();
        }
        if is_pipe {
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
        } else {
            File::create(&path).unwrap().set_len(10 << 30).unwrap();
        }
        let output = File::create(home.join("output")).unwrap();
        let mut command = capped(MEBIBYTES, home, &lines);
        command.stdout(output.try_clone().unwrap()).stderr(output);
        let mut daemon = Running(command.spawn().unwrap());
        eventually(|| daemon.0.try_wait().unwrap().is_some());
        let text = fs::read_to_string(home.join("output")).unwrap();
        let cause = if is_pipe { "named pipe" } else { " over " };
        let explains = |line: &str| line.contains(name) && line.contains(cause);
        assert!(text.lines().any(explains), "{name}: {text}");
        assert_eq!(daemon.0.wait().unwrap().code(), Some(1), "{name}");
    }
}

#[test]
fn pipes_that_appear_later_do_not_hang_a_reload() {
    let scratch = Scratch::new().unwrap();
    let lines = "SocksPort 0\nDisableNetwork 1\nControlSocket @/data/control\n\
                 HiddenServiceDir @/keys\nHiddenServicePort 80";
    let output = File::create(scratch.path().join("output")).unwrap();
    let daemon = capped(MEBIBYTES, scratch.path(), lines).stdout(output).spawn();
    let _daemon = Running(daemon.unwrap());
    let socket = scratch.path().join("data/control");
    eventually(|| UnixStream::connect(&socket).is_ok());
    ask(&socket, "GETINFO version");
    for (name, warning) in
        [("keys/hs_ed25519_secret_key", "is missing or unusable"), ("torrc", "named pipe")]
    {
        fs::remove_file(scratch.path().join(name)).unwrap();
        mkfifoat(CWD, scratch.path().join(name), Mode::RUSR | Mode::WUSR).unwrap();
        ask(&socket, "SIGNAL RELOAD");
        eventually(|| fs::read_to_string(scratch.path().join("output")).unwrap().contains(warning));
    }
}
