//! Times every step of publishing an onion service and connecting to it, after "Tor Hidden Service
//! Performance Analysis" by Dingledine, Loesing, Murdoch and Wilms. `docs/development/lab.md` gives
//! the method.
//!
//! `publication`, `connection` and `messages` are the paper's experiments, and `absence` adds two.
//! They run on a `testbed` of our own nodes, whose `links` the lab controls. `shortcuts` runs them
//! with and without each of the paper's improvements. `against` measures from outside, beside tor.

mod absence;
mod against;
mod connection;
mod links;
mod messages;
mod publication;
mod shortcuts;
mod testbed;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Builder;

use crate::report::{Report, Section};
use crate::{LinkShape, NetworkConfig};
pub use against::{Against, Row};
pub use shortcuts::Shortcut;
use testbed::Testbed;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
/// By default a relay fails once in this many times the length of a connection. About two
/// connections in three then last, as in the paper.
const RELAY_LIFETIME_PER_HOLD: u32 = 18;

/// A function that is given a line of text whenever the experiment moves on.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// What can be measured from inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Experiment {
    /// From a service's start until the directories have its descriptor.
    Publication,
    /// A new client's connection, step by step.
    Connection,
    /// Requests and responses on an open connection.
    Transfer,
    /// How long connections last while relays fail.
    Durability,
    /// A service is killed and started again, and a client holds its old descriptor.
    Restart,
    /// A client asks before the service has started.
    EarlyVisit,
}

/// The network, its faults, and how much to measure.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Whether the network is in memory, with a clock that skips every wait and stands still for
    /// every computation.
    pub is_virtual: bool,
    /// Relays besides the authorities.
    pub relays: u16,
    /// What every link does.
    pub links: LinkShape,
    /// Whether the network keeps the public network's rules.
    pub public_rules: bool,
    /// The share of the relays that stall as a sample begins.
    pub stalling: f64,
    /// How long they stall, unless the sample ends sooner.
    pub stall: Duration,
    /// The share of descriptor uploads that fail.
    pub failing_uploads: f64,
    /// How long [`Experiment::Durability`] holds each connection.
    pub hold: Duration,
    /// The mean time between one relay's failures meanwhile. `None` is in proportion to `hold`.
    pub relay_lifetime: Option<Duration>,
    /// The shortcuts that clients and services take.
    pub shortcuts: BTreeSet<Shortcut>,
    /// How many samples each experiment takes.
    pub samples: usize,
    /// How many are taken at a time.
    pub side_by_side: usize,
    /// When a sample is given up.
    pub timeout: Duration,
}

impl Setup {
    /// The defaults on real sockets.
    pub fn real() -> Self {
        Self {
            is_virtual: false,
            relays: 10,
            links: Duration::from_millis(25).into(),
            public_rules: false,
            stalling: 0.0,
            stall: Duration::from_secs(20),
            failing_uploads: 0.0,
            hold: Duration::from_secs(30),
            relay_lifetime: None,
            shortcuts: Shortcut::defaults(),
            samples: 20,
            side_by_side: 4,
            timeout: MINUTE,
        }
    }

    /// The defaults in virtual time, which are the paper's.
    pub fn in_virtual_time() -> Self {
        let hold = 4 * HOUR;
        let timeout = 3 * HOUR;
        Self { is_virtual: true, samples: 1000, side_by_side: 1, hold, timeout, ..Self::real() }
    }

    /// Runs `experiments` in turn on one network. It blocks: do not call it in a tokio task.
    pub fn run(&self, experiments: &[Experiment], progress: Progress<'_>) -> Result<Report> {
        self.on_testbed(progress, async |testbed| {
            let mut sections = Vec::new();
            for experiment in experiments {
                progress(&format!("Timing {}", experiment.subject()));
                sections.push(experiment.run(testbed, self).await?);
            }
            Ok(sections)
        })
    }

    /// Measures what each of `shortcuts` gains, where it can matter. It blocks too.
    pub fn gains(&self, shortcuts: &[Shortcut], progress: Progress<'_>) -> Result<Report> {
        self.on_testbed(progress, async |testbed| {
            let mut sections = Vec::new();
            for shortcut in shortcuts {
                progress(&format!("Timing with and without {}", shortcut.name()));
                sections.push(shortcut.measure(testbed, self).await?);
            }
            Ok(sections)
        })
    }

    fn on_testbed(
        &self,
        progress: Progress<'_>,
        measure: impl AsyncFnOnce(&Testbed) -> Result<Vec<Section>>,
    ) -> Result<Report> {
        self.check()?;
        let runtime = match self.is_virtual {
            true => Builder::new_current_thread().enable_all().start_paused(true).build(),
            false => Builder::new_multi_thread().enable_all().build(),
        }?;
        progress("Starting a private network");
        let testbed = runtime.block_on(Testbed::start(self))?;
        let sections = runtime.block_on(measure(&testbed));
        // Its tasks write to the testbed's directory, so they end first.
        drop(runtime);
        Ok(Report { conditions: self.describe(), timeout: self.timeout, sections: sections? })
    }

    fn network_config(&self) -> NetworkConfig {
        NetworkConfig {
            relays: self.relays,
            public_rules: self.public_rules,
            ..NetworkConfig::with_links(self.links)
        }
    }

    fn check(&self) -> Result<()> {
        self.network_config().check()?;
        ensure!(self.samples > 0 && self.side_by_side > 0, "there must be at least one sample");
        ensure!((0.0..=0.5).contains(&self.stalling), "the stalling share must be from 0 to 0.5");
        ensure!(
            (0.0..1.0).contains(&self.failing_uploads),
            "the share of failing uploads must be at least 0, and below 1"
        );
        let times = [self.stall, self.hold, self.lifetime(), self.timeout];
        ensure!(!times.contains(&Duration::ZERO), "times must be above 0");
        Ok(())
    }

    fn lifetime(&self) -> Duration {
        self.relay_lifetime.unwrap_or(self.hold * RELAY_LIFETIME_PER_HOLD)
    }

    /// How many relays stall at a time. Any share above zero gives at least one.
    fn stalling_relays(&self) -> usize {
        let count = (self.stalling * f64::from(self.relays)).round() as usize;
        count.max((self.stalling > 0.0).into())
    }

    /// How long a client or service runs before it is measured. The paper's clients had 75 seconds.
    fn settle(&self) -> Duration {
        Duration::from_secs(if self.is_virtual { 75 } else { 3 })
    }

    fn describe(&self) -> String {
        let clock = if self.is_virtual { "in virtual time" } else { "on real sockets" };
        let changes = shortcuts::describe_changes(&self.shortcuts);
        format!(
            "{} Tearless relays, {clock}{}. {}{changes}",
            self.relays,
            self.rules(),
            self.describe_faults()
        )
    }

    fn rules(&self) -> &'static str {
        if self.public_rules { ", under the public rules" } else { "" }
    }

    fn describe_faults(&self) -> String {
        let mut text = format!("{}.", self.links);
        if self.stalling > 0.0 {
            let count = self.stalling_relays();
            let relays = self.relays;
            text += &format!(" For {:?}, {count} of {relays} relays stall.", self.stall);
        }
        if self.failing_uploads > 0.0 {
            text += &format!(" {:.0}% of uploads fail.", 100.0 * self.failing_uploads);
        }
        text
    }

    /// Calls `take` once for each sample, several at a time if the setup allows.
    async fn sample<T>(&self, take: impl AsyncFn() -> Result<T>) -> Result<Vec<T>> {
        // A stall belongs to one sample, and would hit the others as they get ready.
        let lanes = if self.stalling > 0.0 { 1 } else { self.side_by_side };
        stream::iter(0..self.samples).map(|_| take()).buffer_unordered(lanes).try_collect().await
    }
}

impl Experiment {
    fn subject(self) -> &'static str {
        match self {
            Self::Publication => "publication",
            Self::Connection => "connections",
            Self::Transfer => "requests and responses",
            Self::Durability => "connections' lives",
            Self::Restart => "restarts",
            Self::EarlyVisit => "early visits",
        }
    }

    async fn run(self, testbed: &Testbed, setup: &Setup) -> Result<Section> {
        testbed.begin(setup);
        match self {
            Self::Publication => publication::measure(testbed, setup).await,
            Self::Connection => connection::measure(testbed, setup).await,
            Self::Transfer => messages::transfer(testbed, setup).await,
            Self::Durability => messages::durability(testbed, setup).await,
            Self::Restart => absence::restart(testbed, setup).await,
            Self::EarlyVisit => absence::early_visit(testbed, setup).await,
        }
    }
}

/// The `count` of `candidates` that stall in this turn. Over the turns, each stalls equally often.
fn whose_turn<T: Copy>(candidates: &[T], count: usize, turn: usize) -> Vec<T> {
    let from = (turn * count).checked_rem(candidates.len()).unwrap_or(0);
    candidates.iter().cycle().skip(from).take(count.min(candidates.len())).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relays_take_turns_at_stalling() {
        let turns = [0, 1, 2].map(|turn| whose_turn(&[1, 2, 3], 2, turn));
        assert_eq!(turns, [[1, 2], [3, 1], [2, 3]]);
        assert_eq!(whose_turn(&[1], 2, 5), [1]);
        assert!(whose_turn::<u8>(&[], 2, 5).is_empty());
    }
}
