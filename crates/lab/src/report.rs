//! The results of the latency experiments, and the ways to show them: text, CSV, JSON and a page.
//! `docs/development/lab.md` lists the fields.

mod data;
mod html;

use std::fmt;
use std::time::Duration;

use tearless_timing::text::{self, Cells};
pub use tearless_timing::{Sample, Series, Span, Statistic, Summary};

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
    /// The network, and its faults.
    pub conditions: String,
    /// When a sample was given up. In a comparison, every failure counts as this long.
    pub timeout: Duration,
    /// The experiments, in order.
    pub sections: Vec<Section>,
}

/// One statistic of a section's two series, in seconds.
#[derive(Clone, Debug)]
pub struct Comparison<'a> {
    /// The title of the section.
    pub name: &'a str,
    /// Which statistic is compared.
    pub statistic: Statistic,
    /// The names of the two series.
    pub sides: [&'a str; 2],
    /// The statistic of the first series.
    pub ours: f64,
    /// The statistic of the second.
    pub peer: f64,
}

impl Comparison<'_> {
    fn share(&self) -> Option<f64> {
        (self.peer > 0.0).then(|| self.ours / self.peer)
    }
}

impl Report {
    /// The comparison of each section that has one.
    pub fn comparisons(&self) -> Vec<Comparison<'_>> {
        self.sections.iter().filter_map(|section| self.compare(section)).collect()
    }

    /// Failures count as the timeout. Leaving them out would reward the side that fails its slow
    /// samples.
    fn compare<'a>(&self, section: &'a Section) -> Option<Comparison<'a>> {
        let statistic = section.compare_by?;
        let [ours, peer] = &section.series[..] else { return None };
        let value = |series: &Series| {
            let times = series.samples.iter().map(|it| it.as_ref().unwrap_or(&self.timeout));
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

    /// The table of comparisons, which is empty if nothing is compared.
    fn comparison_cells(&self) -> Cells {
        let comparisons = self.comparisons();
        let Some(first) = comparisons.first() else { return Cells::new() };
        let [ours, peer] = first.sides;
        let headings = ["Seconds", "By", ours, peer, "Gain", "Share"];
        let mut cells = vec![Vec::from(headings.map(String::from))];
        for row in &comparisons {
            cells.push(vec![
                row.name.to_owned(),
                row.statistic.heading().to_owned(),
                text::seconds(row.ours),
                text::seconds(row.peer),
                text::seconds(row.peer - row.ours),
                row.share().map_or("-".into(), |share| format!("{share:.2}")),
            ]);
        }
        cells
    }

    fn note_on_failures(&self) -> String {
        format!("A failure counts as {} s here.", self.timeout.as_secs())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.conditions)?;
        for section in &self.sections {
            write!(f, "\n{}. {}\n\n{}", section.title, section.note, text::table(&section.series))?;
            if !section.waterfall.is_empty() {
                write!(f, "\nThe median sample:\n\n{}", text::waterfall(&section.waterfall))?;
            }
        }
        let cells = self.comparison_cells();
        if !cells.is_empty() {
            write!(f, "\nSide by side. {}\n\n{}", self.note_on_failures(), text::align(&cells))?;
        }
        Ok(())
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
        Report { conditions: name.into(), timeout: 60 * SECOND, sections: vec![section] }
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
