//! Finds out whether listeners could be opened, without listening.
//!
//! A TCP port is bound for a moment and never listened on, which does not keep a daemon that is
//! reloading from opening it. A UDP port is bound as briefly. The ports of the daemon that holds the
//! data directory count as free.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Context;
use rustix::io::Errno;
use tearless_onion::config::DirectoryLock;
use tearless_onion::relay::RelayError;
use tearless_torrc::directories::Rehearsal;
use tearless_torrc::{Access, Listen};

use super::{
    ListenerKind, bind_tcp, bind_udp, cannot_create, cannot_listen, directory_mode, is_left_over,
    is_socket, judge_directory,
};

/// The listeners that a start would have opened so far.
pub(crate) struct PortRehearsal<'a> {
    data_directory: &'a Path,
    is_beside_a_daemon: OnceCell<bool>,
    /// Whether that daemon may be the one that holds a port.
    may_hold: &'a dyn Fn(u16) -> bool,
    ports: Vec<Port>,
    sockets: Vec<Listen>,
}

#[derive(Clone, Copy)]
struct Port {
    address: SocketAddr,
    is_udp: bool,
    is_ipv6_only: bool,
}

impl Port {
    fn covers(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.address, other.address);
        let takes_the_family =
            ours.is_ipv4() == theirs.is_ipv4() || (ours.is_ipv6() && !self.is_ipv6_only);
        self.is_udp == other.is_udp
            && ours.port() == theirs.port()
            && ours.port() != 0
            && (ours.ip() == theirs.ip() || (ours.ip().is_unspecified() && takes_the_family))
    }
}

impl<'a> PortRehearsal<'a> {
    pub(crate) fn new(data_directory: &'a Path, may_hold: &'a dyn Fn(u16) -> bool) -> Self {
        let is_beside_a_daemon = OnceCell::new();
        Self {
            data_directory,
            is_beside_a_daemon,
            may_hold,
            ports: Vec::new(),
            sockets: Vec::new(),
        }
    }

    /// This takes the lock for a moment if it is free, so it is asked only when the answer matters.
    fn is_beside_a_daemon(&self) -> bool {
        *self.is_beside_a_daemon.get_or_init(|| DirectoryLock::is_taken(self.data_directory))
    }

    pub(crate) fn open_for_relay(&mut self, address: SocketAddr) -> anyhow::Result<()> {
        let bound = self.bind(Port { address, is_udp: false, is_ipv6_only: true });
        bound.map_err(|error| RelayError::Listen(address, error).into())
    }

    /// Fails where [`Socket::open`](super::Socket::open) would.
    pub(crate) fn open(
        &mut self,
        kind: ListenerKind,
        listen: &Listen,
        access: Access,
        disk: &mut Rehearsal,
    ) -> anyhow::Result<()> {
        let bound = match listen {
            Listen::Tcp(address) => self.bind(Port {
                address: *address,
                is_udp: kind == ListenerKind::Dns,
                is_ipv6_only: kind.is_ipv6_only(),
            }),
            Listen::Unix(path) => {
                if let Some(directory) = path.parent().filter(|_| !access.world_writable) {
                    if disk.owner_and_mode(directory).is_none() {
                        let created = disk.create_directory(directory, directory_mode(access));
                        created.with_context(|| cannot_create(directory, kind))?;
                    }
                    let found = disk.owner_and_mode(directory).unwrap_or_default();
                    let user = rustix::process::geteuid().as_raw();
                    judge_directory(directory, found, kind, access, user)?;
                }
                let is_taken = self.sockets.contains(listen) || self.is_a_strangers(path);
                self.sockets.push(listen.clone());
                if is_taken { Err(Errno::ADDRINUSE.into()) } else { disk.create(path) }
            }
        };
        bound.map_err(|error| cannot_listen(kind, listen, error))
    }

    fn is_a_strangers(&self, path: &Path) -> bool {
        match is_socket(path) {
            true => !self.is_beside_a_daemon() && !is_left_over(path),
            false => path.symlink_metadata().is_ok(),
        }
    }

    fn bind(&mut self, port: Port) -> io::Result<()> {
        if self.ports.iter().any(|other| other.covers(&port) || port.covers(other)) {
            return Err(Errno::ADDRINUSE.into());
        }
        self.ports.push(port);
        let bound = match port.is_udp {
            true => bind_udp(port.address).map(drop),
            false => bind_tcp(port.address, port.is_ipv6_only).map(drop),
        };
        let is_its_own = || self.is_beside_a_daemon() && (self.may_hold)(port.address.port());
        match bound {
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_its_own() => Ok(()),
            other => other,
        }
    }
}
