//! Rounds of visits, downloads and floods at one service, to show whether it leaks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clients::Phase;
use super::feed::{self, Counters};
use super::outcome::Visit;
use super::stage::Stage;
use super::{Class, Experiment, Kind, Progress, join, visits};

const KINDS: [Kind; 4] = [Kind::Plain, Kind::BadProof, Kind::ForgedPass, Kind::Paid(0.25)];
/// Visits and downloads go on between floods for this many times as long.
const CALM: u32 = 5;

/// A service after one flood of each kind, and the calm that followed.
#[derive(Clone, Debug)]
pub struct Round {
    /// Since the first began.
    pub ended: Duration,
    /// The requests of the floods that reached the service.
    pub requests: u64,
    /// The visits that were tried.
    pub visits: usize,
    /// Those that got no page: how many, of which class, and in which flood or the calm after it.
    pub unserved: Vec<(usize, Class, Kind)>,
    /// Its resident memory, less mapped files.
    pub resident_bytes: u64,
    /// Its open file descriptors.
    pub descriptors: usize,
}

impl Experiment {
    /// Repeats floods of this rate and length, but of every kind, for at least `time`.
    pub fn soak(&self, time: Duration, progress: Progress<'_>) -> Result<Vec<Round>> {
        self.on_stage(progress, |stage| {
            let began = Instant::now();
            let mut rounds = Vec::new();
            while began.elapsed() < time {
                let counters = Counters::default();
                let mut visits = 0;
                let mut unserved = Vec::new();
                for kind in KINDS {
                    let flood = Self { kind, ..self.clone() };
                    let mut made = flood.load(&stage, Some(&counters))?;
                    made.extend(Self { seconds: CALM * self.seconds, ..flood }.load(&stage, None)?);
                    visits += made.len();
                    made.retain(|visit| visit.took.is_none());
                    let count = |class| made.iter().filter(|visit| visit.class == class).count();
                    let counts = Class::ALL.map(|class| (count(class), class, kind));
                    unserved.extend(counts.into_iter().filter(|entry| entry.0 > 0));
                }
                let round = Round {
                    ended: began.elapsed(),
                    requests: counters.read().1,
                    visits,
                    unserved,
                    resident_bytes: stage.service.resident_bytes()?,
                    descriptors: stage.service.open_descriptors()?,
                };
                progress(&format!("{round:.2?}"));
                rounds.push(round);
            }
            Ok(rounds)
        })
    }

    /// Visits throughout. With `counters`, there is a flood meanwhile.
    fn load(&self, stage: &Stage, counters: Option<&Counters>) -> Result<Vec<Visit>> {
        let over = &AtomicBool::new(false);
        let began = Instant::now();
        thread::scope(|scope| {
            let feeder = scope.spawn(|| {
                counters
                    .map_or(Ok(()), |counters| feed::feed(self, stage, Vec::new(), counters, over))
            });
            scope.spawn(|| {
                visits::open_circuit_median(stage, self.download_pause(), || over.load(Relaxed))
            });
            let visit = |class| {
                scope.spawn(move || {
                    visits::throughout(self, stage, (class, Phase::BeforeStall), self.span(), began)
                })
            };
            let classes: Vec<_> = stage.clients.classes().map(visit).collect();
            let visits: Result<Vec<_>> = classes.into_iter().map(join).collect();
            over.store(true, Relaxed);
            join(feeder)??;
            Ok(visits?.concat())
        })
    }
}
