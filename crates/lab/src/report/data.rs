//! For programs: the table as CSV (RFC 4180), and everything as JSON. Times are in seconds.

use serde_json::{Value, json};
use tearless_timing::{rounded, text};

use super::{Comparison, Report, Section, Series, Span, Statistic};

impl Report {
    /// The report as CSV, with a line for each series.
    pub fn csv(&self) -> String {
        let keys = Statistic::ALL.map(Statistic::key).join(",");
        let mut csv = format!("experiment,time,count,failed,{keys},failures\r\n");
        for section in &self.sections {
            for series in &section.series {
                let summary = series.summary();
                let value =
                    |statistic| summary.as_ref().map(|it| format!("{:.6}", it.get(statistic)));
                csv += &format!(
                    "{},{},{},{},{},{}\r\n",
                    field(&section.title),
                    field(&series.name),
                    series.samples.len(),
                    series.failed(),
                    Statistic::ALL.map(|statistic| value(statistic).unwrap_or_default()).join(","),
                    field(&Vec::from_iter(text::reasons(series)).join("; ")),
                );
            }
        }
        csv
    }

    /// The report as JSON, with every sample. `rows` has the comparisons, in the form that the
    /// benchmarks use.
    pub fn json(&self) -> Value {
        let section = |section: &Section| {
            json!({
                "title": section.title,
                "note": section.note,
                "series": Value::from_iter(section.series.iter().map(Series::json)),
                "waterfall": Value::from_iter(section.waterfall.iter().map(Span::json)),
            })
        };
        let row = |row: &Comparison<'_>| {
            json!({
                "name": row.name,
                "statistic": row.statistic.key(),
                "ours": rounded(row.ours),
                "peer": rounded(row.peer),
                "unit": "s",
                "share": row.share().map(rounded),
            })
        };
        json!({
            "conditions": self.conditions,
            "sections": Value::from_iter(self.sections.iter().map(section)),
            "rows": Value::from_iter(self.comparisons().iter().map(row)),
        })
    }
}

fn field(text: &str) -> String {
    // A spreadsheet would run it as a formula, quoted or not.
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    match text.contains([',', ';', '"', '\t', '\r', '\n']) {
        true => format!("\"{guard}{}\"", text.replace('"', "\"\"")),
        false => format!("{guard}{text}"),
    }
}
