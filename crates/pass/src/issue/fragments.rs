//! Carries a request or reply over several relay messages.
//!
//! Each body gives the whole's length and its own offset. All but the last are full, so a peer can
//! neither make us hold more than about 3 kB nor drag one request out over more than seven cells.

use std::mem;

/// The longest body of a TOKEN1 or TOKEN2 message. It fits both relay cell formats.
pub const MAX_BODY_LEN: usize = 488;
const MAX_PIECE_LEN: usize = MAX_BODY_LEN - 4;

/// What a peer did wrong in TOKEN1 or TOKEN2. Close the circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It announced more than the largest batch needs.
    #[error("the peer announced an oversized batch of passes")]
    Oversized,
    /// A fragment is longer or shorter than its place in the whole demands.
    #[error("the peer sent part of a batch of passes with the wrong length")]
    Length,
    /// It skipped or repeated a fragment, or started again.
    #[error("the peer sent part of a batch of passes out of turn")]
    OutOfTurn,
    /// It stopped halfway.
    #[error("the peer left a batch of passes unfinished")]
    Unfinished,
    /// The whole is no request or reply.
    #[error("the peer sent a malformed message about passes")]
    Contents,
}

pub(super) fn split(whole: &[u8]) -> Vec<Vec<u8>> {
    let total = (whole.len() as u16).to_be_bytes();
    let body = |(index, piece): (usize, &[u8])| {
        [&total[..], &((index * MAX_PIECE_LEN) as u16).to_be_bytes(), piece].concat()
    };
    whole.chunks(MAX_PIECE_LEN).enumerate().map(body).collect()
}

/// Collects the fragments that arrive on one circuit. It holds no memory between messages.
#[derive(Debug, Default)]
pub struct Reassembly {
    total: usize,
    received: Vec<u8>,
}

impl Reassembly {
    /// Fails if a message is half received. Ask when the peer's time is up.
    pub fn check_finished(&self) -> Result<(), Malformed> {
        if self.received.is_empty() { Ok(()) } else { Err(Malformed::Unfinished) }
    }

    /// Takes one fragment, and returns the whole if that completes it.
    pub(super) fn push(
        &mut self,
        body: &[u8],
        max_len: usize,
    ) -> Result<Option<Vec<u8>>, Malformed> {
        // What has come so far is taken out, so that an error discards it.
        let mut received = mem::take(&mut self.received);
        let (&total, body) = body.split_first_chunk().ok_or(Malformed::Length)?;
        let (&offset, piece) = body.split_first_chunk().ok_or(Malformed::Length)?;
        let total = usize::from(u16::from_be_bytes(total));
        let offset = usize::from(u16::from_be_bytes(offset));
        if total > max_len {
            return Err(Malformed::Oversized);
        }
        if offset != received.len() || (offset > 0 && total != self.total) {
            return Err(Malformed::OutOfTurn);
        }
        if piece.len() != (total - offset).min(MAX_PIECE_LEN) {
            return Err(Malformed::Length);
        }
        received.reserve_exact(total - offset);
        received.extend(piece);
        if received.len() == total {
            return Ok(Some(received));
        }
        *self = Self { total, received };
        Ok(None)
    }
}
