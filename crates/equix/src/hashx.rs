//! HashX: a family of hash functions, each a random program for a machine of eight registers.
//!
//! BLAKE2b turns the seed into two keys. One drives the program's generator. The other spreads an
//! input over the registers before the program runs, and folds them into the output after it.

mod generator;
mod interpreter;
#[cfg(test)]
mod known_answers;
mod program;
mod sip;
mod stream;

use crate::{CodePath, Error};
use program::Program;
use sip::Key;

/// How many inputs are hashed side by side: those of one solution, or one 512-bit vector.
pub(crate) const LANES: usize = 8;
/// One value for each of those inputs.
pub(crate) type Lanes = [u64; LANES];

const REGISTERS: usize = 8;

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

    pub(crate) fn on(path: CodePath, seed: &[u8]) -> Result<Self, Error> {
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
        std::array::from_fn(|i| words[i / 8].to_le_bytes()[i % 8])
    }

    /// The first 64 bits of each input's hash, which are all that Equi-X uses.
    pub(crate) fn hash_lanes(&self, inputs: &Lanes) -> Lanes {
        let registers = self.interpret(inputs);
        self.path.run(
            #[inline(always)]
            || self.finish(&registers),
        )
    }

    /// Sets each of `hashes` to the first 64 bits of the hash of its position.
    pub(crate) fn hash_positions(&self, hashes: &mut [Lanes]) {
        for (group, hashes) in hashes.iter_mut().enumerate() {
            *hashes = self.hash_lanes(&positions(group));
        }
    }

    fn interpret(&self, inputs: &Lanes) -> Registers {
        self.path.run(
            #[inline(always)]
            || {
                let mut registers = Registers::default();
                self.start(inputs, &mut registers);
                interpreter::run(&self.program, &mut registers);
                registers
            },
        )
    }

    #[inline(always)]
    fn start(&self, inputs: &Lanes, registers: &mut Registers) {
        for (lane, &input) in inputs.iter().enumerate() {
            for (register, value) in registers.0.iter_mut().zip(sip::registers(&self.key, input)) {
                register[lane] = value;
            }
        }
    }

    #[inline(always)]
    fn finish(&self, registers: &Registers) -> Lanes {
        let mut hashes = Lanes::default();
        for (lane, hash) in hashes.iter_mut().enumerate() {
            *hash = sip::output(&self.key, std::array::from_fn(|i| registers.0[i][lane]))[0];
        }
        hashes
    }
}

#[inline(always)]
fn positions(group: usize) -> Lanes {
    std::array::from_fn(|lane| (group * LANES + lane) as u64)
}

/// The generator's key and the evaluation key.
fn keys(seed: &[u8]) -> (Key, Key) {
    let digest = blake2b_simd::Params::new().salt(b"HashX v1").hash(seed);
    let (words, _) = digest.as_array().as_chunks();
    let key = |first: usize| std::array::from_fn(|i| u64::from_le_bytes(words[first + i]));
    (key(0), key(4))
}
