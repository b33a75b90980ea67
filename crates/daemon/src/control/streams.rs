//! Streams as controllers read and steer them: the events STREAM and STREAM_BW, the warnings about
//! requests, ATTACHSTREAM, REDIRECTSTREAM and CLOSESTREAM
//! (<https://spec.torproject.org/control-spec/replies.html#STREAM>).

use std::time::{Duration, SystemTime};

use tearless_onion::events::{
    ClientProtocol, EndReason, RequestWarning, StreamChange, StreamEnd, StreamOrigin, StreamStatus,
    Traffic,
};
use tearless_onion::inspect::{Inspector, SteeringError};
use tearless_torrc::{ClientPort, quote};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::events::EventType;
use super::reply::{Code, Reply};
use super::subscribers::Subscribers;
use super::syntax::{Command, quoted};

/// The longest host that an application can ask for.
pub(super) const MAX_HOST_BYTES: usize = 255;
const SECOND: Duration = Duration::from_secs(1);

pub(super) fn attach(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let ([stream, circuit], options) = command.with_options::<2>(&["HOP"])?;
    let hop = options.first().map(|(_, hop)| {
        let bad = |_| Reply::new(Code::UnknownEntity, format!("Bad value hop={hop}"));
        hop.parse::<usize>().map_err(bad)
    });
    let hop = hop.transpose()?.filter(|&hop| hop > 0);
    // No circuit has the greatest number.
    let chosen = (circuit != "0").then(|| circuit.parse().unwrap_or(u64::MAX));
    let (code, text) = match inspector.stream_steering().attach(id_of(stream)?, chosen, hop) {
        Ok(()) => return Ok(Reply::ok()),
        Err(SteeringError::UnknownStream) => return Err(unknown(stream)),
        Err(SteeringError::UnknownCircuit) => {
            (Code::UnknownEntity, format!("Unknown circuit {}", quote(circuit)))
        }
        Err(SteeringError::NotWaiting) => {
            (Code::Unmanaged, "Connection is not managed by controller.".into())
        }
        Err(SteeringError::NotBuilt) => {
            (Code::Failed, "Can't attach stream to non-open origin circuit".into())
        }
        Err(SteeringError::OneHop) => {
            (Code::Failed, "Can't attach stream to this one-hop circuit.".into())
        }
        Err(error) => (Code::Failed, format!("Unable to attach stream: {error}")),
    };
    Err(Reply::new(code, text))
}

pub(super) fn redirect(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let words = command.words()?;
    let [stream, host, ref rest @ ..] = words[..] else { return Err(too_few(command)) };
    if host.len() > MAX_HOST_BYTES {
        return Err(command.misused("the host is too long"));
    }
    let port = rest.first().map(|word| {
        let bad = || Reply::new(Code::Syntax, format!("Cannot parse port {}", quote(word)));
        word.parse::<u16>().ok().filter(|&port| port > 0).ok_or_else(bad)
    });
    let redirected = inspector.stream_steering().redirect(id_of(stream)?, host, port.transpose()?);
    redirected.map(|()| Reply::ok()).map_err(|_| unknown(stream))
}

pub(super) fn close(command: &Command<'_>, inspector: &Inspector) -> Result<Reply, Reply> {
    let words = command.words()?;
    let [stream, reason, ..] = words[..] else { return Err(too_few(command)) };
    let id = id_of(stream)?;
    let bad = |_| Reply::new(Code::UnknownEntity, format!("Unrecognized reason {}", quote(reason)));
    // No reason has the number 0, which an application would take for success.
    let reason = EndReason(reason.parse::<u8>().map_err(bad)?.max(EndReason::MISC.0));
    inspector.stream_steering().close(id, reason).map(|()| Reply::ok()).map_err(|_| unknown(stream))
}

fn id_of(word: &str) -> Result<u64, Reply> {
    word.parse().map_err(|_| unknown(word))
}

fn unknown(stream: &str) -> Reply {
    Reply::new(Code::UnknownEntity, format!("Unknown stream {}", quote(stream)))
}

fn too_few(command: &Command<'_>) -> Reply {
    command.misused("Need at least 2 argument(s)")
}

/// A line of `stream-status`, which leaves out the streams that are about to close.
pub(super) fn status(stream: &StreamChange) -> Option<String> {
    let status = match stream.status {
        StreamStatus::Failed(_) | StreamStatus::Closed(_) => return None,
        StreamStatus::Sent | StreamStatus::Resolved => StreamStatus::Sent,
        StreamStatus::Succeeded => StreamStatus::Succeeded,
        _ => StreamStatus::New,
    };
    Some(summary(stream, status))
}

/// The text of a STREAM event.
pub(super) fn stream(stream: &StreamChange) -> String {
    let mut line = summary(stream, stream.status);
    match stream.status {
        StreamStatus::New => {
            line.extend(stream.origin.peer.map(|peer| format!(" SOURCE_ADDR={peer}")));
            line += if stream.is_lookup { " PURPOSE=DNS_REQUEST" } else { " PURPOSE=USER" };
        }
        StreamStatus::Mapped => line += " SOURCE=CACHE",
        StreamStatus::Resolved => line += " SOURCE=EXIT",
        StreamStatus::Detached(end) | StreamStatus::Failed(end) | StreamStatus::Closed(end) => {
            let is_remote = matches!(end, StreamEnd::Remote(_));
            line += if is_remote { " REASON=END REMOTE_REASON=" } else { " REASON=" };
            line += end.name();
        }
        StreamStatus::Held | StreamStatus::Sent | StreamStatus::Succeeded => {}
    }
    line + isolation_fields(&stream.origin, stream.identity).as_str()
}

fn summary(stream: &StreamChange, status: StreamStatus) -> String {
    let state = match (status, stream.is_lookup) {
        (StreamStatus::New, false) => "NEW",
        (StreamStatus::New, true) => "NEWRESOLVE",
        (StreamStatus::Held, _) => "CONTROLLER_WAIT",
        (StreamStatus::Mapped | StreamStatus::Resolved, _) => "REMAP",
        (StreamStatus::Sent, false) => "SENTCONNECT",
        (StreamStatus::Sent, true) => "SENTRESOLVE",
        (StreamStatus::Detached(_), _) => "DETACHED",
        (StreamStatus::Succeeded, _) => "SUCCEEDED",
        (StreamStatus::Failed(_), _) => "FAILED",
        (StreamStatus::Closed(_), _) => "CLOSED",
    };
    let StreamChange { id, host, port, circuit, .. } = stream;
    format!("{id} {state} {} {}:{port}", circuit.unwrap_or(0), plain_host(host))
}

/// A page chooses the host, and a space or a quote in it would start a field.
pub(super) fn plain_host(host: &str) -> String {
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-_:".contains(c);
    match host.replace(|c| !is_plain(c), "?") {
        host if host.is_empty() => ".".into(),
        host if host.contains(':') => format!("[{host}]"),
        host => host,
    }
}

/// The fields that say which other streams may share its circuit, each after a space.
fn isolation_fields(origin: &StreamOrigin, identity: u64) -> String {
    let mut fields = String::new();
    for (name, value) in [("USERNAME", &origin.username), ("PASSWORD", &origin.password)] {
        if !value.is_empty() {
            fields += &format!(" SOCKS_{name}={}", quoted(value));
        }
    }
    let isolation = origin.isolation;
    // tor gives negative numbers to the groups that no torrc names.
    let group = match isolation.group.checked_sub(ClientPort::FIRST_OWN_GROUP) {
        _ if origin.protocol == ClientProtocol::Control => -3,
        Some(number) => -4 - i128::from(number),
        None => i128::from(isolation.group),
    };
    let flags = [
        (isolation.port, "DESTPORT,"),
        (isolation.host, "DESTADDR,"),
        (isolation.credentials, "SOCKS_USERNAME,SOCKS_PASSWORD,"),
        (isolation.protocol, "CLIENT_PROTOCOL,"),
        (isolation.client_address, "CLIENTADDR,"),
    ];
    let set: String =
        flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect();
    let protocol = protocol_name(origin.protocol);
    format!(
        "{fields} CLIENT_PROTOCOL={protocol} NYM_EPOCH={identity} SESSION_GROUP={group} \
         ISO_FIELDS={set}SESSION_GROUP,NYM_EPOCH"
    )
}

fn protocol_name(protocol: ClientProtocol) -> &'static str {
    match protocol {
        ClientProtocol::Socks4 => "SOCKS4",
        ClientProtocol::Socks5 => "SOCKS5",
        ClientProtocol::HttpConnect => "HTTPCONNECT",
        ClientProtocol::Transparent => "TRANS",
        ClientProtocol::Dns => "DNS",
        _ => "UNKNOWN",
    }
}

/// Sends STREAM_BW.
pub(crate) fn announce_traffic(subscribers: &Subscribers, stream: u64, traffic: Traffic) {
    subscribers.emit_text(EventType::StreamBw, || {
        let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        format!("{stream} {} {} {}", traffic.read, traffic.written, now.trim_end_matches('Z'))
    });
}

/// Sends a STATUS_CLIENT event about an application's request.
pub(crate) fn announce_warning(subscribers: &Subscribers, warning: &RequestWarning) {
    let text = || match warning {
        RequestWarning::AddressGiven(protocol, address) => {
            format!("DANGEROUS_SOCKS PROTOCOL={} ADDRESS={address}", protocol_name(*protocol))
        }
        RequestWarning::PlaintextPort { port, is_refused } => {
            let result = if *is_refused { "REJECT" } else { "WARN" };
            format!("DANGEROUS_PORT PORT={port} RESULT={result}")
        }
        RequestWarning::BadHost(host) => {
            format!("SOCKS_BAD_HOSTNAME HOSTNAME={}", quoted(host.as_bytes()))
        }
        RequestWarning::UnknownProtocol(opening) => {
            format!("SOCKS_UNKNOWN_PROTOCOL DATA={}", quoted(opening))
        }
    };
    let reply = || Reply::new(Code::Event, format!("STATUS_CLIENT WARN {}", text()));
    // A page can cause any number of these, unlike the other events of this type.
    subscribers.emit_floodable(EventType::StatusClient, true, reply);
}

/// Has streams make events only while a controller wants them, and report their traffic each second
/// while one wants that. The result never returns.
pub(crate) fn follow(
    inspector: &Inspector,
    subscribers: Subscribers,
) -> impl Future<Output = ()> + Send + use<> {
    let steering = inspector.stream_steering();
    let asked = subscribers.clone();
    steering.follow_while(move || asked.want(EventType::Stream) || asked.want(EventType::StreamBw));
    async move {
        loop {
            subscribers.wanted(EventType::StreamBw).await;
            steering.skip_traffic();
            let mut ticks = interval_at(Instant::now() + SECOND, SECOND);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            while subscribers.want(EventType::StreamBw) {
                ticks.tick().await;
                steering.report_traffic();
            }
        }
    }
}
