//! The life of one introduction point: established, listed, worn out, and closed.

use std::sync::Arc;
use std::time::Duration;

use tearless_dir::{Purpose, View};
use tearless_net::{Backoff, Circuit, Error};
use tearless_proto::onion::{Descriptor, IntroductionPoint, Offer, establish_intro};
use tearless_proto::{Target, X25519Secret};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use tor_llcrypto::pk::ed25519::Keypair;

use crate::Running;
use crate::admission::Gate;

/// How often in a row a listed point's circuit is rebuilt before the point is given up.
const MAX_RETRIES: u32 = 3;
/// A circuit that lasted this long did not count as a failure.
const STEADY: Duration = Duration::from_secs(60);
/// The requests that a worn-out point still takes, from clients who hold the old descriptor.
const SURPLUS_REQUESTS: usize = 16_384;

/// What a point tells its keeper, with its authentication key.
#[derive(Clone, Copy)]
pub(super) enum News {
    Established,
    WornOut,
}

pub(super) struct Point {
    service: Arc<Running>,
    relay: Target,
    auth_key: Keypair,
    gate: Arc<Gate>,
    max_requests: usize,
    expires: Instant,
    worn_out: bool,
    keeper: mpsc::Sender<([u8; 32], News)>,
}

impl Point {
    /// Makes keys for a point at `relay`, and returns with it its entry in the descriptor.
    pub(super) fn new(
        service: Arc<Running>,
        view: &View,
        relay: Target,
        offer: Offer,
        keeper: mpsc::Sender<([u8; 32], News)>,
    ) -> Option<(Self, IntroductionPoint)> {
        let rng = &mut tearless_net::key_rng();
        let (auth_key, encryption_key) = (Keypair::generate(rng), X25519Secret::generate(rng));
        let entry = IntroductionPoint {
            specifiers: relay.specifiers.clone(),
            onion_key: relay.onion_key?,
            auth_key: auth_key.verifying_key().to_bytes(),
            encryption_key: *encryption_key.public(),
        };
        // Random limits keep a point's life from telling how busy the service is.
        let draw = |what: &str, least, most, cap| {
            let least = view.params().get(&format!("hs_intro_min_{what}"), least, 1..=cap);
            let most = view.params().get(&format!("hs_intro_max_{what}"), most, least..=cap);
            rand::random_range(least..=most)
        };
        let lifetime = draw("lifetime", 18 * 3600, 24 * 3600, u32::MAX);
        let point = Self {
            gate: Gate::new(entry.auth_key, encryption_key, offer).into(),
            max_requests: draw("introduce2", 16_384, 32_768, 1 << 20) as usize,
            expires: Instant::now() + Duration::from_secs(lifetime.into()),
            worn_out: false,
            service,
            relay,
            auth_key,
            keeper,
        };
        Some((point, entry))
    }

    /// Serves requests until the point fails for good, or no client can still know of it.
    pub(super) async fn run(mut self) {
        let Some(mut circuit) = self.establish().await else { return };
        self.tell(News::Established).await;
        let mut failures = 0;
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(2));
        loop {
            let since = Instant::now();
            let Err(error) = self.serve(&circuit).await else { return };
            tracing::debug!("{} lost an introduction circuit: {error}.", self.service);
            if since.elapsed() >= STEADY {
                failures = 0;
            }
            // The same relay and keys keep the descriptors that clients hold valid.
            circuit = loop {
                failures += 1;
                if failures > MAX_RETRIES || self.worn_out {
                    return;
                }
                backoff.wait().await;
                if let Some(circuit) = self.establish().await {
                    break circuit;
                }
            };
        }
    }

    async fn establish(&self) -> Option<Circuit> {
        let (network, limit) = (&self.service.network, self.service.config.introduction_limit);
        let attempt = async {
            let circuit = network.circuit(Purpose::Onion(&self.relay)).await?;
            let request = circuit
                .establish_introduction(|binding| establish_intro(&self.auth_key, binding, limit));
            timeout(network.build_timeout(), request).await??;
            Ok::<_, Error>(circuit)
        };
        let log = |error: &Error| tracing::debug!("An introduction point failed: {error}.");
        attempt.await.inspect_err(log).ok()
    }

    async fn serve(&mut self, circuit: &Circuit) -> Result<(), Error> {
        while !self.worn_out {
            tokio::select! {
                requests = circuit.next_introductions() => self.service.admission.submit(&self.gate, requests?),
                () = sleep_until(self.expires) => {}
            }
            self.worn_out =
                self.gate.count() >= self.max_requests || self.expires <= Instant::now();
        }
        self.tell(News::WornOut).await;
        let closes = Instant::now() + Descriptor::LIFETIME;
        while self.gate.count() < self.max_requests + SURPLUS_REQUESTS
            && let Ok(requests) = timeout_at(closes, circuit.next_introductions()).await
        {
            self.service.admission.submit(&self.gate, requests?);
        }
        Ok(())
    }

    async fn tell(&self, news: News) {
        let _keeper_is_gone =
            self.keeper.send((self.auth_key.verifying_key().to_bytes(), news)).await;
    }
}
