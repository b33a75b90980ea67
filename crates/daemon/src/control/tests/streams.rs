//! Streams and address mappings, on a daemon that has no network.

use tearless_onion::events::{
    ClientProtocol, EndReason, StreamChange, StreamEnd, StreamOrigin, StreamStatus,
};
use tearless_onion::socks::{Entrance, Listener};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::super::streams;
use super::super::subscribers::MAX_QUEUED;
use super::*;

/// An application that has sent `request` to an HTTP tunnel.
async fn tunnel(server: &TestServer, request: &str) -> DuplexStream {
    let (mut ours, theirs) = tokio::io::duplex(4096);
    let tor = server.daemon.tor.clone();
    let peer = Some(([127, 0, 0, 9], 5).into());
    tokio::spawn(async move {
        tor.serve(Entrance::HttpTunnel, theirs, &Listener::default(), peer).await
    });
    ours.write_all(format!("CONNECT {request} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    ours
}

async fn response(mut application: DuplexStream) -> String {
    let mut response = String::new();
    application.read_to_string(&mut response).await.unwrap();
    response
}

/// The next event, without its code and the fields of its isolation.
async fn next(events: &mut BufReader<DuplexStream>) -> String {
    let mut line = String::new();
    events.read_line(&mut line).await.unwrap();
    line[4..].split(" CLIENT_PROTOCOL").next().unwrap().trim_end().to_owned()
}

#[test]
fn an_applications_text_cannot_add_a_field_to_a_stream() {
    let origin = StreamOrigin {
        protocol: ClientProtocol::Socks5,
        username: Vec::from("a\" PURPOSE=x").into(),
        password: Vec::from(*b"\\\r\n\xff").into(),
        ..StreamOrigin::default()
    };
    let stream = StreamChange {
        id: 3,
        host: "a:1 PURPOSE=\"x\"\r\n".into(),
        port: 80,
        is_lookup: false,
        circuit: None,
        status: StreamStatus::Failed(StreamEnd::Remote(EndReason(200))),
        origin: origin.into(),
        identity: 2,
    };
    assert_eq!(
        streams::stream(&stream),
        concat!(
            "3 FAILED 0 [a:1?PURPOSE??x???]:80 REASON=END REMOTE_REASON=MISC ",
            r#"SOCKS_USERNAME="a\" PURPOSE=x" SOCKS_PASSWORD="\\\015\012\377" "#,
            "CLIENT_PROTOCOL=SOCKS5 NYM_EPOCH=2 SESSION_GROUP=0 ISO_FIELDS=SESSION_GROUP,NYM_EPOCH"
        )
    );
}

#[tokio::test]
async fn a_controllers_mappings_outlast_newnym_and_reloads() {
    let server = TestServer::started("MapAddress *.a.example *.b.example").await;
    let replies = server.ask("MAPADDRESS 192.0.2.1=c.example ::=d.example").await;
    let virtual_address = replies.strip_prefix("250-192.0.2.1=c.example\n250 ").unwrap();
    let virtual_address = virtual_address.strip_suffix("=d.example\n").unwrap();
    assert!(virtual_address.starts_with("[fe"), "{replies}");
    for bad in ["", "a.example", "e.example=f.example g.example=*", ".=*.example", "a=b.c.exit"] {
        assert!(server.ask(&format!("MAPADDRESS {bad}")).await.starts_with("512 "), "{bad}");
    }
    assert_eq!(
        server.ask("GETINFO address-mappings/config address-mappings/cache").await,
        "250-address-mappings/config=*.a.example *.b.example NEVER\n\
         250-address-mappings/cache=\n250 OK\n"
    );
    server.ask("SIGNAL NEWNYM\r\nSIGNAL CLEARDNSCACHE\r\nRESETCONF MapAddress").await;
    assert_eq!(
        server.ask("GETINFO address-mappings/all").await,
        format!(
            "250+address-mappings/all=\n192.0.2.1 c.example NEVER\n\
             {virtual_address} d.example NEVER\n.\n250 OK\n"
        )
    );
}

#[tokio::test]
async fn a_held_stream_is_redirected_and_still_checked_when_it_is_attached() {
    let lines =
        "__LeaveStreamsUnattached 1\nMapAddress b.example c.example\nRejectPlaintextPorts 23";
    let server = TestServer::started(lines).await;
    let events = &mut BufReader::new(server.subscribe("STREAM STATUS_CLIENT").await.0);
    let mut next_of_streams = async || loop {
        let event = next(events).await;
        if !event.contains("BOOTSTRAP") {
            return event;
        }
    };

    let application = tunnel(&server, "a.example:443").await;
    let new = "STREAM 1 NEW 0 a.example:443 SOURCE_ADDR=127.0.0.9:5 PURPOSE=USER";
    assert_eq!(next_of_streams().await, new);
    assert_eq!(next_of_streams().await, "STREAM 1 CONTROLLER_WAIT 0 a.example:443");
    assert_eq!(
        server.ask("ATTACHSTREAM 2 0\r\nATTACHSTREAM 1 x\r\nREDIRECTSTREAM 1 b.example 0").await,
        "552 Unknown stream \"2\"\n552 Unknown circuit \"x\"\n512 Cannot parse port \"0\"\n"
    );
    assert_eq!(
        server
            .ask("REDIRECTSTREAM 1 b.example 23\r\nGETINFO stream-status\r\nATTACHSTREAM 1 0")
            .await,
        "250 OK\n250-stream-status=1 NEW 0 b.example:23\n250 OK\n250 OK\n"
    );
    for expected in [
        "STREAM 1 REMAP 0 c.example:23 SOURCE=CACHE",
        "STATUS_CLIENT WARN DANGEROUS_PORT PORT=23 RESULT=REJECT",
        "STREAM 1 FAILED 0 c.example:23 REASON=MISC",
        "STREAM 1 CLOSED 0 c.example:23 REASON=MISC",
    ] {
        assert_eq!(next_of_streams().await, expected);
    }
    assert!(response(application).await.starts_with("HTTP/1.0 403 "));

    let application = tunnel(&server, "a.example:443").await;
    assert!(next_of_streams().await.starts_with("STREAM 2 NEW "));
    assert_eq!(
        server.ask("CLOSESTREAM 2 256\r\nCLOSESTREAM 2 0\r\nGETINFO stream-status").await,
        "552 Unrecognized reason \"256\"\n250 OK\n250-stream-status=\n250 OK\n"
    );
    assert!(response(application).await.starts_with("HTTP/1.0 500 "));
}

/// The daemon has no circuits, so a request that was not refused would wait for one until it times out.
#[tokio::test(start_paused = true)]
async fn no_onion_name_and_no_virtual_address_waits_for_an_exit() {
    let server = TestServer::started(
        "VirtualAddrNetworkIPv4 198.18.0.0/15\nVirtualAddrNetworkIPv6 [2001:db8::]/32\n\
         MapAddress a.example b.example\nMapAddress b.example a.example\n\
         AutomapHostsOnResolve 1\nAutomapHostsSuffixes .lan.example",
    )
    .await;
    let hosts = ["198.19.0.1", "[::ffff:198.18.0.1]", "[2001:db8::1]", "X.Virtual.", "a.example"];
    // The host behind a virtual address is mapped too, here into the loop.
    let mapped = server.ask("MAPADDRESS .=a.example").await;
    for host in hosts.into_iter().chain(mapped[4..].split('=').next()) {
        let response = response(tunnel(&server, &format!("{host}:80")).await).await;
        assert!(response.contains("Tor-Request-Failed: end/INTERNAL"), "{host}: {response}");
    }
    assert!(response(tunnel(&server, "198.20.0.1:80").await).await.starts_with("HTTP/1.0 504 "));

    let events = &mut BufReader::new(server.subscribe("ADDRMAP").await.0);
    let began = tokio::time::Instant::now();
    let [onion, suffixed] = ["onion", "onion.lan.example"].map(|end| format!("{ADDRESS}.{end}"));
    for asked in [onion.as_str(), &suffixed, "mistyped.onion", "mode=reverse 198.18.0.1"] {
        server.ask(&format!("RESOLVE {asked}")).await;
        let event = next(events).await;
        assert!(event.contains(" <error> ") && began.elapsed().as_secs() < 60, "{event}");
    }
}

#[tokio::test]
async fn a_flood_of_bad_requests_does_not_cut_off_a_controller_that_is_slow() {
    let server = TestServer::started("").await;
    let (slow, _) = server.subscribe("STATUS_CLIENT").await;
    for _ in 0..3 * MAX_QUEUED {
        response(tunnel(&server, "a.exit:80").await).await;
    }
    let replies = finish(slow, "QUIT\r\n").await;
    assert!(replies.contains("650 STATUS_CLIENT WARN SOCKS_BAD_HOSTNAME HOSTNAME=\"a.exit\"\r\n"));
    assert!(replies.ends_with("250 closing connection\r\n"));
}

#[tokio::test]
async fn a_controller_cannot_pile_up_lookups() {
    let server = TestServer::started("").await;
    let events = &mut BufReader::new(server.subscribe("ADDRMAP").await.0);
    server.ask(&format!("RESOLVE {}last.example", "a.example ".repeat(256))).await;
    assert!(next(events).await.starts_with("ADDRMAP last.example <error> "));
    assert_eq!(server.daemon.tor.inspect().streams().len(), 256);
}

/// All that a `SocksPort` with these flags replies to `request`.
async fn socks_replies(server: &TestServer, flags: Listener, request: &[u8]) -> Vec<u8> {
    let (mut ours, theirs) = tokio::io::duplex(4096);
    ours.write_all(request).await.unwrap();
    let _may_be_refused = server.daemon.tor.serve(Entrance::Socks, theirs, &flags, None).await;
    let mut replies = Vec::new();
    ours.read_to_end(&mut replies).await.unwrap();
    replies
}

#[tokio::test]
async fn a_socks_lookup_gets_a_virtual_address_of_the_kind_that_its_port_prefers() {
    let server = TestServer::started("AutomapHostsOnResolve 1").await;
    let usual = Listener::default();
    let host = format!("{ADDRESS}.onion");
    let socks5 = [&b"\x05\x01\x00\x05\xf0\x00\x03\x3e"[..], host.as_bytes(), b"\0\0"].concat();
    let socks4 = [&b"\x04\xf0\0\0\0\0\0\x01\0"[..], host.as_bytes(), b"\0"].concat();
    assert_eq!(socks_replies(&server, usual, &socks5).await[2..7], [5, 0, 0, 4, 0xfe]);
    let ipv4 = Listener { prefer_ipv6_automap: false, ..usual };
    let replies = socks_replies(&server, ipv4, &socks5).await;
    assert_eq!(replies[2..7], [5, 0, 0, 1, 127]);
    assert_eq!(socks_replies(&server, usual, &socks4).await[4..], replies[6..10]);
    let no_onions = Listener { onions: false, ..usual };
    assert_eq!(socks_replies(&server, no_onions, &socks5).await[3], 2);
}

#[tokio::test]
async fn controllers_hear_of_a_leaked_lookup_and_of_another_protocol() {
    let server = TestServer::started("SafeSocks 1").await;
    let events = &mut BufReader::new(server.subscribe("STATUS_CLIENT").await.0);
    let cases: [(&[u8], &str); 2] = [
        (b"\x04\x01\0\x50\xc0\0\x02\x01\0", "DANGEROUS_SOCKS PROTOCOL=SOCKS4 ADDRESS=192.0.2.1:80"),
        (b"GET /\"\r\nHost: a", r#"SOCKS_UNKNOWN_PROTOCOL DATA="GET /\"\015\012""#),
    ];
    for (request, expected) in cases {
        socks_replies(&server, Listener::default(), request).await;
        let mut event = next(events).await;
        while event.contains("BOOTSTRAP") {
            event = next(events).await;
        }
        assert_eq!(event, format!("STATUS_CLIENT WARN {expected}"));
    }
}
