//! All that happens in an instance, as one stream of typed events.
//!
//! The application, the daemon's control port and metrics, the probe and the lab all read this
//! stream. Events are made only while someone listens. They name destinations and relays, so they
//! have no `Debug`: keep them out of logs.
//!
//! ```no_run
//! use tearless_onion::events::{EventKind, PassEvent};
//!
//! # async fn example(tor: tearless_onion::Tor) {
//! let mut events = tor.events();
//! loop {
//!     match events.next().await.map(|event| event.kind) {
//!         Ok(EventKind::Bootstrap(phase)) => println!("{}%", phase.percent),
//!         Ok(EventKind::Pass(_, PassEvent::Issued { count, .. })) => println!("{count} passes"),
//!         Ok(_) => {}
//!         Err(missed) => println!("{missed}"),
//!     }
//! }
//! # }
//! ```

use tearless_channel::events::EventBus;
pub use tearless_channel::events::{
    AddressMapped, ClientProtocol, RequestWarning, StreamEnd, StreamOrigin,
};
pub use tearless_channel::events::{
    BootstrapProblem, BuildTimes, CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus,
    CircuitTraffic, Detail, Event, EventKind, GuardStatus, LinkChange, LinkEnd, LinkEndReason,
    LinkStatus, OnionStep, PassEvent, Phase, ProblemCause, PurposeChange, RelayStep, Route,
    ServiceStep, SkewSource, SocksLogin, Stage, Status, StreamChange, StreamStatus, Transfer,
    TransferStep, TransportEvent, TransportMessage, VisitStep,
};
pub use tearless_channel::{Error as NetworkError, Failure, Role};
use tearless_circuits::Network;
pub use tearless_host::Traffic;
pub use tearless_proto::circuit::{CellCount, CellCounts};
pub use tearless_proto::flow::CongestionState;
pub use tearless_proto::onion::DescriptorError;
pub use tearless_proto::relay::EndReason;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::{RecvError, TryRecvError};

/// One listener's events, from [`Tor::events`](crate::Tor::events).
///
/// The instance never waits for a listener. One that falls some thousands of events behind loses the
/// oldest, and is told how many.
pub struct Events(Receiver<Event>);

/// A listener was too slow, and has lost this many events. It can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} events were missed")]
pub struct Missed(pub u64);

impl Events {
    pub(crate) fn new(bus: &EventBus) -> Self {
        Self(bus.subscribe())
    }

    /// Waits for the next event. None is lost if the future is dropped. Once the instance has
    /// stopped, no more come.
    pub async fn next(&mut self) -> Result<Event, Missed> {
        match self.0.recv().await {
            Ok(event) => Ok(event),
            Err(RecvError::Lagged(count)) => Err(Missed(count)),
            Err(RecvError::Closed) => std::future::pending().await,
        }
    }

    /// The next event that has happened already, if there is one. It skips any that were missed.
    pub fn try_next(&mut self) -> Option<Event> {
        loop {
            match self.0.try_recv() {
                Err(TryRecvError::Lagged(_)) => {}
                outcome => return outcome.ok(),
            }
        }
    }
}

/// Tells of each consensus that comes into use. Never returns.
pub(crate) async fn announce_consensuses(network: Network) {
    let mut view = network.directory().view().await;
    let mut announced = None;
    loop {
        // A view is also replaced when more microdescriptors come.
        let valid_after = view.valid_after();
        if announced.replace(valid_after) != Some(valid_after) {
            network.events().emit(|| EventKind::Consensus(valid_after));
        }
        view = network.directory().view_after(&view).await;
    }
}
