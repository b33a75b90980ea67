//! Solves puzzles on threads of low priority, within budgets of time
//! (<https://spec.torproject.org/hspow-spec/v1-equix.html>).
//!
//! Work is done in short slices that take turns, so a service that asks for too much slows another's
//! puzzle down but cannot hold it up.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tearless_host::{Bandwidth, Priority, Throttle, in_background, lock};
use tearless_proto::onion::{Puzzle, Work};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{interval_at, timeout};

use crate::isolation::IsolationToken;

const SLICE: Duration = Duration::from_millis(50);
/// Up to this effort for each thread, another thread would cost more than it saves.
const EFFORT_PER_THREAD: u32 = 16;
const MAX_THREADS: usize = 8;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);
/// What one isolation may spend in the background: half a minute of one core at once, and a
/// twentieth of a core for ever.
const BACKGROUND_BUDGET: Bandwidth = Bandwidth { rate: 50, burst: 30_000 };
/// This many isolations can work in the background at their full pace. If there are more, they take
/// turns.
const BACKGROUND_SHARES: usize = 4;
/// The most isolations whose budgets are remembered.
const MAX_ISOLATIONS: usize = 1024;

pub(crate) struct Solver {
    priority: Priority,
    max_threads: usize,
    own: Allowance,
    /// The allowance that it shares with the solvers of other isolations.
    ceiling: Option<Arc<Allowance>>,
    time_limit: Duration,
}

struct Allowance {
    threads: Semaphore,
    /// In milliseconds of one thread.
    budget: Throttle,
}

impl Allowance {
    fn new(threads: usize, budget: Bandwidth) -> Self {
        Self { threads: Semaphore::new(threads), budget: Throttle::new(budget) }
    }

    /// Waits for a thread, and pays for a slice on it in advance. Otherwise a page could have us
    /// work for nothing by hanging up in time.
    async fn take_slice(&self) -> Option<SemaphorePermit<'_>> {
        let thread = self.threads.acquire().await.ok()?;
        self.budget.take(SLICE.as_millis() as usize).await;
        Some(thread)
    }
}

/// The solvers for what the user has not asked for: passes, and onions that a page embeds.
///
/// Each isolation has a thread and a budget of its own. If they were shared, a site could use them
/// up under one isolation, and know its visitor under another by how slowly it works.
pub(crate) struct BackgroundSolvers {
    ceiling: Arc<Allowance>,
    /// The one that was used longest ago comes first.
    solvers: Mutex<Vec<(IsolationToken, Arc<Solver>)>>,
}

impl BackgroundSolvers {
    pub(crate) fn new() -> Self {
        let Bandwidth { rate, burst } = BACKGROUND_BUDGET;
        let shares = BACKGROUND_SHARES as u64;
        let budget = Bandwidth { rate: shares * rate, burst: shares * burst };
        Self {
            ceiling: Allowance::new(BACKGROUND_SHARES, budget).into(),
            solvers: Mutex::default(),
        }
    }

    pub(crate) fn of(&self, token: IsolationToken) -> Arc<Solver> {
        let mut solvers = lock(&self.solvers);
        let solver = match solvers.iter().position(|(owner, _)| *owner == token) {
            Some(index) => solvers.remove(index).1,
            None => Arc::new(Solver {
                ceiling: Some(self.ceiling.clone()),
                ..Solver::new(Priority::Lowest, 1, BACKGROUND_BUDGET, Duration::from_secs(300))
            }),
        };
        if solvers.len() == MAX_ISOLATIONS {
            solvers.remove(0);
        }
        solvers.push((token, solver.clone()));
        solver
    }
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

    fn new(
        priority: Priority,
        max_threads: usize,
        budget: Bandwidth,
        time_limit: Duration,
    ) -> Self {
        let own = Allowance::new(max_threads, budget);
        Self { priority, max_threads, own, ceiling: None, time_limit }
    }

    /// `None` if its time ran out. Dropping the future stops the work within one nonce.
    pub(crate) async fn solve(&self, puzzle: Puzzle, may_compile: bool) -> Option<Work> {
        let stop = Stop::default();
        let began = tokio::time::Instant::now();
        let effort = puzzle.effort();
        let threads = (effort.div_ceil(EFFORT_PER_THREAD) as usize).clamp(1, self.max_threads);
        let mut searches: FuturesUnordered<_> =
            (0..threads).map(|_| self.search(puzzle, may_compile, &stop.0)).collect();
        let mut progress = interval_at(began + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        let awaited = self.priority == Priority::Low;
        let search = async {
            loop {
                tokio::select! {
                    work = searches.next() => break work.flatten(),
                    _ = progress.tick(), if awaited => tracing::debug!(
                        "A busy onion service wants a proof of work. Still solving at effort \
                         {effort}, after {} of at most {} seconds.",
                        began.elapsed().as_secs(),
                        self.time_limit.as_secs(),
                    ),
                }
            }
        };
        let work = timeout(self.time_limit, search).await.ok().flatten();
        let outcome = if work.is_some() { "Solved" } else { "Gave up on" };
        tracing::debug!("{outcome} a puzzle of effort {effort} after {:.1?}.", began.elapsed());
        work
    }

    /// Its own allowance comes first, so that waiting for that takes nothing from the others.
    async fn take_slice(&self) -> Option<(SemaphorePermit<'_>, Option<SemaphorePermit<'_>>)> {
        let own = self.own.take_slice().await?;
        match &self.ceiling {
            Some(ceiling) => Some((own, Some(ceiling.take_slice().await?))),
            None => Some((own, None)),
        }
    }

    async fn search(
        &self,
        puzzle: Puzzle,
        may_compile: bool,
        stop: &Arc<AtomicBool>,
    ) -> Option<Work> {
        loop {
            let _threads = self.take_slice().await?;
            let stop = stop.clone();
            let attempts = move || slice(&puzzle, may_compile, &stop);
            if let Some(work) = in_background(self.priority, attempts).await? {
                return Some(work);
            }
        }
    }
}

fn slice(puzzle: &Puzzle, may_compile: bool, stop: &AtomicBool) -> Option<Work> {
    let began = Instant::now();
    let solver = &mut match may_compile {
        true => tearless_equix::Solver::new(),
        false => tearless_equix::Solver::interpreting(),
    };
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
        let solver = frugal();
        let began = tokio::time::Instant::now();
        assert_eq!(solver.solve(puzzle(u32::MAX), true).await, None);
        assert_eq!(
            (began.elapsed(), solver.own.threads.available_permits()),
            (solver.time_limit, 2)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn work_stops_when_nobody_waits_for_it() {
        let solver = frugal();
        assert!(
            timeout(Duration::from_secs(1), solver.solve(puzzle(u32::MAX), true)).await.is_err()
        );
        tokio::time::sleep(Duration::from_secs(4)).await;
        let unused =
            std::iter::repeat_with(|| solver.own.budget.try_take_one()).take_while(|&it| it);
        assert_eq!((unused.count(), solver.own.threads.available_permits()), (100, 2));
    }

    /// How many slices `solver` gets without a wait.
    async fn slices_at_once(solver: &Solver) -> usize {
        let mut slices = 0;
        // The timeout must not expire merely because this task has run for long.
        let next = || tokio::task::unconstrained(solver.take_slice());
        while timeout(Duration::from_millis(1), next()).await.is_ok() {
            slices += 1;
        }
        slices
    }

    #[tokio::test(start_paused = true)]
    async fn one_isolation_cannot_slow_another_and_many_stay_under_the_ceiling() {
        let solvers = BackgroundSolvers::new();
        let greedy = IsolationToken::new();
        let full = slices_at_once(&solvers.of(greedy)).await;
        assert_eq!((full, slices_at_once(&solvers.of(greedy)).await), (600, 0));
        let busy = solvers.of(greedy);
        let _its_thread = busy.own.threads.acquire().await;
        assert_eq!(slices_at_once(&solvers.of(IsolationToken::new())).await, full);

        let mut total = 2 * full;
        for _ in 0..2 * MAX_ISOLATIONS {
            total += slices_at_once(&solvers.of(IsolationToken::new())).await;
        }
        assert_eq!((total, lock(&solvers.solvers).len()), (4 * full, MAX_ISOLATIONS));
    }

    #[tokio::test(start_paused = true)]
    async fn an_absurd_effort_does_not_hold_up_an_honest_one() {
        let solver = Solver { time_limit: Duration::from_secs(600), ..frugal() };
        tokio::select! {
            biased;
            _ = solver.solve(puzzle(u32::MAX), true) => panic!("the honest puzzle never had a turn"),
            work = solver.solve(puzzle(1), false) => assert_eq!(puzzle(1).check(&work.unwrap()), Ok(())),
        }
    }
}
