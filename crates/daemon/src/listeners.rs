//! Which sockets are open. One that a new configuration still names is kept, so nobody is refused
//! during a reload and `auto` keeps its port.
//!
//! A new kind of listener needs a [`Purpose`], a line in [`wanted`], and an arm in the daemon's
//! `answer_on`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tearless_host::{Task, lock};
use tearless_torrc::directories::Rehearsal;
use tearless_torrc::{Access, ClientPort, Config, Listen};

use crate::socket::rehearsal::PortRehearsal;
use crate::socket::{ListenerKind, Socket};

/// The listeners in force, in the configuration's order.
#[derive(Default)]
pub(crate) struct Listeners {
    answering: Mutex<Vec<Answering>>,
    next_number: AtomicUsize,
}

/// An open socket, and what it is for.
#[derive(Clone)]
pub(crate) struct Listener {
    pub(crate) purpose: Purpose,
    pub(crate) socket: Arc<Socket>,
    /// It is never used again, so that a new `SocksPort` shares no circuit with a closed one.
    pub(crate) number: usize,
    binding: Binding,
}

/// What a listener answers. This may change while its socket stays open.
#[derive(Clone)]
pub(crate) enum Purpose {
    Applications(ClientPort),
    Control,
    Metrics,
    Granting { service_directory: PathBuf },
}

/// How the torrc asks for a socket. If any of this changes, the socket is opened anew.
#[derive(Clone, PartialEq)]
struct Binding {
    kind: ListenerKind,
    address: Listen,
    access: Access,
}

struct Answering {
    listener: Listener,
    _task: Task,
}

/// A configuration's listeners, which are open but do not all answer yet.
pub(crate) struct Opened(Vec<Listener>);

impl Opened {
    /// Where those of one kind listen.
    pub(crate) fn addresses(&self, kind: ListenerKind) -> Vec<Listen> {
        addresses(self.0.iter(), kind)
    }
}

impl Listeners {
    /// Where those of one kind listen.
    pub(crate) fn addresses(&self, kind: ListenerKind) -> Vec<Listen> {
        addresses(lock(&self.answering).iter().map(|open| &open.listener), kind)
    }

    /// The number of each TCP or UDP port.
    pub(crate) fn ports(&self) -> Vec<u16> {
        let port = |open: &Answering| match open.listener.socket.address() {
            Listen::Tcp(address) => Some(address.port()),
            Listen::Unix(_) => None,
        };
        lock(&self.answering).iter().filter_map(port).collect()
    }

    /// Opens the sockets that `config` adds. It closes only those that stand in a new one's way.
    pub(crate) fn open(&self, config: &Config) -> anyhow::Result<Opened> {
        let mut unwanted: Vec<_> =
            lock(&self.answering).iter().map(|open| open.listener.clone()).collect();
        // Every socket that stays is claimed before any is closed to make way.
        let mut plan = Vec::new();
        for (purpose, binding) in wanted(config) {
            let position = unwanted.iter().position(|old| old.binding == binding);
            let kept = position.map(|position| unwanted.remove(position));
            plan.push((purpose, binding, kept));
        }

        let mut opened = Vec::new();
        for (purpose, binding, kept) in plan {
            if let Some(kept) = kept {
                opened.push(Listener { purpose, ..kept });
                continue;
            }
            for old in unwanted.extract_if(.., |old| clash(old.socket.address(), &binding.address))
            {
                lock(&self.answering).retain(|open| open.listener.number != old.number);
            }
            let socket = Arc::new(Socket::open(binding.kind, &binding.address, binding.access)?);
            let number = self.next_number.fetch_add(1, Ordering::Relaxed);
            opened.push(Listener { purpose, socket, number, binding });
        }
        Ok(Opened(opened))
    }

    /// Closes all other listeners, and has each of these answered by the task that `start` makes.
    pub(crate) fn serve(&self, Opened(listeners): Opened, start: impl Fn(&Listener) -> Task) {
        let mut answering = lock(&self.answering);
        for Answering { listener: old, .. } in answering.drain(..) {
            if listeners.iter().all(|new| new.number != old.number) {
                tracing::info!(
                    "Closing no-longer-configured {} listener on {}",
                    old.binding.kind,
                    old.socket.address()
                );
            }
        }
        for listener in listeners {
            answering.push(Answering { _task: start(&listener), listener });
        }
    }

    pub(crate) fn close(&self) {
        lock(&self.answering).clear();
    }
}

/// For each port of `config`, fails where opening it would, and changes nothing. `may_hold` says
/// whether a daemon that runs already may be the one that holds a port.
pub(crate) fn rehearse(
    config: &Config,
    disk: &mut Rehearsal,
    may_hold: &dyn Fn(u16) -> bool,
) -> Vec<anyhow::Result<()>> {
    let mut ports = PortRehearsal::new(&config.data_directory, may_hold);
    let relay = config.relay.iter().filter(|_| !config.options.disable_network);
    let or_ports = relay.flat_map(|relay| &relay.listen);
    let mut outcomes: Vec<_> = or_ports.map(|address| ports.open_for_relay(*address)).collect();
    for (_, Binding { kind, address, access }) in wanted(config) {
        outcomes.push(ports.open(kind, &address, access, disk));
    }
    outcomes
}

/// The listeners that `config` asks for.
fn wanted(config: &Config) -> Vec<(Purpose, Binding)> {
    let mut wanted = Vec::new();
    let mut add = |kind, purpose, address: &Listen, access: &Access| {
        wanted.push((purpose, Binding { kind, address: address.clone(), access: *access }));
    };
    if !config.options.disable_network {
        for port in config.client_ports() {
            add(port.kind.into(), Purpose::Applications(port.clone()), &port.listen, &port.access);
        }
        for (address, access) in &config.metrics.ports {
            add(ListenerKind::Metrics, Purpose::Metrics, address, access);
        }
    }
    for (address, access) in &config.control.ports {
        add(ListenerKind::Control, Purpose::Control, address, access);
    }
    for service in &config.services {
        if let Some((path, access)) = &service.options.granting_socket {
            let purpose = Purpose::Granting { service_directory: service.directory.clone() };
            add(ListenerKind::Granting, purpose, &Listen::Unix(path.clone()), access);
        }
    }
    wanted
}

fn addresses<'a>(listeners: impl Iterator<Item = &'a Listener>, kind: ListenerKind) -> Vec<Listen> {
    let of_kind = listeners.filter(|listener| listener.binding.kind == kind);
    of_kind.map(|listener| listener.socket.address().clone()).collect()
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
