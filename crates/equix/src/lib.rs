//! Equi-X and HashX, tevador's client puzzle and its hash, as Tor's onion services use them.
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

mod code_path;
mod hashx;
#[cfg(test)]
mod known_answers;
mod solution;
mod solver;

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
