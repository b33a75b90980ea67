//! Presents our view of the network, and the time, to `tor-guardmgr`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use tearless_host::Clock;
use tokio::time::{Instant, Sleep};
use tor_netdir::params::NetParameters;
use tor_netdir::{DirEvent, Error, NetDir, NetDirProvider, Timeliness};
use tor_netdoc::doc::netstatus::ProtoStatuses;
use tor_rtcompat::SleepProvider;

use crate::View;
use crate::view::usable_until;

pub(super) struct Feed(Mutex<State>, Clock);

#[derive(Default)]
struct State {
    view: Option<Arc<View>>,
    listeners: Vec<mpsc::Sender<DirEvent>>,
}

impl Feed {
    pub(super) fn new(clock: Clock) -> Self {
        Self(Mutex::default(), clock)
    }

    pub(super) fn publish(&self, view: Arc<View>) {
        let mut state = self.state();
        state.view = Some(view);
        for listener in &mut state.listeners {
            // A full queue already holds the same news.
            let _ = listener.try_send(DirEvent::NewConsensus);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl NetDirProvider for Feed {
    fn netdir(&self, timeliness: Timeliness) -> Result<Arc<NetDir>, Error> {
        let view = self.state().view.clone().ok_or(Error::NoInfo)?;
        let acceptable = timeliness == Timeliness::Unchecked || view.is_usable(self.1.now());
        acceptable.then(|| view.netdir.clone()).ok_or(Error::DirExpired)
    }

    fn events(&self) -> BoxStream<'static, DirEvent> {
        let (sender, receiver) = mpsc::channel(0);
        self.state().listeners.push(sender);
        receiver.boxed()
    }

    fn params(&self) -> Arc<dyn AsRef<NetParameters>> {
        match self.netdir(Timeliness::Unchecked) {
            Ok(netdir) => netdir,
            Err(_) => Arc::new(NetParameters::default()),
        }
    }

    fn protocol_statuses(&self) -> Option<(SystemTime, Arc<ProtoStatuses>)> {
        None
    }
}

/// The clock of the guard algorithm.
#[derive(Clone)]
pub(super) struct GuardClock(pub(super) Arc<Feed>);

impl std::fmt::Debug for GuardClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.1.fmt(f)
    }
}

impl SleepProvider for GuardClock {
    type SleepFuture = Sleep;

    fn sleep(&self, duration: Duration) -> Sleep {
        // It tidies up every second, which would be most of the work of a virtual week.
        let least = if self.0.1.is_virtual() { Duration::from_secs(600) } else { Duration::ZERO };
        tokio::time::sleep(duration.max(least))
    }

    fn now(&self) -> std::time::Instant {
        Instant::now().into_std()
    }

    /// Never later than a consensus vouches for (guard-spec, section 4.1). Guards expire by it, so
    /// whoever can set our clock forward could otherwise have us draw new ones until one is theirs.
    fn wallclock(&self) -> SystemTime {
        let vouched = self.0.state().view.as_ref().map(|view| usable_until(view.netdir.lifetime()));
        self.0.1.now().min(vouched.unwrap_or(SystemTime::UNIX_EPOCH))
    }
}
