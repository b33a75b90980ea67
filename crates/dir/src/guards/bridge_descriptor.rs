//! The descriptor in which a bridge tells its keys, since no consensus lists them
//! (<https://spec.torproject.org/dir-spec/server-descriptor-format.html>).

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use digest::Digest;
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};
use tor_checkable::SelfSigned;
use tor_llcrypto::d::Sha1;
use tor_netdoc::doc::routerdesc::RouterDesc;

/// Why a bridge's descriptor was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BridgeDescriptorError {
    /// It is too long, or does not parse.
    #[error("its descriptor is malformed")]
    Malformed,
    /// One of its signatures is wrong.
    #[error("its descriptor has a bad signature")]
    Forged,
    /// It is not that of the bridge which sent it.
    #[error("it sent the descriptor of another relay")]
    WrongIdentity,
    /// It has expired, or is from the future.
    #[error("its descriptor is not valid at this time; check this computer's clock")]
    Untimely,
}

/// A descriptor whose signatures are good.
pub struct BridgeDescriptor {
    /// The bridge's keys.
    pub identity: RelayIdentity,
    /// The name that it gives itself.
    pub nickname: String,
    /// When it was made.
    pub published: SystemTime,
    /// The bytes per second that the bridge claims to carry.
    pub bandwidth: u64,
    /// The SHA-1 digest of its signed part.
    pub digest: [u8; 20],
    /// The document.
    pub text: Arc<str>,
    pub(super) life: RangeInclusive<SystemTime>,
    pub(super) onion_key: [u8; 32],
    pub(super) capabilities: Capabilities,
    pub(super) addresses: Vec<IpAddr>,
}

impl BridgeDescriptor {
    /// Authorities take 20,000 bytes at most. This leaves room for a family's certificates.
    pub const MAX_BYTES: usize = 64 * 1024;

    /// Parses `text` and checks its signatures, but neither whose it is nor its time.
    pub(super) fn verify(text: &str) -> Result<Self, BridgeDescriptorError> {
        use BridgeDescriptorError::{Forged, Malformed, Untimely};
        if text.len() > Self::MAX_BYTES {
            return Err(Malformed);
        }
        let unchecked = RouterDesc::parse(text).map_err(|_| Malformed)?;
        let (parsed, life) =
            unchecked.check_signature().map_err(|_| Forged)?.dangerously_into_parts();
        let signed = text.split_inclusive("\nrouter-signature\n").next().ok_or(Malformed)?;
        let identity = RelayIdentity {
            rsa: parsed.rsa_identity().to_bytes(),
            ed25519: Some((*parsed.ed_identity()).into()),
        };
        let addresses = parsed.or_ports().map(|address| address.ip()).collect();
        Ok(Self {
            identity,
            nickname: parsed.router.nickname.to_string(),
            published: parsed.published(),
            bandwidth: claimed_bandwidth(text).unwrap_or_default(),
            digest: Sha1::digest(signed).into(),
            text: text.into(),
            life: life.start().ok_or(Untimely)?..=life.end().ok_or(Untimely)?,
            onion_key: parsed.ntor_onion_key().to_bytes(),
            capabilities: Capabilities::from(parsed.protocols()),
            addresses,
        })
    }

    pub(super) fn is_valid_at(&self, now: SystemTime) -> bool {
        self.life.contains(&now)
    }

    /// The bridge as a first hop at `address`. The addresses in a descriptor are never dialled: the
    /// bridge could otherwise send us anywhere, and past its transport.
    pub(super) fn target(&self, address: SocketAddr) -> Target {
        Target {
            specifiers: LinkSpecifiers::new(&[address], self.identity),
            onion_key: Some(self.onion_key),
            kem_key: None,
            capabilities: self.capabilities,
        }
    }
}

/// The lesser of the bridge's limit and of what it has seen itself carry.
fn claimed_bandwidth(text: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix("bandwidth "))?;
    let mut numbers = line.split_ascii_whitespace().map(|word| word.parse::<u64>().ok());
    Some(numbers.next()??.min(numbers.nth(1)??))
}

/// What tor 0.4.9.11 made on a private network. Its family names every exit of Arti's test network.
#[cfg(test)]
pub(super) const SAMPLE: &str = include_str!("bridge_descriptor/sample.txt");

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tearless_host::Clock;
    use tor_netdir::testnet;

    use super::*;
    use crate::{BridgeLine, ExitNeed, GuardRules, Guards, PathRules, Paths, Purpose, View};

    #[test]
    fn tors_descriptor_is_read_and_lasts_five_days() {
        let descriptor = BridgeDescriptor::verify(SAMPLE).unwrap();
        assert_eq!(descriptor.nickname, "sample");
        assert_eq!(descriptor.identity.rsa[..2], [0x51, 0x34]);
        assert!(descriptor.capabilities.congestion_control);
        let after = |hours: u64| descriptor.published + Duration::from_secs(3600 * hours);
        assert!(descriptor.is_valid_at(after(119)) && !descriptor.is_valid_at(after(121)));
    }

    #[test]
    fn a_second_descriptor_and_endless_padding_are_refused() {
        let padded = SAMPLE.to_owned() + &"\n".repeat(BridgeDescriptor::MAX_BYTES);
        for text in [SAMPLE.repeat(2), padded] {
            assert_eq!(
                BridgeDescriptor::verify(&text).err(),
                Some(BridgeDescriptorError::Malformed)
            );
        }
    }

    /// A hostile bridge could otherwise name every exit but its own.
    #[tokio::test]
    async fn the_family_that_a_bridge_claims_rules_out_no_exit() {
        let BridgeDescriptor { identity, published, .. } =
            BridgeDescriptor::verify(SAMPLE).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let guards = Guards::open(directory.path(), Clock::virtual_from(published)).unwrap();
        let address = ([192, 0, 2, 1], 443).into();
        let line = BridgeLine { address, identity: None, is_dialable: true };
        guards.set_rules(GuardRules { bridges: Some(vec![line]), ..GuardRules::default() });
        guards.receive_bridge_descriptor(address, &identity, SAMPLE.as_bytes()).unwrap();

        let netdir = testnet::construct_netdir().unwrap_if_sufficient().unwrap();
        let view = View::new(netdir, Default::default(), Default::default(), None, true);
        let paths = Paths::new(PathRules::default(), guards);
        let purpose = Purpose::Exit(ExitNeed::Ipv4(80));
        let path = paths.pick(&view, purpose, published, &mut rand::rng()).unwrap();
        assert_eq!(*path.hops[0].identity(), identity);
        let exit = data_encoding::HEXUPPER.encode(&path.hops[2].identity().rsa);
        assert!(SAMPLE.lines().any(|line| line.starts_with("family ") && line.contains(&exit)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn nothing_can_be_put_into_the_signed_part(at: prop::sample::Index, extra in "[ -~é\n]{1,8}") {
            let mut text = SAMPLE.to_owned();
            text.insert_str(4 + at.index(SAMPLE.find("router-signature").unwrap() - 4), &extra);
            prop_assert!(BridgeDescriptor::verify(&text).is_err());
        }
    }
}
