//! Finds why requests are lost or wait, from what admission measures each second
//! (`docs/reference/monitoring.md`).

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::queue::{LaunchRate, Overdue};
use crate::limit::Limit;

/// A limit is named once it has shown in this many seconds within [`MEMORY`], so that one burst
/// names none.
const LEAST_SECONDS: usize = 3;
const MEMORY: Duration = Duration::from_secs(10);
/// A timer that is this late shows that the threads which carry cells have no time to spare.
const LATE_TIMER: Duration = Duration::from_millis(100);

/// What admission measured in one second.
#[derive(Clone, Copy, Default)]
pub(super) struct Second {
    pub(super) shed: u64,
    pub(super) launched: u64,
    /// The visitors so far, which is the only total here.
    pub(super) visits: u64,
    pub(super) overdue: Overdue,
    pub(super) rate: Option<LaunchRate>,
    /// Whether our guards took only a few circuits, or none.
    pub(super) is_held_up: bool,
    /// How late the timer was that ended the second.
    pub(super) lateness: Duration,
}

/// The limit that each recent second showed.
#[derive(Default)]
pub(super) struct Strain {
    seconds: VecDeque<(Instant, Limit)>,
    previous: Second,
}

impl Strain {
    pub(super) fn note(&mut self, second: Second) {
        let previous = std::mem::replace(&mut self.previous, second);
        self.seconds.retain(|(at, _)| at.elapsed() < MEMORY);
        self.seconds.extend(second.limit(&previous).map(|limit| (Instant::now(), limit)));
    }

    pub(super) fn limit(&self) -> Option<Limit> {
        let recent = || self.seconds.iter().filter(|(at, _)| at.elapsed() < MEMORY).map(|it| it.1);
        let lasts = |limit: &Limit| recent().filter(|it| it == limit).count() >= LEAST_SECONDS;
        recent().filter(lasts).min_by_key(|limit| limit.rank())
    }
}

impl Second {
    fn limit(&self, previous: &Self) -> Option<Limit> {
        if self.shed > 0 {
            return Some(Limit::Checking);
        }
        // The links say for themselves why the guards are held up.
        if self.overdue == Overdue::None || self.is_held_up {
            return None;
        }
        // More circuits would only go to a flood, unless visitors are among those who wait.
        let visits = self.visits.saturating_sub(previous.visits);
        let are_mostly_visitors = 2 * visits >= self.launched.max(1);
        if self.overdue == Overdue::Unpaid && !are_mostly_visitors {
            return Some(if self.rate.is_some() { Limit::Unpaid } else { Limit::NoProofs });
        }
        let rate = self.rate.map_or(0, |rate| u64::from(rate.per_second));
        let is_speeding_up = 4 * self.launched > 5 * previous.launched;
        match () {
            () if rate > 0 && 5 * self.launched >= 4 * rate => Some(Limit::LaunchRate),
            () if self.lateness >= LATE_TIMER => Some(Limit::Forwarding),
            () if is_speeding_up => None,
            () => Some(Limit::SlowCircuits),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn after(strain: &mut Strain, seconds: u32, second: Second) -> Option<Limit> {
        for _ in 0..seconds {
            tokio::time::sleep(Duration::from_secs(1)).await;
            strain.note(second);
        }
        strain.limit()
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_names_no_limit_and_one_that_has_ended_is_forgotten() {
        let strain = &mut Strain::default();
        let shedding = Second { shed: 500, ..Second::default() };
        assert_eq!(after(strain, 2, shedding).await, None);
        assert_eq!(after(strain, 1, shedding).await, Some(Limit::Checking));
        tokio::time::sleep(MEMORY).await;
        assert_eq!(strain.limit(), None);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_relays_are_not_blamed_for_the_rate_a_busy_cpu_or_an_outage() {
        let rate = Some(LaunchRate::default());
        let waiting = Second { launched: 40, overdue: Overdue::Paid, rate, ..Second::default() };
        for (second, limit) in [
            (waiting, Some(Limit::SlowCircuits)),
            (Second { launched: 250, ..waiting }, Some(Limit::LaunchRate)),
            (Second { lateness: LATE_TIMER, ..waiting }, Some(Limit::Forwarding)),
            (Second { is_held_up: true, ..waiting }, None),
            (Second { overdue: Overdue::Unpaid, ..waiting }, Some(Limit::Unpaid)),
        ] {
            assert_eq!(after(&mut Strain::default(), 5, second).await, limit);
        }
    }
}
