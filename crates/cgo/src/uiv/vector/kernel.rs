//! UIV+ on any [`Vector`]: the order in which the hash, the stream and the keys' work are done.
//!
//! AES and multiplication have separate units, so the one runs beside the other wherever the
//! construction allows.
//!
//! At the ends of a circuit a key serves one cell, and in the middle it serves very many. So a
//! key's first cell uses few powers of the hash key, and its second computes them all. That reveals
//! only whether an update came between two cells.

use std::hint::black_box;
use std::ops::Range;

use zeroize::{Zeroize, zeroize_stack};

use super::field::{multiply_prepared, prepare};
use super::hash::{ALL, FEW, Hash, Powers};
use super::schedule::{Expansion, KeyBlocks, Schedules};
use super::stream::{self, Batch, COUNTERS, Counters};
use super::{Cpu, Single, Vector, load_block};
use crate::KeySize;
use crate::uiv::{
    BLOCK_LEN, Block, Cell, DEBUG_STACK_LEN, Key, Operation, RIGHT_BLOCKS, Right, Tweak, Uiv, split,
};

/// Enough vectors in flight to keep the AES units busy.
const BATCH: usize = 8;

pub(in crate::uiv) fn new<V: Vector>(
    cpu: Cpu<V>,
    size: KeySize,
    operation: Operation,
    key: &[u8],
) -> Box<dyn Uiv> {
    match (size, operation) {
        (KeySize::Aes128, Operation::Encrypt) => Kernel::<V, 11, false>::boxed(cpu, key),
        (KeySize::Aes128, Operation::Decrypt) => Kernel::<V, 11, true>::boxed(cpu, key),
        (KeySize::Aes256, Operation::Encrypt) => Kernel::<V, 15, false>::boxed(cpu, key),
        (KeySize::Aes256, Operation::Decrypt) => Kernel::<V, 15, true>::boxed(cpu, key),
    }
}

#[derive(Zeroize)]
#[zeroize(bound = "")]
struct Kernel<V: Vector, const ROUND_KEYS: usize, const DECRYPT: bool> {
    cpu: Cpu<V>,
    /// See [`Batch::new`].
    #[zeroize(skip)]
    counters: &'static Counters,
    schedules: Schedules<V::Single, ROUND_KEYS>,
    /// Those of `KU`. The few for a key's first cell are computed beside a stream, when nothing else
    /// multiplies: that cell's own in decryption, and in encryption the one that gave the key.
    powers: Powers<V::Single>,
    /// `KU`.
    tweak_hash_key: V::Single,
    /// `KP`, as [`prepare`] leaves it.
    counter_hash_key: [V::Single; 2],
    /// The last cell's [`stream::start`].
    stream_start: V::Single,
    /// The key in use, or its successor once the key has served its first cell.
    successor: KeyBlocks<V::Single>,
    /// How many cells the key has served, counted up to two.
    uses: u8,
}

impl<V: Vector, const ROUND_KEYS: usize, const DECRYPT: bool> Uiv
    for Kernel<V, ROUND_KEYS, DECRYPT>
{
    fn apply(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let cpu = self.cpu;
        if self.uses == 0 {
            self.uses = 1;
            return V::enter(
                cpu,
                #[inline(always)]
                move || match DECRYPT {
                    true => self.decrypt::<FEW>(tweak, left, right),
                    false => self.encrypt_first(tweak, left, right),
                },
            );
        }
        if self.uses == 1 {
            self.compute_all_powers();
        }
        V::enter(
            cpu,
            #[inline(always)]
            move || match DECRYPT {
                true => self.decrypt::<ALL>(tweak, left, right),
                false => self.encrypt(tweak, left, right),
            },
        );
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
        V::enter(
            self.cpu,
            #[inline(always)]
            move || self.encrypt_many(previous_tag, stop_at, cells),
        )
    }

    fn update(&mut self, nonce: &mut Block) {
        debug_assert!(self.uses > 0, "the successor comes from a cell's stream");
        V::enter(
            self.cpu,
            #[inline(always)]
            move || {
                if self.uses == 2 {
                    self.powers.clear(self.cpu, FEW..ALL);
                    self.successor_batch(|_| {})
                        .take_successor(&mut self.successor, Self::SUCCESSOR_BLOCKS);
                    self.prepare_powers(self.successor[Self::KU]);
                }
                if DECRYPT {
                    self.powers.clear(self.cpu, 0..FEW);
                }
                self.successor[Self::SUCCESSOR_BLOCKS - 1].store(nonce);
                self.take_successor();
            },
        );
    }

    fn export(&self, key: &mut Key) -> bool {
        V::enter(
            self.cpu,
            #[inline(always)]
            move || {
                let [lows, highs] = self.counter_hash_key;
                self.schedules.export(self.tweak_hash_key, lows.transpose(highs)[1], key);
            },
        );
        self.wipe_traces();
        true
    }

    fn wipe_traces(&self) {
        V::wipe(self.cpu);
        if cfg!(debug_assertions) {
            zeroize_stack::<DEBUG_STACK_LEN>();
        }
    }
}

impl<V: Vector, const ROUND_KEYS: usize, const DECRYPT: bool> Drop
    for Kernel<V, ROUND_KEYS, DECRYPT>
{
    fn drop(&mut self) {
        self.zeroize();
    }
}

impl<V: Vector, const ROUND_KEYS: usize, const DECRYPT: bool> Kernel<V, ROUND_KEYS, DECRYPT> {
    const KU: usize = Schedules::<V::Single, ROUND_KEYS>::KU;
    const KP: usize = Schedules::<V::Single, ROUND_KEYS>::KP;
    const SUCCESSOR_BLOCKS: usize = Schedules::<V::Single, ROUND_KEYS>::NONCE + 1;

    /// The vectors of the stream that cover the right part, and those that reach the successor's end.
    const RIGHT_VECTORS: usize = RIGHT_BLOCKS.div_ceil(V::LANES);
    const ALL_VECTORS: usize = (RIGHT_BLOCKS + Self::SUCCESSOR_BLOCKS).div_ceil(V::LANES);
    const BATCHES: usize = Self::RIGHT_VECTORS.div_ceil(BATCH);

    fn boxed(cpu: Cpu<V>, key: &[u8]) -> Box<dyn Uiv> {
        let zero = cpu.single().constant(0);
        let mut this = Box::new(Self {
            cpu,
            counters: &COUNTERS,
            schedules: Schedules::filled(zero),
            powers: Powers::filled(zero),
            tweak_hash_key: zero,
            counter_hash_key: [zero; 2],
            stream_start: zero,
            successor: [zero; _],
            uses: 0,
        });
        V::enter(
            cpu,
            #[inline(always)]
            || {
                for (block, bytes) in this.successor.iter_mut().zip(key.chunks_exact(BLOCK_LEN)) {
                    *block = cpu.single().load(bytes).pin();
                }
                this.prepare_powers(this.successor[Self::KU]);
                this.take_successor();
            },
        );
        this.wipe_traces();
        this
    }

    /// Computes the few powers that encryption expects to find.
    #[inline(always)]
    fn prepare_powers(&mut self, key: V::Single) {
        if !DECRYPT {
            let mut fresh = self.powers.start(self.cpu, key);
            self.powers.double(&mut fresh, 2);
            self.powers.double(&mut fresh, 4);
        }
    }

    #[cold]
    fn compute_all_powers(&mut self) {
        self.uses = 2;
        V::enter(
            self.cpu,
            #[inline(always)]
            move || {
                self.prepare_powers(self.tweak_hash_key);
                self.powers.complete(self.cpu);
            },
        );
    }

    /// The part of the last cell's stream that holds the successor.
    #[inline(always)]
    fn successor_batch(&self, meanwhile: impl FnMut(usize)) -> Batch<V> {
        let vectors = RIGHT_BLOCKS / V::LANES..Self::ALL_VECTORS;
        Batch::new(
            &self.schedules,
            self.counters,
            self.cpu.spread(self.stream_start),
            vectors,
            meanwhile,
        )
    }

    /// Makes the successor the key in use.
    #[inline(always)]
    fn take_successor(&mut self) {
        self.uses = 0;
        self.stream_start = self.cpu.single().constant(0);
        self.tweak_hash_key = self.successor[Self::KU];
        self.counter_hash_key = prepare(self.successor[Self::KP]);
        // Decryption needs the round keys at once, and encryption only after its hash.
        match DECRYPT {
            true => self.schedules.expand(&self.successor),
            false => self.schedules.reset(self.cpu, &self.successor),
        }
    }

    #[inline(always)]
    fn hash<const POWERS: usize>(&self, tweak: Tweak<'_>) -> Hash<V, POWERS> {
        Hash::new(self.cpu, self.cpu.single().load(tweak.previous_tag), tweak.command)
    }

    #[inline(always)]
    fn take_steps<const POWERS: usize>(
        &self,
        hash: &mut Hash<V, POWERS>,
        right: &Right,
        steps: Range<usize>,
    ) {
        unrolled!(step in 0..Hash::<V, POWERS>::STEPS => if steps.contains(&step) {
            hash.step(&self.powers, right, step);
        });
    }

    /// The enciphered left part, in every lane.
    #[inline(always)]
    fn encrypt_left<const POWERS: usize>(&self, hash: Hash<V, POWERS>, left: &Block) -> V {
        self.schedules.encrypt_left(
            load_block(self.cpu, left),
            #[inline(always)]
            |addend| hash.finish(addend),
        )
    }

    #[inline(always)]
    fn start_stream(&self, left: V) -> V {
        let [lows, highs] = self.counter_hash_key;
        let hash = multiply_prepared(left, [self.cpu.spread(lows), self.cpu.spread(highs)]);
        stream::start(hash, self.cpu.spread(self.schedules.stream(0)))
    }

    /// Enciphers the left part, and returns the start of its stream.
    #[inline(always)]
    fn encrypt_to_stream<const POWERS: usize>(&self, hash: Hash<V, POWERS>, left: &mut Block) -> V {
        let output = self.encrypt_left(hash, left);
        let start = self.start_stream(output);
        output.lane(0).store(left);
        start
    }

    /// The vectors in one of the right part's batches.
    #[inline(always)]
    fn vectors(index: usize) -> Range<usize> {
        index * BATCH..Self::RIGHT_VECTORS.min((index + 1) * BATCH)
    }

    #[inline(always)]
    fn batch(&self, start: V, index: usize, meanwhile: impl FnMut(usize)) -> Batch<V> {
        Batch::new(&self.schedules, self.counters, start, Self::vectors(index), meanwhile)
    }

    /// Each batch asks for the `start`, which then need not stay in a register. `meanwhile` is
    /// called with the batch's index and the round.
    #[inline(always)]
    fn add_stream(
        &self,
        start: impl Fn() -> V,
        right: &mut Right,
        mut meanwhile: impl FnMut(usize, usize),
    ) {
        // The compiler keeps a copy in registers, and would load the original for each batch.
        let keys = if V::MANY_REGISTERS { &Schedules(self.schedules.0) } else { &self.schedules };
        unrolled!(index in 0..Self::BATCHES => Batch::new(
            keys,
            self.counters,
            start(),
            Self::vectors(index),
            #[inline(always)]
            |round| meanwhile(index, round),
        )
        .add_to(right));
    }

    #[inline(always)]
    fn encrypt(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let mut hash = self.hash::<ALL>(tweak);
        self.take_steps(&mut hash, right, 0..ALL);
        let start = self.encrypt_to_stream(hash, left);
        self.stream_start = start.lane(0);
        self.add_stream(|| start, right, |_, _| {});
    }

    /// The round keys are computed beside the hash, which needs none.
    ///
    /// The next cell will begin with the successor's hash. So the stream is taken from its end, and
    /// the successor's powers are computed beside the rest of it.
    #[inline(always)]
    fn encrypt_first(&mut self, tweak: Tweak<'_>, left: &mut Block, right: &mut Right) {
        let mut hash = self.hash::<FEW>(tweak);
        let mut expansion = Expansion::new(&mut self.schedules, &self.successor);
        unrolled!(step in 0..Hash::<V, FEW>::STEPS => {
            expansion.step(&mut self.schedules, step);
            hash.step(&self.powers, right, step);
        });
        let start = self.encrypt_to_stream(hash, left);
        let Self { cpu, counters, schedules, powers, successor, .. } = self;
        let last = (Self::BATCHES - 1) * (BATCH + 1);
        let batch = Batch::new(schedules, counters, start, last..Self::ALL_VECTORS, |_| {});
        batch.take_successor(successor, Self::SUCCESSOR_BLOCKS);
        let mut fresh = powers.start(*cpu, successor[Self::KU]);
        batch.add_to(right);
        unrolled!(index in 0..Self::BATCHES - 1 => Batch::new(
            schedules, counters,
            start,
            index * (BATCH + 1)..(index + 1) * (BATCH + 1),
            #[inline(always)]
            |round| match (index, round) {
                (0, 1) => powers.double(&mut fresh, 2),
                (0, 6) => powers.double(&mut fresh, 4),
                _ => {}
            },
        )
        .add_to(right));
    }

    /// A cell's stream has to wait for its left part. So it is put off, and goes beside the hash of
    /// the cell after the next.
    #[inline(always)]
    fn encrypt_many(
        &self,
        previous_tag: &mut Block,
        stop_at: Option<&Block>,
        cells: &mut [(u8, &mut Cell)],
    ) -> usize {
        let cpu = self.cpu.single();
        let mut waiting: [Option<&mut Right>; 2] = [None, None];
        let mut starts = [[0; BLOCK_LEN]; 2];
        let mut done = 0;
        for (command, cell) in cells {
            // Otherwise the compiler would hoist the keys out of the loop, and onto the stack.
            let (this, starts) = black_box((self, &mut starts));
            let (left, right) = split(cell);
            let mut hash = this.hash::<ALL>(Tweak { previous_tag, command: *command });
            match waiting[done % 2].take() {
                Some(earlier) => this.add_stream(
                    #[inline(always)]
                    || load_block(self.cpu, &starts[done % 2]),
                    earlier,
                    #[inline(always)]
                    |index, round| {
                        if round < BATCH {
                            hash.step(&this.powers, right, index * BATCH + round);
                        }
                    },
                ),
                None => black_box(this).take_steps(&mut hash, right, 0..ALL),
            }
            let output = this.encrypt_left(hash, left);
            if let Some(nonce) = stop_at
                && (output.lane(0) ^ cpu.load(nonce)).is_zero()
            {
                break;
            }
            output.lane(0).store(left);
            output.lane(0).store(previous_tag);
            this.start_stream(output).lane(0).store(&mut starts[done % 2]);
            waiting[done % 2] = Some(right);
            done += 1;
        }
        for slot in [done % 2, (done + 1) % 2] {
            if let Some(right) = waiting[slot].take() {
                let start = load_block(self.cpu, &starts[slot]);
                self.add_stream(|| start, right, |_, _| {});
            }
        }
        done
    }

    /// The hash reads what the stream has written, and so follows one batch behind it.
    #[inline(always)]
    fn decrypt<const POWERS: usize>(
        &mut self,
        tweak: Tweak<'_>,
        left: &mut Block,
        right: &mut Right,
    ) {
        /// The rounds for which the hash waits, since a load that spans two recent stores would.
        const LAG: usize = 6;
        let start = self.start_stream(load_block(self.cpu, left));
        self.stream_start = start.lane(0);
        let mut hash = self.hash::<POWERS>(tweak);
        let mut fresh = None;
        let Self { cpu, counters, schedules, powers, tweak_hash_key, .. } = self;
        Batch::new(
            schedules,
            counters,
            start,
            0..BATCH,
            #[inline(always)]
            |round| match (round, &mut fresh) {
                (0, _) if POWERS == FEW => fresh = Some(powers.start(*cpu, *tweak_hash_key)),
                (3, Some(fresh)) => powers.double(fresh, 2),
                (8, Some(fresh)) => powers.double(fresh, 4),
                _ => {}
            },
        )
        .add_to(right);
        unrolled!(index in 0..Self::BATCHES - 1 => self
            .batch(
                self.cpu.spread(self.stream_start),
                index + 1,
                #[inline(always)]
                |round| if let Some(step) = (index * BATCH + round).checked_sub(LAG)
                    && round < BATCH
                {
                    hash.step(&self.powers, right, step);
                },
            )
            .add_to(right));
        let mut next_step = (Self::BATCHES - 1) * BATCH - LAG;
        if POWERS == FEW {
            self.successor_batch(
                #[inline(always)]
                |round| {
                    if round < BATCH {
                        hash.step(&self.powers, right, next_step + round);
                    }
                },
            )
            .take_successor(&mut self.successor, Self::SUCCESSOR_BLOCKS);
            next_step += BATCH;
        }
        self.take_steps(&mut hash, right, next_step..ALL);
        let mask = hash.finish(self.cpu.constant(0)).total().lane(0);
        self.schedules.decrypt_left(self.cpu.single().load(left), mask).store(left);
    }
}
