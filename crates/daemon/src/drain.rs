//! Lets visitors finish before the daemon exits (`docs/guide/restart.md`).

use std::time::Duration;

use futures::future::join_all;
use tearless_torrc::Config;

use crate::services::Services;
use crate::supervisor;
use crate::tasks::Tasks;

/// tor's default for `ShutdownWaitLength`.
const CLUSTER_WAIT: Duration = Duration::from_secs(30);

/// How long SIGINT, SIGTERM and `SIGNAL SHUTDOWN` let visitors finish. A lone machine waits only if
/// it is told to, because no other takes its new visitors meanwhile.
pub(crate) fn shutdown_wait(config: &Config) -> Duration {
    let is_clustered = config.services.iter().any(|service| service.options.cluster.is_some());
    config.options.shutdown_wait.or(is_clustered.then_some(CLUSTER_WAIT)).unwrap_or_default()
}

/// Drains every service, for at most `limit`.
pub(crate) async fn run(services: &Services, limit: Duration) {
    let all = services.all();
    if all.is_empty() || limit.is_zero() {
        return;
    }
    let open = || all.iter().map(|it| it.service.status().streams.open).sum::<usize>();
    supervisor::draining(limit);
    tracing::info!(
        "Taking no new visitors, and waiting up to {} seconds for {} open streams.",
        limit.as_secs(),
        open()
    );
    let drained = join_all(all.iter().map(|hosted| hosted.service.drain()));
    if tokio::time::timeout(limit, drained).await.is_err() {
        tracing::warn!("The time for draining is over, and {} streams are cut short.", open());
    }
}

/// Drains in the background, and then has the daemon exit for this `reason`.
pub(crate) fn then_exit(services: &Services, tasks: &Tasks, limit: Duration, reason: &'static str) {
    let services = services.clone();
    let tasks = tasks.clone();
    tokio::spawn(async move {
        run(&services, limit).await;
        tasks.finish(reason);
    });
}
