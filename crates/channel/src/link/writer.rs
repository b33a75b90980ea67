//! Writes a link's cells in batches. A client cuts each batch into TLS records where tor does,
//! because their lengths show on the wire.
//!
//! No specification has this. tor queues a batch in blocks of memory, and writes each block as a
//! record. It also writes at most 32 cells at one go, which splits the block that holds the limit.
//!
//! Cells that the kernel has cannot be overtaken by a quieter circuit's. So, like tor, a client picks
//! the next batch only when TCP is about to send it (Jansen and others, "KIST: Kernel-Informed Socket
//! Transport for Tor").

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tearless_host::lock;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Link;
use crate::Error;

/// A batch holds what the link can write in about this time. It is short, because cells that are
/// in a batch can no longer be overtaken by those of a quieter circuit.
const WRITE_TIME: Duration = Duration::from_millis(20);
const MIN_BATCH_BYTES: usize = 1024;
const MAX_BATCH_BYTES: usize = 60 * 1024;
/// tor's block of 4,096 bytes, less what it keeps there for itself on a 64-bit machine.
const BLOCK_BYTES: usize = 4048;
/// The most that tor writes to a relay at one go.
const BURST_BYTES: usize = 32 * 514;
/// The least time between two batches. Cells that come meanwhile share a record.
const BATCH_INTERVAL: Duration = Duration::from_millis(2);
/// TCP is asked for its backlog after this many bytes, so that a few cells cost no system call.
const UNCHECKED_BYTES: usize = 2048;
/// The longest pause between two such questions, on a link that takes nothing.
const LONGEST_BACKLOG_PAUSE: Duration = Duration::from_millis(100);
/// How long the end of the handshake waits for the circuit that the link was dialled for.
const FIRST_CIRCUIT_WAIT: Duration = Duration::from_millis(100);

impl Link {
    /// Holds the end of the handshake back, so that it shares a record with the first CREATE cells.
    pub(super) async fn wait_for_first_circuit(&self) {
        let _no_circuit = timeout(FIRST_CIRCUIT_WAIT, self.has_cells.notified()).await;
        sleep(BATCH_INTERVAL).await;
    }

    /// A client writes as tor does. Our relays are not hidden, and write as fast as they can.
    pub(super) async fn write(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        is_client: bool,
    ) -> Result<Infallible, Error> {
        let mut limit = if is_client { BURST_BYTES } else { MIN_BATCH_BYTES };
        let mut buffer = Vec::new();
        let mut unchecked = 0;
        let mut next_batch = None;
        loop {
            // The pause is kept only once there are more cells, since a timer costs a wake-up.
            if let Some(next_batch) = next_batch.take() {
                while !lock(&self.state).queues.has_cells() {
                    self.has_cells.notified().await;
                }
                if Instant::now() < next_batch {
                    sleep_until(next_batch).await;
                }
            }
            buffer.clear();
            let now = Instant::now();
            self.change_queues(|queues| queues.fill(&mut buffer, limit, now.into_std()));
            if buffer.is_empty() {
                self.has_cells.notified().await;
                continue;
            }
            self.note_writing(now);
            self.context.rationed.time(self.context.writing.take(buffer.len())).await;
            self.has_written.notify_one();
            let written =
                self.context.blocked.time(write_batch(&mut writer, &buffer, is_client)).await;
            written.inspect_err(|_| self.note_failure())?;
            self.context.meter.note_written(buffer.len());
            unchecked += buffer.len();
            if unchecked >= UNCHECKED_BYTES {
                unchecked = 0;
                self.context.blocked.time(self.wait_out_backlog()).await;
            }
            let has_taken_all = buffer.len() < limit;
            let fits = buffer.len() as f64 * WRITE_TIME.div_duration_f64(now.elapsed());
            limit = (fits as usize).min(2 * limit).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES);
            next_batch = (is_client && has_taken_all).then(|| now + BATCH_INTERVAL);
        }
    }

    /// Waits until TCP has sent nearly all that was written. The kernel's own limit cannot do that,
    /// since it lets the last unsent packet grow to 64 kB.
    async fn wait_out_backlog(&self) {
        let began = Instant::now();
        while self.socket.as_ref().is_some_and(|socket| socket.has_backlog()) {
            sleep((began.elapsed() / 8).clamp(BATCH_INTERVAL, LONGEST_BACKLOG_PAUSE)).await;
        }
    }

    fn note_writing(&self, now: Instant) {
        let mut state = lock(&self.state);
        state.last_traffic = now;
        state.last_write = now;
        let has_sent_create = std::mem::take(&mut state.queues.has_sent_create);
        if has_sent_create && state.unanswered_create.is_none() {
            state.unanswered_create = Some(now);
            self.has_sent_create.notify_one();
        }
    }
}

async fn write_batch(
    mut writer: impl AsyncWrite + Unpin,
    batch: &[u8],
    is_client: bool,
) -> io::Result<()> {
    if is_client {
        for record in cut(batch) {
            writer.write_all(record).await?;
        }
    } else {
        writer.write_all(batch).await?;
    }
    writer.flush().await
}

/// The records of a client's `batch`.
fn cut(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let next_multiple = |length| (start / length + 1) * length;
        let end = next_multiple(BLOCK_BYTES).min(next_multiple(BURST_BYTES)).min(batch.len());
        let record = &batch[start..end];
        start = end;
        (!record.is_empty()).then_some(record)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_end_with_each_block_and_each_burst() {
        let lengths = |cells: usize| Vec::from_iter(cut(&vec![0; cells * 514]).map(<[u8]>::len));
        assert_eq!(lengths(7), [3598]);
        assert_eq!(lengths(8), [4048, 64]);
        assert_eq!(lengths(40), [4048, 4048, 4048, 4048, 256, 3792, 320]);
    }
}
