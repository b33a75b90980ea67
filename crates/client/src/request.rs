//! One request for a stream, from its destination to its outcome
//! (<https://spec.torproject.org/tor-spec/opening-streams.html>).

use std::net::IpAddr;
use std::sync::Arc;

use tearless_channel::events::Stage;
use tearless_channel::{Error, Failure, Stream};
use tearless_proto::relay::{Begin, IpPreference};
use tokio::time::timeout;

use crate::circuit_table::Progress;
use crate::destination::Destination;
use crate::identity::Requester;
use crate::isolation::{IsolationToken, Party};
use crate::state::State;
use crate::{exit, onion};

/// Why a connection could not be made. It names no destination, so it is safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot connect, while {}: {failure}", stage.activity())]
pub struct ConnectError {
    /// The step that failed.
    pub stage: Stage,
    /// What went wrong in it.
    pub failure: Failure,
}

impl ConnectError {
    /// For a request that is refused before anything is sent.
    pub fn of_request(failure: Failure) -> Self {
        Self { stage: Stage::Request, failure }
    }
}

/// Opens a stream for the program that we are part of, within the configured time.
pub(crate) async fn connect(
    state: &Arc<State>,
    destination: Destination,
    port: u16,
    token: IsolationToken,
) -> Result<Stream, ConnectError> {
    let requester = Requester::new(state.identity(), token, Party::First);
    let mut progress = Progress::new(Stage::Request);
    let opening = open(state, requester, destination, port, IpPreference::Ipv4First, &mut progress);
    let failure = match timeout(state.config().timeout, opening).await {
        Ok(Ok(stream)) => return Ok(stream),
        Ok(Err(failure)) => return Err(ConnectError { stage: progress.stage(), failure }),
        Err(_) => Error::Timeout.into(),
    };
    // Every step begins by waiting for the directory, which is then what held this one up.
    let has_directory = state.network.directory().usable_view().is_some();
    let stage = if has_directory { progress.stage() } else { Stage::Bootstrap };
    Err(ConnectError { stage, failure })
}

/// Opens a stream. The caller sets the time limit. `preference` applies if an exit looks up a name.
pub(crate) async fn open(
    state: &Arc<State>,
    requester: Requester,
    destination: Destination,
    port: u16,
    preference: IpPreference,
    progress: &mut Progress,
) -> Result<Stream, Failure> {
    check(state, &destination)?;
    let (host, preference) = match destination {
        Destination::Onion(address) => {
            return onion::connect(state, requester, address, port, progress).await;
        }
        Destination::Name(name) => (name, preference),
        Destination::Address(IpAddr::V4(ip)) => (ip.to_string(), IpPreference::Ipv4Only),
        Destination::Address(IpAddr::V6(ip)) => (format!("[{ip}]"), IpPreference::Ipv6Only),
    };
    exit::connect(state, requester.token, Begin { host: &host, port, preference }, progress).await
}

/// Refuses a request that must not leave this machine.
pub(crate) fn check(state: &State, destination: &Destination) -> Result<(), Failure> {
    if state.network.config().single_onion {
        return Err(Failure::NotAnonymous);
    }
    if destination.is_internal() && state.config().reject_internal_addresses {
        return Err(Failure::PrivateAddress);
    }
    Ok(())
}
