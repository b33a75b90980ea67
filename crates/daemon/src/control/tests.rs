//! A control port over a daemon that has no network, and issuers that only record what they are
//! asked.

mod attacks;
mod circuit_reports;
mod client;
mod commands;
mod health;
mod properties;
mod reference;
mod reloading;
mod services;
mod streams;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tearless_onion::HsId;
use tearless_onion::config::DirectoryLock;
use tearless_torrc::key_text::{bare, parse_address};
use tearless_torrc::{Control, HashedPassword};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::authentication::{Cookie, Credentials};
use super::events::EventType;
use super::onion_pass::{PassIssuers, PassRefusal};
use super::session::Server;
use super::*;
use crate::daemon::Daemon;
use crate::running_config::RunningConfig;

const ADDRESS: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";
const LOGIN: &str = "AUTHENTICATE \"open \\\"sesame\\\"\"\r\n";
const PASSWORD: &[u8] = b"open \"sesame\"";

/// Has the service at [`ADDRESS`], and refuses circuits 0 to 2 each in its own way.
#[derive(Default)]
struct RecordingIssuers(Mutex<Vec<String>>);

impl RecordingIssuers {
    fn done(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl PassIssuers for RecordingIssuers {
    fn grant(&self, circuit: u32, count: u32) -> Result<(), PassRefusal> {
        match circuit {
            0 => return Err(PassRefusal::UnknownCircuit),
            1 => return Err(PassRefusal::NotEnabled),
            2 => return Err(PassRefusal::Failed("full\r\n250 OK".into())),
            _ => self.0.lock().unwrap().push(format!("{count} to {circuit}")),
        }
        Ok(())
    }

    fn rotate(&self, address: HsId) -> Result<(), PassRefusal> {
        if bare(address) != ADDRESS {
            return Err(PassRefusal::UnknownService);
        }
        self.0.lock().unwrap().push("rotated".into());
        Ok(())
    }
}

/// The authority never has to exist.
const OFFLINE: &str = "DisableNetwork 1\nDirAuthority absent orport=1 \
    v3ident=aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa 127.0.0.1:2 \
    bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb\nDataDirectory @\n";

/// A torrc in a new directory, for which `@` stands.
struct Home(TempDir);

impl Home {
    fn new(lines: &str) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        home.write(lines);
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn torrc(&self) -> PathBuf {
        self.path("a\r\n250 b")
    }

    fn expand(&self, text: &str) -> String {
        text.replace('@', self.0.path().to_str().unwrap())
    }

    fn write(&self, lines: &str) {
        std::fs::write(self.torrc(), self.expand(&format!("{OFFLINE}{lines}"))).unwrap();
    }

    fn daemon(&self) -> Arc<Daemon> {
        let lock = DirectoryLock::take(self.0.path()).unwrap();
        Daemon::new(RunningConfig::from_file(&self.torrc()), lock, Subscribers::default()).unwrap()
    }
}

/// A server that is reached through memory.
struct TestServer {
    daemon: Arc<Daemon>,
    shared: Arc<Server>,
    issuers: Arc<RecordingIssuers>,
    home: Home,
}

impl TestServer {
    /// Takes a cookie, and two passwords of which [`PASSWORD`] is the second.
    fn locked() -> Self {
        Self::new(Credentials {
            cookie: Some((Cookie::generate().into(), "/a\"\n".into())),
            passwords: vec![HashedPassword::new(b"other"), HashedPassword::new(PASSWORD)],
        })
    }

    fn open() -> Self {
        Self::new(Credentials { cookie: None, passwords: Vec::new() })
    }

    fn new(credentials: Credentials) -> Self {
        Self::at(Home::new(""), credentials)
    }

    /// Takes [`LOGIN`]. Its daemon has opened what `lines` ask for.
    async fn started(lines: &str) -> Self {
        let server =
            Self::at(Home::new(lines), Credentials { cookie: None, passwords: Vec::new() });
        server.daemon.start().await.unwrap();
        server
    }

    fn at(home: Home, credentials: Credentials) -> Self {
        let daemon = home.daemon();
        let issuers = Arc::<RecordingIssuers>::default();
        let context = daemon.control.clone();
        let shared = Arc::new(Server { context, issuers: issuers.clone(), credentials });
        Self { daemon, shared, issuers, home }
    }

    /// The replies to `commands`, each line ended by a plain newline.
    async fn ask(&self, commands: &str) -> String {
        let replies = self.say(&self.home.expand(&format!("{LOGIN}{commands}\r\n"))).await;
        replies.strip_prefix("250 OK\r\n").unwrap().replace("\r\n", "\n")
    }

    /// The connection holds 4 KiB each way. The task ends when the server lets go of it.
    fn connect(&self) -> (DuplexStream, tokio::task::JoinHandle<()>) {
        let (ours, theirs) = tokio::io::duplex(4096);
        let server = self.shared.clone();
        (ours, tokio::spawn(async move { connection::serve(theirs, &server).await }))
    }

    /// Says `text` on a new connection, and returns all that comes back.
    async fn say(&self, text: &str) -> String {
        finish(self.connect().0, text).await
    }

    /// The code of each reply to `text`.
    async fn codes(&self, text: &str) -> String {
        let replies = self.say(text).await;
        let codes = replies.lines().filter(|line| line.get(3..4) == Some(" "));
        codes.map(|line| &line[..3]).collect::<Vec<_>>().join(" ")
    }

    /// A connection that has logged in and asked for `events`.
    async fn subscribe(&self, events: &str) -> (DuplexStream, tokio::task::JoinHandle<()>) {
        let (mut stream, task) = self.connect();
        stream.write_all(format!("{LOGIN}SETEVENTS {events}\r\n").as_bytes()).await.unwrap();
        let mut replies = [0; 16];
        stream.read_exact(&mut replies).await.unwrap();
        assert_eq!(&replies, b"250 OK\r\n250 OK\r\n");
        (stream, task)
    }
}

async fn finish(stream: DuplexStream, text: &str) -> String {
    let (mut input, mut output) = tokio::io::split(stream);
    let mut replies = String::new();
    let write = async {
        let _may_be_cut_off = output.write_all(text.as_bytes()).await;
        output.shutdown().await.unwrap();
    };
    tokio::join!(write, input.read_to_string(&mut replies)).1.unwrap();
    replies
}
