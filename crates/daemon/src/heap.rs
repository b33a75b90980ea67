//! Gives freed memory back to the system.
//!
//! glibc keeps up to eight heaps for each core, hands them to threads in turn, and by itself returns
//! only the end of one. Our workers change threads, so in time every heap would stay as large as the
//! worst flood or the last consensus made it. Other C libraries are left to themselves.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(30);

// SAFETY: Both take the allocator's locks, and accept any value.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mallopt(parameter: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
    safe fn malloc_trim(spare: usize) -> std::ffi::c_int;
}

/// Keeps to one heap for each worker. This must come before the threads start.
#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
pub(crate) fn share_among(workers: usize) {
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

/// Never returns.
pub(crate) async fn keep_trimmed() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    }
}
