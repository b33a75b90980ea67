//! Tells the log and the status when a service's delegation nears its end, and when it has ended.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::keys::{Term, TermStage};
use crate::running::Running;

/// The clock may be set while we sleep, so we look at it this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(600);
/// A warning that still holds is repeated this often.
const REMINDER: Duration = Duration::from_secs(6 * 3600);

/// Where the service's delegation stands, if it runs on one.
pub(crate) fn of(service: &Running) -> Option<Term> {
    let delegation = service.identity.delegation()?;
    let period = service.network.directory().usable_view().map(|view| view.time_period());
    Some(delegation.term(service.network.now(), period))
}

/// Never returns. For a service that has its identity key, it does nothing.
pub(crate) async fn keep_watching(service: &Running) {
    let directory = service.network.directory();
    let mut renewals = service.identity.renewals();
    let mut told: Option<(Term, Instant)> = None;
    loop {
        service.health.changed.notify_one();
        let Some((delegation, term)) = service.identity.delegation().zip(of(service)) else {
            let _sender_outlives_us = renewals.changed().await;
            continue;
        };
        let now = service.network.now();
        let is_known = |(known, at): (Term, Instant)| {
            known == term && (term.stage == TermStage::Valid || at.elapsed() < REMINDER)
        };
        if !told.is_some_and(is_known) {
            told = Some((term, Instant::now()));
            if term.stage == TermStage::Valid {
                tracing::info!("{service} runs without its identity key: {term}.");
            } else {
                tracing::warn!("{service} needs attention: {term}.");
            }
        }
        let steps = [delegation.warns_from(), term.ends];
        let waits = steps.into_iter().filter(|at| now < *at).flat_map(|at| at.duration_since(now));
        let has_view = directory.usable_view().is_some();
        tokio::select! {
            _ = renewals.changed() => {}
            _ = directory.view(), if !has_view => {}
            () = sleep(waits.fold(LONGEST_SLEEP, Duration::min)) => {}
        }
    }
}
