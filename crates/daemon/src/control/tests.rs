//! A control port over services that only record what they are asked.

mod attacks;
mod client;
mod commands;
mod properties;

use std::sync::Mutex;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tor_hscrypto::pk::HsId;

use super::onion_pass::Refusal;
use super::*;

const ADDRESS: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd";
const LOGIN: &str = "AUTHENTICATE \"open \\\"sesame\\\"\"\r\n";
const PASSWORD: &[u8] = b"open \"sesame\"";

/// Has the service at [`ADDRESS`], and refuses circuits 0 to 2 each in its own way.
#[derive(Default)]
struct Services(Mutex<Vec<String>>);

impl Services {
    fn done(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

impl Passes for Services {
    fn grant(&self, circuit: u32, count: u32) -> Result<(), Refusal> {
        match circuit {
            0 => return Err(Refusal::UnknownCircuit),
            1 => return Err(Refusal::NotEnabled),
            2 => return Err(Refusal::Failed("full\r\n250 OK".into())),
            _ => self.0.lock().unwrap().push(format!("{count} to {circuit}")),
        }
        Ok(())
    }

    fn rotate(&self, address: HsId) -> Result<(), Refusal> {
        if onion_pass::bare(address) != ADDRESS {
            return Err(Refusal::UnknownService);
        }
        self.0.lock().unwrap().push("rotated".into());
        Ok(())
    }
}

fn daemon(services: &Arc<Services>) -> Daemon {
    Daemon {
        torrc: Some("/etc/a\r\n250 b".into()),
        socks_listeners: vec![Listen::Tcp(([127, 0, 0, 1], 9050).into())],
        circuits: Box::new(Vec::new),
        passes: services.clone(),
        events: Events::default(),
        shutdown: Arc::default(),
    }
}

/// A server that is reached through memory.
struct Port {
    server: Arc<Server>,
    services: Arc<Services>,
}

impl Port {
    /// Takes a cookie, and two passwords of which [`PASSWORD`] is the second.
    fn locked() -> Self {
        Self::new(Credentials {
            cookie: Some((Cookie::generate(), "/a\"\n".into())),
            passwords: vec![HashedPassword::new(b"other"), HashedPassword::new(PASSWORD)],
        })
    }

    fn open() -> Self {
        Self::new(Credentials { cookie: None, passwords: Vec::new() })
    }

    fn new(credentials: Credentials) -> Self {
        let services = Arc::default();
        let listeners = vec![Listen::Unix("/run/a b".into())];
        let server = Arc::new(Server { daemon: daemon(&services), credentials, listeners });
        Self { server, services }
    }

    /// The connection holds 4 KiB each way. The task ends when the server lets go of it.
    fn connect(&self) -> (DuplexStream, tokio::task::JoinHandle<()>) {
        let ((ours, theirs), server) = (tokio::io::duplex(4096), self.server.clone());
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
