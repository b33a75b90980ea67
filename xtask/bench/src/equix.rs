//! The cost of checking and of solving Equi-X, for our crate and Arti's.
//!
//! Short batches of every contender take turns, so that a busy machine slows all of them alike, and
//! the median batch is reported. None meets a challenge twice: a branch predictor that had learnt
//! its program would flatter the result.

use std::hint::black_box;

use equix::{EquiXBuilder, RuntimeOption, SolverMemory};
use rand::Rng;
use tearless_equix::{CodePath, Solution, Solver, verify_on};

use crate::report::{Report, Row, Samples};

const BATCHES: usize = 31;
const BATCH_CHECKS: usize = 32;
const BATCH_SOLVES: usize = 2;

/// As long as the challenges of tor's onion services.
type Challenge = [u8; 100];
type Proof = (Challenge, [u8; 16]);

/// Measures each of our code paths, and the `equix` crate both interpreted and compiled.
pub fn run() -> Report {
    let paths: Vec<_> = CodePath::available().collect();
    let mut ours: Vec<_> = paths.iter().map(|&path| Contender::ours(path)).collect();
    let mut peers = [RuntimeOption::InterpretOnly, RuntimeOption::TryCompile].map(Contender::peer);

    let mut solver = Solver::new();
    let valid: Vec<Vec<_>> = (0..BATCHES)
        .map(|_| (0..BATCH_CHECKS).map(|_| valid_proof(&mut solver)).collect())
        .collect();
    let spacing = BATCHES / (ours.len() + peers.len());
    for batch in 0..BATCHES {
        let unsolved = [(); BATCH_SOLVES].map(|()| challenge());
        for (turn, contender) in ours.iter_mut().chain(&mut peers).enumerate() {
            // Proofs take long to make, so the contenders share them, each in another round.
            contender.sample(&valid[(batch + turn * spacing) % BATCHES], &unsolved);
        }
    }

    let [interpreted, compiled] = peers.map(Contender::costs);
    let peer = Costs {
        verify: interpreted.verify.min(compiled.verify),
        reject: interpreted.reject.min(compiled.reject),
        solve: interpreted.solve.min(compiled.solve),
    };
    let mut rows = Vec::new();
    for (rank, (path, contender)) in paths.iter().zip(ours).enumerate() {
        let prefix = if rank == 0 { String::new() } else { format!("{}/", path.name()) };
        let ours = contender.costs();
        rows.extend([
            Row::new(format!("{prefix}verify"), ours.verify, peer.verify, "µs"),
            Row::new(format!("{prefix}reject"), ours.reject, peer.reject, "µs"),
            Row::new(format!("{prefix}solve"), ours.solve, peer.solve, "µs/solution"),
        ]);
    }
    let method = format!(
        "Equi-X, by tevador, is the puzzle in Tor's proof of work. Each figure is the thread's CPU \
         time, as the median of {BATCHES} interleaved samples of {BATCH_CHECKS} checks or \
         {BATCH_SOLVES} solves. Ours is the `{}` code path. Arti's `equix` runs in the same \
         program, interpreted or compiled, whichever is faster for the row. The number of \
         solutions varies by chance, which moves the time to find one by about a tenth.",
        paths[0].name()
    );
    Report { method, rows }
}

fn challenge() -> Challenge {
    let mut challenge = [0; _];
    rand::rng().fill_bytes(&mut challenge);
    challenge
}

fn valid_proof(solver: &mut Solver) -> Proof {
    loop {
        let challenge = challenge();
        if let Some(solution) = solver.solve(&challenge).first() {
            return (challenge, solution.to_bytes());
        }
    }
}

/// One implementation in one mode.
struct Contender {
    accepts: Box<dyn Fn(&Proof) -> bool>,
    count_solutions: Box<dyn FnMut(&Challenge) -> usize>,
    verifying: Samples,
    rejecting: Samples,
    solving: Samples,
    solutions: usize,
}

impl Contender {
    fn ours(path: CodePath) -> Self {
        let mut solver = Solver::on(path);
        Self::new(
            move |(challenge, bytes)| {
                verify_on(path, challenge, &Solution::from_bytes(*bytes)).is_ok()
            },
            move |challenge| solver.solve(challenge).len(),
        )
    }

    fn peer(runtime: RuntimeOption) -> Self {
        let mut verifier = EquiXBuilder::new();
        verifier.runtime(runtime);
        let mut solver = EquiXBuilder::new();
        solver.runtime(runtime);
        let mut memory = SolverMemory::new();
        Self::new(
            move |(challenge, bytes)| verifier.verify_bytes(challenge, bytes).is_ok(),
            move |challenge| {
                let puzzle = solver.build(challenge);
                puzzle.map_or(0, |puzzle| puzzle.solve_with_memory(&mut memory).len())
            },
        )
    }

    fn new(
        accepts: impl Fn(&Proof) -> bool + 'static,
        count_solutions: impl FnMut(&Challenge) -> usize + 'static,
    ) -> Self {
        let accepts = Box::new(accepts);
        let count_solutions = Box::new(count_solutions);
        Self {
            accepts,
            count_solutions,
            verifying: Samples::default(),
            rejecting: Samples::default(),
            solving: Samples::default(),
            solutions: 0,
        }
    }

    /// The assertions keep a row from measuring the wrong verdict.
    fn sample(&mut self, valid: &[Proof], unsolved: &[Challenge]) {
        // One challenge's solution is well ordered, but wrong, for another.
        let invalid: Vec<_> = valid.iter().map(|&(_, solution)| (challenge(), solution)).collect();
        // An untimed check warms the caches after the previous contender.
        black_box((self.accepts)(&(challenge(), valid[0].1)));
        time(&mut self.verifying, valid, |proof| assert!((self.accepts)(proof)));
        time(&mut self.rejecting, &invalid, |proof| assert!(!(self.accepts)(proof)));
        time(&mut self.solving, unsolved, |challenge| {
            self.solutions += (self.count_solutions)(challenge);
        });
    }

    fn costs(self) -> Costs {
        let solutions_per_challenge = self.solutions as f64 / (BATCHES * BATCH_SOLVES) as f64;
        Costs {
            verify: self.verifying.micros(),
            reject: self.rejecting.micros(),
            solve: self.solving.micros() / solutions_per_challenge,
        }
    }
}

/// In microseconds.
struct Costs {
    verify: f64,
    reject: f64,
    /// For each solution that is found.
    solve: f64,
}

fn time<T>(samples: &mut Samples, items: &[T], mut step: impl FnMut(&T)) {
    samples.time(items.len(), || items.iter().for_each(|item| step(black_box(item))));
}
