//! Tasks without which the daemon would be half dead. If one ends or panics the daemon exits, so
//! that its supervisor notices.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use anyhow::anyhow;
use futures::FutureExt;
use futures::future::BoxFuture;
use tearless_host::lock;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

#[derive(Clone, Default)]
pub(crate) struct Tasks(Arc<Ending>);

#[derive(Default)]
struct Ending {
    has_come: Notify,
    failure: Mutex<Option<anyhow::Error>>,
}

/// When this has been dropped, so has all that the task held: its port can be bound again at once.
/// It must not be dropped under a lock that the task takes.
pub(crate) struct Task {
    work: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
    handle: AbortHandle,
}

pub(crate) struct FailOnPanic<'a>(&'a Tasks, &'static str);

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
        let work = Arc::new(Mutex::new(Some(watched.boxed())));
        let shared = work.clone();
        let poll = move |context: &mut std::task::Context<'_>| {
            lock(&shared).as_mut().map_or(Poll::Ready(()), |work| work.poll_unpin(context))
        };
        Task { handle: tokio::spawn(poll_fn(poll)).abort_handle(), work }
    }

    /// Makes the daemon exit with success.
    pub(crate) fn finish(&self, reason: &str) {
        tracing::info!("{reason}; exiting cleanly.");
        self.0.has_come.notify_one();
    }

    pub(crate) fn fail(&self, error: anyhow::Error) {
        lock(&self.0.failure).get_or_insert(error);
        self.0.has_come.notify_one();
    }

    /// For work that must not be left half done.
    pub(crate) fn fail_on_panic(&self, name: &'static str) -> FailOnPanic<'_> {
        FailOnPanic(self, name)
    }

    /// Waits until the daemon is to exit.
    pub(crate) async fn ending(&self) -> anyhow::Result<()> {
        self.0.has_come.notified().await;
        lock(&self.0.failure).take().map_or(Ok(()), Err)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.handle.abort();
        *lock(&self.work) = None;
    }
}

impl Drop for FailOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.fail(anyhow!("A {} panicked. This is a bug; please report it.", self.1));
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
