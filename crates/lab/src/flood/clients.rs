//! The daemons that make each class's visits.

use std::fs::{self, DirBuilder};
use std::ops::RangeInclusive;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tearless_pass::MAX_BATCH;

use super::{Class, Experiment, join};
use crate::{Daemon, Program, Scratch, Socks};

/// The build timeouts that real clients learn on the public network. After an introduction tor
/// waits three times its timeout and a second, so these give 2.2 to 5.8 seconds.
const BUILD_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(400)..=Duration::from_millis(1600);
/// Building three hops takes this many crossings of a link.
const CROSSINGS_PER_BUILD: u32 = 12;

/// When a visit is made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    BeforeStall,
    AfterStall,
}

pub(super) struct Clients {
    daemons: Vec<(Class, Daemon)>,
    /// How many daemons of a stock class share one phase's visits.
    stock_clients: usize,
    homes: Scratch,
}

impl Clients {
    /// Returns once all have bootstrapped. None has asked for the service yet.
    pub(super) fn start(experiment: &Experiment, network: &str) -> Result<Self> {
        // Real visitors do not share a disk with the service, or with each other.
        let homes = Scratch::in_memory()?;
        let stock_clients = experiment.stock_clients as usize;
        let phases = 1 + usize::from(experiment.stall.is_some());
        let count = |class| match class {
            Class::Pass => usize::from(experiment.has_passes()),
            Class::Work => 1,
            Class::Stock | Class::Returning if experiment.tor.is_none() => 0,
            Class::Stock | Class::Returning => phases * stock_clients,
        };
        let start = |class: Class, number: usize| {
            let home = homes.path().join(format!("{}{number}", class.name()));
            let ours = Program::Tearless(experiment.tearless.clone());
            let (program, lines) = match (class, &experiment.tor) {
                (Class::Pass, _) => {
                    // Each visit has its own isolation, so the site's passes must be kept.
                    let batch = format!("OnionPassBatch {MAX_BATCH}");
                    (ours, vec!["OnionPass always".into(), "OnionPassWallet disk".into(), batch])
                }
                (Class::Stock | Class::Returning, Some(tor)) => {
                    let quantile = (number % stock_clients) as f64 + 0.5;
                    let timeout = build_timeout(experiment.delay, quantile / stock_clients as f64);
                    remember_build_times(&home.join("data"), timeout)?;
                    (Program::Stock(tor.clone()), Vec::new())
                }
                _ => (ours, vec!["OnionPass 0".into()]),
            };
            anyhow::Ok((class, Daemon::start(&program, network, &home, &lines)?))
        };
        let daemons = thread::scope(|scope| {
            let all = Class::ALL.into_iter().flat_map(|class| {
                (0..count(class)).map(move |number| scope.spawn(move || start(class, number)))
            });
            all.collect::<Vec<_>>().into_iter().map(|daemon| join(daemon)?).collect::<Result<_>>()
        })?;
        Ok(Self { daemons, stock_clients, homes })
    }

    pub(super) fn classes(&self) -> impl Iterator<Item = Class> {
        Class::ALL.into_iter().filter(|&class| !self.all_of(class).is_empty())
    }

    /// The SOCKS port of each daemon of `class`.
    pub(super) fn all_of(&self, class: Class) -> Vec<Socks> {
        let of_class = self.daemons.iter().filter(|(its_class, _)| *its_class == class);
        of_class.map(|(_, daemon)| daemon.socks()).collect()
    }

    /// The clients that take turns at the visits of `phase`. Each phase has stock clients of its own,
    /// so that after a stall `stock` is still new to the service, and `returning` still has its old
    /// descriptor.
    pub(super) fn for_phase(&self, class: Class, phase: Phase) -> Vec<Socks> {
        let all = self.all_of(class);
        let mut groups = all.chunks(self.stock_clients);
        let group = if phase == Phase::AfterStall { groups.next_back() } else { groups.next() };
        group.unwrap_or_default().to_vec()
    }

    /// How many passes are in the wallet of the `pass` visitors.
    pub(super) fn passes_held(&self) -> Result<usize> {
        let data = self.homes.path().join(format!("{}0/data", Class::Pass.name()));
        let entries = tearless_client::wallet::list(&data, SystemTime::now())?;
        Ok(entries.iter().map(|entry| entry.count).sum())
    }
}

/// The timeout at `quantile`, from 0 to 1, among those of real clients. No client learns a timeout that
/// its circuits cannot meet, so slow links raise it.
pub(crate) fn build_timeout(delay: Duration, quantile: f64) -> Duration {
    let needed = delay * CROSSINGS_PER_BUILD * 5 / 4;
    let shortest = needed.max(*BUILD_TIMEOUTS.start());
    let longest = needed.max(*BUILD_TIMEOUTS.end());
    shortest + (longest - shortest).mul_f64(quantile)
}

/// Gives tor the history from which it learns `timeout`. Without one it takes a minute, and so waits
/// three for a service. `CircuitBuildTimeout` would take only whole seconds.
pub(crate) fn remember_build_times(data_directory: &Path, timeout: Duration) -> Result<()> {
    let longest = timeout.as_millis();
    let shortest = longest - 10;
    let state = format!(
        "TotalBuildTimes 1000\nCircuitBuildTimeBin {shortest} 500\nCircuitBuildTimeBin {longest} 500\n"
    );
    DirBuilder::new().recursive(true).mode(0o700).create(data_directory)?;
    Ok(fs::write(data_directory.join("state"), state)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stock_visitors_wait_two_to_six_seconds_unless_their_circuits_need_longer() {
        let waits = |delay| {
            let timeout = |quantile| build_timeout(Duration::from_millis(delay), quantile);
            [0.0, 1.0].map(|quantile| 3 * timeout(quantile).as_millis() + 1000)
        };
        assert_eq!(waits(0), [2200, 5800]);
        assert_eq!(waits(50), [3250, 5800]);
        assert_eq!(waits(200), [10_000, 10_000]);
    }
}
