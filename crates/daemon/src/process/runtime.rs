//! The daemon's threads, and the heaps that they share.
//!
//! glibc keeps up to eight heaps for each core, hands them to threads in turn, and by itself returns
//! only the end of one. Our workers change threads, so in time every heap would stay as large as the
//! worst flood or the last consensus made it. Other C libraries are left to themselves.

use std::time::Duration;

use tearless_torrc::Config;
use tokio::runtime::{Builder, Runtime};

const TRIM_INTERVAL: Duration = Duration::from_secs(30);

// SAFETY: Both take the allocator's locks, and accept any value.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mallopt(parameter: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
    safe fn malloc_trim(spare: usize) -> std::ffi::c_int;
}

/// Starts the threads that `config` asks for. No other thread may have started yet.
pub(super) fn start(config: &Config) -> std::io::Result<Runtime> {
    let workers = workers(config);
    limit_heaps(workers);
    let runtime = Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    runtime.spawn(keep_heaps_trimmed());
    Ok(runtime)
}

/// `DisableAllSwap`. The limit is lifted first, since no allocation would succeed beyond it.
#[cfg(target_os = "linux")]
pub(super) fn lock_memory() -> std::io::Result<()> {
    use rustix::process::{Resource, Rlimit, setrlimit};

    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?;
    // SAFETY: The call takes no pointer, and changes the contents of no memory.
    #[allow(unsafe_code)]
    let status =
        unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT) };
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn lock_memory() -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

fn workers(config: &Config) -> usize {
    // A client's or a service's cells share a link or two, so further workers mostly pay for waking
    // each other. Its other cores check requests and solve puzzles.
    let cores_per_worker = match (&config.relay, config.options.worker_threads) {
        (None, None) => 2,
        _ => 1,
    };
    config.threads().div_ceil(cores_per_worker)
}

/// Keeps to one heap for each worker.
#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
fn limit_heaps(workers: usize) {
    #[cfg(target_env = "gnu")]
    {
        const M_TRIM_THRESHOLD: i32 = -1;
        const M_MMAP_THRESHOLD: i32 = -3;
        const M_ARENA_MAX: i32 = -8;
        mallopt(M_ARENA_MAX, workers.try_into().unwrap_or(i32::MAX));
        // Unless set, these two rise with the largest block ever freed, and `malloc_trim` does not
        // shorten any heap but the first.
        mallopt(M_MMAP_THRESHOLD, 1 << 20);
        mallopt(M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives freed memory back to the system. Never returns.
async fn keep_heaps_trimmed() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::running_config::RunningConfig;

    #[test]
    fn num_cpus_sets_the_worker_threads() {
        let torrc = tempfile::NamedTempFile::new().unwrap();
        let workers = |text: &str| {
            std::fs::write(torrc.path(), text).unwrap();
            workers(&RunningConfig::from_file(torrc.path()).get())
        };
        let cores = std::thread::available_parallelism().unwrap().get();
        assert_eq!(workers("NumCPUs 3"), 3);
        assert_eq!([workers(""), workers("NumCPUs 0")], [cores.div_ceil(2); 2]);
        let id = "a".repeat(40);
        let authority = format!("DirAuthority a orport=1 v3ident={id} 127.0.0.1:2 {id}");
        assert_eq!(workers(&format!("ORPort 127.0.0.1:9001\n{authority}")), cores);
    }
}
