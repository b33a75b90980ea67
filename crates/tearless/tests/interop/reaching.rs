//! Reaching stock relays through proxies and transports, while the kernel counts every packet that
//! takes another way.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpStream, UdpSocket};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tearless_lab::{Daemon, Endpoint, Ports, Server, onion_address, public_rules, quote, web};

use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::proxy::{Proxy, WRONG_PASSWORD};
use crate::harness::{
    Controller, Enclosure, Scene, StockBridge, eventually, fetch, host, on_a_new_circuit, port_of,
    unpacked, wait_for_log,
};

const NO_PROXY: &str = "Socks4Proxy Socks5Proxy Socks5ProxyUsername Socks5ProxyPassword HTTPSProxy \
                        HTTPSProxyAuthenticator TCPProxy";

/// Each protocol, and the assignments that choose it.
fn proxies(port: u16) -> [(&'static str, String); 6] {
    let at = format!("127.0.0.1:{port}");
    [
        ("socks4", format!("Socks4Proxy=localhost:{port}")),
        ("connect", format!("HTTPSProxy={at} HTTPSProxyAuthenticator=me:secret")),
        ("haproxy", format!("TCPProxy=\"haproxy {at}\"")),
        ("socks5", format!("Socks5Proxy={at} Socks5ProxyUsername=me Socks5ProxyPassword=secret")),
        ("connect", format!("HTTPSProxy={at}")),
        ("socks5", format!("Socks5Proxy={at}")),
    ]
}

/// The command that sets `assignments`, and clears every other option for a proxy.
fn only(assignments: &str) -> String {
    let others = NO_PROXY.split(' ').filter(|name| !assignments.contains(&format!("{name}=")));
    format!("SETCONF {} {assignments}", Vec::from_iter(others).join(" "))
}

#[test]
fn the_counter_sees_a_dial_to_a_relay_and_a_query_to_any_resolver() {
    let scene = Scene::public_rules(Stock);
    let enclosure = Enclosure::new(&scene, &[]);
    let query =
        |resolver: &str| drop(UdpSocket::bind("0.0.0.0:0").unwrap().send_to(b"?", resolver));
    let leaks: [&(dyn Fn() + Sync); 3] =
        [&|| query("192.0.2.53:53"), &|| query("127.0.0.1:53"), &|| {
            drop(TcpStream::connect((Ipv4Addr::LOCALHOST, enclosure.relay_ports[0])).unwrap())
        }];
    assert_eq!(enclosure.strays(), 0);
    for leak in leaks {
        let before = enclosure.strays();
        enclosure.inside(leak);
        assert!(enclosure.strays() > before);
    }
}

#[test]
fn behind_a_proxy_no_packet_goes_straight_to_a_relay_or_a_resolver() {
    let scene = Scene::public_rules(Stock);
    let enclosure = Enclosure::new(&scene, &[]);
    let proxy = Proxy::new(enclosure.address);
    let claim = enclosure.inside(|| Ports::anywhere(1).unwrap());
    let port = claim.first();
    let site = enclosure.inside(|| web::serve(Endpoint::Tcp(0), "behind a proxy").unwrap());
    let keys = scene.path("keys");
    let mut lines = host(&keys, &[(80, site.endpoint())]);
    lines.push(format!(
        "Socks5Proxy localhost:{port}\nSocks5ProxyUsername me\nSocks5ProxyPassword {WRONG_PASSWORD}"
    ));
    let (daemon, mut controller, socks) = enclosure.daemon(&scene, "daemon", &lines);
    let warnings = |text: &str| daemon.log().matches(text).count();
    let visit = || {
        let page = fetch(&on_a_new_circuit(&socks), &onion_address(&keys).unwrap(), 80);
        assert_eq!(page, "behind a proxy");
    };

    wait_for_log(&daemon, "Make sure that the proxy server is up and running.");
    let listener = enclosure.listen(port, proxy.handler());
    for (protocol, assignments) in &proxies(port)[..4] {
        let before = proxy.requests().len();
        controller.ask(&only(assignments));
        wait_for_log(&daemon, "Bootstrapped 100%");
        visit();
        assert!(proxy.requests()[before..].iter().any(|request| request.protocol == *protocol));
        assert_eq!(enclosure.strays(), 0, "{protocol}");
    }
    let is_for_a_relay = |port| enclosure.relay_ports.contains(&port);
    assert!(proxy.requests().iter().all(|it| is_for_a_relay(it.port)), "a backend was proxied");

    // The proxy goes down under open links, and a reload brings the wrong password back.
    let before = warnings("just failed");
    drop(listener);
    proxy.hang_up();
    eventually(|| warnings("just failed") > before);
    let _listener = enclosure.listen(port, proxy.handler());
    let before = warnings("has refused ours");
    controller.ask("SIGNAL RELOAD");
    eventually(|| warnings("has refused ours") > before);
    assert_eq!(enclosure.strays(), 0);
    assert!(!daemon.log().contains(WRONG_PASSWORD));

    // Without the proxy the counter runs, and it stops with the reply that brings the proxy back.
    let source = IpAddr::from([127, 0, 0, 99]);
    controller.ask(&only(&format!("OutboundBindAddress={source}")));
    visit();
    assert!(enclosure.callers.lock().unwrap().iter().all(|caller| *caller == source));
    controller.ask(&only(&proxies(port)[5].1));
    let direct = enclosure.strays();
    visit();
    assert!(direct > 0);

    // A firewall binds what the proxy is asked for too.
    let behind_firewall = Proxy::new(enclosure.address);
    let listener = enclosure.listen(0, behind_firewall.handler());
    let allowed = &enclosure.relay_ports[enclosure.relay_ports.len() / 2..];
    let rules = Vec::from_iter(allowed.iter().map(|port| format!("*:{port}"))).join(",");
    controller
        .ask(&format!("SETCONF Socks5Proxy={} ReachableAddresses={rules}", listener.endpoint()));
    visit();
    assert!(behind_firewall.requests().iter().all(|request| allowed.contains(&request.port)));
    assert_eq!(enclosure.strays(), direct);
}

#[test]
fn a_proxy_gets_the_bytes_that_it_gets_from_stock_tor() {
    let scene = Scene::shared();
    let requests_of = |implementation: Implementation| {
        let home = scene.path(&format!("{implementation:?}"));
        let control = home.join("control");
        let lines = [format!("DisableNetwork 1\nControlSocket {}", quote(&control))];
        let _daemon =
            Daemon::spawn(&implementation.program(), scene.network.torrc(), &home, &lines).unwrap();
        eventually(|| Endpoint::Unix(control.clone()).connect().is_ok());
        let mut controller = Controller::connect(&control);
        Vec::from_iter((0..proxies(0).len()).map(|index| {
            let proxy = Proxy::new(public_rules::address_of(&home));
            let handler = proxy.handler();
            let listener = Server::start(Endpoint::Tcp(0), move |it| handler(it.into())).unwrap();
            controller.ask(&only(&proxies(port_of(listener.endpoint()))[index].1));
            controller.ask("SETCONF DisableNetwork=0");
            eventually(|| !proxy.requests().is_empty());
            controller.ask("SETCONF DisableNetwork=1");
            let mut request = proxy.requests().swap_remove(0);
            // The two need not choose the same relay.
            match request.protocol {
                "socks4" => request.bytes[2..4].fill(0),
                "socks5" => request.bytes.truncate(request.bytes.len() - 2),
                _ => {}
            }
            request.bytes.escape_ascii().to_string().replace(&request.port.to_string(), "PORT")
        }))
    };
    assert_eq!(requests_of(Ours), requests_of(Stock));
}

#[test]
fn a_transport_uses_the_proxy_is_restarted_and_ends_when_it_is_not_needed() {
    let scene = Scene::public_rules(Stock);
    let bridge = StockBridge::start(&scene, "bridge");
    let line = bridge.obfs4_line();
    let obfs4_port: u16 = line.split([' ', ':']).nth(2).unwrap().parse().unwrap();
    let or_port = obfs4_port - 1;
    let enclosure = Enclosure::new(&scene, &[obfs4_port, or_port]);
    let proxy = Proxy::new(enclosure.address);
    let listener = enclosure.listen(0, proxy.handler());
    let address = listener.endpoint();

    let [script, pid_file] = ["transport.sh", "transport.pid"].map(|name| scene.path(name));
    let obfs4proxy = unpacked("bin/obfs4proxy");
    fs::write(&script, format!("echo $$ >{pid_file:?}; exec {obfs4proxy:?}")).unwrap();
    let pid = || Pid::from_raw(fs::read_to_string(&pid_file).ok()?.trim().parse().ok()?);
    let site = enclosure.inside(|| web::serve(Endpoint::Tcp(0), "obfuscated").unwrap());
    let keys = scene.path("keys");
    let mut lines = host(&keys, &[(80, site.endpoint())]);
    lines.extend([
        format!("Socks5Proxy {address}\nSocks5ProxyUsername me\nSocks5ProxyPassword \"a/b#c@d\""),
        format!("ClientTransportPlugin obfs4 exec /bin/sh {}", script.display()),
        format!("ClientTransportPlugin unused exec /bin/touch {}", scene.path("ran").display()),
        format!("UseBridges 1\nBridge {line}"),
    ]);
    let (daemon, mut controller, socks) = enclosure.daemon(&scene, "daemon", &lines);
    let visit = || {
        let page = fetch(&on_a_new_circuit(&socks), &onion_address(&keys).unwrap(), 80);
        assert_eq!(page, "obfuscated");
    };
    wait_for_log(&daemon, "Bootstrapped 100%");
    visit();
    assert!(proxy.requests()[0].bytes.windows(7).any(|bytes| bytes == b"a/b#c@d"));

    let first = pid().unwrap();
    kill_process(first, Signal::KILL).unwrap();
    wait_for_log(&daemon, "was killed by signal 9");
    visit();
    let second = pid().unwrap();
    assert!(second != first && test_kill_process(second).is_ok());
    assert!(proxy.requests().iter().all(|request| request.port == obfs4_port));

    // The proxy now plays a transport that someone else runs, and that changes nothing.
    controller.ask(&only(&format!(
        "ClientTransportPlugin=\"plain socks5 {address}\" Bridge=\"plain 127.0.0.1:{or_port} k=a;b\""
    )));
    assert!(test_kill_process(second).is_err());
    visit();
    let request = proxy.requests().pop().unwrap();
    assert!(request.port == or_port && request.bytes.windows(6).any(|bytes| bytes == br"k=a\;b"));
    assert_eq!(enclosure.strays(), 0);
    assert!(!scene.path("ran").exists());
}
