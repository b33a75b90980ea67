//! Writes a link's cells in batches. A client cuts each batch into TLS records where tor does,
//! because their lengths show on the wire.
//!
//! No specification has this. tor queues a batch in blocks of memory, and writes each block as a
//! record. It also writes at most 32 cells at one go, which splits the block that holds the limit.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tearless_host::lock;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use super::Link;
use super::queues::CELL_BYTES;
use super::room::Room;
use crate::Error;

/// A batch holds what the link can write in about this time. It is short, because cells that are
/// in a batch can no longer be overtaken by those of a quieter circuit.
const WRITE_TIME: Duration = Duration::from_millis(20);
const MIN_BATCH_BYTES: usize = 1024;
const MAX_BATCH_BYTES: usize = 60 * 1024;
/// tor's block of 4,096 bytes, less what it keeps there for itself on a 64-bit machine.
const BLOCK_BYTES: usize = 4048;
/// The most that tor writes to a relay at one go.
const BURST_BYTES: usize = 32 * CELL_BYTES;
/// The least time between two batches. Cells that come meanwhile share a record.
const BATCH_INTERVAL: Duration = Duration::from_millis(2);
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
        let mut room = Room::default();
        let mut next_batch: Option<Instant> = None;
        loop {
            while lock(&self.state).queues.is_empty() {
                self.has_cells.notified().await;
            }
            // The pause is kept only now that there are more cells, since a timer costs a wake-up.
            let early_by = next_batch.map_or(Duration::ZERO, |at| at - Instant::now());
            if !early_by.is_zero() {
                self.pause(early_by).await;
            }
            let allowed = limit.min(room.wait(self).await?);
            let now = Instant::now();
            buffer.clear();
            self.change_queues(|queues| queues.fill(&mut buffer, allowed, now.into_std()));
            if buffer.is_empty() {
                continue;
            }
            self.note_writing(now);
            self.context.rationed.time(self.context.writing.take(buffer.len())).await;
            self.has_written.notify_one();
            let written =
                self.context.blocked.time(write_batch(&mut writer, &buffer, is_client)).await;
            written.inspect_err(|_| self.note_failure())?;
            self.context.meter.note_written(buffer.len());
            room.note_written(self, buffer.len());
            let is_short = buffer.len() < limit;
            let fits = buffer.len() as f64 * WRITE_TIME.div_duration_f64(now.elapsed());
            limit = (fits as usize).min(2 * limit).clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES);
            next_batch = (is_client && is_short).then(|| now + BATCH_INTERVAL);
        }
    }

    /// Waits as long as tor would for `length`. That decides how many cells share the next record.
    pub(super) async fn pause(&self, length: Duration) {
        sleep(self.socket.as_ref().map_or(length, |socket| socket.coarse_pause(length))).await;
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
