//! Opens each `SocksPort` and `ControlPort`, and accepts their connections.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tearless_client::{Client, Listener};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::config::listen::{Access, Listen};
use crate::config::socks_policy::SocksPolicy;

/// Accepting fails when descriptors run out, and retrying at once would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) struct Socket {
    /// `Socks` or `Control`, as in tor's log and in the name of the option.
    kind: &'static str,
    bound: Listen,
    acceptor: Acceptor,
}

enum Acceptor {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub(crate) enum Accepted {
    Tcp(TcpStream, IpAddr),
    Unix(UnixStream),
}

impl Socket {
    pub(crate) async fn open(
        kind: &'static str,
        listen: &Listen,
        access: Access,
    ) -> anyhow::Result<Self> {
        let advice = format!("Is another Tearless or tor running? Stop it, or change {kind}Port");
        tracing::info!("Opening {kind} listener on {listen}");
        let (acceptor, bound) = match listen {
            Listen::Tcp(address) => {
                let listener = TcpListener::bind(address).await;
                let listener =
                    listener.with_context(|| format!("Cannot listen on {address}. {advice}"))?;
                let bound = listener.local_addr()?;
                if listen.is_auto() {
                    tracing::info!("{kind} listener listening on port {}.", bound.port());
                }
                (Acceptor::Tcp(listener), Listen::Tcp(bound))
            }
            Listen::Unix(path) => {
                guard_directory(path, kind, access)?;
                let listener = bind_unix(path, access);
                let listener =
                    listener.with_context(|| format!("Cannot listen on {path:?}. {advice}"))?;
                (Acceptor::Unix(listener), listen.clone())
            }
        };
        tracing::info!("Opened {kind} listener connection (ready) on {bound}");
        Ok(Self { kind, bound, acceptor })
    }

    /// Its address, with the port that `auto` became.
    pub(crate) fn bound(&self) -> &Listen {
        &self.bound
    }

    /// Waits for a connection, through any failures.
    pub(crate) async fn accept(&self) -> Accepted {
        let mut warned = false;
        loop {
            let accepted = match &self.acceptor {
                Acceptor::Tcp(listener) => listener.accept().await.map(|(socket, peer)| {
                    let _already_closed = socket.set_nodelay(true);
                    Accepted::Tcp(socket, peer.ip().to_canonical())
                }),
                Acceptor::Unix(listener) => {
                    listener.accept().await.map(|(socket, _)| Accepted::Unix(socket))
                }
            };
            match accepted {
                Ok(accepted) => return accepted,
                Err(_) if warned => {}
                Err(error) => tracing::warn!("Cannot accept a {} connection: {error}.", self.kind),
            }
            warned = true;
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    /// Hands connections to the client for ever.
    pub(crate) async fn serve_socks(
        self,
        client: Client,
        flags: Listener,
        policy: Arc<SocksPolicy>,
    ) {
        loop {
            match self.accept().await {
                Accepted::Tcp(_, peer) if !policy.permits(peer) => {
                    tracing::info!("SocksPolicy refuses {}.", safelog::sensitive(peer));
                }
                Accepted::Tcp(socket, peer) => spawn(&client, socket, flags, Some(peer)),
                Accepted::Unix(socket) => spawn(&client, socket, flags, None),
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Listen::Unix(path) = &self.bound {
            let _already_gone = fs::remove_file(path);
        }
    }
}

fn spawn(
    client: &Client,
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    flags: Listener,
    peer: Option<IpAddr>,
) {
    let client = client.clone();
    tokio::spawn(async move {
        if let Err(error) = client.serve(socket, &flags, peer).await {
            tracing::debug!("A SOCKS connection ended early: {}.", error.kind());
        }
    });
}

/// Some systems ignore a socket's own mode, so as in tor its directory must keep strangers out.
fn guard_directory(socket: &Path, kind: &str, access: Access) -> anyhow::Result<()> {
    let Some(directory) = socket.parent().filter(|_| !access.world_writable) else { return Ok(()) };
    let mode = if access.group_writable { 0o750 } else { 0o700 };
    if !directory.exists() {
        let created = DirBuilder::new().mode(mode).create(directory);
        created.with_context(|| format!("Cannot create {directory:?} for the {kind}Port"))?;
    }
    let found = fs::metadata(directory)?.mode() & 0o777;
    let forbidden = if access.relax_dir_mode_check { 0o022 } else { !mode };
    ensure!(
        found & forbidden == 0,
        "{directory:?} holds a {kind}Port but has mode {found:o}. Give it mode {mode:o}, or add \
         WorldWritable to that {kind}Port."
    );
    Ok(())
}

fn bind_unix(path: &Path, access: Access) -> io::Result<UnixListener> {
    // A socket that nobody answers on is left from a crash. Anything else is not ours to remove.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|meta| meta.file_type().is_socket());
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    let mode = match (access.world_writable, access.group_writable) {
        (true, _) => 0o666,
        (_, true) => 0o660,
        _ => 0o600,
    };
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}
