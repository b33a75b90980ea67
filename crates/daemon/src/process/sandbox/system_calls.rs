//! The system calls that a confined process may make
//! (<https://docs.kernel.org/userspace-api/seccomp_filter.html>).
//!
//! Any other fails with `ENOSYS`, as on an older kernel. The C library then falls back on a call that
//! is allowed, and no visitor can take a service down by steering it into a rare one.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// Memory, time, signals and the process's own ids.
#[rustfmt::skip]
const BASICS: &[c_long] = &[
    SYS_brk, SYS_madvise, SYS_mremap, SYS_munmap, SYS_getrandom, SYS_futex, SYS_sched_yield,
    SYS_clock_getres, SYS_clock_gettime, SYS_clock_nanosleep, SYS_gettimeofday, SYS_nanosleep,
    SYS_restart_syscall, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack,
    SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getpid, SYS_gettid, SYS_getuid, SYS_sysinfo, SYS_uname,
    SYS_exit, SYS_exit_group,
];
/// Landlock decides which paths these may open or change.
#[rustfmt::skip]
const FILES: &[c_long] = &[
    SYS_openat, SYS_mkdirat, SYS_renameat2, SYS_unlinkat, SYS_faccessat, SYS_faccessat2,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_readlinkat, SYS_getcwd, SYS_getdents64, SYS_close,
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_flock,
    SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_statfs, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg,
];
#[rustfmt::skip]
const THREADS_AND_SOCKETS: &[c_long] = &[
    SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity, SYS_getpriority, SYS_dup3, SYS_pipe2,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_eventfd2, SYS_ppoll,
    SYS_accept4, SYS_bind, SYS_connect, SYS_listen, SYS_shutdown, SYS_sendmmsg, SYS_sendto,
    SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_setsockopt,
];
/// The older forms of the calls above.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const OLDER_FORMS: &[c_long] = &[
    SYS_open, SYS_mkdir, SYS_rename, SYS_rmdir, SYS_unlink, SYS_access, SYS_lstat, SYS_stat,
    SYS_readlink, SYS_renameat, SYS_dup2, SYS_epoll_wait, SYS_poll, SYS_time,
];
/// Only `renameat`, which the `libc` crate does not name here.
#[cfg(target_arch = "aarch64")]
const OLDER_FORMS: &[c_long] = &[38];

const NAMESPACES: c_int = CLONE_NEWCGROUP
    | CLONE_NEWIPC
    | CLONE_NEWNET
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWUSER
    | CLONE_NEWUTS;
/// The bits of a socket's type that are no flags.
const SOCKET_KIND: c_int = 0xf;

/// Which of the two processes is confined.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Daemon { compiles_puzzles: bool },
    Deputy,
}

/// A test of the argument at an index.
#[derive(Clone, Copy)]
enum Argument {
    Is(u8, c_int),
    /// Of the bits in the first number, just those in the second are set.
    Masked(u8, c_int, c_int),
    Null(u8),
}
use Argument::{Is, Masked, Null};

/// Confines every thread of this process.
pub(super) fn restrict(role: Role) -> anyhow::Result<()> {
    let mut plain = [BASICS, FILES, OLDER_FORMS].concat();
    let mut limited = limited_for_both();
    if let Role::Daemon { compiles_puzzles } = role {
        plain.extend(THREADS_AND_SOCKETS);
        limited.extend(limited_for_daemon(compiles_puzzles));
    }
    let mut rules: BTreeMap<_, _> = plain.into_iter().map(|call| (call, Vec::new())).collect();
    for (call, arguments) in limited {
        let conditions = arguments.into_iter().map(condition).collect::<Result<_, _>>()?;
        rules.entry(call).or_default().push(SeccompRule::new(conditions)?);
    }
    let refusal = SeccompAction::Errno(ENOSYS as u32);
    let architecture = TargetArch::try_from(std::env::consts::ARCH)?;
    let filter = SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}

/// A call is allowed if its arguments pass all the tests of any one entry.
fn limited_for_both() -> Vec<(c_long, Vec<Argument>)> {
    let mut calls = vec![
        (SYS_mmap, vec![Masked(2, PROT_EXEC, 0)]),
        (SYS_mprotect, vec![Masked(2, PROT_EXEC, 0)]),
        // Landlock does not guard modes, and a set-user-id program would outlive the sandbox.
        (SYS_fchmod, vec![Masked(1, S_ISUID as c_int, 0)]),
        // This is how a process aborts.
        (SYS_tgkill, vec![Is(0, std::process::id() as c_int)]),
    ];
    // F_SETOWN would have the kernel send signals to others.
    let commands = [F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL];
    calls.extend(commands.map(|command| (SYS_fcntl, vec![Is(1, command)])));
    calls
}

fn limited_for_daemon(compiles_puzzles: bool) -> Vec<(c_long, Vec<Argument>)> {
    let mut calls = vec![
        // It may start threads, but no process. The flags of `clone3` are out of a filter's sight.
        (SYS_clone, vec![Masked(0, CLONE_THREAD | NAMESPACES, CLONE_THREAD)]),
        (SYS_prctl, vec![Is(0, PR_SET_NAME)]),
        (SYS_setpriority, vec![Is(0, PRIO_PROCESS as c_int), Is(1, 0)]),
        (SYS_prlimit64, vec![Is(0, 0), Null(2)]),
        // Signal 0 only asks whether the owning controller still runs.
        (SYS_kill, vec![Is(1, 0)]),
        (SYS_utimensat, vec![Null(1)]),
        (SYS_fchmodat, vec![Masked(2, S_ISUID as c_int, 0)]),
        #[cfg(target_arch = "x86_64")]
        (SYS_chmod, vec![Masked(1, S_ISUID as c_int, 0)]),
        // The resolver loads its modules when it is first used.
        (SYS_mmap, vec![Masked(2, PROT_WRITE, 0), Masked(3, MAP_ANONYMOUS, 0)]),
        (SYS_socketpair, vec![Is(0, AF_UNIX)]),
    ];
    if compiles_puzzles {
        calls.push((SYS_mprotect, vec![Masked(2, PROT_WRITE, 0)]));
    }
    // Another request could type into our terminal, or give away a network card's address.
    let requests = [FIOCLEX, FIONBIO, FIONREAD, TIOCOUTQ];
    calls.extend(requests.map(|request| (SYS_ioctl, vec![Is(1, request as c_int)])));
    for family in [AF_INET, AF_INET6, AF_UNIX] {
        for (kind, protocol) in [(SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, IPPROTO_UDP)] {
            let socket =
                |protocol| vec![Is(0, family), Masked(1, SOCKET_KIND, kind), Is(2, protocol)];
            calls.extend([(SYS_socket, socket(0)), (SYS_socket, socket(protocol))]);
        }
    }
    calls
}

fn condition(argument: Argument) -> Result<SeccompCondition, BackendError> {
    let bits = |number: c_int| u64::from(number as u32);
    match argument {
        Is(index, value) => SeccompCondition::new(index, Dword, SeccompCmpOp::Eq, bits(value)),
        Masked(index, mask, value) => {
            SeccompCondition::new(index, Dword, SeccompCmpOp::MaskedEq(bits(mask)), bits(value))
        }
        Null(index) => SeccompCondition::new(index, Qword, SeccompCmpOp::Eq, 0),
    }
}
