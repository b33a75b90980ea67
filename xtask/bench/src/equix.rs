//! The cost of checking and of solving Equi-X, for our crate and Arti's.
//!
//! Short batches of every contender take turns, so that a busy machine slows all of them alike, and
//! the median batch is reported. None meets a challenge twice: a branch predictor that had learnt
//! its program would flatter the result.

use std::hint::black_box;

use equix::{EquiXBuilder, RuntimeOption, SolverMemory};
use rand::Rng;
use tearless_equix::{CodePath, Solution, Solver, verify_on};

use crate::report::{Report, Row};
use crate::samples::cpu_micros;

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
            // Proofs are too dear to make for each contender, but can reach each at another time.
            contender.sample(&valid[(batch + turn * spacing) % BATCHES], &unsolved);
        }
    }

    let [interpreted, compiled] = peers.map(Contender::costs);
    let mut rows = Vec::new();
    for (rank, (path, contender)) in paths.iter().zip(ours).enumerate() {
        let prefix = if rank == 0 { String::new() } else { format!("{}/", path.name()) };
        let names = [("verify", "µs"), ("reject", "µs"), ("solve", "µs/solution")];
        for (i, ((name, unit), ours)) in names.into_iter().zip(contender.costs()).enumerate() {
            let peer = interpreted[i].min(compiled[i]);
            rows.push(Row { name: format!("{prefix}{name}"), ours, peer, unit });
        }
    }
    let method = format!(
        "Thread CPU time: the median of {BATCHES} interleaved batches of {BATCH_CHECKS} checks or \
         {BATCH_SOLVES} solves, each of a new challenge.\nUnless a row says otherwise: our {} \
         path. The peer is the equix crate, in its better mode for each row:\n\
         interpreted {interpreted:.1?}, compiled {compiled:.1?}.",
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
    /// Microseconds a challenge, batch by batch, to verify, to reject and to solve.
    samples: [Vec<f64>; 3],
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
        let [mut verifier, mut solver] = [EquiXBuilder::new(), EquiXBuilder::new()];
        verifier.runtime(runtime);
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
        Self { accepts, count_solutions, samples: Default::default(), solutions: 0 }
    }

    /// The assertions keep a row from measuring the wrong verdict.
    fn sample(&mut self, valid: &[Proof], unsolved: &[Challenge]) {
        // One challenge's solution is well ordered, but wrong, for another.
        let invalid: Vec<_> = valid.iter().map(|&(_, solution)| (challenge(), solution)).collect();
        // The contender before this one has had the caches.
        black_box((self.accepts)(&(challenge(), valid[0].1)));
        let [verify, reject, solve] = &mut self.samples;
        verify.push(time(valid, |proof| assert!((self.accepts)(proof))));
        reject.push(time(&invalid, |proof| assert!(!(self.accepts)(proof))));
        solve.push(time(unsolved, |challenge| self.solutions += (self.count_solutions)(challenge)));
    }

    fn costs(self) -> [f64; 3] {
        let [verify, reject, solve] = self.samples.map(|mut samples| {
            samples.sort_unstable_by(f64::total_cmp);
            samples[samples.len() / 2]
        });
        [verify, reject, solve * (BATCHES * BATCH_SOLVES) as f64 / self.solutions as f64]
    }
}

/// Microseconds of this thread's CPU time for each item.
fn time<T>(items: &[T], mut step: impl FnMut(&T)) -> f64 {
    cpu_micros(|| items.iter().for_each(|item| step(black_box(item)))).1 / items.len() as f64
}
