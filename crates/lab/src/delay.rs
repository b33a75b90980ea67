//! Latency for links: a proxy in front of each ORPort holds bytes back in both directions.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::Socket;

use crate::{Endpoint, Server};

const READ_BYTES: usize = 64 << 10;
/// Beyond this many reads in transit, the sender feels back-pressure.
const READS_IN_TRANSIT: usize = 512;

/// Delaying proxies, which accept connections until this is dropped.
#[derive(Debug)]
pub struct DelayedLinks {
    _proxies: Vec<Server>,
}

impl DelayedLinks {
    /// Forwards each of `ports` to the port above it, adding `delay` each way.
    pub fn start(delay: Duration, ports: &[u16]) -> Result<Self> {
        let proxy = |port: &u16| {
            let behind = Endpoint::Tcp(port.checked_add(1).context("no port is above 65535")?);
            Server::start(Endpoint::Tcp(*port), move |near| {
                let _ = behind.connect().and_then(|far| join(&near, &far, delay));
            })
        };
        Ok(Self { _proxies: ports.iter().map(proxy).collect::<Result<_>>()? })
    }
}

fn join(near: &Socket, far: &Socket, delay: Duration) -> io::Result<()> {
    // Nagle's algorithm would add a delay of its own.
    near.set_tcp_nodelay(true)?;
    far.set_tcp_nodelay(true)?;
    thread::scope(|scope| {
        scope.spawn(|| forward(near, far, delay));
        forward(far, near, delay);
    });
    Ok(())
}

/// Reading goes on while earlier bytes wait, so the delay costs no throughput.
fn forward(mut from: &Socket, mut to: &Socket, delay: Duration) {
    let (depart, arrive) = mpsc::sync_channel(READS_IN_TRANSIT);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; READ_BYTES];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                if depart.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                    break;
                }
            }
        });
        for (due, bytes) in arrive {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if to.write_all(&bytes).is_err() {
                let _ = from.shutdown(Shutdown::Both);
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Ports, web};

    #[test]
    fn a_round_trip_takes_at_least_twice_the_delay() {
        let delay = Duration::from_millis(50);
        let ports = Ports::anywhere(2).unwrap();
        let _site = web::serve(Endpoint::Tcp(ports.first() + 1), "late").unwrap();
        let _links = DelayedLinks::start(delay, &[ports.first()]).unwrap();

        let began = Instant::now();
        let connection = Endpoint::Tcp(ports.first()).connect().unwrap();
        assert_eq!(web::get(connection, "here", "/").unwrap(), "late");
        assert!(began.elapsed() >= 2 * delay);
    }
}
