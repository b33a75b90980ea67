//! Establishes one introduction point, passes its requests to admission, and builds its circuit
//! again when that is lost
//! (<https://spec.torproject.org/rend-spec/introduction-protocol.html#EST_INTRO>).

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_channel::events::ServiceStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::{AttemptTimer, HedgedAttempts, RuleChanges};
use tearless_dir::{Purpose, View};
use tearless_host::{Backoff, lock};
use tearless_proto::onion::{
    Descriptor, IntroductionPoint, RateLimit, ServiceCapabilities, establish_intro,
};
use tearless_proto::{Target, Violation, X25519Secret};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::pk::ed25519::Keypair;
use zeroize::Zeroizing;

use super::rate_limit::{PointId, RateLimiter};
use crate::admission::IntroPoint;
use crate::replay::ReplayCache;
use crate::replay::point_file::{AuthKeySeed, EncryptionSecret, IntroPointParams};
use crate::running::Running;

/// How often relays may end a known introduction point's circuit before the point is given up. Each
/// new path is a chance for a hostile point's accomplice to be next to a vanguard.
const MAX_RETRIES: u32 = 3;
/// The requests that a worn-out introduction point still takes, from clients who hold the old
/// descriptor.
const SURPLUS_REQUESTS: usize = 16_384;
/// A circuit that is destroyed after this many requests may have overflowed a relay's queue.
const FLOODED_REQUESTS: usize = 64;
/// The first and the longest pause after an overflow. A hostile introduction point can fake one,
/// and must not choose how fast we build circuits. Meanwhile the point refuses visitors, who go to
/// the next.
const FIRST_OVERFLOW_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_OVERFLOW_PAUSE: Duration = Duration::from_secs(10);
/// A circuit that lasts this long starts those pauses afresh.
const STEADY: Duration = Duration::from_secs(60);
/// How often the same path is tried before another is drawn.
const REBUILDS: u32 = 3;
/// The relays that ESTABLISH_INTRO passes.
const REQUEST_HOPS: u32 = 4;
/// The most requests that a consensus can let one introduction point serve.
const MAX_REQUESTS: u32 = 1 << 20;

/// Tells the set of a change to the introduction point with this authentication key.
pub(super) struct Report {
    pub(super) auth_key: [u8; 32],
    pub(super) change: Change,
    /// The set drops this as it takes the change in.
    pub(super) heard: oneshot::Sender<()>,
}

/// What has happened to an introduction point.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Up,
    Down,
    /// Down, because our own link has failed. An introduction point at another relay would be no
    /// better off.
    CutOff,
    /// Down, because a flood has overflowed its circuit. The flood would follow it to another
    /// relay.
    Overflowed,
    /// It has served its share of requests, or its time is over.
    WornOut,
}

/// The task of one introduction point.
pub(super) struct Establisher {
    pub(super) service: Arc<Running>,
    pub(super) params: IntroPointParams,
    pub(super) point: Arc<IntroPoint>,
    pub(super) reports: mpsc::Sender<Report>,
    /// It closes when the set has enough introduction points without this one.
    pub(super) membership: watch::Receiver<()>,
    /// Whether clients may know of it. If not, any other relay would do as well.
    pub(super) is_known: bool,
    pub(super) period: TimePeriod,
    pub(super) rate_limiter: Arc<Mutex<RateLimiter>>,
    /// The requests a second that our link can drain from each introduction point, if that is a
    /// limit.
    pub(super) link_limit: watch::Receiver<Option<u32>>,
    /// Once it is worn out, when the last descriptor that lists it will have expired.
    pub(super) closes: Option<Instant>,
}

/// Why an introduction point's circuit is no longer served.
enum Ending {
    /// No client can still know of the introduction point, or it can take no more requests.
    Finished,
    /// The introduction point must keep to another limit, and is told one only when a circuit is
    /// established.
    NewLimit,
    Overflowed,
    /// The options that choose relays no longer allow its path.
    RuledOut,
    Lost(Error),
}

impl IntroPointParams {
    /// Makes keys for an introduction point at `relay`.
    pub(super) fn new(
        service: &Running,
        view: &View,
        relay: Target,
        offer: ServiceCapabilities,
        purpose: [u8; 32],
    ) -> Option<Self> {
        // Random limits keep an introduction point's life from telling how busy the service is.
        let draw = |what: &str, least, most, cap| {
            let least = view.params().get(&format!("hs_intro_min_{what}"), least, 1..=cap);
            let most = view.params().get(&format!("hs_intro_max_{what}"), most, least..=cap);
            rand::random_range(least..=most)
        };
        let created = service.network.now();
        let lifetime = draw("lifetime", 18 * 3600, 24 * 3600, u32::MAX);
        let random_key = || {
            let mut key = Zeroizing::new([0; 32]);
            rand::Rng::fill_bytes(&mut tearless_host::key_rng(), &mut key[..]);
            key
        };
        Some(Self {
            auth_seed: AuthKeySeed(random_key()),
            encryption_secret: EncryptionSecret(random_key()),
            onion_key: relay.onion_key?,
            relay: relay.specifiers,
            offer,
            purpose,
            max_requests: draw("introduce2", 16_384, 32_768, MAX_REQUESTS),
            created,
            expires: created + Duration::from_secs(lifetime.into()),
        })
    }

    fn auth_key(&self) -> Keypair {
        Keypair::from_bytes(&self.auth_seed.0)
    }

    /// What admission needs of the introduction point, and its entry in the descriptor.
    pub(super) fn open(&self, period: Option<TimePeriod>) -> (IntroPoint, IntroductionPoint) {
        let encryption_key = X25519Secret::from_bytes(&self.encryption_secret.0);
        let entry = IntroductionPoint {
            specifiers: self.relay.clone(),
            onion_key: self.onion_key,
            auth_key: self.auth_key().verifying_key().to_bytes(),
            encryption_key: *encryption_key.public(),
        };
        let point = IntroPoint {
            auth_key: entry.auth_key,
            encryption_key,
            offer: self.offer,
            period,
            replay_cache: ReplayCache::default(),
        };
        (point, entry)
    }
}

impl Establisher {
    /// Serves requests until the introduction point fails for good, or no client can still know of
    /// it. What only some steps need is boxed, so that a point which just serves stays small.
    pub(super) async fn run(mut self: Box<Self>) {
        let left = self.params.expires.duration_since(self.service.network.now());
        let expires = Instant::now() + left.unwrap_or_default();
        let mut failures = 0;
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
        // The circuit that is being replaced may still bring requests. Closing it first would have
        // the introduction point turn visitors away.
        let mut earlier: Option<Circuit> = None;
        let mut keeps_path = false;
        let overflow_backoff = || Backoff::new(FIRST_OVERFLOW_PAUSE, LONGEST_OVERFLOW_PAUSE);
        let mut after_overflow = overflow_backoff();
        loop {
            Box::pin(self.wait_for_paths(&mut earlier)).await;
            let mut rule_changes = self.service.network.rule_changes();
            self.link_limit.mark_unchanged();
            let same_path = earlier.clone().filter(|_| std::mem::take(&mut keeps_path));
            let established = tokio::select! {
                established = Box::pin(self.establish(same_path.as_ref())) => established,
                never = Box::pin(self.drain(earlier.take())) => never,
            };
            let error = match established {
                _ if self.is_dismissed() => return,
                Ok(circuit) => {
                    drop(same_path);
                    self.is_known = true;
                    self.report(Change::Up).await;
                    let began = Instant::now();
                    match self.serve(&circuit, expires, &mut rule_changes).await {
                        Ending::Finished => return,
                        Ending::Lost(error) => {
                            tracing::debug!(
                                "{} lost an introduction circuit: {error}.",
                                self.service
                            );
                            self.service.report(ServiceStep::IntroductionLost);
                            error
                        }
                        // The same relay and keys on a new path keep the descriptor as it is.
                        Ending::RuledOut => {
                            earlier = Some(circuit);
                            continue;
                        }
                        // Anyone can cause these two, so neither counts against the introduction
                        // point or draws a path.
                        Ending::NewLimit => {
                            after_overflow = overflow_backoff();
                            earlier = Some(circuit);
                            keeps_path = true;
                            continue;
                        }
                        Ending::Overflowed => {
                            if began.elapsed() > STEADY {
                                after_overflow = overflow_backoff();
                            }
                            Box::pin(self.wait_after_overflow(after_overflow.pause())).await;
                            earlier = Some(circuit);
                            keeps_path = true;
                            continue;
                        }
                    }
                }
                Err(error) => error,
            };
            // The same relay and keys keep the descriptors that clients hold valid. The loss of our
            // own link says nothing about that relay.
            let is_local = matches!(error, Error::Link(_) | Error::Local(_) | Error::Closed);
            failures += u32::from(!is_local);
            if !self.is_known || failures > MAX_RETRIES || self.is_worn_out(expires) {
                return;
            }
            self.report(if is_local { Change::CutOff } else { Change::Down }).await;
            if !is_local {
                backoff.wait().await;
            }
        }
    }

    /// Waits while the options leave no path to any relay, and closes the `earlier` circuit if so.
    /// Another introduction point would be no better off, and clients still know this one.
    async fn wait_for_paths(&self, earlier: &mut Option<Circuit>) {
        let network = &self.service.network;
        let mut changes = network.rule_changes();
        while let Some(view) = network.directory().usable_view()
            && network.check_onion_paths(&view).is_err()
        {
            *earlier = None;
            self.report(Change::CutOff).await;
            network.until_paths_may_differ(&mut changes, &view).await;
        }
    }

    /// Pauses after an overflow. A new rate limit ends the pause, since it stops further overflows.
    async fn wait_after_overflow(&mut self, pause: Duration) {
        self.service.report(ServiceStep::IntroductionLost);
        self.report(Change::Overflowed).await;
        let _time_is_up = timeout(pause, self.link_limit.changed()).await;
        self.service.network.wait_for_background_rate().await;
    }

    /// Makes the introduction point a circuit: along the path of `earlier` if there is one, or else
    /// a new path.
    async fn establish(&self, earlier: Option<&Circuit>) -> Result<Circuit, Error> {
        let began = Instant::now();
        let outcome = match earlier {
            Some(earlier) => Box::pin(self.establish_again(earlier)).await,
            None => self.establish_on_new_path().await,
        };
        if self.is_dismissed() {
            return outcome;
        }
        self.service.report(match &outcome {
            Ok(_) => ServiceStep::IntroductionEstablished(began.elapsed()),
            Err(error) => {
                tracing::debug!("An introduction point failed: {error}.");
                ServiceStep::IntroductionFailed
            }
        });
        outcome
    }

    async fn establish_on_new_path(&self) -> Result<Circuit, Error> {
        let circuit = self.draw_circuit().await?;
        // ESTABLISH_INTRO will be at the introduction point before a descriptor can be at a
        // directory, so the upload need not wait for the answer.
        if !self.is_known {
            self.report(Change::Up).await;
        }
        if self.is_dismissed() {
            self.service.network.keep_unused(circuit);
            return Err(Error::Closed);
        }
        self.request(circuit).await
    }

    fn is_dismissed(&self) -> bool {
        self.membership.has_changed().is_err()
    }

    /// The flood may overflow the new circuit too, before we hear that it is established.
    async fn establish_again(&self, earlier: &Circuit) -> Result<Circuit, Error> {
        let attempt = async || self.request(self.service.network.rebuild(earlier).await?).await;
        for _ in 1..REBUILDS {
            match attempt().await {
                Err(Error::Destroyed) => {}
                outcome => return outcome,
            }
        }
        attempt().await
    }

    async fn draw_circuit(&self) -> Result<Circuit, Error> {
        let service = &self.service;
        let network = &self.service.network;
        let view = network.directory().view().await;
        let relay = view.relay(self.params.relay.identity());
        let relay = relay.or_else(|| view.named_by_peer(&self.params.relay, self.params.onion_key));
        let purpose =
            Purpose::Onion(relay.as_ref().ok_or(Violation::Malformed("introduction point"))?);
        // If a new introduction point is overdue the set opens another, so it needs no hedged
        // attempt.
        let paths = if self.is_known { 3 } else { 1 };
        let build = |timer: AttemptTimer, _| async move {
            timer.name_service(service.identity.address);
            let points = service.setup().config.introduction_points;
            let mut membership = self.membership.clone();
            tokio::select! {
                biased;
                () = service.introduction_paths.take(points) => {}
                _ = membership.changed() => return Err(Error::Closed),
            }
            network.try_circuit(Role::ServiceIntroduction, purpose, &timer).await
        };
        HedgedAttempts::new(network).first_success(paths, build).await
    }

    /// Sends ESTABLISH_INTRO, and waits for the answer.
    async fn request(&self, circuit: Circuit) -> Result<Circuit, Error> {
        let auth_key = self.params.auth_key();
        let configured = self.service.setup().config.introduction_limit;
        let limit = stricter(configured, *self.link_limit.borrow());
        circuit.assign_to(self.service.identity.address);
        let request =
            circuit.establish_introduction(|binding| establish_intro(&auth_key, binding, limit));
        let answer = timeout(self.service.network.timeouts().configured(), request);
        tokio::select! {
            biased;
            answer = answer => answer??,
            () = self.report_if_overdue(), if !self.is_known => {}
        }
        Ok(circuit)
    }

    /// Takes back the early `Up` if the answer to ESTABLISH_INTRO is overdue. Never returns.
    async fn report_if_overdue(&self) {
        sleep(self.service.network.timeouts().estimate(REQUEST_HOPS)).await;
        self.report(Change::Down).await;
        std::future::pending().await
    }

    fn is_worn_out(&self, expires: Instant) -> bool {
        self.point.replay_cache.count() >= self.params.max_requests as usize
            || expires <= Instant::now()
            || self.point.replay_cache.is_closed()
    }

    /// Passes the requests from `circuit` to admission, until there is a reason to stop.
    async fn serve(
        &mut self,
        circuit: &Circuit,
        expires: Instant,
        rule_changes: &mut RuleChanges,
    ) -> Ending {
        let mut received = 0;
        loop {
            if self.closes.is_none() && self.is_worn_out(expires) {
                self.closes = Some(Instant::now() + Descriptor::LIFETIME);
                self.report(Change::WornOut).await;
            }
            if self.point.replay_cache.count()
                >= self.params.max_requests as usize + SURPLUS_REQUESTS
                || self.point.replay_cache.is_closed()
                || self.closes.is_some_and(|closes| closes <= Instant::now())
            {
                return Ending::Finished;
            }
            let requests = tokio::select! {
                requests = circuit.next_introductions() => requests,
                Ok(()) = self.link_limit.changed() => return Ending::NewLimit,
                () = self.service.network.until_ruled_out(rule_changes, circuit) => {
                    return Ending::RuledOut;
                }
                () = sleep_until(self.closes.unwrap_or(expires)) => continue,
            };
            match requests {
                Ok(requests) => {
                    received += requests.len();
                    self.submit(circuit, requests);
                }
                Err(Error::Destroyed | Error::Overloaded) if received >= FLOODED_REQUESTS => {
                    return Ending::Overflowed;
                }
                Err(error) => return Ending::Lost(error),
            }
        }
    }

    fn submit(&self, circuit: &Circuit, requests: Vec<Vec<u8>>) {
        let shed = circuit.take_shed_introductions();
        let count = requests.len() as u32 + shed;
        let point = PointId { period: self.period.interval_num(), auth_key: self.point.auth_key };
        lock(&self.rate_limiter).note_requests(&point, count, tearless_host::now());
        let admission = &self.service.setup().admission;
        admission.count_shed(shed);
        admission.submit(&self.point, requests);
    }

    /// Serves whatever still comes over a circuit that is being replaced. One that the rules no
    /// longer allow is closed if its successor takes longer than a circuit may. Never returns.
    async fn drain<T>(&self, circuit: Option<Circuit>) -> T {
        let network = &self.service.network;
        let is_ruled_out = circuit.as_ref().is_some_and(|it| !network.obeys_rules(it));
        let serve = async {
            while let Some(circuit) = &circuit
                && self.point.replay_cache.count() < self.params.max_requests as usize
                && let Ok(requests) = circuit.next_introductions().await
            {
                self.submit(circuit, requests);
            }
        };
        if !is_ruled_out {
            serve.await;
        } else {
            let _time_is_up = timeout(network.timeouts().configured(), serve).await;
            drop(circuit);
            self.report(Change::CutOff).await;
        }
        std::future::pending().await
    }

    /// Tells the set of `change`, and waits until it has heard.
    async fn report(&self, change: Change) {
        let (heard, until_heard) = oneshot::channel();
        let report = Report { auth_key: self.point.auth_key, change, heard };
        let _the_set_is_gone = self.reports.send(report).await;
        let _dropped = until_heard.await;
    }
}

/// The lower of the operator's limit and the link's. A configured rate or burst of 0 is no limit.
fn stricter(configured: Option<RateLimit>, link: Option<u32>) -> Option<RateLimit> {
    let Some(link) = link.map(u64::from) else { return configured };
    let is_lower = |limit: &RateLimit| (1..=link).contains(&limit.per_second) && limit.burst > 0;
    configured.filter(is_lower).or(Some(RateLimit { per_second: link, burst: link }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_links_limit_never_loosens_the_operators() {
        let limit = |per_second, burst| Some(RateLimit { per_second, burst });
        assert_eq!(stricter(limit(25, 200), None), limit(25, 200));
        assert_eq!(stricter(limit(25, 200), Some(70)), limit(25, 200));
        for looser in [None, limit(0, 0), limit(500, 500)] {
            assert_eq!(stricter(looser, Some(70)), limit(70, 70));
        }
    }
}
