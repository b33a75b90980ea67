//! Guards under the user's settings. Relays 20 to 39 have the Guard flag, and the even ones are
//! directory caches, as a new guard must be.

use std::sync::{Arc, Mutex};

use data_encoding::HEXUPPER;

use super::*;
use crate::{GuardChange, GuardLimits, GuardRules, GuardState, RelaySet};

fn set(relays: &[u8]) -> RelaySet {
    let mut set = RelaySet::default();
    relays.iter().for_each(|&relay| set.add(&HEXUPPER.encode(&[relay; 20])).unwrap());
    set
}

fn choosing(entry_nodes: &[u8], exclude_nodes: &[u8]) -> GuardRules {
    let options = PathRules {
        entry_nodes: set(entry_nodes),
        exclude_nodes: set(exclude_nodes),
        ..PathRules::default()
    };
    GuardRules { relays: RelayRules::new(options, None).into(), ..GuardRules::default() }
}

fn in_use(paths: &Paths, view: &View) -> HashSet<u8> {
    (0..200).map(|_| numbers(&pick(paths, view, Purpose::Rendezvous))[0]).collect()
}

fn saved(directory: &TempDir, paths: &Paths) -> serde_json::Value {
    paths.save().unwrap();
    let file = std::fs::read(directory.path().join("tearless-guards.json")).unwrap();
    serde_json::from_slice::<serde_json::Value>(&file).unwrap()["state"].take()
}

#[tokio::test]
async fn an_excluded_guard_is_passed_over_and_comes_back_with_the_file_unmarked() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let guard = use_guard(&paths, &view).await;
    let before = saved(&directory, &paths);

    paths.guards().set_rules(choosing(&[], &[guard]));
    paths.guards().update(view.clone());
    assert!(!in_use(&paths, &view).contains(&guard));
    let asked = |_| paths.guards().pick_for_directory(Some(&view)).unwrap().0.identity().rsa[0];
    assert!((0..50).map(asked).all(|other| other != guard));
    assert_eq!(saved(&directory, &paths), before);
    let listed = paths.guards().list().into_iter().find(|it| it.relay.rsa[0] == guard).unwrap();
    assert_eq!(listed.state, GuardState::Unusable);

    assert_ne!(use_guard(&paths, &view).await, guard);
    paths.guards().set_rules(GuardRules::default());
    assert_eq!(use_guard(&paths, &view).await, guard);
}

#[tokio::test]
async fn entry_nodes_get_a_lasting_sample_of_their_own_and_no_failure_leads_beyond_it() {
    let directory = TempDir::new().unwrap();
    let all_caches = testnet::construct_custom_netdir(|_, relay, _| {
        relay.rs.protos("DirCache=2".parse().unwrap());
    });
    let view = view_of(all_caches.unwrap());
    let paths = open(&directory, &view).await;
    let guard = use_guard(&paths, &view).await;
    let before = saved(&directory, &paths);
    let named = Vec::from_iter((20..40).filter(|relay| *relay != guard).take(3));
    paths.guards().set_rules(choosing(&named, &[]));
    let chosen = use_guard(&paths, &view).await;

    for _ in 0..30 {
        let picked = paths.pick(&view, Purpose::Rendezvous, SystemTime::now(), &mut rand::rng());
        if let Ok(path) = picked {
            assert!(named.contains(&numbers(&path)[0]));
            path.guard.failed(Instant::now());
        }
        settle().await;
    }
    let after = saved(&directory, &paths);
    assert_eq!(after["default"], before["default"]);
    assert_eq!(after["restricted"]["guards"].as_array().unwrap().len(), 3);

    for _restart in 0..5 {
        let guards = Guards::open(directory.path(), Default::default()).unwrap();
        guards.set_rules(choosing(&named, &[]));
        guards.update(view.clone());
        let paths = Paths::new(PathRules::default(), guards);
        assert_eq!(use_guard(&paths, &view).await, chosen);
        paths.save().unwrap();
    }
    assert_eq!(use_guard(&open(&directory, &view).await, &view).await, guard);
}

#[tokio::test]
async fn settings_that_leave_no_guard_fail_closed_and_say_so() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let guard = use_guard(&paths, &view).await;
    let firewall = GuardRules { is_dialable: Arc::new(|_| false), ..GuardRules::default() };
    // Relay 3 lacks the Guard flag.
    for rules in [choosing(&[3], &[]), choosing(&[24], &[24]), firewall] {
        paths.guards().set_rules(rules);
        let picked = paths.pick(&view, Purpose::Rendezvous, SystemTime::now(), &mut rand::rng());
        assert!(matches!(picked, Err(PathError::RuledOut(cause)) if cause.contains("Guard flag")));
        assert!(paths.guards().pick_for_directory(Some(&view)).is_none());
    }
    paths.guards().set_rules(GuardRules::default());
    assert_eq!(use_guard(&paths, &view).await, guard);
}

#[tokio::test]
async fn the_counts_of_guards_change_at_once() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let mut earlier = HashSet::new();
    for (in_use_at_once, primary, expected) in [(1, 3, 1), (4, 2, 2), (4, 5, 4)] {
        let limits = GuardLimits {
            in_use: Some(in_use_at_once),
            primary: Some(primary),
            for_directory: Some(1),
            lifetime: None,
        };
        paths.guards().set_rules(GuardRules { limits, ..GuardRules::default() });
        let guards = in_use(&paths, &view);
        assert!(guards.len() == expected && guards.is_superset(&earlier), "{guards:?}");
        let asked = |_| *paths.guards().pick_for_directory(Some(&view)).unwrap().0.identity();
        assert_eq!(HashSet::<_>::from_iter((0..50).map(asked)).len(), 1);
        earlier = guards;
    }
}

#[tokio::test]
async fn a_guards_lifetime_can_be_shortened_and_lengthened() {
    for (days, is_kept) in [(20, false), (100, true)] {
        let directory = TempDir::new().unwrap();
        tors_guards::write_state(&directory, &[(25, Some(if is_kept { 65 } else { 30 }))]);
        let guards = Guards::open(directory.path(), Default::default()).unwrap();
        let limits = GuardLimits { lifetime: Some(days * DAY), ..GuardLimits::default() };
        guards.set_rules(GuardRules { limits, ..GuardRules::default() });
        guards.update(view(&HashSet::new()));
        assert_eq!(has_used_guard(&directory, &guards), is_kept);
    }
}

#[tokio::test]
async fn a_listener_hears_of_each_guard_that_comes_answers_fails_and_is_dropped() {
    use GuardChange::{Down, Dropped, New, Up};
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let guards = Guards::open(directory.path(), Default::default()).unwrap();
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    guards.listen(move |guard, change| lock(&log).push((guard.rsa[0], change)));
    guards.update(view.clone());
    let paths = Paths::new(PathRules::default(), guards);
    let guard = use_guard(&paths, &view).await;
    use_guard(&paths, &view).await;
    pick(&paths, &view, Purpose::Rendezvous).guard.failed(Instant::now());
    let states = || Vec::from_iter(paths.guards().list().iter().map(|it| it.state));
    assert_eq!(states()[..2], [GuardState::Down, GuardState::NeverConnected]);

    paths.guards().drop_all();
    assert!(!states().is_empty() && states().iter().all(|it| *it == GuardState::NeverConnected));
    let changes = Vec::from_iter(lock(&heard).iter().filter(|it| it.0 == guard).map(|it| it.1));
    assert_eq!(changes[..4], [New, Up, Down, Dropped]);
}
