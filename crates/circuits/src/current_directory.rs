//! Holds the latest view of the network, and lets tasks wait until there is one that they can use
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

use std::sync::Arc;
use std::time::Duration;

use tearless_dir::View;
use tearless_host::Clock;
use tokio::sync::watch;
use tokio::time::timeout;

/// A view can become usable without changing, as a clock that is behind catches up.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

/// The view that the downloader has most recently put together.
pub struct CurrentDirectory {
    latest: watch::Sender<Option<Arc<View>>>,
    clock: Clock,
}

impl CurrentDirectory {
    pub(crate) fn new(clock: Clock) -> Self {
        Self { latest: watch::Sender::new(None), clock }
    }

    /// The current view, if there is one that is recent enough.
    pub fn usable_view(&self) -> Option<Arc<View>> {
        self.latest().filter(|view| view.is_usable(self.clock.now()))
    }

    /// The current view, once there is one that is recent enough.
    pub async fn view(&self) -> Arc<View> {
        self.view_where(|_| true).await
    }

    /// The first usable view other than `known`.
    pub async fn view_after(&self, known: &Arc<View>) -> Arc<View> {
        self.view_where(|view| !Arc::ptr_eq(view, known)).await
    }

    /// Waits until there is no usable view.
    pub async fn expired(&self) {
        let mut views = self.latest.subscribe();
        while self.usable_view().is_some() {
            let _unchanged = timeout(RECHECK_INTERVAL, views.changed()).await;
        }
    }

    pub(crate) async fn view_where(&self, wanted: impl Fn(&Arc<View>) -> bool) -> Arc<View> {
        let mut views = self.latest.subscribe();
        loop {
            if let Some(view) = self.usable_view().filter(&wanted) {
                return view;
            }
            let _unchanged = timeout(RECHECK_INTERVAL, views.changed()).await;
        }
    }

    /// The latest view, however old it is.
    pub(crate) fn latest(&self) -> Option<Arc<View>> {
        self.latest.borrow().clone()
    }

    pub(crate) fn replace(&self, view: Arc<View>) {
        self.latest.send_replace(Some(view));
    }

    /// Makes waiting tasks judge the view again, because the clock has jumped.
    pub(crate) fn wake_waiters(&self) {
        self.latest.send_modify(|_| {});
    }
}
