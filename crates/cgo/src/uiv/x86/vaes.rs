//! The kernel for VAES and VPCLMULQDQ with AVX-512. A whole cell fits in eight registers, and so
//! never goes through the stack.
//!
//! At the ends of a circuit a key serves one cell, and in the middle it serves very many. So a
//! key's first cell builds no tables and prepares the successor, while later cells use tables and
//! leave the successor to the update. That reveals only whether an update came between two cells.
//!
//! # Inlining
//! A real call would pass the cell and the keys through the stack. The larger steps are therefore
//! `inline(always)`, which rules out declaring their CPU features. They are `unsafe` instead, and
//! require only that the CPU has the kernel's features.

mod barrier;
mod polyval;
mod right;
mod schedule;
mod stream;

use std::arch::asm;
use std::arch::x86_64::*;

use zeroize::{Zeroize, zeroize_stack};

use super::aes_ni::Xmm;
use crate::KeySize;
use crate::uiv::vector::{self, Single, Vector};
use crate::uiv::{self, Block, Cell, DEBUG_STACK_LEN, Operation, Right, Tweak, Uiv, split};
use barrier::{opaque, pin_block};
use polyval::{AllPowers, Factor, FewPowers, Squares, Sum, add3};
use stream::Stream;

type Schedules<const ROUND_KEYS: usize> = vector::schedule::Schedules<Xmm, ROUND_KEYS>;
type KeyBlocks = [__m128i; 7];

/// # Safety
/// The CPU must have the kernel's features.
pub(super) unsafe fn new(size: KeySize, operation: Operation, key: &[u8]) -> Box<dyn Uiv> {
    // SAFETY: our caller has checked the CPU.
    unsafe {
        match (size, operation) {
            (KeySize::Aes128, Operation::Encrypt) => Vaes::<11, false>::boxed(key),
            (KeySize::Aes128, Operation::Decrypt) => Vaes::<11, true>::boxed(key),
            (KeySize::Aes256, Operation::Encrypt) => Vaes::<15, false>::boxed(key),
            (KeySize::Aes256, Operation::Decrypt) => Vaes::<15, true>::boxed(key),
        }
    }
}

/// Holding one proves that the CPU has the kernel's features. The methods that touch keys are never
/// inlined, so that what they spill lies below the caller's frame.
#[derive(Zeroize)]
struct Vaes<const ROUND_KEYS: usize, const DECRYPT: bool> {
    /// The key in use, and room to prepare its successor while it is still needed.
    keys: [ExpandedKey<ROUND_KEYS>; 2],
    /// Which of `keys` is in use.
    second_in_use: bool,
    /// How many cells that key has served, counted up to two.
    uses: u8,
    /// These hold zeros until the key in use serves its second cell.
    tables: Tables,
}

/// A key with what is derived from it at once.
#[derive(Zeroize)]
#[repr(align(64))]
struct ExpandedKey<const ROUND_KEYS: usize> {
    schedules: Schedules<ROUND_KEYS>,
    /// From `KU`.
    tweak_hash_key: Squares,
    /// From `KP`.
    counter_hash_key: Factor,
    nonce: __m128i,
}

/// What is derived from a key only when it serves a second cell.
#[derive(Zeroize)]
struct Tables {
    tweak_hash_key: AllPowers,
    /// The last cell's [`stream::start`], from which an update gets the successor.
    stream_start: __m128i,
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Uiv for Vaes<ROUND_KEYS, DECRYPT> {
    fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        // SAFETY: `self` proves that the CPU has the kernel's features.
        unsafe {
            match self.uses {
                0 => self.apply_first(tweak, left, right),
                1 => self.apply_second(tweak, left, right),
                _ => self.apply_with_tables(tweak, left, right),
            }
        }
    }

    fn pipeline(
        &mut self,
        previous_tag: &mut Block,
        stop_at: Option<&Block>,
        cells: &mut [(u8, &mut Cell)],
    ) -> usize {
        if DECRYPT || self.uses < 2 {
            return 0;
        }
        // SAFETY: `self` proves that the CPU has the kernel's features.
        unsafe { self.encrypt_many(previous_tag, stop_at, cells) }
    }

    fn update(&mut self, nonce: &mut Block) {
        // SAFETY: `self` proves that the CPU has the kernel's features.
        unsafe { self.replace_key(nonce) };
    }

    fn export(&self, key: &mut uiv::Key) -> bool {
        self.export_key(key);
        self.wipe_traces();
        true
    }

    fn wipe_traces(&self) {
        // SAFETY: it writes registers that the clobber list names, and stack that it has reserved.
        // Without `nostack` the compiler keeps nothing below the stack pointer. These forms zero
        // a whole zmm register, and `self` proves that the CPU has them.
        unsafe {
            asm!(
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                "vpxor xmm\\n, xmm\\n, xmm\\n",
                ".endr",
                ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "vpxord xmm\\n, xmm\\n, xmm\\n",
                ".endr",
                // One store reaches the alignment that makes the others cheap.
                "mov rax, rsp",
                "sub rsp, 64",
                "vmovdqu64 [rsp], zmm16",
                "and rsp, -64",
                "vmovdqa64 [rsp], zmm16",
                "sub rsp, 256",
                ".irp n, 0,1,2,3",
                "vmovdqa64 [rsp + 64 * \\n], zmm16",
                ".endr",
                "mov rsp, rax",
                clobber_abi("sysv64"),
            );
        }
        if cfg!(debug_assertions) {
            zeroize_stack::<DEBUG_STACK_LEN>();
        }
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Drop for Vaes<ROUND_KEYS, DECRYPT> {
    fn drop(&mut self) {
        self.zeroize();
    }
}

impl<const ROUND_KEYS: usize, const DECRYPT: bool> Vaes<ROUND_KEYS, DECRYPT> {
    /// # Safety
    /// The CPU must have the kernel's features.
    unsafe fn boxed(key: &[u8]) -> Box<dyn Uiv> {
        // SAFETY: all zeros are valid for integers and for `bool`, and there are no other fields.
        let mut this = Box::new(unsafe { std::mem::zeroed::<Self>() });
        // SAFETY: our caller has checked the CPU.
        unsafe { this.load(key.as_chunks().0) };
        this.wipe_traces();
        this
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn load(&mut self, key: &[Block]) {
        let blocks = std::array::from_fn(|i| key.get(i).map_or(_mm_setzero_si128(), load));
        // SAFETY: this function has the kernel's features.
        unsafe { self.keys[0].set(blocks) };
    }

    /// A cell's stream has to wait for its left part, and would keep the CPU from looking further
    /// ahead. So it is put off until the next cell's left part is under way.
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn encrypt_many(
        &mut self,
        previous_tag: &mut Block,
        stop_at: Option<&Block>,
        cells: &mut [(u8, &mut Cell)],
    ) -> usize {
        let key = &self.keys[usize::from(self.second_in_use)];
        let tables = &self.tables;
        let mut tag = load(previous_tag);
        let mut waiting = None;
        let mut done = 0;
        for (command, cell) in cells {
            // Otherwise the compiler would hoist the keys out of the loop, and onto the stack.
            let (key, tables) = std::hint::black_box((key, tables));
            let keys = &key.schedules;
            let (left, right) = split(cell);
            let hashed = right::load_after_tweak(tag, *command, right);
            // SAFETY: this function has the kernel's features.
            let output = encrypt_left(keys, left, unsafe { tables.tweak_hash_key.hash(&hashed) });
            if stop_at.is_some_and(|nonce| (Xmm(lanes(output)[0]) ^ Xmm(load(nonce))).is_zero()) {
                break;
            }
            if let Some((output, right)) = waiting.replace((output, right)) {
                // SAFETY: as above.
                unsafe { add_stream(key, output, right) };
            }
            tag = lanes(output)[0];
            store(left, tag);
            done += 1;
        }
        if let Some((output, right)) = waiting {
            // SAFETY: as above.
            unsafe { add_stream(key, output, right) };
        }
        store(previous_tag, tag);
        done
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn replace_key(&mut self, nonce: &mut Block) {
        debug_assert!(self.uses > 0, "the successor comes from a cell's stream");
        let (old, new) = in_order(&mut self.keys, self.second_in_use);
        // SAFETY: this function has the kernel's features, and all zeros are valid in every field.
        unsafe {
            if self.uses == 2 {
                let start = _mm512_broadcast_i32x4(self.tables.stream_start);
                let no_cell = &mut [_mm512_setzero_si512(); _];
                new.set(Stream::new(&old.schedules, start).finish(no_cell));
                self.tables.zeroize();
            }
            store(nonce, new.nonce);
            *old = std::mem::zeroed();
        }
        self.second_in_use = !self.second_in_use;
        self.uses = 0;
    }

    #[inline(never)]
    fn export_key(&self, out: &mut uiv::Key) {
        let key = &self.keys[usize::from(self.second_in_use)];
        key.schedules.export(Xmm(key.tweak_hash_key.first()), Xmm(key.counter_hash_key.value), out);
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn apply_first(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        self.uses = 1;
        let (key, next) = in_order(&mut self.keys, self.second_in_use);
        let keys = &key.schedules;
        let previous_tag = load(tweak.previous_tag);
        // SAFETY: this function has the kernel's features.
        unsafe {
            if DECRYPT {
                // AES and multiplication have separate units. The stream therefore runs beside
                // the powers, and the successor's round keys beside the hash.
                let input = load(left);
                let counter = key.counter_hash_key.times(_mm512_broadcast_i32x4(input));
                let mut stream = Stream::new(keys, stream::start(keys, counter));
                // The first products are the stream's, since it has furthest to go.
                stream.advance(0);
                let powers = FewPowers::new(
                    &key.tweak_hash_key,
                    #[inline(always)]
                    || stream.advance(2),
                );
                let mut vectors = right::load(right);
                let successor = stream.finish(&mut vectors);
                right::store(right, &vectors);
                let hashed = right::after_tweak(previous_tag, tweak.command, &vectors);
                let mask = powers.hash(
                    &hashed,
                    #[inline(always)]
                    || next.set(successor),
                );
                keys.decrypt_left(Xmm(input), Xmm(lanes(mask.total())[0])).store(left);
            } else {
                let powers = FewPowers::new(&key.tweak_hash_key, || {});
                let hashed = right::load_after_tweak(previous_tag, tweak.command, right);
                let output = encrypt_left(keys, left, powers.hash(&hashed, || {}));
                store(left, lanes(output)[0]);
                next.set(add_stream(key, output, right).1);
            }
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn apply_second(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        self.uses = 2;
        let key = &self.keys[usize::from(self.second_in_use)];
        self.tables.tweak_hash_key.set(&key.tweak_hash_key);
        self.apply_with_tables(tweak, left, right);
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,vaes,vpclmulqdq")]
    fn apply_with_tables(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let key = &self.keys[usize::from(self.second_in_use)];
        let keys = &key.schedules;
        let Tables { tweak_hash_key, stream_start } = &mut self.tables;
        let previous_tag = load(tweak.previous_tag);
        // SAFETY: this function has the kernel's features.
        unsafe {
            if DECRYPT {
                let input = load(left);
                let counter = key.counter_hash_key.times(_mm512_broadcast_i32x4(input));
                let start = stream::start(keys, counter);
                *stream_start = lanes(start)[0];
                let mut vectors = right::load(right);
                Stream::new(keys, start).finish(&mut vectors);
                right::store(right, &vectors);
                let hashed = right::after_tweak(previous_tag, tweak.command, &vectors);
                let mask = tweak_hash_key.hash(&hashed);
                keys.decrypt_left(Xmm(input), Xmm(lanes(mask.total())[0])).store(left);
            } else {
                let hashed = right::load_after_tweak(previous_tag, tweak.command, right);
                let output = encrypt_left(keys, left, tweak_hash_key.hash(&hashed));
                store(left, lanes(output)[0]);
                *stream_start = add_stream(key, output, right).0;
            }
        }
    }
}

impl<const ROUND_KEYS: usize> ExpandedKey<ROUND_KEYS> {
    /// Derives everything from `blocks`, at this very place in the code.
    #[inline(always)]
    unsafe fn set(&mut self, mut blocks: KeyBlocks) {
        // SAFETY: our caller has checked the CPU.
        unsafe {
            self.tweak_hash_key = Squares::new(pin_block(blocks[Schedules::<ROUND_KEYS>::KU]));
            self.counter_hash_key = Factor::new(blocks[Schedules::<ROUND_KEYS>::KP]);
            self.nonce = blocks[Schedules::<ROUND_KEYS>::NONCE];
            blocks[Schedules::<ROUND_KEYS>::KB] = pin_block(blocks[Schedules::<ROUND_KEYS>::KB]);
            schedule::expand(&mut self.schedules, &blocks);
        }
        barrier::pin_stores();
    }
}

/// Returns the key in use, and then the other.
#[inline(always)]
fn in_order<K>([first, second]: &mut [K; 2], second_in_use: bool) -> (&mut K, &mut K) {
    if second_in_use { (second, first) } else { (first, second) }
}

/// `AES(KB, left ^ mask) ^ mask` in all four lanes, so that the result can start the stream.
#[inline]
#[target_feature(enable = "avx512f,vaes")]
fn encrypt_left<const ROUND_KEYS: usize>(
    keys: &Schedules<ROUND_KEYS>,
    left: &Block,
    mask: Sum,
) -> __m512i {
    let key = |round| _mm512_broadcast_i32x4(keys.left(round).0);
    let whitened = opaque(_mm512_xor_si512(_mm512_broadcast_i32x4(load(left)), key(0)));
    let mut state = add3(whitened, mask.early, mask.late);
    for round in 1..ROUND_KEYS - 1 {
        state = _mm512_aesenc_epi128(state, key(round));
    }
    _mm512_aesenclast_epi128(state, add3(key(ROUND_KEYS - 1), mask.early, mask.late))
}

/// Adds the stream of `left`, which is in all four lanes. Returns its start and the successor.
#[inline(always)]
unsafe fn add_stream<const ROUND_KEYS: usize>(
    key: &ExpandedKey<ROUND_KEYS>,
    left: __m512i,
    right: &mut Right,
) -> (__m128i, KeyBlocks) {
    // SAFETY: our caller has checked the CPU.
    unsafe {
        let start = stream::start(&key.schedules, key.counter_hash_key.times(left));
        let mut vectors = right::load(right);
        let successor = Stream::new(&key.schedules, start).finish(&mut vectors);
        right::store(right, &vectors);
        (lanes(start)[0], successor)
    }
}

#[inline(always)]
fn load(block: &Block) -> __m128i {
    // SAFETY: a block is 16 readable bytes, and the load needs no alignment.
    unsafe { _mm_loadu_si128(block.as_ptr().cast()) }
}

#[inline(always)]
fn store(block: &mut Block, value: __m128i) {
    // SAFETY: a block is 16 writable bytes, and the store needs no alignment.
    unsafe { _mm_storeu_si128(block.as_mut_ptr().cast(), value) }
}

#[inline(always)]
fn lanes(vector: __m512i) -> [__m128i; 4] {
    // SAFETY: both types are 64 bytes of plain integers.
    unsafe { std::mem::transmute(vector) }
}
