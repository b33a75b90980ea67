//! Rounds of visits, downloads and floods at one service, to show whether it leaks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::clients::Phase;
use super::feed::{self, Counters};
use super::outcome::Visit;
use super::testbed::Testbed;
use super::{Class, Experiment, Kind, Progress, join, visits};

const KINDS: [Kind; 4] = [Kind::Plain, Kind::BadProof, Kind::ForgedPass, Kind::Paid(0.25)];
/// Visits and downloads go on between floods for this many times as long.
const CALM_PER_FLOOD: u32 = 5;

/// A service after one flood of each kind, and the calm that followed.
#[derive(Clone, Debug)]
pub struct Round {
    /// When it ended, counted from the start of the first round.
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
        self.on_testbed(progress, |testbed| {
            let began = Instant::now();
            let mut rounds = Vec::new();
            while began.elapsed() < time {
                let counters = Counters::default();
                let mut visits = 0;
                let mut unserved = Vec::new();
                for kind in KINDS {
                    let flood = Self { kind, ..self.clone() };
                    let mut made = flood.load(&testbed, Some(&counters))?;
                    made.extend(
                        Self { seconds: CALM_PER_FLOOD * self.seconds, ..flood }
                            .load(&testbed, None)?,
                    );
                    visits += made.len();
                    made.retain(|visit| visit.took.is_none());
                    let count = |class| made.iter().filter(|visit| visit.class == class).count();
                    let counts = Class::ALL.map(|class| (count(class), class, kind));
                    unserved.extend(counts.into_iter().filter(|&(count, ..)| count > 0));
                }
                let round = Round {
                    ended: began.elapsed(),
                    requests: counters.delivered(),
                    visits,
                    unserved,
                    resident_bytes: testbed.service.resident_bytes()?,
                    descriptors: testbed.service.open_descriptors()?,
                };
                progress(&format!("{round:.2?}"));
                rounds.push(round);
            }
            Ok(rounds)
        })
    }

    /// Makes every class's visits, and downloads meanwhile. With `counters`, there is a flood too.
    fn load(&self, testbed: &Testbed, counters: Option<&Counters>) -> Result<Vec<Visit>> {
        let over = &AtomicBool::new(false);
        let began = Instant::now();
        thread::scope(|scope| {
            let feeder = scope.spawn(|| {
                counters.map_or(Ok(()), |counters| {
                    feed::feed(self, testbed, Vec::new(), counters, over)
                })
            });
            scope.spawn(|| {
                visits::open_circuit_median(testbed, self.download_pause(), || over.load(Relaxed))
            });
            let visit = |class| {
                scope.spawn(move || {
                    visits::in_phase(self, testbed, class, Phase::BeforeStall, self.span(), began)
                })
            };
            let classes: Vec<_> = testbed.clients.classes().map(visit).collect();
            let visits: Result<Vec<_>> = classes.into_iter().map(join).collect();
            over.store(true, Relaxed);
            join(feeder)??;
            Ok(visits?.concat())
        })
    }
}
