//! A relay's links to other relays: opens them, and shares each among all circuits that go that way.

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

use super::{Link, LinkContext, RelayHandler, handshake};
use crate::Error;

/// Anyone can name a relay that the consensus lacks.
const MAX_UNLISTED: usize = 256;

type Dialling = Shared<BoxFuture<'static, Result<Arc<Link>, Error>>>;

/// Whether the consensus vouches for a relay that is to be dialled.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Listed,
    Unlisted,
}

/// The links on which a relay extends circuits.
pub struct Links {
    context: Arc<LinkContext>,
    relay: Weak<dyn RelayHandler>,
    /// By address too: otherwise a client could have a relay dial through its proxy, and everyone
    /// else's circuits would follow.
    all: Mutex<HashMap<(RelayIdentity, SocketAddr), (Dialling, Listing)>>,
    /// Those that other relays dialled, by the address that they came from for the same reason. tor
    /// keeps one link to each relay, and closes a second whenever it has no circuit.
    accepted: Mutex<HashMap<(RelayIdentity, IpAddr), Weak<Link>>>,
}

impl Links {
    /// An empty set of links, on which `relay` proves its identity.
    pub fn new(context: Arc<LinkContext>, relay: Weak<dyn RelayHandler>) -> Self {
        Self { context, relay, all: Mutex::default(), accepted: Mutex::default() }
    }

    /// The link to `relay`, opened if need be.
    pub async fn get(&self, relay: &LinkSpecifiers, padding: Padding) -> Result<Arc<Link>, Error> {
        self.find_or_dial(relay, padding, Listing::Listed).await
    }

    /// The same for a relay that the consensus lacks. Such links are limited in number.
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
        drop(self.context.offline.subscribe().wait_for(|offline| !offline).await);
        // A relay that tried further addresses could be made to open a link for each false first one.
        let first = relay.addresses().iter().copied().min_by_key(SocketAddr::is_ipv6);
        let first = first.ok_or_else(|| Error::Link(handshake::NO_ADDRESS.into()))?;
        let key = (*relay.identity(), first);

        let dialling = {
            let mut all = lock(&self.all);
            let is_alive = |dialling: &Dialling| {
                let is_usable = |link: &Arc<Link>| link.is_open();
                dialling.peek().is_none_or(|result| result.as_ref().is_ok_and(is_usable))
            };
            match all.get(&key).filter(|(dialling, _)| is_alive(dialling)) {
                Some((dialling, _)) => dialling.clone(),
                None => {
                    if let Some(link) =
                        lock(&self.accepted).get(&(key.0, first.ip())).and_then(if_open)
                    {
                        return Ok(link);
                    }
                    all.retain(|_, (dialling, _)| is_alive(dialling));
                    let unlisted = all.values().filter(|entry| entry.1 == Listing::Unlisted);
                    if listing == Listing::Unlisted && unlisted.count() >= MAX_UNLISTED {
                        return Err(Error::Overloaded);
                    }
                    let dialling =
                        dial(self.context.clone(), self.relay.clone(), first, key.0, padding);
                    // A shared future that has panicked does so again for whoever looks at it.
                    let dialling = AssertUnwindSafe(dialling).catch_unwind().map(|outcome| {
                        outcome.unwrap_or_else(|_| Err(Error::Link("we panicked over it".into())))
                    });
                    let dialling = dialling.boxed().shared();
                    // The attempt runs to its end even if every circuit that wanted it gives up.
                    tokio::spawn(dialling.clone().map(drop));
                    all.insert(key, (dialling.clone(), listing));
                    dialling
                }
            }
        };
        dialling.await
    }

    /// As a relay, answers a connection from `peer`.
    pub async fn accept(
        &self,
        connection: Connection,
        peer: SocketAddr,
        padding: Padding,
    ) -> Result<Arc<Link>, Error> {
        let relay = self.relay.clone();
        let respond = handshake::respond(&self.context, relay, connection, peer, padding);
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
    let attempt = async {
        let connection = context.host.transport.dial(address).await?;
        let role = handshake::Role::Relay(relay);
        handshake::initiate(&context, role, connection, address, identity, padding).await
    };
    timeout(handshake::TIMEOUT, attempt).await?
}
