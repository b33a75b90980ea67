//! Keeps slow work away from the threads that carry circuits. Computations that strangers can cause
//! also run at a lower priority than those.

use std::thread;

/// How far a computation gives way to other threads. The numbers are nice values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Someone waits for it. Against a busy thread it gets a tenth of a core, so it cannot starve.
    Low = 10,
    /// Nobody waits for it.
    Lowest = 19,
}

/// Starts `work` at once on a thread of its own. The result is `None` if that panics, or if the
/// system has no thread to give. Dropping the future does not stop the work.
pub fn in_background<T: Send + 'static>(
    priority: Priority,
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Option<T>> {
    // A thread cannot raise its priority again, so the work gets a new one. One of tokio's blocking
    // threads waits for it, which keeps a paused clock from running ahead of the work.
    let runtime = tokio::runtime::Handle::current();
    let waiter = tokio::task::spawn_blocking(move || {
        let worker = thread::Builder::new().name("background".into()).spawn(move || {
            // On other systems the call would lower the whole process.
            if cfg!(target_os = "linux") {
                let _runs_as_it_is = rustix::process::nice(priority as i32);
            }
            let _same_clock = runtime.enter();
            work()
        });
        worker.ok()?.join().ok()
    });
    async { waiter.await.ok().flatten() }
}

/// Runs work that computes for long or waits for the disk, without holding up circuits.
pub fn off_reactor<T>(work: impl FnOnce() -> T) -> T {
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::process::getpriority_process;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_work_stands_back_and_virtual_time_waits_for_it() {
        let niceness = || getpriority_process(None).unwrap();
        let before = niceness();
        let slow = move || {
            thread::sleep(std::time::Duration::from_millis(20));
            niceness()
        };
        let second = std::time::Duration::from_secs(1);
        let inside = tokio::time::timeout(second, in_background(Priority::Low, slow)).await;
        assert_eq!(inside, Ok(Some((before + 10).min(19))));
        assert_eq!(tokio::task::spawn_blocking(niceness).await.unwrap(), before);
    }
}
