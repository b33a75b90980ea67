//! Opens links, and shares each among all circuits that start at its relay.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tearless_dir::AddressFamilies;
use tearless_proto::link::{Established, Initiator, Padding};
use tearless_proto::{RelayIdentity, Target, Violation};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::{Link, tls};
use crate::{Error, lock};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// Far more than the certificates take; only padding could make a handshake longer.
const MAX_HANDSHAKE_BYTES: usize = 128 * 1024;
const TOLERATED_SKEW: Duration = Duration::from_secs(3600);

type Dialling = Shared<BoxFuture<'static, Result<Arc<Link>, Error>>>;

/// The open and opening links, by RSA identity.
pub(crate) struct Links {
    families: AddressFamilies,
    all: Mutex<HashMap<[u8; 20], Dialling>>,
}

impl Links {
    pub(crate) fn new(families: AddressFamilies) -> Self {
        Self { families, all: Mutex::default() }
    }

    /// Gives `link` no more circuits. Those that it has go on.
    pub(crate) fn retire(&self, link: &Arc<Link>) {
        lock(&self.all).retain(
            |_, other| !matches!(other.peek(), Some(Ok(other)) if Arc::ptr_eq(other, link)),
        );
    }

    /// The link to `relay`, opened if need be.
    pub(crate) async fn get(&self, relay: &Target, padding: Padding) -> Result<Arc<Link>, Error> {
        let identity = *relay.identity();
        let dialling = {
            let mut all = lock(&self.all);
            all.retain(|_, dialling| match dialling.peek() {
                Some(result) => result.as_ref().is_ok_and(|link| link.is_open()),
                None => true,
            });
            let entry = all.entry(identity.rsa).or_insert_with(|| {
                let addresses = self.families.usable(relay).collect();
                let dialling = dial(addresses, identity, padding).boxed().shared();
                // The attempt runs to its end even if every circuit that wanted it gives up.
                tokio::spawn(dialling.clone());
                dialling
            });
            entry.clone()
        };
        let link = dialling.await?;
        if identity.is_proven_by(&link.identity) {
            Ok(link)
        } else {
            Err(Violation::WrongIdentity.into())
        }
    }
}

async fn dial(
    addresses: Vec<SocketAddr>,
    identity: RelayIdentity,
    padding: Padding,
) -> Result<Arc<Link>, Error> {
    let mut first_failure = None;
    for address in addresses {
        let attempt = async {
            let (mut stream, certificate) = tls::connect(address).await?;
            let initiator = Initiator::new(identity, address.ip(), certificate);
            let (established, surplus) = handshake(&mut stream, initiator).await?;
            warn_of_skew(&established);
            Ok(Link::start(stream, surplus, &established, padding))
        };
        match timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or(Err(Error::Timeout)) {
            Ok(link) => return Ok(link),
            Err(error) => {
                if matches!(error, Error::Violation(_)) {
                    tracing::warn!("Refusing the relay at {address}: {error}.");
                }
                first_failure.get_or_insert(error);
            }
        }
    }
    Err(first_failure.unwrap_or_else(|| Error::Link("it has no address that we may use".into())))
}

/// Runs the link handshake, and returns with it any bytes that followed.
async fn handshake(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    mut initiator: Initiator,
) -> Result<(Established, Vec<u8>), Error> {
    stream.write_all(&Initiator::HELLO).await?;
    stream.flush().await?;
    let (mut received, mut consumed) = (Vec::with_capacity(4096), 0);
    while received.len() < MAX_HANDSHAKE_BYTES {
        if stream.read_buf(&mut received).await? == 0 {
            return Err(Error::Link("it was closed during the handshake".into()));
        }
        let mut rest = &received[consumed..];
        if let Some(established) = initiator.receive(&mut rest, SystemTime::now())? {
            stream.write_all(&established.reply).await?;
            stream.flush().await?;
            return Ok((established, rest.to_vec()));
        }
        consumed = received.len() - rest.len();
    }
    Err(Violation::Overflow.into())
}

fn warn_of_skew(link: &Established) {
    let Some(theirs) = link.peer_time else { return };
    let (skew, direction) = match SystemTime::now().duration_since(theirs) {
        Ok(skew) => (skew, "ahead of"),
        Err(behind) => (behind.duration(), "behind"),
    };
    if skew > TOLERATED_SKEW {
        let minutes = skew.as_secs() / 60;
        tracing::warn!("Our clock is {minutes} minutes {direction} a relay's. Check the time.");
    }
}
