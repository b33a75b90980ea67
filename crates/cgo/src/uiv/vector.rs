//! What the cipher needs of a CPU's vector instructions, and the one implementation of it that all
//! such instructions share, in [`kernel`]. No branch or address there depends on a secret.
//!
//! # Inlining
//! A real call would pass keys through the stack, and code outside [`Vector::enter`] is compiled
//! without the instructions. So everything is `inline(always)`, closures included.

/// A loop from zero to a constant of at most 32, written out. The compiler would leave a long loop
/// rolled, and then keep in memory what belongs in registers.
#[cfg(not(debug_assertions))]
macro_rules! unrolled {
    ($i:ident in 0..$end:expr => $body:expr) => {
        unrolled!($i, $end, $body,
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    ($i:ident, $end:expr, $body:expr, $($value:literal)*) => {{
        $(if const { $value < $end } {
            // The call keeps the lints from judging the copies that are never run.
            let $i = std::convert::identity::<usize>($value);
            $body;
        })*
    }};
}

/// Unoptimised, each copy would have stack of its own, more than is wiped.
#[cfg(debug_assertions)]
macro_rules! unrolled {
    ($i:ident in 0..$end:expr => $body:expr) => {{
        #[allow(clippy::needless_range_loop)]
        for $i in 0..$end {
            $body;
        }
    }};
}

/// Defines methods that compute a register from registers, with the given intrinsics.
macro_rules! instructions {
    ($(fn $name:ident($this:ident $(, $other:ident)*) => $intrinsics:expr;)*) => {$(
        #[inline(always)]
        fn $name($this $(, $other: Self)*) -> Self {
            // SAFETY: a value of this type proves that the CPU has its instructions, and these
            // touch no memory.
            #[allow(unused_unsafe)]
            Self(unsafe { $intrinsics })
        }
    )*};
}

/// Defines the methods of [`Vector`] that have nothing to do when there is one lane.
macro_rules! one_lane {
    () => {
        #[inline(always)]
        fn from_lanes(_: Cpu<Self>, lane: impl Fn(usize) -> Self) -> Self {
            lane(0)
        }

        #[inline(always)]
        fn lane(self, _: usize) -> Self {
            self
        }

        #[inline(always)]
        fn store_lanes(self, blocks: &mut [Self]) {
            blocks[0] = self;
        }

        #[inline(always)]
        fn sum_lanes(self) -> Self {
            self
        }
    };
}

pub(super) mod field;
mod hash;
pub(super) mod kernel;
pub(super) mod schedule;
mod stream;

use std::marker::PhantomData;
use std::ops::{BitAnd, BitXor};

use zeroize::Zeroize;

use super::{BLOCK_LEN, Block};

/// The longest [`Vector::RUN`].
const MAX_RUN: usize = 4;

/// Proves that this CPU has the instructions of `V`. So does any value of `V`.
#[derive(Clone, Copy, Zeroize)]
pub(super) struct Cpu<V>(#[zeroize(skip)] PhantomData<V>);

impl<V: Vector> Cpu<V> {
    /// # Safety
    /// The CPU must have the instructions of `V` and of `V::Single`.
    #[allow(unsafe_code)]
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn of(_: V) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn single(self) -> Cpu<V::Single> {
        Cpu(PhantomData)
    }

    /// The first bytes of `bytes`.
    #[inline(always)]
    fn load(self, bytes: &[u8]) -> V {
        V::load(self, bytes)
    }

    /// `value`, little-endian, in every lane.
    #[inline(always)]
    fn constant(self, value: u128) -> V {
        self.spread(self.single().load(&value.to_le_bytes()))
    }

    /// `block` in every lane.
    #[inline(always)]
    fn spread(self, block: V::Single) -> V {
        V::from_lanes(
            self,
            #[inline(always)]
            |_| block,
        )
    }
}

/// A register that holds one block in each of its lanes. Operations act on each lane by itself.
pub(super) trait Vector:
    Copy + BitXor<Output = Self> + BitAnd<Output = Self> + Send + Sync + 'static
{
    /// The register for one block, on the same CPU.
    type Single: Single;
    /// One or two.
    const LANES: usize;
    const LEN: usize = Self::LANES * BLOCK_LEN;
    /// Whether there are 32 of each kind, so that a whole key schedule fits beside the blocks.
    const MANY_REGISTERS: bool = false;
    /// The most vectors that one instruction loads or stores, at most [`MAX_RUN`]. With more than
    /// one, the hash also takes its blocks in pairs.
    const RUN: usize = 1;

    /// Calls `work` in a frame of its own, compiled with these instructions.
    fn enter<T>(cpu: Cpu<Self>, work: impl FnOnce() -> T) -> T;
    /// Clears the vector registers, which the next signal would save to memory, and the stack that
    /// [`enter`](Self::enter) used below the caller's frame.
    fn wipe(cpu: Cpu<Self>);
    /// Emits nothing, but keeps its place among other pins: what computes the value stays above,
    /// and what uses the result stays below.
    ///
    /// A CPU looks only some tens of waiting instructions ahead. So two chains of work overlap only
    /// if the code alternates between them, and the compiler would sort them apart.
    fn pin(self) -> Self;

    fn load(cpu: Cpu<Self>, bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    /// Fills `run`, which is no longer than [`RUN`](Self::RUN), from the start of `bytes`.
    #[inline(always)]
    fn load_run(cpu: Cpu<Self>, bytes: &[u8], run: &mut [Self]) {
        run[0] = Self::load(cpu, bytes);
    }
    /// The reverse of [`load_run`](Self::load_run).
    #[inline(always)]
    fn store_run(run: &[Self], bytes: &mut [u8]) {
        run[0].store(bytes);
    }
    /// The low halves of the first two blocks in `bytes`, and their high halves.
    #[inline(always)]
    fn load_halves(cpu: Cpu<Self>, bytes: &[u8]) -> [Self::Single; 2] {
        cpu.single().load(bytes).transpose(cpu.single().load(&bytes[BLOCK_LEN..]))
    }
    fn from_lanes(cpu: Cpu<Self>, lane: impl Fn(usize) -> Self::Single) -> Self;
    fn lane(self, index: usize) -> Self::Single;
    /// Writes all lanes to the start of `blocks` at once, so that they can be read back at once.
    fn store_lanes(self, blocks: &mut [Self::Single]);
    /// The sum of all lanes, in every lane.
    fn sum_lanes(self) -> Self;

    fn swap_halves(self) -> Self;
    /// The carry-less product of the low 64 bits of each.
    fn multiply_low(self, other: Self) -> Self;
    /// The same for the high 64 bits.
    fn multiply_high(self, other: Self) -> Self;

    /// AES takes its first round key here, its last two in [`aes_end`](Self::aes_end), and each of
    /// the others in [`aes_round`](Self::aes_round). What lies between the steps differs by CPU.
    /// The first and the last key are only added, so other addends can ride on them.
    fn aes_begin(self, key: Self) -> Self;
    fn aes_round(self, key: Self) -> Self;
    fn aes_end(self, key: Self, last_key: Self) -> Self;
}

/// A register that holds one block.
pub(super) trait Single: Vector<Single = Self> + Zeroize {
    /// The inverse of AES, in the same three steps. They take the keys of encryption, last first.
    fn inverse_begin(self, key: Self) -> Self;
    fn inverse_round(self, key: Self) -> Self;
    fn inverse_end(self, key: Self, last_key: Self) -> Self;
    /// AES's ShiftRows and SubBytes, plus `addend`.
    fn substitute(self, addend: Self) -> Self;

    /// Byte `i` of the result is byte `indices[i]` of `self`.
    fn shuffle(self, indices: Self) -> Self;
    /// The 16 bytes from `OFFSET` on, of `self` followed by `next`.
    fn window<const OFFSET: i32>(self, next: Self) -> Self;
    fn low_halves(self, other: Self) -> Self;
    fn high_halves(self, other: Self) -> Self;
    /// Shifts each half down by 32 bits.
    fn odd_words(self) -> Self;
    /// Tests all the bits at once, and so in constant time.
    fn is_zero(self) -> bool;

    #[inline(always)]
    fn transpose(self, other: Self) -> [Self; 2] {
        [self.low_halves(other), self.high_halves(other)]
    }
}

#[inline(always)]
fn load_block<V: Vector>(cpu: Cpu<V>, block: &Block) -> V {
    cpu.spread(cpu.single().load(block))
}
