//! A network namespace for one daemon, in which the kernel counts every packet that goes astray.
//!
//! It has only loopback. The relays seem to be at their own addresses there, so a daemon that dials
//! one directly gets through, and is counted.

#[path = "../../../../../xtask/src/namespace/loopback.rs"]
mod loopback;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddrV4, TcpStream};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tearless_lab::{Daemon, Endpoint, Server, Socks, public_rules, quote};

use super::{Controller, Implementation, Scene, eventually, unpacked};

pub struct Enclosure {
    inner: File,
    outer: Arc<File>,
    /// The address from which relays are dialled on behalf of the daemon.
    pub address: Ipv4Addr,
    pub relay_ports: Vec<u16>,
    /// The addresses from which relays have been dialled directly.
    pub callers: Arc<Mutex<Vec<IpAddr>>>,
    doors: Vec<Server>,
}

impl Enclosure {
    /// Packets count if they go to a relay, to one of `more_ports` or to a resolver, if they are not
    /// TCP, or if they leave loopback. Resets do not count, since they only end or answer something.
    pub fn new(scene: &Scene, more_ports: &[u16]) -> Self {
        let mut holder = Command::new("unshare");
        holder.args(["--net", "sh", "-c", "echo made && exec cat"]);
        let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let made = BufReader::new(holder.stdout.take().unwrap()).lines().next();
        let inner = File::open(format!("/proc/{}/ns/net", holder.id()));
        holder.wait().unwrap();
        assert!(made.is_some(), "making a network namespace takes root, or user namespaces");

        let consensus = scene.network.consensus().unwrap();
        let or_port = |entry: &str| entry.rsplit(' ').nth(1).unwrap().parse::<u16>().unwrap();
        let mut enclosure = Self {
            inner: inner.unwrap(),
            outer: File::open("/proc/thread-self/ns/net").unwrap().into(),
            address: public_rules::address_of(&scene.path("enclosure")),
            relay_ports: consensus.values("r").map(or_port).collect(),
            callers: Arc::default(),
            doors: Vec::new(),
        };
        enclosure.inside(loopback::raise).unwrap();
        let counted = [&enclosure.relay_ports[..], more_ports].concat();
        let ports = Vec::from_iter(counted.iter().map(u16::to_string)).join(", ");
        enclosure.nft(&format!(
            "add table inet watch; add counter inet watch strays; \
             add chain inet watch leaving {{ type filter hook output priority 0; }}; \
             add rule inet watch leaving meta l4proto != tcp counter name strays; \
             add rule inet watch leaving tcp dport {{ 53, {ports} }} tcp flags & rst == 0 \
             counter name strays"
        ));
        enclosure.doors = counted.into_iter().map(|port| enclosure.door(port)).collect();
        enclosure
    }

    /// Runs `work` in the namespace. The sockets, threads and programs that it makes stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter_and_work = || {
            enter(&self.inner);
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    /// Listens inside at `port`, where 0 means any. `serve` runs outside, and so can reach the relays.
    pub fn listen(&self, port: u16, serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Server {
        let outer = self.outer.clone();
        let leave_and_serve = move |connection: tearless_lab::Socket| {
            enter(&outer);
            serve(connection.into());
        };
        self.inside(|| Server::start(Endpoint::Tcp(port), leave_and_serve).unwrap())
    }

    /// Leads from `port` inside to the same port outside, as for a bridge or a backend. Once it is
    /// dropped, new connections are refused.
    pub fn door(&self, port: u16) -> Server {
        let address = self.address;
        let callers = self.callers.clone();
        self.listen(port, move |near| {
            callers.lock().unwrap().extend(near.peer_addr().map(|caller| caller.ip()));
            if let Ok(far) = dial_from(address, port) {
                join(&near, &far);
            }
        })
    }

    /// Starts our daemon inside, and does not wait for it to bootstrap.
    pub fn daemon(
        &self,
        scene: &Scene,
        name: &str,
        lines: &[String],
    ) -> (Daemon, Controller, Socks) {
        let home = scene.path(name);
        let [control, socks] = ["control", "socks"].map(|file| home.join(file));
        let sockets =
            [format!("ControlSocket {}\nSocksPort unix:{}", quote(&control), quote(&socks))];
        let lines = [&sockets[..], lines].concat();
        let program = Implementation::Ours.program();
        let network = scene.network.torrc();
        let daemon = self.inside(|| Daemon::spawn(&program, network, &home, &lines).unwrap());
        eventually(|| Endpoint::Unix(control.clone()).connect().is_ok());
        (daemon, Controller::connect(&control), Socks::new(Endpoint::Unix(socks)))
    }

    /// How many packets have gone astray so far.
    pub fn strays(&self) -> u64 {
        let listing = self.nft("list counter inet watch strays");
        let mut words = listing.split_whitespace().skip_while(|word| *word != "packets");
        let counted: u64 = words.nth(1).unwrap().parse().unwrap();
        counted + self.inside(unrouted)
    }

    pub fn nft(&self, commands: &str) -> String {
        let mut nft = Command::new(unpacked("bin/nft"));
        let output = self.inside(|| nft.arg(commands).output().unwrap());
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// How often something in this thread's namespace was to be sent beyond loopback.
fn unrouted() -> u64 {
    let ipv4 = fs::read_to_string("/proc/thread-self/net/snmp").unwrap();
    let [names, values] = [0, 1].map(|row| ipv4.lines().nth(row).unwrap().split(' '));
    let ipv4 = names.zip(values).find(|(name, _)| *name == "OutNoRoutes").unwrap().1;
    let ipv6 = fs::read_to_string("/proc/thread-self/net/snmp6").unwrap_or_default();
    let ipv6 = ipv6.lines().find_map(|line| line.strip_prefix("Ip6OutNoRoutes"));
    [ipv4].into_iter().chain(ipv6).map(|count| count.trim().parse::<u64>().unwrap()).sum()
}

/// Connects to `port` of 127.0.0.1. Under the public rules, each client needs a `source` of its own.
pub fn dial_from(source: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrV4::new(source, 0))?;
    net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    Ok(socket.into())
}

/// Carries bytes both ways, until either side ends.
pub fn join(near: &TcpStream, far: &TcpStream) {
    let carry = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = to.set_nodelay(true);
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Both);
    };
    thread::scope(|scope| {
        scope.spawn(|| carry(near, far));
        carry(far, near);
    });
}
