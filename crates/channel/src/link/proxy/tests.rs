//! What is sent to a proxy, what is made of its answers, and the fuzzing harness for those.

use futures::FutureExt;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tearless_fuzz::{Harness, Input};

use super::*;
use crate::link::reach::{Login, Secret};

const V4: &str = "192.0.2.1:443";
const V6: &str = "[2001:db8::1]:443";
const PATIENCE: Duration = Duration::from_secs(7);
const SOCKS4_GRANTED: &[u8] = b"\0\x5a\0\0\0\0\0\0";
const SOCKS5_GRANTED: &[u8] = b"\x05\0\0\x01\0\0\0\0\0\0";

fn socks5_with_login() -> ProxyProtocol {
    ProxyProtocol::Socks5(Some(Login { username: Secret::new("me"), password: Secret::new("pw") }))
}

/// The outcome, what was sent, and what was left unread, if the proxy says `answers` and closes.
async fn talk<'a>(
    protocol: &ProxyProtocol,
    relay: &str,
    answers: &'a [u8],
) -> (Result<(), Refusal>, Vec<u8>, &'a [u8]) {
    let mut proxy = tokio::io::join(answers, Vec::<u8>::new());
    let outcome = ask_proxy(&mut proxy, protocol, relay.parse().unwrap(), PATIENCE).await;
    let (unread, sent) = proxy.into_inner();
    (outcome, sent, unread)
}

#[tokio::test]
async fn each_protocol_sends_tors_bytes_and_leaves_the_relays_unread() {
    let connect_with_login = ProxyProtocol::Connect(Some(Secret::new("me:pw")));
    let after_login = [&b"\x05\x02\x01\0"[..], SOCKS5_GRANTED].concat();
    let cases: [(ProxyProtocol, &str, &[u8], &[u8]); 7] = [
        (ProxyProtocol::Socks4, V4, SOCKS4_GRANTED, b"\x04\x01\x01\xbb\xc0\0\x02\x01\0"),
        (
            ProxyProtocol::Socks5(None),
            V6,
            b"\x05\0\x05\0\0\x03\x02ab\0\0",
            b"\x05\x01\0\x05\x01\0\x04\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01\x01\xbb",
        ),
        (
            socks5_with_login(),
            V4,
            &after_login,
            b"\x05\x02\0\x02\x01\x02me\x02pw\x05\x01\0\x01\xc0\0\x02\x01\x01\xbb",
        ),
        (
            ProxyProtocol::Connect(None),
            V6,
            b"HTTP/1.0 200 OK\r\n\r\n",
            b"CONNECT [2001:db8::1]:443 HTTP/1.0\r\n\r\n",
        ),
        (
            connect_with_login,
            V4,
            b"HTTP/1.1 200 Connection established\r\nVia: x\r\n\r\n",
            b"CONNECT 192.0.2.1:443 HTTP/1.1\r\nHost: 192.0.2.1:443\r\n\
              Proxy-Authorization: Basic bWU6cHc=\r\n\r\n",
        ),
        (ProxyProtocol::Haproxy, V4, b"", b"PROXY TCP4 0.0.0.0 192.0.2.1 0 443\r\n"),
        (ProxyProtocol::Haproxy, V6, b"", b"PROXY TCP6 :: 2001:db8::1 0 443\r\n"),
    ];
    for (protocol, relay, answers, expected) in cases {
        let answers = [answers, b"TLS"].concat();
        let found = talk(&protocol, relay, &answers).await;
        assert_eq!(found, (Ok(()), expected.to_vec(), &b"TLS"[..]), "{protocol:?}");
    }
}

#[tokio::test]
async fn a_proxys_own_failures_are_told_from_those_of_the_relay() {
    let endless = [&b"HTTP/1.1 200 OK\r\n"[..], &[b'x'; 2 * MAX_HEADER_BYTES]].concat();
    let connect = || ProxyProtocol::Connect(None);
    let cases: [(ProxyProtocol, &[u8], Refusal); 14] = [
        (ProxyProtocol::Socks4, b"", Refusal::Closed),
        (ProxyProtocol::Socks4, b"\0\x5b\0\0\0\0\0\0", Refusal::RelayFailed),
        (ProxyProtocol::Socks4, b"HTTP/1.1 400 Bad Request\r\n", Refusal::Garbled),
        (ProxyProtocol::Socks5(None), b"\x05\xff", Refusal::Login),
        (ProxyProtocol::Socks5(None), b"\x05\x02", Refusal::Login),
        (socks5_with_login(), b"\x05\x02\x01\x01", Refusal::Login),
        (socks5_with_login(), b"\x05\x02", Refusal::Closed),
        (socks5_with_login(), b"\x05\0", Refusal::RelayFailed),
        (socks5_with_login(), b"\x05\0\x05\x05", Refusal::RelayRefused),
        (connect(), b"HTTP/1.1 407 Who?\r\nA: b\r\n\r\n", Refusal::Login),
        (connect(), b"HTTP/1.1 403 No\r\n\r\n", Refusal::Forbidden),
        (connect(), b"HTTP/1.1 503 No\n\n", Refusal::RelayFailed),
        (connect(), b"\x05\xff", Refusal::Garbled),
        (connect(), &endless, Refusal::Garbled),
    ];
    for (protocol, answers, expected) in cases {
        let found = talk(&protocol, V4, answers).await.0;
        assert_eq!(found, Err(expected), "{protocol:?} {:.40}", answers.escape_ascii().to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn silence_is_the_relays_fault_only_once_the_proxy_has_answered() {
    let cases: [(ProxyProtocol, &[u8], Refusal); 3] = [
        (ProxyProtocol::Connect(None), b"", Refusal::Silent),
        (ProxyProtocol::Socks5(None), b"", Refusal::Silent),
        (ProxyProtocol::Socks5(None), b"\x05\0", Refusal::RelaySilent),
    ];
    for (protocol, answers, expected) in cases {
        let (mut ours, mut theirs) = tokio::io::duplex(1024);
        theirs.write_all(answers).await.unwrap();
        let found = ask_proxy(&mut ours, &protocol, V4.parse().unwrap(), PATIENCE).await;
        assert_eq!(found, Err(expected));
    }
}

#[tokio::test]
async fn a_transports_arguments_fill_the_user_name_and_then_the_password() {
    let sent = async |version, arguments: &[u8], answers: &[u8]| {
        let mut transport = tokio::io::join(answers, Vec::<u8>::new());
        let bridge = V4.parse().unwrap();
        ask_transport(&mut transport, version, arguments, bridge, PATIENCE).await.unwrap();
        transport.into_inner().1
    };
    let after_login = [&b"\x05\x02\x01\0"[..], SOCKS5_GRANTED].concat();
    let short = sent(SocksVersion::Five, b"a=b", &after_login).await;
    assert!(short.starts_with(b"\x05\x02\0\x02\x01\x03a=b\x01\0\x05"));
    let long = sent(SocksVersion::Five, &[b'x'; 257], &after_login).await;
    assert_eq!((long[5], &long[261..265]), (255, &b"\x02xx\x05"[..]));
    let none = sent(SocksVersion::Five, b"", &[&b"\x05\0"[..], SOCKS5_GRANTED].concat()).await;
    assert!(none.starts_with(b"\x05\x01\0\x05"));
    assert!(sent(SocksVersion::Four, b"a=b", SOCKS4_GRANTED).await.ends_with(b"\x01a=b\0"));
}

/// Whatever a proxy says, we stop reading, and an answer that is cut short never grants anything.
fn check_answers(mut input: Input<'_>) {
    let protocol = match input.u8() % 3 {
        0 => ProxyProtocol::Socks4,
        1 => socks5_with_login(),
        _ => ProxyProtocol::Connect(None),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _inside = runtime.enter();
    let (outcome, _, unread) = talk(&protocol, V4, input.0).now_or_never().unwrap();
    let read = input.0.len() - unread.len();
    assert!(read <= MAX_HEADER_BYTES + 1);
    if outcome.is_ok() {
        assert!(talk(&protocol, V4, &input.0[..read - 1]).now_or_never().unwrap().0.is_err());
    }
}

pub(in crate::link) const ANSWERS: Harness = Harness {
    check: check_answers,
    seeds: || {
        vec![
            [&[0][..], SOCKS4_GRANTED].concat(),
            [&b"\x01\x05\x02\x01\0"[..], SOCKS5_GRANTED].concat(),
            b"\x02HTTP/1.1 200 OK\r\nVia: x\r\n\r\n".to_vec(),
        ]
    },
};

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_answer_is_survived(seed in 0..3usize, place: usize, byte: u8) {
        let mut answer = (ANSWERS.seeds)().swap_remove(seed);
        let place = place % answer.len();
        answer[place] = byte;
        check_answers(Input(&answer));
    }
}
