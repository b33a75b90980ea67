//! Counts a circuit's relay cells as tor does for its CIRC_BW event
//! (<https://spec.torproject.org/control-spec/replies.html>).
//!
//! A controller compares the cells that arrived with those that were of any use. A relay or a peer
//! can signal to an accomplice with the others.

use crate::cell::PAYLOAD_LEN;

/// The longest message in any format. tor counts what a message lacks of this as overhead, even in a
/// format that holds less.
const LONGEST_MESSAGE: u64 = 498;

/// A circuit's relay cells in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CellCounts {
    /// Those that arrived.
    pub read: CellCount,
    /// Those that we sent.
    pub written: CellCount,
}

/// A circuit's relay cells in one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CellCount {
    cells: u64,
    messages: u64,
    delivered: u64,
}

impl CellCount {
    /// The payloads of all cells.
    pub fn bytes(&self) -> u64 {
        self.cells * PAYLOAD_LEN as u64
    }

    /// The bodies of the messages that were valid and expected.
    pub fn delivered(&self) -> u64 {
        self.delivered
    }

    /// The room that those messages left unused.
    pub fn overhead(&self) -> u64 {
        (self.messages * LONGEST_MESSAGE).saturating_sub(self.delivered)
    }

    pub(super) fn note_cell(&mut self) {
        self.cells += 1;
    }

    pub(super) fn note_message(&mut self, body_len: usize) {
        self.messages += 1;
        self.delivered += body_len as u64;
    }
}
