//! UIV+, the updatable tweakable split-domain cipher under CGO
//! (<https://spec.torproject.org/proposals/359-cgo-redux.html>). It knows nothing of hops.
//!
//! A cell is a 16-byte left part `L` and a right part `R`. The key is `KB | KU | KS | KP`.
//!
//! ```text
//! encrypt:  m = POLYVAL(KU, tweak | R)     L' = AES(KB, L ^ m) ^ m     R' = R ^ stream(L')
//! stream(x) = AES(KS, h), AES(KS, h + 1), ...   h = POLYVAL(KP, x), its last six bits cleared
//! update(x):  the next key and nonce are stream(x) from block 31 on
//! ```

// This comes first, because the CPUs' modules use its macros.
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
#[macro_use]
mod vector;

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod arm;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::{CELL_LEN, KeySize};
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
use arm::Instructions;
#[cfg(target_arch = "x86_64")]
use x86::Instructions;

pub(crate) const BLOCK_LEN: usize = 16;
pub(crate) type Block = [u8; BLOCK_LEN];
pub(crate) type Cell = [u8; CELL_LEN];
pub(crate) type Right = [u8; RIGHT_LEN];
/// A buffer with room for the longest key.
pub(crate) type Key = [Block; key_len(32) / BLOCK_LEN];

const RIGHT_LEN: usize = CELL_LEN - BLOCK_LEN;
/// How many blocks of a stream cover the right part. An update takes those that follow.
const RIGHT_BLOCKS: usize = RIGHT_LEN.div_ceil(BLOCK_LEN);
/// Makes room for the counter in the last byte of a stream's first block, so that it never carries.
const COUNTER_MASK: u8 = 0xC0;

/// How much stack to wipe in a build with debug assertions. Unoptimised code keeps every temporary
/// there.
const DEBUG_STACK_LEN: usize = if cfg!(unoptimised) { 112 * 1024 } else { 32 * 1024 };

/// The length of `KB | KU | KS | KP`.
pub(crate) const fn key_len(aes_key_len: usize) -> usize {
    2 * (aes_key_len + BLOCK_LEN)
}

#[inline]
pub(crate) fn split(cell: &mut Cell) -> (&mut Block, &mut Right) {
    let (left, right) = cell.split_first_chunk_mut().expect("a cell is longer than a block");
    (left, right.try_into().expect("the right part is the rest of the cell"))
}

/// Each holder of a key uses it one way only, and so keeps only one schedule of `KB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Encrypt,
    Decrypt,
}

#[derive(Clone, Copy)]
pub(crate) struct Tweak<'a> {
    pub(crate) previous_tag: &'a Block,
    pub(crate) command: u8,
}

/// A keyed cipher. It wipes itself when dropped.
pub(crate) trait Uiv: Send + Sync {
    /// Encrypts or decrypts in place, as chosen in [`new`].
    fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right);

    /// Enciphers as many of `cells` as it can overlap, perhaps none, and returns how many. Each
    /// comes with its command, and its new left part becomes `previous_tag`.
    ///
    /// It stops before a cell whose left part would come out as `stop_at`. An update must not
    /// follow it directly.
    fn pipeline(
        &mut self,
        _previous_tag: &mut Block,
        _stop_at: Option<&Block>,
        _cells: &mut [(u8, &mut Cell)],
    ) -> usize {
        0
    }

    /// Overwrites the key, all that was derived from it, and `nonce` with their successors.
    ///
    /// The paper's update takes an input of its own. In every role that is the enciphered left
    /// part of the cell just processed, so the successors come from the last [`apply`]'s stream.
    ///
    /// [`apply`]: Self::apply
    fn update(&mut self, nonce: &mut Block);

    /// Writes the current key to the start of `key`, if this implementation can tell it. It wipes its
    /// own traces.
    fn export(&self, _key: &mut Key) -> bool {
        false
    }

    /// Clears the secrets that the calls above left on the stack and in vector registers. The
    /// function that made those calls must end with this one, which reuses their stack.
    fn wipe_traces(&self);
}

/// `key` must be [`key_len`] bytes long.
pub(crate) fn new(path: CodePath, size: KeySize, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
    match path.0 {
        Path::Portable => portable::new(size, operation, key),
        Path::Vector(instructions) => instructions.cipher(size, operation, key),
    }
}

/// An implementation of the cipher that this CPU can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CodePath(Path);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Path {
    Portable,
    Vector(Instructions),
}

/// Other CPUs have no vector path.
#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little"))))]
impl Instructions {
    fn detect() -> impl Iterator<Item = Self> {
        std::iter::empty()
    }

    fn name(self) -> &'static str {
        match self {}
    }

    fn cipher(self, _: KeySize, _: Operation, _: &[u8]) -> Box<dyn Uiv> {
        match self {}
    }
}

impl CodePath {
    /// Every path that this CPU can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Instructions::detect().map(Path::Vector).chain([Path::Portable]).map(Self)
    }

    pub(crate) fn fastest() -> Self {
        Self::available().next().unwrap_or(Self(Path::Portable))
    }

    /// `"vaes"`, `"vaes-avx2"`, `"aes-ni"`, `"armv8-aes"` or `"portable"`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Path::Portable => "portable",
            Path::Vector(instructions) => instructions.name(),
        }
    }
}
