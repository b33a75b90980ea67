//! For a terminal. The page shows the same cells.

use std::fmt;

use super::{Comparison, Report, Series, Span, Statistic};

const BAR_COLUMNS: f64 = 40.0;

/// A table's cells, headings first. The first column names the rows.
pub(super) type Cells = Vec<Vec<String>>;

/// To the millisecond, until that would be more digits than mean anything.
pub(super) fn seconds(value: f64) -> String {
    let decimals = if value.abs() < 100.0 { 3 } else { 1 };
    format!("{value:.decimals$}")
}

pub(super) fn statistics(series: &[Series]) -> Cells {
    let headings = ["Seconds", "N", "Failed"].into_iter();
    let headings = headings.chain(Statistic::ALL.map(Statistic::heading)).map(String::from);
    let row = |series: &Series| {
        let summary = series.summary();
        let value =
            |statistic| summary.as_ref().map_or("-".into(), |it| seconds(it.get(statistic)));
        let counts = [series.samples.len(), series.failed()].map(|count| count.to_string());
        [series.name.clone()].into_iter().chain(counts).chain(Statistic::ALL.map(value)).collect()
    };
    [headings.collect()].into_iter().chain(series.iter().map(row)).collect()
}

/// Empty if nothing is compared.
pub(super) fn comparisons(report: &Report) -> Cells {
    let all = report.comparisons();
    let headings = all.first().map(|Comparison { sides: [ours, peer], .. }| {
        ["Seconds", "By", ours, peer, "Gain", "Share"].map(String::from).into()
    });
    let row = |it: &Comparison<'_>| {
        let times = [it.ours, it.peer, it.peer - it.ours].map(seconds);
        let share = it.share().map_or("-".into(), |share| format!("{share:.2}"));
        let names = [it.name, it.statistic.heading()].map(String::from);
        names.into_iter().chain(times).chain([share]).collect()
    };
    headings.into_iter().chain(all.iter().map(row)).collect()
}

/// Each reason for which `series` had failures, with its count.
pub(super) fn reasons(series: &Series) -> impl Iterator<Item = String> {
    series.failures().into_iter().map(|(reason, count)| format!("{count} × {reason}"))
}

pub(super) fn failures(series: &[Series]) -> impl Iterator<Item = String> {
    series.iter().flat_map(|it| reasons(it).map(|reason| format!("{}: {reason}", it.name)))
}

fn align(cells: &Cells) -> String {
    let width = |column: usize| {
        cells.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("  {text:<0$}", width(0)),
        _ => format!("  {text:>0$}", width(column)),
    };
    cells.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>() + "\n").collect()
}

/// The paper's table, and under it the reasons for failures.
pub fn table(series: &[Series]) -> String {
    let failures: String = failures(series).map(|line| format!("  {line}\n")).collect();
    align(&statistics(series)) + &failures
}

/// A line for each span, with a bar that shows when it ran.
pub fn waterfall(spans: &[Span]) -> String {
    let end = spans.iter().map(|span| span.to).max().unwrap_or_default().as_secs_f64().max(1e-9);
    let times = |span: &Span| {
        let [start, took] = [span.from, span.length()].map(|time| seconds(time.as_secs_f64()));
        vec![span.name.to_owned(), start, took]
    };
    let bar = |span: &Span| {
        let [from, to] =
            [span.from, span.to].map(|at| (at.as_secs_f64() / end * BAR_COLUMNS).round() as usize);
        let bar = if to > from { "█".repeat(to - from) } else { "▏".into() };
        format!("  {}{bar}", " ".repeat(from))
    };
    let headings = ["Seconds", "Start", "Took"].map(String::from).into();
    let rows = align(&[headings].into_iter().chain(spans.iter().map(times)).collect());
    let bars = [String::new()].into_iter().chain(spans.iter().map(bar));
    rows.lines().zip(bars).map(|(row, bar)| format!("{row}{bar}\n")).collect()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.conditions)?;
        for section in &self.sections {
            write!(f, "\n{}. {}\n\n{}", section.title, section.note, table(&section.series))?;
            if !section.waterfall.is_empty() {
                write!(f, "\nThe median sample:\n\n{}", waterfall(&section.waterfall))?;
            }
        }
        let comparisons = comparisons(self);
        if !comparisons.is_empty() {
            write!(f, "\nSide by side. {}\n\n{}", self.rule(), align(&comparisons))?;
        }
        Ok(())
    }
}

impl Report {
    pub(super) fn rule(&self) -> String {
        format!("A failure counts as {} s here.", self.patience.as_secs())
    }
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
