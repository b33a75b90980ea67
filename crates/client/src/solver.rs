//! Solves puzzles on threads of low priority, within a budget that all services share.
//!
//! Work is done in short slices that take turns, so a service that asks for too much slows another's
//! puzzle down but cannot hold it up.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_host::{Bandwidth, Priority, Throttle, in_background};
use tearless_proto::onion::{Puzzle, Work};
use tokio::sync::Semaphore;
use tokio::time::{interval_at, timeout};

const SLICE: Duration = Duration::from_millis(50);
/// Up to this effort for each thread, another thread would cost more than it saves.
const EFFORT_PER_THREAD: u32 = 16;
const MAX_THREADS: usize = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Solver {
    priority: Priority,
    max_threads: usize,
    threads: Semaphore,
    /// In milliseconds of one thread.
    budget: Throttle,
    patience: Duration,
}

/// Tells the threads of a puzzle to stop, however the wait for it ends.
#[derive(Default)]
struct Stop(Arc<AtomicBool>);

impl Drop for Stop {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Solver {
    /// For connections that someone waits for: two minutes of one core at once, and a quarter of a
    /// core for ever.
    pub(crate) fn for_connecting(threads: usize) -> Self {
        let budget = Bandwidth { rate: 250, burst: 120_000 };
        Self::new(Priority::Low, threads.clamp(1, MAX_THREADS), budget, Duration::from_secs(60))
    }

    /// For passes, and for onions that a page embeds: half a minute of one core at once, and a twentieth of a core for ever.
    pub(crate) fn for_earning() -> Self {
        let budget = Bandwidth { rate: 50, burst: 30_000 };
        Self::new(Priority::Lowest, 1, budget, Duration::from_secs(300))
    }

    fn new(priority: Priority, max_threads: usize, budget: Bandwidth, patience: Duration) -> Self {
        let (threads, budget) = (Semaphore::new(max_threads), Throttle::new(budget));
        Self { priority, max_threads, threads, budget, patience }
    }

    /// `None` if its time ran out. Dropping the future stops the work within one nonce.
    pub(crate) async fn solve(&self, puzzle: Puzzle) -> Option<Work> {
        let (stop, began, effort) = (Stop::default(), tokio::time::Instant::now(), puzzle.effort());
        let threads = (effort.div_ceil(EFFORT_PER_THREAD) as usize).clamp(1, self.max_threads);
        let mut searches: FuturesUnordered<_> =
            (0..threads).map(|_| self.search(puzzle, &stop.0)).collect();
        let mut progress = interval_at(began + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        let awaited = self.priority == Priority::Low;
        let search = async {
            loop {
                tokio::select! {
                    work = searches.next() => break work.flatten(),
                    _ = progress.tick(), if awaited => tracing::info!(
                        "A busy onion service wants a proof of work. Still solving at effort \
                         {effort}, after {} of at most {} seconds.",
                        began.elapsed().as_secs(),
                        self.patience.as_secs(),
                    ),
                }
            }
        };
        let work = timeout(self.patience, search).await.ok().flatten();
        let outcome = if work.is_some() { "Solved" } else { "Gave up on" };
        tracing::debug!("{outcome} a puzzle of effort {effort} after {:.1?}.", began.elapsed());
        work
    }

    async fn search(&self, puzzle: Puzzle, stop: &Arc<AtomicBool>) -> Option<Work> {
        loop {
            let _thread = self.threads.acquire().await.ok()?;
            // In advance, or a page could have us work for nothing by hanging up in time.
            self.budget.take(SLICE.as_millis() as usize).await;
            let stop = stop.clone();
            if let Some(work) = in_background(self.priority, move || slice(&puzzle, &stop)).await? {
                return Some(work);
            }
        }
    }
}

fn slice(puzzle: &Puzzle, stop: &AtomicBool) -> Option<Work> {
    let (began, solver) = (Instant::now(), &mut tearless_equix::Solver::new());
    // Each nonce is fresh, so that none tells the service how long the search was.
    let nonces = std::iter::repeat_with(rand::random).enumerate();
    nonces
        .take_while(|&(tried, _)| tried == 0 || (began.elapsed() < SLICE && !stop.load(Relaxed)))
        .find_map(|(_, nonce)| puzzle.attempt(solver, nonce))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn puzzle(effort: u32) -> Puzzle {
        Puzzle::for_passes([1; 32], [2; 32], effort)
    }

    /// Two slices at once, and then one a second. Slices take no virtual time.
    fn frugal() -> Solver {
        Solver::new(Priority::Low, 2, Bandwidth { rate: 50, burst: 100 }, Duration::from_secs(4))
    }

    #[tokio::test(start_paused = true)]
    async fn an_absurd_effort_gets_only_its_budget_and_is_given_up() {
        let (solver, began) = (frugal(), tokio::time::Instant::now());
        assert_eq!(solver.solve(puzzle(u32::MAX)).await, None);
        assert_eq!((began.elapsed(), solver.threads.available_permits()), (solver.patience, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn work_stops_when_nobody_waits_for_it() {
        let solver = frugal();
        assert!(timeout(Duration::from_secs(1), solver.solve(puzzle(u32::MAX))).await.is_err());
        tokio::time::sleep(Duration::from_secs(4)).await;
        let unused = std::iter::repeat_with(|| solver.budget.try_take_one()).take_while(|&it| it);
        assert_eq!((unused.count(), solver.threads.available_permits()), (100, 2));
    }

    #[tokio::test(start_paused = true)]
    async fn an_absurd_effort_does_not_hold_up_an_honest_one() {
        let solver = Solver { patience: Duration::from_secs(600), ..frugal() };
        tokio::select! {
            biased;
            _ = solver.solve(puzzle(u32::MAX)) => panic!("the honest puzzle never had a turn"),
            work = solver.solve(puzzle(1)) => assert_eq!(puzzle(1).check(&work.unwrap()), Ok(())),
        }
    }
}
