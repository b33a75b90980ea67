//! Whom we trust to describe the network, and whom we ask before we know it
//! (<https://spec.torproject.org/dir-spec/client-operation.html>).

use std::net::SocketAddr;

use rand::Rng;
use rand::seq::IndexedRandom;
use tearless_proto::certified::MlDsaId;
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};
use tor_dircommon::authority::AuthorityContacts;
use tor_dircommon::fallback::FallbackListBuilder;
use tor_linkspec::{HasAddrs, HasRelayIdsLegacy};
use tor_llcrypto::pk::rsa::RsaIdentity;

/// The ORPorts and relay identities of the public network's authorities, as of tor 0.4.9.
const PUBLIC_AUTHORITIES: [(&str, &str); 9] = [
    ("128.31.0.39:9201", "1A25C6358DB91342AA51720A5038B72742732498"),
    ("217.196.147.77:443", "FAA4BCA4A6AC0FB4CA2F8AD5A11D9E122BA894F6"),
    ("45.66.35.11:443", "7EA6EAD6FD83083C538F44038BBFA077587DD755"),
    ("131.188.40.189:443", "F2044413DAC2E02E3D6BCF4735A19BCA1DE97281"),
    ("193.23.244.244:443", "7BE683E65D48141321C5ED92F075C55364AC7123"),
    ("171.25.193.9:80", "BD6A829255CB08E66FBE7D3748363586E46B3810"),
    ("199.58.81.140:443", "74A910646BCEEFBCD2E874FC1DC997430F968145"),
    ("204.13.164.118:443", "24E2F139121D4394C54B5BCC368B3B411857C413"),
    ("216.218.219.41:443", "E3E42D35F801C9D5AB23584E0025D56FE2B33396"),
];

/// How the authorities' signing identities begin, in the order in which tor asks for their
/// certificates.
const SIGNER_ORDER: [[u8; 2]; 9] = [
    [0xF5, 0x33],
    [0x2F, 0x3D],
    [0xE8, 0xA9],
    [0xED, 0x03],
    [0x02, 0x32],
    [0x49, 0x01],
    [0x23, 0xD1],
    [0x27, 0x10],
    [0x70, 0x84],
];

/// Authorities are few, so they are asked only when this many tries at fallbacks have failed.
const FALLBACK_TRIES: u32 = 3;

/// The authorities and fallback directories of one network.
#[derive(Clone, Debug, PartialEq)]
pub struct Authorities {
    /// The keys of which more than half must have signed a consensus.
    pub signers: Vec<[u8; 20]>,
    /// The ML-DSA key of the authority that lists the relays' post-quantum keys, if one does.
    pub pin: Option<MlDsaId>,
    /// The authorities, as directory servers.
    pub servers: Vec<Target>,
    /// Relays that are asked first, to spare the authorities.
    pub fallbacks: Vec<Target>,
    /// `TestingTorNetwork`: relays may have private addresses, and a period lasts 24 votes.
    pub testing: bool,
}

impl Authorities {
    /// The public Tor network.
    pub fn public() -> Self {
        let contacts = AuthorityContacts::builder().build().expect("the defaults are valid");
        let fallbacks = FallbackListBuilder::default().build().expect("the defaults are valid");
        let servers = PUBLIC_AUTHORITIES.iter().filter_map(|(address, rsa)| {
            let identity =
                RelayIdentity { rsa: RsaIdentity::from_hex(rsa)?.to_bytes(), ed25519: None };
            Some(directory_server(&[address.parse().ok()?], identity))
        });
        let fallbacks = fallbacks.iter().map(|relay| {
            let rsa = relay.rsa_identity().to_bytes();
            let ed25519 = (*relay.ed_identity()).into();
            let addresses: Vec<_> = relay.addrs().collect();
            directory_server(&addresses, RelayIdentity { rsa, ed25519: Some(ed25519) })
        });
        let mut signers: Vec<_> = contacts.v3idents().iter().map(RsaIdentity::to_bytes).collect();
        signers
            .sort_by_key(|signer| SIGNER_ORDER.iter().position(|start| signer.starts_with(start)));
        Self {
            signers,
            pin: None,
            servers: servers.collect(),
            fallbacks: fallbacks.collect(),
            testing: false,
        }
    }

    /// Up to `count` different `allowed` servers to bootstrap from, after `failures` tries have failed.
    pub fn pick_sources(
        &self,
        count: usize,
        failures: u32,
        allowed: impl Fn(&Target) -> bool,
        rng: &mut impl Rng,
    ) -> Vec<Target> {
        let mut pick = |list: &[Target]| {
            let list: Vec<_> = list.iter().filter(|target| allowed(target)).collect();
            let chosen: Vec<_> = list.sample(rng, count).map(|&target| target.clone()).collect();
            Some(chosen).filter(|chosen| !chosen.is_empty())
        };
        if failures % (FALLBACK_TRIES + 1) == FALLBACK_TRIES {
            pick(&self.servers).or_else(|| pick(&self.fallbacks)).unwrap_or_default()
        } else {
            pick(&self.fallbacks).or_else(|| pick(&self.servers)).unwrap_or_default()
        }
    }
}

/// A relay of which we know only enough to ask it for the directory.
pub fn directory_server(addresses: &[SocketAddr], identity: RelayIdentity) -> Target {
    let specifiers = LinkSpecifiers::new(addresses, identity);
    Target { specifiers, onion_key: None, kem_key: None, capabilities: Capabilities::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_public_network_asks_fallbacks_before_authorities() {
        let public = Authorities::public();
        assert_eq!((public.signers.len(), public.servers.len()), (9, 9));
        assert!(public.fallbacks.len() >= 100);
        let is_authority = |failures| {
            let sources = public.pick_sources(3, failures, |_| true, &mut rand::rng());
            assert_eq!(sources.len(), 3);
            sources.iter().any(|source| public.servers.contains(source))
        };
        assert_eq!([0, 1, 2, 3, 4].map(is_authority), [false, false, false, true, false]);
    }
}
