//! Onion paths and their vanguards.

use rand::SeedableRng;
use rand::rngs::StdRng;
use tor_netdir::Relay;

use super::*;
use crate::view::identity;

const HOUR: Duration = Duration::from_secs(3600);

/// The members of each layer, after `time`.
fn members(vanguards: &Vanguards, view: &View, time: SystemTime) -> Vec<HashSet<u8>> {
    let layers = vanguards.current(view, &RelayRules::default(), time, &mut rand::rng());
    let number = |relay: &Relay<'_>| identity(relay).rsa[0];
    layers.iter().map(|layer| layer.members(view).iter().map(number).collect()).collect()
}

#[tokio::test]
async fn a_peer_who_picks_the_last_hop_moves_neither_guard_nor_vanguards() {
    for are_full in [false, true] {
        let directory = TempDir::new().unwrap();
        let view = view(&HashSet::new());
        let mut paths = open(&directory, &view).await;
        if are_full {
            paths = paths.with_full_vanguards(directory.path()).unwrap();
        }
        let guard = use_guard(&paths, &view).await;
        let layers = members(paths.vanguards().unwrap(), &view, SystemTime::now());
        for last in view.relays().collect::<Vec<_>>().iter().cycle().take(400) {
            let with_middle = 4 + usize::from(are_full);
            for (purpose, length) in
                [(Purpose::Onion(last), with_middle), (Purpose::Hosting(last), 4)]
            {
                let path = pick(&paths, &view, purpose);
                let numbers = numbers(&path);
                assert_eq!(
                    (numbers[0], numbers.len(), &path.hops[length - 1]),
                    (guard, length, last)
                );
                assert!(
                    numbers.windows(3).all(|run| run.iter().collect::<HashSet<_>>().len() == 3)
                );
                assert!(layers.iter().zip(&numbers[1..]).all(|(layer, hop)| layer.contains(hop)));
            }
        }
    }
}

#[tokio::test]
async fn every_relay_that_is_named_rules_out_one_vanguard_for_new_paths_and_spares_alike() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let now = SystemTime::now();
    let guard = use_guard(&paths, &view).await;
    while members(&paths.lite_vanguards, &view, now)[0].contains(&guard) {
        paths.forget_vanguards();
    }
    let spares: Vec<_> = (0..20).map(|_| pick(&paths, &view, Purpose::Rendezvous)).collect();
    for last in view.relays() {
        let second_hop = |_| numbers(&pick(&paths, &view, Purpose::Onion(&last)))[1];
        let used: HashSet<_> = (0..60).map(second_hop).collect();
        assert_eq!(used.len(), 3);
        let rules = paths.spare_rules(&view, Some(&last), now, &mut rand::rng()).unwrap();
        for spare in &spares {
            let fits = used.contains(&numbers(spare)[1]) && spare.hops[2] != last;
            assert!(rules.is_current(&spare.hops) && rules.allow(&spare.hops) == fits);
        }
    }
}

#[tokio::test]
async fn the_hop_that_a_peer_sees_does_not_depend_on_our_guards_or_vanguards() {
    let view = view_with(&HashSet::new(), 2);
    let last = view.relays().next().unwrap();
    let mut seen = HashSet::new();
    for _ in 0..3 {
        let directory = TempDir::new().unwrap();
        let paths = open(&directory, &view).await;
        let third_hop = |seed| {
            let purpose = Purpose::Onion(&last);
            let rng = &mut StdRng::seed_from_u64(seed);
            numbers(&paths.pick(&view, purpose, SystemTime::now(), rng).unwrap())[2]
        };
        seen.insert((0..300).map(third_hop).collect::<Vec<_>>());
    }
    assert_eq!(seen.len(), 1);
}

#[tokio::test]
async fn a_last_hop_with_the_keys_of_two_relays_gets_no_path_whichever_they_are() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let paths = open(&directory, &view).await;
    let now = SystemTime::now();
    for relay in view.relays() {
        let identity = RelayIdentity { rsa: [99; 20], ..*relay.identity() };
        let specifiers = LinkSpecifiers::new(relay.specifiers.addresses(), identity);
        let last = Target { specifiers, ..relay };
        assert!(paths.pick(&view, Purpose::Onion(&last), now, &mut rand::rng()).is_err());
        assert!(paths.spare_rules(&view, Some(&last), now, &mut rand::rng()).is_err());
    }
}

#[test]
fn a_point_whose_onion_key_is_zero_is_refused_before_any_circuit_is_built() {
    let view = view(&HashSet::new());
    let specifiers = view.relays().next().unwrap().specifiers;
    assert!(view.named_by_peer(&specifiers, [9; 32]).is_some());
    assert!(view.named_by_peer(&specifiers, [0; 32]).is_none());
}

#[test]
fn vanguards_retire_with_age_or_with_their_flags() {
    let stable = view(&HashSet::new());
    let start = SystemTime::now();
    let vanguards = Vanguards::lite();
    let after = |view: &View, hours: u32| members(&vanguards, view, start + hours * HOUR).remove(0);
    let first = after(&stable, 0);
    assert_eq!((first.len(), &after(&stable, 23)), (4, &first));
    let second = after(&view(&first), 23);
    assert!(second.len() == 4 && second.is_disjoint(&first));
    // Each new set is random, so it takes several to be sure of seeing a difference.
    assert!((1..=5).any(|turn| after(&stable, turn * 14 * 24) != second));
}

#[test]
fn full_vanguards_are_kept_on_disk_with_their_lifetimes_and_groups() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let start = SystemTime::now();
    let after_restart = |time: Duration| {
        let vanguards = Vanguards::full(directory.path()).unwrap();
        vanguards.forget();
        let layers = members(&vanguards, &view, start + time);
        vanguards.save().unwrap();
        let rules = RelayRules::default();
        let third = vanguards.current(&view, &rules, start + time, &mut rand::rng()).remove(1);
        let ruled_out_by = |last: Target| third.member_ruled_out_by(last.identity());
        (layers, view.relays().map(ruled_out_by).collect::<Vec<_>>())
    };
    let first = after_restart(Duration::ZERO);
    assert_eq!([first.0[0].len(), first.0[1].len()], [4, 6]);
    assert_eq!(after_restart(HOUR / 2), first);
    let month: Vec<_> = (1..15).map(|turn| after_restart(49 * turn * HOUR).0).collect();
    assert!(month.iter().all(|layers| layers[0] == first.0[0]));
    assert!(month.iter().any(|layers| layers[1] != first.0[1]));
    assert!((1..=8).any(|turn| after_restart(61 * turn * DAY).0[0] != first.0[0]));

    let path = directory.path().join("tearless-vanguards.json");
    std::fs::write(&path, r#"{"version":2}"#).unwrap();
    assert!(Vanguards::full(directory.path()).is_err());
    std::fs::write(&path, r#"{"version":1,"state":[]}"#).unwrap();
    assert!(Vanguards::full(directory.path()).is_ok());
    assert!(path.with_added_extension("damaged").exists());
}

#[tokio::test]
async fn a_middle_only_relay_is_no_vanguard_introduction_point_or_rendezvous_point() {
    let netdir = testnet::construct_custom_netdir(|index, relay, _| {
        if index % 2 == 1 {
            relay.rs.add_flags(RelayFlag::MiddleOnly);
        }
    });
    let directory = TempDir::new().unwrap();
    let view = view_of(netdir.unwrap());
    let paths = open(&directory, &view).await;
    for _ in 0..50 {
        paths.forget_vanguards();
        let point = paths.rules().pick_introduction_point(&view, [], &mut rand::rng());
        let point = point.unwrap().identity().rsa[0];
        let path = numbers(&pick(&paths, &view, Purpose::Rendezvous));
        assert_eq!([point % 2, path[1] % 2, path[2] % 2], [0; 3]);
    }
}
