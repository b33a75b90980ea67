//! A client and a service, with the test as both the application and the backend.

use std::io::{Read, Write};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use tearless_lab::{Daemon, Endpoint, Server, Socket, Socks, onion_address};

use super::traffic::assert_arrives;
use super::{Implementation, PATIENCE, Scene, host};

const NO_CONNECTION: &str = "no connection reached the backend";

/// What runs a client or service, and more lines for its torrc.
type Side<'a> = (Implementation, &'a [&'a str]);

/// The two ends of one stream.
pub struct Stream {
    pub application: Socket,
    pub backend: Socket,
}

impl Stream {
    /// Finds the other end of `application` among the connections that a backend has `accepted`. An
    /// attempt that the client gave up may have reached the backend before it.
    #[track_caller]
    pub fn join(mut application: Socket, accepted: &Receiver<Socket>) -> Self {
        let marker: [u8; 8] = rand::random();
        application.write_all(&marker).unwrap();
        loop {
            let mut backend = accepted.recv_timeout(PATIENCE).expect(NO_CONNECTION);
            backend.set_read_timeout(Some(PATIENCE)).unwrap();
            let mut received = [0; 8];
            if backend.read_exact(&mut received).is_ok() {
                assert_eq!(received, marker);
                return Self { application, backend };
            }
        }
    }

    /// Sends `length` bytes each way, one way after the other.
    #[track_caller]
    pub fn assert_carries(&self, length: usize) {
        assert_arrives(&self.application, &self.backend, length);
        assert_arrives(&self.backend, &self.application, length);
    }
}

pub struct Pair {
    pub client: Daemon,
    pub service: Daemon,
    pub address: String,
    /// The client's SocksPort.
    pub socks: Socks,
    accepted: Receiver<Socket>,
    _backend: Server,
}

impl Pair {
    /// The port of the service that leads to the test.
    pub const PORT: u16 = 80;

    pub fn start(scene: &Scene, client: Implementation, service: Implementation) -> Self {
        Self::start_with(scene, client, service, &[])
    }

    /// `options` go in the service's block of the torrc.
    pub fn start_with(
        scene: &Scene,
        client: Implementation,
        service: Implementation,
        options: &[&str],
    ) -> Self {
        Self::start_with_both(scene, (client, &[]), (service, options))
    }

    /// Each side has torrc lines of its own.
    pub fn start_with_both(scene: &Scene, client: Side, service: Side) -> Self {
        Self::assemble(scene, client, service, Endpoint::Tcp(0), None)
    }

    /// Both the SocksPort and the backend are Unix sockets.
    pub fn start_on_unix(scene: &Scene, client: Implementation, service: Implementation) -> Self {
        let [backend, socks] =
            ["backend.sock", "socks.sock"].map(|n| Endpoint::Unix(scene.path(n)));
        Self::assemble(scene, (client, &[]), (service, &[]), backend, Some(socks))
    }

    fn assemble(
        scene: &Scene,
        (client, client_options): Side,
        (service, service_options): Side,
        backend: Endpoint,
        socks_port: Option<Endpoint>,
    ) -> Self {
        let (accept, accepted) = mpsc::channel();
        let backend = Server::start(backend, move |connection| {
            connection.set_read_timeout(Some(PATIENCE)).unwrap();
            connection.set_write_timeout(Some(PATIENCE)).unwrap();
            let _ = accept.send(connection);
        })
        .unwrap();
        let keys = scene.path("keys");
        let mut lines = host(&keys, &[(Self::PORT, backend.endpoint())]);
        lines.extend(service_options.iter().map(|line| line.to_string()));
        let service = scene.daemon(service, "service", &lines);
        let mut lines: Vec<_> = client_options.iter().map(|line| line.to_string()).collect();
        lines.extend(socks_port.iter().map(|port| format!("SocksPort {port}")));
        let client = scene.daemon(client, "client", &lines);
        let socks = socks_port.map_or_else(|| client.socks(), Socks::new);
        let address = onion_address(&keys).unwrap();
        Self { client, service, address, socks, accepted, _backend: backend }
    }

    /// Opens a stream, allowing time for the descriptor to be published.
    #[track_caller]
    pub fn open(&self) -> Stream {
        self.join(self.connect(&self.socks))
    }

    /// The application's end of a new stream.
    #[track_caller]
    pub fn connect(&self, socks: &Socks) -> Socket {
        socks.connect_within(PATIENCE, &self.address, Self::PORT).unwrap()
    }

    /// Finds the other end of the stream that was last opened.
    #[track_caller]
    pub fn join(&self, application: Socket) -> Stream {
        Stream::join(application, &self.accepted)
    }

    /// A connection that the service makes to the backend within `time`.
    pub fn accept_within(&self, time: Duration) -> Option<Socket> {
        self.accepted.recv_timeout(time).ok()
    }

    /// The next connection that the service made to the backend.
    #[track_caller]
    pub fn accept(&self) -> Socket {
        self.accept_within(PATIENCE).expect(NO_CONNECTION)
    }
}
