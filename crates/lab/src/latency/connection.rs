//! Connection establishment (sections 3.2 and 4.2): the eleven substeps of the paper's Figure 5,
//! joined across client, introduction point, service and rendezvous point by cookie and request.

use anyhow::Result;
use tearless_channel::events::{Event, EventKind, RelayStep, ServiceStep, VisitStep};
use tearless_timing::steps::{self, Steps, drain, first};
use tokio::time::Instant;

use super::Setup;
use super::stage::Stage;
use crate::report::{Section, Series, Span};

pub(super) const TOTAL: &str = "Round trip time";
/// From the introduction circuit's opening to INTRODUCE1: for the rendezvous point, or for a timer.
pub(super) const WAIT: &str = "Wait to introduce";
/// Figure 5's, and two of ours with which they add up: the sixth and the last.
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

pub(super) async fn measure(stage: &Stage, setup: &Setup) -> Result<Section> {
    let take = async || {
        let (hosted, visitor) = stage.pair(setup).await?;
        let mut own = visitor.network.events().subscribe();
        let mut others: Vec<_> =
            stage.relay_events().chain([hosted.network.events().subscribe()]).collect();
        let _stall = stage.stall(setup, &[&visitor.network, &hosted.network]);
        let began = Instant::now();
        Ok(visitor.connect(&hosted.service).await.map(|_stream| {
            let others: Vec<_> = others.iter_mut().flat_map(drain).collect();
            (began.elapsed(), substeps(&drain(&mut own), &others).unwrap_or_default())
        }))
    };
    let samples = setup.sample(take).await?;

    let mut joined: Vec<_> = samples.iter().flatten().filter(|it| !it.1.is_empty()).collect();
    let waterfalls: Vec<_> = joined.iter().map(|sample| &sample.1[..]).collect();
    let mut series = Series::of_steps(&SUBSTEPS, &waterfalls);
    let totals = samples.iter().map(|it| it.as_ref().map(|it| it.0).map_err(Clone::clone));
    series.push(Series::new(TOTAL, totals));
    joined.sort_by_key(|sample| sample.0);
    Ok(Section {
        title: "Connection establishment".into(),
        note: "Each sample is a new client and a new service. A circuit counts from the descriptor's \
               arrival, so one that was ready by then takes no time. Failed tries count towards the \
               circuits of the try that worked."
            .into(),
        series,
        waterfall: joined.get(joined.len() / 2).map(|it| it.1.clone()).unwrap_or_default(),
        compare_by: None,
    })
}

/// Those of the try that worked, from the client's events and everyone else's.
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
