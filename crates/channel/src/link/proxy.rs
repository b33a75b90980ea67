//! Asks a proxy or a pluggable transport for a connection to a relay, with the bytes that tor sends.
//!
//! The protocols are SOCKS4, SOCKS5 (<https://www.rfc-editor.org/rfc/rfc1928> and
//! <https://www.rfc-editor.org/rfc/rfc1929>), HTTP's CONNECT
//! (<https://www.rfc-editor.org/rfc/rfc9110#name-connect>) and HAProxy's header
//! (<https://www.haproxy.org/download/2.8/doc/proxy-protocol.txt>). A transport gets its arguments in
//! the login (<https://spec.torproject.org/pt-spec/per-connection-args.html>).

#[cfg(test)]
pub(super) mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use data_encoding::BASE64;
use tearless_host::Duplex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::reach::{MAX_SOCKS_FIELD_BYTES, ProxyProtocol, SocksVersion};

/// A SOCKS5 server answers the greeting and the login by itself.
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
/// Linux gives a connection up after 127 seconds, and a working proxy then tells us. So one that has
/// said nothing at all for longer is at fault itself.
const LONGEST_SILENCE: Duration = Duration::from_secs(150);
const MAX_HEADER_BYTES: usize = 16 * 1024;

const CONNECT: u8 = 1;
const NO_LOGIN: u8 = 0;
const PASSWORD_LOGIN: u8 = 2;
const IPV4: u8 = 1;
const HOST_NAME: u8 = 3;
const IPV6: u8 = 4;

/// Why no connection was made. The text can follow "the proxy" or a transport's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("wants a login, or has refused ours")]
    Login,
    #[error("does not speak the protocol that it is configured with")]
    Garbled,
    #[error("has closed the connection without an answer")]
    Closed,
    #[error("does not answer")]
    Silent,
    #[error("has no route to the network")]
    NoRoute,
    #[error("does not allow connections to the relay's address or port")]
    Forbidden,
    #[error("was refused by the relay")]
    RelayRefused,
    #[error("got no answer from the relay")]
    RelaySilent,
    #[error("cannot reach the relay")]
    RelayFailed,
}

impl From<io::Error> for Refusal {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

impl Refusal {
    /// Whether the proxy would have failed for any relay.
    pub(super) fn is_the_proxys_fault(self) -> bool {
        matches!(self, Self::Login | Self::Garbled | Self::Closed | Self::Silent)
    }
}

/// Asks a proxy for `relay`. One that has shown that it works gets `patience` to reach it.
pub(super) async fn ask_proxy(
    proxy: &mut impl Duplex,
    protocol: &ProxyProtocol,
    relay: SocketAddr,
    patience: Duration,
) -> Result<(), Refusal> {
    match protocol {
        ProxyProtocol::Socks4 => within(LONGEST_SILENCE, socks4(proxy, relay, b"")).await,
        ProxyProtocol::Socks5(login) => {
            let login = login.as_ref().map(|it| [it.username.expose(), it.password.expose()]);
            socks5(proxy, relay, login, patience).await
        }
        ProxyProtocol::Connect(login) => {
            let login = login.as_ref().map(|login| login.expose());
            within(LONGEST_SILENCE, http_connect(proxy, relay, login)).await
        }
        ProxyProtocol::Haproxy => {
            let source = if relay.is_ipv4() { "TCP4 0.0.0.0" } else { "TCP6 ::" };
            let header = format!("PROXY {source} {} 0 {}\r\n", relay.ip(), relay.port());
            within(LONGEST_SILENCE, send(proxy, header.as_bytes())).await
        }
    }
}

/// Asks a transport for `bridge`, whose line has these `arguments`.
pub(super) async fn ask_transport(
    transport: &mut impl Duplex,
    version: SocksVersion,
    arguments: &[u8],
    bridge: SocketAddr,
    patience: Duration,
) -> Result<(), Refusal> {
    if version == SocksVersion::Four {
        return within(patience, socks4(transport, bridge, arguments)).await;
    }
    // What does not fit in the user name goes in the password, which must not be empty.
    let (username, rest) = arguments.split_at(arguments.len().min(MAX_SOCKS_FIELD_BYTES));
    let password: &[u8] = if rest.is_empty() { b"\0" } else { rest };
    let login = (!username.is_empty()).then_some([username, password]);
    socks5(transport, bridge, login, patience).await
}

async fn within(
    time: Duration,
    step: impl Future<Output = Result<(), Refusal>>,
) -> Result<(), Refusal> {
    timeout(time, step).await.unwrap_or(Err(Refusal::Silent))
}

async fn send(proxy: &mut impl Duplex, bytes: &[u8]) -> Result<(), Refusal> {
    proxy.write_all(bytes).await?;
    Ok(proxy.flush().await?)
}

/// Sends `parts` in one write, and wipes the copy.
async fn send_secret(proxy: &mut impl Duplex, parts: &[&[u8]]) -> Result<(), Refusal> {
    let joined = Zeroizing::new(parts.concat());
    send(proxy, &joined).await
}

async fn receive<const N: usize>(proxy: &mut impl Duplex) -> Result<[u8; N], Refusal> {
    let mut bytes = [0; N];
    proxy.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn socks4(proxy: &mut impl Duplex, relay: SocketAddr, user: &[u8]) -> Result<(), Refusal> {
    let IpAddr::V4(ip) = relay.ip() else { return Err(Refusal::Forbidden) };
    let port = relay.port().to_be_bytes();
    send_secret(proxy, &[&[4, CONNECT], &port, &ip.octets(), user, &[0]]).await?;
    let [_version, status, ..] = receive::<8>(proxy).await?;
    match status {
        0x5a => Ok(()),
        0x5b => Err(Refusal::RelayFailed),
        0x5c | 0x5d => Err(Refusal::Login),
        _ => Err(Refusal::Garbled),
    }
}

async fn socks5(
    proxy: &mut impl Duplex,
    relay: SocketAddr,
    login: Option<[&[u8]; 2]>,
    patience: Duration,
) -> Result<(), Refusal> {
    within(GREETING_TIMEOUT, socks5_greet(proxy, login)).await?;
    // The proxy has shown that it works, and some tell of a failure only by closing.
    match within(patience, socks5_connect(proxy, relay)).await {
        Err(Refusal::Silent) => Err(Refusal::RelaySilent),
        Err(Refusal::Closed) => Err(Refusal::RelayFailed),
        outcome => outcome,
    }
}

async fn socks5_greet(proxy: &mut impl Duplex, login: Option<[&[u8]; 2]>) -> Result<(), Refusal> {
    let greeting: &[u8] =
        if login.is_some() { &[5, 2, NO_LOGIN, PASSWORD_LOGIN] } else { &[5, 1, NO_LOGIN] };
    send(proxy, greeting).await?;
    let [username, password] = match (receive::<2>(proxy).await?, login) {
        ([5, NO_LOGIN], _) => return Ok(()),
        ([5, PASSWORD_LOGIN], Some(login)) => login,
        ([5, _], _) => return Err(Refusal::Login),
        _ => return Err(Refusal::Garbled),
    };
    let length = |field: &[u8]| u8::try_from(field.len()).map_err(|_| Refusal::Login);
    let lengths = ([1, length(username)?], [length(password)?]);
    send_secret(proxy, &[&lengths.0, username, &lengths.1, password]).await?;
    match receive::<2>(proxy).await? {
        [_version, 0] => Ok(()),
        _ => Err(Refusal::Login),
    }
}

async fn socks5_connect(proxy: &mut impl Duplex, relay: SocketAddr) -> Result<(), Refusal> {
    let (kind, address) = match relay.ip() {
        IpAddr::V4(ip) => (IPV4, ip.octets().to_vec()),
        IpAddr::V6(ip) => (IPV6, ip.octets().to_vec()),
    };
    let request = [&[5, CONNECT, 0, kind][..], &address, &relay.port().to_be_bytes()].concat();
    send(proxy, &request).await?;
    match receive::<2>(proxy).await? {
        [5, 0] => {}
        [5, 2 | 8] => return Err(Refusal::Forbidden),
        [5, 3] => return Err(Refusal::NoRoute),
        [5, 5] => return Err(Refusal::RelayRefused),
        [5, 6] => return Err(Refusal::RelaySilent),
        [5, 1 | 4 | 9..=255] => return Err(Refusal::RelayFailed),
        _ => return Err(Refusal::Garbled),
    }
    let address_bytes = match receive::<2>(proxy).await? {
        [_, IPV4] => 4,
        [_, IPV6] => 16,
        [_, HOST_NAME] => usize::from(proxy.read_u8().await?),
        _ => return Err(Refusal::Garbled),
    };
    let mut address_and_port = vec![0; address_bytes + 2];
    proxy.read_exact(&mut address_and_port).await?;
    Ok(())
}

async fn http_connect(
    proxy: &mut impl Duplex,
    relay: SocketAddr,
    login: Option<&[u8]>,
) -> Result<(), Refusal> {
    if let Some(login) = login {
        let start =
            format!("CONNECT {relay} HTTP/1.1\r\nHost: {relay}\r\nProxy-Authorization: Basic ");
        let encoded = Zeroizing::new(BASE64.encode(login));
        send_secret(proxy, &[start.as_bytes(), encoded.as_bytes(), b"\r\n\r\n"]).await?;
    } else {
        let request = format!("CONNECT {relay} HTTP/1.0\r\n\r\n");
        send(proxy, request.as_bytes()).await?;
    }
    let mut header = Vec::new();
    while !header.ends_with(b"\n\r\n") && !header.ends_with(b"\n\n") {
        header.push(proxy.read_u8().await?);
        let is_http = header.iter().zip(b"HTTP/1.").all(|(byte, expected)| byte == expected);
        if !is_http || header.len() > MAX_HEADER_BYTES {
            return Err(Refusal::Garbled);
        }
    }
    let mut response = httparse::Response::new(&mut []);
    let _fields_are_not_needed = response.parse(&header);
    match response.code {
        Some(200) => Ok(()),
        Some(401 | 407 | 511) => Err(Refusal::Login),
        Some(403) => Err(Refusal::Forbidden),
        Some(504) => Err(Refusal::RelaySilent),
        Some(404 | 408 | 500 | 502 | 503) => Err(Refusal::RelayFailed),
        _ => Err(Refusal::Garbled),
    }
}
