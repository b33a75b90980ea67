//! A command's end of the command socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use tearless_onion::HsId;
use tearless_torrc::clients::Client;

use super::{Envelope, FORMAT, HostedService, IO_TIMEOUT, NAME, OTHER_VERSION, Request, Setup};
use crate::grant::{Grant, Granted};
use crate::logging::printable;
use crate::status::socket::{self as status_socket, with_short_path};

const MAX_ANSWER_BYTES: u64 = 64 << 20;
/// This question is part of finding a daemon, which a frozen one must not hold up for long.
const SETUP_TIMEOUT: Duration = Duration::from_secs(3);

/// A running daemon, which takes commands. Its calls block.
#[derive(Clone)]
pub struct Commands {
    data_directory: PathBuf,
}

impl Commands {
    /// The socket's name in a `DataDirectory`.
    pub const SOCKET: &str = NAME;

    /// Reaches the daemon that has this `DataDirectory`, or that carries the site of a
    /// `tearless serve` with this directory.
    pub fn open(directory: &Path) -> io::Result<Self> {
        let link = directory.join(status_socket::NAME).read_link().ok();
        let shared = link.as_deref().and_then(Path::parent);
        let daemon = Self { data_directory: shared.unwrap_or(directory).to_owned() };
        daemon.connect().map(|_| daemon)
    }

    /// Its `DataDirectory`.
    pub fn data_directory(&self) -> &Path {
        &self.data_directory
    }

    /// How it was set up.
    pub fn setup(&self) -> Result<Setup> {
        read_answer(&mut self.send(Request::Setup, SETUP_TIMEOUT)?)
    }

    /// The services that it hosts.
    pub fn services(&self) -> Result<Vec<HostedService>> {
        self.ask(Request::Services)
    }

    /// The numbers of the ports on which it listens, once any reload is over.
    pub(crate) fn ports(&self) -> Result<Vec<u16>> {
        self.ask(Request::Ports)
    }

    /// Ends the circuits of one service's visitors, and returns how many there were.
    pub fn disconnect_visitors(&self, service: HsId) -> Result<usize> {
        self.ask(Request::Disconnect { service: *service.as_ref() })
    }

    /// Has a service admit the clients that its directory now lists.
    pub fn follow_clients(&self, service: HsId) -> Result<()> {
        self.ask(Request::FollowClients { service: *service.as_ref() })
    }

    /// Has a service shut a client out for good, and returns how many circuits were ended.
    pub fn revoke_client(&self, service: HsId, client: &Client) -> Result<usize> {
        let name = client.name.clone();
        self.ask(Request::RevokeClient {
            service: *service.as_ref(),
            name,
            key: *client.key.as_bytes(),
        })
    }

    /// Makes a service issue passes under a new key.
    pub fn rotate_pass_key(&self, service: HsId) -> Result<()> {
        self.ask(Request::RotatePassKey { service: *service.as_ref() })
    }

    /// Lets a visitor of any of its services collect passes.
    pub fn grant_passes(&self, Grant { circuit, count }: Grant) -> Result<Granted> {
        self.ask(Request::GrantPasses { circuit, count })
    }

    /// Lets visitors finish for up to `seconds`, and waits until the daemon has exited.
    pub fn drain(&self, seconds: u32) -> Result<()> {
        let mut stream = self.send(Request::Drain { seconds }, IO_TIMEOUT)?;
        read_answer::<()>(&mut stream).context("the daemon has not agreed to drain")?;
        let limit = Duration::from_secs(seconds.into()) + IO_TIMEOUT;
        stream.get_ref().set_read_timeout(Some(limit))?;
        stream.fill_buf().context("the daemon has not exited in time; see its log")?;
        Ok(())
    }

    fn connect(&self) -> io::Result<UnixStream> {
        with_short_path(&self.data_directory, NAME, |path| UnixStream::connect(path))
    }

    fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        read_answer(&mut self.send(request, IO_TIMEOUT)?)
    }

    fn send(&self, request: Request, limit: Duration) -> Result<BufReader<UnixStream>> {
        let line = serde_json::to_string(&Envelope { format: FORMAT, request })? + "\n";
        let mut stream = self.connect().context("the daemon has stopped")?;
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(line.as_bytes()).context("the daemon has stopped")?;
        Ok(BufReader::new(stream))
    }
}

pub(super) fn read_answer<T: DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let mut line = Vec::new();
    let read = stream.by_ref().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line);
    ensure!(
        !read.is_err_and(|it| matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)),
        "the daemon does not answer. It may be frozen, and may yet do this when it wakes"
    );
    ensure!(line.ends_with(b"\n"), "the daemon has stopped");
    let answer: Result<T, String> = serde_json::from_slice(&line).ok().context(OTHER_VERSION)?;
    answer.map_err(|refusal| anyhow!("{}", printable(&refusal)))
}
