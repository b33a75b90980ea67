//! Whether a service takes new visitors, and what must end before a drained one may stop.
//!
//! A service that has withdrawn closes the circuits to its introduction points. Those relays then
//! refuse at once, so a visitor with an older descriptor goes on to another machine's points
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html>).

use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Withdrawal {
    reasons: watch::Sender<Reasons>,
    /// Each [`Hold`] is a receiver of this.
    holds: watch::Sender<()>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Reasons {
    is_unfit: bool,
    is_draining: bool,
}

/// Keeps a drain from finishing, until it is dropped.
pub(crate) struct Hold {
    _counted: watch::Receiver<()>,
}

impl Withdrawal {
    /// Withdraws while the service cannot serve visitors. Afterwards it opens new points.
    pub(crate) fn set_unfit(&self, is_unfit: bool) {
        self.reasons
            .send_if_modified(|it| std::mem::replace(&mut it.is_unfit, is_unfit) != is_unfit);
    }

    /// Withdraws for good.
    pub(crate) fn begin_drain(&self) {
        self.reasons.send_if_modified(|it| !std::mem::replace(&mut it.is_draining, true));
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        let Reasons { is_unfit, is_draining } = *self.reasons.borrow();
        is_unfit || is_draining
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.reasons.borrow().is_draining
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Reasons> {
        self.reasons.subscribe()
    }

    /// Returns once a drain has begun.
    pub(crate) async fn draining(&self) {
        drop(self.changes().wait_for(|reasons| reasons.is_draining).await);
    }

    pub(crate) fn hold(&self) -> Hold {
        Hold { _counted: self.holds.subscribe() }
    }

    /// Returns when there is no [`Hold`].
    pub(crate) async fn released(&self) {
        self.holds.closed().await;
    }

    pub(crate) fn is_held(&self) -> bool {
        !self.holds.is_closed()
    }
}
