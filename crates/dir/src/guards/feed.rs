//! Presents our view of the network to `tor-guardmgr`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::stream::BoxStream;
use tor_netdir::params::NetParameters;
use tor_netdir::{DirEvent, Error, NetDir, NetDirProvider, Timeliness};
use tor_netdoc::doc::netstatus::ProtoStatuses;

use crate::{Clock, View};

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
