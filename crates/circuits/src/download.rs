//! Fetches what the directory asks for, from a guard or, at first, from a fallback or authority.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use rand::seq::IndexedRandom;
use tearless_channel::{Circuit, Error, Role, http};
use tearless_dir::{Authorities, Directory, DirectoryError, GuardAttempt, Request, View};
use tearless_host::{Backoff, off_reactor};
use tearless_proto::Target;
use tokio::time::timeout;

use crate::{Config, Network, Upset, bootstrap};

/// Several times the public network's largest document.
const MAX_DOCUMENT_BYTES: usize = 16 << 20;
const PARALLEL_REQUESTS: usize = 4;
/// After this many failures without a view, one that lacks a guard is better than none.
const DESPERATE_FAILURES: u32 = 8;
/// Ends a download that trickles.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// As in tor, a client with no directory dials up to this many fallbacks at once, each this long
/// after the one before.
const RACED_FALLBACKS: usize = 3;
const FALLBACK_HEAD_START: Duration = Duration::from_secs(1);

/// Whom to ask for the directory.
enum Source {
    /// A guard is never raced: whoever could slow one down would be shown the next.
    Guard(Box<Target>, GuardAttempt),
    /// Whichever of these fallbacks or authorities answers first.
    FirstOf(Vec<Target>),
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("no directory server can be dialled")]
    NoServer,
    #[error("a better guard may be reachable")]
    Superseded,
    #[error(transparent)]
    Network(#[from] Error),
    #[error(transparent)]
    Document(#[from] DirectoryError),
}

impl Failure {
    /// Whether the answer never came. A flood on our link can cause that, so no guard is blamed.
    fn is_in_transit(&self) -> bool {
        use Error::{Closed, Destroyed, Link, Overloaded, Timeout};
        matches!(self, Self::Network(Closed | Destroyed | Link(_) | Overloaded | Timeout))
    }

    /// Whether an honest, working server could have caused it, by being behind or because of
    /// our clock. Holding that against guards would walk us through all of them.
    fn is_innocent(&self) -> bool {
        use DirectoryError::{Incomplete, NotNewer, Obsolete, Untimely};
        matches!(
            self,
            Self::Network(Error::Status(_))
                | Self::Document(Incomplete | NotNewer | Obsolete(_) | Untimely)
        )
    }
}

pub(crate) struct Downloader {
    network: Network,
    authorities: Authorities,
    directory: Directory,
    /// A view that is not in use yet, because it lacks one of our guards.
    withheld: Option<Arc<View>>,
    /// The circuit to a server that has not failed us, kept while there is more to fetch.
    circuit: Option<Circuit>,
    failures: u32,
}

impl Downloader {
    pub(crate) fn new(network: Network, authorities: Authorities, directory: Directory) -> Self {
        Self { network, authorities, directory, withheld: None, circuit: None, failures: 0 }
    }

    /// Keeps the network's view current, for ever.
    pub(crate) async fn run(mut self) {
        let mut upsets = self.network.upsets();
        loop {
            self.offer_view();
            let now = self.network.now();
            let requests = self.directory.requests(now);
            let until_refresh = self.directory.refresh_at().duration_since(now).ok();
            let pause = if requests.is_empty() {
                (self.circuit, self.failures) = (None, 0);
                until_refresh.unwrap_or_default()
            } else if let Err(failure) = self.fetch(requests).await {
                self.report(&failure);
                self.offer_view();
                let pause = self.pause(&failure).min(until_refresh.unwrap_or(Duration::MAX));
                self.failures += 1;
                pause
            } else {
                continue;
            };
            if timeout(pause, upsets.next()).await == Ok(Upset::ClockJumped) {
                self.directory.refresh_now();
                self.failures = 0;
            }
        }
    }

    fn offer_view(&mut self) {
        if let Some(view) = off_reactor(|| self.directory.take_view()) {
            self.withheld = Some(view);
        }
        let desperate = self.failures >= DESPERATE_FAILURES && self.network.usable_view().is_none();
        let guards = self.network.guards();
        if let Some(view) = self.withheld.take_if(|view| desperate || guards.are_described_by(view))
        {
            self.network.set_view(view);
        }
    }

    fn pause(&self, failure: &Failure) -> Duration {
        use DirectoryError::{Obsolete, Untimely};
        let soon = Duration::from_millis(200);
        let interval =
            self.directory.voting_interval().filter(|_| self.network.usable_view().is_some());
        let has_expired = self.directory.has_expired(self.network.now());
        let (first, longest) = match (failure, interval) {
            // Each try downloads a whole consensus, and only the operator can make one succeed.
            (Failure::Document(Obsolete(_) | Untimely), _) => (10 * soon, Duration::from_secs(600)),
            // An outage has just ended, and the failures so far were its doing.
            (Failure::Superseded, _) => (soon, 5 * soon),
            // A server that is behind needs time. But once ours has expired, we may be publishing
            // for the wrong time period, and another server may do better.
            (_, Some(interval)) if failure.is_innocent() && !has_expired => {
                (interval / 100, interval / 6)
            }
            (_, Some(interval)) => (soon, interval / 6),
            // Without a directory nothing works, so we press harder: most when nobody has heard us.
            (
                Failure::NoServer
                | Failure::Network(Error::Link(_) | Error::Local(_) | Error::Timeout),
                None,
            ) => (soon, Duration::from_secs(3)),
            (_, None) => (soon, Duration::from_secs(10)),
        };
        Backoff::new(first.saturating_mul(2u32.saturating_pow(self.failures)), longest).pause()
    }

    fn report(&self, failure: &Failure) {
        use DirectoryError::{Forged, Obsolete, Unlisted, Untimely};
        let serious =
            matches!(failure, Failure::Document(Forged | Unlisted | Obsolete(_) | Untimely));
        let stuck = self.network.usable_view().is_none() && self.failures >= 3;
        if (serious || stuck) && (self.failures + 1).is_power_of_two() {
            tracing::warn!("Cannot fetch the directory: {failure}. Trying again.");
        } else {
            tracing::debug!("A directory request failed: {failure}.");
        }
    }

    async fn fetch(&mut self, requests: Vec<Request>) -> Result<(), Failure> {
        let circuit = match self.circuit.take().filter(|circuit| !circuit.is_closed()) {
            Some(circuit) => circuit,
            // Only the server that gave us a consensus may be asked, and blamed, for its key list.
            None if requests.iter().any(Request::is_for_key_list) => {
                requests.iter().for_each(|request| self.directory.request_failed(request));
                return Err(Error::Closed.into());
            }
            None => self.connect().await?,
        };
        let bootstrap = self.network.bootstrap();
        let mut replies = stream::iter(requests)
            .map(async |request| {
                bootstrap.reach(request.bootstrap_step());
                let mut headers = request.headers.clone();
                headers.push(("Accept-Encoding", "x-zstd, deflate, identity".into()));
                let reply = http::get(&circuit, &request.path, &headers, MAX_DOCUMENT_BYTES);
                let reply = timeout(REQUEST_TIMEOUT, reply).await.unwrap_or(Err(Error::Timeout));
                (request, reply)
            })
            .buffered(PARALLEL_REQUESTS);
        // One missing document must not keep the others from being taken in.
        let mut outcome = Ok(());
        while let Some((request, reply)) = replies.next().await {
            let result = match reply {
                Ok(body) => {
                    let (now, directory) = (self.network.now(), &mut self.directory);
                    off_reactor(|| directory.receive(&request, body, now, &mut rand::rng()))
                        .map_err(Failure::from)
                }
                Err(error) => {
                    self.directory.request_failed(&request);
                    // Being behind is no excuse for lacking the list of a consensus just served.
                    let withheld = request.is_for_key_list() && matches!(error, Error::Status(_));
                    Err(if withheld { DirectoryError::Unlisted.into() } else { error.into() })
                }
            };
            if result.as_ref().is_err_and(|failure| !failure.is_innocent()) {
                outcome = result;
                break;
            }
            outcome = outcome.and(result);
        }
        drop(replies);
        let is_unproven =
            self.directory.requests(self.network.now()).iter().any(Request::is_for_key_list);
        if let Some(server) = circuit.path().first().filter(|_| !is_unproven)
            && !outcome.as_ref().is_err_and(|it| it.is_innocent() || it.is_in_transit())
        {
            self.network.guards().note_directory_result(server.identity(), outcome.is_ok());
        }
        self.circuit = outcome.is_ok().then_some(circuit);
        outcome
    }

    async fn connect(&self) -> Result<Circuit, Failure> {
        let circuit = match self.pick_source() {
            Source::Guard(guard, attempt) => self.enter(*guard, Some(attempt)).await?,
            Source::FirstOf(servers) => self.race(servers).await?,
        };
        circuit.note_built();
        self.network.bootstrap().reach(bootstrap::CONNECTED);
        Ok(circuit)
    }

    async fn enter(&self, server: Target, guard: Option<GuardAttempt>) -> Result<Circuit, Failure> {
        self.network.bootstrap().reach(bootstrap::CONNECTING);
        self.network.enter(Role::Directory, vec![server], guard).await?.ok_or(Failure::Superseded)
    }

    /// A circuit to the first of `servers` that answers. The list of fallbacks is as old as the
    /// release, so many of them are gone, and some without refusing the connection.
    async fn race(&self, mut servers: Vec<Target>) -> Result<Circuit, Failure> {
        let mut attempts = FuturesUnordered::new();
        let mut last_failure = Failure::NoServer;
        loop {
            attempts.extend(servers.pop().map(|server| self.enter(server, None)));
            let head_start = if servers.is_empty() { Duration::MAX } else { FALLBACK_HEAD_START };
            match timeout(head_start, attempts.next()).await {
                Ok(Some(Ok(circuit))) => return Ok(circuit),
                Ok(Some(Err(failure))) => last_failure = failure,
                Ok(None) => return Err(last_failure),
                Err(_still_waiting) => {}
            }
        }
    }

    fn pick_source(&self) -> Source {
        let Config { families, directory_cache, .. } = *self.network.config();
        let rng = &mut rand::rng();
        // A relay has no need to hide, and other caches would only pass on what it is to pass on.
        if directory_cache {
            return Source::FirstOf(Vec::from_iter(self.authorities.servers.choose(rng).cloned()));
        }
        let view = self.network.usable_view();
        // Guards remembered from long ago may all be gone, so they take turns with the fallbacks.
        let guards_turn = view.is_some() || self.failures < 3 || self.failures.is_multiple_of(3);
        let guard = guards_turn.then(|| self.network.guards().pick_for_directory(view.as_deref()));
        if let Some((guard, attempt)) = guard.flatten() {
            return Source::Guard(guard.into(), attempt);
        }
        let count = if view.is_some() { 1 } else { RACED_FALLBACKS };
        Source::FirstOf(self.authorities.pick_sources(count, self.failures, families, rng))
    }
}
