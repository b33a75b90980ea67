//! Extends a circuit, if it may go where its origin asks
//! (<https://spec.torproject.org/tor-spec/create-created-cells.html>).

use std::net::SocketAddr;
use std::sync::Arc;

use tearless_channel::Error;
use tearless_channel::link::CircuitPort;
use tearless_dir::is_internal;
use tearless_proto::cell::Cell;
use tearless_proto::{LinkSpecifiers, RelayIdentity};

use crate::RelayContext;

/// Two relays that dialled each other at once have two links, which can end together. So it may
/// take a third attempt to get a new link.
const MAX_LINKS_TRIED: u32 = 3;

/// The address at which to dial `next` for a circuit that came from `previous`, or why not to.
pub(super) fn choose_address(
    next: &LinkSpecifiers,
    ourselves: &RelayIdentity,
    previous: Option<&RelayIdentity>,
    allow_private: bool,
) -> Result<SocketAddr, &'static str> {
    let wanted = next.identity();
    let is = |relay: &RelayIdentity| {
        relay.rsa == wanted.rsa || (wanted.ed25519.is_some() && relay.ed25519 == wanted.ed25519)
    };
    if wanted.rsa == [0; 20] {
        return Err("it names no relay");
    }
    if is(ourselves) || previous.is_some_and(is) {
        return Err("it would loop");
    }
    let acceptable = |address: &SocketAddr| {
        let ip = address.ip().to_canonical();
        address.port() != 0
            && !ip.is_unspecified()
            && !ip.is_multicast()
            && (allow_private || !is_internal(ip))
    };
    let addresses = next.addresses().iter().copied().filter(acceptable);
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or("it names no address that we may dial")
}

/// Sends `create` to the next relay. Returns the circuit's place on that link, and at least one cell.
pub(super) async fn create(
    relay: Arc<RelayContext>,
    identity: RelayIdentity,
    address: SocketAddr,
    create: Cell,
) -> Result<(CircuitPort, Vec<Cell>), Error> {
    // A relay that is named by its RSA key alone must still prove the Ed25519 key that the
    // consensus lists for it. That also lets the circuit share the existing link to that relay.
    let listed = relay.network.directory().usable_view().and_then(|view| view.relay(&identity));
    let identity = listed.as_ref().map_or(identity, |listed| *listed.identity());
    let is_listed = listed.is_some_and(|it| it.specifiers.addresses().contains(&address));
    let next = LinkSpecifiers::new(&[address], identity);
    let mut tried = 1;
    loop {
        let link = match is_listed {
            true => relay.links.get(&next, relay.padding()).await,
            false => relay.links.get_unlisted(&next, relay.padding()).await,
        };
        let port = link?.open()?;
        port.send(&mut vec![create.clone()]);
        match first_cells(&port).await {
            // A relay closes a link that has no circuits, and may do so while `create` is on its way.
            Err(Error::Link(_)) if tried < MAX_LINKS_TRIED => tried += 1,
            answer => return Ok((port, answer?)),
        }
    }
}

async fn first_cells(port: &CircuitPort) -> Result<Vec<Cell>, Error> {
    let mut cells = Vec::new();
    loop {
        port.wake().notified().await;
        match port.collect(&mut cells).end {
            _ if !cells.is_empty() => return Ok(cells),
            Some(error) => return Err(error),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loops_and_private_addresses_are_refused() {
        let identity =
            |rsa, ed25519| RelayIdentity { rsa: [rsa; 20], ed25519: Some([ed25519; 32]) };
        let allowed = |address: &str, next, private| {
            let next = LinkSpecifiers::new(&[address.parse().unwrap()], next);
            choose_address(&next, &identity(1, 1), Some(&identity(2, 2)), private).is_ok()
        };
        assert!(
            allowed("192.0.2.1:1", identity(3, 3), false)
                && allowed("10.0.0.1:1", identity(3, 3), true)
        );
        for next in [identity(0, 3), identity(1, 3), identity(3, 1), identity(2, 3), identity(3, 2)]
        {
            assert!(!allowed("192.0.2.1:1", next, true), "{next:?}");
        }
        for address in
            ["192.0.2.1:0", "0.0.0.0:1", "127.0.0.1:1", "169.254.0.1:1", "[::ffff:10.0.0.1]:1"]
        {
            assert!(!allowed(address, identity(3, 3), false), "{address}");
        }
    }
}
