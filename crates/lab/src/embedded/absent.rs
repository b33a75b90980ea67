//! Relays that exist only in the consensus, to give it the size of the public network's.
//!
//! Their weights are so small that no path takes them, and they are not on the hash ring.

use std::net::SocketAddr;
use std::time::SystemTime;

use data_encoding::HEXUPPER;
use tearless_proto::{Capabilities, LinkSpecifiers, RelayIdentity, Target};

use super::consensus::{Listed, RELAY_PROTOCOLS};

/// Members of a family list each other, which makes up most of the public microdescriptors' size.
/// Relays take turns to be in families of these sizes, each so many times. That is about how the
/// public network's were spread in August 2025, and gives the same mean of 3.5 kB.
const FAMILIES: [(usize, usize); 6] = [(360, 1), (93, 1), (60, 2), (15, 10), (3, 105), (1, 960)];
/// At each vote, one relay in this many has a new microdescriptor.
const VOTES_PER_MICRODESCRIPTOR: usize = 100;

pub(super) fn generate(count: u16) -> Vec<Listed> {
    let identity = |_| RelayIdentity { rsa: rand::random(), ed25519: Some(rand::random()) };
    let identities: Vec<_> = (0..count).map(identity).collect();
    let mut sizes = FAMILIES.into_iter().flat_map(|(size, times)| vec![size; times]).cycle();
    let mut rest = &identities[..];
    let mut relays = Vec::new();
    while let Some(size) = sizes.next().filter(|_| !rest.is_empty()) {
        let family;
        (family, rest) = rest.split_at(size.min(rest.len()));
        let name = |member: &RelayIdentity| format!(" ${}", HEXUPPER.encode(&member.rsa));
        let line = match family {
            [_] => String::new(),
            _ => format!("family{}\n", family.iter().map(name).collect::<String>()),
        };
        for &member in family {
            relays.push(listed(relays.len() as u16, member, line.clone()));
        }
    }
    relays
}

/// Gives some of `relays` new onion keys, so that each consensus has clients fetch a little.
pub(super) fn rotate_keys(relays: &mut [Listed], vote: u64) {
    let first = vote as usize % VOTES_PER_MICRODESCRIPTOR;
    for relay in relays.iter_mut().skip(first).step_by(VOTES_PER_MICRODESCRIPTOR) {
        relay.target.onion_key = Some(rand::random());
    }
}

fn listed(number: u16, identity: RelayIdentity, family: String) -> Listed {
    let (flags, policy) = match number % 4 {
        0 => ("Exit Fast Guard Running Stable V2Dir Valid", "p reject 25,119,135-139,445\n"),
        1 | 2 => ("Fast Guard Running Stable V2Dir Valid", ""),
        _ => ("Fast Running V2Dir Valid", ""),
    };
    let [high, low] = number.to_be_bytes();
    let address = SocketAddr::from(([127, low.max(1), high, 1], 9));
    Listed {
        nickname: format!("absent{number}"),
        published: SystemTime::UNIX_EPOCH,
        protocols: RELAY_PROTOCOLS.into(),
        flags,
        bandwidth: 1,
        more_lines: family + policy,
        certificate: None,
        target: Target {
            specifiers: LinkSpecifiers::new(&[address], identity),
            onion_key: Some(rand::random()),
            kem_key: None,
            capabilities: Capabilities::default(),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn microdescriptors_are_as_large_as_the_public_networks() {
        let bytes: usize = generate(9000).iter().map(|it| it.microdescriptor().1.len()).sum();
        assert!((3400..3700).contains(&(bytes / 9000)), "{}", bytes / 9000);
    }
}
