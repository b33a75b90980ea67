//! How a relay is named and reached (the link specifiers of
//! <https://spec.torproject.org/tor-spec/create-created-cells.html>), and what it can do
//! (<https://spec.torproject.org/tor-spec/subprotocol-versioning.html>).

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use tor_bytes::Reader;
use tor_protover::{Protocols, named};

use crate::violation::{parse, take_short};
use crate::{KemKey, Violation};

const IPV4: u8 = 0;
const IPV6: u8 = 1;
const RSA_ID: u8 = 2;
const ED25519_ID: u8 = 3;

/// Link specifiers and an ntor-v3 handshake must share one EXTEND2 message.
const MAX_SPECIFIERS_LEN: usize = 224;

/// A relay's identity keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RelayIdentity {
    /// The SHA-1 fingerprint of its RSA key.
    pub rsa: [u8; 20],
    /// Its Ed25519 key. `DirAuthority` lines, for one, do not give it.
    pub ed25519: Option<[u8; 32]>,
}

impl RelayIdentity {
    /// Whether `proven` has every key that is named here.
    pub fn is_proven_by(&self, proven: &Self) -> bool {
        self.rsa == proven.rsa && self.ed25519.is_none_or(|key| proven.ed25519 == Some(key))
    }
}

/// A relay's addresses and identity as they travel in EXTEND2, INTRODUCE1 and descriptors.
///
/// A list from a peer keeps its encoding, but a relay is only ever sent [`Self::for_extend`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkSpecifiers(Arc<Specified>);

/// Shared, since every hop of every circuit names its relay.
#[derive(Debug, PartialEq, Eq)]
struct Specified {
    encoded: Box<[u8]>,
    addresses: Box<[SocketAddr]>,
    identity: RelayIdentity,
}

impl LinkSpecifiers {
    /// Lists the first address of each family and the identity, in tor's order.
    pub fn new(addresses: &[SocketAddr], identity: RelayIdentity) -> Self {
        let ipv4 = addresses.iter().copied().find(SocketAddr::is_ipv4);
        let ipv6 = addresses.iter().copied().find(SocketAddr::is_ipv6);
        let encode = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => (IPV4, [&ip.octets()[..], &address.port().to_be_bytes()].concat()),
            IpAddr::V6(ip) => (IPV6, [&ip.octets()[..], &address.port().to_be_bytes()].concat()),
        };
        let entries = [
            ipv4.map(encode),
            Some((RSA_ID, identity.rsa.to_vec())),
            identity.ed25519.map(|key| (ED25519_ID, key.to_vec())),
            ipv6.map(encode),
        ];
        let mut encoded = Vec::with_capacity(MAX_SPECIFIERS_LEN);
        encoded.push(0);
        for (kind, body) in entries.into_iter().flatten() {
            encoded[0] += 1;
            encoded.extend([kind, body.len() as u8]);
            encoded.extend(body);
        }
        let addresses = ipv4.into_iter().chain(ipv6).collect();
        Self(Specified { encoded: encoded[..].into(), addresses, identity }.into())
    }

    /// Reads a counted list from the start of `bytes`. It must name an address and one identity.
    pub fn parse(bytes: &[u8]) -> Result<Self, Violation> {
        let mut addresses = Vec::<SocketAddr>::new();
        let mut rsa = Vec::new();
        let mut ed25519 = Vec::new();
        let len = parse("link specifier", bytes, |list| {
            for _ in 0..list.take_u8()? {
                let kind = list.take_u8()?;
                let mut body = Reader::from_slice(take_short(list)?);
                match kind {
                    IPV4 => addresses.push((body.extract::<[u8; 4]>()?, body.take_u16()?).into()),
                    IPV6 => addresses.push((body.extract::<[u8; 16]>()?, body.take_u16()?).into()),
                    RSA_ID => rsa.push(body.extract()?),
                    ED25519_ID => ed25519.push(body.extract()?),
                    _ => continue,
                }
                body.should_be_exhausted()?;
            }
            Ok(list.consumed())
        })?;
        match (&rsa[..], ed25519.len()) {
            (&[rsa], 0 | 1) if !addresses.is_empty() && len <= MAX_SPECIFIERS_LEN => {
                let identity = RelayIdentity { rsa, ed25519: ed25519.pop() };
                let (encoded, addresses) = (bytes[..len].into(), addresses[..].into());
                Ok(Self(Specified { encoded, addresses, identity }.into()))
            }
            _ => Err(Violation::Malformed("link specifier")),
        }
    }

    /// What a tor client puts in EXTEND2, however the relay was named to it: the first IPv4 address
    /// and the identity. An IPv6 address would tell each relay on the path that we are not tor.
    pub fn for_extend(&self) -> Option<Self> {
        let ipv4 = self.0.addresses.iter().copied().find(SocketAddr::is_ipv4)?;
        Some(Self::new(&[ipv4], self.0.identity))
    }

    /// The encoding: a count, and then that many link specifiers.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.encoded
    }

    /// Where the relay listens.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.0.addresses
    }

    /// Who the relay is.
    pub fn identity(&self) -> &RelayIdentity {
        &self.0.identity
    }
}

/// The optional protocols that a relay offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// The ntor-v3 handshake, through which the others are asked for.
    pub ntor_v3: bool,
    /// Congestion control.
    pub congestion_control: bool,
    /// Counter Galois Onion.
    pub cgo: bool,
    /// Our post-quantum upgrade, which needs all of those.
    pub post_quantum: bool,
    /// The padding machines for a client's introduction and rendezvous circuits.
    pub padding: bool,
    /// Conflux, by which an exit joins circuits into sets.
    pub conflux: bool,
}

impl Capabilities {
    /// All that our own relays offer. They are no exits, so that leaves out conflux.
    pub const ALL: Self = Self {
        ntor_v3: true,
        congestion_control: true,
        cgo: true,
        post_quantum: true,
        padding: true,
        conflux: false,
    };
}

impl From<&Protocols> for Capabilities {
    fn from(protocols: &Protocols) -> Self {
        let has = |version| protocols.supports_named_subver(version);
        Self {
            ntor_v3: has(named::RELAY_NTORV3),
            congestion_control: has(named::FLOWCTRL_CC),
            cgo: has(named::RELAY_NEGOTIATE_SUBPROTO) && has(named::RELAY_CRYPT_CGO),
            post_quantum: protocols.supports_subver("PqUpgrade", 1),
            padding: protocols.supports_subver("Padding", 2),
            conflux: protocols.supports_subver("Conflux", 1),
        }
    }
}

/// All that is needed to make a relay the next hop of a circuit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Its addresses and identity.
    pub specifiers: LinkSpecifiers,
    /// Its ntor key. Without one it can only be a first hop, secured by the link alone.
    pub onion_key: Option<[u8; 32]>,
    /// Its ML-KEM onion key. With one, the hop is upgraded and proves that it holds it, or fails.
    pub kem_key: Option<KemKey>,
    /// What may be asked of it.
    pub capabilities: Capabilities,
}

impl Target {
    /// Who the relay is.
    pub fn identity(&self) -> &RelayIdentity {
        self.specifiers.identity()
    }
}
