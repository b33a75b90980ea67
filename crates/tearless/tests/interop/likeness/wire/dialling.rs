//! Compares how the two programs dial, against a stand-in for their only authority.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use openssl::ssl::Ssl;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use tearless_lab::{Daemon, Ports, Program, Scratch, Socket, quote};

use super::hello::Hello;
use super::{alike, observe_both, records, same_openssl, tap};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, eventually};

/// A daemon whose network is one port on loopback.
struct Lone {
    daemon: Daemon,
    home: Scratch,
}

impl Lone {
    fn start(program: &Program, port: &Ports) -> Self {
        let home = Scratch::new().unwrap();
        let port = port.first();
        let id = "1".repeat(40);
        let network = format!(
            "TestingTorNetwork 1\nDirAuthority lone orport={port} v3ident={id} 127.0.0.1:{port} {id}"
        );
        let lines = [
            format!("PidFile {}", quote(&home.path().join("pid"))),
            "DisableDebuggerAttachment 0".into(),
            "Log debug stdout".into(),
        ];
        Self { daemon: Daemon::spawn(program, &network, home.path(), &lines).unwrap(), home }
    }

    /// Its own end of `connection`.
    fn end_of(&self, connection: &TcpStream) -> Socket {
        let pid = fs::read_to_string(self.home.path().join("pid")).unwrap().trim().parse().unwrap();
        let process = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();
        let mut sockets =
            Path::new(&format!("/proc/{pid}/fd")).read_dir().unwrap().filter_map(|entry| {
                let number = entry.ok()?.file_name().to_str()?.parse().ok()?;
                pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok().map(Socket::from)
            });
        let address = connection.peer_addr().ok();
        let end = sockets.find(|it| it.local_addr().is_ok_and(|it| it.as_socket() == address));
        end.expect("cannot get the daemon's socket; may this process trace its children?")
    }
}

fn listen(port: &Ports) -> TcpListener {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port.first())).unwrap()
}

fn accept(listener: &TcpListener) -> TcpStream {
    Socket::from(listener.try_clone().unwrap()).set_read_timeout(Some(PATIENCE)).unwrap();
    let connection = listener.accept().unwrap().0;
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection
}

/// A connection that keeps all that it has read.
#[derive(Debug)]
struct Recorded(TcpStream, Vec<u8>);

impl Read for Recorded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1.extend(&buffer[..length]))
    }
}

impl Write for Recorded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Those options that change which packets a socket sends, or what their headers say.
fn options(socket: &Socket) -> String {
    let flags = [socket.tcp_nodelay(), socket.tcp_cork(), socket.keepalive()].map(Result::unwrap);
    let header = [socket.ttl_v4(), socket.tos_v4()].map(Result::unwrap);
    let timeouts = [socket.linger(), socket.tcp_user_timeout()].map(Result::unwrap);
    let congestion = String::from_utf8(socket.tcp_congestion().unwrap()).unwrap();
    format!("{flags:?} {header:?} {timeouts:?} {}", congestion.trim_end_matches('\0'))
}

#[test]
fn the_hello_the_socket_and_the_farewell_are_tors_on_the_same_openssl() {
    let scratch = Scratch::new().unwrap();
    let tor = same_openssl::stock_tor(scratch.path());
    let seen = observe_both(|implementation| {
        // The lab starts whatever executable it is given as it would start Tearless.
        let program =
            if implementation == Stock { Program::Tearless(tor.clone()) } else { Ours.program() };
        let port = Ports::anywhere(1).unwrap();
        let listener = listen(&port);
        let lone = Lone::start(&program, &port);
        let connection = Recorded(accept(&listener), Vec::new());
        let mut tls = Ssl::new(&tap::tls_context().unwrap()).unwrap().accept(connection).unwrap();
        let mut versions = [0; 100];
        let length = tls.read(&mut versions).unwrap();
        let options = options(&lone.end_of(&tls.get_ref().0));
        // A relay that closes a link sends no TLS alert.
        tls.get_ref().0.shutdown(Shutdown::Write).unwrap();
        let end = tls.get_mut().read_to_end(&mut Vec::new()).map(drop).map_err(|it| it.kind());
        (tls.get_ref().1.clone(), versions[..length].to_vec(), options, end)
    });
    assert!(alike("hello", &seen, |(bytes, ..)| Hello::parse(bytes)).suites.len() >= 17);
    alike("later records", &seen, |(bytes, ..)| {
        Vec::from_iter(records(bytes)[1..].iter().map(|(kind, body)| (*kind, body.len())))
    });
    alike("VERSIONS", &seen, |(_, versions, ..)| versions.clone());
    alike("socket options", &seen, |(_, _, options, _)| options.clone());
    alike("end", &seen, |(.., end)| format!("{end:?}"));
}

#[test]
fn refused_dials_are_at_least_a_second_apart() {
    let seen = observe_both(|implementation| {
        let port = Ports::anywhere(1).unwrap();
        let began = Instant::now();
        let lone = Lone::start(&implementation.program(), &port);
        // Nothing else shows a connection that the kernel refuses.
        let once_a_dial = if implementation == Stock {
            "connection_connect(): Connecting"
        } else {
            "CONNECTREFUSED"
        };
        eventually(|| lone.daemon.log().matches(once_a_dial).count() >= 5);
        began.elapsed()
    });
    println!("five dials took: tor {:?}, Tearless {:?}", seen[0], seen[1]);
    // The first tick may come at any time after the first dial.
    assert!(alike("dials once a second at most", &seen, |took| *took >= Duration::from_secs(3)));
}

/// This difference stays. `docs/security.md` says why.
#[test]
fn we_give_up_an_unanswered_handshake_while_tor_still_waits() {
    let [tor, we] = observe_both(|implementation| {
        let port = Ports::anywhere(1).unwrap();
        let listener = listen(&port);
        let _lone = Lone::start(&implementation.program(), &port);
        let mut connection = accept(&listener);
        connection.set_read_timeout(Some(Duration::from_secs(50))).unwrap();
        let began = Instant::now();
        connection.read_to_end(&mut Vec::new()).ok().map(|_| began.elapsed())
    });
    println!("gives up an unanswered handshake after: tor {tor:?}, Tearless {we:?}");
    assert!(tor.is_none() && we.is_some());
}
