//! Our HashX and Equi-X must agree with Arti's on seeded random challenges, on every code path.

use equix::{EquiXBuilder, SolverMemory};
use hashx::{HashXBuilder, RuntimeOption};
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tearless_equix::{CodePath, Error, HashX, Solution, Solver, verify_on};

/// Half are as long as an onion service's, and the rest fill up to three BLAKE2b blocks.
fn challenge(rng: &mut StdRng) -> Vec<u8> {
    let mut challenge = vec![0; if rng.random() { 100 } else { rng.random_range(4..300) }];
    rng.fill_bytes(&mut challenge);
    challenge
}

fn bytes(indices: [u16; 8]) -> [u8; 16] {
    std::array::from_fn(|i| indices[i / 2].to_le_bytes()[i % 2])
}

/// Returns our verdict, after checking it against Arti's.
fn verdict(path: CodePath, challenge: &[u8], solution: [u8; 16]) -> Result<(), Error> {
    let ours = verify_on(path, challenge, &Solution::from_bytes(solution));
    let mut builder = EquiXBuilder::new();
    let theirs = builder.runtime(RuntimeOption::InterpretOnly).verify_bytes(challenge, &solution);
    let agree = matches!(
        (ours, &theirs),
        (Ok(()), Ok(()))
            | (Err(Error::Order), Err(equix::Error::Order))
            | (Err(Error::Challenge), Err(equix::Error::Hash(_)))
            | (Err(Error::PartialSum | Error::FinalSum), Err(equix::Error::HashSum))
    );
    assert!(agree, "{ours:?} and {theirs:?} on {path:?} for {challenge:02x?}, {solution:02x?}");
    ours
}

/// The paths take the challenges in turn. Returns how many of those HashX refused.
fn compare_hashes_and_verdicts(challenges: usize) -> usize {
    let mut rng = StdRng::seed_from_u64(1);
    let paths: Vec<_> = CodePath::available().collect();
    let mut builder = HashXBuilder::new();
    builder.runtime(RuntimeOption::InterpretOnly);
    let mut refused = 0;
    for &path in paths.iter().cycle().take(challenges) {
        let challenge = challenge(&mut rng);
        let inputs = [rng.random::<u16>().into(), rng.random()];
        let ours = HashX::on(path, &challenge).ok().map(|ours| inputs.map(|x| ours.hash(x)));
        let theirs = builder.build(&challenge).ok();
        let theirs = theirs.map(|theirs| inputs.map(|x| theirs.hash_to_bytes(x)));
        assert_eq!(ours, theirs, "on {path:?} for {challenge:02x?}");
        refused += usize::from(ours.is_none());

        let mut indices: [u16; 8] = rng.random();
        indices.sort_unstable();
        assert_ne!(verdict(path, &challenge, bytes(indices)), Err(Error::Order));
        // Few distinct values, so that the rules of order meet ties.
        let _ = verdict(path, &challenge, bytes(indices.map(|_| indices[rng.random_range(0..3)])));
    }
    refused
}

/// Returns how many solutions we found, how many Arti found, and how many of Arti's we missed.
fn compare_solutions(challenges: usize) -> [usize; 3] {
    let mut rng = StdRng::seed_from_u64(2);
    let mut solvers: Vec<_> = CodePath::available().map(|path| (path, Solver::on(path))).collect();
    let mut memory = SolverMemory::new();
    let [mut our_count, mut their_count, mut missed] = [0; 3];
    for turn in (0..solvers.len()).cycle().take(challenges) {
        let (path, solver) = &mut solvers[turn];
        let challenge = challenge(&mut rng);
        let ours: Vec<_> = solver.solve(&challenge).iter().map(Solution::to_bytes).collect();
        for mut solution in ours.iter().copied() {
            assert_eq!(verdict(*path, &challenge, solution), Ok(()));
            solution[rng.random_range(0..16)] ^= 1 << rng.random_range(0..8);
            assert!(verdict(*path, &challenge, solution).is_err());
        }
        our_count += ours.len();

        let Ok(puzzle) = equix::EquiX::new(&challenge) else { continue };
        for solution in puzzle.solve_with_memory(&mut memory) {
            assert_eq!(verdict(*path, &challenge, solution.to_bytes()), Ok(()));
            their_count += 1;
            missed += usize::from(!ours.contains(&solution.to_bytes()));
        }
    }
    [our_count, their_count, missed]
}

#[test]
fn hashes_and_verdicts_agree() {
    compare_hashes_and_verdicts(4_000);
}

#[test]
fn we_find_the_solutions_that_arti_finds_and_each_accepts_the_others() {
    let [_, theirs, missed] = compare_solutions(40);
    assert!(theirs > 40);
    assert_eq!(missed, 0);
}

#[test]
#[ignore = "takes minutes"]
fn a_million_challenges_agree() {
    let refused = compare_hashes_and_verdicts(1_000_000);
    println!("both refused {refused} challenges");
    assert!(refused > 0);
}

#[test]
#[ignore = "takes a minute"]
fn thousands_of_solves_agree() {
    let [ours, theirs, missed] = compare_solutions(3_000);
    println!("we found {ours} solutions, and missed {missed} of Arti's {theirs}");
    // The two solvers drop different entries from the lists of a function that collides heavily.
    assert!(missed * 1_000 < theirs);
}
