//! Tables and waterfalls for a terminal. The lab's HTML page shows the same cells.

use crate::series::{Series, Span};
use crate::summary::Statistic;

const BAR_COLUMNS: f64 = 40.0;

/// A table's cells, headings first. The first column names the rows.
pub type Cells = Vec<Vec<String>>;

/// Shows seconds to the millisecond, until that would be more digits than mean anything.
pub fn seconds(value: f64) -> String {
    let decimals = if value.abs() < 100.0 { 3 } else { 1 };
    format!("{value:.decimals$}")
}

/// A row of statistics for each series.
pub fn statistics(all: &[Series]) -> Cells {
    let mut headings = Vec::from(["Seconds", "N", "Failed"].map(String::from));
    headings.extend(Statistic::ALL.map(|statistic| statistic.heading().to_owned()));
    let mut cells = vec![headings];
    for series in all {
        let summary = series.summary();
        let count = series.samples.len();
        let mut row = vec![series.name.clone(), count.to_string(), series.failed().to_string()];
        row.extend(Statistic::ALL.map(|statistic| match &summary {
            Some(summary) => seconds(summary.get(statistic)),
            None => "-".into(),
        }));
        cells.push(row);
    }
    cells
}

/// Each reason for which `series` had failures, with its count.
pub fn reasons(series: &Series) -> impl Iterator<Item = String> {
    series.failures().into_iter().map(|(reason, count)| format!("{count} × {reason}"))
}

/// The same for several series, each line with the name of its own.
pub fn failures(all: &[Series]) -> impl Iterator<Item = String> {
    all.iter().flat_map(|series| reasons(series).map(|reason| format!("{}: {reason}", series.name)))
}

/// Lays a table out, with the first column flush left and the others flush right.
pub fn align(cells: &Cells) -> String {
    let width = |column: usize| {
        cells.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("  {text:<0$}", width(0)),
        _ => format!("  {text:>0$}", width(column)),
    };
    cells.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>() + "\n").collect()
}

/// The table of statistics, and under it the reasons for failures.
pub fn table(series: &[Series]) -> String {
    let failures: String = failures(series).map(|line| format!("  {line}\n")).collect();
    align(&statistics(series)) + &failures
}

/// A line for each span, with a bar that shows when it ran.
pub fn waterfall(spans: &[Span]) -> String {
    let end = spans.iter().map(|span| span.to).max().unwrap_or_default().as_secs_f64().max(1e-9);
    let mut cells = vec![Vec::from(["Seconds", "Start", "Took"].map(String::from))];
    let mut bars = vec![String::new()];
    for span in spans {
        let start = seconds(span.from.as_secs_f64());
        let took = seconds(span.length().as_secs_f64());
        cells.push(vec![span.name.to_owned(), start, took]);

        let from = (span.from.as_secs_f64() / end * BAR_COLUMNS).round() as usize;
        let to = (span.to.as_secs_f64() / end * BAR_COLUMNS).round() as usize;
        let bar = if to > from { "█".repeat(to - from) } else { "▏".into() };
        bars.push(format!("  {}{bar}", " ".repeat(from)));
    }
    align(&cells).lines().zip(bars).map(|(row, bar)| format!("{row}{bar}\n")).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_bar_begins_and_ends_in_proportion() {
        let span = |name, from, to| Span {
            name,
            from: Duration::from_millis(from),
            to: Duration::from_millis(to),
        };
        let text = waterfall(&[span("first", 0, 100), span("none", 100, 100), span("b", 100, 400)]);
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(lines[1], format!("  first    0.000  0.100  {}", "█".repeat(10)));
        assert_eq!(lines[2], format!("  none     0.100  0.000  {}▏", " ".repeat(10)));
        assert_eq!(lines[3], format!("  b        0.100  0.300  {:>40}", "█".repeat(30)));
    }
}
