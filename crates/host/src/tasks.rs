//! Tasks that have an owner, so that nothing goes on running once its owner has stopped.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::task::AbortHandle;

use crate::lock;

/// A task that ends when this is dropped. By the time that the drop returns, all that the task held
/// has been dropped too: its port can be bound again, and it writes no more files.
///
/// It must not be dropped by the task itself, nor under a lock that the task takes.
pub struct Task {
    work: Arc<Mutex<Option<BoxFuture<'static, ()>>>>,
    handle: AbortHandle,
}

impl Task {
    /// Starts `work` on the current runtime.
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        let work = Arc::new(Mutex::new(Some(work.boxed())));
        let shared = work.clone();
        let poll = move |context: &mut Context<'_>| {
            lock(&shared).as_mut().map_or(Poll::Ready(()), |work| work.poll_unpin(context))
        };
        Self { handle: tokio::spawn(poll_fn(poll)).abort_handle(), work }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.handle.abort();
        *lock(&self.work) = None;
    }
}

/// Tasks that end by themselves, or else all together when the group is stopped.
#[derive(Clone, Default)]
pub struct TaskGroup(Arc<Mutex<Members>>);

#[derive(Default)]
struct Members {
    /// A task has no handle here while it is being spawned.
    running: HashMap<u64, Option<AbortHandle>>,
    next_id: u64,
    has_stopped: bool,
}

/// Takes a task out of its group, however the task ends.
struct Membership {
    group: TaskGroup,
    id: u64,
}

impl Drop for Membership {
    fn drop(&mut self) {
        lock(&self.group.0).running.remove(&self.id);
    }
}

impl TaskGroup {
    /// Starts `work` on the current runtime. If the group has stopped, `work` is only dropped.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let Some(membership) = self.admit() else { return };
        let id = membership.id;
        // An `async` block around `work` would hold it twice, and there is a task for each visitor.
        let handle = tokio::spawn(work.map(move |()| drop(membership))).abort_handle();
        if let Some(entry) = lock(&self.0).running.get_mut(&id) {
            *entry = Some(handle);
            return;
        }
        // Either the task has ended already, or the group was stopped meanwhile.
        handle.abort();
    }

    /// Aborts every task, and starts no more.
    pub fn stop(&self) {
        let running = {
            let mut members = lock(&self.0);
            members.has_stopped = true;
            std::mem::take(&mut members.running)
        };
        running.into_values().flatten().for_each(|task| task.abort());
    }

    fn admit(&self) -> Option<Membership> {
        let mut members = lock(&self.0);
        if members.has_stopped {
            return None;
        }
        let id = members.next_id;
        members.next_id += 1;
        members.running.insert(id, None);
        Some(Membership { group: self.clone(), id })
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    /// Work that never ends, and a receiver that closes when the work is dropped.
    fn endless() -> (impl Future<Output = ()> + Send + 'static, oneshot::Receiver<()>) {
        let (held, dropped) = oneshot::channel();
        (std::future::pending().map(move |()| drop(held)), dropped)
    }

    #[tokio::test]
    async fn a_dropped_task_lets_go_before_the_drop_returns() {
        let (work, mut dropped) = endless();
        let task = Task::spawn(work);
        tokio::task::yield_now().await;
        assert_eq!(dropped.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        drop(task);
        assert_eq!(dropped.try_recv(), Err(oneshot::error::TryRecvError::Closed));
    }

    #[tokio::test(start_paused = true)]
    async fn a_group_forgets_tasks_that_end_and_stops_the_others_for_good() {
        let group = TaskGroup::default();
        let (work, dropped) = endless();
        group.spawn(work);
        group.spawn(async {});
        group.spawn(async { panic!("on purpose") });
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(lock(&group.0).running.len(), 1);

        group.stop();
        assert!(dropped.await.is_err());
        let (late, mut dropped) = endless();
        group.spawn(late);
        assert_eq!(dropped.try_recv(), Err(oneshot::error::TryRecvError::Closed));
    }
}
