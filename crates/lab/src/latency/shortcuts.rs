//! The improvements of the paper's section 5, and for each an experiment in which it can matter.

use std::time::Duration;

use anyhow::{Context, Result};
use tearless_circuits::Tuning;

use super::Experiment::{self, Connection, EarlyVisit, Publication, Restart};
use super::absence::REPLY;
use super::connection::{TOTAL, WAIT};
use super::publication::{EVERYWHERE, OVERALL, POINTS};
use super::{Setup, Testbed};
use crate::report::Statistic::{self, Mean, Median};
use crate::report::{Section, Series};

/// One of the switches of [`Tuning`].
#[derive(Clone, Copy, Debug)]
pub struct Shortcut {
    /// As on the command line.
    pub name: &'static str,
    switch: fn(&mut Tuning) -> &mut bool,
    trouble: Trouble,
    /// The experiment, the row of its table, and the column.
    figure: (Experiment, &'static str, Statistic),
}

/// What must ail the network. If the setup has it already, its own amount stands.
#[derive(Clone, Copy, Debug)]
enum Trouble {
    None,
    Uneven,
    Stalls,
    FailingUploads,
}

impl Shortcut {
    /// All of them. Those that help only now and then are judged by the mean.
    pub const ALL: [Self; 11] = [
        Self {
            name: "prompt-publication",
            switch: |tuning| &mut tuning.prompt_publication,
            trouble: Trouble::None,
            figure: (Publication, OVERALL, Median),
        },
        Self {
            name: "upload-retry",
            switch: |tuning| &mut tuning.upload_retry,
            trouble: Trouble::FailingUploads,
            figure: (Publication, EVERYWHERE, Mean),
        },
        Self {
            name: "spare-introductions",
            switch: |tuning| &mut tuning.spare_introductions,
            trouble: Trouble::Uneven,
            figure: (Publication, POINTS, Mean),
        },
        Self {
            name: "pool",
            switch: |tuning| &mut tuning.pool,
            trouble: Trouble::None,
            figure: (Connection, TOTAL, Median),
        },
        Self {
            name: "event-driven",
            switch: |tuning| &mut tuning.event_driven,
            trouble: Trouble::None,
            figure: (Connection, TOTAL, Mean),
        },
        Self {
            name: "early-rendezvous",
            switch: |tuning| &mut tuning.early_rendezvous,
            trouble: Trouble::Stalls,
            figure: (Connection, WAIT, Mean),
        },
        Self {
            name: "learned-timeouts",
            switch: |tuning| &mut tuning.learned_timeouts,
            trouble: Trouble::Stalls,
            figure: (Connection, TOTAL, Mean),
        },
        Self {
            name: "second-point",
            switch: |tuning| &mut tuning.second_point,
            trouble: Trouble::Stalls,
            figure: (Connection, TOTAL, Mean),
        },
        Self {
            name: "parallel-introductions",
            switch: |tuning| &mut tuning.parallel_introductions,
            trouble: Trouble::Stalls,
            figure: (Connection, TOTAL, Mean),
        },
        Self {
            name: "kept-points",
            switch: |tuning| &mut tuning.kept_points,
            trouble: Trouble::None,
            figure: (Restart, REPLY, Median),
        },
        Self {
            name: "early-retry",
            switch: |tuning| &mut tuning.early_retry,
            trouble: Trouble::None,
            figure: (EarlyVisit, REPLY, Median),
        },
    ];

    /// The one with this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|shortcut| shortcut.name == name)
    }

    /// Switches it on or off.
    pub fn set(&self, tuning: &mut Tuning, on: bool) {
        *(self.switch)(tuning) = on;
    }

    /// Says so, if `tuning` does not have it as it is by default.
    pub(super) fn change_in(&self, mut tuning: Tuning) -> Option<String> {
        let on = *(self.switch)(&mut tuning);
        (on != *(self.switch)(&mut Tuning::default()))
            .then(|| format!("{} {}", if on { "With" } else { "Without" }, self.name))
    }

    pub(super) async fn measure(&self, testbed: &Testbed, setup: &Setup) -> Result<Section> {
        let mut setup = setup.clone();
        let (experiment, row, statistic) = self.figure;
        match self.trouble {
            Trouble::Uneven if setup.links.uneven.is_zero() => {
                setup.links.uneven = Duration::from_millis(200);
            }
            Trouble::Stalls if setup.stalling == 0.0 => setup.stalling = 0.1,
            Trouble::FailingUploads if setup.failing_uploads == 0.0 => setup.failing_uploads = 0.2,
            _ => {}
        }
        let mut section =
            Section { title: self.name.into(), compare_by: Some(statistic), ..Section::default() };
        for (side, on) in [("With", true), ("Without", false)] {
            self.set(&mut setup.tuning, on);
            let Section { title, series, .. } = experiment.run(testbed, &setup).await?;
            let series = series.into_iter().find(|series| series.name == row);
            section.series.push(Series::new(side, series.context("a row is missing")?.samples));
            section.note = format!("{title}: {}. {}", row.to_lowercase(), setup.describe_faults());
        }
        Ok(section)
    }
}
