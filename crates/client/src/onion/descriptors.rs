//! Fetches and keeps services' descriptors (rend-spec-v3, section 2.2.6). They stay in memory,
//! because on disk they would be a record of visits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use data_encoding::BASE64_NOPAD;
use tearless_dir::{Purpose, View};
use tearless_net::{Backoff, Error, Network, http, lock};
use tearless_proto::Target;
use tearless_proto::onion::{Blinded, Descriptor, DescriptorError, Offer};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::failure::Failure;

const MAX_SERVICES: usize = 1024;

/// A verified descriptor.
pub(super) struct Known {
    pub(super) blinded: Blinded,
    pub(super) descriptor: Descriptor,
    expires: SystemTime,
}

/// Locked during a fetch, so that streams to one service share it.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Known>>>>;

#[derive(Default)]
pub(crate) struct Descriptors(Mutex<HashMap<HsId, Slot>>);

impl Descriptors {
    /// A current descriptor that is `useful`, from the cache or else from the directories.
    /// `None` means that the service has one, but not a useful one.
    pub(super) async fn get(
        &self,
        network: &Network,
        address: HsId,
        useful: impl Fn(&Descriptor) -> bool,
    ) -> Result<Option<Arc<Known>>, Failure> {
        let slot = self.slot(address);
        let mut held = slot.lock().await;
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
        loop {
            let view = network.view().await;
            let blinded =
                Blinded::new(address, view.time_period()).ok_or(Failure::BadOnionAddress)?;
            held.take_if(|known| known.blinded != blinded || known.expires <= SystemTime::now());
            let usable =
                |held: &Option<Arc<Known>>| held.clone().filter(|known| useful(&known.descriptor));
            if let Some(known) = usable(&held) {
                return Ok(Some(known));
            }

            let mut verdict = None;
            let directories = view.directories_to_ask(blinded.id, &mut rand::rng());
            for directory in directories {
                match fetch(network, &view, &directory, blinded).await {
                    Ok(known) => {
                        // A directory must not be able to bring back an older descriptor.
                        let revision = known.descriptor.revision;
                        if held.as_ref().is_none_or(|held| held.descriptor.revision <= revision) {
                            *held = Some(Arc::new(known));
                        }
                        if let Some(known) = usable(&held) {
                            return Ok(Some(known));
                        }
                    }
                    Err(failure @ Failure::BadDescriptor(DescriptorError::Restricted)) => {
                        return Err(failure);
                    }
                    Err(failure @ Failure::BadDescriptor(_)) => verdict = Some(failure),
                    Err(Failure::Network(Error::Status(_))) => {
                        verdict.get_or_insert(Failure::NoDescriptor);
                    }
                    Err(failure) => tracing::debug!("A descriptor fetch failed: {failure}."),
                }
            }
            match verdict {
                _ if held.is_some() => return Ok(None),
                Some(failure) => return Err(failure),
                // No directory answered at all, which says nothing about the service.
                None => backoff.wait().await,
            }
        }
    }

    fn slot(&self, address: HsId) -> Slot {
        let mut slots = lock(&self.0);
        if slots.len() >= MAX_SERVICES && !slots.contains_key(&address) {
            let expiry =
                |slot: &Slot| Some(slot.try_lock().ok()?.as_ref().map(|known| known.expires));
            let idle = slots.iter().filter_map(|(address, slot)| Some((expiry(slot)?, *address)));
            if let Some((_, soonest)) = idle.min_by_key(|entry| entry.0) {
                slots.remove(&soonest);
            }
        }
        slots.entry(address).or_default().clone()
    }
}

async fn fetch(
    network: &Network,
    view: &View,
    directory: &Target,
    blinded: Blinded,
) -> Result<Known, Failure> {
    let circuit = network.circuit(Purpose::Onion(directory)).await?;
    let path = format!("/tor/hs/3/{}", BASE64_NOPAD.encode(blinded.id.as_ref()));
    let reply =
        timeout(network.build_timeout(), http::get(&circuit, &path, &[], Descriptor::MAX_LEN));
    let body = reply.await.map_err(Error::from)??;
    let text = str::from_utf8(&body).map_err(|_| DescriptorError::Malformed("text"));
    let decoded = text.and_then(|text| Descriptor::decode(text, &blinded, SystemTime::now()));
    let (mut descriptor, expires) = decoded.map_err(Failure::BadDescriptor)?;

    let flow = view.flow();
    if flow.increment().is_none() {
        descriptor.offer = Offer::default();
    } else if descriptor.offer.sendme_increment.is_some_and(|cells| !flow.accepts(cells)) {
        return Err(Failure::BadDescriptor(DescriptorError::Malformed("flow-control")));
    }
    Ok(Known { blinded, descriptor, expires })
}
