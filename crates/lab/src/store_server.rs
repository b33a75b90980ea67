//! A Valkey or Redis server on a private port and socket, for a cluster in the lab.

use std::env;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use crate::ports::Ports;
use crate::process::{Group, POLL_INTERVAL, Process, Scratch};

const PROGRAMS: [&str; 2] = ["valkey-server", "redis-server"];
const UNPACKED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/store/bin/redis-server");
const TIMEOUT: Duration = Duration::from_secs(60);

/// A running server that keeps nothing on disk unless it is told to. Dropping this kills it.
#[derive(Debug)]
pub struct StoreServer {
    process: Option<Process>,
    group: Group,
    program: PathBuf,
    arguments: Vec<String>,
    password: String,
    ports: Ports,
    scratch: Scratch,
}

impl StoreServer {
    /// The first `valkey-server` or `redis-server` on `$PATH`, or else the one that `cargo xtask test`
    /// unpacks.
    pub fn find() -> Result<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path).flat_map(|it| PROGRAMS.map(|name| it.join(name)));
        on_path.chain([UNPACKED.into()]).find(|file| file.is_file()).context(
            "cannot find valkey-server or redis-server. Install one, such as with `apt install \
             valkey-server` or `apt install redis-server`, or run `cargo xtask store` in the source \
             tree",
        )
    }

    /// Starts one with a random password, and waits until it answers.
    pub fn start() -> Result<Self> {
        Self::start_with(&[])
    }

    /// Starts one with further `arguments`, which override ours.
    pub fn start_with(arguments: &[&str]) -> Result<Self> {
        let mut server = Self {
            process: None,
            group: Group::new()?,
            program: Self::find()?,
            arguments: arguments.iter().map(|&it| it.to_owned()).collect(),
            password: format!("{:032x}", rand::random::<u128>()),
            ports: Ports::anywhere(1)?,
            scratch: Scratch::new()?,
        };
        server.restart()?;
        Ok(server)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports.first()).into()
    }

    /// The Unix socket on which it listens too.
    pub fn socket(&self) -> PathBuf {
        self.scratch.path().join("socket")
    }

    /// The password of its default user.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// The value for `HiddenServiceCluster` that names its port.
    pub fn url(&self) -> String {
        format!("redis://:{}@{}", self.password, self.address())
    }

    /// The value that names its socket.
    pub fn socket_url(&self) -> String {
        format!("unix://:{}@{}", self.password, self.socket().display())
    }

    /// The directory in which `SAVE` writes `dump.rdb`.
    pub fn directory(&self) -> &Path {
        self.scratch.path()
    }

    /// Kills it with SIGKILL.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it if it runs, and starts it at the same address. It comes back empty, or with what it
    /// held at the last `SAVE`.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        let mut command = Command::new(&self.program);
        command.args(["--bind", "127.0.0.1", "--port", &self.ports.first().to_string()]);
        command.args(["--save", "", "--requirepass", &self.password]);
        command.arg("--unixsocket").arg(self.socket()).arg("--dir").arg(self.directory());
        command.args(&self.arguments);
        let mut process = self.group.spawn(&mut command, &self.directory().join("log"))?;
        let deadline = Instant::now() + TIMEOUT;
        while self.command(&["PING"]).is_err() {
            process.check_running()?;
            ensure!(Instant::now() < deadline, "the store is silent; {}", process.log_excerpt());
            thread::sleep(POLL_INTERVAL / 5);
        }
        self.process = Some(process);
        Ok(())
    }

    /// Stops it without closing its connections, as a partition would, or lets it go on.
    pub fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        let process = self.process.as_mut().context("the store has been killed")?;
        process.signal(if is_frozen { Signal::STOP } else { Signal::CONT })
    }

    /// How many items its sets hold in all, which are the proofs and passes that it has recorded.
    pub fn recorded(&self) -> Result<u64> {
        let mut total = 0;
        for key in self.command(&["KEYS", "*"])? {
            if self.command(&[&b"TYPE"[..], &key])?.concat() == b"set" {
                let count = self.command(&[&b"SCARD"[..], &key])?.concat();
                total += String::from_utf8(count)?.parse::<u64>()?;
            }
        }
        Ok(total)
    }

    /// Runs a command, such as `INFO memory`, and returns the strings and numbers of its reply.
    pub fn command(&self, words: &[impl AsRef<[u8]>]) -> Result<Vec<Vec<u8>>> {
        let mut socket = UnixStream::connect(self.socket())?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let mut request = format!("AUTH {}\r\n*{}\r\n", self.password, words.len()).into_bytes();
        for word in words.iter().map(AsRef::as_ref) {
            request.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        }
        socket.write_all(&request)?;
        let mut replies = BufReader::new(socket);
        read_reply(&mut replies)?;
        read_reply(&mut replies)
    }
}

/// Reads one reply (<https://valkey.io/topics/protocol/>), and flattens its arrays.
fn read_reply(replies: &mut BufReader<UnixStream>) -> Result<Vec<Vec<u8>>> {
    let mut line = String::new();
    replies.read_line(&mut line)?;
    match line.trim_end().split_at_checked(1) {
        Some(("+" | ":", text)) => Ok(vec![text.into()]),
        Some(("$" | "*", "-1")) => Ok(Vec::new()),
        Some(("$", length)) => {
            let length = length.parse()?;
            let mut bytes = vec![0; length + 2];
            replies.read_exact(&mut bytes)?;
            bytes.truncate(length);
            Ok(vec![bytes])
        }
        Some(("*", count)) => {
            let items = (0..count.parse::<usize>()?).map(|_| read_reply(replies));
            Ok(items.collect::<Result<Vec<_>>>()?.concat())
        }
        _ => bail!("the store answered {line:?}"),
    }
}
