//! Latency, jitter and a bandwidth cap for links: a proxy in front of each ORPort holds bytes back
//! in both directions.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use crate::{Endpoint, Server};

const READ_BYTES: usize = 64 << 10;
/// Beyond this many reads in transit, the sender feels back-pressure.
const READS_IN_TRANSIT: usize = 4096;
/// A capped link takes in this much of its time at once, and reads this far ahead of the clock so
/// that a late wake-up does not leave it idle.
const SLICE: Duration = Duration::from_millis(5);
/// Left to grow, the kernel's buffer would take over the backlog that the sender is to schedule.
const CAPPED_RECEIVE_BUFFER: usize = 64 << 10;

/// What happens to each direction of each link.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct LinkShape {
    /// The least time that a byte takes.
    pub delay: Duration,
    /// Up to this much is added at random. Bytes never overtake each other.
    pub jitter: Duration,
    /// Links to the last node take this much longer than those to the first. The other nodes are
    /// spread evenly in between.
    pub uneven: Duration,
    /// The most bytes per second.
    pub bandwidth: Option<NonZeroU64>,
}

impl From<Duration> for LinkShape {
    fn from(delay: Duration) -> Self {
        Self { delay, ..Self::default() }
    }
}

impl fmt::Display for LinkShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Links take {}", self.delay.as_millis())?;
        match self.uneven.is_zero() {
            true => write!(f, " ms")?,
            false => write!(f, " to {} ms by relay", (self.delay + self.uneven).as_millis())?,
        }
        if !self.jitter.is_zero() {
            write!(f, ", plus up to {} ms at random", self.jitter.as_millis())?;
        }
        self.bandwidth.map_or(Ok(()), |rate| write!(f, ", and carry {} kbit/s", rate.get() / 125))
    }
}

impl LinkShape {
    /// That of the links to the `index`th of `count` nodes.
    pub(crate) fn to_node(self, index: usize, count: usize) -> Self {
        let extra = self.uneven * index as u32 / (count.max(2) - 1) as u32;
        Self { delay: self.delay + extra, uneven: Duration::ZERO, ..self }
    }

    fn read_bytes(self) -> usize {
        let per_slice = |rate: NonZeroU64| (rate.get() as f64 * SLICE.as_secs_f64()) as usize;
        self.bandwidth.map_or(READ_BYTES, per_slice).clamp(1, READ_BYTES)
    }

    fn time_to_send(self, bytes: usize) -> Duration {
        let at = |rate: NonZeroU64| Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
        self.bandwidth.map_or(Duration::ZERO, at)
    }

    pub(crate) fn latency(self) -> Duration {
        self.delay + self.jitter.mul_f64(rand::random())
    }
}

/// Delaying proxies, which accept connections until this is dropped.
#[derive(Debug)]
pub struct DelayedLinks {
    _proxies: Vec<Server>,
}

impl DelayedLinks {
    /// Forwards each of `ports` to the port above it. A plain duration is a fixed delay each way.
    pub fn start(shape: impl Into<LinkShape>, ports: &[u16]) -> Result<Self> {
        let shape = shape.into();
        let proxy = |(index, port): (usize, &u16)| {
            let shape = shape.to_node(index, ports.len());
            let behind = Endpoint::Tcp(port.checked_add(1).context("no port is above 65535")?);
            Server::start(Endpoint::Tcp(*port), move |near| {
                let _ = behind.connect().and_then(|far| join(&near, &far, shape));
            })
        };
        Ok(Self { _proxies: ports.iter().enumerate().map(proxy).collect::<Result<_>>()? })
    }
}

fn join(near: &Socket, far: &Socket, shape: LinkShape) -> io::Result<()> {
    for socket in [near, far] {
        // Nagle's algorithm would add a delay of its own.
        socket.set_tcp_nodelay(true)?;
        if shape.bandwidth.is_some() {
            socket.set_recv_buffer_size(CAPPED_RECEIVE_BUFFER)?;
        }
    }
    thread::scope(|scope| {
        scope.spawn(|| forward(near, far, shape));
        forward(far, near, shape);
    });
    Ok(())
}

/// Reading goes on while earlier bytes wait, so the delay costs no throughput.
fn forward(mut from: &Socket, mut to: &Socket, shape: LinkShape) {
    let (depart, arrive) = mpsc::sync_channel(READS_IN_TRANSIT);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; shape.read_bytes()];
            let mut busy_until = Instant::now();
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                busy_until = busy_until.max(Instant::now()) + shape.time_to_send(length);
                if depart.send((busy_until + shape.latency(), buffer[..length].to_vec())).is_err() {
                    break;
                }
                thread::sleep(busy_until.saturating_duration_since(Instant::now() + SLICE));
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

    /// Fetches `page` `times` times through a link, checks it, and says how long that took.
    fn time_fetches(shape: LinkShape, page: &str, times: u32) -> Duration {
        let ports = Ports::anywhere(2).unwrap();
        let _site = web::serve(Endpoint::Tcp(ports.first() + 1), page).unwrap();
        let _links = DelayedLinks::start(shape, &[ports.first()]).unwrap();

        let began = Instant::now();
        for _ in 0..times {
            let connection = Endpoint::Tcp(ports.first()).connect().unwrap();
            assert!(web::get(connection, "here", "/").unwrap() == page);
        }
        began.elapsed()
    }

    #[test]
    fn a_round_trip_takes_at_least_twice_the_delay() {
        let delay = Duration::from_millis(50);
        assert!(time_fetches(delay.into(), "late", 1) >= 2 * delay);
    }

    #[test]
    fn uneven_delays_rise_evenly_from_the_first_node_to_the_last() {
        let [delay, uneven] = [10, 40].map(Duration::from_millis);
        let shape = LinkShape { delay, uneven, ..Default::default() };
        assert_eq!([0, 1, 4].map(|node| shape.to_node(node, 5).delay.as_millis()), [10, 20, 50]);
    }

    #[test]
    fn jitter_adds_time() {
        let jitter = Duration::from_millis(20);
        // Forty draws add up to 20 times the jitter on average; 8 is over six deviations below.
        assert!(time_fetches(LinkShape { jitter, ..Default::default() }, "late", 20) >= 8 * jitter);
    }

    #[test]
    fn a_capped_link_takes_its_time_and_jitter_keeps_bytes_in_order() {
        let page: String = (0..20_000).map(|number| format!("{number:09} ")).collect();
        let shape = LinkShape {
            jitter: Duration::from_millis(50),
            bandwidth: NonZeroU64::new(400_000),
            ..Default::default()
        };
        assert!(time_fetches(shape, &page, 1) >= Duration::from_millis(500));
    }
}
