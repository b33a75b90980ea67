//! Opens links, and shares each among all circuits that go to its relay.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tearless_proto::link::Padding;
use tearless_proto::{LinkSpecifiers, RelayIdentity};
use tokio::time::timeout;

use super::{Link, Surroundings, Switch, handshake};
use crate::{Connection, Error, lock};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

type Dialling = Shared<BoxFuture<'static, Result<Arc<Link>, Error>>>;

/// The links that a client or a relay has dialled.
pub struct Links {
    surroundings: Arc<Surroundings>,
    relay: Option<Weak<dyn Switch>>,
    capacity: usize,
    /// By address too: otherwise a client could have a relay dial through its proxy, and everyone
    /// else's circuits would follow.
    all: Mutex<HashMap<(RelayIdentity, SocketAddr), Dialling>>,
    /// A client's only. They are among the few relays that it dials.
    suspects: Arc<Mutex<HashSet<RelayIdentity>>>,
}

impl Links {
    pub(crate) fn new(
        surroundings: Arc<Surroundings>,
        relay: Option<Weak<dyn Switch>>,
        capacity: usize,
    ) -> Self {
        Self { surroundings, relay, capacity, all: Mutex::default(), suspects: Arc::default() }
    }

    /// Whether the last link to `relay` went silent, or the last try at one met only silence.
    pub(crate) fn is_suspect(&self, relay: &RelayIdentity) -> bool {
        lock(&self.suspects).contains(relay)
    }

    /// The link to `relay`, opened if need be.
    pub async fn get(&self, relay: &LinkSpecifiers, padding: Padding) -> Result<Arc<Link>, Error> {
        drop(self.surroundings.offline.subscribe().wait_for(|offline| !offline).await);
        // The choice of families is a client's; a relay goes where it is asked to.
        let families =
            if self.relay.is_some() { Default::default() } else { self.surroundings.families };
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
            match all.get(&key).filter(|dialling| is_alive(dialling)) {
                Some(dialling) => dialling.clone(),
                None => {
                    all.retain(|_, dialling| is_alive(dialling));
                    if all.len() >= self.capacity {
                        return Err(Error::Overloaded);
                    }
                    let dialling = dial(
                        self.surroundings.clone(),
                        self.relay.clone(),
                        addresses,
                        key.0,
                        padding,
                    );
                    let dialling = dialling.boxed().shared();
                    // The attempt runs to its end even if every circuit that wanted it gives up.
                    let suspects = self.relay.is_none().then(|| self.suspects.clone());
                    tokio::spawn(follow(dialling.clone(), key.0, suspects));
                    all.insert(key, dialling.clone());
                    dialling
                }
            }
        };
        dialling.await
    }

    /// As a relay, answers a connection from `peer`. Such a link carries only the circuits that
    /// its peer starts.
    pub async fn accept(
        &self,
        connection: Connection,
        peer: SocketAddr,
        padding: Padding,
    ) -> Result<Arc<Link>, Error> {
        let relay = self.relay.clone().ok_or(Error::Closed)?;
        timeout(
            HANDSHAKE_TIMEOUT,
            handshake::respond(&self.surroundings, relay, connection, peer, padding),
        )
        .await?
    }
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
    surroundings: Arc<Surroundings>,
    relay: Option<Weak<dyn Switch>>,
    addresses: Vec<SocketAddr>,
    identity: RelayIdentity,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let mut first_failure = None;
    for address in addresses {
        let attempt = handshake::initiate(&surroundings, relay.clone(), address, identity, padding);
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
