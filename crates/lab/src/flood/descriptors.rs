//! Follows the service's descriptor at its directories, as an attacker would
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64_NOPAD;
use futures::future::join_all;
use tearless_channel::{Circuit, http};
use tearless_circuits::Network;
use tearless_dir::Purpose;
use tearless_proto::Target;
use tearless_proto::onion::{Blinded, Descriptor, IntroductionPoint};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tor_hscrypto::pk::HsId;

use crate::Visitor;

const INTERVAL: Duration = Duration::from_millis(500);
const FETCH_TIMEOUT: Duration = Duration::from_secs(15);

/// The newest descriptor.
pub(crate) struct Published {
    pub(crate) blinded: Blinded,
    pub(crate) descriptor: Descriptor,
    /// The introduction points that any directory lists.
    pub(crate) listed: Vec<IntroductionPoint>,
    /// The lowest effort that any directory suggests. Every new visitor is told at least this.
    pub(crate) effort: u32,
}

pub(crate) struct DescriptorWatch(watch::Receiver<Arc<Published>>);

impl DescriptorWatch {
    /// Returns once every directory that a client would ask has the descriptor.
    pub(crate) fn start(observer: &Visitor, address: &str, limit: Duration) -> Result<Self> {
        let network = observer.network().clone();
        let address = address.parse()?;
        let mut directories =
            Directories { network, address, open: Vec::new(), decoded: HashMap::new() };
        observer.block_on(async {
            let first = timeout(limit, directories.next()).await;
            let (sender, receiver) =
                watch::channel(first.context("the service published nothing")?);
            tokio::spawn(async move { while sender.send(directories.next().await).is_ok() {} });
            Ok(Self(receiver))
        })
    }

    pub(crate) fn current(&self) -> Arc<Published> {
        self.0.borrow().clone()
    }

    pub(crate) fn effort(&self) -> u32 {
        self.0.borrow().effort
    }
}

struct OpenDirectory {
    relay: Target,
    circuit: Circuit,
}

/// The directories that are responsible for the service.
struct Directories {
    network: Network,
    address: HsId,
    open: Vec<OpenDirectory>,
    /// What they sent last time. Decoding it again would take the lab's core from the flood.
    decoded: HashMap<Vec<u8>, Descriptor>,
}

impl Directories {
    async fn next(&mut self) -> Arc<Published> {
        loop {
            sleep(INTERVAL).await;
            if let Ok(Some(published)) = timeout(FETCH_TIMEOUT, self.ask_all()).await {
                return published.into();
            }
        }
    }

    /// Returns `None` unless every directory has a descriptor with an introduction point.
    async fn ask_all(&mut self) -> Option<Published> {
        let network = &self.network;
        let view = self.network.directory().view().await;
        let blinded = Blinded::new(self.address, view.time_period())?;
        let directories = view.directories_to_ask(blinded.id, &mut rand::rng());
        self.open.retain(|open| directories.contains(&open.relay) && !open.circuit.is_closed());
        let missing =
            directories.iter().filter(|&relay| self.open.iter().all(|open| open.relay != *relay));
        let open = async |relay: &Target| {
            let circuit = network.circuit(Purpose::Onion(relay)).await.ok()?;
            Some(OpenDirectory { relay: relay.clone(), circuit })
        };
        let opened = join_all(missing.map(open).collect::<Vec<_>>()).await;
        self.open.extend(opened.into_iter().flatten());
        if self.open.len() < directories.len() {
            return None;
        }

        let path = format!("/tor/hs/3/{}", BASE64_NOPAD.encode(blinded.id.as_ref()));
        let fetches =
            self.open.iter().map(|open| http::get(&open.circuit, &path, &[], Descriptor::MAX_LEN));
        let mut decoded = HashMap::new();
        for body in join_all(fetches.collect::<Vec<_>>()).await {
            let body = body.ok()?;
            let descriptor = match decoded.get(&body).or(self.decoded.get(&body)) {
                Some(known) => Descriptor::clone(known),
                None => {
                    Descriptor::decode(str::from_utf8(&body).ok()?, &blinded, network.now()).ok()?.0
                }
            };
            decoded.insert(body, descriptor);
        }
        self.decoded = decoded;
        let all: Vec<_> = self.decoded.values().cloned().collect();
        if all.iter().any(|descriptor| descriptor.introduction_points.is_empty()) {
            return None;
        }
        let effort =
            all.iter().map(|it| it.defences.pow.map_or(0, |pow| pow.suggested_effort)).min()?;
        let mut listed: Vec<_> = all.iter().flat_map(|it| it.introduction_points.clone()).collect();
        listed.sort_by_key(|point| point.auth_key);
        listed.dedup_by_key(|point| point.auth_key);
        let descriptor = all.into_iter().max_by_key(|descriptor| descriptor.revision)?;
        Some(Published { blinded, descriptor, listed, effort })
    }
}
