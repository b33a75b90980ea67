//! What verifying and solving take from the heap.

use allocation_counter::measure;
use tearless_equix::{CodePath, Error, Solution, Solver, verify, verify_on};

#[test]
fn verifying_allocates_nothing_whatever_the_verdict() {
    let valid = Solver::new().solve(b"")[0];
    let ordered = Solution::from_bytes([0; 16]);
    let misordered = Solution::from_bytes(u128::to_le_bytes(1));
    let heap = measure(|| {
        assert_eq!(verify(b"", &valid), Ok(()));
        for path in CodePath::available() {
            assert_eq!(verify_on(path, b"", &valid), Ok(()));
            assert_eq!(verify_on(path, &[7; 1000], &ordered), Err(Error::PartialSum));
            assert_eq!(verify_on(path, b"", &misordered), Err(Error::Order));
        }
        let refused = |n: u32| verify(&n.to_le_bytes(), &ordered) == Err(Error::Challenge);
        assert!((0..1_000_000).any(refused));
    });
    assert_eq!(heap.count_total, 0);
}

#[test]
fn a_solver_stays_under_two_mebibytes() {
    const STACK: usize = 96 << 10;
    // Not on the heap, but a copy of code that was.
    const CODE_PAGES: usize = 16 << 10;
    let solve = |path| {
        measure(|| {
            let mut solver = Solver::on(path);
            let solutions: usize = (0..8).map(|challenge| solver.solve(&[challenge]).len()).sum();
            assert!(solutions > 0);
        })
    };
    for path in CodePath::available() {
        let thread = std::thread::Builder::new().stack_size(STACK).spawn(move || solve(path));
        let heap = thread.unwrap().join().unwrap().bytes_max as usize;
        assert!(heap > 1 << 20, "the allocator saw only {heap} bytes");
        assert!(heap + STACK + CODE_PAGES <= 2 << 20, "{heap} bytes on {path:?}");
    }
}
