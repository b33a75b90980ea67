//! The socket in the data directory through which our own commands act on a running daemon
//! (`docs/reference/files.md`). Only the daemon's user and root can connect to it.
//!
//! A connection carries one request and one answer, each a line of JSON. The request is
//! `{"format":1,"request":…}`, and the answer `{"Ok":…}` or `{"Err":"why"}`. Requests are understood
//! only by the version that makes them. After the answer to a drain, the connection lasts as long as
//! the process.

mod client;
#[cfg(test)]
pub(crate) mod fuzz;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tearless_host::{Connection, Duplex};
use tearless_onion::inspect::Inspector;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use crate::socket::{ListenerKind, Socket};
use crate::status::socket::with_short_path;
pub use client::Commands;

const NAME: &str = "tearless-command";
const FORMAT: u32 = 1;
const MAX_REQUEST_BYTES: u64 = 4096;
const IO_TIMEOUT: Duration = Duration::from_secs(30);
const OTHER_VERSION: &str =
    "the daemon is of another version; restart it, or use its own executable";

/// What a command asks. A `service` is the identity in an onion address.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Setup,
    Services,
    Ports,
    Disconnect { service: [u8; 32] },
    Drain { seconds: u32 },
    FollowClients { service: [u8; 32] },
    RevokeClient { service: [u8; 32], name: String, key: [u8; 32] },
    RotatePassKey { service: [u8; 32] },
    GrantPasses { circuit: u32, count: u32 },
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    request: Request,
}

/// How a daemon was set up. Its paths are absolute, and are no `PathBuf`s because those cannot be
/// sent as JSON unless they are UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// Its torrc, unless that came through a pipe.
    pub torrc: Option<OsString>,
    /// The torrc lines in force that say whose passes its wallet keeps.
    pub wallet_lines: Vec<String>,
}

/// A service that a daemon hosts.
#[derive(Clone, Serialize, Deserialize)]
pub struct HostedService {
    /// The identity in its onion address.
    pub identity: [u8; 32],
    /// Its `HiddenServiceDir`. A controller's service has none.
    pub directory: Option<OsString>,
    /// The torrc lines in force below its `HiddenServiceDir`, with any store's password.
    pub lines: Vec<String>,
    /// The keys of the clients that it admits. `None` if everyone may visit.
    pub clients: Option<Vec<[u8; 32]>>,
}

/// What the daemon does for a request.
pub(crate) trait Obey: Clone + Send + Sync + 'static {
    /// Returns the answer. For a drain, it only agrees.
    fn obey(&self, request: Request) -> anyhow::Result<Value>;
    /// Has the daemon exit within `limit`.
    fn drain(&self, limit: Duration);
}

pub(crate) fn open(data_directory: &Path) -> anyhow::Result<Socket> {
    let path = data_directory.join(NAME);
    let socket = with_short_path(data_directory, NAME, |alias| {
        Socket::private(ListenerKind::Command, &path, alias)
    });
    socket.with_context(|| format!("cannot listen on {path:?}"))
}

/// Answers on `socket` for ever.
pub(crate) async fn accept(socket: Socket, inspector: Inspector, daemon: impl Obey) {
    let attend = |mut stream: Connection, _| {
        let daemon = daemon.clone();
        Some(async move {
            let exchange = answer(&mut stream, |request| daemon.obey(request));
            let outcome = timeout(IO_TIMEOUT, exchange).await;
            if let Ok(Ok(Some(limit))) = outcome {
                // The exit closes it. Whoever waits for that finds the data directory free.
                std::mem::forget(stream);
                daemon.drain(limit);
            }
        })
    };
    socket.serve(&inspector, attend).await;
}

/// Returns the time for a drain, if that is what was asked.
async fn answer(
    stream: &mut impl Duplex,
    obey: impl FnOnce(Request) -> anyhow::Result<Value>,
) -> io::Result<Option<Duration>> {
    let mut line = Vec::new();
    BufReader::new((&mut *stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await?;
    if !line.ends_with(b"\n") {
        return Ok(None);
    }
    let envelope = serde_json::from_slice::<Envelope>(&line).ok();
    let request = envelope.filter(|it| it.format == FORMAT).map(|it| it.request);
    let drain = match request {
        Some(Request::Drain { seconds }) => Some(Duration::from_secs(seconds.into())),
        _ => None,
    };
    let outcome = request.context(OTHER_VERSION).and_then(obey);
    let outcome = outcome.map_err(|error| format!("{error:#}"));
    stream.write_all((serde_json::to_string(&outcome)? + "\n").as_bytes()).await?;
    Ok(drain.filter(|_| outcome.is_ok()))
}
