//! The steps of one visit as its client sees them, which is all that can be seen of someone else's
//! service (<https://spec.torproject.org/rend-spec/protocol-overview.html>).

use std::cmp::Reverse;
use std::time::Duration;

use tearless_channel::events::{Event, EventKind, Stage, VisitStep};
use tearless_proto::onion::Cookie;
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::Instant;

use crate::series::Span;

/// The steps of [`waterfall`], in order.
pub const NAMES: [&str; 8] = [
    "Fetch descriptor",
    "Open rendezvous circuit",
    "Establish rendezvous",
    "Open introduction circuit",
    "Proof of work",
    "Introduce",
    "Wait for the service",
    "Open stream",
];

/// When the client reached each step. Of several attempts, these are the times of the one that got
/// furthest.
pub struct Steps {
    /// When the visit was asked for.
    pub began: Instant,
    /// The rendezvous cookie of that attempt.
    pub cookie: Option<Cookie>,
    /// When the descriptor was at hand.
    pub descriptor: Option<Instant>,
    /// When the circuit to the rendezvous point was open.
    pub rendezvous_open: Option<Instant>,
    /// When RENDEZVOUS_ESTABLISHED came.
    pub rendezvous_established: Option<Instant>,
    /// When RENDEZVOUS2 came.
    pub joined: Option<Instant>,
    /// When CONNECTED came.
    pub stream_open: Option<Instant>,
}

/// The events that have come so far.
pub fn drain(receiver: &mut Receiver<Event>) -> Vec<Event> {
    let mut events = Vec::new();
    loop {
        match receiver.try_recv() {
            Ok(event) => events.push(event),
            Err(TryRecvError::Lagged(_)) => {}
            Err(_) => return events,
        }
    }
}

/// The steps of the first visit that begins among `events`.
fn visit(events: &[Event]) -> impl DoubleEndedIterator<Item = (Instant, &VisitStep)> {
    let number = events.iter().find_map(|event| match event.kind {
        EventKind::Visit(number, VisitStep::Began) => Some(number),
        _ => None,
    });
    events.iter().filter_map(move |event| match &event.kind {
        EventKind::Visit(it, step) if Some(*it) == number => Some((event.at, step)),
        _ => None,
    })
}

/// When that visit first took a step for which `is_it` holds.
pub fn first(events: &[Event], is_it: impl Fn(&VisitStep) -> bool) -> Option<Instant> {
    visit(events).find(|(_, step)| is_it(step)).map(|(at, _)| at)
}

/// When the introduction circuit opened on which INTRODUCE1 was `sent`.
pub fn introduction_open(events: &[Event], sent: Instant) -> Option<Instant> {
    let opened =
        visit(events).filter(|(_, step)| matches!(step, VisitStep::IntroductionCircuitOpen));
    opened.map(|(at, _)| at).rfind(|at| *at <= sent)
}

impl Steps {
    /// The steps of the first visit that begins among `events`.
    pub fn of(events: &[Event]) -> Option<Self> {
        let furthest = visit(events).filter_map(|(_, step)| match step {
            VisitStep::RendezvousCircuitOpen(cookie) => Some((0, *cookie)),
            VisitStep::RendezvousEstablished(cookie) => Some((1, *cookie)),
            VisitStep::IntroduceSent(_, cookie) => Some((2, *cookie)),
            VisitStep::Joined(cookie) => Some((3, *cookie)),
            _ => None,
        });
        let cookie = furthest.max_by_key(|(rank, _)| *rank).map(|(_, cookie)| cookie);
        let is_ours = |it: &Cookie| Some(*it) == cookie;
        Some(Self {
            began: first(events, |step| matches!(step, VisitStep::Began))?,
            cookie,
            descriptor: first(events, |step| matches!(step, VisitStep::DescriptorReady)),
            rendezvous_open: first(
                events,
                |step| matches!(step, VisitStep::RendezvousCircuitOpen(it) if is_ours(it)),
            ),
            rendezvous_established: first(
                events,
                |step| matches!(step, VisitStep::RendezvousEstablished(it) if is_ours(it)),
            ),
            joined: first(events, |step| matches!(step, VisitStep::Joined(_))),
            stream_open: first(events, |step| matches!(step, VisitStep::StreamOpen)),
        })
    }

    /// The span between two moments of this visit.
    pub fn span(&self, name: &'static str, (from, to): (Instant, Instant)) -> Span {
        Span { name, from: from - self.began, to: to - self.began }
    }
}

/// If no attempt worked, cuts the events off at the end of the first attempt that got furthest. The
/// steps of a later one would seem to take as long as all the attempts before it.
fn without_repeats(events: &[Event]) -> &[Event] {
    let has_joined = first(events, |step| matches!(step, VisitStep::Joined(_))).is_some();
    let ends = events.iter().enumerate().filter_map(|(index, event)| match event.kind {
        EventKind::Visit(_, VisitStep::Setback(stage, _) | VisitStep::Failed(stage, _)) => {
            Some((Reverse(stage), index))
        }
        _ => None,
    });
    ends.min().filter(|_| !has_joined).map_or(events, |(_, end)| &events[..end])
}

/// The steps that a visit finished, from its client's events.
pub fn waterfall(events: &[Event]) -> Vec<Span> {
    let events = without_repeats(events);
    let Some(steps) = Steps::of(events) else { return Vec::new() };
    let before_joining = |at: &Instant| steps.joined.is_none_or(|joined| *at <= joined);
    let requests = visit(events).filter_map(|(at, step)| match step {
        VisitStep::IntroduceSent(request, cookie) if Some(*cookie) == steps.cookie => {
            let is_it =
                |it: &_| matches!(it, VisitStep::IntroduceAcknowledged(it) if it == request);
            Some((at, first(events, is_it).filter(before_joining)))
        }
        _ => None,
    });
    // The last request that was acknowledged counts. The service's answer can overtake the
    // acknowledgement, and then stands for it.
    let request = requests.max_by_key(|(sent, acknowledged)| (acknowledged.is_some(), *sent));
    let sent = request.map(|(sent, _)| sent);
    let acknowledged = request.and_then(|(_, acknowledged)| acknowledged.or(steps.joined));
    let by = sent.unwrap_or_else(Instant::now);
    let work =
        visit(events).rfind(|(at, step)| *at <= by && matches!(step, VisitStep::WorkDone(1..)));
    let times = [
        (Some(steps.began), steps.descriptor),
        (Some(steps.began), steps.rendezvous_open),
        (steps.rendezvous_open, steps.rendezvous_established),
        (steps.descriptor, introduction_open(events, by)),
        (steps.descriptor, work.map(|(at, _)| at)),
        (sent, acknowledged),
        (acknowledged, steps.joined),
        (steps.joined, steps.stream_open),
    ];
    let spans = NAMES.into_iter().zip(times);
    spans.filter_map(|(name, (from, to))| Some(steps.span(name, (from?, to?)))).collect()
}

/// The attempts that failed on the way: when, at which stage, and why.
pub fn setbacks(events: &[Event]) -> Vec<(Duration, Stage, String)> {
    let Some(steps) = Steps::of(events) else { return Vec::new() };
    let setback = |(at, step): (Instant, &VisitStep)| match step {
        VisitStep::Setback(stage, reason) => Some((at - steps.began, *stage, reason.to_string())),
        _ => None,
    };
    visit(events).filter_map(setback).collect()
}
