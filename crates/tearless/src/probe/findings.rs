//! What a probe found: a verdict for a monitor, and the steps for a person.

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Value, json};
use tearless_onion::ConnectError;
use tearless_onion::events::Stage;
use tearless_timing::steps::NAMES;
use tearless_timing::{self as timing, Series, Span, Statistic};

use super::target::Target;

/// A visit can have hundreds of failed attempts, and the last say the most.
const SETBACKS_SHOWN: usize = 8;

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

/// What to check if a visit fails at `stage`.
fn advice(stage: Stage) -> &'static str {
    match stage {
        Stage::Request | Stage::Bootstrap | Stage::Exit => {
            "Check this machine's connection and clock."
        }
        Stage::Descriptor => {
            "Check that the service runs and that its clock is right. A private service needs its \
             key in the torrc's ClientOnionAuthDir."
        }
        Stage::Rendezvous => {
            "The service has no part in this step. Check this machine's connection."
        }
        Stage::Work => {
            "The service is under load, and asks for more work than a visit has time for."
        }
        Stage::Introduction => {
            "The service has published a descriptor, but is not at its introduction points. It may \
             have stopped, or lost its connection."
        }
        Stage::Answer => {
            "The service was sent the request and did not come. It may be flooded, frozen or unable \
             to build circuits."
        }
        Stage::Stream => {
            "The service is up. Check that it has a HiddenServicePort for this port, and that the \
             server behind it runs."
        }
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
            "steps": Value::from_iter(self.steps.iter().map(Span::json)),
            "setbacks": Value::from_iter(self.setbacks.iter().map(setback)),
        })
    }

    fn show_steps(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let from = self.steps.iter().map(|step| step.to).max().unwrap_or_default();
        let rest = self.failure.as_ref().map(|_| Span { name: "In vain", from, to: self.took });
        let spans: Vec<_> = self.steps.iter().cloned().chain(rest).collect();
        write!(f, "\n{}", timing::waterfall(&spans))?;
        if !self.setbacks.is_empty() {
            writeln!(f, "\nTries that failed: {}", self.setbacks.len())?;
        }
        for (at, stage, reason) in self.setbacks.iter().rev().take(SETBACKS_SHOWN).rev() {
            writeln!(f, "  at {:.3} s, {}", at.as_secs_f64(), explain(*stage, reason))?;
        }
        let Some(failure) = &self.failure else { return Ok(()) };
        let doubt =
            if self.was_cut_short { "Unless it only needs a longer --timeout:\n" } else { "" };
        writeln!(f, "\n{doubt}{}", advice(failure.stage))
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

    fn statistics(&self) -> Vec<Series> {
        let waterfalls: Vec<_> = self.connected().iter().map(|visit| &visit.steps[..]).collect();
        Series::of_steps(&NAMES, &waterfalls).into_iter().chain([self.total()]).collect()
    }

    pub(super) fn status(&self) -> Status {
        match self.connected().len() {
            0 => Status::Critical,
            count if count < self.visits.len() || self.exceeded().is_some() => Status::Warning,
            _ => Status::Ok,
        }
    }

    pub(super) fn json(&self) -> Value {
        json!({
            "status": self.status().word(),
            "target": self.target.to_string(),
            "bootstrap": timing::seconds(&self.bootstrap),
            "visits": Value::from_iter(self.visits.iter().map(Visit::json)),
            "statistics": Value::from_iter(self.statistics().iter().map(Series::json)),
        })
    }
}

/// A monitor shows the first line.
impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connected = self.connected();
        let count = self.visits.len();
        write!(f, "{}: {} ", self.status().word().to_uppercase(), self.target)?;
        match (&self.visits[..], self.median()) {
            ([.., last], None) | ([last], _) => write!(f, "{last}")?,
            (_, median) => write!(
                f,
                "connected {} of {count} times, in a median of {:.3} s",
                connected.len(),
                median.unwrap_or_default()
            )?,
        }
        self.exceeded().iter().try_for_each(|limit| write!(f, ", which is over {limit:?}"))?;
        writeln!(
            f,
            "\nJoining the network took {:.3} s before that.",
            self.bootstrap.as_secs_f64()
        )?;

        if count > 1 {
            write!(f, "\n{}", timing::table(&self.statistics()))?;
        }
        let median = connected.get(connected.len() / 2).copied();
        let failed = self.visits.iter().rfind(|visit| visit.failure.is_some());
        for (name, visit) in [("median", median), ("last failed", failed)] {
            let Some(visit) = visit else { continue };
            if count > 1 {
                writeln!(f, "\nThe {name} visit {visit}.")?;
            }
            visit.show_steps(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each visit takes its number of seconds, and 0 is one that fails.
    fn findings(seconds: &[u64], slow: u64) -> Findings {
        let visit = |seconds: &u64| Visit {
            took: Duration::from_secs(*seconds),
            failure: (*seconds == 0).then(|| ConnectError {
                stage: Stage::Answer,
                failure: tearless_onion::events::NetworkError::Timeout.into(),
            }),
            was_cut_short: true,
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
    fn the_first_line_has_the_verdict_and_the_rest_says_what_failed() {
        let text = findings(&[3, 0, 5], 2).to_string();
        let first = text.lines().next().unwrap();
        assert!(first.starts_with("WARNING: pg6"));
        assert!(first.ends_with("2 of 3 times, in a median of 4.000 s, which is over 2s"));
        assert!(text.contains("1 × while waiting for the service: timed out"));
        assert!(text.contains("longer --timeout:\nThe service was sent the request"));
    }
}
