//! Whether a service has lately been losing requests, and why.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_host::lock;
use tokio::time::Instant;

use super::verdict::Finding;
use super::{Cause, ServiceReport, State};

/// How long a loss counts against a service.
const MEMORY: Duration = Duration::from_secs(30);
/// On the real network a rendezvous fails now and then. It is a problem when this many have, and
/// at least half of all.
const MANY_FAILURES: u64 = 5;

/// The counts that bear on a service's state.
#[derive(Clone, Copy, Default, PartialEq)]
struct Counts {
    shed: u64,
    dropped: u64,
    launched: u64,
    failed: u64,
    abandoned: u64,
}

/// A service's counts whenever they have lately changed, after the last that is older than that.
#[derive(Clone, Default)]
pub(crate) struct History(Arc<Mutex<VecDeque<(Instant, Counts)>>>);

impl History {
    /// Takes the totals so far, and returns what has been added to them lately.
    fn recent(&self, totals: Counts) -> Counts {
        let changes = &mut *lock(&self.0);
        let now = Instant::now();
        // A reload can start the counts again.
        if changes.back().is_none_or(|(_, last)| totals.since(*last).is_none()) {
            *changes = [(now, Counts::default())].into();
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

impl Counts {
    fn since(self, earlier: Self) -> Option<Self> {
        Some(Self {
            shed: self.shed.checked_sub(earlier.shed)?,
            dropped: self.dropped.checked_sub(earlier.dropped)?,
            launched: self.launched.checked_sub(earlier.launched)?,
            failed: self.failed.checked_sub(earlier.failed)?,
            abandoned: self.abandoned.checked_sub(earlier.abandoned)?,
        })
    }
}

/// The texts hold no counts, so that they change only when the problem does.
pub(super) fn findings(service: &ServiceReport, history: &History) -> Vec<Finding> {
    let count = |name| service.requests.get(name).copied().unwrap_or(0);
    let recent = history.recent(Counts {
        shed: count("shed"),
        dropped: count("dropped"),
        launched: count("launched"),
        failed: count("failed"),
        abandoned: count("abandoned"),
    });
    let mut findings = Vec::new();
    let mut degraded = |cause, text: String| findings.push((State::Degraded, cause, text));
    if let Some(limit) = service.link_limit {
        let text = format!(
            "the link is the limit: it drains about {limit} requests a second, and the introduction \
             points refuse the rest"
        );
        degraded(Cause::Link, text);
    }
    if let Some(effort @ 1..) = service.suggested_effort {
        degraded(Cause::Load, format!("it is under load, and suggests an effort of {effort}"));
    }
    if recent.shed > 0 {
        degraded(Cause::Load, "it is dropping requests unchecked".into());
    }
    if recent.dropped > 0 {
        degraded(Cause::Load, "it is dropping requests that waited for a circuit".into());
    }
    if service.streams.short_of_room {
        degraded(
            Cause::Load,
            "it is short of sockets or memory, and evicts or refuses streams".into(),
        );
    }
    let is_most = |count: u64| count >= MANY_FAILURES && 2 * count >= recent.launched;
    if is_most(recent.abandoned) {
        degraded(Cause::Load, "most of its circuits find nobody at the rendezvous point".into());
    }
    if is_most(recent.failed) {
        degraded(Cause::Network, "most of its circuits fail to reach the rendezvous point".into());
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(history: &History, counts: &[(&str, u64)]) -> Vec<Cause> {
        let requests = counts.iter().map(|&(name, count)| (name.to_owned(), count)).collect();
        let service = ServiceReport { requests, ..ServiceReport::default() };
        findings(&service, history).iter().map(|finding| finding.1).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn each_kind_of_loss_is_remembered_for_a_while() {
        for (loss, cause) in [
            ("shed", Cause::Load),
            ("dropped", Cause::Load),
            ("abandoned", Cause::Load),
            ("failed", Cause::Network),
        ] {
            let history = History::default();
            let after = |count| causes(&history, &[(loss, count)]);
            assert_eq!([after(0), after(9), after(9)], [vec![], vec![cause], vec![cause]]);
            tokio::time::sleep(MEMORY).await;
            assert_eq!([after(9), after(0), after(5)], [vec![], vec![], vec![cause]]);
        }
    }

    #[tokio::test]
    async fn a_few_failures_among_many_visits_are_no_problem() {
        assert_eq!(causes(&History::default(), &[("launched", 100), ("failed", 10)]), []);
    }

    #[tokio::test]
    async fn a_suggested_effort_and_a_narrow_link_are_named() {
        let texts = |suggested_effort, link_limit| {
            let service = ServiceReport { suggested_effort, link_limit, ..Default::default() };
            findings(&service, &History::default()).into_iter().map(|it| it.2).collect::<String>()
        };
        assert_eq!(texts(Some(0), None), "");
        assert!(texts(Some(16), None).contains("an effort of 16"));
        assert!(texts(None, Some(840)).starts_with("the link is the limit"));
    }
}
