//! Makes another try when one is overdue, and lets both go on.
//!
//! A timeout that ends a try must be long, or on a slow day nothing ever finishes. One that only
//! starts a rival can be short.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::Error;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Network;

/// Tries at one thing. Dropping it ends those that are left.
pub struct HedgedAttempts<F> {
    network: Network,
    running: FuturesUnordered<F>,
    /// How many that are not overdue may run together.
    width: usize,
    has_begun: bool,
    field: Arc<Field>,
}

#[derive(Default)]
struct Field {
    on_time: AtomicUsize,
    overdue: Notify,
}

/// One try's place in a [`HedgedAttempts`], which it holds until it ends.
pub struct AttemptTimer {
    network: Network,
    field: Arc<Field>,
    is_on_time: AtomicBool,
    /// Grows with the tries that were overdue before it: perhaps it is our own link that is slow.
    allowance: u32,
    is_first: bool,
}

impl<F: Future> HedgedAttempts<F> {
    /// One try at a time, until it is overdue.
    pub fn new(network: &Network) -> Self {
        Self::abreast(network, 1)
    }

    /// `width` tries at a time.
    pub fn abreast(network: &Network, width: usize) -> Self {
        let (running, field) = Default::default();
        Self { network: network.clone(), running, width, has_begun: false, field }
    }

    /// The outcome of the next try to end, or `None` if there are no more. `launch` is asked for a
    /// try whenever too few are on time.
    pub async fn next(
        &mut self,
        mut launch: impl FnMut(AttemptTimer) -> Option<F>,
    ) -> Option<F::Output> {
        loop {
            while self.field.on_time.load(Relaxed) < self.width
                && let Some(attempt) = launch(self.timer())
            {
                self.running.push(attempt);
            }
            tokio::select! {
                biased;
                outcome = self.running.next() => return outcome,
                () = self.field.overdue.notified() => {}
            }
        }
    }

    fn timer(&mut self) -> AttemptTimer {
        let overdue = self.running.len().saturating_sub(self.field.on_time.fetch_add(1, Relaxed));
        AttemptTimer {
            network: self.network.clone(),
            field: self.field.clone(),
            is_on_time: true.into(),
            allowance: 1 + overdue as u32 / 2,
            is_first: !std::mem::replace(&mut self.has_begun, true),
        }
    }
}

impl<T, E, F: Future<Output = Result<T, E>>> HedgedAttempts<F> {
    /// The first success among up to `tries`, or the failure that leaves none running. `launch` is
    /// also given the try's number, from 0.
    pub async fn first_success(
        mut self,
        tries: usize,
        mut launch: impl FnMut(AttemptTimer, usize) -> F,
    ) -> Result<T, E> {
        let mut numbers = 0..tries.max(1);
        loop {
            let outcome =
                self.next(|timer| numbers.next().map(|number| launch(timer, number))).await;
            match outcome.expect("one is running, or the first is launched") {
                Err(_) if !self.running.is_empty() => {}
                outcome => return outcome,
            }
        }
    }
}

impl AttemptTimer {
    /// Waits for `step`, whose round trips go through `hops` relays in all. It fails after the
    /// configured timeout, and is overdue after the learned one.
    pub async fn step<T>(
        &self,
        hops: u32,
        step: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let mut step = pin!(timeout(self.network.timeouts().configured(), step));
        if let Some(patience) = self.network.timeouts().overdue_after(hops) {
            if let Ok(outcome) = timeout(patience * self.allowance, &mut step).await {
                return outcome?;
            }
            self.fall_behind();
            self.field.overdue.notify_one();
        }
        step.await?
    }

    pub(crate) fn is_first(&self) -> bool {
        self.is_first
    }

    fn fall_behind(&self) {
        if self.is_on_time.swap(false, Relaxed) {
            self.field.on_time.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for AttemptTimer {
    fn drop(&mut self) {
        self.fall_behind();
    }
}
