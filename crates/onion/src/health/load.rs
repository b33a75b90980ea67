//! Whether a service has lately been losing requests or streams, and why.

use std::collections::VecDeque;
use std::time::Duration;

use tearless_channel::events::Cause;
use tearless_service::Status;
use tokio::time::Instant;

use super::verdict::Finding;

/// How long a loss counts against a service.
const MEMORY: Duration = Duration::from_secs(30);
/// On the real network a rendezvous fails now and then. It is a problem when this many have, and
/// at least half of all.
const MANY_FAILURES: u64 = 5;

/// The counts that bear on a service's state.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct RequestCounts {
    shed: u64,
    dropped: u64,
    launched: u64,
    failed: u64,
    abandoned: u64,
    unaccepted: u64,
}

/// A service's totals at each recent change. The first entry is the last from before then.
#[derive(Default)]
pub(super) struct History(VecDeque<(Instant, RequestCounts)>);

impl History {
    /// Takes the totals so far, and returns what has been added to them lately.
    pub(super) fn recent(&mut self, totals: RequestCounts) -> RequestCounts {
        let changes = &mut self.0;
        let now = Instant::now();
        // A new configuration can start the counts of requests again, but not that of streams.
        let last = changes.back().map(|(_, last)| *last);
        if last.is_none_or(|last| totals.since(last).is_none()) {
            let unaccepted = last.map_or(0, |last| last.unaccepted);
            *changes = [(now, RequestCounts { unaccepted, ..RequestCounts::default() })].into();
        }
        if changes.back().is_some_and(|(_, last)| *last != totals) {
            changes.push_back((now, totals));
        }
        while changes.get(1).is_some_and(|(at, _)| *at + MEMORY <= now) {
            changes.pop_front();
        }
        changes.front().and_then(|(_, first)| totals.since(*first)).unwrap_or_default()
    }
}

impl RequestCounts {
    pub(super) fn of(status: &Status) -> Self {
        Self {
            shed: status.requests.both(|lane| lane.shed),
            dropped: status.requests.both(|lane| lane.dropped),
            launched: status.requests.both(|lane| lane.launched),
            failed: status.requests.both(|lane| lane.failed),
            abandoned: status.requests.both(|lane| lane.abandoned),
            unaccepted: status.streams.unaccepted,
        }
    }

    pub(super) fn has_losses(&self) -> bool {
        Self { launched: 0, ..*self } != Self::default()
    }

    fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            shed: self.shed.checked_sub(earlier.shed)?,
            dropped: self.dropped.checked_sub(earlier.dropped)?,
            launched: self.launched.checked_sub(earlier.launched)?,
            failed: self.failed.checked_sub(earlier.failed)?,
            abandoned: self.abandoned.checked_sub(earlier.abandoned)?,
            unaccepted: self.unaccepted.checked_sub(earlier.unaccepted)?,
        })
    }
}

/// The texts hold no counts of requests, so that they change only when the problem does.
pub(super) fn findings(status: &Status, recent: &RequestCounts) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut add = |cause, text: &str| findings.push(Finding::degraded(cause, text));
    if let Some(limit) = status.link_limit {
        let text = format!(
            "the link is the limit: it drains about {limit} requests a second, and the introduction \
             points refuse the rest"
        );
        add(Cause::Link, &text);
    }
    if let effort @ 1.. = status.suggested_effort {
        add(Cause::Load, &format!("it is under load, and suggests an effort of {effort}"));
    }
    if recent.shed > 0 {
        add(Cause::Load, "it is dropping requests unchecked");
    }
    if recent.dropped > 0 {
        add(Cause::Load, "it is dropping requests that waited for a circuit");
    }
    if status.streams.is_short_of_room {
        add(Cause::Load, "it is short of sockets or memory, and evicts or refuses streams");
    }
    if recent.unaccepted > 0 {
        add(Cause::Load, "it is dropping streams that the program was too slow to accept");
    }
    let is_most = |count: u64| count >= MANY_FAILURES && 2 * count >= recent.launched;
    if is_most(recent.abandoned) {
        add(Cause::Load, "most of its circuits find nobody at the rendezvous point");
    }
    if is_most(recent.failed) {
        add(Cause::Network, "most of its circuits fail to reach the rendezvous point");
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(history: &mut History, totals: RequestCounts) -> Vec<Cause> {
        let found = findings(&Status::default(), &history.recent(totals));
        found.iter().map(|finding| finding.problem.cause).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn each_kind_of_loss_is_remembered_for_a_while() {
        let none = RequestCounts::default();
        for (losses, cause) in [
            (RequestCounts { shed: 9, ..none }, Cause::Load),
            (RequestCounts { dropped: 9, ..none }, Cause::Load),
            (RequestCounts { abandoned: 9, ..none }, Cause::Load),
            (RequestCounts { unaccepted: 9, ..none }, Cause::Load),
            (RequestCounts { failed: 9, ..none }, Cause::Network),
        ] {
            let mut history = History::default();
            assert_eq!(causes(&mut history, none), []);
            assert_eq!(causes(&mut history, losses), [cause]);
            tokio::time::sleep(MEMORY / 2).await;
            assert_eq!(causes(&mut history, losses), [cause]);
            tokio::time::sleep(MEMORY / 2).await;
            assert!(!history.recent(losses).has_losses());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn counts_that_start_again_show_only_new_losses() {
        let mut history = History::default();
        let totals = |shed| RequestCounts { shed, unaccepted: 3, ..RequestCounts::default() };
        history.recent(totals(9));
        tokio::time::sleep(MEMORY).await;
        assert_eq!(causes(&mut history, totals(0)), []);
        assert_eq!(causes(&mut history, totals(5)), [Cause::Load]);
    }

    #[tokio::test]
    async fn a_few_failures_among_many_visits_are_no_problem() {
        let totals = RequestCounts { launched: 100, failed: 10, ..RequestCounts::default() };
        assert_eq!(causes(&mut History::default(), totals), []);
    }

    #[test]
    fn a_suggested_effort_and_a_narrow_link_are_named() {
        let texts = |suggested_effort, link_limit| {
            let mut status = Status::default();
            status.suggested_effort = suggested_effort;
            status.link_limit = link_limit;
            let found = findings(&status, &RequestCounts::default());
            found.into_iter().map(|finding| finding.problem.text).collect::<String>()
        };
        assert_eq!(texts(0, None), "");
        assert!(texts(16, None).contains("an effort of 16"));
        assert!(texts(0, Some(840)).starts_with("the link is the limit"));
    }
}
