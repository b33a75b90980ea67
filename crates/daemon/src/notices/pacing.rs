//! Decides when a change of health gets its line. A flood or a failing backend can change it many
//! times a second, so lines are put off and merged, and the last one always has the true state.

use std::time::Duration;

use tearless_onion::health::{Cause, Health, Problem};
use tokio::time::Instant;

/// This many lines about one thing may come at once, and then one in each [`INTERVAL`].
const BURST: u32 = 5;
const INTERVAL: Duration = Duration::from_secs(30);
/// One fault often brings several changes in quick succession, and they share a line.
const SETTLING: Duration = Duration::from_secs(1);
/// Every service is down at first. That gets a line only if it lasts this long.
const STARTING: Duration = Duration::from_secs(60);

/// The limit on the rate of the lines about one thing.
pub(super) struct Allowance {
    /// When a whole burst may come again.
    restored: Instant,
}

impl Allowance {
    pub(super) fn new() -> Self {
        Self { restored: Instant::now() }
    }

    /// When the next line may be written. That may be in the past.
    pub(super) fn next(&self) -> Instant {
        self.restored.checked_sub((BURST - 1) * INTERVAL).unwrap_or(self.restored)
    }

    pub(super) fn spend(&mut self) {
        self.restored = self.restored.max(Instant::now()) + INTERVAL;
    }
}

/// What the log has been told of one service's health, and what it has not.
pub(super) struct HealthLines {
    told: Option<Health>,
    untold: Option<Untold>,
    allowance: Allowance,
}

/// The changes since the last line.
struct Untold {
    since: Instant,
    count: u32,
    latest: Health,
    worst: Health,
}

impl HealthLines {
    pub(super) fn new() -> Self {
        Self { told: None, untold: None, allowance: Allowance::new() }
    }

    pub(super) fn note(&mut self, health: &Health) {
        if let Some(untold) = &mut self.untold {
            untold.count =
                untold.count.saturating_add(u32::from(!is_alike(&untold.latest, health)));
            untold.latest = health.clone();
            if health.state > untold.worst.state {
                untold.worst = health.clone();
            }
        } else if self.told.as_ref().is_none_or(|told| !is_alike(told, health)) {
            self.untold = Some(Untold {
                since: Instant::now(),
                count: 1,
                latest: health.clone(),
                worst: health.clone(),
            });
        }
    }

    /// When the next line is due, if there is anything to say.
    pub(super) fn due(&self) -> Option<Instant> {
        let Untold { since, latest, .. } = self.untold.as_ref()?;
        let is_of_start = |problem: &Problem| {
            matches!(problem.cause, Cause::Network | Cause::IntroductionPoints | Cause::Directories)
        };
        let is_starting = self.told.is_none() && latest.problems.iter().any(is_of_start);
        Some(self.allowance.next().max(*since + if is_starting { STARTING } else { SETTLING }))
    }

    /// The line that is due, in words that can follow "is".
    pub(super) fn take_line(&mut self) -> Option<String> {
        self.due().filter(|due| *due <= Instant::now())?;
        let Untold { count, latest, worst, .. } = self.untold.take()?;
        self.allowance.spend();
        let mut line = latest.to_string();
        if let Some(told) = &self.told {
            // Changes that only led from the last line's state to this one are not worth a word.
            if worst.state > told.state.max(latest.state) {
                line += &format!(". It changed {count} times since its last line, and was {worst}");
            } else if is_alike(told, &latest) {
                line += &format!(". It changed {count} times since its last line");
            }
        }
        self.told = Some(latest);
        Some(line)
    }
}

/// Whether two verdicts differ at most in a figure, such as an effort or a count of directories.
fn is_alike(one: &Health, other: &Health) -> bool {
    fn gist(problem: &Problem) -> String {
        // The figures of a backend are its port and its address, which tell it from the others.
        let has_meaning = |c: &char| problem.cause == Cause::Backend || !c.is_ascii_digit();
        problem.text.chars().filter(has_meaning).collect()
    }
    one.state == other.state && one.problems.iter().map(gist).eq(other.problems.iter().map(gist))
}

#[cfg(test)]
mod tests {
    use tearless_onion::health::State;
    use tokio::time::{sleep, sleep_until};

    use super::*;

    const SOUND: Health = Health { state: State::Reachable, problems: Vec::new() };

    fn health(state: State, cause: Cause, text: &str) -> Health {
        Health { state, problems: vec![Problem { cause, text: text.into() }] }
    }

    async fn next_line(lines: &mut HealthLines) -> String {
        sleep_until(lines.due().unwrap()).await;
        lines.take_line().unwrap()
    }

    async fn after_a_start() -> HealthLines {
        let mut lines = HealthLines::new();
        lines.note(&health(State::Down, Cause::Network, "joining"));
        sleep(STARTING / 2).await;
        lines.note(&health(State::Degraded, Cause::Directories, "1 of 8"));
        assert_eq!(lines.take_line(), None);
        lines.note(&SOUND);
        assert_eq!(lines.take_line().unwrap(), "reachable");
        lines
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_that_does_not_end_gets_a_line() {
        let began = Instant::now();
        let mut lines = HealthLines::new();
        lines.note(&health(State::Down, Cause::Network, "joining (5%)"));
        lines.note(&health(State::Down, Cause::Network, "joining (10%)"));
        assert_eq!(next_line(&mut lines).await, "down: joining (10%)");
        assert_eq!(began.elapsed(), STARTING);
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_figure_gets_no_line_but_another_backend_does() {
        let mut lines = after_a_start().await;
        lines.note(&health(State::Degraded, Cause::Load, "an effort of 8"));
        assert_eq!(next_line(&mut lines).await, "degraded: an effort of 8");
        lines.note(&health(State::Degraded, Cause::Load, "an effort of 16"));
        assert_eq!(lines.due(), None);
        for port in ["port 80", "port 81"] {
            lines.note(&health(State::Degraded, Cause::Backend, port));
            assert_eq!(next_line(&mut lines).await, format!("degraded: {port}"));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_fault_that_is_over_before_its_line_is_still_named() {
        let mut lines = after_a_start().await;
        lines.note(&health(State::Down, Cause::Backend, "refused"));
        lines.note(&SOUND);
        assert_eq!(
            next_line(&mut lines).await,
            "reachable. It changed 2 times since its last line, and was down: refused"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn an_hour_of_flapping_gets_few_lines_and_the_last_is_true() {
        let states = [SOUND, health(State::Down, Cause::Backend, "refused")];
        for (changes, last) in [(36_001, "reachable"), (36_002, "down: refused")] {
            let mut lines = after_a_start().await;
            let mut written = Vec::new();
            for health in states.iter().cycle().take(changes) {
                sleep(Duration::from_millis(100)).await;
                written.extend(lines.take_line());
                lines.note(health);
            }
            written.push(next_line(&mut lines).await);
            assert_eq!(lines.due(), None);
            assert!((120..=121 + BURST as usize).contains(&written.len()), "{}", written.len());
            assert!(written.last().unwrap().starts_with(last), "{:?}", written.last());
        }
    }
}
