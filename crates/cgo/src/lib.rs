//! Counter Galois Onion (CGO), the relay cell encryption that replaces tor1. The design is from
//! Degabriele, Melloni, Münch and Stam, "Counter Galois Onion: Fast Non-Malleable Onion Encryption
//! for Tor". The key layout and padding are those of tor and Arti
//! (<https://spec.torproject.org/proposals/359-cgo-redux.html>). This crate does no I/O, and is
//! unaudited.
//!
//! | | tor1 | CGO |
//! |---|---|---|
//! | A bit is flipped before an honest hop, and back after it | Unnoticed, so it can tag a circuit | That cell and all later ones are garbled |
//! | RELAY is changed to RELAY_EARLY, and back | Unnoticed | That cell and all later ones are garbled |
//! | A hop's state is seized after a message | It decrypts the message | It does not, since each message replaces the keys |
//! | Authenticator | 4 bytes | 16 bytes |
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
//!
//! # Code paths
//!
//! `new` picks the fastest path that the CPU has. [`CodePath::available`] lists them, and
//! `with_path` picks one.
//!
//! | Path | Needs | Works on |
//! |---|---|---|
//! | `vaes` | x86-64 with VAES, VPCLMULQDQ and AVX-512 F, BW, VL and VBMI | A whole cell in eight registers |
//! | `vaes-avx2` | x86-64 with VAES, VPCLMULQDQ and AVX2 | Two blocks in each register |
//! | `aes-ni` | x86-64 with AES-NI, PCLMULQDQ and SSE4.1 | One block in each register |
//! | `armv8-aes` | AArch64 with AES and PMULL | One block in each register |
//! | `portable` | Nothing | The `aes` and `polyval` crates, which fall back on constant-time software |
//!
//! A batch call wipes once for all its cells. At a relay, every path but the last also overlaps the
//! cells' work. There is no batch call for originating, since each such cell replaces the keys.
//!
//! No branch or address depends on a key or a message. Timing does show whether a hop recognised a
//! cell, since that replaces its keys.
//!
//! # Wiping
//!
//! Keys live on the heap, so moving a role copies none. An update overwrites the old keys and all
//! that was derived from them, and dropping a role zeroes them. Every call ends by zeroing the
//! stack that it used and, except on the portable path, the vector registers. The caller wipes the key
//! material that it passed to `new`.
//!
//! The compiler decides how much stack a call uses, but the wipe has a fixed size. On Linux the
//! tests search the state and the stack for old keys. Run them, with and without `--release`, when
//! the compiler or its flags change.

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
