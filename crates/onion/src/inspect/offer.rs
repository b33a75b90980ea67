//! What a service's descriptor offers its visitors
//! (<https://spec.torproject.org/rend-spec/hsdesc-encrypt.html>).

use tearless_proto::onion::{Blinded, ClientKey, Descriptor, DescriptorError};
use tor_hscrypto::pk::HsId;

use super::Inspector;

/// The defences and the ciphers of a service, whichever of them this instance would use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offer {
    /// Whether only authorised clients can read the descriptor.
    pub is_private: bool,
    /// How many introduction points it lists.
    pub introduction_points: usize,
    /// The effort that it suggests, if it takes proofs of work.
    pub suggested_effort: Option<u32>,
    /// Whether it takes Onion Passes.
    pub passes: bool,
    /// Whether it has congestion control, and not only fixed windows.
    pub congestion_control: bool,
    /// Whether it has Counter Galois Onion, and not only tor1.
    pub cgo: bool,
    /// Whether it has the post-quantum upgrade.
    pub post_quantum: bool,
}

impl Inspector {
    /// Reads a descriptor of the current time period, such as one that an
    /// [event](crate::events::TransferStep::Received) has brought. `None` if it is not valid, or is
    /// private and `key` does not open it.
    pub fn offer_in(&self, text: &str, address: HsId, key: Option<&ClientKey>) -> Option<Offer> {
        let period = self.network.directory().usable_view()?.time_period();
        let blinded = Blinded::new(address, period)?;
        let decode = |key| Descriptor::decode_with(key, text, &blinded, self.network.now());
        let (decoded, is_private) = match decode(None) {
            Err(DescriptorError::Restricted) => (decode(key), true),
            decoded => (decoded, false),
        };
        let (Descriptor { offer, defences, introduction_points, .. }, _expires) = decoded.ok()?;
        Some(Offer {
            is_private,
            introduction_points: introduction_points.len(),
            suggested_effort: defences.pow.map(|pow| pow.suggested_effort),
            passes: !defences.pass_keys.is_empty(),
            congestion_control: offer.sendme_increment.is_some(),
            cgo: offer.cgo,
            post_quantum: offer.upgrades(),
        })
    }
}
