//! The improvements of the paper's section 5: how a client or service does without each, and an
//! experiment in which that can matter.
//!
//! Doing without one means behaving as tor 0.2 did in 2008. The product has only parameters, and
//! this module holds the values that bring the old behaviour back.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use tearless_circuits::{Pauses, Tuning};

use super::Experiment::{self, Connection, EarlyVisit, Publication, Restart};
use super::absence::REPLY;
use super::connection::{TOTAL, WAIT};
use super::publication::{EVERYWHERE, OVERALL, POINTS};
use super::{Setup, Testbed};
use crate::report::Statistic::{self, Mean, Median};
use crate::report::{Section, Series};

/// A delay that outlasts whatever else is waited for.
const NEVER: Duration = Duration::from_hours(24);

/// One way in which Tearless saves time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortcut {
    /// Publishes as soon as the introduction points are ready, and not 30 seconds later.
    PromptPublication,
    /// Retries a failed upload within seconds, and not at the next renewal.
    UploadRetry,
    /// Launches more introduction circuits than it needs, and keeps the first to finish.
    SpareIntroductions,
    /// Keeps circuits ready.
    Pool,
    /// Introduces as soon as both circuits are ready, and not at the next tick of a second.
    EventDriven,
    /// Sets up the rendezvous point while the descriptor is being fetched.
    EarlyRendezvous,
    /// Hedges a step that is overdue by the times seen so far.
    LearnedTimeouts,
    /// Turns to another introduction point, or directory, when the first is overdue.
    SecondPoint,
    /// Tries two introduction points at once. This one alone is off by default.
    ParallelIntroductions,
    /// Keeps introduction points and their keys across a restart.
    KeptPoints,
    /// Asks again soon for a descriptor that was not there, and not after 15 minutes.
    EarlyRetry,
}

/// The figure by which a shortcut is judged.
struct Figure {
    experiment: Experiment,
    row: &'static str,
    statistic: Statistic,
}

impl Shortcut {
    /// All of them.
    pub const ALL: [Self; 11] = [
        Self::PromptPublication,
        Self::UploadRetry,
        Self::SpareIntroductions,
        Self::Pool,
        Self::EventDriven,
        Self::EarlyRendezvous,
        Self::LearnedTimeouts,
        Self::SecondPoint,
        Self::ParallelIntroductions,
        Self::KeptPoints,
        Self::EarlyRetry,
    ];

    /// Those that a client or service takes by default.
    pub fn defaults() -> BTreeSet<Self> {
        Self::ALL.into_iter().filter(|shortcut| *shortcut != Self::ParallelIntroductions).collect()
    }

    /// Its name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::PromptPublication => "prompt-publication",
            Self::UploadRetry => "upload-retry",
            Self::SpareIntroductions => "spare-introductions",
            Self::Pool => "pool",
            Self::EventDriven => "event-driven",
            Self::EarlyRendezvous => "early-rendezvous",
            Self::LearnedTimeouts => "learned-timeouts",
            Self::SecondPoint => "second-point",
            Self::ParallelIntroductions => "parallel-introductions",
            Self::KeptPoints => "kept-points",
            Self::EarlyRetry => "early-retry",
        }
    }

    /// Changes `tuning` so that a client or service does without this shortcut.
    fn remove_from(self, tuning: &mut Tuning) {
        let fixed = |pause| Pauses { first: pause, longest: pause };
        match self {
            Self::PromptPublication => tuning.publication_delay = Duration::from_secs(30),
            Self::UploadRetry => {
                tuning.upload_retry = fixed(NEVER);
                tuning.urgent_upload_retry = NEVER;
            }
            Self::SpareIntroductions => tuning.spare_introductions = 0,
            Self::Pool => tuning.pool = false,
            // A loop that runs once a second is at a random point of its second when the circuits
            // are ready. Each sample has a client of its own, and so a draw of its own.
            Self::EventDriven => {
                tuning.introduction_delay = Duration::from_millis(rand::random_range(1..=1000));
            }
            Self::EarlyRendezvous => tuning.rendezvous_delay = NEVER,
            Self::LearnedTimeouts => tuning.learned_timeouts = false,
            Self::SecondPoint => tuning.max_hedges = 0,
            Self::ParallelIntroductions => tuning.parallel_introductions = false,
            // This one is no parameter. The testbed deletes the files when it kills the service.
            Self::KeptPoints => {}
            Self::EarlyRetry => tuning.descriptor_retry = fixed(Duration::from_mins(15)),
        }
    }

    /// Shortcuts that help only now and then are judged by the mean.
    fn figure(self) -> Figure {
        let figure = |experiment, row, statistic| Figure { experiment, row, statistic };
        match self {
            Self::PromptPublication => figure(Publication, OVERALL, Median),
            Self::UploadRetry => figure(Publication, EVERYWHERE, Mean),
            Self::SpareIntroductions => figure(Publication, POINTS, Mean),
            Self::Pool => figure(Connection, TOTAL, Median),
            Self::EarlyRendezvous => figure(Connection, WAIT, Mean),
            Self::EventDriven
            | Self::LearnedTimeouts
            | Self::SecondPoint
            | Self::ParallelIntroductions => figure(Connection, TOTAL, Mean),
            Self::KeptPoints => figure(Restart, REPLY, Median),
            Self::EarlyRetry => figure(EarlyVisit, REPLY, Median),
        }
    }

    /// Gives the network the fault without which this shortcut has nothing to gain. If `setup` has
    /// that fault already, its own amount stands.
    fn add_fault(self, setup: &mut Setup) {
        match self {
            Self::SpareIntroductions if setup.links.uneven.is_zero() => {
                setup.links.uneven = Duration::from_millis(200);
            }
            Self::UploadRetry if setup.failing_uploads == 0.0 => setup.failing_uploads = 0.2,
            Self::EarlyRendezvous
            | Self::LearnedTimeouts
            | Self::SecondPoint
            | Self::ParallelIntroductions
                if setup.stalling == 0.0 =>
            {
                setup.stalling = 0.1;
            }
            _ => {}
        }
    }

    /// Runs its experiment with it, and then without it.
    pub(super) async fn measure(self, testbed: &Testbed, setup: &Setup) -> Result<Section> {
        let mut with = setup.clone();
        self.add_fault(&mut with);
        let mut without = with.clone();
        with.shortcuts.insert(self);
        without.shortcuts.remove(&self);

        let Figure { experiment, row, statistic } = self.figure();
        let mut section = Section {
            title: self.name().into(),
            compare_by: Some(statistic),
            ..Section::default()
        };
        for (side, setup) in [("With", with), ("Without", without)] {
            let Section { title, series, .. } = experiment.run(testbed, &setup).await?;
            let series = series.into_iter().find(|series| series.name == row);
            section.series.push(Series::new(side, series.context("a row is missing")?.samples));
            section.note = format!("{title}: {}. {}", row.to_lowercase(), setup.describe_faults());
        }
        Ok(section)
    }
}

/// The parameters of a new client or service that takes exactly the shortcuts in `taken`.
pub(super) fn tuning(taken: &BTreeSet<Shortcut>) -> Tuning {
    let mut tuning = Tuning { parallel_introductions: true, ..Tuning::default() };
    for shortcut in Shortcut::ALL.into_iter().filter(|shortcut| !taken.contains(shortcut)) {
        shortcut.remove_from(&mut tuning);
    }
    tuning
}

/// A sentence for each way in which `taken` differs from the defaults.
pub(super) fn describe_changes(taken: &BTreeSet<Shortcut>) -> String {
    let sentence = |shortcut: &Shortcut| {
        let side = if taken.contains(shortcut) { "With" } else { "Without" };
        format!(" {side} {}.", shortcut.name())
    };
    taken.symmetric_difference(&Shortcut::defaults()).map(sentence).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_shortcuts_are_the_products_own_parameters() {
        assert_eq!(tuning(&Shortcut::defaults()), Tuning::default());
        assert_eq!(describe_changes(&Shortcut::defaults()), "");
    }

    #[test]
    fn each_shortcut_changes_the_parameters_and_is_named_in_the_report() {
        for shortcut in Shortcut::ALL {
            let taken = &Shortcut::defaults() ^ &BTreeSet::from([shortcut]);
            let is_parameter = shortcut != Shortcut::KeptPoints;
            assert_eq!(tuning(&taken) != Tuning::default(), is_parameter, "{shortcut:?}");
            assert!(describe_changes(&taken).ends_with(&format!(" {}.", shortcut.name())));
        }
    }
}
