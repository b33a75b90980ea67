//! Presents our view of the network, and the time, to `tor-guardmgr`.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use tearless_host::{Clock, lock};
use tokio::time::{Instant, Sleep};
use tor_netdir::params::NetParameters;
use tor_netdir::{DirEvent, Error, NetDir, NetDirProvider, Timeliness};
use tor_netdoc::doc::netstatus::{NetParams, ProtoStatuses};
use tor_rtcompat::SleepProvider;

use crate::view::{View, usable_until};

/// Holds the latest view, and tells the guard algorithm when it changes.
pub(super) struct ViewProvider {
    state: Mutex<State>,
    clock: Clock,
}

#[derive(Default)]
struct State {
    view: Option<Arc<View>>,
    /// The consensus parameters that the settings replace.
    overrides: NetParams<i32>,
    /// The view's relays with those parameters.
    netdir: Option<Arc<NetDir>>,
    listeners: Vec<mpsc::Sender<DirEvent>>,
}

impl State {
    fn apply_overrides(&mut self) {
        self.netdir = self.view.as_ref().map(|view| view.netdir.clone());
        if let Some(netdir) = &mut self.netdir
            && self.overrides.iter().next().is_some()
        {
            Arc::make_mut(netdir).replace_overridden_parameters(&self.overrides);
        }
    }
}

impl ViewProvider {
    pub(super) fn new(clock: Clock) -> Self {
        Self { state: Mutex::default(), clock }
    }

    pub(super) fn publish(&self, view: Arc<View>) {
        let mut state = self.state();
        state.view = Some(view);
        state.apply_overrides();
        for listener in &mut state.listeners {
            // A full queue already holds the same news.
            let _ = listener.try_send(DirEvent::NewConsensus);
        }
    }

    /// From now on the algorithm reads `overrides` in place of the consensus's parameters.
    pub(super) fn set_overrides(&self, overrides: NetParams<i32>) {
        let mut state = self.state();
        if state.overrides != overrides {
            state.overrides = overrides;
            state.apply_overrides();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl NetDirProvider for ViewProvider {
    fn netdir(&self, timeliness: Timeliness) -> Result<Arc<NetDir>, Error> {
        let state = self.state();
        let (view, netdir) = state.view.as_ref().zip(state.netdir.as_ref()).ok_or(Error::NoInfo)?;
        let acceptable = timeliness == Timeliness::Unchecked || view.is_usable(self.clock.now());
        acceptable.then(|| netdir.clone()).ok_or(Error::DirExpired)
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
pub(super) struct GuardClock(pub(super) Arc<ViewProvider>);

impl std::fmt::Debug for GuardClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.clock.fmt(f)
    }
}

impl SleepProvider for GuardClock {
    type SleepFuture = Sleep;

    fn sleep(&self, duration: Duration) -> Sleep {
        // The algorithm tidies up every second, which would be most of the work of a virtual week.
        let least =
            if self.0.clock.is_virtual() { Duration::from_secs(600) } else { Duration::ZERO };
        tokio::time::sleep(duration.max(least))
    }

    fn now(&self) -> std::time::Instant {
        Instant::now().into_std()
    }

    /// The time of day, but never later than a consensus vouches for. Guards expire by it, so
    /// whoever can set our clock forward could otherwise have us draw new ones until one is theirs.
    fn wallclock(&self) -> SystemTime {
        let vouched = self.0.state().view.as_ref().map(|view| usable_until(view.netdir.lifetime()));
        self.0.clock.now().min(vouched.unwrap_or(SystemTime::UNIX_EPOCH))
    }
}
