//! Counter Galois Onion (CGO), the relay cell encryption of Degabriele, Melloni, Münch and Stam,
//! with the key layout and padding that tor and Arti use.
//!
//! A hop has two independent states, forward (away from the client) and backward. The client holds
//! them as [`ClientForward`] and [`ClientBackward`], the relay as [`RelayForward`] and
//! [`RelayBackward`]. Every cell changes the state, so both ends must see the same cells in the
//! same order, each exactly once.
//!
//! ```
//! use tearless_cgo::{CELL_LEN, ClientForward, KeySize, RelayForward};
//!
//! const RELAY: u8 = 3;
//! let state = [7; KeySize::Aes128.state_len()]; // In real use, from the circuit handshake.
//! let mut client = ClientForward::new(KeySize::Aes128, &state)?;
//! let mut relay = RelayForward::new(KeySize::Aes128, &state)?;
//!
//! let mut cell = [0; CELL_LEN];
//! cell[16..21].copy_from_slice(b"hello");
//! let tag = client.originate(RELAY, &mut cell);
//!
//! assert_eq!(relay.receive(RELAY, &mut cell), Some(tag));
//! assert_eq!(&cell[16..21], b"hello");
//! # Ok::<(), tearless_cgo::KeyLengthError>(())
//! ```

mod onion;
mod uiv;

pub use onion::{ClientBackward, ClientForward, RelayBackward, RelayForward};
pub use uiv::CodePath;

/// The length of a relay cell's payload: 16 bytes that belong to CGO, then the message.
pub const CELL_LEN: usize = 509;

/// Names one cell to both its ends. An authenticated SENDME echoes it; compare in constant time.
pub type Tag = [u8; 16];

/// The size of a hop's AES keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySize {
    /// What tor and Arti negotiate.
    Aes128,
    /// The same construction with longer AES keys.
    Aes256,
}

impl KeySize {
    /// How many bytes of key material one direction of one hop takes: 80 or 112.
    pub const fn state_len(self) -> usize {
        uiv::BLOCK_LEN
            + match self {
                Self::Aes128 => uiv::key_len(16),
                Self::Aes256 => uiv::key_len(32),
            }
    }
}

/// The key material was not [`KeySize::state_len`] bytes long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a CGO state takes {expected} bytes of key material, but {found} were given")]
pub struct KeyLengthError {
    expected: usize,
    found: usize,
}
