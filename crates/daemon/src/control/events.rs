//! Asynchronous events, and their text (<https://spec.torproject.org/control-spec/replies.html#asynchronous-events>).
//!
//! Each has an [`EventType`] with a line in [`EventType::NAMES`]. The texts of those about the
//! network are made in `announcer`.

use tearless_onion::HsId;
use tearless_onion::events::{PassEvent, StreamChange, Traffic};
use tearless_onion::health::{Cause, Health};
use tearless_torrc::Severity;
use tearless_torrc::key_text::bare;

use super::reply::{Code, Line, Reply};
use super::{streams, syntax};

const MAX_LOG_CHARS: usize = 4096;

/// What SETEVENTS can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventType {
    Circ,
    CircMinor,
    Stream,
    OrConn,
    Bw,
    Log(Severity),
    NewDesc,
    AddrMap,
    Ns,
    StatusGeneral,
    StatusClient,
    Guard,
    StreamBw,
    NewConsensus,
    BuildTimeoutSet,
    Signal,
    ConfChanged,
    CircBw,
    TransportLaunched,
    HsDesc,
    HsDescContent,
    NetworkLiveness,
    PtLog,
    PtStatus,
    OnionPass,
    OnionStatus,
    // The rest never occur. In tor they need a relay, or an option for testing networks.
    DescChanged,
    StatusServer,
    ClientsSeen,
    ConnBw,
    CellStats,
}

impl EventType {
    pub(super) const NAMES: [(Self, &str); 35] = [
        (Self::Circ, "CIRC"),
        (Self::CircMinor, "CIRC_MINOR"),
        (Self::Stream, "STREAM"),
        (Self::OrConn, "ORCONN"),
        (Self::Bw, "BW"),
        (Self::Log(Severity::Debug), "DEBUG"),
        (Self::Log(Severity::Info), "INFO"),
        (Self::Log(Severity::Notice), "NOTICE"),
        (Self::Log(Severity::Warn), "WARN"),
        (Self::Log(Severity::Err), "ERR"),
        (Self::NewDesc, "NEWDESC"),
        (Self::AddrMap, "ADDRMAP"),
        (Self::DescChanged, "DESCCHANGED"),
        (Self::Ns, "NS"),
        (Self::StatusGeneral, "STATUS_GENERAL"),
        (Self::StatusClient, "STATUS_CLIENT"),
        (Self::StatusServer, "STATUS_SERVER"),
        (Self::Guard, "GUARD"),
        (Self::StreamBw, "STREAM_BW"),
        (Self::ClientsSeen, "CLIENTS_SEEN"),
        (Self::NewConsensus, "NEWCONSENSUS"),
        (Self::BuildTimeoutSet, "BUILDTIMEOUT_SET"),
        (Self::Signal, "SIGNAL"),
        (Self::ConfChanged, "CONF_CHANGED"),
        (Self::ConnBw, "CONN_BW"),
        (Self::CellStats, "CELL_STATS"),
        (Self::CircBw, "CIRC_BW"),
        (Self::TransportLaunched, "TRANSPORT_LAUNCHED"),
        (Self::HsDesc, "HS_DESC"),
        (Self::HsDescContent, "HS_DESC_CONTENT"),
        (Self::NetworkLiveness, "NETWORK_LIVENESS"),
        (Self::PtLog, "PT_LOG"),
        (Self::PtStatus, "PT_STATUS"),
        (Self::OnionPass, "ONIONPASS"),
        (Self::OnionStatus, "ONION_STATUS"),
    ];

    /// The type that `word` names, in any letter case.
    pub(super) fn named(word: &str) -> Option<Self> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(word));
        found.map(|(event_type, _)| *event_type)
    }

    /// A type that is missing from the table cannot be subscribed to, so its name is never needed.
    pub(super) fn name(self) -> &'static str {
        let found = Self::NAMES.iter().find(|(event_type, _)| *event_type == self);
        found.map_or("", |(_, name)| name)
    }

    /// Its place in a set of types.
    pub(super) fn bit(self) -> u64 {
        let found = Self::NAMES.iter().position(|(event_type, _)| *event_type == self);
        found.map_or(0, |index| 1 << index)
    }

    /// Whether a stranger can cause any number of these.
    pub(super) fn can_flood(self) -> bool {
        use EventType::*;
        matches!(self, Circ | CircMinor | CircBw | BuildTimeoutSet | Stream | StreamBw | AddrMap)
            || matches!(self, Bw | Log(_) | PtLog | PtStatus | OnionPass)
    }
}

/// Something to tell controllers. It only borrows, and its text is made only if one wants it.
#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    Stream(&'a StreamChange),
    /// The traffic of the last second.
    Bw(Traffic),
    Log(Severity, &'a str),
    Signal(Signal),
    /// The lines that GETCONF now answers differently.
    ConfChanged(&'a [String]),
    /// This is Tearless's own: a service has issued passes, or changed its key.
    OnionPass(HsId, &'a PassEvent),
    /// This is Tearless's own: a service is new, or its state or the reasons for it have changed.
    OnionStatus(HsId, &'a Health),
}

/// The signals that the daemon reports having obeyed.
#[derive(Clone, Copy)]
pub(crate) enum Signal {
    Reload,
    Dump,
    Debug,
    Heartbeat,
    NewNym,
    Active,
    Dormant,
    ClearDnsCache,
}

impl Event<'_> {
    pub(super) fn event_type(self) -> EventType {
        match self {
            Self::Stream(_) => EventType::Stream,
            Self::Bw(_) => EventType::Bw,
            Self::Log(severity, _) => EventType::Log(severity),
            Self::Signal(_) => EventType::Signal,
            Self::ConfChanged(_) => EventType::ConfChanged,
            Self::OnionPass(..) => EventType::OnionPass,
            Self::OnionStatus(..) => EventType::OnionStatus,
        }
    }

    pub(super) fn to_reply(self) -> Reply {
        let name = self.event_type().name();
        let one_line = |text: &str| Reply::new(Code::Event, format!("{name} {text}"));
        let many_lines = |lines: Vec<Line>| Reply::new(Code::Event, "OK").after(lines);
        match self {
            Self::Stream(change) => one_line(&streams::stream(change)),
            Self::Bw(Traffic { read, written }) => one_line(&format!("{read} {written}")),
            Self::Log(_, text) => one_line(&String::from_iter(text.chars().take(MAX_LOG_CHARS))),
            Self::Signal(signal) => one_line(signal.name()),
            Self::ConfChanged(changes) => {
                let lines = std::iter::once(name.to_owned()).chain(changes.iter().cloned());
                many_lines(lines.map(Line::Text).collect())
            }
            Self::OnionPass(address, event) => one_line(&onion_pass(address, event)),
            Self::OnionStatus(address, health) => one_line(&onion_status(address, health)),
        }
    }
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Self::Reload => "RELOAD",
            Self::Dump => "DUMP",
            Self::Debug => "DEBUG",
            Self::Heartbeat => "HEARTBEAT",
            Self::NewNym => "NEWNYM",
            Self::Active => "ACTIVE",
            Self::Dormant => "DORMANT",
            Self::ClearDnsCache => "CLEARDNSCACHE",
        }
    }
}

fn onion_pass(address: HsId, event: &PassEvent) -> String {
    let address = bare(address);
    match event {
        PassEvent::Issued { circuit, count } => {
            format!("ISSUED {address} Circuit={circuit} Count={count}")
        }
        PassEvent::Rotated => format!("ROTATED {address}"),
    }
}

fn onion_status(address: HsId, health: &Health) -> String {
    let mut line = format!("{} {}", bare(address), health.state.to_string().to_uppercase());
    if !health.problems.is_empty() {
        let reasons: Vec<_> = health.causes().into_iter().map(reason).collect();
        let summary = syntax::quoted(health.summary().as_bytes());
        line += &format!(" REASONS={} SUMMARY={summary}", reasons.join(","));
    }
    line
}

fn reason(cause: Cause) -> &'static str {
    match cause {
        Cause::Network => "NETWORK",
        Cause::IntroductionPoints => "INTRODUCTION_POINTS",
        Cause::Directories => "DIRECTORIES",
        Cause::Backend => "BACKEND",
        Cause::Clients => "CLIENTS",
        Cause::Load => "LOAD",
        Cause::Link => "LINK",
        Cause::Store => "STORE",
        Cause::Delegation => "DELEGATION",
        Cause::Draining => "DRAINING",
    }
}
