//! One DNS query for an A, AAAA or PTR record, as tor's `DNSPort` answers it
//! (<https://www.rfc-editor.org/rfc/rfc1035#section-4>).
//!
//! Only the header and the question are read, and no more than the name leaves this machine.

#[cfg(test)]
pub(crate) mod tests;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hickory_proto::op::{Header, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::{A, AAAA, PTR};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType};
use hickory_proto::serialize::binary::{BinDecodable, BinDecoder};
use tearless_channel::Failure;
use tearless_channel::events::ClientProtocol;
use tearless_proto::relay::IpPreference;

use crate::entrance;
use crate::listener::Listener;
use crate::request::lookup::{Lookup, Resolved};
use crate::request::{Asked, Pending};
use crate::state::State;

/// The seconds for which every answer may be kept, which is the least that tor gives. With a time
/// of its own choosing, an exit could have a false answer kept long after its circuit.
const TIME_TO_LIVE: u32 = 60;

/// Answers a query that came to `listener` from `peer`. `None` if it is to be ignored.
pub(crate) async fn answer(
    state: &Arc<State>,
    query: &[u8],
    listener: &Listener,
    peer: Option<SocketAddr>,
) -> Option<Vec<u8>> {
    let mut response = empty_response(query)?;
    let (host, lookup, flags) = match question(&response, listener) {
        Ok(question) => question,
        Err(code) => return encode(response, code),
    };
    let origin = entrance::origin(ClientProtocol::Dns, listener, peer);
    let pending =
        Pending::new(state, &flags, Asked { host: &host, port: 0, is_lookup: true, origin });
    let code = match pending.look_up(lookup).await {
        Ok(resolved) => add_answer(&mut response, resolved),
        Err(Failure::Forbidden(_) | Failure::NotAnonymous) => ResponseCode::Refused,
        Err(
            Failure::BadName
            | Failure::BadOnionAddress
            | Failure::SpecialName
            | Failure::PrivateAddress,
        ) => ResponseCode::NXDomain,
        Err(_) => ResponseCode::ServFail,
    };
    encode(response, code)
}

/// The response that turns a DNS query away unanswered. `None` if it is to be ignored.
pub fn refuse_dns(query: &[u8]) -> Option<Vec<u8>> {
    encode(empty_response(query)?, ResponseCode::Refused)
}

/// A response that repeats the question, or else has the code for a query that is malformed.
fn empty_response(query: &[u8]) -> Option<Message> {
    let mut decoder = BinDecoder::new(query);
    let Header { metadata, counts } = Header::read(&mut decoder).ok()?;
    // Answering a response would let one forged packet keep two servers talking for ever.
    if metadata.message_type != MessageType::Query {
        return None;
    }
    let mut response = Message::response(metadata.id, metadata.op_code);
    response.metadata.recursion_desired = metadata.recursion_desired;
    response.metadata.recursion_available = true;
    match (counts.queries, Query::read(&mut decoder)) {
        (0, _) => {}
        (1, Ok(question)) => response.queries.push(question),
        _ => response.metadata.response_code = ResponseCode::FormErr,
    }
    Some(response)
}

/// The host, what is wanted of it, and the flags for that. The error is the code of a response that
/// needs no lookup.
fn question(
    response: &Message,
    listener: &Listener,
) -> Result<(String, Lookup, Listener), ResponseCode> {
    if response.metadata.op_code != OpCode::Query {
        return Err(ResponseCode::NotImp);
    }
    let question = response.queries.first().ok_or(response.metadata.response_code)?;
    let (lookup, flags) = match (question.query_class(), question.query_type()) {
        (DNSClass::IN, RecordType::A) => {
            (Lookup::Address, listener.narrowed_to(IpPreference::Ipv4Only))
        }
        (DNSClass::IN, RecordType::AAAA) => {
            (Lookup::Address, listener.narrowed_to(IpPreference::Ipv6Only))
        }
        (DNSClass::IN, RecordType::PTR) => (Lookup::Name, Some(*listener)),
        _ => return Err(ResponseCode::NotImp),
    };
    let labels: Vec<_> = question.name().iter().map(String::from_utf8_lossy).collect();
    // A name still exists if its addresses of one kind are not allowed.
    Ok((labels.join("."), lookup, flags.ok_or(ResponseCode::NoError)?))
}

fn add_answer(response: &mut Message, resolved: Resolved) -> ResponseCode {
    let data = match resolved {
        Resolved::Address(IpAddr::V4(address)) => RData::A(A(address)),
        Resolved::Address(IpAddr::V6(address)) => RData::AAAA(AAAA(address)),
        Resolved::Name(name) => match Name::from_labels(name.split('.').map(str::as_bytes)) {
            Ok(name) => RData::PTR(PTR(name)),
            Err(_) => return ResponseCode::ServFail,
        },
        Resolved::NoAddress => return ResponseCode::NoError,
        Resolved::NotFound => return ResponseCode::NXDomain,
    };
    let name = response.queries.first().map(|question| question.name().clone());
    response.answers.extend(name.map(|name| Record::from_rdata(name, TIME_TO_LIVE, data)));
    ResponseCode::NoError
}

fn encode(mut response: Message, code: ResponseCode) -> Option<Vec<u8>> {
    response.metadata.response_code = code;
    response.to_vec().ok()
}
