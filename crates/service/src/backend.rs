//! The local servers behind a service's ports
//! (<https://spec.torproject.org/rend-spec/managing-streams.html>).

mod replies;

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::seq::IteratorRandom;
use tearless_channel::{Stream, splice};
use tearless_host::{Backoff, Connection, Host, Meter, lock};
use tearless_proto::relay::EndReason;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixStream, lookup_host};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use crate::limit::Limit;
use crate::timings::Timings;
use replies::{Replies, Wait};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);
/// How much longer we try to connect for a stream that has sent data and then ended. It allows for
/// two lost SYNs.
const ENDED_STREAM_TIMEOUT: Duration = Duration::from_secs(4);
const UNRESOLVED: &str = "its name has not resolved yet";
const LOOKUP_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// Checks use the reserve of descriptors, and `status` checks the backends of all services at once.
static CHECKS: Semaphore = Semaphore::const_new(32);

/// Where a port's streams go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backend {
    /// A TCP address.
    Tcp(SocketAddr),
    /// A host name and a port.
    Host(String, u16),
    /// A Unix socket.
    Unix(PathBuf),
    /// The program that hosts the service, which accepts them.
    Accept,
}

/// As a torrc writes it.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "{address}"),
            Self::Host(name, port) => write!(f, "{name}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Accept => f.write_str("this program"),
        }
    }
}

/// A backend with its name resolved. A name that does not resolve yet has no addresses.
#[derive(Clone, Debug)]
enum Socket {
    Tcp(Vec<SocketAddr>),
    Unix(PathBuf),
    None,
}

/// A service's ports.
pub(crate) struct VirtualPorts {
    all: Vec<Arc<VirtualPort>>,
    /// Notified when a backend begins or ceases to fail.
    pub(crate) changed: Arc<Notify>,
}

pub(crate) struct VirtualPort {
    pub(crate) number: u16,
    pub(crate) backend: Backend,
    socket: Mutex<Socket>,
    /// Why the last try to connect failed, if it did.
    failure: Mutex<Option<String>>,
    /// Whether there has been such a try.
    is_tried: AtomicBool,
    replies: Mutex<Replies>,
    changed: Arc<Notify>,
}

impl VirtualPorts {
    pub(crate) fn new(ports: &[(u16, Backend)]) -> Self {
        let changed = Arc::<Notify>::default();
        let port = |(number, backend): &(u16, Backend)| {
            let socket = match backend {
                Backend::Tcp(address) => Socket::Tcp(vec![*address]),
                Backend::Host(..) => Socket::Tcp(Vec::new()),
                Backend::Unix(path) => Socket::Unix(path.clone()),
                Backend::Accept => Socket::None,
            };
            Arc::new(VirtualPort {
                number: *number,
                backend: backend.clone(),
                socket: socket.into(),
                failure: Mutex::default(),
                is_tried: false.into(),
                replies: Mutex::default(),
                changed: changed.clone(),
            })
        };
        Self { all: ports.iter().map(port).collect(), changed }
    }

    pub(crate) fn choose(&self, number: u16) -> Option<Arc<VirtualPort>> {
        self.all.iter().filter(|port| port.number == number).choose(&mut rand::rng()).cloned()
    }

    pub(crate) fn report(&self) -> Vec<(u16, Backend, Option<String>)> {
        self.all.iter().map(|port| (port.number, port.backend.clone(), port.failure())).collect()
    }

    /// How long all backends have taken to begin their replies.
    pub(crate) fn replies(&self) -> Timings {
        self.all.iter().fold(Timings::default(), |sum, port| sum.plus(lock(&port.replies).timings))
    }

    /// The first backend that fails, or else the first that is slow.
    pub(crate) fn limit(&self) -> Option<Limit> {
        let failing = self.all.iter().find(|port| port.failure().is_some());
        let slow = self.all.iter().find(|port| lock(&port.replies).are_slow());
        let slow = slow.map(|port| Limit::BackendSlow(port.number));
        failing.map(|port| Limit::BackendFails(port.number)).or(slow)
    }

    /// Connects to each backend, or to each that has failed or is new, and hangs up.
    pub(crate) async fn check(&self, host: &Host, only_failed: bool) {
        let check = async |port: &Arc<VirtualPort>| {
            // Without a turn, the last verdict stands.
            let Ok(_turn) = timeout(CHECK_TIMEOUT, CHECKS.acquire()).await else { return };
            let connect = async { timeout(CHECK_TIMEOUT, port.connect(host)).await? };
            port.note_attempt(&connect.await);
        };
        let sockets = self.all.iter().filter(|port| port.backend != Backend::Accept);
        let due = sockets.filter(|port| {
            !only_failed || !port.is_tried.load(Relaxed) || lock(&port.failure).is_some()
        });
        futures::future::join_all(due.map(check)).await;
    }

    /// Looks names up by the clock alone. If a visitor could cause a lookup, it could send a
    /// pattern of them, and whoever sees DNS traffic would learn where the service is.
    pub(crate) async fn keep_resolved(&self) {
        let mut retry = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        let mut warned = false;
        loop {
            let mut failed = false;
            for VirtualPort { backend, socket, .. } in self.all.iter().map(Arc::as_ref) {
                let Backend::Host(name, port) = backend else { continue };
                match lookup_host((&name[..], *port)).await {
                    Ok(addresses) => {
                        *lock(socket) = Socket::Tcp(addresses.collect());
                        self.changed.notify_one();
                    }
                    Err(error) => {
                        if !warned {
                            tracing::warn!(
                                "Cannot resolve the backend {name:?}: {error}. Trying again."
                            );
                        }
                        failed = true;
                    }
                }
            }
            warned = failed;
            sleep(if failed { retry.pause() } else { LOOKUP_INTERVAL }).await;
        }
    }
}

/// tor's PROXY line, which passes a circuit's number off as the client's address.
pub(crate) fn haproxy_line(circuit: u32, port: u16) -> String {
    let high = circuit >> 16;
    let low = circuit & 0xffff;
    format!("PROXY TCP6 fc00:dead:beef:4dad::{high:x}:{low:x} ::1 {low} {port}\r\n")
}

impl VirtualPort {
    /// Why the backend cannot be reached, as far as is known.
    fn failure(&self) -> Option<String> {
        let is_unresolved = matches!(&*lock(&self.socket), Socket::Tcp(all) if all.is_empty());
        is_unresolved.then(|| UNRESOLVED.into()).or(lock(&self.failure).clone())
    }

    /// Connects `stream` to this backend, which hears `preamble` first.
    pub(crate) async fn serve(
        &self,
        host: &Host,
        stream: &Stream,
        preamble: Option<String>,
        meter: &Meter,
    ) {
        let wait = Wait::begin(&self.replies);
        let connect = async {
            let mut socket = timeout(CONNECT_TIMEOUT, self.connect(host)).await??;
            socket.write_all(preamble.unwrap_or_default().as_bytes()).await?;
            io::Result::Ok(socket)
        };
        let abandoned = async {
            stream.ended().await;
            if stream.has_unread() {
                sleep(ENDED_STREAM_TIMEOUT).await;
            }
        };
        let connected = tokio::select! {
            biased;
            connected = connect => connected,
            () = abandoned => return,
        };
        self.note_attempt(&connected);
        match connected {
            Ok(socket) => {
                stream.accept();
                splice(wait.watch(socket), stream, meter).await;
            }
            Err(error) => {
                tracing::debug!("Cannot reach the backend {:?}: {error}.", self.backend);
                // One reason for every cause, so that a visitor learns nothing about this machine.
                stream.refuse(EndReason::CONNECT_REFUSED);
            }
        }
    }

    fn note_attempt(&self, outcome: &io::Result<Connection>) {
        let failure = outcome.as_ref().err().map(io::Error::to_string);
        self.is_tried.store(true, Relaxed);
        let mut known = lock(&self.failure);
        if *known != failure {
            *known = failure;
            self.changed.notify_one();
        }
    }

    async fn connect(&self, host: &Host) -> io::Result<Connection> {
        let socket = lock(&self.socket).clone();
        let addresses = match socket {
            Socket::Tcp(addresses) => addresses,
            Socket::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            Socket::None => return Err(io::ErrorKind::Unsupported.into()),
        };
        let mut result = Err(io::Error::other(UNRESOLVED));
        for address in addresses {
            result = host.transport.connect(address).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }
}
