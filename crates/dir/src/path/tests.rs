//! Path selection on Arti's made-up network of 40 relays: ten each of middles, exits, guards and
//! guard-exits, in families of two and in five subnets.

mod guard_rules;
mod onion;
mod rules;
mod tors_guards;

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use tearless_proto::{LinkSpecifiers, Params};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};
use tor_netdir::testnet;
use tor_netdoc::doc::netstatus::Lifetime;
use tor_netdoc::types::relay_flags::RelayFlag;

use super::*;

/// The network, with the relays in `unstable` no longer fit to be vanguards.
fn view(unstable: &HashSet<u8>) -> std::sync::Arc<View> {
    view_with(unstable, 1)
}

fn view_with(unstable: &HashSet<u8>, guards_in_use: i32) -> std::sync::Arc<View> {
    let netdir = testnet::construct_custom_netdir(|index, relay, consensus| {
        consensus.param("guard-n-primary-guards-to-use", guards_in_use);
        if unstable.contains(&(index as u8)) {
            relay.rs.set_flags(RelayFlag::Running | RelayFlag::Valid | RelayFlag::Fast);
        }
    });
    view_of(netdir.unwrap())
}

fn view_of(netdir: tor_netdir::PartialNetDir) -> std::sync::Arc<View> {
    let netdir = netdir.unwrap_if_sufficient().unwrap();
    View::new(netdir, Params::default(), Default::default(), None, true).into()
}

async fn open(directory: &TempDir, view: &std::sync::Arc<View>) -> Paths {
    let guards = Guards::open(directory.path(), tearless_host::Clock::default()).unwrap();
    guards.update(view.clone());
    settle().await;
    Paths::new(PathRules::default(), guards)
}

/// Lets the guard algorithm's tasks take in what they were told.
async fn settle() {
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }
}

fn pick(paths: &Paths, view: &View, purpose: Purpose<'_>) -> Path {
    paths.pick(view, purpose, SystemTime::now(), &mut rand::rng()).unwrap()
}

/// The test network numbers its relays in every byte of their identities.
fn numbers(path: &Path) -> Vec<u8> {
    path.hops.iter().map(|hop| hop.identity().rsa[0]).collect()
}

async fn use_guard(paths: &Paths, view: &View) -> u8 {
    let path = pick(paths, view, Purpose::Rendezvous);
    let guard = numbers(&path)[0];
    assert!(path.guard.succeeded().await);
    settle().await;
    guard
}

#[tokio::test]
async fn exit_paths_share_no_family_or_subnet() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    for _ in 0..300 {
        let path = pick(&paths, &view, Purpose::Exit(ExitNeed::Ipv4(25)));
        let numbers = numbers(&path);
        let distinct = |of: fn(&u8) -> u8| numbers.iter().map(of).collect::<HashSet<_>>().len();
        assert_eq!(
            (distinct(|number| number / 2), distinct(|number| number % 5)),
            (3, 3),
            "{numbers:?}"
        );
        // Of the exits, only those with even numbers allow more than the web.
        assert!(
            numbers[0] >= 20 && numbers[2] / 10 % 2 == 1 && numbers[2].is_multiple_of(2),
            "{numbers:?}"
        );
        assert!(!paths.exit_allows(&view, path.hops[2].identity(), ExitNeed::Ipv6(25)));
    }
}

#[tokio::test]
async fn relays_with_one_family_id_share_no_exit_path() {
    let netdir = testnet::construct_custom_netdir(|index, relay, _| {
        relay.md.add_family_id(format!("test:{}", index % 3).parse().unwrap());
    });
    let directory = TempDir::new().unwrap();
    let view = view_of(netdir.unwrap());
    let paths = open(&directory, &view).await;
    for _ in 0..100 {
        let numbers = numbers(&pick(&paths, &view, Purpose::Exit(ExitNeed::Ipv4(80))));
        assert_eq!(numbers.iter().map(|number| number % 3).collect::<HashSet<_>>().len(), 3);
    }
}

/// A fifth of the exits are in the guard's subnet.
#[tokio::test]
async fn an_exit_that_is_related_to_the_guard_brings_in_no_other_guard() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let guard = use_guard(&paths, &view).await;
    for _ in 0..200 {
        assert_eq!(numbers(&pick(&paths, &view, Purpose::Exit(ExitNeed::Ipv4(25))))[0], guard);
    }
}

#[tokio::test]
async fn guards_survive_a_restart() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let mut seen = HashSet::new();
    for _ in 0..6 {
        let paths = open(&directory, &view).await;
        seen.insert(use_guard(&paths, &view).await);
        paths.guards().save().unwrap();
    }
    assert_eq!(seen.len(), 1);
}

#[tokio::test]
async fn an_outage_of_any_length_ends_at_the_same_guard() {
    for failures in [1, 2, 3, 4, 7, 19, 50] {
        let directory = TempDir::new().unwrap();
        let view = view(&HashSet::new());
        let paths = open(&directory, &view).await;
        let guard = use_guard(&paths, &view).await;
        let attempt =
            || paths.pick(&view, Purpose::Rendezvous, SystemTime::now(), &mut rand::rng());
        for _ in 0..failures {
            attempt().into_iter().for_each(|path| path.guard.failed(Instant::now()));
            settle().await;
        }
        let used = loop {
            let Ok(path) = attempt() else { continue };
            let tried = numbers(&path)[0];
            if path.guard.connected().await {
                break tried;
            }
            settle().await;
        };
        assert_eq!(used, guard, "after {failures} failures");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dial_from_an_outage_that_fails_after_it_costs_no_guard_whoever_waits_for_it() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let guard = use_guard(&paths, &view).await;
    pick(&paths, &view, Purpose::Rendezvous).guard.failed(Instant::now());
    settle().await;
    let old_dial = Instant::now();
    sleep(Duration::from_secs(5)).await;
    assert!(!pick(&paths, &view, Purpose::Rendezvous).guard.connected().await);
    settle().await;

    let joins_old_dial = pick(&paths, &view, Purpose::Rendezvous);
    assert_eq!(numbers(&joins_old_dial)[0], guard);
    joins_old_dial.guard.failed(old_dial);
    settle().await;
    assert_eq!(use_guard(&paths, &view).await, guard);
}

#[tokio::test]
async fn many_circuits_failing_at_one_guard_are_no_outage() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let dead = use_guard(&paths, &view).await;
    let waiting = [(); 5].map(|()| pick(&paths, &view, Purpose::Rendezvous));
    waiting.into_iter().for_each(|path| path.guard.failed(Instant::now()));
    settle().await;
    for _ in 0..3 {
        assert_ne!(use_guard(&paths, &view).await, dead);
    }
}

#[tokio::test]
async fn guards_that_are_really_down_are_left() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let mut down = HashSet::new();
    for _ in 0..20 {
        let path = pick(&paths, &view, Purpose::Rendezvous);
        let guard = numbers(&path)[0];
        if down.len() < 3 || down.contains(&guard) {
            down.insert(guard);
            path.guard.failed(Instant::now());
        } else if path.guard.connected().await {
            return;
        }
        settle().await;
    }
    panic!("no working guard was accepted");
}

#[tokio::test]
async fn a_damaged_guard_file_is_set_aside_and_a_later_format_is_left_alone() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("tearless-guards.json");
    let open = || Guards::open(directory.path(), tearless_host::Clock::default());
    for damaged in [r#"{"version":1,"sta"#, r#"{"version":1,"state":7}"#, "[]"] {
        std::fs::write(&path, damaged).unwrap();
        assert!(open().is_ok());
        assert_eq!(std::fs::read_to_string(path.with_added_extension("damaged")).unwrap(), damaged);
    }
    std::fs::write(&path, r#"{"version":2}"#).unwrap();
    assert!(
        open().is_err_and(|error| error.to_string().contains("later Tearless")) && path.exists()
    );
}

/// A page can have exit circuits built until an exit is related to a guard.
#[tokio::test]
async fn ruling_out_one_guard_in_use_brings_in_no_third() {
    let directory = TempDir::new().unwrap();
    let view = view_with(&HashSet::new(), 2);
    let paths = open(&directory, &view).await;
    let guard = |avoid: Option<RelayIdentity>| {
        *paths.guards().pick(&view, |it| Some(*it.identity()) != avoid).unwrap().0.identity()
    };
    let in_use: HashSet<_> = (0..50).map(|_| guard(None)).collect();
    let [first, second] = Vec::from_iter(in_use).try_into().unwrap();
    assert!((0..50).all(|_| guard(Some(first)) == second));
}

#[tokio::test]
async fn a_guard_that_is_not_ready_gives_way_to_the_other_in_use_but_never_to_a_third() {
    let directory = TempDir::new().unwrap();
    let view = view_with(&HashSet::new(), 2);
    let paths = open(&directory, &view).await;
    let first = |path: Path| *path.hops[0].identity();
    let in_use: HashSet<_> =
        (0..50).map(|_| first(pick(&paths, &view, Purpose::Rendezvous))).collect();
    let [slow, other] = Vec::from_iter(in_use).try_into().unwrap();
    let avoiding = |unready: &[RelayIdentity]| {
        let is_ready = |guard: &_| !unready.contains(guard);
        let now = SystemTime::now();
        paths.pick_if_ready(&view, Purpose::Rendezvous, &is_ready, now, &mut rand::rng()).map(first)
    };
    assert!((0..50).all(|_| avoiding(&[slow]) == Some(other)));
    assert_eq!(avoiding(&[slow, other]), None);
}

const DAY: Duration = Duration::from_secs(24 * 3600);

/// Whether a guard that was first used today is still known as used on that `day`, if the consensus
/// lasts until the other. The same relay may be drawn again, so only the file can tell.
async fn is_kept(directory: &TempDir, day: u32, consensus_days: u32) -> bool {
    let start = SystemTime::now();
    let life = Lifetime::new(start, start + DAY / 2, start + consensus_days * DAY).ok();
    let netdir = testnet::construct_custom_netdir_with_params(|_, _, _| {}, [("a", 0)], life);
    let netdir = netdir.unwrap().unwrap_if_sufficient().unwrap();
    let view: std::sync::Arc<_> =
        View::new(netdir, Params::default(), Default::default(), None, true).into();
    let clock = tearless_host::Clock::virtual_from(start);
    let guards = Guards::open(directory.path(), clock).unwrap();
    let paths = Paths::new(PathRules::default(), guards);
    paths.guards().update(view.clone());
    settle().await;
    use_guard(&paths, &view).await;
    clock.set(start + day * DAY);
    paths.guards().update(view);
    settle().await;
    has_used_guard(directory, paths.guards())
}

fn has_used_guard(directory: &TempDir, guards: &Guards) -> bool {
    guards.save().unwrap();
    let file = std::fs::read(directory.path().join("tearless-guards.json")).unwrap();
    let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
    !file["state"]["default"]["confirmed"].as_array().unwrap().is_empty()
}

#[tokio::test]
async fn a_guard_is_kept_for_48_to_60_days_from_its_first_use() {
    assert!(is_kept(&TempDir::new().unwrap(), 47, 100).await);
    assert!(!is_kept(&TempDir::new().unwrap(), 61, 100).await);
}

#[tokio::test]
async fn a_clock_that_is_set_forward_costs_no_guard() {
    let directory = TempDir::new().unwrap();
    assert!(is_kept(&directory, 365, 1).await);
    let wrong = tearless_host::Clock::virtual_from(SystemTime::now() + 365 * DAY);
    let restarted = Guards::open(directory.path(), wrong).unwrap();
    settle().await;
    assert!(has_used_guard(&directory, &restarted));
}
