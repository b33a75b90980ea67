//! A client or service whose guards' view is recorded.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tearless_lab::{Daemon, Endpoint, Socket, Socks, onion_address, web};

use super::ROUND;
use super::tap::Tap;
use super::trace::{Kind, Trace, traces};
use crate::harness::{Implementation, PATIENCE, Scene, host};

/// A new tor would measure the network with test circuits, and a busy machine would make both
/// programs give up on circuits.
pub const FIXED_TIMEOUTS: &str = "LearnCircuitBuildTimeout 0";
/// What every site in these tests serves on port 80.
pub const PAGE: &str = "hello";

/// A daemon, and what its guards see.
pub struct Watched {
    pub name: String,
    pub implementation: Implementation,
    pub daemon: Daemon,
    pub tap: Tap,
}

impl Watched {
    /// A daemon that has never run before, with these `options` in its torrc.
    pub fn start(scene: &Scene, implementation: Implementation, options: &[&str]) -> Self {
        static DAEMONS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("{implementation:?}-{}", DAEMONS.fetch_add(1, Relaxed));
        let lines: Vec<_> = options.iter().map(|line| line.to_string()).collect();
        let tap = Tap::start(scene, &name);
        Self { daemon: scene.daemon(implementation, &name, &lines), name, implementation, tap }
    }

    /// A daemon that hosts the service whose directory is called `keys`, and that service's address.
    pub fn host(
        scene: &Scene,
        implementation: Implementation,
        keys: &str,
        ports: &[(u16, &Endpoint)],
        options: &[&str],
    ) -> (Self, String) {
        let keys = scene.path(keys);
        let service = host(&keys, ports);
        let mut lines: Vec<_> = service.iter().map(String::as_str).collect();
        lines.extend(options);
        (Self::start(scene, implementation, &lines), onion_address(&keys).unwrap())
    }

    pub fn traces(&self) -> Vec<Trace> {
        traces(&self.tap)
    }

    /// The open circuits that have carried exactly these `cells`.
    pub fn open(&self, cells: &str) -> Vec<Trace> {
        let mut traces = self.traces();
        traces.retain(|trace| trace.is_open && trace.cells == cells);
        traces
    }

    pub fn has_shown(&self, kind: Kind) -> bool {
        self.traces().iter().any(|trace| trace.kind() == Some(kind))
    }

    /// Whether most of a service's 16 directories have answered an upload.
    pub fn has_published(&self) -> bool {
        self.traces().iter().filter(|trace| trace.has_uploaded()).count() >= 14
    }

    /// The page at `host` and `port`, fetched over no circuit of an earlier visit.
    pub fn get(&self, host: &str, port: u16) -> Option<String> {
        let stream = self.new_visitor().connect_within(ROUND, host, port).ok()?;
        web::get(stream, host, "/").ok()
    }

    /// Visits a site of these tests, and says whether its page came.
    pub fn visit(&self, address: &str) -> bool {
        self.get(address, 80).is_some_and(|page| page == PAGE)
    }

    fn new_visitor(&self) -> Socks {
        self.daemon.socks().with_credentials(&rand::random::<u64>().to_string(), "-")
    }

    /// Sends a SOCKS4a request under a new user name, with `data` behind it, and waits for nothing.
    pub fn request(&self, host: &str, port: u16, data: &[u8]) -> Socket {
        let mut application = self.daemon.socks().proxy().connect().unwrap();
        application.set_read_timeout(Some(ROUND)).unwrap();
        application.set_write_timeout(Some(PATIENCE)).unwrap();
        let names = format!("{}\0{host}\0", rand::random::<u64>());
        let request = [&[4, 1][..], &port.to_be_bytes(), &[0, 0, 0, 1], names.as_bytes(), data];
        application.write_all(&request.concat()).unwrap();
        application
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the guards of {} saw {:#?}", self.name, self.traces());
        }
    }
}
