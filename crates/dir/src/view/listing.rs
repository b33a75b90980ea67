//! What a consensus says that only people and controllers need: the relays' nicknames, and their
//! places on the hash ring (<https://spec.torproject.org/rend-spec/deriving-keys.html#HASHRING>).

use std::sync::Arc;
use std::time::Duration;

use digest::Digest;
use tearless_proto::RelayIdentity;
use tor_hscrypto::time::TimePeriod;
use tor_llcrypto::d::Sha3_256;
use tor_netdoc::doc::netstatus::{MdConsensus, SharedRandStatus};

use super::View;

/// The longest nickname that a consensus can hold.
const NICKNAME_BYTES: usize = 19;

/// The parts of a consensus that Arti's directory does not give back.
#[derive(Default)]
pub(crate) struct Listing {
    /// Sorted by identity.
    relays: Vec<Named>,
    current_random: Option<[u8; 32]>,
    previous_random: Option<[u8; 32]>,
}

struct Named {
    rsa: [u8; 20],
    /// Filled up with zeros.
    nickname: [u8; NICKNAME_BYTES],
}

impl Named {
    fn nickname(&self) -> &str {
        str::from_utf8(&self.nickname).unwrap_or_default().trim_end_matches('\0')
    }
}

impl Listing {
    pub(crate) fn of(consensus: &MdConsensus) -> Arc<Self> {
        let mut relays = Vec::with_capacity(consensus.relays().len());
        for relay in consensus.relays() {
            let mut nickname = [0; NICKNAME_BYTES];
            nickname.iter_mut().zip(relay.nickname().bytes()).for_each(|(to, from)| *to = from);
            relays.push(Named { rsa: relay.rsa_identity().to_bytes(), nickname });
        }
        relays.sort_by_key(|relay| relay.rsa);
        let value = |status: &SharedRandStatus| <[u8; 32]>::from(*status.value());
        Arc::new(Self {
            relays,
            current_random: consensus.shared_rand_cur().map(value),
            previous_random: consensus.shared_rand_prev().map(value),
        })
    }
}

impl View {
    pub(crate) fn with_listing(mut self, listing: Arc<Listing>) -> Self {
        self.listing = listing;
        self
    }

    /// The nickname of the listed relay with this RSA identity. Anyone can take any nickname.
    pub fn nickname(&self, relay: &RelayIdentity) -> Option<&str> {
        let relays = &self.listing.relays;
        let found = relays.binary_search_by_key(&relay.rsa, |named| named.rsa).ok()?;
        relays.get(found).map(Named::nickname)
    }

    /// The first listed relay with this nickname, in any letter case.
    pub fn relay_named(&self, nickname: &str) -> Option<RelayIdentity> {
        let mut relays = self.listing.relays.iter();
        let found = relays.find(|named| named.nickname().eq_ignore_ascii_case(nickname))?;
        Some(RelayIdentity { rsa: found.rsa, ed25519: None })
    }

    /// The place of `directory` on the hash ring of `period`.
    pub fn ring_index(&self, directory: &RelayIdentity, period: TimePeriod) -> Option<[u8; 32]> {
        let minutes = u64::from(period.length().as_minutes());
        let number = period.interval_num().to_be_bytes();
        let age = self.shared_random_age(period, self.valid_after());
        let is_current = age < Duration::from_secs(60 * minutes);
        let Listing { current_random, previous_random, .. } = *self.listing;
        let random = if is_current { current_random } else { previous_random };
        let random = random
            .unwrap_or_else(|| hash(&[b"shared-random-disaster", &minutes.to_be_bytes(), &number]));
        Some(hash(&[b"node-idx", &directory.ed25519?, &random, &number, &minutes.to_be_bytes()]))
    }
}

fn hash(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha3_256::new();
    parts.iter().for_each(|part| hash.update(part));
    hash.finalize().into()
}
