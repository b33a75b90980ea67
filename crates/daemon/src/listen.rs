//! Opens each `SocksPort`, and hands its connections to the client.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tearless_client::{Client, Listener};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};

use crate::config::socks::{Listen, SocksPort};
use crate::config::socks_policy::SocksPolicy;

/// Accepting fails when descriptors run out, and retrying at once would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(crate) enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl Socket {
    pub(crate) async fn open(port: &SocksPort) -> anyhow::Result<Self> {
        const ADVICE: &str = "Is another Tearless or tor running? Stop it, or change SocksPort";
        let (socket, name) = match &port.listen {
            Listen::Tcp(address) => {
                let listener = TcpListener::bind(address).await;
                let listener =
                    listener.with_context(|| format!("Cannot listen on {address}. {ADVICE}"))?;
                let bound = listener.local_addr()?;
                if address.port() == 0 {
                    tracing::info!("Socks listener listening on port {}.", bound.port());
                }
                (Self::Tcp(listener), bound.to_string())
            }
            Listen::Unix(path) => {
                guard_directory(path, port)?;
                let listener = bind_unix(path, port);
                let listener =
                    listener.with_context(|| format!("Cannot listen on {path:?}. {ADVICE}"))?;
                (Self::Unix(listener, path.clone()), path.display().to_string())
            }
        };
        tracing::info!("Opened Socks listener connection (ready) on {name}");
        Ok(socket)
    }

    /// Accepts connections for ever.
    pub(crate) async fn serve(self, client: Client, flags: Listener, policy: Arc<SocksPolicy>) {
        let mut warned = false;
        loop {
            let accepted = match &self {
                Self::Tcp(listener) => listener.accept().await.map(|(socket, peer)| {
                    let peer = peer.ip().to_canonical();
                    if !policy.permits(peer) {
                        tracing::info!("SocksPolicy refuses {}.", safelog::sensitive(peer));
                    } else if socket.set_nodelay(true).is_ok() {
                        spawn(&client, socket, flags, Some(peer));
                    }
                }),
                Self::Unix(listener, _) => {
                    listener.accept().await.map(|(socket, _)| spawn(&client, socket, flags, None))
                }
            };
            if let Err(error) = &accepted {
                if !warned {
                    tracing::warn!("Cannot accept a SOCKS connection: {error}.");
                }
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
            warned = accepted.is_err();
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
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
fn guard_directory(socket: &Path, port: &SocksPort) -> anyhow::Result<()> {
    let Some(directory) = socket.parent().filter(|_| !port.world_writable) else { return Ok(()) };
    let mode = if port.group_writable { 0o750 } else { 0o700 };
    if !directory.exists() {
        let created = DirBuilder::new().mode(mode).create(directory);
        created.with_context(|| format!("Cannot create {directory:?} for the SocksPort"))?;
    }
    let found = fs::metadata(directory)?.mode() & 0o777;
    let forbidden = if port.relax_dir_mode_check { 0o022 } else { !mode };
    ensure!(
        found & forbidden == 0,
        "{directory:?} holds a SocksPort but has mode {found:o}. Give it mode {mode:o}, or add \
         WorldWritable to that SocksPort."
    );
    Ok(())
}

fn bind_unix(path: &Path, port: &SocksPort) -> io::Result<UnixListener> {
    // A socket that nobody answers on is left from a crash. Anything else is not ours to remove.
    let is_socket = fs::symlink_metadata(path).is_ok_and(|meta| meta.file_type().is_socket());
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    let mode = match (port.world_writable, port.group_writable) {
        (true, _) => 0o666,
        (_, true) => 0o660,
        _ => 0o600,
    };
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    Ok(listener)
}
