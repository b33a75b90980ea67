//! What refusing each kind of junk request costs a service, beside the public-key work that cannot
//! be avoided, and what a second core adds.
//!
//! The requests come as the cells of an introduction circuit, and take the service's own way from
//! there, through its inbox and its threads. Each flood alternates with the bare operations, so
//! that a busy machine slows both alike.

mod requests;
mod target;

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use crate::report::{Report, Row, median};
use requests::{Junk, Kind};
use target::Target;

const ROUNDS: usize = 21;
const REQUESTS: usize = 3000;
/// The rounds that are timed by the wall's clock are longer, so that the wait for their last
/// request counts for little.
const SCALING_ROUNDS: usize = 5;
const SCALING_REQUESTS: usize = 24_000;
/// These two are the cheapest and the dearest that every service has to decrypt.
const SCALING_KINDS: [Kind; 2] = [Kind::NoProof, Kind::BadProof];

/// Measures every kind on one core, and some on two if there are two.
pub fn run() -> Result<Report> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(2).collect();
    let mut rows = Vec::new();
    let mut rates = Vec::new();
    for kind in Kind::ALL {
        let [ours, bare] = on_cores(&cores[..1], || cpu_costs(kind))?;
        let name = kind.name();
        let bare = kind.needs_public_key_work().then_some(bare);
        rows.extend(bare.map(|bare| Row::new(name, 1e9 * ours, 1e9 * bare, "ns of CPU")));
        let most = bare.map(f64::recip);
        rates.push(Row::new(format!("rate/{name}/one-core"), ours.recip(), most, "requests/s"));
    }
    rows.extend(rates);
    if cores.len() == 2 {
        for kind in SCALING_KINDS {
            rows.extend(scaling(kind, &cores)?);
        }
    }
    let method = format!(
        "Each request arrives as a cell of four CGO hops, and goes through the service's own \
         admission until it is refused. Only TLS and the socket are left out. A time is the CPU \
         time of all threads on one core, as the median of {ROUNDS} rounds of {REQUESTS} requests. \
         The bare work is X25519 by AWS-LC, with Equi-X for a bad proof, or else one evaluation by \
         the `voprf` crate for a forged pass."
    );
    Ok(Report { method, rows })
}

/// The seconds of CPU time for one request, and for its bare operations.
fn cpu_costs(kind: Kind) -> Result<[f64; 2]> {
    let mut target = Target::new(1)?;
    let junk = Junk::prepare(kind, &mut target)?;
    let mut ours = Vec::new();
    let mut bare = Vec::new();
    for _ in 0..ROUNDS {
        let cells = target.cells(&junk.bodies, REQUESTS)?;
        ours.push(cpu_seconds(|| target.flood(cells, kind.outcome()))? / REQUESTS as f64);
        bare.push(cpu_seconds(|| junk.do_bare_work(REQUESTS))? / REQUESTS as f64);
    }
    Ok([ours, bare].map(median))
}

/// The requests a second on one core and on both `cores`, and the gain, each beside the bare work's.
fn scaling(kind: Kind, cores: &[usize]) -> Result<[Row; 3]> {
    let mut ours = [Vec::new(), Vec::new()];
    let mut bare = [Vec::new(), Vec::new()];
    for _ in 0..SCALING_ROUNDS {
        for count in [1, 2] {
            let rates = on_cores(&cores[..count], || wall_rates(kind, count))?;
            ours[count - 1].push(rates[0]);
            bare[count - 1].push(rates[1]);
        }
    }
    let [ours, bare] = [ours, bare].map(|rates| rates.map(median));
    let row = |column, ours, bare: f64, unit| {
        Row::new(format!("cores/{}/{column}", kind.name()), ours, bare, unit)
    };
    Ok([
        row("one", ours[0], bare[0], "requests/s"),
        row("two", ours[1], bare[1], "requests/s"),
        row("two-by-one", 100.0 * ours[1] / ours[0], 100.0 * bare[1] / bare[0], "%"),
    ])
}

/// The requests that this many `threads` refuse in a second, and the bare operations that they do.
fn wall_rates(kind: Kind, threads: usize) -> Result<[f64; 2]> {
    let mut target = Target::new(threads)?;
    let junk = Junk::prepare(kind, &mut target)?;
    let cells = target.cells(&junk.bodies, SCALING_REQUESTS)?;
    let began = Instant::now();
    target.flood(cells, kind.outcome())?;
    let ours = began.elapsed();

    let began = Instant::now();
    thread::scope(|scope| {
        let share = |_| scope.spawn(|| junk.do_bare_work(SCALING_REQUESTS / threads));
        let shares: Vec<_> = (0..threads).map(share).collect();
        shares.into_iter().try_for_each(|share| share.join().expect("none panics"))
    })?;
    Ok([ours, began.elapsed()].map(|time| SCALING_REQUESTS as f64 / time.as_secs_f64()))
}

/// Runs `work`, and all the threads that it starts, on these `cores` alone.
fn on_cores<T: Send>(cores: &[usize], work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    ensure!(!cores.is_empty(), "this process may use no core");
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    thread::scope(|scope| {
        let confined = scope.spawn(|| {
            sched_setaffinity(None, &set)?;
            work()
        });
        confined.join().expect("it does not panic")
    })
}

/// The CPU time that all threads of the process take during `work`.
fn cpu_seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = clock_gettime(ClockId::ProcessCPUTime);
    work()?;
    let taken = clock_gettime(ClockId::ProcessCPUTime) - start;
    Ok(taken.tv_sec as f64 + taken.tv_nsec as f64 / 1e9)
}
