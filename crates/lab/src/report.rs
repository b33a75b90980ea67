//! Measured times, and the ways to show them: text, CSV, JSON and a page.
//!
//! The table is that of "Tor Hidden Service Performance Analysis" by Dingledine, Loesing, Murdoch
//! and Wilms, with the 90th percentile added. Unlike theirs it keeps outliers.

mod data;
mod html;
mod summary;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

pub use data::seconds;
pub use summary::{Statistic, Summary};
pub use text::{table, waterfall};

/// How long something took, or why it failed.
pub type Sample = Result<Duration, String>;

/// All the samples of one time.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Series {
    pub name: String,
    pub samples: Vec<Sample>,
}

/// One bar of a waterfall. Its times count from the start of the whole.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Span {
    pub name: &'static str,
    pub from: Duration,
    pub to: Duration,
}

/// One experiment's results.
#[derive(Clone, Debug, Default)]
pub struct Section {
    /// What was measured.
    pub title: String,
    /// How, and whatever else the table cannot say.
    pub note: String,
    /// The table's rows.
    pub series: Vec<Series>,
    /// The steps of the sample whose total is the median, if there are steps.
    pub waterfall: Vec<Span>,
    /// If set, there are two series, and the first is compared with the second by this.
    pub compare_by: Option<Statistic>,
}

/// The results of one run.
#[derive(Clone, Debug)]
pub struct Report {
    /// The network, and what ailed it.
    pub conditions: String,
    /// When a sample was given up. In a comparison, every failure counts as this long.
    pub patience: Duration,
    /// The experiments, in order.
    pub sections: Vec<Section>,
}

/// One statistic of a section's two series, in seconds.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Comparison<'a> {
    pub name: &'a str,
    pub statistic: Statistic,
    pub sides: [&'a str; 2],
    pub ours: f64,
    pub peer: f64,
}

impl Comparison<'_> {
    fn share(&self) -> Option<f64> {
        (self.peer > 0.0).then(|| self.ours / self.peer)
    }
}

impl Span {
    /// How long it lasted.
    pub fn length(&self) -> Duration {
        self.to.saturating_sub(self.from)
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

    fn seconds(&self) -> Vec<f64> {
        self.samples.iter().flatten().map(Duration::as_secs_f64).collect()
    }

    /// Of the samples that did not fail, if there are any.
    pub fn summary(&self) -> Option<Summary> {
        Summary::of(self.seconds())
    }

    /// How many samples failed.
    pub fn failed(&self) -> usize {
        self.samples.iter().filter(|sample| sample.is_err()).count()
    }

    fn failures(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for reason in self.samples.iter().filter_map(|sample| sample.as_ref().err()) {
            *counts.entry(reason.as_str()).or_default() += 1;
        }
        counts
    }
}

impl Report {
    /// Those of the sections that have one.
    pub fn comparisons(&self) -> Vec<Comparison<'_>> {
        self.sections.iter().filter_map(|section| self.compare(section)).collect()
    }

    /// Leaving failures out would reward the side that fails its slow samples.
    fn compare<'a>(&self, section: &'a Section) -> Option<Comparison<'a>> {
        let (statistic, [ours, peer]) = (section.compare_by?, &section.series[..]) else {
            return None;
        };
        let value = |series: &Series| {
            let times = series.samples.iter().map(|it| it.as_ref().unwrap_or(&self.patience));
            Some(Summary::of(times.map(Duration::as_secs_f64).collect())?.get(statistic))
        };
        Some(Comparison {
            name: &section.title,
            statistic,
            sides: [&ours.name, &peer.name],
            ours: value(ours)?,
            peer: value(peer)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn report(name: &str, ours: Vec<Sample>) -> Report {
        let section = Section {
            title: name.into(),
            note: name.into(),
            series: vec![Series::new(name, ours), Series::new("peer", [Ok(4 * SECOND)])],
            waterfall: vec![Span { name: "<step>", from: Duration::ZERO, to: SECOND }],
            compare_by: Some(Statistic::Median),
        };
        Report { conditions: name.into(), patience: 60 * SECOND, sections: vec![section] }
    }

    #[test]
    fn a_failure_is_counted_beside_the_table_and_as_slow_in_a_comparison() {
        let report = report("ours", vec![Ok(SECOND), Err("lost".into()), Err("lost".into())]);
        let json = report.json();
        let series = &json["sections"][0]["series"][0];
        assert_eq!((&series["max"], &series["failed"]), (&1.0.into(), &2.into()));
        assert_eq!(series["samples"], serde_json::json!([1.0, null, null]));
        assert_eq!(series["failures"]["lost"], 2);
        assert_eq!(json["rows"][0]["ours"], 60.0);
        assert_eq!(json["rows"][0]["share"], 15.0);
        assert!(report.to_string().contains("2 × lost"));
    }

    #[test]
    fn a_series_in_which_everything_failed_can_be_shown_every_way() {
        let report = report("ours", vec![Err("lost".into())]);
        assert!(report.csv().contains("\r\nours,ours,1,1,,,,,,,,,1 × lost\r\n"));
        assert!(report.json()["sections"][0]["series"][0]["median"].is_null());
        assert!(![report.to_string(), report.html()].iter().any(|text| text.contains("NaN")));
    }

    #[test]
    fn text_stays_text_in_the_page() {
        let hostile = r#""><script>alert('&')</script>"#;
        let page = report(hostile, vec![Ok(SECOND), Err(hostile.into())]).html();
        assert!(!page.contains("<script") && !page.contains("<step"));
        assert!(page.contains("&quot;&gt;&lt;script&gt;alert(&#39;&amp;&#39;)"));
    }

    #[test]
    fn text_stays_text_in_a_spreadsheet() {
        let csv = report("=SUM(1,\"2\")\n", vec![Ok(SECOND)]).csv();
        assert!(csv.contains("\r\n\"'=SUM(1,\"\"2\"\")\n\",peer,1,0,4.000000,"), "{csv}");
    }
}
