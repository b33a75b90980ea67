//! The DNS port and the HTTP tunnel beside stock tor's, and a controller that steers streams.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};

use tearless_lab::{Daemon, quote};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::dns::{self, A, AAAA, PTR};
use crate::harness::{Controller, PATIENCE, Scene, UNHOSTED, echo_server, eventually, port_of};

const MX: u8 = 15;
const REFUSED: u8 = 5;

struct Client {
    controller: Controller,
    dns: SocketAddr,
    tunnel: SocketAddr,
    _daemon: Daemon,
}

impl Client {
    fn start(scene: &Scene, implementation: Implementation) -> Self {
        let name = format!("{implementation:?}");
        let socket = scene.path(&name).join("control");
        let lines = [
            format!("ControlSocket {}", quote(&socket)),
            "DNSPort auto\nHTTPTunnelPort auto\nAutomapHostsOnResolve 1".into(),
            format!("MapAddress *.mapped.example {}", dns::LOOPBACK_NAME),
            "MapAddress fixed.example 192.0.2.99".into(),
        ];
        let daemon = scene.daemon(implementation, &name, &lines);
        let mut controller = Controller::connect(&socket);
        let [dns, tunnel] = ["dns", "httptunnel"].map(|kind| {
            let address = controller.field(&format!("GETINFO net/listeners/{kind}"), kind);
            address.trim_matches('"').parse().unwrap()
        });
        Self { controller, dns, tunnel, _daemon: daemon }
    }

    /// Sends a request, and does not wait for the reply.
    fn request(&self, target: &str, headers: &str) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(self.tunnel).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(format!("{target} HTTP/1.1\r\n{headers}\r\n").as_bytes()).unwrap();
        BufReader::new(socket)
    }

    /// The number of the next stream that reaches `state`, and of its circuit.
    fn stream_that_is(&mut self, state: &str) -> (String, String) {
        let event = self.controller.event(&["650 STREAM ", &format!(" {state} ")]);
        let words: Vec<_> = event.split(' ').collect();
        (words[2].into(), words[4].into())
    }
}

/// The status and any `Tor-Request-Failed` of a reply.
fn reply(tunnel: &mut BufReader<TcpStream>) -> String {
    let lines = tunnel.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let told = lines.filter(|line| line.starts_with("HTTP/") || line.contains("-Failed"));
    told.collect::<Vec<_>>().join("; ")
}

/// The same, once a tunnel that has opened has shown that it leads to the echo server.
fn outcome(tunnel: &mut BufReader<TcpStream>) -> String {
    let reply = reply(tunnel);
    if reply == "HTTP/1.0 200 OK" {
        tunnel.get_mut().write_all(b"hello").unwrap();
        assert_echoed(tunnel, b"hello");
    }
    reply
}

fn assert_echoed(tunnel: &mut BufReader<TcpStream>, expected: &[u8; 5]) {
    let mut echoed = [0; 5];
    tunnel.read_exact(&mut echoed).unwrap();
    assert_eq!(&echoed, expected);
}

#[test]
fn the_dns_port_and_the_http_tunnel_answer_as_tors_do() {
    let scene = Scene::shared();
    let echo = echo_server();
    let port = port_of(echo.endpoint());
    let (listed, address) = dns::LISTED;
    let [ours, stock] = [Ours, Stock].map(|implementation| {
        let client = Client::start(&scene, implementation);
        let ask = |name: &str, kind| dns::ask(client.dns, name, kind);
        assert_eq!(ask(listed, A), (0, address.octets().to_vec()), "{implementation:?}");
        let (code, onion) = ask(UNHOSTED, A);
        assert!(code == 0 && matches!(onion[..], [127, 192..=255, _, _]), "{onion:?}");
        assert_eq!(ask(&UNHOSTED.to_uppercase(), A).1, onion);
        assert!(matches!(ask(UNHOSTED, AAAA).1[..], [0xfe, 0x80..0xc0, ..]));
        assert!(ask("7.2.0.192.in-addr.arpa", PTR).1.starts_with(b"\x06listed\x07example"));
        let questions = [
            (listed, AAAA),
            (listed, MX),
            ("unknown.example", A),
            ("fixed.example", A),
            ("www.mapped.example", A),
            ("192.0.2.1", A),
        ];
        let answers = questions.map(|(name, kind)| format!("{name} {kind}: {:?}", ask(name, kind)));

        let requests = [
            (format!("CONNECT 127.0.0.1:{port}"), ""),
            (format!("CONNECT www.mapped.example:{port}"), ""),
            (format!("CONNECT unknown.example:{port}"), ""),
            (format!("CONNECT mistyped.onion:{port}"), ""),
            (format!("CONNECT 127.255.0.0:{port}"), ""),
            (format!("CONNECT 127.0.0.1:{port}"), "Tor-RPC-Target: x\r\n"),
            ("GET /".into(), "Host: localhost\r\n"),
            ("GET /".into(), "Host: rebound.example\r\n"),
        ];
        let replies =
            requests.map(|(target, headers)| outcome(&mut client.request(&target, headers)));
        assert_eq!(replies[..2], ["HTTP/1.0 200 OK"; 2], "{implementation:?}");
        (answers, replies)
    });
    assert_eq!(ours, stock);
}

#[test]
fn the_ports_keep_streams_apart_and_follow_their_policy_and_limit() {
    let scene = Scene::shared();
    let echo = echo_server();
    let target = format!("CONNECT 127.0.0.1:{}", port_of(echo.endpoint()));
    let mut client = Client::start(&scene, Ours);
    client.controller.ask("SETEVENTS STREAM");
    let headers = [
        "Tor-Stream-Isolation: a\r\n",
        "Tor-Stream-Isolation: a\r\n",
        "Tor-Stream-Isolation: b\r\n",
        "X-Tor-Stream-Isolation: a\r\n",
        "Proxy-Authorization: Basic dG9yOmE=\r\n",
    ];
    let mut circuits = Vec::from(headers.map(|header| {
        assert_eq!(outcome(&mut client.request(&target, header)), "HTTP/1.0 200 OK");
        client.stream_that_is("SUCCEEDED").1
    }));
    dns::ask(client.dns, dns::LISTED.0, A);
    circuits.push(client.stream_that_is("SENTRESOLVE").1);
    assert_eq!(circuits.remove(0), circuits[0]);
    assert_eq!(HashSet::<_>::from_iter(&circuits).len(), 5, "{circuits:?}");

    client.controller.ask("SETEVENTS");
    client.controller.ask("SETCONF SocksPolicy=\"reject 127.0.0.1\"");
    assert_eq!(dns::ask(client.dns, UNHOSTED, A), (REFUSED, Vec::new()));
    let mut refused = TcpStream::connect(client.tunnel).unwrap();
    refused.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(refused.read(&mut [0]).unwrap(), 0);

    // Lookups that are held fill the port, and must not keep it open once it is closed.
    client.controller.ask("SETCONF SocksPolicy __LeaveStreamsUnattached=1 SocksTimeout=1000");
    let flooder = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut held =
        || client.controller.ask("GETINFO stream-status").matches("flood.example").count();
    for batch in 1..=16 {
        for _ in 0..64 {
            flooder.send_to(&dns::query("flood.example", A), client.dns).unwrap();
        }
        eventually(|| held() == batch * 64);
    }
    assert_eq!(dns::ask(client.dns, UNHOSTED, A), (REFUSED, Vec::new()));
    client.controller.ask("SETCONF DNSPort");
    client.controller.ask(&format!("SETCONF DNSPort={} __LeaveStreamsUnattached=0", client.dns));
    assert_eq!(dns::ask(client.dns, UNHOSTED, A).0, 0);
}

#[test]
fn a_controller_decides_where_a_stream_goes_and_when_it_ends() {
    let scene = Scene::shared();
    let echo = echo_server();
    let port = port_of(echo.endpoint());
    let mut client = Client::start(&scene, Ours);
    client.controller.ask("SETEVENTS STREAM STREAM_BW CIRC");
    client.controller.ask("SETCONF __LeaveStreamsUnattached=1");
    let built = client.controller.ask("EXTENDCIRCUIT 0");
    let circuit = built.split_whitespace().last().unwrap().to_owned();
    client.controller.event(&[&format!("650 CIRC {circuit} BUILT ")]);

    // The exit's policy turns the stream down, and it goes back to the controller.
    let mut tunnel = client.request(&format!("CONNECT 10.0.0.1:{port}"), "");
    tunnel.get_mut().write_all(b"early").unwrap();
    let (stream, _) = client.stream_that_is("CONTROLLER_WAIT");
    let attach = format!("ATTACHSTREAM {stream} {circuit}");
    for hop in [1, 2, 4] {
        assert!(client.controller.reply_to(&format!("{attach} HOP={hop}")).starts_with("551 "));
    }
    client.controller.ask(&attach);
    let detached = format!("650 STREAM {stream} DETACHED {circuit} ");
    client.controller.event(&[&detached, " REASON=END REMOTE_REASON=EXITPOLICY "]);
    assert_eq!(client.stream_that_is("CONTROLLER_WAIT").0, stream);

    client.controller.ask(&format!("REDIRECTSTREAM {stream} {}", dns::LOOPBACK_NAME));
    client.controller.ask(&format!("{attach} HOP=3"));
    assert_eq!(reply(&mut tunnel), "HTTP/1.0 200 OK");
    assert_echoed(&mut tunnel, b"early");
    client.controller.event(&[&format!("{stream} REMAP {circuit} 127.0.0.1:{port} SOURCE=EXIT ")]);
    assert_eq!(client.stream_that_is("SUCCEEDED"), (stream.clone(), circuit.clone()));
    assert!(client.controller.reply_to(&attach).starts_with("555 "));
    client.controller.event(&[&format!("650 STREAM_BW {stream} 5 ")]);
    client.controller.ask(&format!("CLOSESTREAM {stream} 7"));
    client
        .controller
        .event(&[&format!("650 STREAM {stream} CLOSED {circuit} "), " REASON=TIMEOUT "]);
    assert_eq!(tunnel.read(&mut [0]).unwrap(), 0);

    // A spare that a controller has used is not given to any other stream.
    let mut spare = None;
    eventually(|| {
        let circuits = client.controller.ask("GETINFO circuit-status");
        let is_spare = |line: &&str| {
            line.contains(" BUILT ")
                && line.contains("PURPOSE=GENERAL")
                && !["IS_INTERNAL", "CONFLUX_ID"].iter().any(|field| line.contains(field))
                && !line.starts_with(&format!("{circuit} "))
        };
        spare = circuits
            .lines()
            .find(is_spare)
            .and_then(|line| Some(line.split_once(' ')?.0.to_owned()));
        spare.as_ref().is_some_and(|id| id.parse::<u64>().is_ok())
    });
    let spare = spare.unwrap();
    let target = format!("CONNECT 127.0.0.1:{port}");
    let mut tunnel = client.request(&target, "");
    let (stream, _) = client.stream_that_is("CONTROLLER_WAIT");
    client.controller.ask(&format!("ATTACHSTREAM {stream} {spare}"));
    assert_eq!(outcome(&mut tunnel), "HTTP/1.0 200 OK");
    assert_eq!(client.stream_that_is("SUCCEEDED").1, spare);
    tunnel.get_ref().shutdown(Shutdown::Both).unwrap();
    client.controller.event(&[&format!("650 STREAM {stream} CLOSED {spare} "), " REASON=DONE "]);
    client.controller.ask("SETCONF __LeaveStreamsUnattached=0 ConfluxEnabled=0");
    for user in 0..8 {
        let header = format!("Tor-Stream-Isolation: {user}\r\n");
        assert_eq!(outcome(&mut client.request(&target, &header)), "HTTP/1.0 200 OK");
        assert!(![&spare, &circuit].contains(&&client.stream_that_is("SUCCEEDED").1));
    }
}
