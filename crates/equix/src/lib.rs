//! Equi-X and HashX, tevador's client puzzle and its hash, as Tor's onion services use them
//! (<https://spec.torproject.org/hspow-spec/v1-equix.html>).
//!
//! A challenge seeds a [`HashX`] function. A [`Solution`] is eight 16-bit inputs whose hashes sum
//! to zero modulo 2^60. Finding one takes milliseconds and checking it microseconds. A challenge
//! has two solutions on average, and may have none.
//!
//! ```
//! use tearless_equix::{Solver, verify};
//!
//! let mut solver = Solver::new();
//! let solution = solver.solve(b"")[0];
//!
//! assert!(verify(b"", &solution).is_ok());
//! assert!(verify(b"another challenge", &solution).is_err());
//! ```
//!
//! This is an independent implementation, with the same hashes and verdicts as tor's. It does no
//! I/O, and is unaudited.
//!
//! # How it works
//!
//! Most of verifying is generating the hash function's program. HashX defines that by simulating a
//! CPU, but every accepted program has the same shape, so the generator follows a fixed schedule.
//! The interpreter then runs all eight inputs at once. [`verify`] allocates nothing and generates
//! no machine code.
//!
//! The [`Solver`] hashes all 65,536 inputs with a compiled program, and then matches sums in three
//! rounds. Its pages of code are never writable and executable at once. If the system refuses
//! executable memory, it interprets the program instead, and does not ask again.
//!
//! The fastest path that the CPU has is chosen at run time. [`CodePath::available`] lists them, and
//! [`verify_on`], [`Solver::on`] and [`HashX::on`] take one.
//!
//! | Path | Needs | The solver's program is |
//! |---|---|---|
//! | `avx512` | x86-64 with AVX-512 F, DQ and VL | Compiled to vector code, eight inputs at a time |
//! | `avx2` | x86-64 with AVX2, BMI1 and BMI2 | Compiled to scalar code, with vector code before and after it |
//! | `sse2` | x86-64 | Compiled to scalar code |
//! | `neon` | AArch64 Linux with NEON | Compiled to scalar code |
//! | `portable` | Nothing | Interpreted |

mod code_path;
mod hashx;
mod solution;
mod solver;
#[cfg(test)]
mod tor_vectors;

pub use code_path::CodePath;
pub use hashx::HashX;
pub use solution::{Solution, verify, verify_on};
pub use solver::Solver;

/// Why a solution is not valid. The checks run in this order, and the first to fail is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The indices are not in the one order allowed, which stops a solution from being reshuffled.
    #[error("the solution's indices are out of order")]
    Order,
    /// HashX makes no function of this challenge, as of about 1 in 28,000, so nothing solves it.
    #[error("HashX refuses the challenge")]
    Challenge,
    /// The hashes of two indices do not sum to 0 modulo 2^15, or those of four modulo 2^30.
    #[error("a partial sum of the solution's hashes is not zero")]
    PartialSum,
    /// The eight hashes do not sum to 0 modulo 2^60.
    #[error("the sum of the solution's hashes is not zero")]
    FinalSum,
}
