//! A SOCKS client: RFC 1928 and 1929, SOCKS4a, and tor's additions
//! (<https://spec.torproject.org/socks-extensions.html>).
//!
//! It shares no code with the daemon's SOCKS server, and reports reply codes as sent, because
//! tests use it to judge that server.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::Endpoint;

/// Longer than the two minutes after which tor gives up on a request, so that its answer is heard.
const IO_TIMEOUT: Duration = Duration::from_secs(150);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

const NO_AUTHENTICATION: u8 = 0;
const USERNAME_PASSWORD: u8 = 2;
const CONNECT: u8 = 1;
const RESOLVE: u8 = 0xf0;
const RESOLVE_PTR: u8 = 0xf1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;
const SOCKS4_GRANTED: u8 = 0x5a;

/// Why a SOCKS request failed.
#[derive(Debug, thiserror::Error)]
pub enum SocksError {
    /// The proxy answered with this reply code.
    #[error("the proxy refused the request with code {0:#04x}")]
    Refused(u8),
    /// The proxy's answer is not SOCKS, or not an answer to this request.
    #[error("the proxy sent {0}")]
    Malformed(&'static str),
    /// The connection to the proxy failed.
    #[error("cannot talk to the proxy: {0}")]
    Io(#[from] io::Error),
}

type Result<T> = std::result::Result<T, SocksError>;

/// A way to make requests of one proxy. Its sockets time out after 150 seconds of silence.
#[derive(Clone, Debug)]
pub struct Socks {
    proxy: Endpoint,
    credentials: Option<(String, String)>,
    timeout: Duration,
}

impl Socks {
    /// Makes requests without credentials.
    pub fn new(proxy: Endpoint) -> Self {
        Self { proxy, credentials: None, timeout: IO_TIMEOUT }
    }

    /// The same proxy with SOCKS5 credentials, by which tor isolates streams.
    pub fn with_credentials(&self, username: &str, password: &str) -> Self {
        Self { credentials: Some((username.into(), password.into())), ..self.clone() }
    }

    /// The same, but its sockets time out after this much silence.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Where the proxy listens.
    pub fn proxy(&self) -> &Endpoint {
        &self.proxy
    }

    /// Opens a stream to `host`, a name or an IP address, in one SOCKS5 request.
    pub fn connect(&self, host: &str, port: u16) -> Result<Socket> {
        Ok(self.request(CONNECT, host, port)?.0)
    }

    /// Repeats a refused [`connect`](Self::connect) until `timeout` runs out. A new onion
    /// service cannot be reached until it has published its descriptor.
    pub fn connect_within(&self, timeout: Duration, host: &str, port: u16) -> Result<Socket> {
        let deadline = Instant::now() + timeout;
        loop {
            match self.connect(host, port) {
                Err(SocksError::Refused(_)) if Instant::now() < deadline => {
                    thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    /// Opens a stream to the name `host` in one SOCKS4a request.
    pub fn connect_4a(&self, host: &str, port: u16) -> Result<Socket> {
        let mut socket = self.dial()?;
        let name_follows = [0, 0, 0, 1];
        let no_user = [0];
        let port = port.to_be_bytes();
        let request = [&[4, CONNECT][..], &port, &name_follows, &no_user, host.as_bytes(), &[0]];
        socket.write_all(&request.concat())?;
        match read::<8>(&socket)? {
            [0, SOCKS4_GRANTED, ..] => Ok(socket),
            [0, code, ..] => Err(SocksError::Refused(code)),
            _ => Err(SocksError::Malformed("a reply that is not SOCKS4")),
        }
    }

    /// Looks up a name at an exit.
    pub fn resolve(&self, name: &str) -> Result<IpAddr> {
        match self.request(RESOLVE, name, 0)?.1 {
            Address::Ip(address) => Ok(address),
            Address::Name(_) => Err(SocksError::Malformed("a name in place of an address")),
        }
    }

    /// Looks up the name of an address at an exit.
    pub fn resolve_ptr(&self, address: Ipv4Addr) -> Result<String> {
        match self.request(RESOLVE_PTR, &address.to_string(), 0)?.1 {
            Address::Name(name) => Ok(name),
            Address::Ip(_) => Err(SocksError::Malformed("an address in place of a name")),
        }
    }

    fn dial(&self) -> io::Result<Socket> {
        let socket = self.proxy.connect()?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        Ok(socket)
    }

    fn authenticate(&self, mut socket: &Socket) -> Result<()> {
        let method = if self.credentials.is_some() { USERNAME_PASSWORD } else { NO_AUTHENTICATION };
        socket.write_all(&[5, 1, method])?;
        if read(socket)? != [5, method] {
            return Err(SocksError::Malformed("an authentication method that was not offered"));
        }
        if let Some((username, password)) = &self.credentials {
            socket.write_all(&[vec![1], counted(username)?, counted(password)?].concat())?;
            if read(socket)? != [1, 0] {
                return Err(SocksError::Malformed("a refusal of the credentials"));
            }
        }
        Ok(())
    }

    fn request(&self, command: u8, host: &str, port: u16) -> Result<(Socket, Address)> {
        let mut socket = self.dial()?;
        self.authenticate(&socket)?;
        let (kind, address) = match host.parse() {
            Ok(IpAddr::V4(address)) => (IPV4, address.octets().to_vec()),
            Ok(IpAddr::V6(address)) => (IPV6, address.octets().to_vec()),
            Err(_) => (NAME, counted(host)?),
        };
        socket.write_all(&[&[5, command, 0, kind], &address[..], &port.to_be_bytes()].concat())?;

        let address = match read(&socket)? {
            [5, 0, _, IPV4] => Address::Ip(read::<4>(&socket)?.into()),
            [5, 0, _, IPV6] => Address::Ip(read::<16>(&socket)?.into()),
            [5, 0, _, NAME] => {
                let [length] = read(&socket)?;
                let mut name = vec![0; length.into()];
                socket.read_exact(&mut name)?;
                Address::Name(String::from_utf8_lossy(&name).into_owned())
            }
            [5, code @ 1..=255, ..] => return Err(SocksError::Refused(code)),
            _ => return Err(SocksError::Malformed("a reply that is not SOCKS5")),
        };
        let _port = read::<2>(&socket)?;
        Ok((socket, address))
    }
}

enum Address {
    Ip(IpAddr),
    Name(String),
}

fn read<const N: usize>(mut socket: &Socket) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn counted(text: &str) -> io::Result<Vec<u8>> {
    let length = u8::try_from(text.len()).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidInput, "a SOCKS5 field holds at most 255 bytes")
    })?;
    Ok([&[length], text.as_bytes()].concat())
}
