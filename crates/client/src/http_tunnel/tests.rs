//! What requests to an HTTP tunnel are taken to mean, and the parser's fuzzing harness.

use futures::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::Harness;

use super::*;

const REQUESTS: [&str; 3] = [
    "CONNECT a.example:443 HTTP/1.1\r\nProxy-Authorization: Basic dG9yOmE=\r\n\r\nearly",
    "CONNECT [::1]:1 HTTP/1.0\r\nTor-Stream-Isolation: a\r\nx-tor-stream-isolation: b\r\n\r\n",
    "OPTIONS * HTTP/1.0\r\nHost: 127.0.0.1:9190\r\n\r\n",
];

pub(crate) const HARNESS: Harness =
    Harness { check: |input| check(input.0), seeds: || tearless_fuzz::texts(REQUESTS) };

fn check(mut bytes: &[u8]) {
    let outcome = read_request(&mut bytes).now_or_never().expect("memory never blocks");
    match outcome {
        Ok((Parsed::Connect(connect), received)) => {
            assert!(connect.len <= received.len() && received.len() <= MAX_REQUEST_BYTES);
            assert!(connect.port > 0 && connect.host.len() <= MAX_HOST_BYTES);
        }
        Ok((Parsed::Other(reply), _)) => assert!(reply.len() < 256),
        Err(_) => {}
    }
}

fn connect(request: &str) -> Connect {
    let Some(Parsed::Connect(connect)) = parse(request.as_bytes()) else { panic!("{request}") };
    connect
}

fn status(request: &str) -> String {
    let Some(Parsed::Other(reply)) = parse(request.as_bytes()) else { panic!("{request}") };
    reply.split(' ').nth(1).unwrap_or("silence").to_owned()
}

#[test]
fn the_isolation_headers_become_the_credentials() {
    let first = connect(REQUESTS[0]);
    assert_eq!((&*first.host, first.port, &REQUESTS[0][first.len..]), ("a.example", 443, "early"));
    assert_eq!([first.username, first.password], [&b"Basic dG9yOmE="[..], b""]);
    assert_eq!(connect(REQUESTS[1]).password, b"a\x01\xff\x01\xffb");
    let twice =
        "CONNECT a:1 HTTP/1.0\r\nTor-Stream-Isolation: a\r\nTor-Stream-Isolation: b\r\n\r\n";
    assert!(connect(twice).password.starts_with(b"a\nb"));
}

#[test]
fn a_page_that_rebinds_its_name_to_the_port_gets_no_reply() {
    for (request, expected) in [
        ("GET / HTTP/1.1\r\nHost: rebound.example:9190", "silence"),
        ("OPTIONS / HTTP/1.1\r\nHost: localhost.example", "silence"),
        ("GET / HTTP/1.0", "silence"),
        ("\x16\x03\x01", "silence"),
        ("GET / HTTP/1.1\r\nHost: LocalHost:9190", "405"),
        ("OPTIONS * HTTP/1.1\r\nHost: [::1]", "200"),
        ("CONNECT a.example HTTP/1.0", "400"),
        ("CONNECT a.example:0 HTTP/1.0", "400"),
        ("CONNECT 2001:db8::1 HTTP/1.0", "400"),
        (format!("CONNECT {}:1 HTTP/1.0", "a".repeat(256)).as_str(), "414"),
        ("CONNECT a:1 HTTP/1.0\r\nTor-RPC-Target: x", "501"),
    ] {
        assert_eq!(status(&format!("{request}\r\n\r\n")), expected, "{request}");
    }
}

#[test]
fn an_endless_request_is_cut_off() {
    let mut endless =
        AsyncReadExt::chain(&b"CONNECT a:1 HTTP/1.0\r\nA: "[..], tokio::io::repeat(b'a'));
    let error = read_request(&mut endless).now_or_never().unwrap().err().unwrap();
    assert_eq!(error.to_string(), "the request is too long");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_request_stays_within_the_limits(
        seed in 0..REQUESTS.len(), changes: Vec<(prop::sample::Index, u8)>,
    ) {
        let mut bytes = REQUESTS[seed].as_bytes().to_vec();
        for (index, byte) in changes.into_iter().take(3) {
            *index.get_mut(&mut bytes) = byte;
        }
        check(&bytes);
    }
}
