//! Lookups of names and of addresses, by a mapping or else by an exit
//! (<https://spec.torproject.org/tor-spec/remote-hostname-lookup.html>).

use std::net::IpAddr;

use tearless_channel::events::{StreamEnd, StreamStatus};
use tearless_channel::{Circuit, Failure};
use tearless_host::lock;
use tearless_proto::relay::{Answer, EndReason, IpPreference};

use super::{Request, check};
use crate::address_map::{MappingSource, UNMAPPED, VirtualKind};
use crate::destination::{
    Destination, canonical, holds_onion_address, is_well_formed, reverse_name, reversed_address,
};
use crate::exit;
use crate::listener::rank;

/// What is wanted of a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// An address for a name.
    Address,
    /// A name for an address, which may be written as for a PTR record.
    Name,
}

/// The answer to a lookup.
#[derive(Clone, PartialEq)]
pub(crate) enum Resolved {
    Address(IpAddr),
    /// It is a name that DNS can carry.
    Name(String),
    /// The name exists, but has no address of a kind that will do.
    NoAddress,
    NotFound,
}

pub(super) async fn answer(
    request: &Request,
    lookup: Lookup,
    chosen: Option<Circuit>,
) -> Result<Resolved, Failure> {
    let resolved = match lookup {
        Lookup::Address => address_of(request, chosen).await?,
        Lookup::Name => name_of(request, chosen).await?,
    };
    if matches!(resolved, Resolved::NoAddress | Resolved::NotFound) {
        request.listed.failed(StreamEnd::Local(EndReason::RESOLVE_FAILED));
    }
    Ok(resolved)
}

async fn address_of(request: &Request, chosen: Option<Circuit>) -> Result<Resolved, Failure> {
    let Request { state, listed, listener, token, .. } = request;
    let host = request.rewritten(listed.entry().target().0)?;
    let name = canonical(&host);
    let is_onion = name.ends_with(".onion");
    // A resolver may append its own domain to an onion address. That must reach no exit, whether
    // now or by way of a virtual address.
    if !is_onion && holds_onion_address(&name) {
        return Ok(Resolved::NotFound);
    }
    if let Some(address) = automap(request, &name)? {
        return Ok(Resolved::Address(address));
    }
    let destination = request.destination(host)?;
    let name = match &destination {
        Destination::Onion(_) => return Ok(Resolved::NotFound),
        Destination::Address(address) => {
            let is_allowed = listener.admit(&destination).is_ok();
            return Ok(if is_allowed { Resolved::Address(*address) } else { Resolved::NoAddress });
        }
        Destination::Name(name) => name,
    };
    let preference = listener.admit(&destination)?;
    check(state, &destination)?;
    let answers = exit::resolve(exit::Route { state, token: *token, listed, chosen }, name).await?;
    // An exit that named a virtual address could send the application to another name's host.
    let public_only = state.config().reject_internal_answers;
    let is_believed = |address: IpAddr| {
        !(state.is_virtual(address) || public_only && tearless_dir::is_internal(address))
    };
    Ok(match best_address(&answers, preference, is_believed) {
        Some(address) => {
            listed.remapped(&address.to_string(), StreamStatus::Resolved);
            Resolved::Address(address)
        }
        None if answers.contains(&Answer::NotFound) => Resolved::NotFound,
        None => Resolved::NoAddress,
    })
}

/// The virtual address for `name`, if it is one that gets such an address.
fn automap(request: &Request, name: &str) -> Result<Option<IpAddr>, Failure> {
    let Request { state, listener, .. } = request;
    if !state.config().stream_rules.automaps(name) || !is_well_formed(name) {
        return Ok(None);
    }
    match Destination::parse(name) {
        Ok(Destination::Address(_)) | Err(Failure::SpecialName) => return Ok(None),
        Ok(destination) => listener.admit(&destination)?,
        // As in tor, a mistyped onion address is refused only when it is connected to.
        Err(_) => IpPreference::default(),
    };
    let prefers_ipv6 = listener.prefer_ipv6_automap
        || matches!(listener.addresses, Some(IpPreference::Ipv6First | IpPreference::Ipv6Only));
    let kind = if prefers_ipv6 { VirtualKind::Ipv6 } else { VirtualKind::Ipv4 };
    let address = lock(&state.addresses).virtual_address(kind, name, MappingSource::Lookup)?;
    match Destination::parse(&address) {
        Ok(Destination::Address(address)) => Ok(Some(address)),
        _ => Err(UNMAPPED),
    }
}

async fn name_of(request: &Request, chosen: Option<Circuit>) -> Result<Resolved, Failure> {
    let Request { state, listed, listener, token, .. } = request;
    let Some(address) = reversed_address(&listed.entry().target().0) else {
        return Ok(Resolved::NotFound);
    };
    // The name behind a virtual address would tell one application what another has looked up.
    let is_private = tearless_dir::is_internal(address) && state.config().reject_internal_answers;
    if is_private || state.is_virtual(address) {
        return Ok(Resolved::NotFound);
    }
    let name = reverse_name(address);
    listener.admit(&Destination::Name(name.clone()))?;
    check(state, &Destination::Address(address))?;
    let answers =
        exit::resolve(exit::Route { state, token: *token, listed, chosen }, &name).await?;
    Ok(first_name(&answers).map_or(Resolved::NotFound, Resolved::Name))
}

pub(crate) fn best_address(
    answers: &[Answer],
    preference: IpPreference,
    is_believed: impl Fn(IpAddr) -> bool,
) -> Option<IpAddr> {
    let ranked = answers.iter().filter_map(|answer| match *answer {
        Answer::Address(address) if is_believed(address) => {
            Some((rank(preference, address)?, address))
        }
        _ => None,
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
}

/// The first of an exit's names that is an ordinary host name.
pub(crate) fn first_name(answers: &[Answer]) -> Option<String> {
    answers.iter().find_map(|answer| {
        let Answer::Name(name) = answer else { return None };
        let Ok(Destination::Name(name)) = Destination::parse(name) else { return None };
        Some(name)
    })
}
