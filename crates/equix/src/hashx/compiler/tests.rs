//! Compiled code against the interpreter, and the solver on systems that restrict such code.

use crate::CodePath;
use crate::hashx::program::Opcode;
use crate::hashx::{HashX, Lanes};

fn portable() -> CodePath {
    CodePath::available().last().unwrap()
}

/// The hashes of the first 1,024 inputs, and whether compiled code made them.
fn hashes(path: CodePath, seed: u32, mut compile: bool) -> (Vec<Lanes>, bool) {
    let mut hashes = vec![Lanes::default(); 128];
    HashX::on(path, &seed.to_le_bytes()).unwrap().hash_positions(&mut hashes, &mut compile);
    (hashes, compile)
}

#[test]
fn every_path_agrees_with_the_portable_one_compiled_and_interpreted() {
    for seed in 0..200 {
        let (expected, _) = hashes(portable(), seed, false);
        for path in CodePath::available() {
            for compile in [false, true] {
                let (hashes, compiled) = hashes(path, seed, compile);
                assert_eq!(compiled, compile && path != portable());
                assert!(hashes == expected, "seed {seed} on {path:?}, compiled: {compiled}");
            }
        }
    }
}

#[test]
fn a_program_with_the_most_constants_that_its_shape_allows_compiles() {
    for path in CodePath::available() {
        let mut function = HashX::on(path, b"").unwrap();
        let instructions = function.program.iter_mut().flat_map(|it| &mut it.instructions);
        for (number, instruction) in (1u32..).zip(instructions) {
            use Opcode::{Multiply, SignedHigh, UnsignedHigh};
            if ![Multiply, SignedHigh, UnsignedHigh].contains(&instruction.opcode) {
                instruction.opcode = Opcode::AddConstant;
                instruction.constant = number.wrapping_mul(0x9E37_79B9);
            }
        }
        let [interpreted, compiled] = [false, true].map(|mut compile| {
            let mut hashes = vec![Lanes::default(); 128];
            function.hash_positions(&mut hashes, &mut compile);
            hashes
        });
        assert!(interpreted == compiled, "on {path:?}");
    }
}

#[cfg(target_os = "linux")]
mod restricted {
    use libc::{PROT_EXEC, PROT_WRITE};

    use super::*;
    use crate::{Solver, verify};

    /// Runs `work` on a thread to which the kernel refuses memory with all of `protection`.
    #[cfg(target_arch = "x86_64")]
    fn refusing<T: Send>(protection: i32, work: impl FnOnce() -> T + Send) -> T {
        use seccompiler::{
            BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
            SeccompFilter, SeccompRule, TargetArch,
        };

        let bits = protection as u64;
        let width = SeccompCmpArgLen::Dword;
        let condition = SeccompCondition::new(2, width, SeccompCmpOp::MaskedEq(bits), bits);
        let rule = SeccompRule::new(vec![condition.unwrap()]).unwrap();
        let rules = [libc::SYS_mmap, libc::SYS_mprotect].map(|call| (call, vec![rule.clone()]));
        let allow = SeccompAction::Allow;
        let refuse = SeccompAction::Errno(libc::EACCES as u32);
        let filter = SeccompFilter::new(rules.into(), allow, refuse, TargetArch::x86_64).unwrap();
        let filter = BpfProgram::try_from(filter).unwrap();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                seccompiler::apply_filter(&filter).unwrap();
                work()
            });
            thread.join().unwrap()
        })
    }

    /// The same, but `qemu-user` has no seccomp, so this takes the place of the C library's
    /// `mprotect` and refuses in the kernel's stead.
    #[cfg(target_arch = "aarch64")]
    fn refusing<T>(protection: i32, work: impl FnOnce() -> T) -> T {
        thread_local!(static REFUSED: std::cell::Cell<Option<i32>> = const { std::cell::Cell::new(None) });

        #[unsafe(no_mangle)]
        unsafe extern "C" fn mprotect(start: *mut libc::c_void, len: usize, wanted: i32) -> i32 {
            if REFUSED.get().is_some_and(|refused| wanted & refused == refused) {
                return -1;
            }
            // SAFETY: this is the call that the caller asked for.
            unsafe { libc::syscall(libc::SYS_mprotect, start, len, wanted) as i32 }
        }

        REFUSED.set(Some(protection));
        let outcome = work();
        REFUSED.set(None);
        outcome
    }

    #[test]
    fn compiling_needs_no_memory_that_is_both_writable_and_executable() {
        let outcome = refusing(PROT_WRITE | PROT_EXEC, || hashes(CodePath::fastest(), 0, true));
        assert!(outcome == (hashes(portable(), 0, false).0, true));
    }

    #[test]
    fn without_executable_memory_the_interpreter_finds_the_same_solutions() {
        let (compiled, solutions) = refusing(PROT_EXEC, || {
            (hashes(CodePath::fastest(), 0, true).1, Solver::new().solve(b"").to_vec())
        });
        assert!(!compiled);
        assert_eq!(solutions, Solver::new().solve(b""));
        assert_eq!(verify(b"", &solutions[0]), Ok(()));
    }
}
