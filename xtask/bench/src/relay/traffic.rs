//! Bulk streams through the exits, to and from a server of ours on loopback.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tearless_channel::Circuit;
use tearless_proto::relay::{Begin, IpPreference};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

/// The data in a full DATA cell under CGO.
const CELL_DATA_BYTES: f64 = 488.0;
/// `cc_sendme_inc`: one SENDME goes back for this many DATA cells.
const CELLS_PER_SENDME: f64 = 31.0;
const CHUNK_BYTES: usize = 64 << 10;
static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub enum Direction {
    /// Away from the client.
    Forward,
    Backward,
}

impl Direction {
    pub(crate) const BOTH: [Self; 2] = [Self::Forward, Self::Backward];
}

/// The fewest cells that a relay can have forwarded for `bytes` of stream data. A cell that is not
/// full adds to the true number, so a cost per cell errs high, and alike for either relay.
pub fn cells(bytes: u64) -> f64 {
    bytes as f64 / CELL_DATA_BYTES * (1.0 + 1.0 / CELLS_PER_SENDME)
}

/// Each connection names two lengths. The server reads the first, and then writes the second.
pub struct Backend {
    port: u16,
    accepting: JoinHandle<()>,
}

impl Backend {
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let accepting = tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                // A failure here reaches the client as a short stream.
                tokio::spawn(serve(socket));
            }
        });
        Ok(Self { port, accepting })
    }

    /// Shares `bytes` among the circuits, and returns when all have arrived.
    pub async fn transfer(
        &self,
        circuits: &[Circuit],
        direction: Direction,
        bytes: u64,
    ) -> Result<()> {
        let each = bytes / circuits.len() as u64;
        // The one byte back shows that the server has read everything.
        let (send, receive) = match direction {
            Direction::Forward => (each, 1),
            Direction::Backward => (0, each),
        };
        let streams: JoinSet<_> =
            circuits.iter().map(|c| exchange(c.clone(), self.port, send, receive)).collect();
        let outcomes = timeout(TIMEOUT, streams.join_all()).await;
        outcomes.context("the streams stalled")?.into_iter().collect()
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

fn chunks(bytes: u64) -> impl Iterator<Item = usize> {
    (0..bytes).step_by(CHUNK_BYTES).map(move |sent| (bytes - sent).min(CHUNK_BYTES as u64) as usize)
}

async fn exchange(circuit: Circuit, port: u16, send: u64, receive: u64) -> Result<()> {
    let begin = Begin { host: "127.0.0.1", port, preference: IpPreference::Ipv4Only };
    let stream = circuit.connect(begin).await?;
    stream.write_all(&[send.to_be_bytes(), receive.to_be_bytes()].concat()).await?;
    for len in chunks(send) {
        stream.write_all(&ZEROS[..len]).await?;
    }
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut received = 0;
    while received < receive {
        let len = stream.read(&mut buffer).await?;
        ensure!(len > 0, "a stream ended after {received} of {receive} bytes");
        received += len as u64;
    }
    Ok(())
}

async fn serve(mut socket: TcpStream) -> std::io::Result<()> {
    let to_read = socket.read_u64().await?;
    let to_write = socket.read_u64().await?;
    let mut buffer = vec![0; CHUNK_BYTES];
    for len in chunks(to_read) {
        socket.read_exact(&mut buffer[..len]).await?;
    }
    for len in chunks(to_write) {
        socket.write_all(&ZEROS[..len]).await?;
    }
    Ok(())
}
