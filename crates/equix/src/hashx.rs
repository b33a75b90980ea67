//! HashX (<https://github.com/tevador/hashx>): a family of hash functions, each a random program
//! for a machine of eight registers.
//!
//! BLAKE2b turns the seed into two keys. One drives the program's generator. The other spreads an
//! input over the registers before the program runs, and folds them into the output after it.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod compiler;
mod generator;
mod interpreter;
#[cfg(target_arch = "aarch64")]
mod neon;
mod program;
mod sip;
mod stream;
#[cfg(test)]
mod tor_vectors;

use std::array;

use crate::{CodePath, Error};
use program::Program;
use sip::Key;

/// How many inputs are hashed side by side: those of one solution, or one 512-bit vector.
pub(crate) const LANES: usize = 8;
/// One value for each of those inputs.
pub(crate) type Lanes = [u64; LANES];

const REGISTERS: usize = 8;
/// How many groups of lanes go through one stage of hashing before any goes through the next.
const BATCH_GROUPS: usize = 16;

/// The machine's state, for every lane.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Registers([Lanes; REGISTERS]);

/// One function of the HashX family.
pub struct HashX {
    path: CodePath,
    key: Key,
    program: Program,
}

impl HashX {
    /// Makes the function that `seed` names, or fails with [`Error::Challenge`] if there is none.
    pub fn new(seed: &[u8]) -> Result<Self, Error> {
        Self::on(CodePath::fastest(), seed)
    }

    /// [`new`](Self::new) on a chosen path, for tests and benchmarks.
    pub fn on(path: CodePath, seed: &[u8]) -> Result<Self, Error> {
        let (generator_key, key) = keys(seed);
        let program = path.run(
            #[inline(always)]
            || {
                generator::generate(|first, blocks| {
                    stream::fill(path, &generator_key, first, blocks)
                })
            },
        );
        Ok(Self { path, key, program: program.ok_or(Error::Challenge)? })
    }

    /// The whole hash of `input`.
    pub fn hash(&self, input: u64) -> [u8; 32] {
        let registers = self.interpret(&[input; LANES]);
        let words = sip::output(&self.key, registers.0.map(|lanes| lanes[0]));
        array::from_fn(|i| words[i / 8].to_le_bytes()[i % 8])
    }

    /// The first 64 bits of each input's hash, which are all that Equi-X uses.
    pub(crate) fn hash_lanes(&self, inputs: &Lanes) -> Lanes {
        self.finish(&self.interpret(inputs))
    }

    /// Sets each of `hashes` to the first 64 bits of the hash of its position.
    ///
    /// It compiles the program if `may_compile`, which it clears if that fails: a system that
    /// refuses executable memory may log every request.
    pub(crate) fn hash_positions(&self, hashes: &mut [Lanes], may_compile: &mut bool) {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if *may_compile && let Some(code) = compiler::Code::new(self.path, &self.program) {
            return self.hash_positions_by(hashes, |batch| code.run(batch));
        }
        *may_compile = false;
        self.hash_positions_by(hashes, |batch| {
            batch.iter_mut().for_each(|registers| self.run_interpreter(registers));
        });
    }

    fn hash_positions_by(&self, hashes: &mut [Lanes], run_program: impl Fn(&mut [Registers])) {
        let mut batch = [Registers::default(); BATCH_GROUPS];
        for (number, hashes) in hashes.chunks_mut(BATCH_GROUPS).enumerate() {
            let first = (number * BATCH_GROUPS * LANES) as u64;
            for (group, registers) in batch.iter_mut().enumerate() {
                self.start(
                    &array::from_fn(|lane| first + (group * LANES + lane) as u64),
                    registers,
                );
            }
            run_program(&mut batch);
            for (hashes, registers) in hashes.iter_mut().zip(&batch) {
                *hashes = self.finish(registers);
            }
        }
    }

    fn interpret(&self, inputs: &Lanes) -> Registers {
        let mut registers = Registers::default();
        self.start(inputs, &mut registers);
        self.run_interpreter(&mut registers);
        registers
    }

    fn start(&self, inputs: &Lanes, registers: &mut Registers) {
        self.path.run(
            #[inline(always)]
            || spread(self.key, *inputs, registers),
        );
    }

    fn run_interpreter(&self, registers: &mut Registers) {
        #[cfg(target_arch = "aarch64")]
        if neon::run(self.path, &self.program, registers) {
            return;
        }
        self.path.run(
            #[inline(always)]
            || interpreter::run(&self.program, registers),
        );
    }

    fn finish(&self, registers: &Registers) -> Lanes {
        self.path.run(
            #[inline(always)]
            || fold(self.key, registers),
        )
    }
}

/// Sets each lane's registers from its input.
#[inline(always)]
fn spread(key: Key, inputs: Lanes, registers: &mut Registers) {
    for (lane, &input) in inputs.iter().enumerate() {
        for (register, value) in registers.0.iter_mut().zip(sip::registers(&key, input)) {
            register[lane] = value;
        }
    }
}

/// The first 64 bits of each lane's hash, from the registers with which the program ended.
#[inline(always)]
fn fold(key: Key, registers: &Registers) -> Lanes {
    let mut hashes = Lanes::default();
    for (lane, hash) in hashes.iter_mut().enumerate() {
        *hash = sip::output(&key, array::from_fn(|i| registers.0[i][lane]))[0];
    }
    hashes
}

/// Derives the generator's key and the evaluation key from a seed.
fn keys(seed: &[u8]) -> (Key, Key) {
    let digest = blake2b_simd::Params::new().salt(b"HashX v1").hash(seed);
    let (words, _) = digest.as_array().as_chunks();
    let key = |first: usize| array::from_fn(|i| u64::from_le_bytes(words[first + i]));
    (key(0), key(4))
}
