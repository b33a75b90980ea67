//! An outcome as text and as JSON.

use std::fmt;
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::outcome::{LabLoad, Stall, Visit, median};
use super::{Class, Outcome};

/// From this share of its cores on, the lab's own queues are in the figures.
const LAB_BOUND: f64 = 0.9;

/// One class's visits.
struct Row {
    class: Class,
    tried: usize,
    served: usize,
    /// The median time of those that were served.
    median: Option<Duration>,
}

fn rows(visits: &[Visit]) -> impl Iterator<Item = Row> {
    let row = |class| {
        let visits = visits.iter().filter(|visit| visit.class == class);
        let times: Vec<_> = visits.clone().filter_map(|visit| visit.took).collect();
        Row { class, tried: visits.count(), served: times.len(), median: median(times) }
    };
    Class::ALL.into_iter().map(row).filter(|row| row.tried > 0)
}

fn rounded(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn milliseconds(time: Duration) -> f64 {
    rounded(time.as_secs_f64() * 1e3)
}

fn seconds(time: Duration) -> f64 {
    rounded(time.as_secs_f64())
}

fn percent(share: f64) -> f64 {
    (100.0 * share).round()
}

/// Each class's figures, and the one that `more` gives as `field`.
fn visitors_json(visits: &[Visit], field: &str, more: impl Fn(Class) -> Option<f64>) -> Value {
    let entry = |Row { class, tried, served, median }| {
        let median = median.map(milliseconds);
        let figures =
            json!({ "tried": tried, "served": served, "median_ms": median, field: more(class) });
        (class.name().to_owned(), figures)
    };
    rows(visits).map(entry).collect::<Map<_, _>>().into()
}

/// The same as a table, whose last column has `heading`.
fn visitors_table(visits: &[Visit], heading: &str, more: impl Fn(Class) -> String) -> String {
    let mut table =
        format!("  {:<10}{:>6}{:>8}{:>12}{heading:>12}\n", "VISITORS", "TRIED", "SERVED", "MEDIAN");
    for Row { class, tried, served, median } in rows(visits) {
        let name = class.name();
        let median = cell(median);
        let more = more(class);
        table += &format!("  {name:<10}{tried:>6}{served:>8}{median:>12}{more:>12}\n");
    }
    table
}

fn cell(time: Option<Duration>) -> String {
    time.map_or("-".into(), |time| format!("{:.1} ms", milliseconds(time)))
}

impl Stall {
    fn json(&self) -> Value {
        let from = |class| self.all_served_from(class).map(seconds);
        json!({
            "at_s": seconds(self.at),
            "seconds": seconds(self.length),
            "visitors": visitors_json(&self.visits, "all_served_from_s", from),
        })
    }

    fn table(&self) -> String {
        let from = |class| {
            self.all_served_from(class).map_or("-".into(), |time| format!("{} s", seconds(time)))
        };
        let table = visitors_table(&self.visits, "ALL FROM", from);
        format!("  After a stall of {} s:\n{table}", self.length.as_secs())
    }
}

impl Outcome {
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

    /// The outcome as JSON, with the fields that `docs/development/lab.md` lists.
    pub fn json(&self) -> Value {
        let calm = |class| self.calm.median(class).map(milliseconds);
        let lab = self.lab_load();
        json!({
            "seconds": seconds(self.lasted),
            "offered_per_s": self.per_second(self.offered),
            "delivered_per_s": self.per_second(self.delivered),
            "calm_median_ms": milliseconds(self.calm_median()),
            "open_circuit": {
                "calm_ms": self.calm.download.map(milliseconds),
                "flood_ms": self.download.map(milliseconds),
            },
            "passes_spent": self.passes_spent,
            "hoard_ran_out_s": self.hoard_ran_out.map(seconds),
            "raised_after_s": self.raised_after().map(seconds),
            "calm_effort": self.calm.effort,
            "highest_effort": self.samples.iter().map(|sample| sample.effort).max(),
            "most_introduction_points": self.samples.iter().map(|sample| sample.points).max(),
            "recovery_s": self.recovery.map(seconds),
            "visitors": visitors_json(&self.visits, "calm_median_ms", calm),
            "stall": self.stall.as_ref().map(Stall::json),
            "service": {
                "cpu_us_per_request": self.cpu_microseconds(),
                "peak_rss_mib": self.peak_mebibytes(),
                "busy_percent": percent(self.cpu.div_duration_f64(self.lasted)),
            },
            "status": self.status,
            "lab": { "busy_percent": percent(lab.overall), "busiest_percent": percent(lab.busiest) },
        })
    }

    /// A table of how many visitors of each class got in, and how quickly.
    pub fn visitors_table(&self) -> String {
        visitors_table(&self.visits, "WHEN CALM", |class| cell(self.calm.median(class)))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let after = |time: Option<Duration>, otherwise: &str| {
            time.map_or(otherwise.into(), |time| format!("after {:.1} s", time.as_secs_f64()))
        };
        writeln!(f, "{}", self.visitors_table())?;
        if let Some(stall) = &self.stall {
            writeln!(f, "{}", stall.table())?;
        }
        let offered = self.per_second(self.offered);
        let delivered = self.per_second(self.delivered);
        let lasted = self.lasted.as_secs();
        writeln!(f, "  Flood          {offered} a second for {lasted} s, {delivered} passed on")?;
        if let Some(calm) = self.calm.download.map(milliseconds)
            && let Some(flood) = self.download.map(milliseconds)
        {
            writeln!(f, "  Open circuit   {flood:.1} ms a download, against {calm:.1} when calm")?;
        }
        if let Some(count) = self.passes_spent {
            writeln!(f, "  Passes spent   {count}")?;
        }
        if self.hoard_ran_out.is_some() {
            writeln!(f, "  Hoard ran out  {}", after(self.hoard_ran_out, ""))?;
        }
        writeln!(f, "  Effort raised  {}", after(self.raised_after(), "not during the flood"))?;
        writeln!(f, "  Recovered      {}", after(self.recovery, "not within 30 s"))?;
        let cpu = self.cpu_microseconds();
        let memory = self.peak_mebibytes();
        writeln!(f, "  Service        {cpu:.1} µs of CPU a request, {memory:.1} MiB at most")?;
        let LabLoad { overall, busiest } = self.lab_load();
        write!(f, "  Lab's cores    {}% busy, {}% at most", percent(overall), percent(busiest))?;
        let is_bound = busiest >= LAB_BOUND;
        writeln!(f, "{}", if is_bound { ", so its own queues are in these figures" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flood::cores::CoreTime;
    use crate::flood::outcome::{Calm, Sample};

    const MS: fn(u64) -> Duration = Duration::from_millis;

    fn visit(class: Class, at: u64, took: Option<u64>) -> Visit {
        Visit { class, at: MS(at), took: took.map(MS) }
    }

    #[test]
    fn a_failed_visit_counts_as_tried_and_has_no_part_in_the_median() {
        let work = [Some(40), None, Some(10)].map(|took| visit(Class::Work, 0, took));
        let outcome = Outcome {
            lasted: MS(2000),
            offered: 1000,
            delivered: 500,
            calm: Calm { medians: vec![(Class::Work, MS(7))], ..Calm::default() },
            cpu: MS(25),
            peak_memory: 3 << 19,
            visits: [&work[..], &[visit(Class::Stock, 0, None)]].concat(),
            ..Outcome::default()
        };
        let json = outcome.json();
        let visitors = json!({
            "work": { "tried": 3, "served": 2, "median_ms": 25.0, "calm_median_ms": 7.0 },
            "stock": { "tried": 1, "served": 0, "median_ms": null, "calm_median_ms": null },
        });
        assert_eq!((&json["visitors"], &json["offered_per_s"]), (&visitors, &json!(500.0)));
        let service =
            json!({ "cpu_us_per_request": 50.0, "peak_rss_mib": 1.5, "busy_percent": 1.0 });
        assert_eq!(json["service"], service);
    }

    #[test]
    fn service_is_back_after_a_stall_only_once_no_later_visit_fails() {
        let visits = vec![
            visit(Class::Work, 3000, Some(1)),
            visit(Class::Work, 4000, None),
            visit(Class::Work, 5000, Some(1)),
            visit(Class::Work, 6000, Some(1)),
            visit(Class::Stock, 3000, Some(1)),
            visit(Class::Stock, 4000, None),
        ];
        let json = Stall { at: MS(1000), length: MS(2000), visits }.json();
        assert_eq!(json["visitors"]["work"]["all_served_from_s"], 2.0);
        assert!(json["visitors"]["stock"]["all_served_from_s"].is_null());
    }

    #[test]
    fn a_standing_effort_is_no_raise_and_a_busy_stretch_is_not_averaged_away() {
        let sample = |(second, effort, busy): (u64, u32, u64)| Sample {
            at: MS(1000 * second),
            effort,
            lab_time: CoreTime { busy, all: 100 * second },
            ..Sample::default()
        };
        let outcome = Outcome {
            lasted: MS(10_000),
            calm: Calm { effort: 8, ..Calm::default() },
            samples: [(0, 8, 0), (5, 16, 500), (10, 16, 600)].map(sample).into(),
            ..Outcome::default()
        };
        let json = outcome.json();
        assert_eq!(json["raised_after_s"], 5.0);
        assert_eq!(json["lab"], json!({ "busy_percent": 60.0, "busiest_percent": 100.0 }));
        assert!(outcome.to_string().contains("its own queues"));
    }
}
