//! The onion descriptors that services have left with us
//! (<https://spec.torproject.org/rend-spec/deriving-keys.html>).

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use tearless_proto::onion::DescriptorEnvelope;

pub(super) struct Store {
    limit: usize,
    bytes: usize,
    /// The descriptors, by their blinded keys.
    entries: HashMap<[u8; 32], Entry>,
}

struct Entry {
    text: Arc<[u8]>,
    revision: u64,
    expires: SystemTime,
    stored: SystemTime,
    fetches: u64,
}

impl Store {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, bytes: 0, entries: HashMap::new() }
    }

    /// Keeps a verified descriptor, unless we have one that is as new: an old one could be replayed
    /// to lead clients to introduction points that are gone.
    pub(super) fn insert(
        &mut self,
        envelope: &DescriptorEnvelope,
        text: &[u8],
        now: SystemTime,
    ) -> bool {
        let known = self.entries.get(&envelope.blinded_id).filter(|known| now < known.expires);
        if known.is_some_and(|known| known.revision >= envelope.revision) || text.len() > self.limit
        {
            return false;
        }
        let fetches = known.map_or(0, |known| known.fetches);
        self.bytes -= self.entries.remove(&envelope.blinded_id).map_or(0, |old| old.text.len());
        if self.bytes + text.len() > self.limit {
            self.shrink_to((self.limit - text.len()) / 10 * 9, now);
        }
        self.bytes += text.len();
        let entry = Entry {
            text: text.into(),
            revision: envelope.revision,
            expires: envelope.expires,
            stored: now,
            fetches,
        };
        self.entries.insert(envelope.blinded_id, entry);
        true
    }

    pub(super) fn fetch(&mut self, blinded_id: &[u8; 32], now: SystemTime) -> Option<Arc<[u8]>> {
        let entry = self.entries.get_mut(blinded_id).filter(|entry| now < entry.expires)?;
        entry.fetches += 1;
        Some(entry.text.clone())
    }

    /// Anyone can make descriptors without end, so those that nobody has asked for go first.
    fn shrink_to(&mut self, bytes: usize, now: SystemTime) {
        let worth = |entry: &Entry| (now < entry.expires, entry.fetches, entry.stored);
        let mut order: Vec<_> =
            self.entries.iter().map(|(id, entry)| (worth(entry), *id)).collect();
        order.sort_unstable();
        for ((alive, ..), id) in order {
            if alive && self.bytes <= bytes {
                break;
            }
            self.bytes -= self.entries.remove(&id).map_or(0, |entry| entry.text.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tearless_proto::onion::{BlindedSecret, Descriptor, ServiceCapabilities};
    use tor_hscrypto::time::TimePeriod;
    use tor_llcrypto::pk::ed25519::{ExpandedKeypair, Keypair};

    use super::*;

    /// Uploads for the service numbered `service`, and returns its blinded key if that worked.
    fn upload(store: &mut Store, service: u8, revision: u64, now: SystemTime) -> Option<[u8; 32]> {
        let identity = ExpandedKeypair::from(&Keypair::from_bytes(&[service; 32])).into();
        let rng = &mut rand::rng();
        let keys = BlindedSecret::new(&identity, TimePeriod::from_parts(1440, 1, 0), rng).unwrap();
        let descriptor = Descriptor {
            revision,
            offer: ServiceCapabilities::default(),
            kem_key: None,
            defences: Default::default(),
            introduction_points: Vec::new(),
        };
        let text = descriptor.encode(&keys, now, rng).unwrap();
        let envelope = DescriptorEnvelope::verify(&text, now).unwrap();
        store.insert(&envelope, text.as_bytes(), now).then_some(envelope.blinded_id)
    }

    #[test]
    fn only_a_higher_revision_replaces_a_descriptor_until_it_expires() {
        let mut store = Store::new(1 << 20);
        let now = SystemTime::now();
        let id = upload(&mut store, 1, 5, now).unwrap();
        assert_eq!(
            [4, 5, 6].map(|revision| upload(&mut store, 1, revision, now).is_some()),
            [false, false, true]
        );
        let text = store.fetch(&id, now).unwrap();
        assert!(
            str::from_utf8(&text).unwrap().contains("revision-counter 6\n")
                && store.bytes == text.len()
        );
        assert!(store.fetch(&id, now + Descriptor::LIFETIME).is_none());
    }

    #[test]
    fn a_flood_of_uploads_stays_within_the_cap_and_spares_what_is_in_use() {
        let mut store = Store::new(100_000);
        let now = SystemTime::now();
        let [wanted, unwanted] = [1, 2].map(|service| upload(&mut store, service, 1, now).unwrap());
        store.fetch(&wanted, now).unwrap();
        // A new revision inherits the count of fetches.
        upload(&mut store, 1, 2, now).unwrap();
        for service in 3..40 {
            upload(&mut store, service, 1, now + Duration::from_secs(service.into())).unwrap();
            assert!(store.bytes <= 100_000);
        }
        assert!(store.fetch(&wanted, now).is_some() && store.fetch(&unwanted, now).is_none());
    }
}
