//! A link to a relay: the task that moves its cells, pads it, and closes it when it is unused.

mod dial;
mod queues;
mod tls;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_proto::RelayIdentity;
use tearless_proto::cell::{Cell, Frame, LinkCommand};
use tearless_proto::link::{Established, Padding};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use crate::{Error, lock};
pub(crate) use dial::Links;
use queues::{Queues, Status};

const READ_BYTES: usize = 64 * 1024;
/// Two TLS records.
const WRITE_BYTES: usize = 30 * 1024;
/// The longest silence on a link that is not padded, so that firewalls keep it.
const KEEPALIVE: Duration = Duration::from_secs(5 * 60);
/// How long a link that only fetched the directory outlives its circuits.
const DIRECTORY_LINGER: Duration = Duration::from_secs(3 * 60);

pub(crate) struct Link {
    /// What the relay proved.
    identity: RelayIdentity,
    pub(crate) opened: Instant,
    state: Mutex<State>,
    has_cells: Notify,
    has_user_traffic: Notify,
}

struct State {
    queues: Queues,
    last_traffic: Instant,
    last_circuit: Instant,
    /// Whether it has carried a circuit of more than one hop. Only such links are padded.
    carries_users: bool,
}

impl Link {
    /// Runs a link whose handshake is done. `surplus` was read after that handshake.
    fn start(
        stream: impl AsyncRead + AsyncWrite + Send + 'static,
        surplus: Vec<u8>,
        established: &Established,
        padding: Padding,
    ) -> Arc<Self> {
        let now = Instant::now();
        let mut queues = Queues::new(now.into_std());
        if let Some(cell) = padding.negotiation(established.version) {
            queues.send_urgent(Frame { circuit: 0, command: cell.command, body: &cell.payload });
        }
        let state = State { queues, last_traffic: now, last_circuit: now, carries_users: false };
        let link = Arc::new(Self {
            identity: established.identity,
            opened: now,
            state: Mutex::new(state),
            has_cells: Notify::new(),
            has_user_traffic: Notify::new(),
        });
        let running = Running(link.clone());
        tokio::spawn(async move {
            let link = &running.0;
            let (reader, writer) = tokio::io::split(stream);
            let Err(error) = tokio::select! {
                result = link.read(reader, surplus) => result,
                result = link.write(writer) => result,
                result = link.watch_idleness(padding) => result,
            };
            tracing::debug!("A link ended: {error}.");
            lock(&link.state).queues.fail(error);
        });
        link
    }

    fn is_open(&self) -> bool {
        lock(&self.state).queues.failure.is_none()
    }

    /// Makes room for a circuit, whose task `wake` rouses.
    pub(crate) fn open(
        self: &Arc<Self>,
        wake: Arc<Notify>,
        for_users: bool,
    ) -> Result<Port, Error> {
        let mut state = lock(&self.state);
        if for_users && !std::mem::replace(&mut state.carries_users, true) {
            self.has_user_traffic.notify_one();
        }
        Ok(Port { circuit: state.queues.open(wake)?, link: self.clone() })
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut buffer: Vec<u8>,
    ) -> Result<Infallible, Error> {
        loop {
            let mut rest = &buffer[..];
            {
                let mut state = lock(&self.state);
                state.last_traffic = Instant::now();
                while let Some((frame, tail)) = Frame::split(rest) {
                    state.queues.deliver(frame)?;
                    rest = tail;
                }
            }
            buffer.drain(..buffer.len() - rest.len());
            buffer.reserve(READ_BYTES);
            if reader.read_buf(&mut buffer).await? == 0 {
                return Err(Error::Link("the relay closed it".into()));
            }
        }
    }

    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible, Error> {
        let mut buffer = Vec::new();
        loop {
            buffer.clear();
            {
                let (mut state, now) = (lock(&self.state), Instant::now());
                state.queues.fill(&mut buffer, WRITE_BYTES, now.into_std());
                if !buffer.is_empty() {
                    state.last_traffic = now;
                }
            }
            if buffer.is_empty() {
                self.has_cells.notified().await;
            } else {
                writer.write_all(&buffer).await?;
                writer.flush().await?;
            }
        }
    }

    /// Pads silences, and ends the link some time after its last circuit.
    async fn watch_idleness(&self, padding: Padding) -> Result<Infallible, Error> {
        let user_linger = padding.linger(&mut rand::rng());
        loop {
            let (since, silence) = {
                let mut state = lock(&self.state);
                let linger = if state.carries_users { user_linger } else { DIRECTORY_LINGER };
                if !state.queues.has_circuits() && state.last_circuit.elapsed() >= linger {
                    state.queues.fail(Error::Closed);
                    return Err(Error::Closed);
                }
                let padded = padding.next_silence(&mut rand::rng()).filter(|_| state.carries_users);
                (state.last_traffic, padded.unwrap_or(KEEPALIVE))
            };
            tokio::select! {
                () = sleep_until(since + silence) => {}
                () = self.has_user_traffic.notified() => continue,
            }
            let mut state = lock(&self.state);
            if state.last_traffic == since {
                state.last_traffic = Instant::now();
                state.queues.send_urgent(Frame {
                    circuit: 0,
                    command: LinkCommand::PADDING,
                    body: &[],
                });
                self.has_cells.notify_one();
            }
        }
    }
}

/// Ends the link's circuits however its task ends, so that a panic strands none.
struct Running(Arc<Link>);

impl Drop for Running {
    fn drop(&mut self) {
        lock(&self.0.state).queues.fail(Error::Closed);
    }
}

/// One circuit's place on a link. Dropping it destroys the circuit.
pub(crate) struct Port {
    link: Arc<Link>,
    circuit: u32,
}

impl Port {
    /// Swaps the cells that have arrived for the empty `inbox`.
    pub(crate) fn collect(&self, inbox: &mut Vec<Cell>) -> Status {
        lock(&self.link.state).queues.collect(self.circuit, inbox)
    }

    /// Queues all of `cells`.
    pub(crate) fn send(&self, cells: &mut Vec<Cell>) {
        if !cells.is_empty() {
            lock(&self.link.state).queues.send(self.circuit, cells);
            self.link.has_cells.notify_one();
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut state = lock(&self.link.state);
        state.queues.close(self.circuit);
        state.last_circuit = Instant::now();
        self.link.has_cells.notify_one();
    }
}

#[cfg(test)]
mod tests;
