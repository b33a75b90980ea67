//! Gives stock tor an address of its own. tor ignores `OutboundBindAddress` when it dials loopback,
//! so it dials a gateway instead, which dials onwards from the address that it was reached at.
//!
//! tor names the relay in a header of the PROXY protocol, version 1
//! (<https://www.haproxy.org/download/2.8/doc/proxy-protocol.txt>).

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::{Context, Result};
use socket2::Socket;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, copy_bidirectional};
use tokio::net::TcpStream;

use crate::delay::socket::{self, Reactor, SMALL_BUFFER};

const MAX_HEADER_BYTES: u64 = 107;

/// A proxy that gives a daemon an address of its own. It and its connections end on drop.
#[derive(Debug)]
pub struct Gateway {
    first_listener: SocketAddr,
    _reactor: Reactor,
}

impl Gateway {
    /// Listens at `port` of each of `addresses`. Port 0 means any.
    pub fn start(addresses: &[Ipv4Addr], port: u16) -> Result<Self> {
        let reactor = Reactor::start()?;
        let mut first_listener = None;
        for &address in addresses {
            let listener = socket::listen(SocketAddrV4::new(address, port))?;
            shrink_buffers(&listener)?;
            first_listener = first_listener.or(listener.local_addr()?.as_socket());
            reactor.serve(listener, move |connection, _| pass_on(connection, address))?;
        }
        let first_listener = first_listener.context("a gateway needs an address")?;
        Ok(Self { first_listener, _reactor: reactor })
    }

    /// What makes tor use the first address.
    pub fn torrc_line(&self) -> String {
        format!("TCPProxy haproxy {}", self.first_listener)
    }
}

/// A backlog must build up in tor, which schedules it, and not in the gateway.
fn shrink_buffers(socket: &Socket) -> io::Result<()> {
    socket.set_recv_buffer_size(SMALL_BUFFER)?;
    socket.set_send_buffer_size(SMALL_BUFFER)
}

async fn pass_on(near: TcpStream, source: Ipv4Addr) -> io::Result<()> {
    let mut near = BufReader::new(near);
    let mut header = String::new();
    (&mut near).take(MAX_HEADER_BYTES).read_line(&mut header).await?;
    let relay = destination(&header).ok_or(io::ErrorKind::InvalidData)?;
    let far = socket::bound_to(SocketAddrV4::new(source, 0))?;
    shrink_buffers(&far)?;
    copy_bidirectional(&mut near, &mut socket::connect(far, relay).await?).await.map(drop)
}

/// The destination that `header` names, if that is on loopback.
fn destination(header: &str) -> Option<SocketAddrV4> {
    let fields = header.strip_prefix("PROXY TCP4 ")?.strip_suffix("\r\n")?;
    let [_, address, _, port] = fields.split(' ').collect::<Vec<_>>()[..] else { return None };
    let destination = SocketAddrV4::new(address.parse().ok()?, port.parse().ok()?);
    destination.ip().is_loopback().then_some(destination)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_relay_sees_the_gateways_address_and_the_bytes_after_the_header() {
        let address = Ipv4Addr::new(127, 0, 0, 9);
        let gateway = Gateway::start(&[address], 0).unwrap();
        let relay = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = relay.local_addr().unwrap().port();
        let sent = format!("PROXY TCP4 0.0.0.0 127.0.0.1 0 {port}\r\nhello");
        TcpStream::connect(gateway.first_listener).unwrap().write_all(sent.as_bytes()).unwrap();

        let (mut connection, source) = relay.accept().unwrap();
        let mut received = String::new();
        connection.read_to_string(&mut received).unwrap();
        assert_eq!((source.ip(), received.as_str()), (address.into(), "hello"));
    }

    #[test]
    fn only_a_whole_header_that_names_loopback_is_followed() {
        let header = "PROXY TCP4 0.0.0.0 127.1.0.3 0 9001\r\n";
        assert_eq!(destination(header), "127.1.0.3:9001".parse().ok());
        assert!((0..header.len()).all(|length| destination(&header[..length]).is_none()));
        assert_eq!(destination(&header.replace("127.1.0.3", "192.0.2.1")), None);
        assert_eq!(destination(&header.replace("9001", "90001")), None);
    }
}
