//! Hedges an attempt that is overdue with another, and lets both go on (Dean and Barroso, "The Tail
//! at Scale").
//!
//! A timeout that ends an attempt must be long, or on a slow day nothing ever finishes. One that only
//! starts another attempt can be short.

use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_channel::Error;
use tokio::sync::Notify;
use tokio::time::timeout;
use tor_hscrypto::pk::HsId;

use crate::Network;

/// Attempts at one thing. Dropping it ends those that are left.
pub struct HedgedAttempts<F> {
    network: Network,
    /// Boxed, since the set allocates room for one more than it holds.
    running: FuturesUnordered<Pin<Box<F>>>,
    /// How many that are not overdue may run together.
    width: usize,
    has_begun: bool,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    on_time: AtomicUsize,
    overdue: Notify,
}

/// Times the steps of one attempt, and tells its [`HedgedAttempts`] when one is overdue.
pub struct AttemptTimer {
    network: Network,
    progress: Arc<Progress>,
    is_on_time: AtomicBool,
    /// Grows with the attempts that were overdue before it: perhaps it is our own link that is slow.
    timeout_factor: u32,
    is_first: bool,
    service: OnceLock<HsId>,
}

impl<F: Future> HedgedAttempts<F> {
    /// One attempt at a time, until it is overdue.
    pub fn new(network: &Network) -> Self {
        Self::abreast(network, 1)
    }

    /// `width` attempts at a time.
    pub fn abreast(network: &Network, width: usize) -> Self {
        Self {
            network: network.clone(),
            running: FuturesUnordered::new(),
            width,
            has_begun: false,
            progress: Arc::default(),
        }
    }

    /// The outcome of the next attempt to end, or `None` if there are no more. `launch` is asked for a
    /// attempt whenever too few are on time.
    pub async fn next(
        &mut self,
        mut launch: impl FnMut(AttemptTimer) -> Option<F>,
    ) -> Option<F::Output> {
        loop {
            while self.progress.on_time.load(Relaxed) < self.width
                && let Some(attempt) = launch(self.timer())
            {
                self.running.push(Box::pin(attempt));
            }
            tokio::select! {
                biased;
                outcome = self.running.next() => return outcome,
                () = self.progress.overdue.notified() => {}
            }
        }
    }

    fn timer(&mut self) -> AttemptTimer {
        let on_time = self.progress.on_time.fetch_add(1, Relaxed);
        let overdue = self.running.len().saturating_sub(on_time);
        AttemptTimer {
            network: self.network.clone(),
            progress: self.progress.clone(),
            is_on_time: true.into(),
            timeout_factor: 1 + overdue as u32 / 2,
            is_first: !std::mem::replace(&mut self.has_begun, true),
            service: OnceLock::new(),
        }
    }
}

impl<T, E, F: Future<Output = Result<T, E>>> HedgedAttempts<F> {
    /// The first success among up to `attempts`, or the failure that leaves none running. `launch` is
    /// also given the attempt's number, from 0.
    pub async fn first_success(
        mut self,
        attempts: usize,
        mut launch: impl FnMut(AttemptTimer, usize) -> F,
    ) -> Result<T, E> {
        let mut numbers = 0..attempts.max(1);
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
        if let Some(overdue_after) = self.network.timeouts().overdue_after(hops) {
            if let Ok(outcome) = timeout(overdue_after * self.timeout_factor, &mut step).await {
                return outcome?;
            }
            self.leave_count();
            self.progress.overdue.notify_one();
        }
        step.await?
    }

    /// Says which onion service the attempt is for, so that its circuit is reported as that one's.
    pub fn name_service(&self, service: HsId) {
        self.service.get_or_init(|| service);
    }

    pub(crate) fn service(&self) -> Option<HsId> {
        self.service.get().copied()
    }

    pub(crate) fn is_first(&self) -> bool {
        self.is_first
    }

    /// Stops counting this attempt as on time, which makes room for another.
    fn leave_count(&self) {
        if self.is_on_time.swap(false, Relaxed) {
            self.progress.on_time.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for AttemptTimer {
    fn drop(&mut self) {
        self.leave_count();
    }
}
