//! How long steps take, gathered from the library's events. A client's steps name no destination.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Duration;

use tearless_onion::HsId;
use tearless_onion::events::{
    Event, EventKind, ServiceStep, Stage, Transfer, TransferStep, VisitStep,
};
use tearless_torrc::key_text::bare;
use tokio::time::Instant;

use super::exposition::{Exposition, Histogram};

/// The buckets of tor's histograms, in milliseconds.
const BUILD_BOUNDS: [f64; 5] = [1000.0, 5000.0, 10000.0, 30000.0, 60000.0];
/// The buckets of ours, in seconds.
const STEP_BOUNDS: [f64; 11] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
/// An event that ends a step can be lost, so the steps under way are forgotten at this many.
const MAX_UNDER_WAY: usize = 4096;

#[derive(Default)]
pub(super) struct StepTimes {
    /// The client's visits that are under way, by number.
    visits: HashMap<u64, Visit>,
    /// When each upload that is under way began.
    uploads: HashMap<Upload, Instant>,
    client: BTreeMap<&'static str, Histogram>,
    client_failures: BTreeMap<Stage, u64>,
    services: HashMap<HsId, ServiceTimes>,
}

struct Visit {
    began: Instant,
    /// A visit may repeat a step, and only its first success counts.
    finished: Vec<Stage>,
}

#[derive(PartialEq, Eq, Hash)]
struct Upload {
    blinded_id: [u8; 32],
    directory: [u8; 20],
}

struct ServiceTimes {
    introduction: CircuitTimes,
    rendezvous: CircuitTimes,
    upload: Histogram,
}

/// The times of one kind of circuit, in tor's buckets and in ours.
struct CircuitTimes {
    milliseconds: Histogram,
    seconds: Histogram,
}

impl Default for ServiceTimes {
    fn default() -> Self {
        let circuits = || CircuitTimes {
            milliseconds: Histogram::new(&BUILD_BOUNDS),
            seconds: Histogram::new(&STEP_BOUNDS),
        };
        Self {
            introduction: circuits(),
            rendezvous: circuits(),
            upload: Histogram::new(&STEP_BOUNDS),
        }
    }
}

impl CircuitTimes {
    fn observe(&mut self, time: Duration) {
        self.milliseconds.observe(time.as_millis() as f64);
        self.seconds.observe(time.as_secs_f64());
    }
}

impl StepTimes {
    pub(super) fn observe(&mut self, Event { at, kind }: &Event) {
        match kind {
            EventKind::Visit(number, step) => self.observe_visit(*number, step, *at),
            EventKind::Descriptor(transfer) => self.observe_upload(transfer, *at),
            EventKind::Service(address, ServiceStep::IntroductionEstablished(time)) => {
                self.services.entry(*address).or_default().introduction.observe(*time);
            }
            // A rendezvous can finish after its service has stopped, and must not bring it back.
            EventKind::Service(address, ServiceStep::RendezvousCircuitOpen(_, time)) => {
                if let Some(service) = self.services.get_mut(address) {
                    service.rendezvous.observe(*time);
                }
            }
            _ => {}
        }
    }

    fn observe_visit(&mut self, number: u64, step: &VisitStep, at: Instant) {
        let stage = match step {
            VisitStep::Began => {
                return begin(&mut self.visits, number, Visit { began: at, finished: Vec::new() });
            }
            VisitStep::Failed(stage, _) => {
                self.visits.remove(&number);
                *self.client_failures.entry(*stage).or_default() += 1;
                return;
            }
            VisitStep::DescriptorReady => Stage::Descriptor,
            VisitStep::RendezvousEstablished(_) => Stage::Rendezvous,
            VisitStep::WorkDone(_) => Stage::Work,
            VisitStep::IntroduceAcknowledged(_) => Stage::Introduction,
            VisitStep::Joined(_) => Stage::Answer,
            VisitStep::StreamOpen => Stage::Stream,
            _ => return,
        };
        let Some(visit) = self.visits.get_mut(&number) else { return };
        if !visit.finished.contains(&stage) {
            visit.finished.push(stage);
            let times = self.client.entry(stage.name());
            let times = times.or_insert_with(|| Histogram::new(&STEP_BOUNDS));
            times.observe((at - visit.began).as_secs_f64());
        }
        if stage == Stage::Stream {
            self.visits.remove(&number);
        }
    }

    fn observe_upload(&mut self, transfer: &Transfer, at: Instant) {
        let upload =
            Upload { blinded_id: *transfer.blinded_id.as_ref(), directory: transfer.directory.rsa };
        match transfer.step {
            TransferStep::Uploading => begin(&mut self.uploads, upload, at),
            TransferStep::UploadFailed(_) => {
                self.uploads.remove(&upload);
            }
            TransferStep::Uploaded => {
                if let Some(began) = self.uploads.remove(&upload)
                    && let Some(address) = &transfer.address
                    && let Some(service) = self.services.get_mut(address)
                {
                    service.upload.observe((at - began).as_secs_f64());
                }
            }
            _ => {}
        }
    }

    pub(super) fn retain_services(&mut self, is_hosted: impl Fn(&HsId) -> bool) {
        self.services.retain(|address, _| is_hosted(address));
    }

    /// Adds the client's histograms to `page`, and those of the services at `addresses`.
    pub(super) fn render(&self, page: &mut Exposition, addresses: &[HsId]) {
        let empty = ServiceTimes::default();
        let times = |address: &HsId| (bare(*address), self.services.get(address).unwrap_or(&empty));
        let services: Vec<_> = addresses.iter().map(times).collect();

        page.family(
            "tor_hs_intro_circ_build_time",
            "Milliseconds to establish an introduction point.",
        );
        for (onion, times) in &services {
            page.histogram(&[("onion", onion)], &times.introduction.milliseconds);
        }
        page.family("tor_hs_rend_circ_build_time", "Milliseconds to reach a rendezvous point.");
        for (onion, times) in &services {
            page.histogram(&[("onion", onion)], &times.rendezvous.milliseconds);
        }
        page.family("tearless_hs_step_seconds", "How long a service's steps take.");
        for (onion, times) in &services {
            for (step, histogram) in [
                ("introduction", &times.introduction.seconds),
                ("rendezvous", &times.rendezvous.seconds),
                ("upload", &times.upload),
            ] {
                page.histogram(&[("onion", onion), ("step", step)], histogram);
            }
        }
        page.family(
            "tearless_client_step_seconds",
            "From the start of a visit to each step's end.",
        );
        for (step, histogram) in &self.client {
            page.histogram(&[("step", step)], histogram);
        }
        page.family("tearless_client_failures_total", "Visits that failed, by where.");
        for (stage, count) in &self.client_failures {
            page.sample(&[("step", stage.name())], count);
        }
    }
}

fn begin<K: Eq + Hash, V>(under_way: &mut HashMap<K, V>, key: K, value: V) {
    if under_way.len() == MAX_UNDER_WAY {
        under_way.clear();
    }
    under_way.insert(key, value);
}
