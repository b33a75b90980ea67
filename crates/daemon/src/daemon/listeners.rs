//! Which ports are open. A port that a new configuration still names keeps its socket, so nobody
//! is refused during a reload and `auto` keeps its number.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tearless_host::lock;

use super::Daemon;
use super::tasks::Task;
use crate::listen::{Kind, Socket};
use crate::{control, grant, metrics, roles};
use tearless_torrc::Config;
use tearless_torrc::{Access, Listen};

#[derive(Default)]
pub(crate) struct Listeners {
    open: Mutex<Vec<(Port, Task)>>,
    opened: AtomicUsize,
}

#[derive(Clone)]
struct Port {
    line: Line,
    socket: Arc<Socket>,
    /// Never used again, so that a new `SocksPort` shares no circuit with a closed one.
    number: usize,
}

/// What the torrc asks for.
type Line = (Kind, Listen, Access);

/// A configuration's ports in its order, open but not all answering yet.
pub(super) struct Opened(Vec<Port>);

impl Opened {
    pub(super) fn control(&self) -> Vec<Listen> {
        bound(self.0.iter(), Kind::Control)
    }
}

impl Listeners {
    pub(crate) fn bound(&self, kind: Kind) -> Vec<Listen> {
        bound(lock(&self.open).iter().map(|(port, _)| port), kind)
    }

    /// Closes only the ports that stand in the way of a new one.
    pub(super) fn open(&self, config: &Config) -> anyhow::Result<Opened> {
        let mut unclaimed: Vec<_> = lock(&self.open).iter().map(|(port, _)| port.clone()).collect();
        let claim = |line: Line| {
            let found = unclaimed.iter().position(|port| port.line == line);
            found.map(|index| unclaimed.remove(index)).ok_or(line)
        };
        let plan: Vec<_> = lines(config).map(claim).collect();
        let mut open = |line: Line| {
            let (kind, listen, access) = &line;
            for port in unclaimed.extract_if(.., |port| clash(port.socket.bound(), listen)) {
                lock(&self.open).retain(|(other, _)| other.number != port.number);
            }
            let socket = Socket::open(*kind, listen, *access)?.into();
            Ok(Port { line, socket, number: self.opened.fetch_add(1, Ordering::Relaxed) })
        };
        plan.into_iter().map(|kept| kept.or_else(&mut open)).collect::<Result<_, _>>().map(Opened)
    }

    /// Answers on these ports as `config` says, and closes the others.
    pub(super) fn serve(&self, Opened(ports): Opened, daemon: &Arc<Daemon>, config: &Arc<Config>) {
        let mut open = lock(&self.open);
        for (Port { line: (kind, ..), socket, number }, _) in open.drain(..) {
            if ports.iter().all(|port| port.number != number) {
                tracing::info!(
                    "Closing no-longer-configured {kind} listener on {}",
                    socket.bound()
                );
            }
        }
        let tasks = &daemon.tasks;
        let mut socks_ports = config.socks_ports.iter();
        let mut granting = config.services.iter().filter(|it| it.options.granting_socket.is_some());
        open.extend(ports.into_iter().filter_map(|port| {
            let socket = port.socket.clone();
            let daemon = daemon.clone();
            let config = config.clone();
            let task = match port.line.0 {
                Kind::Socks => {
                    let flags = roles::listener(port.number, socks_ports.next()?);
                    tasks.keep("SocksPort", async move {
                        socket
                            .serve_socks(
                                daemon.network.budget(),
                                &daemon.client,
                                flags,
                                &config.socks_policy,
                            )
                            .await;
                    })
                }
                Kind::Control => tasks.keep("ControlPort", control::accept(socket, daemon, config)),
                Kind::Metrics => tasks.keep("MetricsPort", metrics::accept(socket, daemon, config)),
                Kind::Granting => {
                    let directory = granting.next()?.directory.clone();
                    tasks.keep("granting socket", grant::accept(socket, daemon, directory))
                }
                Kind::Status => return None,
            };
            Some((port, task))
        }));
    }

    pub(super) fn close(&self) {
        lock(&self.open).clear();
    }
}

fn lines(config: &Config) -> impl Iterator<Item = Line> {
    let line = |kind| move |(listen, access): &(Listen, Access)| (kind, listen.clone(), *access);
    let socks =
        config.socks_ports.iter().map(|port| (Kind::Socks, port.listen.clone(), port.access));
    let metrics = config.metrics.ports.iter().map(line(Kind::Metrics));
    let control = config.control.ports.iter().map(line(Kind::Control));
    let granting = config.services.iter().filter_map(|service| {
        let (path, access) = service.options.granting_socket.clone()?;
        Some((Kind::Granting, Listen::Unix(path), access))
    });
    socks.chain(metrics).filter(|_| !config.options.disable_network).chain(control).chain(granting)
}

fn bound<'a>(ports: impl Iterator<Item = &'a Port>, kind: Kind) -> Vec<Listen> {
    ports.filter(|port| port.line.0 == kind).map(|port| port.socket.bound().clone()).collect()
}

/// Whether the two cannot both be open.
fn clash(one: &Listen, other: &Listen) -> bool {
    match (one, other) {
        (Listen::Tcp(one), Listen::Tcp(other)) if one.port() == other.port() => {
            one.ip() == other.ip() || one.ip().is_unspecified() || other.ip().is_unspecified()
        }
        _ => one == other,
    }
}
