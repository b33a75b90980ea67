//! Opens a listening socket, and takes its connections or datagrams within the limits of its kind.

pub(crate) mod rehearsal;

use std::fmt;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::net::{AddressFamily, SocketType, sockopt};
use tearless_host::{Connection, descriptors};
use tearless_onion::inspect::Inspector;
use tearless_torrc::{Access, Listen, PortKind};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Accepting fails when descriptors run out, and retrying at once would spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);
const BACKLOG: u32 = 1024;

/// What a socket is for, as in tor's log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ListenerKind {
    Socks,
    HttpTunnel,
    Transparent,
    Dns,
    Control,
    Metrics,
    Status,
    Command,
    Granting,
}

impl From<PortKind> for ListenerKind {
    fn from(kind: PortKind) -> Self {
        match kind {
            PortKind::Socks => Self::Socks,
            PortKind::HttpTunnel => Self::HttpTunnel,
            PortKind::Transparent => Self::Transparent,
            PortKind::Dns => Self::Dns,
        }
    }
}

impl ListenerKind {
    /// The option that asks for it.
    fn option(self) -> String {
        match self {
            Self::Granting => "HiddenServiceOnionPassSocket".into(),
            Self::HttpTunnel => PortKind::HttpTunnel.option().into(),
            Self::Transparent => PortKind::Transparent.option().into(),
            _ => format!("{self}Port"),
        }
    }

    /// A gateway has one such port on `0.0.0.0` and one on `[::]`, which must not take IPv4 as well.
    fn is_ipv6_only(self) -> bool {
        matches!(self, Self::Transparent | Self::HttpTunnel | Self::Dns)
    }

    /// The limit holds for each listener alone, so that strangers who fill a TCP port leave a
    /// private socket usable.
    pub(crate) fn max_connections(self) -> usize {
        match self {
            // Applications must leave the reserve alone, and some descriptors for visitors.
            Self::Socks | Self::HttpTunnel | Self::Transparent => {
                (descriptors::unreserved() / 8 * 7).min(Semaphore::MAX_PERMITS)
            }
            // These are the queries that wait for their answers.
            Self::Dns => 1024,
            Self::Control | Self::Command | Self::Granting => 128,
            Self::Metrics | Self::Status => 32,
        }
    }
}

impl fmt::Display for ListenerKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HttpTunnel => f.write_str("HTTP tunnel"),
            Self::Transparent => f.write_str("Transparent pf/netfilter"),
            Self::Dns => f.write_str("DNS"),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}

/// The other end of a TCP connection.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    pub(crate) address: SocketAddr,
    /// Where the connection was going before a firewall sent it to a `TransPort`.
    pub(crate) redirected_from: Option<SocketAddr>,
}

/// A listening socket. A Unix socket's file is removed when this is dropped.
pub(crate) struct Socket {
    kind: ListenerKind,
    address: Listen,
    acceptor: Acceptor,
    permits: Arc<Semaphore>,
}

enum Acceptor {
    Tcp(TcpListener),
    Udp(UdpSocket),
    Unix(UnixListener),
}

impl Socket {
    pub(crate) fn open(
        kind: ListenerKind,
        listen: &Listen,
        access: Access,
    ) -> anyhow::Result<Self> {
        let failed = |error| cannot_listen(kind, listen, error);
        let (acceptor, address) = match listen {
            Listen::Tcp(address) if kind == ListenerKind::Dns => {
                let socket = bind_udp(*address).and_then(UdpSocket::from_std).map_err(failed)?;
                let address = socket.local_addr()?;
                (Acceptor::Udp(socket), Listen::Tcp(address))
            }
            Listen::Tcp(address) => {
                let socket = bind_tcp(*address, kind.is_ipv6_only());
                let listener = socket.and_then(|it| it.listen(BACKLOG)).map_err(failed)?;
                let address = listener.local_addr()?;
                (Acceptor::Tcp(listener), Listen::Tcp(address))
            }
            Listen::Unix(path) => {
                guard_directory(path, kind, access, rustix::process::geteuid().as_raw())?;
                let listener = bind_unix(path, access).map_err(failed)?;
                (Acceptor::Unix(listener), listen.clone())
            }
        };
        // These lines must wait until the socket is open, as txtorcon connects when it reads them.
        tracing::info!("Opening {kind} listener on {listen}");
        if let Listen::Tcp(address) = &address
            && listen.is_auto()
        {
            tracing::info!("{kind} listener listening on port {}.", address.port());
        }
        tracing::info!("Opened {kind} listener connection (ready) on {address}");
        Ok(Self::new(kind, acceptor, address))
    }

    /// A socket at `path` for our own user, bound by way of `alias`, a shorter name for it.
    pub(crate) fn private(kind: ListenerKind, path: &Path, alias: &Path) -> io::Result<Self> {
        let listener = bind_unix(alias, Access::default())?;
        Ok(Self::new(kind, Acceptor::Unix(listener), Listen::Unix(path.to_owned())))
    }

    fn new(kind: ListenerKind, acceptor: Acceptor, address: Listen) -> Self {
        Self { kind, address, acceptor, permits: Semaphore::new(kind.max_connections()).into() }
    }

    /// Its address, with the port that `auto` became.
    pub(crate) fn address(&self) -> &Listen {
        &self.address
    }

    /// Gives `answer` each connection with its peer's address, and runs the future that it returns
    /// in a task of its own. The connection is closed if it returns none, or if there are too many.
    /// If file descriptors are short, one is taken from a visitor. This never returns.
    pub(crate) async fn serve<F: Future<Output = ()> + Send + 'static>(
        &self,
        inspector: &Inspector,
        answer: impl Fn(Connection, Option<Peer>) -> Option<F>,
    ) {
        let mut warned = false;
        loop {
            let (connection, peer) = self.accept().await;
            let Some(work) = answer(connection, peer) else { continue };
            let Some(permit) = self.claim_place() else {
                if !std::mem::replace(&mut warned, true) {
                    let Self { kind, address, .. } = self;
                    let most = kind.max_connections();
                    let text =
                        format!("{address} has {most} {kind} connections; refusing any more.");
                    // A page can have its browser fill these ports, to leave a line in the default log.
                    if matches!(
                        kind,
                        ListenerKind::Socks | ListenerKind::HttpTunnel | ListenerKind::Transparent
                    ) {
                        tracing::debug!("{text}");
                    } else {
                        tracing::warn!("{text}");
                    }
                }
                continue;
            };
            warned = false;
            let descriptor = descriptors::HeldDescriptor::count();
            inspector.reclaim_sockets().await;
            tokio::spawn(async move {
                work.await;
                drop((permit, descriptor));
            });
        }
    }

    /// The right to serve one more connection or query, if there are not too many.
    pub(crate) fn claim_place(&self) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().ok()
    }

    /// Waits for a datagram, through any failures, and returns its length in `buffer` and its sender.
    pub(crate) async fn receive(&self, buffer: &mut [u8]) -> (usize, SocketAddr) {
        let Acceptor::Udp(socket) = &self.acceptor else { return std::future::pending().await };
        loop {
            match socket.recv_from(buffer).await {
                Ok(received) => return received,
                Err(error) => tracing::debug!("Cannot receive a {} query: {error}.", self.kind),
            }
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    pub(crate) async fn send(&self, datagram: &[u8], to: SocketAddr) -> io::Result<()> {
        let Acceptor::Udp(socket) = &self.acceptor else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        socket.send_to(datagram, to).await.map(drop)
    }

    /// Waits for a connection, through any failures.
    async fn accept(&self) -> (Connection, Option<Peer>) {
        let mut warned = false;
        loop {
            let accepted = match &self.acceptor {
                Acceptor::Tcp(listener) => listener.accept().await.map(|(socket, peer)| {
                    let _already_closed = socket.set_nodelay(true);
                    let is_transparent = self.kind == ListenerKind::Transparent;
                    let peer = Peer {
                        address: (peer.ip().to_canonical(), peer.port()).into(),
                        redirected_from: is_transparent.then(|| redirected_from(&socket)).flatten(),
                    };
                    (Box::new(socket) as Connection, Some(peer))
                }),
                Acceptor::Udp(_) => std::future::pending().await,
                Acceptor::Unix(listener) => {
                    listener.accept().await.map(|(socket, _)| (Box::new(socket) as _, None))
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
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Listen::Unix(path) = &self.address {
            let _already_gone = tearless_host::file::remove(path);
        }
    }
}

/// The kernel gives the socket's own address for a connection that came straight to it, and carrying
/// that would ask an exit for our listener.
#[cfg(target_os = "linux")]
fn redirected_from(socket: &TcpStream) -> Option<SocketAddr> {
    let local = socket.local_addr().ok()?;
    let original: SocketAddr = match local {
        SocketAddr::V4(_) => sockopt::ip_original_dst(socket).ok()?.into(),
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(socket).ok()?.into(),
    };
    (original.ip() != local.ip() || original.port() != local.port()).then_some(original)
}

#[cfg(not(target_os = "linux"))]
fn redirected_from(_: &TcpStream) -> Option<SocketAddr> {
    None
}

fn cannot_listen(kind: ListenerKind, listen: &Listen, error: io::Error) -> anyhow::Error {
    let option = kind.option();
    let advice = match (error.kind(), listen) {
        (ErrorKind::AddrInUse, Listen::Unix(path)) if !is_socket(path) => {
            format!("Another file has that name. Move it away, or change {option}")
        }
        (ErrorKind::AddrInUse, _) => {
            format!("Is another Tearless or tor running? Stop it, or change {option}")
        }
        (ErrorKind::PermissionDenied, Listen::Tcp(_)) => {
            format!("Give {option} a port from 1024 up, or start as root with a User line")
        }
        (_, Listen::Tcp(_)) => format!("Give {option} an address of this machine"),
        (_, Listen::Unix(_)) => "Its directory must exist and be writable".to_owned(),
    };
    let place = match listen {
        Listen::Tcp(address) => address.to_string(),
        Listen::Unix(path) => format!("{path:?}"),
    };
    anyhow::Error::new(error).context(format!("Cannot listen on {place}. {advice}"))
}

fn bind_udp(address: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket(family, SocketType::DGRAM, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    rustix::net::bind(&socket, &address)?;
    let socket = std::net::UdpSocket::from(socket);
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn bind_tcp(address: SocketAddr, is_ipv6_only: bool) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() && is_ipv6_only {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// Some systems ignore a socket's own mode, so as in tor its directory must keep strangers out.
fn guard_directory(
    socket: &Path,
    kind: ListenerKind,
    access: Access,
    user: u32,
) -> anyhow::Result<()> {
    let Some(directory) = socket.parent().filter(|_| !access.world_writable) else { return Ok(()) };
    if !directory.exists() {
        let created = DirBuilder::new().mode(directory_mode(access)).create(directory);
        created.with_context(|| cannot_create(directory, kind))?;
    }
    let found = fs::metadata(directory).map(|found| (found.uid(), found.mode() & 0o777))?;
    judge_directory(directory, found, kind, access, user)
}

fn directory_mode(access: Access) -> u32 {
    if access.group_writable { 0o750 } else { 0o700 }
}

fn cannot_create(directory: &Path, kind: ListenerKind) -> String {
    let option = kind.option();
    format!(
        "Cannot create {directory:?} for the {option}; the directory above must exist and be writable"
    )
}

fn judge_directory(
    directory: &Path,
    (owner, found): (u32, u32),
    kind: ListenerKind,
    access: Access,
    user: u32,
) -> anyhow::Result<()> {
    let option = kind.option();
    let mode = directory_mode(access);
    ensure!(
        owner == user,
        "{directory:?} holds a {option} but belongs to user {owner}, who could replace it, and \
         Tearless runs as user {user}. Use a directory of its own."
    );
    let forbidden = if access.relax_dir_mode_check { 0o022 } else { !mode };
    // A directory that others only read may be so for a reason, and the daemon's own get their mode back.
    let fix = match found & 0o022 {
        0 => format!("Add RelaxDirModeCheck to that {option}"),
        _ => format!("Give it mode {mode:o}"),
    };
    ensure!(
        found & forbidden == 0,
        "{directory:?} holds a {option} but has mode {found:o}. {fix}, or use a directory of its own."
    );
    Ok(())
}

fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|meta| meta.file_type().is_socket())
}

/// A socket that nobody answers on is left from a crash. Anything else is not ours to remove.
fn is_left_over(path: &Path) -> bool {
    is_socket(path) && std::os::unix::net::UnixStream::connect(path).is_err()
}

fn bind_unix(path: &Path, access: Access) -> io::Result<UnixListener> {
    if is_left_over(path) {
        tearless_host::file::remove(path)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_goes_only_in_our_own_private_directory() {
        let home = tempfile::tempdir().unwrap();
        let socket = home.path().join("run/socket");
        let us = rustix::process::geteuid().as_raw();
        let guard = |user| {
            guard_directory(&socket, ListenerKind::Control, Access::default(), user)
                .map_err(|e| e.to_string())
        };
        assert_eq!(guard(us), Ok(()));
        assert!(guard(us + 1).unwrap_err().contains(&format!("belongs to user {us}")));
        fs::set_permissions(home.path().join("run"), Permissions::from_mode(0o755)).unwrap();
        assert!(guard(us).unwrap_err().contains("has mode 755"));
    }
}
