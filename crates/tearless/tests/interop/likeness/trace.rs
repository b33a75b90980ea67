//! One circuit as its guard sees it, and the kinds of circuit that the guard can tell apart.

use std::fmt;
use std::time::Instant;

use tearless_proto::cell::LinkCommand;

use super::tap::{Cell, Link, Tap};

/// EXTEND2 and EXTENDED2, for a path of three relays.
pub const THREE_HOPS: &str = "EiEi";
/// Three hops, and then CONFLUX_LINK, its answer, and the acknowledgement of that.
pub const CONFLUX_LEG: &str = "EiEiEiE";
/// Four hops, and then ESTABLISH_INTRO and its answer.
pub const INTRODUCTION_POINT: &str = "EiEiEiEi";
/// EXTEND2 and EXTENDED2, for a path of four relays.
pub const FOUR_HOPS: &str = "EiEiEi";
/// ESTABLISH_RENDEZVOUS and its answer, a request for padding with one DROP, their answers, and
/// RENDEZVOUS2.
pub const CLIENT_JOINED: &str = "EiEiEiEEiii";

pub struct Trace {
    pub id: u32,
    /// The nickname of its guard.
    pub guard: String,
    pub created: Instant,
    pub handshake: Handshake,
    /// Its relay cells in order: `E` for RELAY_EARLY, `o` for any other from the daemon, and `i` for
    /// one towards it.
    pub cells: String,
    /// When each of those cells passed the tap.
    pub times: Vec<Instant>,
    pub destroy: Option<Cell>,
    /// Whether neither it nor its link has ended.
    pub is_open: bool,
}

/// The handshake with the guard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handshake {
    pub kind: u16,
    pub request_length: u16,
    /// A circuit that has gone beyond its guard always has one.
    pub answer_length: Option<u16>,
}

/// What a sequence of cells gives away.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    DescriptorFetch,
    ClientIntroduction,
    RefusedIntroduction,
    ClientRendezvous,
    DescriptorUpload,
    ServiceIntroduction,
    ServiceRendezvous,
}

/// Every circuit of the daemon that began with CREATE2 and went beyond the guard.
pub fn traces(tap: &Tap) -> Vec<Trace> {
    let of_link = |link: &Link| -> Vec<_> {
        let creates = link.cells.iter().filter(|cell| cell.command == LinkCommand::CREATE2);
        creates.map(|create| Trace::new(create, link)).collect()
    };
    let mut traces: Vec<_> = tap.links().iter().flat_map(of_link).collect();
    traces.retain(|trace| trace.cells.starts_with('E'));
    traces
}

impl Trace {
    fn new(create: &Cell, link: &Link) -> Self {
        let cells = || link.cells.iter().filter(|cell| cell.circuit == create.circuit);
        let find = |command| cells().find(|cell| cell.command == command);
        let number =
            |cell: &Cell, at: usize| u16::from_be_bytes([cell.body[at], cell.body[at + 1]]);
        let letter = |cell: &Cell| match (cell.command, cell.outbound) {
            (LinkCommand::RELAY_EARLY, true) => Some('E'),
            (LinkCommand::RELAY, true) => Some('o'),
            (LinkCommand::RELAY, false) => Some('i'),
            _ => None,
        };
        let destroy = find(LinkCommand::DESTROY).cloned();
        Self {
            id: create.circuit,
            guard: link.relay.clone(),
            created: create.at,
            handshake: Handshake {
                kind: number(create, 0),
                request_length: number(create, 2),
                answer_length: find(LinkCommand::CREATED2).map(|created| number(created, 0)),
            },
            cells: cells().filter_map(letter).collect(),
            times: cells().filter(|cell| letter(cell).is_some()).map(|cell| cell.at).collect(),
            is_open: destroy.is_none() && link.closed.is_none(),
            destroy,
        }
    }

    /// If it opens with `opening`, the lengths of the runs that follow: outbound cells, inbound
    /// ones, outbound again, and so on. The first may be empty.
    pub fn runs_after(&self, opening: &str) -> Option<Vec<usize>> {
        let mut runs = vec![0];
        for letter in self.cells.strip_prefix(opening)?.chars() {
            if (letter == 'i') != runs.len().is_multiple_of(2) {
                runs.push(0);
            }
            *runs.last_mut()? += 1;
        }
        Some(runs)
    }

    /// The kind whose whole textbook sequence it shows. One that was cut short, or whose cells
    /// crossed on a busy machine, has none.
    pub fn kind(&self) -> Option<Kind> {
        // BEGIN, CONNECTED, and a request of one cell.
        if let Some([1, 1, 1, ..]) = self.runs_after(CLIENT_JOINED).as_deref() {
            return Some(Kind::ClientRendezvous);
        }
        match self.runs_after(FOUR_HOPS)?[..] {
            // BEGIN_DIR and a request; CONNECTED, the descriptor and END. It takes a cell more
            // under CGO, whose cells hold less.
            [2, 31 | 32] => Some(Kind::DescriptorFetch),
            [30 | 31, 3] => Some(Kind::DescriptorUpload),
            // INTRODUCE1 and a request for padding; its answer, 7 to 9 DROPs, its end, and the ACK.
            [2, 10..=12] => Some(Kind::ClientIntroduction),
            // The same up to a refusal. Then EXTEND2, behind a request to stop any padding that still
            // runs; the answers; and the next INTRODUCE1 with its request for padding.
            [2, _, 1 | 2, _, 2, _, ..] => Some(Kind::RefusedIntroduction),
            // ESTABLISH_INTRO; its answer and at least one INTRODUCE2.
            [1, 2..=usize::MAX] => Some(Kind::ServiceIntroduction),
            // RENDEZVOUS1, BEGIN, CONNECTED, the request, and the reply with END.
            [1, 1, 1, 1, 2] => Some(Kind::ServiceRendezvous),
            _ => None,
        }
    }

    /// The cells that the daemon sent, in order.
    pub fn outbound(&self) -> String {
        self.cells.replace('i', "")
    }

    /// How many cells the daemon has received on it since `time`.
    pub fn received_since(&self, time: Instant) -> usize {
        let cells = self.cells.chars().zip(&self.times);
        cells.filter(|&(letter, &at)| letter == 'i' && time <= at).count()
    }

    /// Whether it has sent a descriptor and had the whole answer, in whatever order.
    pub fn has_uploaded(&self) -> bool {
        self.outbound().len() >= 33 && (6..=12).contains(&self.received_since(self.created))
    }

    pub fn was_closed_by_daemon(&self) -> bool {
        self.destroy.as_ref().is_some_and(|destroy| destroy.outbound)
    }
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let end = match &self.destroy {
            Some(destroy) if destroy.outbound => ", closed by the daemon",
            Some(_) => ", closed by the guard",
            None => "",
        };
        write!(f, "{} {:.120}{end}", self.guard, self.cells)
    }
}
