//! How many cells a link to a first hop may give to TCP.
//!
//! Cells that the kernel has cannot be overtaken by a quieter circuit's. So tor writes only what TCP
//! has room for (Jansen and others, "KIST: Kernel-Informed Socket Transport for Tor"). On a full
//! uplink that rule decides the length of every TLS record, so we keep to it.

use std::time::Duration;

use tearless_host::lock;
use tokio::time::Instant;

use super::Link;
use super::queues::CELL_BYTES;
use crate::Error;

/// The room that tor reckons for a cell, as if each had a record of its own.
const BYTES_PER_CELL: usize = CELL_BYTES + 29;
/// So many cells may use the room that the last batch has left, and cost no system call.
const UNCHECKED_CELLS: usize = 4;
/// The pause between two questions to TCP: tor's, and the longest on a link that takes nothing.
const PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Room {
    cells: usize,
    /// Whether TCP was asked for the present batch.
    has_asked: bool,
    /// Since when cells have been waiting for room.
    full_since: Option<Instant>,
}

impl Room {
    /// Waits until there is room for a cell of `link`, and returns the bytes that a batch may hold.
    /// It fails if the relay hangs meanwhile.
    pub(super) async fn wait(&mut self, link: &Link) -> Result<usize, Error> {
        self.cells = self.cells.min(UNCHECKED_CELLS);
        self.has_asked = !lock(&link.state).queues.holds_at_most(self.cells);
        if self.has_asked {
            self.cells = self.ask_until_there_is_some(link).await?;
        }
        if let Some(since) = self.full_since.take() {
            link.context.blocked.count(since.elapsed());
        }
        Ok(self.cells * CELL_BYTES)
    }

    async fn ask_until_there_is_some(&mut self, link: &Link) -> Result<usize, Error> {
        let mut request_waits_since = None;
        loop {
            let bytes = link.socket.as_ref().and_then(|socket| socket.room());
            let cells = bytes.unwrap_or(usize::MAX) / BYTES_PER_CELL;
            if cells > 0 {
                return Ok(cells);
            }
            let waited = self.full_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= LONGEST_PAUSE {
                link.check_held_up(&mut request_waits_since)?;
            }
            link.pause((waited / 8).clamp(PAUSE, LONGEST_PAUSE)).await;
        }
    }

    /// Takes note of a batch of this many `bytes`.
    pub(super) fn note_written(&mut self, link: &Link, bytes: usize) {
        self.cells = self.cells.saturating_sub(bytes / CELL_BYTES);
        if self.has_asked && self.cells == 0 && !lock(&link.state).queues.is_empty() {
            self.full_since = Some(Instant::now());
        }
    }
}
