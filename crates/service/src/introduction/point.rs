//! The life of one introduction point: established, listed, worn out, and closed.

use std::sync::Arc;
use std::time::Duration;

use tearless_channel::events::ServiceStep;
use tearless_channel::{Circuit, Error, Role};
use tearless_circuits::Race;
use tearless_dir::{Purpose, View};
use tearless_host::Backoff;
use tearless_proto::onion::{Descriptor, IntroductionPoint, Offer, establish_intro};
use tearless_proto::{Target, Violation};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tor_llcrypto::pk::ed25519::Keypair;

use super::Gate;
use super::kept::Terms;
use crate::Running;

/// How often relays may end a known point's circuit before the point is given up. Each new path is
/// a chance for a hostile point's accomplice to be next to a vanguard.
const MAX_RETRIES: u32 = 3;
/// The requests that a worn-out point still takes, from clients who hold the old descriptor.
const SURPLUS_REQUESTS: usize = 16_384;
const REQUEST_HOPS: u32 = 4;
const MAX_REQUESTS: u32 = 1 << 20;

/// What a point tells its keeper, with its authentication key.
#[derive(Clone, Copy)]
pub(super) enum News {
    Up,
    Down,
    /// Down, because our own link has failed. A point at another relay would be no better off.
    CutOff,
    WornOut,
}

pub(super) struct Point {
    pub(super) service: Arc<Running>,
    pub(super) terms: Terms,
    pub(super) gate: Arc<Gate>,
    pub(super) keeper: mpsc::Sender<([u8; 32], News)>,
    /// Whether clients may know of it. If not, any other relay would do as well.
    pub(super) is_known: bool,
}

impl Terms {
    /// Makes keys for a point at `relay`.
    pub(super) fn new(
        service: &Running,
        view: &View,
        relay: Target,
        offer: Offer,
        purpose: [u8; 32],
    ) -> Option<Self> {
        // Random limits keep a point's life from telling how busy the service is.
        let draw = |what: &str, least, most, cap| {
            let least = view.params().get(&format!("hs_intro_min_{what}"), least, 1..=cap);
            let most = view.params().get(&format!("hs_intro_max_{what}"), most, least..=cap);
            rand::random_range(least..=most)
        };
        let (created, lifetime) =
            (service.network.now(), draw("lifetime", 18 * 3600, 24 * 3600, u32::MAX));
        let mut secrets = zeroize::Zeroizing::new([[0; 32]; 2]);
        rand::Rng::fill_bytes(&mut tearless_host::key_rng(), secrets.as_flattened_mut());
        Some(Self {
            secrets,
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
        Keypair::from_bytes(&self.secrets[0])
    }

    /// What admission needs of the point, and its entry in the descriptor.
    pub(super) fn open(&self) -> (Gate, IntroductionPoint) {
        let encryption_key = tearless_proto::X25519Secret::from_bytes(&self.secrets[1]);
        let entry = IntroductionPoint {
            specifiers: self.relay.clone(),
            onion_key: self.onion_key,
            auth_key: self.auth_key().verifying_key().to_bytes(),
            encryption_key: *encryption_key.public(),
        };
        (Gate::new(entry.auth_key, encryption_key, self.offer), entry)
    }
}

impl Point {
    /// Serves requests until the point fails for good, or no client can still know of it.
    pub(super) async fn run(mut self) {
        let left = self.terms.expires.duration_since(self.service.network.now());
        let expires = Instant::now() + left.unwrap_or_default();
        let mut failures = 0;
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
        let mut stranded: Option<Circuit> = None;
        loop {
            // Its link may only be slow. Closing it first would have the point turn visitors away.
            let established = tokio::select! {
                established = self.establish() => established,
                never = self.drain(stranded.take()) => never,
            };
            let error = match established {
                Ok(circuit) => {
                    self.is_known = true;
                    self.tell(News::Up).await;
                    let serve = circuit.unless_stranded(self.serve(&circuit, expires));
                    let Err(error) = serve.await else { return };
                    tracing::debug!("{} lost an introduction circuit: {error}.", self.service);
                    self.service.report(ServiceStep::IntroductionLost);
                    stranded = circuit.is_stranded().then_some(circuit);
                    error
                }
                Err(error) => error,
            };
            // The same relay and keys keep the descriptors that clients hold valid. The loss of our
            // own link says nothing about that relay.
            let is_local = stranded.is_some() || matches!(error, Error::Link(_) | Error::Closed);
            failures += u32::from(!is_local);
            if !self.is_known || failures > MAX_RETRIES || self.is_worn_out(expires) {
                return;
            }
            self.tell(if is_local { News::CutOff } else { News::Down }).await;
            if !is_local {
                backoff.wait().await;
            }
        }
    }

    async fn establish(&self) -> Result<Circuit, Error> {
        let (service, network, began) = (&self.service, &self.service.network, Instant::now());
        let (auth_key, limit) = (self.terms.auth_key(), service.setup().config.introduction_limit);
        let attempt = async {
            let view = network.view().await;
            let relay = view.relay(self.terms.relay.identity());
            let relay =
                relay.or_else(|| view.named_by_peer(&self.terms.relay, self.terms.onion_key));
            let purpose =
                Purpose::Onion(relay.as_ref().ok_or(Violation::Malformed("introduction point"))?);
            // A new point has rivals at other relays, and needs none at its own.
            let paths = if self.is_known { 3 } else { 1 };
            let build = |pace, _| async move {
                service.introduction_paths.take(service.setup().config.introduction_points).await;
                network.try_circuit(Role::ServiceIntroduction, purpose, &pace).await
            };
            let circuit = Race::new(network).first_success(paths, build).await?;
            circuit.assign_to(service.identity.address);
            let request = circuit
                .establish_introduction(|binding| establish_intro(&auth_key, binding, limit));
            let answer = timeout(network.build_timeout(), circuit.unless_stranded(request));
            tokio::select! {
                biased;
                answer = answer => answer??,
                () = self.list_ahead_of_answer(), if !self.is_known => {}
            }
            Ok::<_, Error>(circuit)
        };
        let outcome = attempt.await;
        service.report(match &outcome {
            Ok(_) => ServiceStep::IntroductionEstablished(began.elapsed()),
            Err(error) => {
                tracing::debug!("An introduction point failed: {error}.");
                ServiceStep::IntroductionFailed
            }
        });
        outcome
    }

    /// The request is on its way, and will be at the point before a descriptor can be at a directory.
    /// So the upload need not wait for the answer, unless that turns out to be overdue. Never returns.
    async fn list_ahead_of_answer(&self) {
        let network = &self.service.network;
        if network.config().tuning.prompt_publication {
            self.tell(News::Up).await;
            sleep(network.patience(REQUEST_HOPS)).await;
            self.tell(News::Down).await;
        }
        std::future::pending().await
    }

    fn is_worn_out(&self, expires: Instant) -> bool {
        self.gate.count() >= self.terms.max_requests as usize
            || expires <= Instant::now()
            || self.gate.is_shut()
    }

    async fn serve(&self, circuit: &Circuit, expires: Instant) -> Result<(), Error> {
        let submit = |requests| self.service.setup().admission.submit(&self.gate, requests);
        while !self.is_worn_out(expires) {
            tokio::select! {
                requests = circuit.next_introductions() => submit(requests?),
                () = sleep_until(expires) => {}
            }
        }
        self.tell(News::WornOut).await;
        let closes = Instant::now() + Descriptor::LIFETIME;
        while self.gate.count() < self.terms.max_requests as usize + SURPLUS_REQUESTS
            && !self.gate.is_shut()
            && let Ok(requests) = timeout_at(closes, circuit.next_introductions()).await
        {
            submit(requests?);
        }
        Ok(())
    }

    /// Serves whatever still comes over a circuit that is being replaced. Never returns.
    async fn drain<T>(&self, circuit: Option<Circuit>) -> T {
        while let Some(circuit) = &circuit
            && self.gate.count() < self.terms.max_requests as usize
            && let Ok(requests) = circuit.next_introductions().await
        {
            self.service.setup().admission.submit(&self.gate, requests);
        }
        std::future::pending().await
    }

    async fn tell(&self, news: News) {
        let _keeper_is_gone = self.keeper.send((self.gate.auth_key, news)).await;
    }
}
