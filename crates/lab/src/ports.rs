//! Loopback ports that no other lab on the machine will take.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result, bail};

/// Below Linux's ephemeral ports, so that no outgoing connection lands on one of ours.
const CHOICE: Range<u16> = 10_000..32_000;
const ATTEMPTS: usize = 200;

/// A claim on consecutive TCP ports of 127.0.0.1.
///
/// A child process has to bind the TCP ports itself, so the claim is a UDP socket on each of the
/// same numbers. It binds every process that uses this type, and lapses with its holder.
#[derive(Debug)]
pub struct Ports {
    first: u16,
    _claims: Vec<UdpSocket>,
}

impl Ports {
    /// Claims `count` ports wherever there is room.
    pub fn anywhere(count: u16) -> Result<Self> {
        for _ in 0..ATTEMPTS {
            if let Ok(ports) = Self::starting_at(rand::random_range(CHOICE), count) {
                return Ok(ports);
            }
        }
        bail!("cannot find {count} free ports in a row on 127.0.0.1; is the loopback interface up?")
    }

    pub(crate) fn starting_at(first: u16, count: u16) -> Result<Self> {
        let last = first.checked_add(count.saturating_sub(1)).filter(|_| first > 0);
        let last = last.with_context(|| format!("there are no {count} ports from {first} up"))?;
        let claim = |port| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, port))?;
            // Not a listener: a child forked meanwhile would keep that open until its exec, and
            // so keep the port from the process that it is meant for.
            let probe = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
            probe.set_reuse_address(true)?;
            probe.bind(&claim.local_addr()?.into())?;
            Ok::<_, std::io::Error>(claim)
        };
        let claims = (first..=last)
            .map(|port| claim(port).with_context(|| format!("cannot use port {port}")))
            .collect::<Result<_>>()?;
        Ok(Self { first, _claims: claims })
    }

    /// The lowest port.
    pub fn first(&self) -> u16 {
        self.first
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_claimed_port_is_free_for_tcp_but_not_for_another_claim() {
        let ports = Ports::anywhere(2).unwrap();
        assert!(Ports::starting_at(ports.first() + 1, 1).is_err());
        assert!(TcpListener::bind((Ipv4Addr::LOCALHOST, ports.first())).is_ok());
    }

    #[test]
    fn a_busy_port_is_named() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        let error = Ports::starting_at(port, 1).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot use port {port}"));
    }

    #[test]
    fn a_block_past_the_last_port_is_refused() {
        assert!(Ports::starting_at(65_530, 10).is_err());
    }
}
