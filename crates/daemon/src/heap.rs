//! Gives freed memory back to the system.
//!
//! glibc keeps a heap for each thread, and by itself returns only the end of one. Our workers change
//! threads, so in time every heap would stay as large as the worst flood or the last consensus made it.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(30);

// SAFETY: This is its signature, and it has no preconditions.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn malloc_trim(spare: usize) -> std::ffi::c_int;
}

/// Never returns.
pub(crate) async fn keep_trimmed() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    }
}
