//! One cell's key stream, a batch of vectors at a time, with room for other work between the rounds.

use std::hint::black_box;
use std::ops::Range;

use super::field::Sum;
use super::schedule::{KeyBlocks, Schedules};
use super::{Cpu, MAX_RUN, Single, Vector};
use crate::uiv::{BLOCK_LEN, Block, COUNTER_MASK, RIGHT_BLOCKS, RIGHT_LEN, Right};

/// The most vectors that are in flight at once.
const MAX_VECTORS: usize = 11;

/// Blocks that are zero but for their index in the last byte.
pub(super) type Counters = [Block; 40];

pub(super) static COUNTERS: Counters = {
    let mut counters = [[0; BLOCK_LEN]; 40];
    let mut i = 0;
    while i < counters.len() {
        counters[i][BLOCK_LEN - 1] = i as u8;
        i += 1;
    }
    counters
};

/// The first counter block, with the first round key added. Its counter bits were zero, so adding
/// one of [`COUNTERS`] gives any later block in the same form.
#[inline(always)]
pub(super) fn start<V: Vector>(hash: Sum<V>, first_key: V) -> V {
    let mask = Cpu::of(first_key).constant(!(u128::from(!COUNTER_MASK) << 120));
    ((hash.total() & mask) ^ first_key).pin()
}

/// Vectors of the stream that lack only the end of AES.
pub(super) struct Batch<V> {
    states: [V; MAX_VECTORS],
    vectors: Range<usize>,
    last_keys: [V; 2],
}

impl<V: Vector> Batch<V> {
    /// Calls `meanwhile` with each number below `ROUND_KEYS - 2`, after that many rounds.
    ///
    /// `counters` is [`COUNTERS`], by an address that the compiler does not know. On ARM that saves
    /// an instruction at each use, for the price of a register.
    #[inline(always)]
    pub(super) fn new<const ROUND_KEYS: usize>(
        keys: &Schedules<V::Single, ROUND_KEYS>,
        counters: &Counters,
        start: V,
        vectors: Range<usize>,
        mut meanwhile: impl FnMut(usize),
    ) -> Self {
        // With few registers the compiler would keep the keys from the batch before, on the stack.
        let (keys, counters) = match V::MANY_REGISTERS {
            true => (keys, counters),
            false => (black_box(keys), &COUNTERS),
        };
        let cpu = Cpu::of(start);
        let len = vectors.end - vectors.start;
        let mut states = [start; MAX_VECTORS];
        unrolled!(i in 0..MAX_VECTORS => if i < len {
            if i.is_multiple_of(V::RUN) {
                let bytes = &counters.as_flattened()[(vectors.start + i) * V::LEN..];
                V::load_run(cpu, bytes, &mut states[run_around::<V>(i, len)]);
            }
            states[i] = states[i].aes_begin(start).pin();
        });
        unrolled!(round in 0..ROUND_KEYS - 2 => {
            if round > 0 {
                advance(&mut states, len, cpu.spread(keys.stream(round)));
            }
            meanwhile(round);
        });
        let last_keys =
            [cpu.spread(keys.stream(ROUND_KEYS - 2)), cpu.spread(keys.stream(ROUND_KEYS - 1))];
        Self { states, vectors, last_keys }
    }

    /// Adds these vectors to the right part, as far as they cover it. The last two blocks of the
    /// right part must be in one batch.
    #[inline(always)]
    pub(super) fn add_to(&self, right: &mut Right) {
        let [key, last_key] = self.last_keys;
        let cpu = Cpu::of(key);
        let zero = cpu.single().constant(0);
        // The 13-byte tail is read and written as the last 16 bytes, which overlap the block before.
        let tail = cpu.single().load(&right[RIGHT_LEN - BLOCK_LEN..]);
        let mut sums = self.states;
        let mut data = [key; MAX_RUN];
        let whole = self.vectors.end.min((RIGHT_BLOCKS - 1) / V::LANES) - self.vectors.start;
        unrolled!(i in 0..MAX_VECTORS => {
            let index = self.vectors.start + i;
            let block = index * V::LANES;
            if i < whole {
                let run = run_around::<V>(i, whole);
                let bytes = &mut right[(self.vectors.start + run.start) * V::LEN..];
                if i == run.start {
                    V::load_run(cpu, bytes, &mut data[..run.end - run.start]);
                }
                sums[i] = sums[i].aes_end(key, last_key ^ data[i - run.start]).pin();
                if i + 1 == run.end {
                    V::store_run(&sums[run], bytes);
                }
            } else if index < self.vectors.end && block == RIGHT_BLOCKS - 1 {
                let sum = self.block(block) ^ tail.window::<3>(zero);
                let before = sums[i - 1].lane(V::LANES - 1);
                before.window::<13>(sum).store(&mut right[RIGHT_LEN - BLOCK_LEN..]);
            }
        });
    }

    /// The first `len` blocks after the right part's, which must be in this batch.
    #[inline(always)]
    pub(super) fn take_successor(&self, successor: &mut KeyBlocks<V::Single>, len: usize) {
        unrolled!(i in 0..7 => if i < len {
            successor[i] = self.block(RIGHT_BLOCKS + i);
        });
    }

    #[inline(always)]
    fn block(&self, block: usize) -> V::Single {
        let [key, last_key] = self.last_keys;
        let state = self.states[block / V::LANES - self.vectors.start];
        state.aes_end(key, last_key).lane(block % V::LANES)
    }
}

/// Those of `len` vectors that are loaded or stored together with vector `i`.
#[inline(always)]
fn run_around<V: Vector>(i: usize, len: usize) -> Range<usize> {
    let start = i - i % V::RUN;
    start..len.min(start + V::RUN)
}

#[inline(always)]
fn advance<V: Vector>(states: &mut [V; MAX_VECTORS], len: usize, key: V) {
    unrolled!(i in 0..MAX_VECTORS => if i < len {
        states[i] = states[i].aes_round(key).pin();
    });
}
