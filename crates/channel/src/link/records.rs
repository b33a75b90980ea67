//! Cuts a batch of cells into TLS records where tor does, since their lengths show on the wire.
//!
//! No specification has this. tor queues a batch in blocks of memory, and writes each block as a
//! record. It also writes at most 32 cells at one go, which splits the block that holds the limit.

use std::time::Duration;

/// tor's block of 4,096 bytes, less what it keeps there for itself on a 64-bit machine.
const BLOCK_BYTES: usize = 4048;
/// The most that tor writes to a relay at one go.
pub(super) const BURST_BYTES: usize = 32 * 514;
/// The least time between two batches. Cells that come meanwhile share a record.
pub(super) const BATCH_INTERVAL: Duration = Duration::from_millis(2);
/// How long the end of the handshake waits for the circuit that the link was dialled for.
pub(super) const FIRST_CIRCUIT_WAIT: Duration = Duration::from_millis(100);

/// The records of a client's `batch`.
pub(super) fn cut(batch: &[u8]) -> impl Iterator<Item = &[u8]> {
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
