//! The cells that both sides of a link send: VERSIONS and NETINFO
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>).

use std::net::IpAddr;
use std::time::SystemTime;

use crate::Violation;
use crate::cell::{Frame, LinkCommand};

const VERSIONS: [u16; 2] = [4, 5];
/// The whole VERSIONS cell with which a relay of ours answers.
pub(super) const RESPONDER_VERSIONS: [u8; 9] = [0, 0, 7, 0, 4, 0, 4, 0, 5];
/// The side that dials offers version 3 as well, because tor does and the cell's length shows on
/// the wire. Every relay must have a later version, so none chooses it.
pub(super) const INITIATOR_VERSIONS: [u8; 11] = [0, 0, 7, 0, 6, 0, 3, 0, 4, 0, 5];

pub(super) fn best_version(offered: &[u8]) -> Result<u16, Violation> {
    let (versions, []) = offered.as_chunks() else {
        return Err(Violation::Malformed("VERSIONS cell"));
    };
    let versions = versions.iter().map(|&bytes| u16::from_be_bytes(bytes));
    versions.filter(|version| VERSIONS.contains(version)).max().ok_or(Violation::NoCommonVersion)
}

/// Takes a whole cell off `input`, and returns it with its bytes. Until VERSIONS has come, a
/// circuit id has two bytes.
pub(super) fn take_frame<'a>(
    input: &mut &'a [u8],
    before_versions: bool,
) -> Option<(Frame<'a>, &'a [u8])> {
    let (frame, rest) =
        if before_versions { Frame::split_first(input) } else { Frame::split(input) }?;
    let bytes = &input[..input.len() - rest.len()];
    *input = rest;
    Some((frame, bytes))
}

pub(super) fn write(out: &mut Vec<u8>, command: LinkCommand, body: &[u8]) {
    Frame { circuit: 0, command, body }.write(out);
}

/// The address that a NETINFO cell gives for its receiver, after the time.
pub(super) fn receivers_address(netinfo: &[u8]) -> Option<IpAddr> {
    match netinfo.get(4..)? {
        [4, 4, address @ ..] => address.first_chunk::<4>().map(|&octets| octets.into()),
        [6, 16, address @ ..] => address.first_chunk::<16>().map(|&octets| octets.into()),
        _ => None,
    }
}

/// Writes NETINFO. A `relay` tells its time and its addresses. A client tells neither, because both
/// would identify it.
pub(super) fn write_netinfo(
    out: &mut Vec<u8>,
    peer: IpAddr,
    relay: Option<(SystemTime, &[IpAddr])>,
) {
    let encode = |address: &IpAddr| match address {
        IpAddr::V4(ip) => [&[4, 4][..], &ip.octets()].concat(),
        IpAddr::V6(ip) => [&[6, 16][..], &ip.octets()].concat(),
    };
    let (now, own) = relay.unwrap_or((SystemTime::UNIX_EPOCH, &[]));
    let own = &own[..own.len().min(2)];
    let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as u32;
    let mut body = [&seconds.to_be_bytes()[..], &encode(&peer), &[own.len() as u8]].concat();
    body.extend(own.iter().flat_map(encode));
    write(out, LinkCommand::NETINFO, &body);
}
