//! The samples of one time, the spans of a waterfall, and both as JSON. JSON gives times in seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::summary::{Statistic, Summary};

/// How long something took, or why it failed.
pub type Sample = Result<Duration, String>;

/// All the samples of one time.
#[derive(Clone, Debug)]
pub struct Series {
    /// What was timed.
    pub name: String,
    /// The samples, those that failed among them.
    pub samples: Vec<Sample>,
}

/// One step of a visit, which is one bar of a waterfall.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// The name of the step.
    pub name: &'static str,
    /// When the step began, counted from the start of the visit.
    pub from: Duration,
    /// When it ended, counted likewise.
    pub to: Duration,
}

impl Span {
    /// How long the step lasted.
    pub fn length(&self) -> Duration {
        self.to.saturating_sub(self.from)
    }

    /// Its name, start and length.
    pub fn json(&self) -> Value {
        json!({ "name": self.name, "start": seconds(&self.from), "took": seconds(&self.length()) })
    }
}

impl Series {
    /// A series of these samples.
    pub fn new(name: impl Into<String>, samples: impl IntoIterator<Item = Sample>) -> Self {
        Self { name: name.into(), samples: samples.into_iter().collect() }
    }

    /// One series for each of the steps called `names` that any of `waterfalls` has.
    pub fn of_steps(names: &[&str], waterfalls: &[&[Span]]) -> Vec<Self> {
        let series = |name: &&str| {
            let spans = waterfalls.iter().copied().flatten().filter(|span| span.name == *name);
            Self::new(*name, spans.map(|span| Ok(span.length())))
        };
        names.iter().map(series).filter(|series| !series.samples.is_empty()).collect()
    }

    /// The samples that did not fail, in seconds.
    pub fn seconds(&self) -> Vec<f64> {
        self.samples.iter().flatten().map(Duration::as_secs_f64).collect()
    }

    /// The statistics of the samples that did not fail, if there are any.
    pub fn summary(&self) -> Option<Summary> {
        Summary::of(self.seconds())
    }

    /// How many samples failed.
    pub fn failed(&self) -> usize {
        self.samples.iter().filter(|sample| sample.is_err()).count()
    }

    /// How many samples failed for each reason.
    pub(crate) fn failures(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for reason in self.samples.iter().filter_map(|sample| sample.as_ref().err()) {
            *counts.entry(reason.as_str()).or_default() += 1;
        }
        counts
    }

    /// Its statistics and samples. A sample that failed is `null`.
    pub fn json(&self) -> Value {
        let samples = self.samples.iter().map(|sample| sample.as_ref().ok().map(seconds));
        let mut object = json!({
            "name": self.name,
            "count": self.samples.len(),
            "failed": self.failed(),
            "failures": self.failures(),
            "samples": Value::from_iter(samples),
        });
        let summary = self.summary();
        for statistic in Statistic::ALL {
            let value = summary.as_ref().map(|summary| rounded(summary.get(statistic)));
            object[statistic.key()] = value.into();
        }
        object
    }
}

/// Rounds to the six decimals that the JSON has.
pub fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

/// A time as the JSON has it.
pub fn seconds(time: &Duration) -> f64 {
    rounded(time.as_secs_f64())
}
