//! The two AES key schedules, and where each key lies in `KB | KU | KS | KP`.
//!
//! Both are computed in one register, with one instruction of latency a round. Let `d[r]` be the
//! last word of round key `r`. For AES-128, FIPS 197, section 5.2, implies
//!
//! ```text
//! d[r]   = d[r-4] ^ SubWord(RotWord(d[r-1])) ^ Rcon[r]
//! key[r] = d[r]^d[r-1]^d[r-2]^d[r-3],  d[r]^d[r-2],  d[r]^d[r-1],  d[r]
//! ```
//!
//! For AES-256 all distances but the one inside SubWord double, and odd rounds lack RotWord and Rcon.
//!
//! The register holds the two words in alternate columns. RotWord and ShiftRows only move bytes, and
//! come full circle between the two ends of the first line. So each `d[r]` is kept with the
//! rotations undone and the shifts left in, and that line is one [`Single::substitute`]. Nothing
//! later waits for the second line.

use zeroize::Zeroize;

use super::field::Sum;
use super::{Cpu, Single, Vector};
use crate::uiv::{Block, Key};

pub(in crate::uiv) const ROUND_CONSTANTS: [u32; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 0x1B, 0x36];

/// The blocks of a key and a nonce, in room enough for AES-256.
pub(in crate::uiv) type KeyBlocks<S> = [S; 7];

/// `ROUND_KEYS` is 11 for AES-128 and 15 for AES-256.
#[derive(Zeroize)]
#[repr(align(32))]
pub(in crate::uiv) struct Schedules<S: Single, const ROUND_KEYS: usize>(
    /// Each round's key from `KB`, then from `KS`.
    pub(in crate::uiv) [[S; 2]; ROUND_KEYS],
);

impl<S: Single, const ROUND_KEYS: usize> Schedules<S, ROUND_KEYS> {
    pub(in crate::uiv) const AES_KEY_BLOCKS: usize = if ROUND_KEYS == 11 { 1 } else { 2 };

    // Indices into `KeyBlocks`.
    pub(in crate::uiv) const KB: usize = 0;
    pub(in crate::uiv) const KU: usize = Self::AES_KEY_BLOCKS;
    pub(in crate::uiv) const KS: usize = Self::KU + 1;
    pub(in crate::uiv) const KP: usize = Self::KS + Self::AES_KEY_BLOCKS;
    pub(in crate::uiv) const NONCE: usize = Self::KP + 1;

    #[inline(always)]
    pub(super) fn filled(block: S) -> Self {
        Self([[block; 2]; ROUND_KEYS])
    }

    #[inline(always)]
    pub(in crate::uiv) fn left(&self, round: usize) -> S {
        self.0[round][0]
    }

    #[inline(always)]
    pub(in crate::uiv) fn stream(&self, round: usize) -> S {
        self.0[round][1]
    }

    /// Puts the key together again. An AES key is the start of its schedule.
    #[inline(always)]
    pub(in crate::uiv) fn export(&self, tweak_hash_key: S, counter_hash_key: S, key: &mut Key) {
        for round in 0..Self::AES_KEY_BLOCKS {
            self.left(round).store(&mut key[Self::KB + round]);
            self.stream(round).store(&mut key[Self::KS + round]);
        }
        tweak_hash_key.store(&mut key[Self::KU]);
        counter_hash_key.store(&mut key[Self::KP]);
    }

    /// `AES(KB, left ^ mask) ^ mask` in every lane. `masked` adds the mask to what it is given.
    #[inline(always)]
    pub(super) fn encrypt_left<V: Vector<Single = S>>(
        &self,
        left: V,
        masked: impl FnOnce(V) -> Sum<V>,
    ) -> V {
        let cpu = Cpu::of(left);
        let whitened = left ^ cpu.spread(self.left(0));
        let input = masked(whitened);
        let mut state = input.late.aes_begin(input.early);
        for round in 1..ROUND_KEYS - 2 {
            state = state.aes_round(cpu.spread(self.left(round)));
        }
        let last_key = input.total() ^ whitened ^ cpu.spread(self.left(ROUND_KEYS - 1));
        state.aes_end(cpu.spread(self.left(ROUND_KEYS - 2)), last_key.pin())
    }

    /// The inverse of [`encrypt_left`](Self::encrypt_left). The CPU inverts the round keys while
    /// it waits for the mask, so a stored inverse schedule would gain nothing.
    #[inline(always)]
    pub(in crate::uiv) fn decrypt_left(&self, left: S, mask: S) -> S {
        let mut state = mask.inverse_begin(left ^ self.left(ROUND_KEYS - 1));
        for round in (2..ROUND_KEYS - 1).rev() {
            state = state.inverse_round(self.left(round));
        }
        state.inverse_end(self.left(1), self.left(0) ^ mask)
    }

    /// Overwrites all round keys, and sets those that are the keys themselves.
    #[inline(always)]
    pub(super) fn reset<V: Vector<Single = S>>(&mut self, cpu: Cpu<V>, key: &KeyBlocks<S>) {
        // The pin keeps this from becoming a call of `memset`.
        let zero = cpu.constant(0).pin();
        let later = self.0[Self::AES_KEY_BLOCKS..].as_flattened_mut();
        for keys in later.chunks_exact_mut(V::LANES) {
            zero.store_lanes(keys);
        }
        for round in 0..Self::AES_KEY_BLOCKS {
            self.0[round] = [key[Self::KB + round], key[Self::KS + round]];
        }
    }

    #[inline(always)]
    pub(in crate::uiv) fn expand(&mut self, key: &KeyBlocks<S>) {
        let mut expansion = Expansion::new(self, key);
        unrolled!(round in 0..ROUND_KEYS => expansion.step(self, round));
    }
}

/// The words from which the next round keys follow. Index `i` is for round `i - PAST`, so that the
/// imaginary rounds before the first have a place.
pub(super) struct Expansion<S, const ROUND_KEYS: usize> {
    /// Each `d[r]`, as it is kept.
    kept: [S; PAST + 15],
    /// The last two words of each round key: those from `KB`, then those from `KS`.
    ends: [S; PAST + 15],
}

const PAST: usize = 8;

impl<S: Single, const ROUND_KEYS: usize> Expansion<S, ROUND_KEYS> {
    const WIDTH: usize = Schedules::<S, ROUND_KEYS>::AES_KEY_BLOCKS;

    /// Stores the round keys that are the keys themselves, and solves the second line for the words.
    #[inline(always)]
    pub(super) fn new(schedules: &mut Schedules<S, ROUND_KEYS>, key: &KeyBlocks<S>) -> Self {
        let width = Self::WIDTH;
        let cpu = Cpu::of(key[0]);
        let mut this = Self { kept: [key[0]; _], ends: [key[0]; _] };
        unrolled!(round in 0..Self::WIDTH => {
            let left = key[Schedules::<S, ROUND_KEYS>::KB + round];
            let stream = key[Schedules::<S, ROUND_KEYS>::KS + round];
            schedules.0[round] = [left, stream];
            let [starts, ends] = left.transpose(stream);
            for (i, ends) in [(PAST + round, ends), (PAST + round - 2 * width, starts ^ ends)] {
                this.ends[i] = ends;
                this.kept[i] = ends.shuffle(cpu.load(&Self::KEEP[1][i]));
                let before = ends ^ ends.odd_words();
                this.kept[i - width] = before.shuffle(cpu.load(&Self::KEEP[0][i - width]));
            }
            let i = PAST + round - width;
            this.ends[i] = this.words(i) ^ this.words(i - width).odd_words();
        });
        this
    }

    /// Stores the keys of `round`, after those of the rounds before it.
    #[inline(always)]
    pub(super) fn step(&mut self, schedules: &mut Schedules<S, ROUND_KEYS>, round: usize) {
        let width = Self::WIDTH;
        if !(width..ROUND_KEYS).contains(&round) {
            return;
        }
        let i = PAST + round;
        let mut addend = self.kept[i - 4 * width];
        if round.is_multiple_of(width) {
            let rotations = round / width;
            let constant = ROUND_CONSTANTS[rotations - 1].rotate_left(8 * rotations as u32);
            let in_all_columns = u128::from(constant) * (u128::MAX / u128::from(u32::MAX));
            addend = addend ^ Cpu::of(addend).constant(in_all_columns);
        }
        self.kept[i] = self.kept[i - 1].substitute(addend).pin();
        self.ends[i] = self.words(i) ^ self.ends[i - width].odd_words();
        schedules.0[round] = (self.ends[i] ^ self.ends[i - 2 * width]).transpose(self.ends[i]);
    }

    /// `d[r]` of `KB` twice, then that of `KS` twice.
    #[inline(always)]
    fn words(&self, i: usize) -> S {
        self.kept[i].shuffle(Cpu::of(self.kept[i]).load(&Self::RESTORE[i]))
    }

    /// For each round, the shuffles that make a kept word from even words, and from odd words.
    const KEEP: [[Block; PAST + 15]; 2] = Self::shuffles().0;
    /// For each round, the shuffle for [`words`](Self::words).
    const RESTORE: [Block; PAST + 15] = Self::shuffles().1;

    const fn shuffles() -> ([[Block; PAST + 15]; 2], [Block; PAST + 15]) {
        let mut keep = [[[0; 16]; PAST + 15]; 2];
        let mut restore = [[0; 16]; PAST + 15];
        let mut n = 0;
        while n < 16 * (PAST + 15) {
            let (i, column, row) = (n / 16, n / 4 % 4, n % 4);
            let schedule = (column + i * row) % 2;
            let byte = (row + 4 - i / Self::WIDTH % 4) % 4;
            let even = 8 * schedule + byte;
            keep[0][i][n % 16] = even as u8;
            keep[1][i][n % 16] = even as u8 + 4;
            restore[i][even] = (n % 16) as u8;
            restore[i][even + 4] = (n % 16) as u8;
            n += 1;
        }
        (keep, restore)
    }
}
