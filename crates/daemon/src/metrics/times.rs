//! How long steps take, gathered from the network's events. A client's steps name no destination.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use tearless_channel::events::{Event, EventKind, ServiceStep, Stage, TransferStep, VisitStep};
use tearless_host::lock;
use tokio::time::Instant;
use tor_hscrypto::pk::HsId;

use super::exposition::{Exposition, Histogram};

/// tor's, in milliseconds.
const BUILD_BOUNDS: [f64; 5] = [1000.0, 5000.0, 10000.0, 30000.0, 60000.0];
const BOUNDS: [f64; 11] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];
/// An event that ends a step can be lost, so the steps under way are forgotten at this many.
const MAX_UNDER_WAY: usize = 4096;

#[derive(Default)]
pub(crate) struct Times(Mutex<Gathered>);

#[derive(Default)]
struct Gathered {
    /// When each visit began, and the steps that it has finished.
    visits: HashMap<u64, (Instant, Vec<&'static str>)>,
    /// By blinded key and directory.
    uploads: HashMap<([u8; 32], [u8; 20]), Instant>,
    client: BTreeMap<&'static str, Histogram>,
    failures: BTreeMap<Stage, u64>,
    services: HashMap<HsId, ServiceTimes>,
}

#[derive(Clone)]
struct ServiceTimes {
    /// For introduction and for rendezvous circuits.
    builds: [Histogram; 2],
    /// By [`SERVICE_STEPS`].
    steps: [Histogram; 3],
}

const SERVICE_STEPS: [&str; 3] = ["introduction", "rendezvous", "upload"];

impl Default for ServiceTimes {
    fn default() -> Self {
        let builds = std::array::from_fn(|_| Histogram::new(&BUILD_BOUNDS));
        Self { builds, steps: std::array::from_fn(|_| Histogram::new(&BOUNDS)) }
    }
}

impl Times {
    pub(crate) fn note(&self, Event { at, kind }: &Event) {
        let gathered = &mut *lock(&self.0);
        let (address, step, time) = match kind {
            EventKind::Visit(number, step) => return gathered.visit(*number, step, *at),
            EventKind::Service(address, ServiceStep::IntroductionEstablished(time)) => {
                (*address, 0, *time)
            }
            EventKind::Service(address, ServiceStep::RendezvousCircuitOpen(_, time)) => {
                (*address, 1, *time)
            }
            EventKind::Descriptor(transfer) => {
                let key = (*transfer.blinded_id.as_ref(), transfer.directory.rsa);
                match (transfer.address, gathered.upload(key, &transfer.step, *at)) {
                    (Some(address), Some(time)) => (address, 2, time),
                    _ => return,
                }
            }
            _ => return,
        };
        let service = gathered.services.entry(address).or_default();
        service.steps[step].observe(time.as_secs_f64());
        if let Some(build) = service.builds.get_mut(step) {
            build.observe(time.as_millis() as f64);
        }
    }

    /// Forgets the services that have gone.
    pub(crate) fn retain(&self, is_hosted: impl Fn(&HsId) -> bool) {
        lock(&self.0).services.retain(|address, _| is_hosted(address));
    }

    /// `services` are each address and its label.
    pub(super) fn render(&self, page: &mut Exposition, services: &[(HsId, &str)]) {
        let gathered = lock(&self.0);
        let times = |address| gathered.services.get(address).cloned().unwrap_or_default();
        let services: Vec<_> = services.iter().map(|(id, onion)| (*onion, times(id))).collect();
        let builds = [
            ("tor_hs_intro_circ_build_time", "Milliseconds to establish an introduction point."),
            ("tor_hs_rend_circ_build_time", "Milliseconds to reach a rendezvous point."),
        ];
        for (index, (name, help)) in builds.into_iter().enumerate() {
            page.family(name, help);
            for (onion, times) in &services {
                page.histogram(&[("onion", onion)], &times.builds[index]);
            }
        }
        page.family("tearless_hs_step_seconds", "How long a service's steps take.");
        for (onion, times) in &services {
            for (step, histogram) in SERVICE_STEPS.iter().zip(&times.steps) {
                page.histogram(&[("onion", onion), ("step", step)], histogram);
            }
        }
        page.family(
            "tearless_client_step_seconds",
            "From the start of a visit to each step's end.",
        );
        for (step, histogram) in &gathered.client {
            page.histogram(&[("step", step)], histogram);
        }
        page.family("tearless_client_failures_total", "Visits that failed, by where.");
        for (stage, count) in &gathered.failures {
            page.sample(&[("step", stage.name())], count);
        }
    }
}

impl Gathered {
    fn visit(&mut self, number: u64, step: &VisitStep, at: Instant) {
        let stage = match step {
            VisitStep::Began => return begin(&mut self.visits, number, (at, Vec::new())),
            VisitStep::Failed(stage, _) => {
                self.visits.remove(&number);
                *self.failures.entry(*stage).or_default() += 1;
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
        let (name, Some((began, done))) = (stage.name(), self.visits.get_mut(&number)) else {
            return;
        };
        if !done.contains(&name) {
            done.push(name);
            let histogram = self.client.entry(name).or_insert_with(|| Histogram::new(&BOUNDS));
            histogram.observe((at - *began).as_secs_f64());
        }
        if stage == Stage::Stream {
            self.visits.remove(&number);
        }
    }

    /// How long the upload took, if this is its successful end.
    fn upload(
        &mut self,
        key: ([u8; 32], [u8; 20]),
        step: &TransferStep,
        at: Instant,
    ) -> Option<Duration> {
        match step {
            TransferStep::Uploading => begin(&mut self.uploads, key, at),
            TransferStep::UploadFailed(_) => drop(self.uploads.remove(&key)),
            TransferStep::Uploaded => return Some(at - self.uploads.remove(&key)?),
            _ => {}
        }
        None
    }
}

fn begin<K: Eq + std::hash::Hash, V>(under_way: &mut HashMap<K, V>, key: K, value: V) {
    if under_way.len() == MAX_UNDER_WAY {
        under_way.clear();
    }
    under_way.insert(key, value);
}
