//! Asynchronous events, and their text (<https://spec.torproject.org/control-spec/replies.html#asynchronous-events>).
//!
//! A new event needs an [`EventType`] with a line in [`EventType::NAMES`], and an [`Event`].

use data_encoding::BASE64_NOPAD;
use tearless_onion::HsId;
use tearless_onion::events::{
    CircuitChange, NetworkError, PassEvent, Phase, StreamChange, Traffic, Transfer, TransferStep,
};
use tearless_onion::health::{Cause, Health};
use tearless_onion::inspect::Inspector;
use tearless_torrc::Severity;
use tearless_torrc::key_text::bare;

use super::reply::{Code, Line, Reply};
use super::{circuits, syntax};

const MAX_LOG_CHARS: usize = 4096;

/// What SETEVENTS can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventType {
    Circ,
    Stream,
    Bw,
    Log(Severity),
    Signal,
    ConfChanged,
    StatusClient,
    NewConsensus,
    HsDesc,
    HsDescContent,
    OnionPass,
    OnionStatus,
    // These three never occur, but stem and txtorcon ask for them. A relay of ours neither discovers
    // its address nor tests its reachability, and the client maps no addresses.
    StatusGeneral,
    StatusServer,
    AddrMap,
}

impl EventType {
    pub(super) const NAMES: [(Self, &str); 19] = [
        (Self::Circ, "CIRC"),
        (Self::Stream, "STREAM"),
        (Self::Bw, "BW"),
        (Self::Log(Severity::Debug), "DEBUG"),
        (Self::Log(Severity::Info), "INFO"),
        (Self::Log(Severity::Notice), "NOTICE"),
        (Self::Log(Severity::Warn), "WARN"),
        (Self::Log(Severity::Err), "ERR"),
        (Self::Signal, "SIGNAL"),
        (Self::ConfChanged, "CONF_CHANGED"),
        (Self::StatusClient, "STATUS_CLIENT"),
        (Self::NewConsensus, "NEWCONSENSUS"),
        (Self::HsDesc, "HS_DESC"),
        (Self::HsDescContent, "HS_DESC_CONTENT"),
        (Self::OnionPass, "ONIONPASS"),
        (Self::OnionStatus, "ONION_STATUS"),
        (Self::StatusGeneral, "STATUS_GENERAL"),
        (Self::StatusServer, "STATUS_SERVER"),
        (Self::AddrMap, "ADDRMAP"),
    ];

    /// The type that `word` names, in any letter case.
    pub(super) fn named(word: &str) -> Option<Self> {
        let found = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(word));
        found.map(|(event_type, _)| *event_type)
    }

    /// A type that is missing from the table cannot be subscribed to, so its name is never needed.
    fn name(self) -> &'static str {
        let found = Self::NAMES.iter().find(|(event_type, _)| *event_type == self);
        found.map_or("", |(_, name)| name)
    }

    /// Whether a stranger can cause any number of these.
    pub(super) fn can_flood(self) -> bool {
        matches!(self, Self::Circ | Self::Stream | Self::Bw | Self::Log(_) | Self::OnionPass)
    }
}

/// Something to tell controllers. It only borrows, and its text is made only if one wants it.
#[derive(Clone, Copy)]
pub(crate) enum Event<'a> {
    Circ(&'a CircuitChange),
    Stream(&'a StreamChange),
    /// The traffic of the last second.
    Bw(Traffic),
    Log(Severity, &'a str),
    Signal(Signal),
    /// The lines that GETCONF now answers differently.
    ConfChanged(&'a [String]),
    StatusClient(ClientStatus),
    /// The consensus is long, so it is read only when the text is made.
    NewConsensus(&'a Inspector),
    HsDesc(&'a Transfer),
    HsDescContent(&'a Transfer, &'a str),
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
    Heartbeat,
    NewNym,
    Active,
    ClearDnsCache,
}

/// The actions of a STATUS_CLIENT event.
#[derive(Clone, Copy)]
pub(crate) enum ClientStatus {
    Bootstrap(Phase),
    EnoughDirInfo,
    CircuitEstablished,
    ConsensusArrived,
}

impl<'a> Event<'a> {
    /// The event that follows the end of a fetch. Its content is empty if the fetch failed.
    pub(crate) fn content_of(transfer: &'a Transfer) -> Option<Self> {
        match &transfer.step {
            TransferStep::Received(text) => Some(Self::HsDescContent(transfer, text)),
            TransferStep::NotFound | TransferStep::Invalid | TransferStep::FetchFailed(_) => {
                Some(Self::HsDescContent(transfer, ""))
            }
            _ => None,
        }
    }

    pub(super) fn event_type(self) -> EventType {
        match self {
            Self::Circ(_) => EventType::Circ,
            Self::Stream(_) => EventType::Stream,
            Self::Bw(_) => EventType::Bw,
            Self::Log(severity, _) => EventType::Log(severity),
            Self::Signal(_) => EventType::Signal,
            Self::ConfChanged(_) => EventType::ConfChanged,
            Self::StatusClient(_) => EventType::StatusClient,
            Self::NewConsensus(_) => EventType::NewConsensus,
            Self::HsDesc(_) => EventType::HsDesc,
            Self::HsDescContent(..) => EventType::HsDescContent,
            Self::OnionPass(..) => EventType::OnionPass,
            Self::OnionStatus(..) => EventType::OnionStatus,
        }
    }

    pub(super) fn to_reply(self) -> Reply {
        let name = self.event_type().name();
        let one_line = |text: &str| Reply::new(Code::Event, format!("{name} {text}"));
        let many_lines = |lines: Vec<Line>| Reply::new(Code::Event, "OK").after(lines);
        match self {
            Self::Circ(change) => one_line(&circuits::change(change)),
            Self::Stream(change) => one_line(&circuits::stream(change)),
            Self::Bw(Traffic { read, written }) => one_line(&format!("{read} {written}")),
            Self::Log(_, text) => one_line(&String::from_iter(text.chars().take(MAX_LOG_CHARS))),
            Self::Signal(signal) => one_line(signal.name()),
            Self::ConfChanged(changes) => {
                let lines = std::iter::once(name.to_owned()).chain(changes.iter().cloned());
                many_lines(lines.map(Line::Text).collect())
            }
            Self::StatusClient(status) => one_line(&status.text()),
            Self::NewConsensus(inspector) => {
                let entries = circuits::router_statuses(inspector, |_, _| true);
                many_lines(vec![Line::Data(name.into(), entries)])
            }
            Self::HsDesc(transfer) => one_line(&hs_desc(transfer)),
            Self::HsDescContent(transfer, text) => {
                let TransferNames { address, directory, id } = TransferNames::of(transfer);
                let heading = format!("{name} {address} {id} {directory}");
                many_lines(vec![Line::Data(heading, text.lines().map(String::from).collect())])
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
            Self::Heartbeat => "HEARTBEAT",
            Self::NewNym => "NEWNYM",
            Self::Active => "ACTIVE",
            Self::ClearDnsCache => "CLEARDNSCACHE",
        }
    }
}

impl ClientStatus {
    /// The action that tor reports together with this phase of bootstrapping, if there is one.
    pub(crate) fn reached_at(phase: Phase) -> Option<Self> {
        match phase.tag {
            "enough_dirinfo" => Some(Self::EnoughDirInfo),
            "done" => Some(Self::CircuitEstablished),
            _ => None,
        }
    }

    pub(super) fn text(self) -> String {
        match self {
            Self::Bootstrap(Phase { percent, tag, summary }) => {
                format!("NOTICE BOOTSTRAP PROGRESS={percent} TAG={tag} SUMMARY=\"{summary}\"")
            }
            Self::EnoughDirInfo => "NOTICE ENOUGH_DIR_INFO".into(),
            Self::CircuitEstablished => "NOTICE CIRCUIT_ESTABLISHED".into(),
            Self::ConsensusArrived => "NOTICE CONSENSUS_ARRIVED".into(),
        }
    }
}

/// How both kinds of event name a transfer.
struct TransferNames {
    address: String,
    directory: String,
    id: String,
}

impl TransferNames {
    fn of(transfer: &Transfer) -> Self {
        Self {
            address: transfer.address.map_or_else(|| "UNKNOWN".into(), bare),
            directory: circuits::relay_name(&transfer.directory),
            id: BASE64_NOPAD.encode(transfer.blinded_id.as_ref()),
        }
    }
}

fn hs_desc(transfer: &Transfer) -> String {
    use TransferStep::*;
    let (action, reason) = match &transfer.step {
        Requested => ("REQUESTED", None),
        Received(_) => ("RECEIVED", None),
        Uploading => ("UPLOAD", None),
        Uploaded => ("UPLOADED", None),
        NotFound => ("FAILED", Some("NOT_FOUND")),
        Invalid => ("FAILED", Some("BAD_DESC")),
        FetchFailed(NetworkError::Status(_)) => ("FAILED", Some("QUERY_REJECTED")),
        UploadFailed(NetworkError::Status(_)) => ("FAILED", Some("UPLOAD_REJECTED")),
        FetchFailed(_) | UploadFailed(_) => ("FAILED", Some("UNEXPECTED")),
    };
    let is_upload = matches!(transfer.step, Uploading | Uploaded | UploadFailed(_));
    let auth_type = if is_upload { "UNKNOWN" } else { "NO_AUTH" };
    let reason = reason.map(|reason| format!(" REASON={reason}")).unwrap_or_default();
    let TransferNames { address, directory, id } = TransferNames::of(transfer);
    format!("{action} {address} {auth_type} {directory} {id}{reason}")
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
    }
}
