//! Our client through stock exits, which here reach only loopback.

use std::sync::mpsc;

use tearless_lab::{Endpoint, Server, SocksError, web};

use crate::harness::Implementation::Ours;
use crate::harness::traffic::MB;
use crate::harness::{PATIENCE, Scene, Stream, dns, fetch, port_of};

const HOST_UNREACHABLE: u8 = 0x04;

#[test]
fn streams_reach_a_host_by_address_and_by_name() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "beyond the exit").unwrap();
    let client = scene.daemon(Ours, "client", &[]);
    for host in ["127.0.0.1", dns::LOOPBACK_NAME] {
        assert_eq!(fetch(&client.socks(), host, port_of(site.endpoint())), "beyond the exit");
    }
}

#[test]
fn an_exit_stream_carries_many_windows_each_way() {
    for scene in [Scene::shared(), Scene::fixed_windows()] {
        let (accept, accepted) = mpsc::channel();
        let server = Server::start(Endpoint::Tcp(0), move |end| drop(accept.send(end))).unwrap();
        let client = scene.daemon(Ours, "client", &[]);
        let application = client
            .socks()
            .connect_within(PATIENCE, "127.0.0.1", port_of(server.endpoint()))
            .unwrap();
        Stream::join(application, &accepted).assert_carries(2 * MB);
    }
}

#[test]
fn names_and_addresses_are_resolved_at_the_exit() {
    let scene = Scene::shared();
    let client = scene.daemon(Ours, "client", &[]);
    let (name, address) = dns::LISTED;

    assert_eq!(client.socks().resolve(name).unwrap(), address);
    assert_eq!(client.socks().resolve_ptr(address).unwrap(), name);
    let unknown = client.socks().resolve("unknown.example");
    assert!(matches!(unknown, Err(SocksError::Refused(HOST_UNREACHABLE))), "{unknown:?}");
}

#[test]
fn an_address_in_place_of_a_name_is_warned_of_once_or_refused_by_safe_socks() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "beyond the exit").unwrap();
    let port = port_of(site.endpoint());
    let client = scene.daemon(Ours, "client", &[]);
    (0..2).for_each(|_| drop(fetch(&client.socks(), "127.0.0.1", port)));
    assert_eq!(client.log().matches("gave us an IP address").count(), 1);

    // A page that was asked for by name can embed an address, and must not mark the log by that.
    for (name, option, warnings) in [("browser", "TestSocks 0", 0), ("tested", "TestSocks 1", 2)] {
        let client = scene.daemon(Ours, name, &[option.into()]);
        for host in [dns::LOOPBACK_NAME, "127.0.0.1", "127.0.0.1"] {
            fetch(&client.socks(), host, port);
        }
        assert_eq!(client.log().matches("gave us an IP address").count().min(2), warnings);
    }

    let safe = scene.daemon(Ours, "safe", &["SafeSocks 1".into()]);
    assert_eq!(fetch(&safe.socks(), dns::LOOPBACK_NAME, port), "beyond the exit");
    assert!(safe.socks().connect_4a(dns::LOOPBACK_NAME, port).is_ok());
    for refusal in
        [safe.socks().connect("127.0.0.1", port), safe.socks().connect_4a("127.0.0.1", port)]
    {
        assert!(matches!(refusal, Err(SocksError::Refused(_))), "{refusal:?}");
    }
}
