//! A gateway as Whonix and Tails set one up: applications that know nothing of Tor look an onion
//! address up by DNS and connect to the answer, and netfilter redirects them.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use tearless_lab::{Endpoint, onion_address, web};

use crate::harness::Implementation::Stock;
use crate::harness::{Enclosure, PATIENCE, Scene, dns, eventually, fetch, host, wait_for_log};

const PAGE: &str = "behind the gateway";

#[test]
fn an_application_reaches_an_onion_service_by_dns_and_a_redirected_connection() {
    let scene = Scene::public_rules(Stock);
    let site = web::serve(Endpoint::Tcp(0), PAGE).unwrap();
    let keys = scene.path("keys");
    let _service = scene.daemon(Stock, "service", &host(&keys, &[(80, site.endpoint())]));
    let onion = onion_address(&keys).unwrap();

    // The namespace is this test's own, so its ports and its rules are too. It has no route for
    // IPv6 but that to `::1`, which therefore stands for the service.
    let enclosure = Enclosure::new(&scene, &[]);
    enclosure.nft(
        "add table inet gateway; \
         add chain inet gateway leaving { type nat hook output priority -100; }; \
         add rule inet gateway leaving ip daddr 127.192.0.0/10 tcp dport 80 redirect to :9040; \
         add rule inet gateway leaving ip6 daddr ::1 tcp dport 80 redirect to :9040",
    );
    let lines = [
        "DNSPort 5300\nAutomapHostsOnResolve 1\nSafeSocks 1".into(),
        "TransPort 0.0.0.0:9040\nTransPort [::]:9040".into(),
        format!("MapAddress [::1] {onion}"),
    ];
    let (daemon, mut controller, socks) = enclosure.daemon(&scene, "gateway", &lines);
    wait_for_log(&daemon, "Bootstrapped 100%");
    assert_eq!(fetch(&socks, &onion, 80), PAGE);
    controller.ask("SETEVENTS STREAM ADDRMAP");

    let resolver = (Ipv4Addr::LOCALHOST, 5300).into();
    let (_, answer) = enclosure.inside(|| dns::ask(resolver, &format!("www.{onion}"), dns::A));
    let address = Ipv4Addr::from(<[u8; 4]>::try_from(answer).unwrap());
    controller.event(&[&format!("650 ADDRMAP {address} www.{onion} NEVER ")]);
    let connect = |address: SocketAddr| {
        let socket = enclosure.inside(|| TcpStream::connect(address).unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    };
    let load = |address| {
        eventually(|| {
            web::get(connect(address).into(), &onion, "/").is_ok_and(|page| page == PAGE)
        });
    };
    load((address, 80).into());
    controller
        .event(&[&format!(" NEW 0 {address}:80 SOURCE_ADDR=127."), " CLIENT_PROTOCOL=TRANS "]);
    load("[::1]:80".parse().unwrap());
    controller.event(&[" NEW 0 [::1]:80 SOURCE_ADDR=[::1]:"]);

    // Applications keep their addresses through a new identity and a reload.
    controller.ask("SIGNAL NEWNYM");
    controller.ask("SIGNAL RELOAD");
    load((address, 80).into());
    assert_eq!(fetch(&socks, &address.to_string(), 80), PAGE);

    // No lookup is answered with an address that ends in 0.
    assert_eq!(connect(([127, 192, 0, 0], 80).into()).read(&mut [0]).unwrap(), 0);
    controller.event(&[" FAILED 0 127.192.0.0:80 REASON=INTERNAL "]);
    assert_eq!(connect((Ipv4Addr::LOCALHOST, 9040).into()).read(&mut [0]).unwrap(), 0);
    controller.ask("GETINFO version");
    assert!(!controller.events.iter().any(|event| event.contains("127.0.0.1:9040 ")));
    assert!(!daemon.log().contains(&onion[..56]));
}
