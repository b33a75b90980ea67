//! What a flood came to, as a table and as JSON.

use std::fmt;
use std::time::Duration;

use serde_json::{Map, Value, json};

/// A kind of visitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Our client, with a full wallet.
    Pass,
    /// Our client, with no passes.
    Work,
    /// Stock tor.
    Stock,
}

impl Class {
    pub(super) const ALL: [Self; 3] = [Self::Pass, Self::Work, Self::Stock];

    /// As in the table and the JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Work => "work",
            Self::Stock => "stock",
        }
    }
}

/// Times count from the start of the flood.
#[derive(Clone, Copy)]
pub(super) struct Visit {
    pub(super) class: Class,
    pub(super) at: Duration,
    /// `None` if the page did not come in time.
    pub(super) took: Option<Duration>,
}

/// The counts are totals so far.
pub(super) struct Sample {
    pub(super) at: Duration,
    pub(super) offered: u64,
    pub(super) delivered: u64,
    pub(super) effort: u32,
}

/// All that was measured.
pub struct Outcome {
    pub(super) lasted: Duration,
    pub(super) offered: u64,
    pub(super) delivered: u64,
    pub(super) calm_median: Duration,
    /// The median download on an open circuit, before the flood and during it.
    pub(super) open_circuit: [Option<Duration>; 2],
    /// The fall in the pass holders' wallet.
    pub(super) passes_spent: Option<usize>,
    pub(super) hoard_ran_out: Option<Duration>,
    pub(super) raised_after: Option<Duration>,
    pub(super) recovery: Option<Duration>,
    pub(super) cpu: Duration,
    pub(super) peak_memory: u64,
    pub(super) patience: Duration,
    pub(super) visits: Vec<Visit>,
    pub(super) samples: Vec<Sample>,
}

/// One class's visits.
struct Row {
    class: Class,
    tried: usize,
    served: usize,
    /// Of those served.
    median: Option<Duration>,
}

pub(super) fn median(mut times: Vec<Duration>) -> Option<Duration> {
    times.sort_unstable();
    let [low, high] = [times.len().checked_sub(1)? / 2, times.len() / 2].map(|at| times[at]);
    Some((low + high) / 2)
}

fn rounded(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn milliseconds(time: Duration) -> f64 {
    rounded(time.as_secs_f64() * 1e3)
}

impl Outcome {
    fn rows(&self) -> impl Iterator<Item = Row> {
        let row = |class| {
            let visits = self.visits.iter().filter(|visit| visit.class == class);
            let times: Vec<_> = visits.clone().filter_map(|visit| visit.took).collect();
            Row { class, tried: visits.count(), served: times.len(), median: median(times) }
        };
        Class::ALL.into_iter().map(row).filter(|row| row.tried > 0)
    }

    fn per_second(&self, count: u64) -> f64 {
        (count as f64 / self.lasted.as_secs_f64()).round()
    }

    /// All the service's CPU time, visitors included, for each request that was passed on to it.
    fn cpu_microseconds(&self) -> f64 {
        rounded(self.cpu.as_secs_f64() * 1e6 / self.delivered.max(1) as f64)
    }

    fn peak_mebibytes(&self) -> f64 {
        rounded(self.peak_memory as f64 / f64::from(1 << 20))
    }

    /// With the fields that `docs/flood.md` lists.
    pub fn json(&self) -> Value {
        let class = |Row { class, tried, served, median }| {
            let median_ms = median.map(milliseconds);
            (
                class.name().to_owned(),
                json!({ "tried": tried, "served": served, "median_ms": median_ms }),
            )
        };
        let seconds = |time: Duration| rounded(time.as_secs_f64());
        json!({
            "seconds": seconds(self.lasted),
            "offered_per_s": self.per_second(self.offered),
            "delivered_per_s": self.per_second(self.delivered),
            "calm_median_ms": milliseconds(self.calm_median),
            "open_circuit": {
                "calm_ms": self.open_circuit[0].map(milliseconds),
                "flood_ms": self.open_circuit[1].map(milliseconds),
            },
            "passes_spent": self.passes_spent,
            "hoard_ran_out_s": self.hoard_ran_out.map(seconds),
            "raised_after_s": self.raised_after.map(seconds),
            "highest_effort": self.samples.iter().map(|sample| sample.effort).max(),
            "recovery_s": self.recovery.map(seconds),
            "visitors": self.rows().map(class).collect::<Map<_, _>>(),
            "service": {
                "cpu_us_per_request": self.cpu_microseconds(),
                "peak_rss_mib": self.peak_mebibytes(),
            },
        })
    }

    /// Who got in.
    pub fn visitors_table(&self) -> String {
        let mut table =
            format!("  {:<10}{:>6}{:>8}{:>12}\n", "VISITORS", "TRIED", "SERVED", "MEDIAN");
        for Row { class, tried, served, median } in self.rows() {
            let median = median.map_or("-".into(), |time| format!("{:.1} ms", milliseconds(time)));
            table += &format!("  {:<10}{tried:>6}{served:>8}{median:>12}\n", class.name());
        }
        table
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let after = |time: Option<Duration>, otherwise: &str| {
            time.map_or(otherwise.into(), |time| format!("after {:.1} s", time.as_secs_f64()))
        };
        writeln!(f, "{}", self.visitors_table())?;
        let (offered, delivered) = (self.per_second(self.offered), self.per_second(self.delivered));
        let lasted = self.lasted.as_secs();
        writeln!(f, "  Flood          {offered} a second for {lasted} s, {delivered} passed on")?;
        writeln!(f, "  Calm median    {:.1} ms", milliseconds(self.calm_median))?;
        if let [Some(calm), Some(flood)] = self.open_circuit.map(|time| time.map(milliseconds)) {
            writeln!(f, "  Open circuit   {flood:.1} ms a download, against {calm:.1} when calm")?;
        }
        if let Some(count) = self.passes_spent {
            writeln!(f, "  Passes spent   {count}")?;
        }
        if self.hoard_ran_out.is_some() {
            writeln!(f, "  Hoard ran out  {}", after(self.hoard_ran_out, ""))?;
        }
        writeln!(f, "  Effort raised  {}", after(self.raised_after, "not during the flood"))?;
        writeln!(f, "  Recovered      {}", after(self.recovery, "not within 30 s"))?;
        let (cpu, memory) = (self.cpu_microseconds(), self.peak_mebibytes());
        writeln!(f, "  Service        {cpu:.1} µs of CPU a request, {memory:.1} MiB at most")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_visit_counts_as_tried_and_has_no_part_in_the_median() {
        let ms = Duration::from_millis;
        let visit = |class, took: Option<u64>| Visit { class, at: ms(0), took: took.map(ms) };
        let work = [Some(40), None, Some(10)].map(|took| visit(Class::Work, took));
        let outcome = Outcome {
            lasted: ms(2000),
            offered: 1000,
            delivered: 500,
            calm_median: ms(7),
            open_circuit: [None; 2],
            passes_spent: None,
            hoard_ran_out: None,
            raised_after: None,
            recovery: Some(ms(300)),
            cpu: ms(25),
            peak_memory: 3 << 19,
            patience: ms(30_000),
            visits: [&work[..], &[visit(Class::Stock, None)]].concat(),
            samples: Vec::new(),
        };
        let json = outcome.json();
        let visitors = json!({
            "work": { "tried": 3, "served": 2, "median_ms": 25.0 },
            "stock": { "tried": 1, "served": 0, "median_ms": null },
        });
        assert_eq!((&json["visitors"], &json["offered_per_s"]), (&visitors, &json!(500.0)));
        assert_eq!(json["service"], json!({ "cpu_us_per_request": 50.0, "peak_rss_mib": 1.5 }));
    }
}
