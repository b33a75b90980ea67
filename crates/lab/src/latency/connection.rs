//! Connection establishment (sections 3.2 and 4.2): the eleven substeps of the paper's Figure 5,
//! joined across client, introduction point, service and rendezvous point by cookie and request.

use std::time::Duration;

use anyhow::Result;
use tearless_channel::events::{Event, EventKind, RelayStep, ServiceStep, VisitStep};
use tearless_timing::steps::{self, Steps, drain, first};
use tokio::time::Instant;

use super::Setup;
use super::testbed::Testbed;
use crate::report::{Section, Series, Span};

pub(super) const TOTAL: &str = "Round trip time";
/// The time from the introduction circuit's opening to INTRODUCE1, which is spent waiting for the
/// rendezvous point or for a timer.
pub(super) const WAIT: &str = "Wait to introduce";
/// The substeps of Figure 5, and two of ours with which they add up: the sixth and the last.
const SUBSTEPS: [&str; 13] = [
    "Fetch descriptor",
    "Open rendezvous circuit",
    "ESTABLISH_RENDEZVOUS",
    "RENDEZVOUS_ESTABLISHED",
    "Open introduction circuit",
    WAIT,
    "INTRODUCE1",
    "INTRODUCE_ACK",
    "INTRODUCE2",
    "Service's rendezvous circuit",
    "RENDEZVOUS1",
    "RENDEZVOUS2",
    "Open stream",
];

struct TimedConnection {
    total: Duration,
    /// Its substeps, or none if some of their events were missed.
    spans: Vec<Span>,
}

pub(super) async fn measure(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let take = async || {
        let (server, client) = testbed.pair(setup).await?;
        let mut own = client.network.events().subscribe();
        let mut others: Vec<_> =
            testbed.relay_events().chain([server.network.events().subscribe()]).collect();
        let _stall = testbed.stall(setup, &[&client.network, &server.network]);
        let began = Instant::now();
        Ok(client.connect(&server.service).await.map(|_stream| {
            let others: Vec<_> = others.iter_mut().flat_map(drain).collect();
            let spans = substeps(&drain(&mut own), &others).unwrap_or_default();
            TimedConnection { total: began.elapsed(), spans }
        }))
    };
    let samples = setup.sample(take).await?;

    let mut joined: Vec<_> =
        samples.iter().flatten().filter(|sample| !sample.spans.is_empty()).collect();
    let waterfalls: Vec<_> = joined.iter().map(|sample| &sample.spans[..]).collect();
    let mut series = Series::of_steps(&SUBSTEPS, &waterfalls);
    let totals = samples
        .iter()
        .map(|sample| sample.as_ref().map(|sample| sample.total).map_err(Clone::clone));
    series.push(Series::new(TOTAL, totals));
    joined.sort_by_key(|sample| sample.total);
    Ok(Section {
        title: "Connection establishment".into(),
        note: "Each sample is a new client and a new service. A circuit counts from the descriptor's \
               arrival, so one that was ready by then takes no time. Failed tries count towards the \
               circuits of the try that worked."
            .into(),
        series,
        waterfall: joined.get(joined.len() / 2).map(|median| median.spans.clone()).unwrap_or_default(),
        compare_by: None,
    })
}

/// The substeps of the attempt that worked, from the client's events and everyone else's.
fn substeps(own: &[Event], others: &[Event]) -> Option<Vec<Span>> {
    let steps = Steps::of(own)?;
    let cookie = steps.cookie?;
    let (request, admitted) = others.iter().find_map(|event| match event.kind {
        EventKind::Service(_, ServiceStep::Introduced(request, it)) if it == cookie => {
            Some((request, event.at))
        }
        _ => None,
    })?;
    let sent = first(own, |it| matches!(it, VisitStep::IntroduceSent(it, _) if *it == request))?;
    let acknowledged =
        first(own, |it| matches!(it, VisitStep::IntroduceAcknowledged(it) if *it == request));
    let when =
        |is_it: &dyn Fn(&EventKind) -> bool| Some(others.iter().find(|it| is_it(&it.kind))?.at);
    let point_ready = when(
        &|kind| matches!(kind, EventKind::Relay(RelayStep::RendezvousEstablished(it)) if *it == cookie),
    )?;
    let passed_on = when(
        &|kind| matches!(kind, EventKind::Relay(RelayStep::Introduced(it)) if *it == request),
    )?;
    let service_came = when(
        &|kind| matches!(kind, EventKind::Service(_, ServiceStep::RendezvousCircuitOpen(it, _)) if *it == cookie),
    )?;
    let met =
        when(&|kind| matches!(kind, EventKind::Relay(RelayStep::Joined(it)) if *it == cookie))?;

    let descriptor = steps.descriptor?;
    let open = steps.rendezvous_open?;
    let established = steps.rendezvous_established?;
    let joined = steps.joined?;
    let introduction = steps::introduction_open(own, sent)?.max(descriptor);
    let times = [
        Some((steps.began, descriptor)),
        Some((descriptor.min(open), open)),
        Some((open, point_ready)),
        Some((point_ready, established)),
        Some((descriptor, introduction)),
        Some((introduction, sent)),
        Some((sent, passed_on)),
        acknowledged.map(|at| (passed_on, at)),
        Some((passed_on, admitted)),
        Some((admitted, service_came)),
        Some((service_came, met)),
        Some((met, joined)),
        Some((joined, steps.stream_open?)),
    ];
    let spans = SUBSTEPS.into_iter().zip(times);
    Some(spans.filter_map(|(name, times)| Some(steps.span(name, times?))).collect())
}
