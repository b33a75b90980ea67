//! Service publication (sections 3.1 and 4.1 of the paper): from a start with an empty directory
//! until the descriptor is at the directories.

use std::time::Duration;

use anyhow::Result;
use tearless_channel::events::{Event, EventKind, ServiceStep, TransferStep};
use tokio::time::{sleep, timeout_at};

use super::Setup;
use super::testbed::{TestService, Testbed};
use crate::report::{Section, Series};

pub(super) const POINTS: &str = "Introduction points";
pub(super) const OVERALL: &str = "Overall publication";
pub(super) const EVERYWHERE: &str = "At every directory";
/// A service reports an upload just before its status counts it.
const STATUS_LAG: Duration = Duration::from_millis(1);

/// The time from a service's start to each step of publishing, if it got that far.
#[derive(Default)]
pub(super) struct Milestones {
    directory: Option<Duration>,
    points: Option<Duration>,
    pub(super) first_upload: Option<Duration>,
    everywhere: Option<Duration>,
}

/// Starts the service, and follows its events until every directory has its descriptor.
pub(super) async fn start_and_follow(server: &mut TestService, timeout: Duration) -> Milestones {
    let mut events = server.network.events().subscribe();
    let mut reached = Milestones::default();
    let started = server.start();
    let mut last_upload = None;
    while let Ok(received) = timeout_at(started + timeout, events.recv()).await {
        let Ok(Event { at, kind }) = received else { continue };
        let now = Some(at - started);
        match kind {
            EventKind::Service(_, ServiceStep::Began) => {
                reached.directory = reached.directory.or(now)
            }
            EventKind::Service(_, ServiceStep::Listed(1..)) => {
                reached.points = reached.points.or(now)
            }
            EventKind::Descriptor(transfer) if matches!(transfer.step, TransferStep::Uploaded) => {
                reached.first_upload = reached.first_upload.or(now);
                last_upload = now;
                sleep(STATUS_LAG).await;
            }
            _ => {}
        }
        let is_everywhere =
            || server.service.status().directories.iter().all(|it| it.have >= it.want);
        if last_upload.is_some() && is_everywhere() && events.is_empty() {
            return Milestones { everywhere: last_upload, ..reached };
        }
    }
    reached
}

pub(super) async fn measure(testbed: &Testbed, setup: &Setup) -> Result<Section> {
    let take = async || {
        let mut server = testbed.service(setup, None)?;
        let _stall = testbed.stall(setup, &[]);
        Ok(start_and_follow(&mut server, setup.timeout).await)
    };
    let samples = setup.sample(take).await?;
    let series = |name, time: fn(&Milestones) -> Option<Duration>| {
        Series::new(name, samples.iter().map(|it| time(it).ok_or("not in time".into())))
    };
    Ok(Section {
        title: "Service publication".into(),
        note:
            "Each sample is a new service. The first three times add up to the overall one, which \
               ends at the first upload. Establishment leaves out the bootstrap."
                .into(),
        series: vec![
            series("Bootstrap", |it| it.directory),
            series(POINTS, |it| it.points?.checked_sub(it.directory?)),
            series("First upload", |it| it.first_upload?.checked_sub(it.points?)),
            series("Service establishment", |it| it.first_upload?.checked_sub(it.directory?)),
            series(OVERALL, |it| it.first_upload),
            series(EVERYWHERE, |it| it.everywhere),
        ],
        ..Section::default()
    })
}
