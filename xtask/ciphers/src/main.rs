//! The program whose instructions `cargo xtask bench arm` counts, under an emulator.
//!
//! The emulator prints its count whenever this program yields, which it does before and after each
//! piece of work. This program then prints whose work that was, its name, and how many times it was
//! done. All inputs are fixed, so every run gives the same counts.

use std::hint::black_box;
use std::process::ExitCode;
use std::thread::yield_now as mark;

use equix::{EquiXBuilder, RuntimeOption, SolverMemory};
use tearless_cgo::{CELL_LEN, KeySize};
use tearless_ciphers::hop::{self, CALL_CELLS, Hop, KeyStream};
use tearless_ciphers::role::ROLES;
use tearless_equix::{Solution, Solver, verify_on};

const CELLS: usize = 4 * CALL_CELLS;
const CHALLENGES: u8 = 8;

/// As long as the challenges of tor's onion services.
type Challenge = [u8; 100];
type Proof = (Challenge, [u8; 16]);

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some("cgo") => cgo(true),
        Some("cgo-without-aes") => cgo(false),
        Some("equix") => equix(),
        _ => {
            eprintln!("run this through `cargo xtask bench arm`");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

/// Each side chooses its own code for the CPU, as it does in a daemon.
fn cgo(has_aes: bool) {
    let path = tearless_cgo::CodePath::available().next().expect("there is a portable path");
    assert_eq!(aes::hardware_accelerated(), has_aes, "Arti's AES is not the one to measure");
    assert_eq!(path.name() != "portable", has_aes, "our path is {}", path.name());
    let keys: KeyStream = std::array::from_fn(|i| i as u8);
    every_role("ours", || hop::our_cgo(path, KeySize::Aes128, &keys));
    every_role("peer", || hop::arti_cgo_128(&keys));
}

fn every_role<H: Hop>(side: &str, hop: impl Fn() -> H) {
    for (name, role) in ROLES {
        let mut cells = Vec::from_iter((0..CELLS).map(|i| Box::new([i as u8; CELL_LEN]).into()));
        role.play(&mut hop(), &mut cells, mark);
        println!("{side} {name} {CELLS}");
    }
}

fn equix() {
    let challenges = Vec::from_iter((0..CHALLENGES).map(|byte| [byte; size_of::<Challenge>()]));

    let mut solver = Solver::new();
    let mut proofs = Vec::new();
    mark();
    for &challenge in &challenges {
        proofs.extend(solver.solve(&challenge).iter().map(|it| (challenge, it.to_bytes())));
    }
    mark();
    println!("ours solve {}", proofs.len());

    let mut builder = EquiXBuilder::new();
    builder.runtime(RuntimeOption::CompileOnly);
    let mut memory = SolverMemory::new();
    let mut solutions = 0;
    mark();
    for challenge in &challenges {
        let puzzle = builder.build(challenge).expect("Arti compiles each of these challenges");
        solutions += puzzle.solve_with_memory(&mut memory).len();
    }
    mark();
    println!("peer solve {solutions}");

    let path = tearless_equix::CodePath::available().next().expect("there is a portable path");
    check("ours", &proofs, |(challenge, bytes)| {
        verify_on(path, challenge, &Solution::from_bytes(*bytes)).is_ok()
    });
    for runtime in [RuntimeOption::InterpretOnly, RuntimeOption::CompileOnly] {
        builder.runtime(runtime);
        check("peer", &proofs, |(challenge, bytes)| builder.verify_bytes(challenge, bytes).is_ok());
    }
}

fn check(side: &str, valid: &[Proof], accepts: impl Fn(&Proof) -> bool) {
    // One challenge's solution is well ordered, but wrong, for another.
    let invalid = Vec::from_iter(valid.iter().map(|(it, bytes)| (it.map(|byte| !byte), *bytes)));
    for (name, proofs, verdict) in [("verify", valid, true), ("reject", &invalid, false)] {
        mark();
        proofs.iter().for_each(|proof| assert_eq!(accepts(black_box(proof)), verdict));
        mark();
        println!("{side} {name} {}", proofs.len());
    }
}
