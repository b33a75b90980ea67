//! A handle on a stream.

mod io;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tearless_host::lock;
use tearless_proto::circuit::{Progress, Streams};
use tearless_proto::relay::{EndReason, StreamId};
use tokio::sync::Notify;

use super::Circuit;
use crate::Error;
use crate::budget::{Activity, VisitorPermit};
pub use io::{Loan, StreamIo};

/// A stream on a circuit. One task may read it while another writes.
///
/// Dropping it discards what is still unsent; [`Stream::finish`] sends that first.
pub struct Stream {
    circuit: Circuit,
    id: StreamId,
    changed: Arc<Notify>,
    /// The reason that we give when we end it.
    reason: EndReason,
    is_cut_short: AtomicBool,
    activity: Arc<Activity>,
}

/// Charges the budget for data that is between a stream and its socket.
pub(crate) struct InTransit<'a> {
    stream: &'a Stream,
    bytes: usize,
}

impl Drop for InTransit<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.stream.circuit.0.shared.state);
        state.in_transit -= self.bytes;
        state.settle_account();
    }
}

impl Stream {
    pub(super) fn new(circuit: Circuit, id: StreamId, reason: EndReason) -> Self {
        let changed = Arc::new(Notify::new());
        lock(&circuit.0.shared.state).streams.insert(id, changed.clone());
        Self {
            circuit,
            id,
            changed,
            reason,
            is_cut_short: AtomicBool::new(false),
            activity: Activity::new(),
        }
    }

    /// The circuit that carries it.
    pub fn circuit(&self) -> &Circuit {
        &self.circuit
    }

    /// Grants the client's request.
    pub fn accept(&self) {
        self.act(|streams| streams.accept(self.id));
    }

    /// Turns the client's request down.
    pub fn refuse(&self, reason: EndReason) {
        self.act(|streams| streams.finish(self.id, reason));
    }

    /// Notes that it is about to be dropped before all of its data has been sent.
    ///
    /// A service then ends it with CONNRESET, as tor does when a backend resets the connection, so that
    /// the visitor does not take a part for the whole. RESOURCELIMIT would give away the service's
    /// load. A client still says MISC, since tor's clients never give another reason.
    pub fn note_cut_short(&self) {
        self.is_cut_short.store(true, Relaxed);
    }

    /// Whether either side has ended the stream, or its circuit is gone.
    pub fn has_ended(&self) -> bool {
        let mut state = lock(&self.circuit.0.shared.state);
        state.end.is_some()
            || matches!(state.circuit.streams().progress(self.id), Progress::Ended(_))
    }

    /// The address to which the exit says that it has connected the stream.
    pub fn connected_to(&self) -> Option<std::net::IpAddr> {
        lock(&self.circuit.0.shared.state).circuit.streams().connected_to(self.id)
    }

    /// The reason in the END that either side has sent, if one has.
    pub fn end_reason(&self) -> Option<EndReason> {
        match lock(&self.circuit.0.shared.state).circuit.streams().progress(self.id) {
            Progress::Ended(reason) => Some(reason),
            _ => None,
        }
    }

    /// Waits until it [has ended](Self::has_ended).
    pub async fn ended(&self) {
        let _by_end_or_with_its_circuit = self.until_end().await;
    }

    /// Waits until it is cut short: its circuit is gone and no END came first, or its data has been
    /// dropped to save memory.
    pub(crate) async fn broken(&self) {
        let is_broken = self.circuit.0.shared.until(&self.changed, |state| {
            let progress = state.circuit.streams().progress(self.id);
            (state.end.is_some() && !matches!(progress, Progress::Ended(_))).then_some(())
        });
        is_broken.await;
    }

    /// Whether its circuit was destroyed, and its data dropped, to save memory.
    pub fn was_shed(&self) -> bool {
        lock(&self.circuit.0.shared.state).is_shed
    }

    /// Whether data has come that is yet to be read.
    pub fn has_unread(&self) -> bool {
        lock(&self.circuit.0.shared.state).circuit.streams().unread(self.id) > 0
    }

    /// The right to a socket, out of those that all visitors share. It may be taken from another
    /// stream. `None` means that this one's circuit has its share already.
    pub async fn claim_socket(&self) -> Option<VisitorPermit> {
        let budget = self.circuit.0.shared.budget();
        budget.claim_socket(self.circuit.id(), self.activity.clone()).await
    }

    /// Notes that this many bytes are being copied to or from its socket.
    pub(crate) fn in_transit(&self, bytes: usize) -> InTransit<'_> {
        self.note_activity();
        // The account is settled if the copy has to wait, and most do not.
        lock(&self.circuit.0.shared.state).in_transit += bytes;
        InTransit { stream: self, bytes }
    }

    fn note_activity(&self) {
        let now = tearless_host::now();
        self.activity.note(now);
        self.circuit.0.shared.activity.note(now);
    }

    /// Waits for the other end to grant our request.
    pub(super) async fn answered(&self) -> Result<(), Error> {
        self.until(|streams| match streams.progress(self.id) {
            _ if streams.was_answered(self.id) => Some(Ok(())),
            Progress::Ended(reason) => Some(Err(Error::Ended(reason))),
            _ => None,
        })
        .await
    }

    /// Reads at least one byte, or none at the stream's end. If the circuit failed first, the
    /// error follows the data that had arrived.
    pub async fn read(&self, buffer: &mut [u8]) -> Result<usize, Error> {
        let wake = &self.circuit.0.shared.wake;
        self.until(|streams| {
            let len = streams.read(self.id, buffer);
            if streams.queued_messages() > 0 {
                wake.notify_one();
            }
            (len > 0 || matches!(streams.progress(self.id), Progress::Ended(_))).then_some(Ok(len))
        })
        .await
    }

    /// The same into a new buffer, so that a reader who waits holds none.
    pub(crate) async fn read_up_to(&self, most: usize) -> Result<Vec<u8>, Error> {
        let unread = self.until(|streams| {
            let len = streams.unread(self.id);
            (len > 0 || matches!(streams.progress(self.id), Progress::Ended(_))).then_some(Ok(len))
        });
        let mut buffer = vec![0; unread.await?.min(most)];
        let len = self.read(&mut buffer).await?;
        buffer.truncate(len);
        Ok(buffer)
    }

    /// Queues all of `data`, waiting while the circuit or the reader at the other end is slow.
    pub async fn write_all(&self, mut data: &[u8]) -> Result<(), Error> {
        let wake = &self.circuit.0.shared.wake;
        self.until(|streams| {
            if let Progress::Ended(reason) = streams.progress(self.id) {
                return Some(Err(Error::Ended(reason)));
            }
            let len = streams.write(self.id, data);
            if len > 0 {
                wake.notify_one();
            }
            data = &data[len..];
            data.is_empty().then_some(Ok(()))
        })
        .await
    }

    /// Sends what is queued and then ends the stream, in both directions.
    pub async fn finish(&self) -> Result<(), Error> {
        self.act(|streams| streams.finish(self.id, self.reason));
        let outcome = self.until_end().await;
        self.note_activity();
        outcome
    }

    /// Fails if the circuit ends first.
    async fn until_end(&self) -> Result<(), Error> {
        self.until(|streams| {
            matches!(streams.progress(self.id), Progress::Ended(_)).then_some(Ok(()))
        })
        .await
    }

    fn act(&self, change: impl FnOnce(&mut Streams)) {
        let shared = &self.circuit.0.shared;
        change(lock(&shared.state).circuit.streams());
        shared.wake.notify_one();
    }

    /// Waits until `check` has a result, or until the circuit's end means that it never will.
    async fn until<T>(
        &self,
        mut check: impl FnMut(&mut Streams) -> Option<Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = self.circuit.0.shared.until(&self.changed, |state| {
            let result = check(state.circuit.streams());
            state.settle_account();
            result.or_else(|| state.end.clone().map(Err))
        });
        result.await
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let shared = &self.circuit.0.shared;
        let mut state = lock(&shared.state);
        state.streams.remove(&self.id);
        let streams = state.circuit.streams();
        let is_reset = *self.is_cut_short.get_mut()
            && self.reason == EndReason::DONE
            && streams.progress(self.id) == Progress::Open;
        let reason = if is_reset { EndReason::CONNECTION_RESET } else { self.reason };
        streams.release(self.id, reason, tearless_host::now());
        state.settle_account();
        shared.wake.notify_one();
        // Whoever has borrowed it may be waiting for it.
        self.changed.notify_waiters();
    }
}
