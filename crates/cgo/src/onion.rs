//! The onion layer: what clients and relays do with the cipher, cell by cell
//! (<https://spec.torproject.org/proposals/359-cgo-redux.html>).
//!
//! Relays encipher in both directions and clients decipher in both. A cell's originator puts the
//! hop's nonce in its left part, and its recipient recognises it by finding the nonce there.

mod direction;

use crate::uiv::{Cell, Operation};
use crate::{CodePath, KeyLengthError, KeySize, Tag};
use direction::Direction;

macro_rules! role {
    ($(#[$doc:meta])* $name:ident, $operation:expr) => {
        $(#[$doc])*
        pub struct $name(Direction);

        impl $name {
            /// Loads [`KeySize::state_len`] bytes of key material, which the caller then wipes.
            pub fn new(size: KeySize, state: &[u8]) -> Result<Self, KeyLengthError> {
                Self::with_path(CodePath::fastest(), size, state)
            }

            /// Like [`new`](Self::new), on a chosen code path. All paths give the same bytes.
            pub fn with_path(
                path: CodePath,
                size: KeySize,
                state: &[u8],
            ) -> Result<Self, KeyLengthError> {
                Direction::new(path, size, $operation, state).map(Self)
            }

            /// Frees the expanded keys, a kilobyte or two, until the next cell. Making them again
            /// costs about as much as a few cells. The portable path keeps them.
            pub fn rest(&mut self) {
                self.0.rest();
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

role! {
    /// The client's layer for cells that it sends to or through one hop.
    ClientForward, Operation::Decrypt
}
role! {
    /// The client's layer for cells that come from or through one hop.
    ClientBackward, Operation::Decrypt
}
role! {
    /// A relay's layer for cells that travel away from the client.
    RelayForward, Operation::Encrypt
}
role! {
    /// A relay's layer for cells that travel towards the client.
    RelayBackward, Operation::Encrypt
}

impl ClientForward {
    /// Addresses the message in `cell[16..]` to this hop, and replaces the keys.
    ///
    /// `command` is that of the link cell which will carry it: 3 (RELAY) or 9 (RELAY_EARLY).
    /// Each nearer hop's [`pass`](Self::pass) follows, from far to near.
    #[inline]
    pub fn originate(&mut self, command: u8, cell: &mut Cell) -> Tag {
        self.0.originate(command, cell)
    }

    /// Adds this hop's layer to a cell for a farther hop.
    #[inline]
    pub fn pass(&mut self, command: u8, cell: &mut Cell) {
        self.0.pass(command, cell);
    }

    /// [`pass`](Self::pass) on each command and cell in turn, but quicker.
    #[inline]
    pub fn pass_batch(&mut self, cells: &mut [(u8, &mut Cell)]) {
        self.0.pass_batch(cells);
    }
}

impl ClientBackward {
    /// Removes this hop's layer. If this hop originated the cell, replaces the keys and returns
    /// the tag; the message is then in `cell[16..]`.
    ///
    /// Try the hops from near to far. If none recognises the cell, the circuit cannot recover.
    #[must_use]
    #[inline]
    pub fn receive(&mut self, command: u8, cell: &mut Cell) -> Option<Tag> {
        self.0.receive(command, cell)
    }

    /// Like [`RelayForward::receive_batch`].
    #[must_use]
    #[inline]
    pub fn receive_batch(&mut self, cells: &mut [(u8, &mut Cell)]) -> Option<(usize, Tag)> {
        self.0.receive_batch(cells)
    }
}

impl RelayForward {
    /// Removes this hop's layer. If the cell is for this hop, replaces the keys and returns the
    /// tag; the message is then in `cell[16..]`. Otherwise the cell is ready for the next hop.
    #[must_use]
    #[inline]
    pub fn receive(&mut self, command: u8, cell: &mut Cell) -> Option<Tag> {
        self.0.receive(command, cell)
    }

    /// [`receive`](Self::receive) on each command and cell in turn, but quicker.
    ///
    /// It stops after the first cell that is for this hop, and returns that cell's index and tag.
    /// The later cells are untouched, and belong in the next call.
    #[must_use]
    #[inline]
    pub fn receive_batch(&mut self, cells: &mut [(u8, &mut Cell)]) -> Option<(usize, Tag)> {
        self.0.receive_batch(cells)
    }
}

impl RelayBackward {
    /// Addresses the message in `cell[16..]` to the client, and replaces the keys.
    #[inline]
    pub fn originate(&mut self, command: u8, cell: &mut Cell) -> Tag {
        self.0.originate(command, cell)
    }

    /// Adds this hop's layer to a cell from a farther hop.
    #[inline]
    pub fn pass(&mut self, command: u8, cell: &mut Cell) {
        self.0.pass(command, cell);
    }

    /// [`pass`](Self::pass) on each command and cell in turn, but quicker.
    #[inline]
    pub fn pass_batch(&mut self, cells: &mut [(u8, &mut Cell)]) {
        self.0.pass_batch(cells);
    }
}
