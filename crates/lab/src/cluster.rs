//! Kills and restarts the machines that serve one address, and counts who still gets in.
//!
//! A [`Fleet`] is the machines, a [`Prober`] looks at them as a visitor can, and `visits` keeps
//! real clients coming. `docs/development/lab.md` gives the method.

mod fleet;
mod outcome;
mod prober;
mod visits;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::flood::Progress;
use crate::process::POLL_INTERVAL;
use crate::{PrivateNetwork, Program};
pub use fleet::{Fleet, MACHINES};
pub use outcome::{Outcome, Phase};
pub use prober::{Download, Prober};
use visits::Visitors;

/// How long anything may take that is not being measured.
const SETUP_TIMEOUT: Duration = Duration::from_secs(150);

/// What happens to the machines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A machine that does not publish gets SIGKILL, so its introduction points refuse requests.
    Kill,
    /// The same, for the publisher, or for the frontend if there is one.
    KillPublisher,
    /// The publisher gets SIGSTOP. As after a power cut, its points pass requests on into silence.
    FreezePublisher,
    /// Each machine in turn gets SIGTERM during a download, and is started again.
    RollingRestart,
}

impl Fault {
    /// Every fault. The restart is last, because stock visitors do not soon recover from one behind
    /// Onionbalance.
    pub const ALL: [Self; 4] =
        [Self::Kill, Self::KillPublisher, Self::FreezePublisher, Self::RollingRestart];

    /// Its name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "kill",
            Self::KillPublisher => "kill-publisher",
            Self::FreezePublisher => "freeze-publisher",
            Self::RollingRestart => "rolling-restart",
        }
    }
}

/// A program such as Onionbalance, which publishes the points of machines that cannot do so.
pub trait Frontend {
    /// Ends it with SIGKILL.
    fn kill(&self);

    /// Kills it if it runs, and starts it.
    fn restart(&self);
}

/// Faults, one after another, and the visits during each.
#[derive(Clone, Debug)]
pub struct Experiment {
    /// What happens, after a calm phase.
    pub faults: Vec<Fault>,
    /// What the visitors run.
    pub visitor: Program,
    /// How many processes share the visits. Each keeps its descriptor from one phase to the next.
    pub clients: u32,
    /// The time over which visits begin, from the moment of a fault.
    pub span: Duration,
    /// The time from the start of one visit to that of the next.
    pub step: Duration,
    /// How long a visitor waits for the page.
    pub patience: Duration,
    /// How long the descriptor is given to drop a dead machine.
    pub mending_limit: Duration,
}

impl Experiment {
    /// Every fault, with four visits a second for 30 seconds, each given 30 seconds.
    pub fn new(visitor: Program) -> Self {
        Self {
            faults: Fault::ALL.into(),
            visitor,
            clients: 6,
            span: Duration::from_secs(30),
            step: Duration::from_millis(250),
            patience: Duration::from_secs(30),
            mending_limit: Duration::from_secs(90),
        }
    }

    /// Inflicts the faults on `fleet`. A machine that has died is started again before the next.
    pub fn run(
        &self,
        network: &PrivateNetwork,
        fleet: &mut Fleet,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        self.run_behind(None, network, fleet, progress)
    }

    /// The same for machines that publish through a `frontend`. That is started anew before each
    /// fault, so that it lists the machines which have come back.
    pub fn run_behind(
        &self,
        frontend: Option<&dyn Frontend>,
        network: &PrivateNetwork,
        fleet: &mut Fleet,
        progress: Progress<'_>,
    ) -> Result<Outcome> {
        progress("Waiting until every machine is in the descriptor");
        frontend.inspect(|it| it.restart());
        let prober = Prober::start(network, fleet.address())?;
        prober.points_of_all()?;
        let visitors = Visitors::start(self, network, fleet.address())?;
        progress("Visiting");
        let (calm, ()) = visitors.during(self.span / 2, || Ok(()))?;
        let mut phases = vec![Phase::new("calm", calm)];
        for (number, &fault) in self.faults.iter().enumerate() {
            let points = prober.points_of_all()?;
            if fault == Fault::RollingRestart {
                let rejoins = frontend.is_none();
                phases.push(self.restart_all(fleet, &prober, &visitors, rejoins, progress)?);
                frontend.inspect(|it| it.restart());
                continue;
            }
            if let (Fault::KillPublisher, Some(frontend)) = (fault, frontend) {
                progress("Killing the frontend");
                frontend.kill();
                phases.push(Phase::new(fault.name(), visitors.during(self.span, || Ok(()))?.0));
                frontend.restart();
                continue;
            }
            let victim = match fault {
                _ if frontend.is_some() => number % MACHINES,
                Fault::Kill => (fleet.publisher().unwrap_or(0) + 1) % MACHINES,
                _ => wait_for("no machine publishes", || fleet.publisher())?,
            };
            let began = Instant::now();
            if fault == Fault::FreezePublisher {
                progress(&format!("Freezing machine {victim}, the publisher"));
                fleet.freeze(victim)?;
            } else {
                let role = if fault == Fault::Kill { "" } else { ", the publisher" };
                progress(&format!("Killing machine {victim}{role}"));
                fleet.kill(victim);
            }
            let (visits, mended) = visitors.during(self.span, || {
                let is_mended = prober.wait_until_unlisted(&points[victim], self.mending_limit);
                Ok(is_mended.then(|| began.elapsed()))
            })?;
            phases.push(Phase { mended: Some(mended), ..Phase::new(fault.name(), visits) });
            if number + 1 < self.faults.len() {
                fleet.start_machine(victim)?;
                frontend.inspect(|it| it.restart());
            }
        }
        Ok(Outcome { phases })
    }

    /// Each download goes on until its machine has left the descriptor, or has had the time to. If a
    /// machine `rejoins` the descriptor promptly, the next one waits for that.
    fn restart_all(
        &self,
        fleet: &mut Fleet,
        prober: &Prober,
        visitors: &Visitors<'_>,
        rejoins: bool,
        progress: Progress<'_>,
    ) -> Result<Phase> {
        let mut all_points = prober.points_of_all()?;
        let (visits, cut) = visitors.during(self.span, || {
            let mut cut = 0;
            for machine in 0..MACHINES {
                let points = &all_points[machine];
                let download = prober.download(&points[0])?;
                progress(&format!("Restarting machine {machine}"));
                fleet.terminate(machine)?;
                prober.wait_until_unlisted(points, self.mending_limit / 3);
                cut += u32::from(!download.finish());
                fleet.wait_for_exit(machine)?;
                fleet.start_machine(machine)?;
                if rejoins {
                    all_points = prober.points_of_all()?;
                }
            }
            Ok(cut)
        })?;
        Ok(Phase { downloads_cut: Some(cut), ..Phase::new(Fault::RollingRestart.name(), visits) })
    }
}

/// Calls `find` until it finds something, and fails with `complaint` if that takes too long.
fn wait_for<T>(complaint: &str, mut find: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + SETUP_TIMEOUT;
    loop {
        if let Some(found) = find() {
            return Ok(found);
        }
        ensure!(Instant::now() < deadline, "{complaint}, after {SETUP_TIMEOUT:?}");
        thread::sleep(POLL_INTERVAL);
    }
}
