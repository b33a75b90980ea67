//! What a probe found: a verdict for a monitor, and the steps for a person.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Value, json};
use tearless_onion::ConnectError;
use tearless_onion::events::Stage;
use tearless_onion::inspect::Offer;
use tearless_timing::steps::NAMES;
use tearless_timing::{self as timing, Series, Span, Statistic};

use super::blame;
use super::target::Target;

/// A visit can have hundreds of failed attempts, and the last say the most.
const SETBACKS_SHOWN: usize = 8;
/// The name of the time from a failed visit's last step to its end.
pub(super) const IN_VAIN: &str = "In vain";

/// The exit codes of Nagios plugins, which other monitors follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Ok,
    Warning,
    Critical,
    /// Says nothing about the service.
    Unknown,
}

pub(super) struct Visit {
    pub(super) took: Duration,
    pub(super) failure: Option<ConnectError>,
    /// Whether it was the time limit that ended it.
    pub(super) was_cut_short: bool,
    /// The handshake and the cipher that it agreed on with the service, if it connected.
    pub(super) protection: Option<String>,
    /// What the latest descriptor offers, if the probe has read one.
    pub(super) offer: Option<Offer>,
    /// Those that it finished.
    pub(super) steps: Vec<Span>,
    /// The attempts that failed on the way: when, at what, and why.
    pub(super) setbacks: Vec<(Duration, Stage, String)>,
}

pub(super) struct Findings {
    pub(super) target: Target,
    pub(super) bootstrap: Duration,
    pub(super) visits: Vec<Visit>,
    pub(super) slow: Option<Duration>,
}

impl Status {
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Critical => "critical",
            Self::Unknown => "unknown",
        }
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> Self {
        Self::from(status as u8)
    }
}

fn explain(stage: Stage, reason: &str) -> String {
    format!("while {}: {reason}", stage.activity())
}

impl Visit {
    fn json(&self) -> Value {
        let trouble =
            |stage: Stage, reason: &str| json!({ "step": stage.name(), "reason": reason });
        let setback = |(at, stage, reason): &(Duration, Stage, String)| {
            let mut setback = trouble(*stage, reason);
            setback["at"] = timing::seconds(at).into();
            setback
        };
        json!({
            "took": timing::seconds(&self.took),
            "failure": self.failure.as_ref().map(|it| trouble(it.stage, &it.failure.to_string())),
            "protection": self.protection,
            "steps": Value::from_iter(self.steps.iter().map(Span::json)),
            "setbacks": Value::from_iter(self.setbacks.iter().map(setback)),
        })
    }

    /// Its steps, and after a failure the rest of its time.
    pub(super) fn spans(&self) -> Vec<Span> {
        let from = self.steps.iter().map(|step| step.to).max().unwrap_or_default();
        let rest = self.failure.as_ref().map(|_| Span { name: IN_VAIN, from, to: self.took });
        self.steps.iter().cloned().chain(rest).collect()
    }

    fn show_steps(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{}", timing::waterfall(&self.spans()))?;
        if !self.setbacks.is_empty() {
            writeln!(f, "\nTries that failed: {}", self.setbacks.len())?;
        }
        for (at, stage, reason) in self.setbacks.iter().rev().take(SETBACKS_SHOWN).rev() {
            writeln!(f, "  at {:.3} s, {}", at.as_secs_f64(), explain(*stage, reason))?;
        }
        Ok(())
    }
}

impl fmt::Display for Visit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let took = self.took.as_secs_f64();
        match &self.failure {
            None => write!(f, "connected in {took:.3} s"),
            Some(it) => {
                write!(f, "failed after {took:.3} s {}", explain(it.stage, &it.failure.to_string()))
            }
        }
    }
}

impl Findings {
    /// Fastest first.
    fn connected(&self) -> Vec<&Visit> {
        let mut visits: Vec<_> = self.visits.iter().filter(|it| it.failure.is_none()).collect();
        visits.sort_by_key(|visit| visit.took);
        visits
    }

    fn total(&self) -> Series {
        let sample = |visit: &Visit| match &visit.failure {
            None => Ok(visit.took),
            Some(failure) => Err(explain(failure.stage, &failure.failure.to_string())),
        };
        Series::new("Total", self.visits.iter().map(sample))
    }

    fn median(&self) -> Option<f64> {
        Some(self.total().summary()?.get(Statistic::Median))
    }

    /// The limit, if it is exceeded.
    fn exceeded(&self) -> Option<Duration> {
        self.slow.filter(|limit| self.median() > Some(limit.as_secs_f64()))
    }

    pub(super) fn statistics(&self) -> Vec<Series> {
        let waterfalls: Vec<_> = self.connected().iter().map(|visit| &visit.steps[..]).collect();
        Series::of_steps(&NAMES, &waterfalls).into_iter().chain([self.total()]).collect()
    }

    pub(super) fn status(&self) -> Status {
        let failures = || self.visits.iter().filter_map(|visit| visit.failure.as_ref());
        match self.connected().len() {
            0 if failures().all(|failure| blame::is_our_own(failure.stage)) => Status::Unknown,
            0 => Status::Critical,
            count if count < self.visits.len() || self.exceeded().is_some() => Status::Warning,
            _ => Status::Ok,
        }
    }

    /// The outcome, in words that can follow the target.
    pub(super) fn verdict(&self) -> String {
        let verdict = match (&self.visits[..], self.median()) {
            ([.., last], None) | ([last], _) => last.to_string(),
            (visits, median) => format!(
                "connected {} of {} times, in a median of {:.3} s",
                self.connected().len(),
                visits.len(),
                median.unwrap_or_default()
            ),
        };
        let excess = self.exceeded().map(|limit| format!(", which is over {limit:?}"));
        verdict + &excess.unwrap_or_default()
    }

    fn last_failed(&self) -> Option<&Visit> {
        self.visits.iter().rfind(|visit| visit.failure.is_some())
    }

    /// The visits whose steps are shown, each with a word for it.
    pub(super) fn telling_visits(&self) -> Vec<(&'static str, &Visit)> {
        let connected = self.connected();
        let median = connected.get(connected.len() / 2).map(|visit| ("median", *visit));
        median.into_iter().chain(self.last_failed().map(|visit| ("last failed", visit))).collect()
    }

    /// What to check, if a visit failed.
    pub(super) fn advice(&self) -> Option<String> {
        let visit = self.last_failed()?;
        let doubt = if visit.was_cut_short { " Or it only needs a longer --timeout." } else { "" };
        Some(format!("{}{doubt}", blame::advice(visit.failure.as_ref()?)))
    }

    fn offer(&self) -> Option<Offer> {
        self.visits.last()?.offer
    }

    /// The service's defences and ciphers, as far as they are known, in rows of a name and a value.
    pub(super) fn offered(&self) -> Vec<(&'static str, String)> {
        let Some(offer) = self.offer() else { return Vec::new() };
        let yes_or_no = |is_offered| String::from(if is_offered { "yes" } else { "no" });
        let work = offer.suggested_effort.map(|it| format!("yes, with a suggested effort of {it}"));
        let mut rows = vec![
            ("Access", String::from(if offer.is_private { "private" } else { "public" })),
            ("Introduction points", offer.introduction_points.to_string()),
            ("Proof of work", work.unwrap_or(yes_or_no(false))),
            ("Onion Pass", yes_or_no(offer.passes)),
            ("Ciphers", ciphers(offer).join(", ")),
            ("Post-quantum", yes_or_no(offer.post_quantum)),
            ("Congestion control", yes_or_no(offer.congestion_control)),
        ];
        let used = self.visits.iter().rev().find_map(|visit| visit.protection.clone());
        rows.extend(used.map(|protection| ("The probe used", protection)));
        rows
    }

    pub(super) fn json(&self) -> Value {
        let offer = |offer: Offer| {
            json!({
                "private": offer.is_private,
                "introduction_points": offer.introduction_points,
                "suggested_effort": offer.suggested_effort,
                "passes": offer.passes,
                "ciphers": ciphers(offer),
                "post_quantum": offer.post_quantum,
                "congestion_control": offer.congestion_control,
            })
        };
        let mut report = json!({
            "status": self.status().word(),
            "target": self.target.to_string(),
            "bootstrap": timing::seconds(&self.bootstrap),
            "offer": self.offer().map(offer),
            "visits": Value::from_iter(self.visits.iter().map(Visit::json)),
            "statistics": Value::from_iter(self.statistics().iter().map(Series::json)),
        });
        if self.status() == Status::Unknown {
            report["error"] = self.verdict().into();
        }
        report
    }
}

/// The best first. CGO needs congestion control, and the upgrade brings its longer keys.
fn ciphers(offer: Offer) -> Vec<&'static str> {
    let has_cgo = offer.cgo && offer.congestion_control;
    let all = [(offer.post_quantum, "CGO-256"), (has_cgo, "CGO"), (true, "tor1")];
    all.into_iter().filter_map(|(is_offered, name)| is_offered.then_some(name)).collect()
}

/// A monitor shows the first line.
impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = self.status().word().to_uppercase();
        writeln!(f, "{word}: {} {}", self.target, self.verdict())?;
        writeln!(f, "Joining the network took {:.3} s before that.", self.bootstrap.as_secs_f64())?;

        let offered = self.offered();
        if !offered.is_empty() {
            writeln!(f)?;
        }
        offered.iter().try_for_each(|(name, value)| writeln!(f, "  {name:<21}{value}"))?;
        let has_several = self.visits.len() > 1;
        if has_several {
            write!(f, "\n{}", timing::table(&self.statistics()))?;
        }
        for (name, visit) in self.telling_visits() {
            if has_several {
                writeln!(f, "\nThe {name} visit {visit}.")?;
            }
            visit.show_steps(f)?;
        }
        self.advice().iter().try_for_each(|advice| writeln!(f, "\n{advice}"))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Each visit takes its number of seconds, and 0 is one that fails.
    pub(crate) fn findings(seconds: &[u64], slow: u64) -> Findings {
        let visit = |seconds: &u64| Visit {
            took: Duration::from_secs(*seconds),
            failure: (*seconds == 0).then(|| ConnectError {
                stage: Stage::Answer,
                failure: tearless_onion::events::NetworkError::Timeout.into(),
            }),
            was_cut_short: true,
            protection: None,
            offer: None,
            steps: Vec::new(),
            setbacks: Vec::new(),
        };
        Findings {
            target: "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd".parse().unwrap(),
            bootstrap: Duration::ZERO,
            visits: seconds.iter().map(visit).collect(),
            slow: Some(Duration::from_secs(slow)),
        }
    }

    #[test]
    fn one_failure_or_a_slow_median_warns_and_only_failures_are_critical() {
        assert_eq!(findings(&[1, 2, 30], 2).status(), Status::Ok);
        assert_eq!(findings(&[1, 3, 3], 2).status(), Status::Warning);
        assert_eq!(findings(&[1, 1, 0], 2).status(), Status::Warning);
        assert_eq!(findings(&[0, 0], 2).status(), Status::Critical);
    }

    #[test]
    fn failures_that_are_all_the_probes_own_say_nothing_of_the_service() {
        let mut findings = findings(&[0, 0], 2);
        for (index, status) in [Status::Critical, Status::Unknown].into_iter().enumerate() {
            findings.visits[index].failure.as_mut().unwrap().stage = Stage::Rendezvous;
            assert_eq!(findings.status(), status);
        }
        assert!(findings.json()["error"].as_str().unwrap().contains("setting up the rendezvous"));
    }

    #[test]
    fn the_first_line_has_the_verdict_and_the_rest_says_what_failed() {
        let text = findings(&[3, 0, 5], 2).to_string();
        let first = text.lines().next().unwrap();
        assert!(first.starts_with("WARNING: pg6"));
        assert!(first.ends_with("2 of 3 times, in a median of 4.000 s, which is over 2s"));
        assert!(text.contains("1 × while waiting for the service: timed out"));
        assert!(text.contains("\nThe service does not answer") && text.contains("--timeout"));
    }
}
