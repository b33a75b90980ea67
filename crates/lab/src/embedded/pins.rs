//! The ML-DSA identity that each relay first showed the authority. From then on its classical keys
//! are not enough to speak for it (`docs/spec/post-quantum-keys.md`).

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use tearless_proto::RelayIdentity;
use tearless_proto::certified::{MlDsaId, RelayCertificate};

/// How long a pin outlasts the relay's last certificate.
const LIFE: Duration = Duration::from_secs(365 * 24 * 3600);
/// With this many, newcomers are refused. Making room would let a flood of them unpin a relay.
const MAX_PINS: usize = 10_000;

#[derive(Default)]
pub(super) struct Pins(HashMap<RelayIdentity, Pin>);

struct Pin {
    key: MlDsaId,
    /// When the newest certificate was made.
    newest: SystemTime,
}

impl Pins {
    /// Whether a descriptor of `relay` with this certificate is acceptable. If so, it is remembered.
    pub(super) fn admit(
        &mut self,
        relay: &RelayIdentity,
        certificate: Option<&RelayCertificate>,
        now: SystemTime,
    ) -> bool {
        self.0.retain(|_, pin| now < pin.newest + LIFE);
        let shares_a_key =
            |other: &RelayIdentity| other.rsa == relay.rsa || other.ed25519 == relay.ed25519;
        let known = self.0.iter().find(|(other, _)| shares_a_key(other));
        let Some(certificate) = certificate else { return known.is_none() };
        let shown = Pin { key: certificate.signer(), newest: certificate.life().start };
        let acceptable = certificate.relay() == relay
            && known.map_or(self.0.len() < MAX_PINS, |(other, pin)| {
                other == relay && pin.key == shown.key && pin.newest <= shown.newest
            });
        if acceptable {
            self.0.insert(*relay, shown);
        }
        acceptable
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use tearless_proto::KemSecret;
    use tearless_proto::certified::MlDsaSecret;

    use super::*;

    const RELAY: RelayIdentity = RelayIdentity { rsa: [1; 20], ed25519: Some([1; 32]) };

    fn day(number: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(number * 24 * 3600)
    }

    fn certificate(relay: &RelayIdentity, seed: u8, made: u64) -> Option<RelayCertificate> {
        let kem = KemSecret::generate();
        let key = MlDsaSecret::from_seed(&[seed; 32]);
        RelayCertificate::sign(relay, kem.public(), day(made)..day(made + 7), "", &key)
    }

    #[test]
    fn a_pinned_identity_cannot_be_changed_dropped_or_rolled_back() {
        let mut pins = Pins::default();
        let mut admit = |relay, shown: Option<_>, now| pins.admit(relay, shown.as_ref(), day(now));
        let other_rsa = RelayIdentity { rsa: [2; 20], ..RELAY };
        let other_ed25519 = RelayIdentity { ed25519: Some([2; 32]), ..RELAY };
        assert!(admit(&RELAY, None, 0));
        assert!(!admit(&RELAY, certificate(&other_rsa, 2, 1), 1), "another relay's certificate");
        assert!(admit(&RELAY, certificate(&RELAY, 1, 1), 1));
        assert!(admit(&RELAY, certificate(&RELAY, 1, 2), 2));

        assert!(!admit(&RELAY, certificate(&RELAY, 1, 1), 2));
        for relay in [&RELAY, &other_rsa, &other_ed25519] {
            assert!(!admit(relay, None, 366) && !admit(relay, certificate(relay, 2, 366), 366));
        }
        assert!(admit(&RELAY, certificate(&RELAY, 2, 367), 367), "the pin has lapsed");
    }

    #[test]
    fn a_full_table_refuses_newcomers_and_keeps_its_pins() {
        let mut pins = Pins::default();
        assert!(pins.admit(&RELAY, certificate(&RELAY, 1, 0).as_ref(), day(0)));
        for number in 1..MAX_PINS {
            let rsa = std::array::from_fn(|at| *number.to_le_bytes().get(at).unwrap_or(&0));
            let pin = Pin { key: MlDsaId([0; 32]), newest: day(0) };
            pins.0.insert(RelayIdentity { rsa, ed25519: None }, pin);
        }
        let newcomer = RelayIdentity { rsa: [2; 20], ed25519: Some([2; 32]) };
        assert!(!pins.admit(&newcomer, certificate(&newcomer, 2, 1).as_ref(), day(1)));
        assert!(pins.admit(&RELAY, certificate(&RELAY, 1, 1).as_ref(), day(1)));
    }
}
