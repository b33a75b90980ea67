//! Downloads the consensus, certificates and microdescriptors, from a guard or, at first, from a
//! fallback or authority. With bridges in use, only they are asked
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

mod bridge_descriptors;
mod kept;
mod servers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{FutureExt, StreamExt, stream};
use tearless_channel::{Circuit, Error, Phase, http};
use tearless_dir::{Directory, DirectoryError, Request, View};
use tearless_host::{Backoff, off_reactor};
use tokio::time::timeout;

use crate::{Network, NetworkChange};
use kept::KeptCircuits;
use servers::{ServerId, Servers, Source};

/// Several times the public network's largest document.
const MAX_DOCUMENT_BYTES: usize = 16 << 20;
/// tor sends all its requests at once. This many are enough for 12,000 microdescriptors.
const PARALLEL_REQUESTS: usize = 24;
/// The most guards that one batch of requests goes to. While our primary guards are down, each pick
/// is another relay, and every relay that we dial learns our address.
const MOST_GUARDS: usize = 2;
/// The limit on all the replies that are on their way together.
const MAX_BYTES_IN_FLIGHT: usize = 96 << 20;
/// After this many failures we use a view even if it lacks one of our guards' microdescriptors.
const MAX_FAILURES_WITHOUT_VIEW: u32 = 8;
/// Ends a download that trickles. Like the limit on silence, it is multiplied when more than
/// [`REQUESTS_PER_TIMEOUT`] requests share our connection.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const REQUESTS_PER_TIMEOUT: usize = 4;
const LONGEST_REFUSAL_PAUSE_SECONDS: u64 = 3600;
const BRIDGE_RECHECK: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, thiserror::Error)]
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
    fn is_excusable(&self) -> bool {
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
    servers: Servers,
    directory: Directory,
    /// A view that is not in use yet, because it lacks one of our guards.
    withheld: Option<Arc<View>>,
    /// The circuit to the server that answered last, while there is more to fetch and none has failed.
    latest: Option<Circuit>,
    failures: u32,
    /// The latest pause after a refused connection, in seconds.
    refusal_pause: u64,
}

impl Downloader {
    pub(crate) fn new(network: Network, directory: Directory) -> Self {
        let servers = Servers::new(network.clone());
        Self {
            network,
            servers,
            directory,
            withheld: None,
            latest: None,
            failures: 0,
            refusal_pause: 0,
        }
    }

    /// Keeps the network's view and the bridges' descriptors current, for ever.
    pub(crate) async fn run(self) {
        let network = self.network.clone();
        let circuits: Arc<KeptCircuits> = self.servers.circuits.clone();
        tokio::join!(
            self.keep_view_current(),
            bridge_descriptors::keep_current(&network, &circuits),
            circuits.expire()
        );
    }

    async fn keep_view_current(mut self) {
        let mut changes = self.network.changes();
        loop {
            self.network.awake().await;
            self.offer_view();
            let now = self.network.now();
            let requests = self.directory.requests(now);
            let until_refresh = self.directory.refresh_at().duration_since(now).ok();
            let pause = if requests.is_empty() {
                self.latest = None;
                self.failures = 0;
                self.refusal_pause = 0;
                until_refresh.unwrap_or_default()
            } else if self.network.guards().lacks_a_working_bridge() {
                self.wait_for_a_bridge().await;
                continue;
            } else if let Err(failure) = self.fetch(requests).await {
                self.report(&failure);
                self.offer_view();
                let pause = self.pause(&failure).min(until_refresh.unwrap_or(Duration::MAX));
                self.failures += 1;
                pause
            } else {
                continue;
            };
            if timeout(pause, changes.next()).await == Ok(NetworkChange::ClockJumped) {
                self.directory.refresh_now();
                self.failures = 0;
            }
        }
    }

    /// Waits until a bridge can be asked, or bridges are no longer in use.
    async fn wait_for_a_bridge(&mut self) {
        let guards = self.network.guards();
        let mut changes = guards.bridge_changes();
        while guards.lacks_a_working_bridge() {
            // A descriptor can also become valid as the clock moves.
            let _unchanged = timeout(BRIDGE_RECHECK, changes.changed()).await;
        }
        self.failures = 0;
        self.refusal_pause = 0;
    }

    fn offer_view(&mut self) {
        if let Some(candidates) = self.directory.take_guard_candidates() {
            self.network.guards().take_in_consensus(candidates);
        }
        if let Some(view) = off_reactor(|| self.directory.take_view()) {
            self.withheld = Some(view);
        }
        let has_waited_enough = self.failures >= MAX_FAILURES_WITHOUT_VIEW
            && self.network.directory().usable_view().is_none();
        let guards = self.network.guards();
        if let Some(view) =
            self.withheld.take_if(|view| has_waited_enough || guards.are_described_by(view))
        {
            self.network.set_view(view);
        }
    }

    fn pause(&mut self, failure: &Failure) -> Duration {
        use DirectoryError::{Obsolete, Untimely};
        // Whoever refuses our connections sees how soon the next comes, so this is tor's schedule.
        if self.servers.are_refusing() {
            let bound = (3 * self.refusal_pause).clamp(2, LONGEST_REFUSAL_PAUSE_SECONDS);
            self.refusal_pause = rand::random_range(1..bound);
            // The dial then waits for the next whole second.
            return Duration::from_secs(self.refusal_pause) - Duration::from_millis(500);
        }
        let soon = Duration::from_millis(200);
        let interval = self
            .directory
            .voting_interval()
            .filter(|_| self.network.directory().usable_view().is_some());
        let has_expired = self.directory.has_expired(self.network.now());
        let (first, longest) = match (failure, interval) {
            // Each attempt downloads a whole consensus, and only the operator can make one succeed.
            (Failure::Document(Obsolete(_) | Untimely), _) => (10 * soon, Duration::from_secs(600)),
            // An outage has just ended, and the failures so far were its doing.
            (Failure::Superseded, _) => (soon, 5 * soon),
            // A server that is behind needs time. But once ours has expired, we may be publishing
            // for the wrong time period, and another server may do better.
            (_, Some(interval)) if failure.is_excusable() && !has_expired => {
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
        let stuck = self.network.directory().usable_view().is_none() && self.failures >= 3;
        if (serious || stuck) && (self.failures + 1).is_power_of_two() {
            tracing::warn!("Cannot fetch the directory: {failure}. Trying again.");
        } else {
            tracing::debug!("A directory request failed: {failure}.");
        }
    }

    /// Sends all of `requests`, each to a server that is picked for it alone, as tor does.
    async fn fetch(&mut self, requests: Vec<Request>) -> Result<(), Failure> {
        let latest = self.latest.take().filter(|circuit| !circuit.is_closed());
        // Only the server that gave us a consensus may be asked, and blamed, for its key list.
        if latest.is_none() && requests.iter().any(Request::is_for_key_list) {
            requests.iter().for_each(|request| self.directory.request_failed(request));
            return Err(Error::Closed.into());
        }
        self.servers.find_first_guards();
        let outcomes = self.exchange(requests, latest).await;
        self.report_to_guards(outcomes)
    }

    /// Sends the requests, takes in the answers, and says how each server did. The key is `None` for
    /// fallbacks that were not reached.
    async fn exchange(
        &mut self,
        requests: Vec<Request>,
        latest: Option<Circuit>,
    ) -> HashMap<Option<ServerId>, Outcome> {
        let servers = &self.servers;
        let bootstrap = self.network.bootstrap();
        let parallel = requests.len().clamp(1, PARALLEL_REQUESTS);
        let mut connections = HashMap::<Option<ServerId>, _>::new();
        let mut exchanges = Vec::new();
        let holds_consensus = self.directory.voting_interval().is_some();
        for request in requests {
            let source = match latest.clone().filter(|_| request.follows_consensus()) {
                Some(circuit) => Source::Open(circuit),
                None => servers.pick(holds_consensus, self.failures, latest.as_ref()),
            };
            let mut guard = source.guard();
            let guards: Vec<_> = connections.keys().flatten().copied().collect();
            if guard.is_some_and(|guard| !guards.contains(&guard)) && guards.len() >= MOST_GUARDS {
                guard = guards.first().copied();
            }
            let connect = || servers.connect(source).boxed().shared();
            let connection = connections.entry(guard).or_insert_with(connect).clone();
            let exchange = async move {
                let circuit = connection.await.map_err(|failure| (guard, failure))?;
                let (percent, tag, summary) = request.bootstrap_step();
                bootstrap.reach(Phase { percent, tag, summary });
                let reply = get(&circuit, &request, parallel).await;
                Ok((circuit, request, reply))
            };
            exchanges.push(exchange.boxed());
        }

        let mut replies = stream::iter(exchanges).buffer_unordered(parallel);
        let mut outcomes = HashMap::<_, Outcome>::new();
        while let Some(exchanged) = replies.next().await {
            let (circuit, request, reply) = match exchanged {
                Ok(exchanged) => exchanged,
                Err((guard, failure)) => {
                    outcomes.entry(guard).or_insert(Outcome::new(None, Err(failure)));
                    continue;
                }
            };
            let server = circuit.link().peer().identity.map(|identity| identity.rsa);
            let outcome =
                outcomes.entry(server).or_insert(Outcome::new(Some(circuit.clone()), Ok(())));
            if outcome.is_final() {
                self.directory.request_failed(&request);
                continue;
            }
            outcome.gave_consensus |= request.is_for_consensus();
            // One missing document must not keep the others from being taken in.
            let taken = take_in(&mut self.directory, &request, reply, self.network.now());
            if let Some(seconds) = self.directory.take_clock_skew() {
                bootstrap.note_consensus_skew(seconds);
            }
            match taken {
                Err(failure) if !failure.is_excusable() => {
                    outcome.result = Err(failure);
                    circuit.close();
                }
                Err(failure) if !request.is_optional() => outcome.result = Err(failure),
                _ => {}
            }
        }
        outcomes
    }

    /// Tells the guard algorithm how each server did, and returns the gravest failure.
    fn report_to_guards(
        &mut self,
        outcomes: HashMap<Option<ServerId>, Outcome>,
    ) -> Result<(), Failure> {
        let is_unproven =
            self.directory.requests(self.network.now()).iter().any(Request::is_for_key_list);
        let mut failures = Vec::new();
        for (id, Outcome { circuit, result, gave_consensus }) in outcomes {
            if let Some(server) =
                circuit.as_ref().and_then(|circuit| circuit.path().first().cloned())
                && !is_unproven
                && !result.as_ref().is_err_and(|it| it.is_excusable() || it.is_in_transit())
            {
                self.network.guards().note_directory_result(server.identity(), result.is_ok());
            }
            match result {
                Ok(()) if gave_consensus || self.latest.is_none() => self.latest = circuit,
                Ok(()) => {}
                Err(failure) => {
                    let is_our_fault = matches!(failure, Failure::Network(Error::Local(_)));
                    if let Some(id) = id.filter(|_| !is_our_fault && !failure.is_excusable()) {
                        self.servers.note_failure(id);
                    }
                    failures.push(failure);
                }
            }
        }
        let Some(gravest) = failures.into_iter().min_by_key(Failure::is_excusable) else {
            return Ok(());
        };
        self.latest = None;
        Err(gravest)
    }
}

/// How one server did with its share of the requests.
struct Outcome {
    circuit: Option<Circuit>,
    result: Result<(), Failure>,
    gave_consensus: bool,
}

impl Outcome {
    fn new(circuit: Option<Circuit>, result: Result<(), Failure>) -> Self {
        Self { circuit, result, gave_consensus: false }
    }

    /// Whether it has failed so that we want no more from it.
    fn is_final(&self) -> bool {
        self.result.as_ref().is_err_and(|failure| !failure.is_excusable())
    }
}

/// The answer to `request`, which is one of `parallel`.
async fn get(circuit: &Circuit, request: &Request, parallel: usize) -> Result<Vec<u8>, Error> {
    let limit = MAX_DOCUMENT_BYTES.min(MAX_BYTES_IN_FLIGHT / parallel);
    let timeout_factor = parallel.div_ceil(REQUESTS_PER_TIMEOUT) as u32;
    let headers = request.headers(http::ENCODINGS);
    let reply = http::get_beside_others(circuit, &request.path, &headers, limit, timeout_factor);
    timeout(timeout_factor * REQUEST_TIMEOUT, reply).await?
}

fn take_in(
    directory: &mut Directory,
    request: &Request,
    reply: Result<Vec<u8>, Error>,
    now: SystemTime,
) -> Result<(), Failure> {
    match reply {
        Ok(body) => Ok(off_reactor(|| directory.receive(request, body, now, &mut rand::rng()))?),
        Err(error) => {
            directory.request_failed(request);
            // Being behind is no excuse for lacking the list of a consensus just served.
            let withheld = request.is_for_key_list() && matches!(error, Error::Status(_));
            Err(if withheld { DirectoryError::Unlisted.into() } else { error.into() })
        }
    }
}
