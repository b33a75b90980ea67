//! Floods a service that the lab has started, on the lab's own network, and counts who still gets in.
//!
//! There is no flooding client here. `requests` prepares introductions and `feed` hands them
//! straight to the lab's own introduction points, so nothing in this module can reach a service
//! elsewhere. `docs/development/lab.md` gives the method.

mod clients;
mod cores;
mod descriptors;
mod feed;
mod outcome;
mod plot;
mod report;
mod requests;
mod run;
mod soak;
mod testbed;
mod visits;

use std::path::PathBuf;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::{Rates, StockTor};
pub(crate) use clients::{build_timeout, remember_build_times};
pub(crate) use descriptors::DescriptorWatch;
pub use outcome::{Class, Outcome};
pub use soak::Round;
pub(crate) use testbed::buy_hoard;
use testbed::{DOWNLOAD_BYTES, Testbed};

const MAX_RATE: u32 = 1_000_000;
const MAX_SECONDS: u32 = 900;
const MAX_STOCK_CLIENTS: u32 = 50;
const DOWNLOAD_PAUSE: Duration = Duration::from_secs(1);

/// A function that is given a line of text whenever the experiment moves on.
pub type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// What a flood is made of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Well-formed requests with no proof.
    Plain,
    /// Requests that decrypt and pass the effort test, and fail only at Equi-X.
    BadProof,
    /// Valid proofs at the suggested effort, as many as this share of one core can make.
    Paid(f64),
    /// Passes under the service's key that it never issued.
    ForgedPass,
    /// This many real passes, bought beforehand. After the last come copies of spent ones.
    HoardedPass(u32),
}

/// One flood, and the visits during it.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// What the flood is made of.
    pub kind: Kind,
    /// Its requests a second.
    pub rate: u32,
    /// The time over which each class's visits begin. The flood lasts until the last has ended.
    pub seconds: u32,
    /// The visits of each class.
    pub visits: u32,
    /// How long a page may take.
    pub timeout: Duration,
    /// How long stock visitors wait for a raised effort to be published, before they start anyway.
    pub wait_for_raise: Duration,
    /// Whether to wait after the flood until the service has recovered.
    pub times_recovery: bool,
    /// Whether the service has its defences on.
    pub defence: bool,
    /// One-way latency of every link.
    pub delay: Duration,
    /// Whether the network keeps the public rules. With `tor`, its guards are then stock relays.
    pub public_rules: bool,
    /// What all the service's connections together can carry.
    pub service_link: Rates,
    /// For how long that link stalls once the visits have ended. They are then all made again.
    pub stall: Option<Duration>,
    /// The processes that share the visits of each stock class.
    pub stock_clients: u32,
    /// The `tearless` executable.
    pub tearless: PathBuf,
    /// The stock tor to use. Without one there are no stock visitors.
    pub tor: Option<StockTor>,
    /// Whether that tor runs the service.
    pub stock_service: bool,
}

impl Experiment {
    /// A `plain` flood under the public rules, on links without delay, at a service with its defences
    /// on. There are no stock visitors, and others wait 30 seconds.
    pub fn new(tearless: PathBuf, rate: u32, seconds: u32, visits: u32) -> Self {
        Self {
            kind: Kind::Plain,
            rate,
            seconds,
            visits,
            timeout: Duration::from_secs(30),
            wait_for_raise: Duration::ZERO,
            times_recovery: true,
            defence: true,
            delay: Duration::ZERO,
            public_rules: true,
            service_link: Rates::default(),
            stall: None,
            stock_clients: 1,
            tearless,
            tor: None,
            stock_service: false,
        }
    }

    fn span(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }

    fn shapes_service_link(&self) -> bool {
        self.service_link != Rates::default() || self.stall.is_some()
    }

    /// The pause between downloads on an open circuit, which keeps them to a tenth of a narrow uplink.
    fn download_pause(&self) -> Duration {
        let seconds =
            self.service_link.up.map_or(0.0, |rate| DOWNLOAD_BYTES as f64 / rate.get() as f64);
        DOWNLOAD_PAUSE.max(Duration::from_secs_f64(10.0 * seconds))
    }

    fn has_passes(&self) -> bool {
        self.defence && !self.stock_service
    }

    fn check(&self) -> Result<()> {
        ensure!((1..=MAX_RATE).contains(&self.rate), "the rate must be from 1 to {MAX_RATE}");
        ensure!(
            (1..=MAX_STOCK_CLIENTS).contains(&self.stock_clients),
            "each stock class takes 1 to {MAX_STOCK_CLIENTS} clients"
        );
        let times =
            [self.span(), self.wait_for_raise, self.timeout, self.stall.unwrap_or_default()];
        ensure!(
            self.seconds > 0 && times.iter().all(|time| time.as_secs() <= MAX_SECONDS.into()),
            "a flood's times must be from 1 to {MAX_SECONDS} seconds"
        );
        match self.kind {
            Kind::Paid(cores) => {
                ensure!(
                    cores > 0.0 && cores <= 1.0,
                    "the budget must be above 0 and at most 1 core"
                );
            }
            Kind::HoardedPass(_) => ensure!(
                self.has_passes(),
                "only a Tearless service with its defence on has passes to hoard"
            ),
            _ => {}
        }
        Ok(())
    }

    /// Runs it, telling `progress` what is going on. It blocks, and leaves no process behind.
    pub fn run(&self, progress: Progress<'_>) -> Result<Outcome> {
        self.on_testbed(progress, |testbed| run::flood(self, testbed, progress))
    }

    fn on_testbed<T: Send>(
        &self,
        progress: Progress<'_>,
        act: impl FnOnce(Testbed) -> Result<T> + Send,
    ) -> Result<T> {
        self.check()?;
        // It runs on a thread of its own, since all that it starts inherits that thread's cores.
        let run = || act(Testbed::start(self, progress)?);
        thread::scope(|scope| join(scope.spawn(run)))?
    }
}

pub(crate) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread of the lab panicked"))
}
