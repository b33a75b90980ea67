//! A daemon that hosts services, and one that visits them. Both keep their defaults.

use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use tearless_lab::{
    Daemon, Endpoint, PrivateNetwork, Program, Scratch, Server, Socket, onion_address, quote,
};

const PORT: u16 = 80;
const TIMEOUT: Duration = Duration::from_secs(300);
/// For a visit to a service that may not be there.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
const VISITS_AT_ONCE: usize = 10;

pub struct Pair {
    client: Daemon,
    /// The services' onion addresses. Streams and downloads go to the first.
    addresses: Vec<String>,
    pub service: Hosting,
}

pub struct Hosting {
    pub daemon: Daemon,
    _backend: Server,
    _home: Scratch,
}

impl Pair {
    /// Returns once each of the `services` has answered.
    pub fn start(network: &PrivateNetwork, program: &Program, services: usize) -> Result<Self> {
        Self::start_mixed(network, program, program, services)
    }

    /// Like [`Self::start`], with one program for the `host` and another for the `visitor`.
    pub fn start_mixed(
        network: &PrivateNetwork,
        host: &Program,
        visitor: &Program,
        services: usize,
    ) -> Result<Self> {
        let pair = Self::launch(network, host, visitor, services, &[])?;
        for address in &pair.addresses {
            fetch(pair.client.socks().connect_within(TIMEOUT, address, PORT)?, 1)?;
        }
        Ok(pair)
    }

    /// Returns before any service may have been published. The host also has these `options`.
    pub(crate) fn launch(
        network: &PrivateNetwork,
        host: &Program,
        visitor: &Program,
        services: usize,
        options: &[&str],
    ) -> Result<Self> {
        let home = Scratch::new()?;
        let backend = Server::start(Endpoint::Tcp(0), send_as_asked)?;
        let keys: Vec<_> = (0..services).map(|n| home.path().join(format!("keys{n}"))).collect();
        let port = format!("HiddenServicePort {PORT} {}", backend.endpoint());
        // tor hides its figures in /proc without this.
        let mut lines = vec!["DisableDebuggerAttachment 0".to_owned()];
        lines.extend(options.iter().map(|&option| option.to_owned()));
        for directory in &keys {
            lines.extend([format!("HiddenServiceDir {}", quote(directory)), port.clone()]);
        }
        let start = |program, name, lines| {
            Daemon::start(program, network.torrc(), &home.path().join(name), lines)
        };
        let service = start(host, "service", &lines)?;
        // Otherwise the first circuits would be closed before the last are open.
        let lasting = ["MaxCircuitDirtiness 86400".to_owned()];
        let client = start(visitor, "client", &lasting)?;
        let addresses = keys.iter().map(|it| onion_address(it)).collect::<Result<_>>()?;
        let service = Hosting { daemon: service, _backend: backend, _home: home };
        Ok(Self { client, addresses, service })
    }

    /// Visits each service once, and returns how many have answered.
    pub(crate) fn visit_all(&self) -> usize {
        let answers = |address: &&String| {
            let socks = self.client.socks().with_timeout(BRIEF_TIMEOUT);
            socks.connect(address, PORT).is_ok_and(|stream| fetch(stream, 1).is_ok())
        };
        thread::scope(|scope| {
            let shares = self.addresses.chunks(self.addresses.len().div_ceil(VISITS_AT_ONCE));
            let visit = |share| scope.spawn(move || <[_]>::iter(share).filter(answers).count());
            let visitors: Vec<_> = shares.map(visit).collect();
            visitors.into_iter().map(|visitor| visitor.join().expect("none panics")).sum()
        })
    }

    /// Stops the client.
    pub(crate) fn into_service(self) -> Hosting {
        self.service
    }

    /// Fetches a byte this often, each time over a new circuit that then stays open.
    pub fn visit(&self, count: usize) -> Result<()> {
        let visit = |_| {
            let socks =
                self.client.socks().with_credentials("-", &rand::random::<u64>().to_string());
            fetch(socks.connect_within(TIMEOUT, &self.addresses[0], PORT)?, 1).map(drop)
        };
        thread::scope(|scope| {
            let share = |first| {
                scope.spawn(move || (first..count).step_by(VISITS_AT_ONCE).try_for_each(visit))
            };
            let visitors: Vec<_> = (0..VISITS_AT_ONCE).map(share).collect();
            visitors.into_iter().try_for_each(|visitor| visitor.join().expect("none panics"))
        })
    }

    /// Streams on one circuit that have each brought 10 kB.
    pub(crate) fn open_streams(&self, count: usize) -> Result<Vec<Socket>> {
        let open = |_| fetch(self.client.socks().connect(&self.addresses[0], PORT)?, 10_000);
        (0..count).map(open).collect()
    }

    pub fn download(&self, megabytes: u32) -> Result<Socket> {
        fetch(self.client.socks().connect(&self.addresses[0], PORT)?, megabytes * 1_000_000)
    }
}

fn fetch(mut stream: Socket, bytes: u32) -> Result<Socket> {
    stream.write_all(&bytes.to_be_bytes())?;
    let received = io::copy(&mut (&stream).take(bytes.into()), &mut io::sink())?;
    ensure!(received == u64::from(bytes), "a reply was cut short");
    Ok(stream)
}

/// The backend: reads a length and sends that many bytes. It leaves closing to the visitor, so that
/// the end of the stream cannot overtake the data.
fn send_as_asked(mut stream: Socket) {
    let mut bytes = [0; 4];
    while stream.read_exact(&mut bytes).is_ok() {
        let mut reply = io::BufReader::with_capacity(
            1 << 16,
            io::repeat(7).take(u32::from_be_bytes(bytes).into()),
        );
        if io::copy(&mut reply, &mut stream).is_err() {
            return;
        }
    }
}
