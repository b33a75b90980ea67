//! Several instances in one process, and what is left when one is dropped.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tearless_lab::TestNetwork;
use tearless_onion::config::ReconfigureError;
use tearless_onion::events::{EventKind, Failure};
use tearless_onion::service::Stopped;
use tearless_onion::{IsolationToken, StartError, Tor};
use tokio::io::AsyncReadExt;
use tokio::runtime::{Builder, Handle};

use crate::{Scene, ephemeral, open, soon};

#[tokio::test(start_paused = true)]
async fn instances_on_two_networks_hear_only_their_own_events_and_outlive_each_other() {
    let first = Scene::start().await;
    let second = Scene::start().await;
    let mut own = first.host.events();
    let mut other = second.host.events();
    first.open(IsolationToken::new()).await;
    let heard_of_it = |events: &mut tearless_onion::events::Events| {
        std::iter::from_fn(|| events.try_next()).any(|event| {
            matches!(event.kind, EventKind::Service(address, _) if address == first.service.address())
        })
    };
    assert!(heard_of_it(&mut own) && !heard_of_it(&mut other));

    let elsewhere =
        second.visitor.connect(&first.service.hostname(), 80, IsolationToken::new()).await;
    assert_eq!(elsewhere.unwrap_err().failure, Failure::NoDescriptor);
    drop(first);
    second.open(IsolationToken::new()).await;
}

#[tokio::test(start_paused = true)]
async fn a_directory_has_one_instance_at_a_time_and_is_free_once_that_is_dropped() {
    let network = TestNetwork::start().await.unwrap();
    let config = network.config();
    let tor = Tor::new(config.clone()).unwrap();
    soon(tor.bootstrapped()).await;
    let service = tor.host(ephemeral()).unwrap();
    let clone = tor.clone();
    drop(tor);
    assert!(matches!(Tor::new(config.clone()), Err(StartError::InUse(_))));

    drop(clone);
    let next = Tor::new(config.clone()).unwrap();
    assert_eq!(service.accept().await.err(), Some(Stopped));
    soon(next.bootstrapped()).await;
    next.stop();
    let refused = next.connect(&service.hostname(), 80, IsolationToken::new()).await;
    assert_eq!(refused.unwrap_err().failure, Failure::Stopped);

    let stopped_at_once = Tor::new(config).unwrap();
    stopped_at_once.stop();
    soon(stopped_at_once.bootstrapped()).await;
}

/// The instances have a runtime to themselves, so its tasks are theirs. Its clock is frozen before
/// they are dropped, so a task that would only have ended at some timeout stays, and is counted.
#[test]
fn dropping_an_instance_ends_all_its_tasks_although_its_services_and_streams_are_still_held() {
    let relays = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let network = relays.block_on(TestNetwork::with_delay(Duration::ZERO)).unwrap();
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let host = network.instance().await.unwrap();
        let visitor = network.instance().await.unwrap();
        let service = host.host(ephemeral()).unwrap();
        soon(service.reachable()).await;
        let (near, far) = open(&visitor, &service, IsolationToken::new()).await;
        let alive = || Handle::current().metrics().num_alive_tasks();
        assert!(alive() > 20, "{}", alive());

        tokio::time::pause();
        drop((host, visitor));
        let deadline = Instant::now() + Duration::from_secs(120);
        while alive() > 0 {
            assert!(Instant::now() < deadline, "{} tasks are left", alive());
            // A paused clock stands still while a blocking task runs.
            let pause = || std::thread::sleep(Duration::from_millis(10));
            tokio::task::spawn_blocking(pause).await.unwrap();
        }
        for mut stream in [near, far] {
            assert_eq!(stream.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
        }
    });
}

#[tokio::test(start_paused = true)]
async fn an_instance_leaves_the_processs_signals_limits_umask_and_logger_alone() {
    let state = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let is_kept =
            |line: &&str| ["Umask", "SigIgn", "SigCgt"].iter().any(|it| line.starts_with(it));
        (status.lines().filter(is_kept).collect::<String>(), getrlimit(Resource::Nofile))
    };
    let before = state();
    let scene = Scene::start().await;
    scene.open(IsolationToken::new()).await;
    assert_eq!(state(), before);
    tracing::subscriber::set_global_default(tracing::subscriber::NoSubscriber::new()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn settings_that_cannot_work_or_cannot_change_are_named() {
    let network = TestNetwork::start().await.unwrap();
    let mut config = network.config();
    config.pass_batch = 0;
    assert!(matches!(Tor::new(config.clone()), Err(StartError::OutOfRange("pass_batch"))));
    config.pass_batch = 1;
    let copy = config.clone();
    let outside = std::thread::spawn(move || Tor::new(copy)).join().unwrap();
    assert!(matches!(outside, Err(StartError::NoRuntime)));

    let tor = Tor::new(config.clone()).unwrap();
    config.single_onion = true;
    assert_eq!(tor.reconfigure(&config), Err(ReconfigureError::Fixed("single_onion")));
}
