//! Tells whoever started the daemon how it is doing: systemd (`sd_notify(3)`), or the process that
//! waits for `RunAsDaemon`.

use std::time::Duration;

use sd_notify::NotifyState;

use super::detach;

/// The listeners are open, or a reload is over. The network may not be reachable yet.
pub(crate) fn ready() {
    notify(&[NotifyState::Ready]);
    detach::release_parent();
}

pub(crate) fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    states.extend(NotifyState::monotonic_usec_now().ok());
    notify(&states);
}

pub(crate) fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Never ends. It runs among the daemon's other tasks, so it starves if they are stuck.
pub(crate) async fn feed_watchdog() {
    let mut microseconds = 0;
    if !sd_notify::watchdog_enabled(false, &mut microseconds) || microseconds == 0 {
        return std::future::pending().await;
    }
    loop {
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(Duration::from_micros(microseconds) / 3).await;
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(false, states) {
        tracing::warn!("Cannot reach systemd through NOTIFY_SOCKET: {error}.");
    }
}
