//! Opens a relay's links to other relays, and shares each among all circuits that go that way
//! (<https://spec.torproject.org/tor-spec/channels.html>).

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tearless_host::{Connection, lock};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity};
use tokio::time::timeout;

use super::{Link, LinkContext, RelayHandler, handshake, tls};
use crate::Error;

/// The most links to relays that the consensus lacks, since any client can name one.
const MAX_UNLISTED: usize = 256;

type Dialling = Shared<BoxFuture<'static, Result<Arc<Link>, Error>>>;

/// Whether the consensus vouches for a relay that is to be dialled.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Listed,
    Unlisted,
}

struct Dialled {
    link: Dialling,
    listing: Listing,
}

impl Dialled {
    /// Whether the dial is still running, or has made a link that is still open.
    fn is_alive(&self) -> bool {
        self.link.peek().is_none_or(|made| made.as_ref().is_ok_and(|link| link.is_open()))
    }
}

/// The links on which a relay extends circuits.
pub struct RelayLinks {
    context: Arc<LinkContext>,
    relay: Weak<dyn RelayHandler>,
    /// The links that we dialled. The address is part of the key, or a client could have us dial a
    /// relay through its own proxy, and everyone else's circuits would follow.
    dialled: Mutex<HashMap<(RelayIdentity, SocketAddr), Dialled>>,
    /// The links that other relays dialled, keyed alike. We must use them too, because tor keeps one
    /// link to each relay, and closes a second whenever it has no circuit.
    accepted: Mutex<HashMap<(RelayIdentity, IpAddr), Weak<Link>>>,
}

impl RelayLinks {
    /// An empty set of links, on which `relay` proves its identity.
    pub fn new(context: Arc<LinkContext>, relay: Weak<dyn RelayHandler>) -> Self {
        Self { context, relay, dialled: Mutex::default(), accepted: Mutex::default() }
    }

    /// The link to `relay`, opened if need be.
    pub async fn get(&self, relay: &LinkSpecifiers, padding: Padding) -> Result<Arc<Link>, Error> {
        self.find_or_dial(relay, padding, Listing::Listed).await
    }

    /// The link to a relay that the consensus lacks. Such links are limited in number.
    pub async fn get_unlisted(
        &self,
        relay: &LinkSpecifiers,
        padding: Padding,
    ) -> Result<Arc<Link>, Error> {
        self.find_or_dial(relay, padding, Listing::Unlisted).await
    }

    async fn find_or_dial(
        &self,
        relay: &LinkSpecifiers,
        padding: Padding,
        listing: Listing,
    ) -> Result<Arc<Link>, Error> {
        self.until_online().await;
        // A relay that tried further addresses could be made to open a link for each false first one.
        let first = relay.addresses().iter().copied().min_by_key(SocketAddr::is_ipv6);
        let first = first.ok_or_else(|| Error::Link(handshake::NO_ADDRESS.into()))?;
        let identity = *relay.identity();
        let key = (identity, first);

        let dialling = {
            let mut dialled = lock(&self.dialled);
            if let Some(known) = dialled.get(&key).filter(|known| known.is_alive()) {
                known.link.clone()
            } else if let Some(link) = self.accepted_from(identity, first.ip()) {
                return Ok(link);
            } else {
                dialled.retain(|_, known| known.is_alive());
                let unlisted = dialled.values().filter(|known| known.listing == Listing::Unlisted);
                if listing == Listing::Unlisted && unlisted.count() >= MAX_UNLISTED {
                    return Err(Error::Overloaded);
                }
                let link = self.start_dial(first, identity, padding);
                dialled.insert(key, Dialled { link: link.clone(), listing });
                link
            }
        };
        dialling.await
    }

    async fn until_online(&self) {
        drop(self.context.offline.subscribe().wait_for(|offline| !offline).await);
    }

    fn accepted_from(&self, identity: RelayIdentity, address: IpAddr) -> Option<Arc<Link>> {
        lock(&self.accepted).get(&(identity, address)).and_then(if_open)
    }

    fn start_dial(
        &self,
        address: SocketAddr,
        identity: RelayIdentity,
        padding: Padding,
    ) -> Dialling {
        let dialling = dial(self.context.clone(), self.relay.clone(), address, identity, padding);
        // A shared future that has panicked does so again for whoever looks at it.
        let dialling = AssertUnwindSafe(dialling).catch_unwind().map(|outcome| {
            outcome.unwrap_or_else(|_| Err(Error::Link("we panicked over it".into())))
        });
        let dialling = dialling.boxed().shared();
        // The attempt runs to its end even if every circuit that wanted it gives up.
        tokio::spawn(dialling.clone().map(drop));
        dialling
    }

    /// As a relay, answers a connection from `peer`. While we are offline, as during the start, the
    /// peer has to wait: the link would be closed as soon as it was made.
    pub async fn accept(
        &self,
        connection: Connection,
        peer: SocketAddr,
        padding: Padding,
    ) -> Result<Arc<Link>, Error> {
        let relay = self.relay.clone();
        let respond = async {
            self.until_online().await;
            handshake::respond(&self.context, relay, connection, peer, padding).await
        };
        let link = timeout(handshake::TIMEOUT, respond).await??;
        if let Some(identity) = link.peer.identity {
            let mut accepted = lock(&self.accepted);
            accepted.retain(|_, link| if_open(link).is_some());
            accepted.insert((identity, peer.ip().to_canonical()), Arc::downgrade(&link));
        }
        Ok(link)
    }
}

fn if_open(link: &Weak<Link>) -> Option<Arc<Link>> {
    link.upgrade().filter(|link| link.is_open())
}

async fn dial(
    context: Arc<LinkContext>,
    relay: Weak<dyn RelayHandler>,
    address: SocketAddr,
    identity: RelayIdentity,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let rules = context.rules();
    if !rules.are_direct() || !rules.reach.is_reachable(address) {
        return Err(Error::Local(
            "a relay cannot work behind a proxy, bridges or a firewall".into(),
        ));
    }
    let attempt = async {
        let connection = context.host.transport_from(rules.reach.outbound)?.dial(address).await?;
        let secured = tls::connect(connection).await?;
        let role = handshake::LinkRole::Relay(relay);
        handshake::initiate(&context, role, secured, address, Some(identity), padding).await
    };
    timeout(handshake::TIMEOUT, attempt).await?
}
