//! Makes the first hop of a circuit, and tells the guard algorithm what it may know of that
//! (<https://spec.torproject.org/guard-spec/>).
//!
//! A guard is judged only by whether a connection to it can be made. Strangers can make a circuit
//! fail or time out, so neither may ever move us to another guard.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::link::reach::BridgeRoute;
use tearless_channel::link::{CircuitPriority, DialFailure, Link, Readiness};
use tearless_channel::{Circuit, CircuitPlan, Error, Launch, Role};
use tearless_dir::{GuardAttempt, Path, PathError, Purpose, View};
use tearless_host::{Backoff, OncePerMinute, lock};
use tearless_proto::circuit::UsageError;
use tearless_proto::link::Padding;
use tearless_proto::{Params, RelayIdentity, Target};
use tokio::time::{Instant, sleep, timeout};

use super::build::DIAL_HOPS;
use super::{FIRST_PAUSE, Network};

/// How long a circuit waits for its guard to be dialled while another is ready. It covers a lost
/// SYN.
const DIAL_WAIT: Duration = Duration::from_secs(2);
/// How often a circuit that waits for its guard looks whether another is ready.
const RECHECK: Duration = Duration::from_millis(500);
/// The longest pause between attempts to reach a guard.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Entry {
    /// Held by the circuit that looks for a working guard on behalf of all.
    retry_lock: tokio::sync::Mutex<()>,
    /// The guards whose dial is followed though no circuit waits for it.
    followed: Mutex<HashSet<RelayIdentity>>,
    local_error_warning: OncePerMinute,
}

/// How far a circuit got with the guard that was picked for it.
enum Progress {
    Entered(Circuit),
    /// The guard is slow, and this path begins at one that is ready.
    Diverted(Box<Path>),
    Failed,
}

impl Network {
    /// The first hop of a new path. It waits for as long as there is no directory or no guard.
    pub(super) async fn through_guard(
        &self,
        role: Role,
        purpose: Purpose<'_>,
    ) -> Result<Circuit, Error> {
        self.through_guard_other_than(None, role, purpose).await
    }

    /// The same, but through another guard than `avoided` if another is in use.
    pub(super) async fn through_guard_other_than(
        &self,
        avoided: Option<RelayIdentity>,
        role: Role,
        purpose: Purpose<'_>,
    ) -> Result<Circuit, Error> {
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let mut retrying = None;
        loop {
            let view = self.directory().view().await;
            let mut next = match self.pick_path(&view, purpose, avoided) {
                Ok(path) => Some(path),
                Err(PathError::NoGuard) => None,
                Err(error) => return Err(error.into()),
            };
            while let Some(mut path) = next.take() {
                let allowed = self.config().apply_post_quantum(&mut path.hops);
                allowed.inspect_err(|error| self.warn_once(purpose, error))?;
                match self.try_guard(role, purpose, path, || retrying = None).await {
                    Progress::Entered(circuit) => return Ok(circuit),
                    Progress::Diverted(path) => next = Some(*path),
                    Progress::Failed => {}
                }
            }
            backoff.wait().await;
            // In an outage one circuit keeps trying, and the others wait for it to get through.
            retrying = retrying.or_else(|| self.0.entry.retry_lock.try_lock().ok());
            if retrying.is_none() {
                drop(self.0.entry.retry_lock.lock().await);
            }
        }
    }

    pub(super) fn pick_path(
        &self,
        view: &View,
        purpose: Purpose<'_>,
        avoided: Option<RelayIdentity>,
    ) -> Result<Path, PathError> {
        let paths = &self.0.paths;
        let rng = &mut rand::rng();
        if let Some(avoided) = avoided
            && let Some(path) = paths.pick_if_ready(
                view,
                purpose,
                &|guard| guard.rsa != avoided.rsa,
                self.now(),
                rng,
            )
        {
            return Ok(path);
        }
        paths.pick(view, purpose, self.now(), rng)
    }

    async fn try_guard(
        &self,
        role: Role,
        purpose: Purpose<'_>,
        Path { hops, guard }: Path,
        when_linked: impl FnOnce(),
    ) -> Progress {
        let Some(first) = hops.first().cloned() else { return Progress::Failed };
        let priority = self.priority_of(role);
        let identity = *first.identity();
        let mut reach = FollowedDial::new(self, first, guard);
        let get_permit = async {
            let link = reach.link().await?;
            when_linked();
            // A guard that has hung would take the request, and keep the circuit waiting.
            if link.is_unresponsive() {
                sleep(RECHECK).await;
            }
            let permit = self.0.links.wait_to_create(&link, priority).await.ok()?;
            Some((link, permit))
        };
        let (link, _permit) = tokio::select! {
            biased;
            permit = get_permit => match permit {
                Some(permit) => permit,
                None => return Progress::Failed,
            },
            path = self.path_through_another(&identity, purpose, priority) => {
                return Progress::Diverted(path.into());
            }
        };
        match self.create(None, role, hops, &link).await {
            Ok(circuit) => Progress::Entered(circuit),
            Err(error) => {
                tracing::debug!("A guard did not make a circuit: {error}.");
                Progress::Failed
            }
        }
    }

    /// Returns a path through another guard in use, once `guard` is slow and that one is ready.
    async fn path_through_another(
        &self,
        guard: &RelayIdentity,
        purpose: Purpose<'_>,
        priority: CircuitPriority,
    ) -> Path {
        loop {
            if let Some(path) = self.readier_path(guard, purpose, priority) {
                return path;
            }
            sleep(RECHECK).await;
        }
    }

    fn readier_path(
        &self,
        guard: &RelayIdentity,
        purpose: Purpose<'_>,
        priority: CircuitPriority,
    ) -> Option<Path> {
        let links = &self.0.links;
        let readiness = links.readiness(guard, priority);
        let is_slow = match readiness {
            Readiness::Ready | Readiness::Unconnected => false,
            Readiness::Dialling(time) => time >= DIAL_WAIT.max(self.timeouts().estimate(DIAL_HOPS)),
            Readiness::Blocked => true,
        };
        if !is_slow {
            return None;
        }
        let view = self.directory().usable_view()?;
        // If every circuit waits for one dial, nothing else will dial the other guard in use.
        let may_dial = matches!(readiness, Readiness::Dialling(_));
        let is_ready = |other: &RelayIdentity| match links.readiness(other, priority) {
            Readiness::Ready => true,
            Readiness::Unconnected => may_dial,
            Readiness::Dialling(_) | Readiness::Blocked => false,
        };
        self.0.paths.pick_if_ready(&view, purpose, &is_ready, self.now(), &mut rand::rng())
    }

    /// Makes the first hop, and tells `guard` whether it was reached. `None` means that it was, but
    /// may not be used.
    pub(crate) async fn enter(
        &self,
        role: Role,
        hops: Vec<Target>,
        guard: Option<GuardAttempt>,
    ) -> Result<Option<Circuit>, Error> {
        self.enter_as(None, role, hops, guard).await
    }

    /// The same, for a circuit that may have been announced already.
    pub(crate) async fn enter_as(
        &self,
        launch: Option<Launch>,
        role: Role,
        mut hops: Vec<Target>,
        guard: Option<GuardAttempt>,
    ) -> Result<Option<Circuit>, Error> {
        self.config().apply_post_quantum(&mut hops)?;
        let first = hops.first().ok_or(UsageError::WrongState)?;
        let Some(link) = self.reach(first, guard).await? else { return Ok(None) };
        let _permit = self.0.links.wait_to_create(&link, self.priority_of(role)).await?;
        self.create(launch, role, hops, &link).await.map(Some)
    }

    /// The first hop of a path that does not come from the guard algorithm.
    pub(super) async fn first_hop(&self, role: Role, hops: Vec<Target>) -> Result<Circuit, Error> {
        self.enter(role, hops, None).await?.ok_or(Error::Closed)
    }

    /// The link to `relay`, unless the guard algorithm wants a better guard tried first.
    async fn reach(
        &self,
        relay: &Target,
        guard: Option<GuardAttempt>,
    ) -> Result<Option<Arc<Link>>, Error> {
        // Launchers change the settings while we are offline. A relay that was picked before that
        // must not be dialled afterwards.
        let changes = self.entry_changes();
        drop(self.0.context.offline.subscribe().wait_for(|offline| !offline).await);
        if changes.has_changed().unwrap_or(true) {
            return Err(Error::Closed);
        }
        let began = Instant::now();
        let config = self.config();
        let outcome = match config.bridges.at(relay.specifiers.addresses()) {
            Some(route)
                if self.guards().bridge_at(route.address).is_some_and(|it| it.is_allowed) =>
            {
                self.0.links.get_bridge(route, Some(relay.identity()), self.padding()).await
            }
            _ if config.bridges.are_in_use()
                || guard.as_ref().is_some_and(GuardAttempt::is_for_bridge) =>
            {
                return Err(Error::Closed);
            }
            _ => self.0.links.get(&relay.specifiers, self.padding()).await,
        };
        let outcome = outcome.inspect_err(|failure| self.warn_of_local_error(&failure.error));
        let Some(guard) = guard else { return outcome.map(Some).map_err(|it| it.error) };
        match outcome {
            Ok(link) => {
                let is_usable = if link.opened >= began {
                    self.0.changes.note_guard_answered();
                    guard.connected().await
                } else {
                    guard.succeeded().await
                };
                Ok(is_usable.then_some(link))
            }
            Err(failure) => {
                self.0.changes.note_guard_failed();
                if failure.blames_relay && !*self.0.context.offline.borrow() {
                    guard.failed(failure.began);
                }
                Err(failure.error)
            }
        }
    }

    /// The link to a bridge, which may be the first that we learn of its identity.
    pub(crate) async fn link_to_bridge(
        &self,
        route: &BridgeRoute,
        known: Option<&RelayIdentity>,
    ) -> Result<Arc<Link>, DialFailure> {
        let began = Instant::now();
        let link = self.0.links.get_bridge(route, known, self.padding()).await?;
        if link.opened >= began {
            self.0.changes.note_guard_answered();
        }
        Ok(link)
    }

    fn padding(&self) -> Padding {
        let view = self.0.directory.latest();
        let defaults = Params::default();
        Padding::new(self.config().padding, view.as_deref().map_or(&defaults, View::params))
    }

    fn priority_of(&self, role: Role) -> CircuitPriority {
        match role {
            Role::Directory | Role::ServiceIntroduction => CircuitPriority::Essential,
            Role::ServiceDirectory => CircuitPriority::Upload,
            // Bootstrapping waits for the first spare.
            Role::Spare if self.0.bootstrap.is_done() => CircuitPriority::Spare,
            _ => CircuitPriority::Ordinary,
        }
    }

    fn warn_of_local_error(&self, error: &Error) {
        if let Error::Local(cause) = error
            && self.0.entry.local_error_warning.is_due()
        {
            tracing::warn!(
                "Cannot dial a relay: {cause}. Check this machine's network, its firewall and its \
                 limit on open files."
            );
        }
    }

    async fn create(
        &self,
        launch: Option<Launch>,
        role: Role,
        path: Vec<Target>,
        link: &Arc<Link>,
    ) -> Result<Circuit, Error> {
        let flow = self.0.directory.latest().map(|view| view.flow().clone());
        let plan = CircuitPlan { role, path, events: self.0.events.clone(), launch };
        let sent = Instant::now();
        let budget = self.0.context.budget.clone();
        let create = Circuit::create(link, plan, flow.unwrap_or_default(), budget);
        let created =
            timeout(self.timeouts().configured(), create).await.unwrap_or(Err(Error::Timeout));
        if let Ok(circuit) = &created {
            self.0.timeouts.record(sent.elapsed(), 1);
            lock(&self.0.circuits).add(circuit);
        }
        if let Some(relay) = link.peer().identity {
            self.link_state().note_answer(relay, created.as_ref().map(drop));
        }
        created
    }
}

/// Reaches a guard for one circuit. If the circuit leaves meanwhile, the guard algorithm must still
/// hear how the dial ends, or a dead guard would never be left.
struct FollowedDial {
    network: Network,
    guard: RelayIdentity,
    reach: Option<futures::future::BoxFuture<'static, Option<Arc<Link>>>>,
}

impl FollowedDial {
    fn new(network: &Network, relay: Target, attempt: GuardAttempt) -> Self {
        let owner = network.clone();
        let guard = *relay.identity();
        let reach = Box::pin(async move {
            let reached = owner.reach(&relay, Some(attempt)).await;
            reached.inspect_err(|error| tracing::debug!("A guard failed: {error}.")).ok()?
        });
        Self { network: network.clone(), guard, reach: Some(reach) }
    }

    async fn link(&mut self) -> Option<Arc<Link>> {
        let link = self.reach.as_mut()?.await;
        self.reach = None;
        link
    }
}

impl Drop for FollowedDial {
    fn drop(&mut self) {
        let network = self.network.clone();
        let guard = self.guard;
        if let Some(reach) = self.reach.take()
            && matches!(
                network.0.links.readiness(&guard, CircuitPriority::Spare),
                Readiness::Dialling(_)
            )
            && tokio::runtime::Handle::try_current().is_ok()
            && lock(&network.0.entry.followed).insert(guard)
        {
            self.network.tasks().spawn(async move {
                reach.await;
                lock(&network.0.entry.followed).remove(&guard);
            });
        }
    }
}
