//! Runs the daemon on its threads, and turns the process's signals into orders for it.

mod handle;

use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{self, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::control::Events;
use crate::current::Current;
use crate::daemon::Daemon;
use crate::startup::supervisor;
use crate::{heap, roles};
pub use handle::Handle;
pub(crate) use handle::OnStart;
use tearless_torrc::Config;

/// Runs until shutdown. The logs are open and the data directory is locked.
pub(crate) fn run(current: Current, events: Events, on_start: OnStart) -> anyhow::Result<()> {
    // Every stream takes a descriptor, and the usual soft limit is 1024.
    let limit = getrlimit(Resource::Nofile);
    let _kept_as_it_was = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

    heap::share_among(workers(&current.config()));
    let runtime = runtime(&current.config()).context("Cannot start threads")?;
    runtime.spawn(heap::keep_trimmed());
    let outcome = runtime.block_on(serve(current, events, on_start));
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome
}

pub(crate) fn runtime(config: &Config) -> std::io::Result<Runtime> {
    runtime::Builder::new_multi_thread().worker_threads(workers(config)).enable_all().build()
}

fn workers(config: &Config) -> usize {
    // A client's or a service's cells share a link or two, so further workers mostly pay for waking
    // each other. Its other cores check requests and solve puzzles.
    let cores_per_worker = match (&config.relay, config.options.worker_threads) {
        (None, None) => 2,
        _ => 1,
    };
    roles::threads(config).div_ceil(cores_per_worker)
}

async fn serve(current: Current, events: Events, on_start: OnStart) -> anyhow::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut dump = signal(SignalKind::user_defined1())?;
    let mut debug = signal(SignalKind::user_defined2())?;

    let daemon = Daemon::new(current, events)?;
    let run = async {
        daemon.start().await?;
        on_start(Handle { daemon: daemon.clone(), runtime: runtime::Handle::current() });
        supervisor::ready();
        loop {
            tokio::select! {
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
                ending = daemon.tasks.ending() => return ending,
                _ = hangup.recv() => drop(daemon.reload()),
                _ = dump.recv() => daemon.dump(),
                _ = debug.recv() => {
                    tracing::warn!("Ignoring SIGUSR2. For more detail, change a Log line and reload.");
                }
            }
        }
        tracing::info!("Caught a signal; exiting cleanly.");
        Ok(())
    };
    let outcome = run.await;
    supervisor::stopping();
    daemon.stop();
    outcome
}
