//! Tasks without which the daemon would be half dead. If one ends or panics the daemon exits, so
//! that its supervisor notices.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};

use anyhow::anyhow;
use futures::FutureExt;
use tearless_host::{Task, lock};
use tokio::sync::Notify;

/// Starts vital tasks, and takes the order to exit from wherever it comes.
#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<Ending>);

#[derive(Default)]
struct Ending {
    has_come: Notify,
    failure: Mutex<Option<anyhow::Error>>,
}

/// Makes the daemon exit if it is dropped by a panic.
pub(crate) struct FailOnPanic<'a> {
    tasks: &'a Tasks,
    work: &'static str,
}

impl Tasks {
    /// Runs `work`, which should never end.
    pub(crate) fn keep(
        &self,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Task {
        let tasks = self.clone();
        let watched = async move {
            let verb = AssertUnwindSafe(work).catch_unwind().await.map_or("panicked", |()| "ended");
            tasks.fail(anyhow!("The {name} task {verb}. This is a bug; please report it."));
        };
        Task::spawn(watched)
    }

    /// Makes the daemon exit with success.
    pub(crate) fn finish(&self, reason: &str) {
        tracing::info!("{reason}; exiting cleanly.");
        self.0.has_come.notify_one();
    }

    /// Makes the daemon exit with `error`, unless an earlier one has come.
    pub(crate) fn fail(&self, error: anyhow::Error) {
        lock(&self.0.failure).get_or_insert(error);
        self.0.has_come.notify_one();
    }

    /// Guards `work` that must not be left half done.
    pub(crate) fn fail_on_panic(&self, work: &'static str) -> FailOnPanic<'_> {
        FailOnPanic { tasks: self, work }
    }

    /// Waits until the daemon is to exit.
    pub(crate) async fn ending(&self) -> anyhow::Result<()> {
        self.0.has_come.notified().await;
        lock(&self.0.failure).take().map_or(Ok(()), Err)
    }
}

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.tasks.fail(anyhow!("A {} panicked. This is a bug; please report it.", self.work));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_ends_or_panics_ends_the_daemon_and_is_named() {
        let tasks = Tasks::default();
        let failure = async || tasks.ending().await.unwrap_err().to_string();
        let _short = tasks.keep("short", async {});
        assert!(failure().await.starts_with("The short task ended."));
        let _broken = tasks.keep("broken", async { panic!("on purpose") });
        assert!(failure().await.starts_with("The broken task panicked."));

        let other = tasks.clone();
        let change = tokio::spawn(async move {
            let _fatal = other.fail_on_panic("change");
            panic!("on purpose");
        });
        assert!(change.await.is_err() && failure().await.starts_with("A change panicked."));
    }

    #[tokio::test]
    async fn a_dropped_task_lets_go_at_once_and_is_no_failure() {
        let tasks = Tasks::default();
        let socket = Arc::new(());
        let held = socket.clone();
        let task = tasks.keep("listener", async move {
            std::future::pending::<()>().await;
            drop(held);
        });
        tokio::task::yield_now().await;
        drop(task);
        assert_eq!(Arc::strong_count(&socket), 1);
        tokio::task::yield_now().await;
        assert!(tasks.ending().now_or_never().is_none());
    }
}
