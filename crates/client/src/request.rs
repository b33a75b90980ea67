//! One request for a stream or a lookup, from its destination to its outcome
//! (<https://spec.torproject.org/tor-spec/opening-streams.html>).
//!
//! Whichever way a request came, the same is done with it, in tor's order. It waits for a controller
//! if it must, its host is mapped, and then the result is checked and sent on.

pub(crate) mod lookup;

use std::net::IpAddr;
use std::sync::Arc;

use tearless_channel::events::{
    ClientProtocol, EventKind, RequestWarning, Stage, StreamChange, StreamOrigin, StreamStatus,
};
use tearless_channel::{Circuit, Error, Failure, Stream};
use tearless_circuits::ActiveStream;
use tearless_host::lock;
use tearless_proto::relay::{Begin, IpPreference};
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::address_map::UNMAPPED;
use crate::circuit_table::Progress;
use crate::destination::Destination;
use crate::identity::Requester;
use crate::isolation::{IsolationToken, Party};
use crate::listener::Listener;
use crate::state::{ApplicationKind, State};
use crate::streams::{Listed, Order};
use crate::{exit, onion};
use lookup::{Lookup, Resolved};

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

    fn new(state: &State, progress: &Progress, failure: Failure) -> Self {
        // Every step begins by waiting for the directory, which is then what held this one up.
        let is_joining = failure == Failure::Network(Error::Timeout)
            && state.network.directory().usable_view().is_none();
        Self { stage: if is_joining { Stage::Bootstrap } else { progress.stage() }, failure }
    }
}

/// What an application has asked for.
pub(crate) struct Asked<'a> {
    pub(crate) host: &'a str,
    pub(crate) port: u16,
    pub(crate) is_lookup: bool,
    pub(crate) origin: StreamOrigin,
}

/// A request, which controllers see until it is dropped.
pub(crate) struct Request {
    pub(crate) state: Arc<State>,
    pub(crate) listed: Listed,
    /// It is the token under the identity that we had when the request was made.
    pub(crate) token: IsolationToken,
    listener: Listener,
    /// Whether it is the first connection that its kind of application asks for. Only that one may
    /// cause a warning. Any later one may be for something that a page embeds, in order to leave a
    /// line in the log at a time of its choosing.
    is_first: bool,
    _active: ActiveStream,
}

/// A request that is yet to be performed. An open stream keeps only the [`Request`], so that it does
/// not hold an old identity's descriptors and passes in memory.
pub(crate) struct Pending {
    pub(crate) request: Request,
    requester: Requester,
}

impl Pending {
    /// Lists a request that came to a listener with these flags.
    pub(crate) fn new(state: &Arc<State>, listener: &Listener, asked: Asked<'_>) -> Self {
        let token = IsolationToken::of(&asked.origin, asked.host, asked.port);
        Self::with_token(state, listener, asked, token)
    }

    pub(crate) fn with_token(
        state: &Arc<State>,
        listener: &Listener,
        Asked { host, port, is_lookup, origin }: Asked<'_>,
        token: IsolationToken,
    ) -> Self {
        let requester = Requester::new(state.identity(), token, Party::First);
        let kind = ApplicationKind {
            listener_group: origin.isolation.group,
            protocol: origin.protocol,
            has_credentials: !origin.password.is_empty(),
        };
        let is_first = !is_lookup && lock(&state.seen_applications).insert(kind);
        let new = StreamChange {
            id: state.streams.next_id(),
            host: host.into(),
            port,
            is_lookup,
            circuit: None,
            status: StreamStatus::New,
            origin: origin.into(),
            identity: requester.identity.number,
        };
        let request = Request {
            _active: state.network.note_request(),
            listed: state.streams.list(new, state.leaves_unattached()),
            state: state.clone(),
            token: requester.token,
            listener: *listener,
            is_first,
        };
        Self { request, requester }
    }

    /// What is left of it once it has been performed.
    pub(crate) fn into_request(self) -> Request {
        self.request
    }

    /// Opens the stream, within the configured time.
    pub(crate) async fn connect(&self) -> Result<Stream, ConnectError> {
        let Request { state, listed, .. } = &self.request;
        let mut progress = Progress::new(Stage::Request);
        let steered = async {
            let mut chosen = None;
            loop {
                let attempt = Box::pin(self.open(chosen, &mut progress));
                match self.unless_ordered(attempt).await {
                    Ok(outcome) => return outcome,
                    Err(circuit) => chosen = circuit,
                }
            }
        };
        let outcome = timeout(state.config().timeout, steered).await;
        match outcome.unwrap_or(Err(Error::Timeout.into())) {
            Ok(stream) => {
                listed.succeeded();
                Ok(stream)
            }
            Err(failure) => {
                self.request.fail(&failure);
                Err(ConnectError::new(state, &progress, failure))
            }
        }
    }

    /// Answers the lookup, within the configured time.
    pub(crate) async fn look_up(&self, lookup: Lookup) -> Result<Resolved, Failure> {
        let request = &self.request;
        let steered = async {
            let mut chosen = None;
            loop {
                let attempt = Box::pin(lookup::answer(request, lookup, chosen));
                match self.unless_ordered(attempt).await {
                    Ok(outcome) => return outcome,
                    Err(circuit) => chosen = circuit,
                }
            }
        };
        let outcome = timeout(request.state.config().timeout, steered).await;
        outcome.unwrap_or(Err(Error::Timeout.into())).inspect_err(|failure| request.fail(failure))
    }

    /// Runs `attempt`, unless the request is held. The error is a controller's order to start again,
    /// with the circuit that it has chosen.
    async fn unless_ordered<T>(
        &self,
        attempt: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Result<T, Failure>, Option<Circuit>> {
        let listed = &self.request.listed;
        tokio::select! {
            biased;
            order = listed.next_order() => match order {
                Order::Attach(circuit) => Err(circuit),
                Order::Close(reason) => Ok(Err(Failure::ClosedByController(reason))),
            },
            outcome = attempt, if !listed.is_held() => Ok(outcome),
        }
    }

    async fn open(
        &self,
        chosen: Option<Circuit>,
        progress: &mut Progress,
    ) -> Result<Stream, Failure> {
        let request = &self.request;
        let Request { state, listed, listener, token, .. } = request;
        let (host, port) = listed.entry().target();
        let destination = request.destination(request.rewritten(host)?)?;
        let preference = listener.admit(&destination)?;
        check(state, &destination)?;
        let (host, preference) = match destination {
            Destination::Onion(_) if chosen.is_some() => {
                return Err(Failure::Forbidden("an onion service is reached on its own circuit"));
            }
            Destination::Onion(address) => {
                let party = Party::of(&listed.origin(), address);
                let requester = Requester { party, ..self.requester.clone() };
                return onion::connect(state, requester, address, port, Some(listed), progress)
                    .await;
            }
            Destination::Name(name) => (name, preference),
            Destination::Address(IpAddr::V4(ip)) => (ip.to_string(), IpPreference::Ipv4Only),
            Destination::Address(IpAddr::V6(ip)) => (format!("[{ip}]"), IpPreference::Ipv6Only),
        };
        request.check_port(port)?;
        let route = exit::Route { state, token: *token, listed, chosen };
        let stream =
            exit::connect(route, Begin { host: &host, port, preference }, progress).await?;
        if let Some(address) = stream.connected_to() {
            listed.remapped(&address.to_string(), StreamStatus::Resolved);
        }
        Ok(stream)
    }
}

impl Request {
    /// Reports the failure. A site chooses when a request fails, and why, so the default log is not told.
    pub(crate) fn fail(&self, failure: &Failure) {
        tracing::debug!("A request failed: {failure}.");
        self.listed.failed(failure.into());
    }

    /// Warns of a SOCKS application that gives an IP address, having perhaps looked the name up
    /// itself, and refuses it under `SafeSocks`. An address that is mapped has not leaked.
    pub(crate) fn look_for_a_leaked_lookup(&self, protocol: ClientProtocol) -> Result<(), Failure> {
        let (host, port) = self.listed.entry().target();
        let config = self.state.config();
        let address = match Destination::parse(&host) {
            Ok(Destination::Address(address)) => address,
            Ok(_) if config.test_socks => {
                tracing::info!("An application left a name for us to look up. Good.");
                return Ok(());
            }
            _ => return Ok(()),
        };
        if lock(&self.state.addresses).has_mapping_for(&host) {
            return Ok(());
        }
        self.warn(|| RequestWarning::AddressGiven(protocol, (address, port).into()));
        if self.is_first || config.test_socks {
            tracing::warn!(
                "An application gave us an IP address. If it looked the name up itself, that has \
                 leaked. Use socks5h or SOCKS 4a, or refuse it with SafeSocks 1."
            );
        }
        if config.safe_socks {
            return Err(Failure::Forbidden("SafeSocks forbids connecting to an IP address"));
        }
        Ok(())
    }

    /// Where the mappings of the rules and of controllers lead from `host`.
    fn rewritten(&self, host: Arc<str>) -> Result<Arc<str>, Failure> {
        let Some(mapped) = lock(&self.state.addresses).rewrite(&host)? else { return Ok(host) };
        self.listed.remapped(&mapped, StreamStatus::Mapped);
        Ok(mapped.into())
    }

    /// What `host` means, or the host behind it if it is a virtual address.
    fn destination(&self, mut host: Arc<str>) -> Result<Destination, Failure> {
        let behind = lock(&self.state.addresses).host_behind(&host);
        if let Some(behind) = behind {
            self.listed.remapped(&behind, StreamStatus::Mapped);
            // A mapping of that host may be newer than its virtual address.
            host = self.rewritten(behind.into())?;
        }
        let destination = Destination::parse(&host);
        match destination.inspect_err(|_| self.warn(|| RequestWarning::BadHost(host.clone())))? {
            // An exit would connect to whoever really has the address, in place of a forgotten name.
            Destination::Address(address) if self.state.is_virtual(address) => Err(UNMAPPED),
            Destination::Name(name) if name.ends_with(".virtual") => Err(UNMAPPED),
            destination => Ok(destination),
        }
    }

    /// Refuses or reports a port on which an exit could probably read what is sent.
    fn check_port(&self, port: u16) -> Result<(), Failure> {
        let rules = self.state.config().stream_rules;
        let is_refused = rules.rejected_ports.contains(&port);
        if rules.warned_ports.contains(&port) {
            self.warn(|| RequestWarning::PlaintextPort { port, is_refused });
            let text = format!(
                "An application asked for port {port}, whose protocol is commonly unencrypted, so \
                 an exit could read it. Use TLS, or refuse the port with RejectPlaintextPorts."
            );
            if self.is_first && !is_refused {
                tracing::warn!("{text}");
            } else {
                tracing::debug!("{text}");
            }
        }
        if is_refused {
            return Err(Failure::Forbidden("RejectPlaintextPorts forbids that port"));
        }
        Ok(())
    }

    fn warn(&self, warning: impl FnOnce() -> RequestWarning) {
        self.state.network.events().emit(|| EventKind::RequestWarning(warning()));
    }
}

/// Opens a stream to a service, on a circuit of its own. It is neither listed nor mapped.
pub(crate) async fn visit(
    state: &Arc<State>,
    address: HsId,
    port: u16,
) -> Result<Stream, ConnectError> {
    check(state, &Destination::Onion(address)).map_err(ConnectError::of_request)?;
    let _active = state.network.note_request();
    let requester = Requester::new(state.identity(), IsolationToken::single_use(), Party::First);
    let mut progress = Progress::new(Stage::Request);
    let opening = onion::connect(state, requester, address, port, None, &mut progress);
    let outcome = timeout(state.config().timeout, opening).await;
    let outcome = outcome.unwrap_or(Err(Error::Timeout.into()));
    outcome.map_err(|failure| ConnectError::new(state, &progress, failure))
}

/// Refuses a request that must not leave this machine.
fn check(state: &State, destination: &Destination) -> Result<(), Failure> {
    if state.network.config().single_onion {
        return Err(Failure::NotAnonymous);
    }
    if destination.is_internal() && state.config().reject_internal_addresses {
        return Err(Failure::PrivateAddress);
    }
    Ok(())
}
