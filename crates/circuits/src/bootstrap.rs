//! Tracks how far bootstrapping is and what stands in its way, and writes the `Bootstrapped N%`
//! lines that tools wait for (<https://spec.torproject.org/control-spec/replies.html>). The numbers
//! and words are tor's.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use data_encoding::HEXUPPER;
use tearless_channel::events::{
    BootstrapProblem, EventBus, EventKind, LinkChange, LinkEnd, LinkEndReason, LinkStatus, Phase,
    ProblemCause, Route, SkewSource, Status,
};
use tearless_host::{OncePerMinute, lock};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

const fn phase(percent: u8, tag: &'static str, summary: &'static str) -> Phase {
    Phase { percent, tag, summary }
}

pub(crate) const STARTING: Phase = phase(0, "starting", "Starting");
pub(crate) const ONE_HOP: Phase =
    phase(20, "onehop_create", "Establishing an encrypted directory connection");
pub(crate) const ENOUGH_DIRECTORY: Phase =
    phase(75, "enough_dirinfo", "Loaded enough directory info to build circuits");
pub(crate) const BUILDING: Phase = phase(95, "circuit_create", "Establishing a Tor circuit");
pub(crate) const DONE: Phase = phase(100, "done", "Done");

/// The steps of the first link, in the order of [`step_of`].
const FIRST_LINK: [Phase; 8] = [
    phase(1, "conn_pt", "Connecting to pluggable transport"),
    phase(2, "conn_done_pt", "Connected to pluggable transport"),
    phase(3, "conn_proxy", "Connecting to proxy"),
    phase(4, "conn_done_proxy", "Connected to proxy"),
    phase(5, "conn", "Connecting to a relay"),
    phase(10, "conn_done", "Connected to a relay"),
    phase(14, "handshake", "Handshaking with a relay"),
    phase(15, "handshake_done", "Handshake with a relay done"),
];
/// The same steps, of a link that is made once there is a directory.
const LATER_LINK: [Phase; 8] = [
    phase(76, "ap_conn_pt", "Connecting to pluggable transport to build circuits"),
    phase(77, "ap_conn_done_pt", "Connected to pluggable transport to build circuits"),
    phase(78, "ap_conn_proxy", "Connecting to proxy to build circuits"),
    phase(79, "ap_conn_done_proxy", "Connected to proxy to build circuits"),
    phase(80, "ap_conn", "Connecting to a relay to build circuits"),
    phase(85, "ap_conn_done", "Connected to a relay to build circuits"),
    phase(89, "ap_handshake", "Finishing handshake with a relay to build circuits"),
    phase(90, "ap_handshake_done", "Handshake finished with a relay to build circuits"),
];
const LINKED: usize = 7;

/// From this many on, the user is to be told of any problem.
const SERIOUS_PROBLEMS: u32 = 10;
/// A link that is in use is padded, and so is heard from more often than this. An idle one stays
/// open through an outage, and shows nothing.
const SILENCE: Duration = Duration::from_secs(15);

/// What decides whether the user is to be told of what became of a link.
#[derive(Clone, Copy)]
pub(crate) struct Ways {
    /// How many bridges there are to try. It is 0 without `UseBridges`.
    pub(crate) bridges: usize,
    /// Whether IPv4 is tried too.
    pub(crate) has_ipv4: bool,
    /// Whether the link leads to an authority. Any other relay could lie about the time.
    pub(crate) is_to_authority: bool,
    /// The bytes that all links have read so far.
    pub(crate) bytes_read: u64,
}

pub(crate) struct Bootstrap {
    state: Mutex<State>,
    events: EventBus,
    circuits_lost: Notify,
    warning: OncePerMinute,
    /// Why no relay can be reached: from a dial that fails while no link is open or all are silent,
    /// until a link is heard from.
    pub(crate) outage: watch::Sender<Option<&'static str>>,
}

#[derive(Default)]
struct State {
    furthest: Option<Phase>,
    has_linked: bool,
    /// How far the directory is, while there has been no link. A cached directory must not hide that
    /// no relay can be reached.
    held_back: Option<Phase>,
    problems: u32,
    /// The latest problem, unless there has been progress since.
    problem: Option<BootstrapProblem>,
    failed_bridges: HashSet<SocketAddr>,
    open_links: HashSet<u64>,
    /// The bytes that all links had read at the last change of one, and since when that is known.
    last_heard: Option<(u64, Instant)>,
    is_live: bool,
    has_circuits: bool,
}

impl Bootstrap {
    pub(crate) fn new(events: EventBus) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            events,
            circuits_lost: Notify::new(),
            warning: OncePerMinute::default(),
            outage: watch::Sender::new(None),
        })
    }

    /// Takes in every change of a link from now on.
    pub(crate) fn follow_links(
        self: &Arc<Self>,
        ways: impl Fn(&LinkChange) -> Ways + Send + Sync + 'static,
    ) {
        let bootstrap = Arc::downgrade(self);
        self.events.observe_links(move |link, others| {
            if let Some(bootstrap) = bootstrap.upgrade() {
                let ways = ways(link);
                bootstrap.note_link(link, others, ways);
                let is_believed = ways.is_to_authority && link.status == LinkStatus::Connected;
                if let Some(seconds) = link.clock_skew.filter(|_| is_believed) {
                    bootstrap.note_clock_skew(seconds, SkewSource::Authority(link.address));
                }
            }
        });
    }

    /// Reports `phase`, unless we have been that far before. Every circuit that is built reaches
    /// [`DONE`].
    pub(crate) fn reach(&self, phase: Phase) {
        let state = &mut *lock(&self.state);
        let is_of_directory = (ONE_HOP.percent..=ENOUGH_DIRECTORY.percent).contains(&phase.percent);
        if is_of_directory && !state.has_linked {
            state.held_back =
                state.held_back.into_iter().chain([phase]).max_by_key(|phase| phase.percent);
            return;
        }
        if phase.percent == BUILDING.percent {
            self.advance(state, LATER_LINK[LINKED]);
        }
        self.advance(state, phase);
        if phase.percent == DONE.percent {
            self.end_outage();
        }
        if phase.percent == DONE.percent && !std::mem::replace(&mut state.has_circuits, true) {
            self.report(Status::CircuitEstablished);
        }
    }

    fn advance(&self, state: &mut State, phase: Phase) {
        if state.furthest.is_none_or(|furthest| furthest.percent < phase.percent) {
            state.furthest = Some(phase);
            state.problem = None;
            let Phase { percent, tag, summary } = phase;
            tracing::info!("Bootstrapped {percent}% ({tag}): {summary}");
            self.events.emit(|| EventKind::Bootstrap(phase));
        }
    }

    fn report(&self, status: Status) {
        self.events.emit(|| EventKind::Status(status));
    }

    /// `others` are the other links that are open or being made.
    fn note_link(&self, link: &LinkChange, others: usize, ways: Ways) {
        let state = &mut *lock(&self.state);
        if state.last_heard.is_none_or(|(bytes, _)| bytes != ways.bytes_read) {
            state.last_heard = Some((ways.bytes_read, Instant::now()));
            if !state.open_links.is_empty() {
                self.end_outage();
            }
        }
        if let Some(step) = step_of(link) {
            let has_directory = state.phase().percent >= ENOUGH_DIRECTORY.percent;
            self.advance(state, if has_directory { LATER_LINK[step] } else { FIRST_LINK[step] });
        }
        match &link.status {
            LinkStatus::Connected => {
                state.has_linked = true;
                state.problems = 0;
                state.failed_bridges.clear();
                if let Some(phase) = state.held_back.take() {
                    self.advance(state, phase);
                }
                self.set_live(state, true);
                state.open_links.insert(link.id);
                self.end_outage();
            }
            LinkStatus::Closed(_) => {
                state.open_links.remove(&link.id);
            }
            // A dial that we have called off says nothing.
            LinkStatus::Failed(end) if !end.cause.is_empty() => {
                if others == 0 {
                    self.set_live(state, false);
                }
                self.note_failure(state, link, end, others, ways);
            }
            _ => {}
        }
    }

    fn end_outage(&self) {
        self.outage.send_if_modified(|outage| outage.take().is_some());
    }

    fn set_live(&self, state: &mut State, is_live: bool) {
        if std::mem::replace(&mut state.is_live, is_live) != is_live {
            self.report(Status::NetworkIsLive(is_live));
        }
    }

    /// Tor Browser gives up at the first serious problem, so none is serious while another way is
    /// still to be tried.
    fn note_failure(
        &self,
        state: &mut State,
        link: &LinkChange,
        end: &LinkEnd,
        others: usize,
        ways: Ways,
    ) {
        let has_no_route = end.reason == LinkEndReason::NoRoute;
        // Unlike tor, we try a relay's IPv6 address too, and many machines have no route there.
        if has_no_route && link.address.is_ipv6() && ways.has_ipv4 && ways.bridges == 0 {
            return;
        }
        let is_silent = state.last_heard.is_some_and(|(_, since)| since.elapsed() >= SILENCE);
        if (state.open_links.is_empty() || is_silent) && self.outage.borrow().is_none() {
            self.outage.send_replace(Some(cause_of_outage(end.reason)));
        }
        if state.failed_bridges.len() < ways.bridges {
            state.failed_bridges.insert(link.address);
        }
        let is_serious = match ways.bridges {
            0 => has_no_route,
            bridges => others == 0 && state.failed_bridges.len() >= bridges,
        };
        let problem = BootstrapProblem {
            phase: state.phase(),
            cause: ProblemCause::Link(end.reason),
            warning: end.cause.clone(),
            count: 0,
            is_serious,
            relay: link.relay,
            address: Some(link.address),
        };
        self.report_problem(state, problem, ways.bridges > 0);
    }

    /// Reports that a consensus has shown our clock to be wrong by `seconds`.
    pub(crate) fn note_consensus_skew(&self, seconds: i64) {
        self.note_clock_skew(seconds, SkewSource::Consensus);
    }

    fn note_clock_skew(&self, seconds: i64, source: SkewSource) {
        self.report(Status::ClockSkew { seconds, source });
        let (evidence, address) = match source {
            SkewSource::Consensus => ("microdesc flavor consensus from CONSENSUS", None),
            SkewSource::Authority(address) => ("NETINFO cell from OR", Some(address)),
        };
        let state = &mut *lock(&self.state);
        let problem = BootstrapProblem {
            phase: state.phase(),
            cause: ProblemCause::ClockSkew,
            warning: format!("Clock skew {seconds} in {evidence}").into(),
            count: 0,
            is_serious: true,
            relay: None,
            address,
        };
        self.report_problem(state, problem, false);
    }

    fn report_problem(&self, state: &mut State, mut problem: BootstrapProblem, is_of_bridge: bool) {
        if state.phase() == DONE {
            return;
        }
        state.problems = state.problems.saturating_add(1);
        problem.count = state.problems;
        problem.is_serious |= problem.count >= SERIOUS_PROBLEMS;
        // We try again far more often than tor does, so not every failure can be a warning.
        if problem.is_serious && self.warning.is_due() {
            tracing::warn!("{}", log_line(&problem, is_of_bridge));
        } else {
            tracing::debug!("{}", log_line(&problem, is_of_bridge));
        }
        self.events.emit(|| EventKind::BootstrapProblem(problem.clone()));
        state.problem = Some(problem);
    }

    /// Notes that circuits may no longer work, until the next one is built.
    pub(crate) fn note_circuits_lost(&self) {
        if std::mem::take(&mut lock(&self.state).has_circuits) {
            self.circuits_lost.notify_one();
        }
    }

    /// Waits until that has been noted. Only one task may wait.
    pub(crate) async fn circuits_lost(&self) {
        self.circuits_lost.notified().await;
    }

    pub(crate) fn has_circuits(&self) -> bool {
        lock(&self.state).has_circuits
    }

    pub(crate) fn is_live(&self) -> bool {
        lock(&self.state).is_live
    }

    pub(crate) fn problem(&self) -> Option<BootstrapProblem> {
        lock(&self.state).problem.clone()
    }

    pub(crate) fn phase(&self) -> Phase {
        lock(&self.state).phase()
    }

    pub(crate) fn is_done(&self) -> bool {
        self.phase() == DONE
    }
}

/// These words are our own. Those of the failure itself may be a peer's, or name a guard.
fn cause_of_outage(reason: LinkEndReason) -> &'static str {
    match reason {
        LinkEndReason::Refused => "connections are refused",
        LinkEndReason::Timeout => "connections time out",
        LinkEndReason::NoRoute => "there is no route",
        LinkEndReason::Done | LinkEndReason::Reset => "connections are cut off",
        LinkEndReason::Identity | LinkEndReason::Tls => "handshakes fail",
        LinkEndReason::ResourceLimit => "this machine is out of sockets or memory",
        LinkEndReason::TransportMissing => "the bridges' transport does not run",
        LinkEndReason::Io | LinkEndReason::Misc => "connections fail",
    }
}

impl State {
    fn phase(&self) -> Phase {
        self.furthest.unwrap_or(STARTING)
    }
}

/// The place in [`FIRST_LINK`] of the step that `link` has taken.
fn step_of(link: &LinkChange) -> Option<usize> {
    Some(match (&link.status, link.route) {
        (LinkStatus::Launched, Route::Transport) => 0,
        (LinkStatus::ProxyReached, Route::Transport) => 1,
        (LinkStatus::Launched, Route::Proxy) => 2,
        (LinkStatus::ProxyReached, _) => 3,
        (LinkStatus::Launched, Route::Direct) => 4,
        (LinkStatus::Reached, _) => 5,
        (LinkStatus::Handshaking, _) => 6,
        (LinkStatus::Connected, _) => LINKED,
        (LinkStatus::Failed(_) | LinkStatus::Closed(_), _) => return None,
    })
}

/// Unlike tor's, it does not name a bridge: people show their logs to others just when bridges fail.
fn log_line(problem: &BootstrapProblem, is_of_bridge: bool) -> String {
    let shown = |text: Option<String>| match text {
        Some(_) if is_of_bridge => "[scrubbed]".into(),
        text => text.unwrap_or_else(|| "?".into()),
    };
    let Phase { percent, tag, summary } = problem.phase;
    format!(
        "Problem bootstrapping. Stuck at {percent}% ({tag}): {summary}. ({}; {}; count {}; \
         recommendation {}; host {} at {})",
        problem.warning,
        problem.cause.name(),
        problem.count,
        if problem.is_serious { "warn" } else { "ignore" },
        shown(problem.relay.map(|relay| HEXUPPER.encode(&relay.rsa))),
        shown(problem.address.map(|address| address.to_string())),
    )
}

#[cfg(test)]
mod tests;
