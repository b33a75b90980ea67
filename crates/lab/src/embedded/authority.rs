//! A directory authority for a network of its own. It has no peers, so it does not vote: at each
//! interval it signs a consensus of the relays that it can reach, and the list of their
//! post-quantum keys (<https://spec.torproject.org/dir-spec/computing-consensus.html>).

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use futures::future::join_all;
use tearless_circuits::Network;
use tearless_dir::{Certificate, Documents};
use tearless_host::{Clock, key_rng, lock};
use tearless_proto::certified::{KeyList, MlDsaId, MlDsaSecret, RelayCertificate};
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tor_checkable::{SelfSigned, TimeBound};
use tor_llcrypto::pk::rsa::KeyPair;
use tor_netdoc::doc::authcert::AuthCert;
use tor_netdoc::doc::routerdesc::RouterDesc;

use super::consensus::{Draft, FLAGS, FLAGS_OF_GUARDS_ONLY, FLAGS_OF_NO_GUARDS, Listed};
use super::pins::Pins;
use super::{Layout, absent};

const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_RELAYS: usize = 1000;
/// How long the relays are probed for the first consensus. One that is still starting on a busy
/// machine can miss a probe, and would then be left out until the next vote.
const FIRST_PROBING: Duration = Duration::from_secs(50);
const PROBE_PAUSE: Duration = Duration::from_secs(1);
/// A shared random value, like a time period, lasts this many votes.
const VOTES_PER_RUN: u64 = 24;

pub(super) struct Authority {
    layout: Layout,
    /// If there are any, the relays at these addresses are the guards, and nothing else.
    only_guards: Vec<SocketAddr>,
    clock: Clock,
    signing_key: KeyPair,
    certificate: Certificate,
    ml_dsa: MlDsaSecret,
    pins: Mutex<Pins>,
    /// The relays that have published, by RSA identity, which is the order of a consensus.
    relays: watch::Sender<BTreeMap<[u8; 20], Listed>>,
    documents: Mutex<Option<Arc<Documents>>>,
}

impl Authority {
    /// Makes keys that last as long as this process.
    pub(super) fn new(layout: &Layout, only_guards: Vec<SocketAddr>, clock: Clock) -> Result<Self> {
        let identity = KeyPair::generate(&mut key_rng())?;
        let signing_key = KeyPair::generate(&mut key_rng())?;
        let now = clock.now();
        let certificate = AuthCert::new_base(&identity, &signing_key, now - DAY, now + 3650 * DAY)?;
        let fingerprint = |key: &KeyPair| key.to_public_key().to_rsa_identity().to_bytes();
        let certificate = Certificate {
            authority: fingerprint(&identity),
            signing_key: fingerprint(&signing_key),
            text: certificate.encode_sign(&identity)?.as_str().as_bytes().into(),
        };
        Ok(Self {
            layout: layout.clone(),
            only_guards,
            clock,
            signing_key,
            certificate,
            ml_dsa: MlDsaSecret::generate(&mut key_rng()),
            pins: Mutex::default(),
            relays: Default::default(),
            documents: Mutex::default(),
        })
    }

    pub(super) fn signer(&self) -> [u8; 20] {
        self.certificate.authority
    }

    pub(super) fn pin(&self) -> MlDsaId {
        self.ml_dsa.id()
    }

    /// The relays that have published a descriptor.
    pub(super) fn targets(&self) -> Vec<Target> {
        self.relays.borrow().values().map(|relay| relay.target.clone()).collect()
    }

    /// Signs the first consensus as soon as `expected` relays are known, and one each interval after.
    pub(super) async fn keep_voting(self: Arc<Self>, network: Network, expected: usize) {
        let _never_closed =
            self.relays.subscribe().wait_for(|relays| relays.len() >= expected).await.map(drop);
        let interval = self.layout.vote_interval.as_secs();
        let mut shared_random = BTreeMap::new();
        let mut absent = absent::generate(self.layout.absent_relays);
        let began = Instant::now();
        loop {
            let reachable = self.reachable(&network).await;
            let is_first = lock(&self.documents).is_none();
            if is_first && reachable.len() < expected && began.elapsed() < FIRST_PROBING {
                sleep(PROBE_PAUSE).await;
                continue;
            }
            let mut running = [reachable, absent.clone()].concat();
            running.sort_by_key(|relay| relay.target.identity().rsa);
            let now = self.clock.now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let vote = now.as_secs() / interval;
            absent::rotate_keys(&mut absent, vote);
            let run = vote / VOTES_PER_RUN;
            shared_random = shared_random.split_off(&(run - 1));
            let draft = Draft {
                layout: &self.layout,
                valid_after: UNIX_EPOCH + Duration::from_secs(vote * interval),
                previous_shared_random: *shared_random.entry(run - 1).or_insert_with(rand::random),
                current_shared_random: *shared_random.entry(run).or_insert_with(rand::random),
                relays: &running,
                guards_are_middles: self.only_guards.is_empty(),
            };
            if let Err(error) = self.publish(&draft) {
                tracing::warn!("The authority made no consensus: {error:#}.");
            }
            let next = draft.valid_after + self.layout.vote_interval;
            let pause = next.duration_since(self.clock.now()).unwrap_or_default();
            let _due = timeout(pause, self.clock.jumped()).await;
        }
    }

    /// The relays that complete a handshake with the keys in their descriptors.
    async fn reachable(&self, network: &Network) -> Vec<Listed> {
        let now = self.clock.now();
        self.relays.send_modify(|relays| relays.retain(|_, relay| now < relay.published + DAY));
        let known: Vec<Listed> = self.relays.borrow().values().cloned().collect();
        let limit =
            (self.layout.vote_interval / 4).clamp(Duration::from_secs(15), Duration::from_secs(60));
        let probes = known.into_iter().map(async |relay| {
            let circuit = timeout(limit, network.circuit_through(vec![relay.target.clone()])).await;
            matches!(circuit, Ok(Ok(_))).then_some(relay)
        });
        join_all(probes).await.into_iter().flatten().collect()
    }

    fn publish(&self, draft: &Draft<'_>) -> Result<()> {
        let (consensus, digest) =
            draft.sign(&self.certificate, &self.signing_key).context("the key cannot sign")?;
        let certified: Vec<_> =
            draft.relays.iter().filter_map(|relay| relay.certificate.clone()).collect();
        let list = KeyList::sign(digest, &certified, &self.ml_dsa)
            .context("the ML-DSA key cannot sign")?;
        let mut documents = lock(&self.documents);
        let list_before = documents.as_ref().and_then(|old| old.key_lists.first().cloned());
        // Caches that are a consensus behind still ask for its microdescriptors.
        let mut microdescriptors =
            documents.as_ref().map(|old| old.microdescriptors.clone()).unwrap_or_default();
        if microdescriptors.len() > 4 * MAX_RELAYS + usize::from(self.layout.absent_relays) {
            microdescriptors.clear();
        }
        microdescriptors.extend(draft.relays.iter().map(Listed::microdescriptor));
        let certificates = vec![self.certificate.clone()];
        *documents = Some(Arc::new(Documents {
            consensus,
            valid_after: draft.valid_after,
            certificates,
            microdescriptors,
            key_lists: [list].into_iter().chain(list_before).collect(),
        }));
        Ok(())
    }
}

impl tearless_relay::Authority for Authority {
    fn documents(&self) -> Option<Arc<Documents>> {
        lock(&self.documents).clone()
    }

    fn receive_descriptor(&self, text: &str) -> bool {
        let now = self.clock.now();
        let Some(mut relay) = verify(text, now).filter(|relay| now < relay.published + DAY) else {
            return false;
        };
        if !self.only_guards.is_empty() {
            let addresses = relay.target.specifiers.addresses();
            let is_guard = addresses.iter().any(|address| self.only_guards.contains(address));
            relay.flags = if is_guard { FLAGS_OF_GUARDS_ONLY } else { FLAGS_OF_NO_GUARDS };
        }
        let identity = *relay.target.identity();
        self.relays.send_if_modified(|relays| {
            // Nobody may take over another relay's RSA or Ed25519 identity, or bring back an older
            // descriptor.
            let fits = match relays.get(&identity.rsa) {
                Some(known) => {
                    *known.target.identity() == identity && known.published <= relay.published
                }
                None => {
                    relays.len() < MAX_RELAYS
                        && relays
                            .values()
                            .all(|known| known.target.identity().ed25519 != identity.ed25519)
                }
            };
            let acceptable =
                fits && lock(&self.pins).admit(&identity, relay.certificate.as_ref(), now);
            if acceptable {
                relays.insert(identity.rsa, relay);
            }
            acceptable
        })
    }
}

/// Checks the signatures and times of a server descriptor
/// (<https://spec.torproject.org/dir-spec/server-descriptor-format.html>).
fn verify(text: &str, now: SystemTime) -> Option<Listed> {
    let descriptor =
        RouterDesc::parse(text).ok()?.check_signature().ok()?.if_valid_at(&now).ok()?;
    let identity = RelayIdentity {
        rsa: descriptor.rsa_identity().to_bytes(),
        ed25519: Some((*descriptor.ed_identity()).into()),
    };
    let certificate = RelayCertificate::in_descriptor(text).ok()?;
    let life = certificate.as_ref().map(RelayCertificate::life);
    if life.is_some_and(|life| life.start != descriptor.published() || life.end <= now) {
        return None;
    }
    let addresses: Vec<_> = descriptor.or_ports().collect();
    // The authority dials what a descriptor names, and a lab must not reach beyond the machine.
    let is_local =
        addresses.first()?.is_ipv4() && addresses.iter().all(|address| address.ip().is_loopback());
    is_local.then(|| Listed {
        nickname: descriptor.router.nickname.to_string(),
        published: descriptor.published(),
        protocols: descriptor.protocols().to_string(),
        flags: FLAGS,
        // This is far above all absent relays together.
        bandwidth: 10_000_000,
        more_lines: String::new(),
        certificate,
        target: Target {
            specifiers: LinkSpecifiers::new(&addresses, identity),
            onion_key: Some(descriptor.ntor_onion_key().to_bytes()),
            kem_key: None,
            capabilities: Capabilities::from(descriptor.protocols()),
        },
    })
}
