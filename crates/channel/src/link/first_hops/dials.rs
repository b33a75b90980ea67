//! Keeps the dials that are running and the links that they have made, so that new settings can end
//! those that break them.
//!
//! A dial takes its routes and is listed under the lock with which the settings are replaced. So each
//! one has either seen the new settings, or is judged by them.

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use futures::FutureExt;
use tearless_host::{Task, lock};
use tearless_proto::RelayIdentity;
use tearless_proto::link::Padding;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::connect::{DialFailure, Dialler};
use super::{FirstHop, Shared};
use crate::Error;
use crate::link::dial_rules::{DialRules, Place, Route, RuledOut};
use crate::link::{Link, LinkContext, handshake};

type Outcome = Option<Result<Arc<Link>, DialFailure>>;

/// One attempt at a link, shared by all who want it. It runs to its end even if they all give up.
#[derive(Clone)]
pub(super) struct Dial {
    outcome: watch::Receiver<Outcome>,
    record: Arc<Record>,
}

/// What a dial is for, and how far it has come.
struct Record {
    place: Place,
    identity: Option<RelayIdentity>,
    routes: Vec<Route>,
    /// It begins only once we are online.
    began: OnceLock<Instant>,
    made: OnceLock<(Route, Weak<Link>)>,
    has_blamed: AtomicBool,
    has_ended: AtomicBool,
}

impl Dial {
    /// Whether it is running, or has made a link that is still open.
    pub(super) fn is_alive(&self) -> bool {
        let was_called_off = self.outcome.has_changed().is_err();
        match &*self.outcome.borrow() {
            None => !was_called_off,
            Some(made) => made.as_ref().is_ok_and(|link| link.is_open()),
        }
    }

    pub(super) fn running_for(&self) -> Option<Duration> {
        let has_outcome = self.outcome.borrow().is_some();
        self.record.began.get().filter(|_| !has_outcome && self.is_alive()).map(Instant::elapsed)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.record, &other.record)
    }

    /// A failure at a place that someone else has named says nothing about this one.
    pub(super) async fn outcome_for(mut self, place: &Place) -> Result<Arc<Link>, DialFailure> {
        let outcome = self.outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or(Err(DialFailure::blameless(Error::Closed))).map_err(|mut failure| {
            failure.blames_relay = failure.blames_relay
                && self.record.place == *place
                && !self.record.has_blamed.swap(true, Relaxed);
            failure.began = self.record.began.get().copied().unwrap_or(failure.began);
            failure
        })
    }
}

impl Record {
    fn link(&self) -> Option<Arc<Link>> {
        self.made.get()?.1.upgrade()
    }

    /// The routes that it may yet take, or the one that it has.
    fn routes(&self) -> &[Route] {
        self.made.get().map_or(&self.routes[..], |(route, _)| std::slice::from_ref(route))
    }
}

struct Listed {
    record: Arc<Record>,
    /// It dials, and then follows the link.
    task: Task,
}

impl Listed {
    /// Nothing more of it is sent once this has returned.
    fn end(self) {
        let Self { record, task } = self;
        drop(task);
        if let Some(link) = record.link() {
            link.cut_off();
        }
    }
}

/// The dials that are running, and those whose links may still have a socket.
#[derive(Default)]
pub(super) struct Dials(Mutex<Vec<Listed>>);

impl Dials {
    /// Begins to dial `place`, where `identity` must be proved if there is one.
    pub(super) fn start(
        &self,
        shared: &Arc<Shared>,
        hop: &Arc<Mutex<FirstHop>>,
        place: &Place,
        identity: Option<RelayIdentity>,
        padding: Padding,
    ) -> Result<Dial, DialFailure> {
        let mut listed = lock(&self.0);
        listed.retain(|it| !it.record.has_ended.load(Relaxed) || it.record.link().is_some());
        let rules = shared.context.rules();
        let mut routes = rules.routes(place).map_err(|ruled_out| match ruled_out {
            RuledOut::NoAddress => DialFailure::of_relay(Error::Link(handshake::NO_ADDRESS.into())),
            RuledOut::NotInUse => {
                DialFailure::blameless(Error::Link("the settings for bridges rule it out".into()))
            }
        })?;
        routes.truncate(2);
        let dialler = Dialler {
            shared: shared.clone(),
            hop: hop.clone(),
            identity,
            padding,
            is_bridge: matches!(place, Place::Bridge(_)),
            lacks_ipv6: rules.families.ipv6 && routes.iter().all(|route| route.address.is_ipv4()),
        };
        let record = Arc::new(Record {
            place: place.clone(),
            identity,
            routes,
            began: OnceLock::new(),
            made: OnceLock::new(),
            has_blamed: false.into(),
            has_ended: false.into(),
        });
        let (sender, outcome) = watch::channel(None);
        let task = Task::spawn(run_guarded(dialler, record.clone(), sender));
        listed.push(Listed { record: record.clone(), task });
        Ok(Dial { outcome, record })
    }

    /// Puts `rules` into force, ends the dials and links that break them, and says whether they are
    /// new.
    pub(super) fn reconfigure(&self, context: &LinkContext, rules: DialRules) -> bool {
        let mut listed = lock(&self.0);
        if *context.rules() == rules {
            return false;
        }
        let rules = Arc::new(rules);
        *lock(&context.rules) = rules.clone();
        let holds = |record: &Record| {
            let allowed = rules.routes(&record.place).unwrap_or_default();
            // One that has yet to begin may as well be made anew, with all of the new settings.
            record.began.get().is_some() && record.routes().iter().all(|it| allowed.contains(it))
        };
        let broken = Vec::from_iter(listed.extract_if(.., |it| !holds(&it.record)));
        // A dial's task takes the lock of its hop, under which `start` takes this one.
        drop(listed);
        broken.into_iter().for_each(Listed::end);
        true
    }

    /// Ends the dials and links whose first hops are not to be kept.
    pub(super) fn end_unless(&self, keep: impl Fn(Option<&RelayIdentity>, SocketAddr) -> bool) {
        let holds = |record: &Record| {
            let identity = record.link().and_then(|link| link.peer.identity).or(record.identity);
            record.routes().iter().all(|route| keep(identity.as_ref(), route.address))
        };
        let broken = Vec::from_iter(lock(&self.0).extract_if(.., |it| !holds(&it.record)));
        broken.into_iter().for_each(Listed::end);
    }
}

async fn run_guarded(dialler: Dialler, record: Arc<Record>, outcome: watch::Sender<Outcome>) {
    let ran = AssertUnwindSafe(run(dialler, &record, &outcome)).catch_unwind().await;
    if ran.is_err() && outcome.borrow().is_none() {
        let error = Error::Link("we panicked over it".into());
        outcome.send_replace(Some(Err(DialFailure::blameless(error))));
    }
    record.has_ended.store(true, Relaxed);
}

async fn run(dialler: Dialler, record: &Record, outcome: &watch::Sender<Outcome>) {
    if let Some(at) = dialler.shared.first_dial_at {
        sleep_until(at).await;
    }
    let mut offline = dialler.shared.context.offline.subscribe();
    drop(offline.wait_for(|offline| !offline).await);
    record.began.get_or_init(Instant::now);
    let made = tokio::select! {
        biased;
        _ = offline.wait_for(|&offline| offline) => Err(DialFailure::blameless(Error::Closed)),
        made = dialler.try_each(&record.routes) => made,
    };
    match made {
        Ok((route, link, report)) => {
            record.made.get_or_init(|| (route.clone(), Arc::downgrade(&link)));
            outcome.send_replace(Some(Ok(link.clone())));
            dialler.follow(&link, &report).await;
        }
        Err(failure) => {
            outcome.send_replace(Some(Err(failure)));
        }
    }
}
