//! A proxy that speaks SOCKS4, SOCKS5, HTTP's CONNECT and HAProxy's header on one port, and that leads
//! only to 127.0.0.1.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpStream};
use std::sync::{Arc, Mutex};

use super::packets::{dial_from, join};

/// The only SOCKS5 password that is refused.
pub const WRONG_PASSWORD: &str = "not-the-password";

/// What a client has asked for.
#[derive(Clone, Debug)]
pub struct Request {
    /// `socks4`, `socks5`, `connect` or `haproxy`.
    pub protocol: &'static str,
    pub port: u16,
    /// All that it sent before the bytes for the relay.
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Proxy {
    source: Ipv4Addr,
    requests: Arc<Mutex<Vec<Request>>>,
    clients: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    /// It dials from `source`.
    pub fn new(source: Ipv4Addr) -> Self {
        Self { source, requests: Arc::default(), clients: Arc::default() }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// Ends every connection.
    pub fn hang_up(&self) {
        for client in self.clients.lock().unwrap().drain(..) {
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    /// What a listener calls for each connection.
    pub fn handler(&self) -> impl Fn(TcpStream) + Send + Sync + use<> {
        let proxy = self.clone();
        move |client| {
            proxy.clients.lock().unwrap().push(client.try_clone().unwrap());
            let _ = proxy.serve(&client);
            let _ = client.shutdown(Shutdown::Both);
        }
    }

    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut reader = Reader { client, bytes: Vec::new() };
        let (protocol, target, granted): (_, _, &[u8]) = match reader.take(1)?[0] {
            4 => ("socks4", reader.socks4()?, b"\0\x5a\0\0\0\0\0\0"),
            5 => ("socks5", reader.socks5()?, b"\x05\0\0\x01\0\0\0\0\0\0"),
            b'C' => {
                let head = reader.until(b"\r\n\r\n")?;
                let target = head.split(' ').nth(1).unwrap().parse().unwrap();
                ("connect", target, b"HTTP/1.1 200 OK\r\n\r\n")
            }
            _ => {
                let header = reader.until(b"\r\n")?;
                let words = Vec::from_iter(header.split_whitespace());
                ("haproxy", format!("{}:{}", words[3], words[5]).parse().unwrap(), b"")
            }
        };
        assert_eq!(*target.ip(), Ipv4Addr::LOCALHOST);
        let port = target.port();
        self.requests.lock().unwrap().push(Request { protocol, port, bytes: reader.bytes });
        let relay = dial_from(self.source, port)?;
        client.write_all(granted)?;
        join(client, &relay);
        Ok(())
    }
}

/// Reads no further than it is asked to, and keeps what it has read.
struct Reader<'a> {
    client: &'a TcpStream,
    bytes: Vec<u8>,
}

impl Reader<'_> {
    fn take(&mut self, count: u8) -> io::Result<Vec<u8>> {
        let mut taken = vec![0; count.into()];
        self.client.read_exact(&mut taken)?;
        self.bytes.extend(&taken);
        Ok(taken)
    }

    /// A field that starts with its length.
    fn counted(&mut self) -> io::Result<Vec<u8>> {
        let count = self.take(1)?[0];
        self.take(count)
    }

    fn until(&mut self, end: &[u8]) -> io::Result<String> {
        while !self.bytes.ends_with(end) {
            self.take(1)?;
        }
        Ok(String::from_utf8_lossy(&self.bytes).into_owned())
    }

    fn socks4(&mut self) -> io::Result<SocketAddrV4> {
        let [_, high, low, a, b, c, d, _] = self.take(8)?[..] else { unreachable!() };
        self.until(b"\0")?;
        Ok(SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])))
    }

    fn socks5(&mut self) -> io::Result<SocketAddrV4> {
        if self.counted()?.contains(&2) {
            self.client.write_all(&[5, 2])?;
            let (_version, _username) = (self.take(1)?, self.counted()?);
            let is_wrong = self.counted()? == WRONG_PASSWORD.as_bytes();
            self.client.write_all(&[1, is_wrong.into()])?;
            if is_wrong {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        } else {
            self.client.write_all(&[5, 0])?;
        }
        let [5, 1, 0, 1, a, b, c, d, high, low] = self.take(10)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(SocketAddrV4::new(Ipv4Addr::new(a, b, c, d), u16::from_be_bytes([high, low])))
    }
}
