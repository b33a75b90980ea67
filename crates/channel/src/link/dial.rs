//! Opens links, and shares each among all circuits that go to its relay.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tearless_host::{Connection, lock};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity};
use tokio::time::timeout;

use super::{Link, LinkContext, Switch, handshake};
use crate::Error;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// Anyone can name a relay that the consensus lacks.
const MAX_UNLISTED: usize = 256;

type Dialling = Shared<BoxFuture<'static, Result<Arc<Link>, Error>>>;

/// Whether the consensus vouches for a relay that is to be dialled.
#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Listed,
    Unlisted,
}

/// The links on which a client or a relay begins circuits.
pub struct Links {
    context: Arc<LinkContext>,
    relay: Option<Weak<dyn Switch>>,
    /// By address too: otherwise a client could have a relay dial through its proxy, and everyone
    /// else's circuits would follow.
    all: Mutex<HashMap<(RelayIdentity, SocketAddr), (Dialling, Listing)>>,
    /// Those that other relays dialled, by the address that they came from for the same reason. tor
    /// keeps one link to each relay, and closes a second whenever it has no circuit.
    accepted: Mutex<HashMap<(RelayIdentity, IpAddr), Weak<Link>>>,
    /// A client's only. They are among the few relays that it dials.
    suspects: Arc<Mutex<HashSet<RelayIdentity>>>,
}

impl Links {
    /// An empty set of links, which are a client's unless there is a `relay`.
    pub fn new(context: Arc<LinkContext>, relay: Option<Weak<dyn Switch>>) -> Self {
        let (all, accepted, suspects) = Default::default();
        Self { context, relay, all, accepted, suspects }
    }

    /// Whether the last link to `relay` went silent, or the last try at one met only silence.
    pub fn is_suspect(&self, relay: &RelayIdentity) -> bool {
        lock(&self.suspects).contains(relay)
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
        // The choice of families is a client's; a relay goes where it is asked to.
        let families =
            if self.relay.is_some() { Default::default() } else { self.context.families };
        let mut addresses: Vec<_> = families.usable(relay).collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        // A relay that tried further addresses could be made to open a link for each false first one.
        addresses.truncate(if self.relay.is_some() { 1 } else { 2 });
        let first = *addresses
            .first()
            .ok_or_else(|| Error::Link("it has no address that we may use".into()))?;
        let key = (*relay.identity(), first);

        let dialling = {
            let mut all = lock(&self.all);
            let is_alive = |dialling: &Dialling| {
                let is_usable = |link: &Arc<Link>| link.is_open() && !link.is_retired();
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
                        dial(self.context.clone(), self.relay.clone(), addresses, key.0, padding);
                    // A shared future that has panicked does so again for whoever looks at it.
                    let dialling = AssertUnwindSafe(dialling).catch_unwind().map(|outcome| {
                        outcome.unwrap_or_else(|_| Err(Error::Link("we panicked over it".into())))
                    });
                    let dialling = dialling.boxed().shared();
                    // The attempt runs to its end even if every circuit that wanted it gives up.
                    let suspects = self.relay.is_none().then(|| self.suspects.clone());
                    tokio::spawn(follow(dialling.clone(), key.0, suspects));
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
        let relay = self.relay.clone().ok_or(Error::Closed)?;
        let respond = handshake::respond(&self.context, relay, connection, peer, padding);
        let link = timeout(HANDSHAKE_TIMEOUT, respond).await??;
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

async fn follow(
    dialling: Dialling,
    relay: RelayIdentity,
    suspects: Option<Arc<Mutex<HashSet<RelayIdentity>>>>,
) {
    let (outcome, Some(suspects)) = (dialling.await, suspects) else { return };
    match outcome {
        Ok(link) => {
            lock(&suspects).remove(&relay);
            tokio::select! {
                biased;
                () = link.retired() => {}
                () = link.closed() => return,
            }
        }
        Err(Error::Timeout) => {}
        Err(_) => return,
    }
    lock(&suspects).insert(relay);
}

async fn dial(
    context: Arc<LinkContext>,
    relay: Option<Weak<dyn Switch>>,
    addresses: Vec<SocketAddr>,
    identity: RelayIdentity,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let mut first_failure = None;
    for address in addresses {
        let attempt = handshake::initiate(&context, relay.clone(), address, identity, padding);
        match timeout(HANDSHAKE_TIMEOUT, attempt).await.unwrap_or(Err(Error::Timeout)) {
            Ok(link) => return Ok(link),
            Err(error) => {
                // A relay dials where strangers tell it to, and they must not fill its log.
                if matches!(error, Error::Violation(_)) && relay.is_none() {
                    tracing::warn!("Refusing the relay at {address}: {error}.");
                }
                first_failure.get_or_insert(error);
            }
        }
    }
    Err(first_failure.unwrap_or(Error::Closed))
}
