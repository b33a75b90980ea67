//! Paths under the options that choose relays. Relay `n` is at `n % 5`.0.0.3.

use std::collections::{BTreeSet, HashMap};

use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::{GeoIpFiles, RelaySet};

const WEB: Purpose<'static> = Purpose::Exit(ExitNeed::Ipv4(443));

fn set(numbers: impl IntoIterator<Item = u8>) -> RelaySet {
    let fingerprint = |number| format!("{number:02x}").repeat(20) + ",";
    String::from_iter(numbers.into_iter().map(fingerprint)).parse().unwrap()
}

/// The rules under which only families keep relays apart.
fn loose() -> PathRules {
    PathRules { allow_shared_subnets: true, ..PathRules::default() }
}

struct Scene {
    directory: TempDir,
    view: Arc<View>,
    paths: Paths,
    guard: u8,
}

impl Scene {
    async fn new(rules: PathRules) -> Self {
        let directory = TempDir::new().unwrap();
        let view = view(&HashSet::new());
        let paths = open(&directory, &view).await;
        let guard = use_guard(&paths, &view).await;
        paths.set_rules(&rules);
        Self { directory, view, paths, guard }
    }

    fn try_pick(&self, purpose: Purpose<'_>) -> Result<Vec<u8>, PathError> {
        let now = SystemTime::now();
        let path = self.paths.pick(&self.view, purpose, now, &mut rand::rng())?;
        let numbers = numbers(&path);
        let is_possible = |run: &[u8]| run.iter().collect::<HashSet<_>>().len() == 3;
        assert!(numbers.windows(3).all(is_possible), "{numbers:?}");
        assert!(self.allows(purpose, &path.hops), "{numbers:?}");
        Ok(numbers)
    }

    fn allows(&self, purpose: Purpose<'_>, hops: &[Target]) -> bool {
        self.paths.allow(&self.view, purpose, hops, SystemTime::now(), &mut rand::rng())
    }

    /// The relays that many paths have at `hop`.
    fn used_at(&self, hop: usize, purpose: Purpose<'_>) -> BTreeSet<u8> {
        (0..400).map(|_| self.try_pick(purpose).unwrap()[hop]).collect()
    }

    fn relay(&self, number: u8) -> Target {
        self.view.relays().find(|relay| relay.identity().rsa[0] == number).unwrap()
    }

    fn cause(&self, purpose: Purpose<'_>) -> &'static str {
        match self.try_pick(purpose) {
            Err(PathError::RuledOut(cause)) => cause,
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn exit_paths_use_all_the_named_relays_that_are_not_excluded_and_no_others() {
    let scene = Scene::new(PathRules {
        middle_nodes: set([5, 7, 9]),
        exit_nodes: set([3, 15, 16, 17, 18, 19]),
        exclude_nodes: set([9, 19]),
        exclude_exit_nodes: set([7, 18]),
        ..loose()
    })
    .await;
    assert_eq!(scene.used_at(0, WEB), [scene.guard].into());
    assert_eq!(scene.used_at(1, WEB), [5, 7].into());
    assert_eq!(scene.used_at(2, WEB), [15, 16, 17].into());
    assert_eq!(scene.used_at(2, Purpose::Exit(ExitNeed::Ipv4(25))), [16].into());

    let allows = |hops: [u8; 3]| scene.allows(WEB, &hops.map(|number| scene.relay(number)));
    let others = [[20, 4, 15], [20, 9, 15], [20, 5, 14], [20, 5, 18], [20, 5, 19]];
    assert!(allows([20, 5, 15]) && !others.into_iter().any(allows));
    scene.paths.set_rules(&PathRules::default());
    assert!(allows([20, 4, 16]) && !allows([20, 5, 16]));
}

#[tokio::test]
async fn an_exit_gives_way_to_the_only_middle_and_the_guard_to_the_only_exit() {
    let mut scene = Scene::new(PathRules { middle_nodes: set([19]), ..loose() }).await;
    assert_eq!(scene.used_at(0, WEB), [scene.guard].into());
    assert!(scene.used_at(2, WEB).is_disjoint(&[18, 19].into()));

    while scene.guard < 30 {
        scene = Scene::new(loose()).await;
    }
    scene.paths.set_rules(&PathRules { exit_nodes: set([scene.guard]), ..loose() });
    assert_eq!(scene.used_at(2, WEB), [scene.guard].into());
    assert_eq!(scene.used_at(0, WEB).len(), 1);
}

#[tokio::test]
async fn no_exit_path_has_two_relays_of_one_node_family() {
    let families: [Vec<u8>; 2] = [(20..40).chain(5..15).collect(), (15..20).chain(0..2).collect()];
    let node_families = families.clone().map(set).into();
    let scene = Scene::new(PathRules { node_families, ..loose() }).await;
    assert_eq!(scene.used_at(2, WEB), (15..20).collect());
    assert_eq!(scene.used_at(1, WEB), (2..5).collect());
}

#[tokio::test]
async fn countries_come_from_a_file_without_which_there_is_no_path() {
    let scene = Scene::new(loose()).await;
    let file = scene.directory.path().join("geoip");
    let geoip = GeoIpFiles { ipv4: file.clone(), ipv6: "/nonexistent".into() };
    let base = PathRules { geoip, ..loose() };
    let networks_of_exits = |rules| {
        scene.paths.set_rules(&rules);
        BTreeSet::from_iter(scene.used_at(2, WEB).into_iter().map(|number| number % 5))
    };
    assert_eq!(networks_of_exits(base.clone()).len(), 5);

    let not_french = PathRules { exclude_exit_nodes: "{fr}".parse().unwrap(), ..base.clone() };
    scene.paths.set_rules(&not_french);
    assert!([WEB, Purpose::Rendezvous].iter().all(|&it| scene.cause(it).contains("GeoIPFile")));

    let range = |first: u32, code| format!("{},{},{code}\n", first << 24, (first << 24) + 255);
    let ranges = [range(1, "DE"), range(2, "FR"), range(3, "A1"), range(4, "US")];
    std::fs::write(file, ranges.concat()).unwrap();
    assert_eq!(networks_of_exits(not_french.clone()), [1, 4].into());
    let with_unknown = PathRules { exclude_unknown_countries: Some(false), ..not_french };
    assert_eq!(networks_of_exits(with_unknown), [0, 1, 3, 4].into());
    let known = PathRules { exclude_unknown_countries: Some(true), ..base.clone() };
    assert_eq!(networks_of_exits(known), [1, 2, 4].into());
    let named = PathRules { exit_nodes: "{De},{??},4.0.0.0/8".parse().unwrap(), ..base };
    assert_eq!(networks_of_exits(named), [0, 1, 4].into());

    let country = |address: &str| scene.paths.rules().country_code(address.parse().unwrap());
    let found = ["2.0.0.3", "9.9.9.9", "2001:db8::1"].map(country);
    assert_eq!(found, [Some("fr".into()), Some("??".into()), None]);
}

#[tokio::test]
async fn a_choice_that_leaves_no_path_names_its_option() {
    let scene = Scene::new(loose()).await;
    let last = scene.relay(0);
    let onion = Purpose::Onion(&last);
    for (rules, purpose, option) in [
        (PathRules { exit_nodes: set([1]), ..loose() }, WEB, "ExitNodes"),
        (PathRules { middle_nodes: set([99]), ..loose() }, WEB, "MiddleNodes"),
        (PathRules { middle_nodes: set([99]), ..loose() }, onion, "MiddleNodes"),
        (PathRules { layer2_nodes: set([1]), exclude_nodes: set([1]), ..loose() }, onion, "Layer2"),
        (PathRules { layer2_nodes: set([1]), layer3_nodes: set([1]), ..loose() }, onion, "Layer3"),
        (PathRules { exclude_nodes: set(0..40), ..loose() }, Purpose::Rendezvous, "ExcludeNodes"),
    ] {
        scene.paths.set_rules(&rules);
        assert!(scene.cause(purpose).contains(option), "{option}");
    }
}

#[tokio::test]
async fn an_excluded_vanguard_is_replaced_and_the_others_stay() {
    let scene = Scene::new(loose()).await;
    let before = scene.used_at(1, Purpose::Rendezvous);
    let excluded = *before.first().unwrap();
    let others = (0..20).filter(|number| !before.contains(number));
    let all_excluded: BTreeSet<_> = others.chain([excluded]).collect();
    scene.paths.set_rules(&PathRules { exclude_nodes: set(all_excluded.clone()), ..loose() });
    let after = scene.used_at(1, Purpose::Rendezvous);
    assert_eq!(Vec::from_iter(before.difference(&after)), [&excluded]);
    assert!(after.is_disjoint(&all_excluded));
    assert!(scene.used_at(2, Purpose::Rendezvous).is_disjoint(&all_excluded));
    for _ in 0..100 {
        let point = scene.paths.rules().pick_introduction_point(&scene.view, [], &mut rand::rng());
        assert!(!all_excluded.contains(&point.unwrap().identity().rsa[0]));
    }
}

#[tokio::test]
async fn named_layers_give_the_paths_of_tors_manual_and_middle_nodes_has_no_say_in_them() {
    let rules = PathRules { layer2_nodes: set(0..4), middle_nodes: set(8..12), ..loose() };
    let scene = Scene::new(rules.clone()).await;
    let last = scene.relay(15);
    let lengths = || {
        let purposes = [Purpose::Rendezvous, Purpose::Hosting(&last), Purpose::Onion(&last)];
        purposes.map(|purpose| scene.try_pick(purpose).unwrap().len())
    };
    assert_eq!(lengths(), [3, 4, 4]);
    assert_eq!(scene.used_at(1, Purpose::Rendezvous), (0..4).collect());
    assert_eq!(scene.used_at(2, Purpose::Onion(&last)), (8..12).collect());
    assert!(scene.used_at(2, Purpose::Rendezvous).len() > 20);
    let spares =
        scene.paths.spare_rules(&scene.view, Some(&last), SystemTime::now(), &mut rand::rng());
    assert!(!spares.unwrap().can_allow_any());

    scene.paths.set_rules(&PathRules { layer3_nodes: set(3..8), ..rules });
    assert_eq!(lengths(), [4, 4, 5]);
    assert_eq!(scene.used_at(2, Purpose::Rendezvous), (3..8).collect());
    assert_eq!(scene.used_at(3, Purpose::Onion(&last)), (8..12).collect());

    scene.paths.set_rules(&PathRules { disable_vanguards_lite: true, ..loose() });
    assert_eq!(lengths(), [3, 4, 4]);
    assert!(scene.used_at(1, Purpose::Rendezvous).len() > 20);
}

/// For each relay that a peer may name, the member of `layer` that our paths then lack.
fn groups(scene: &Scene, layer: &[u8]) -> HashMap<u8, u8> {
    scene.paths.set_rules(&PathRules { layer2_nodes: set(layer.iter().copied()), ..loose() });
    scene.paths.set_vanguards(false, scene.directory.path()).unwrap();
    let ruled_out = |named| {
        let last = scene.relay(named);
        let second_hop = |_| scene.try_pick(Purpose::Onion(&last)).unwrap()[1];
        let used: HashSet<_> = (0..80).map(second_hop).collect();
        let rules =
            scene.paths.spare_rules(&scene.view, Some(&last), SystemTime::now(), &mut rand::rng());
        let rules = rules.unwrap();
        let middle = if named == 19 { 18 } else { 19 };
        for member in layer {
            let spare = [scene.guard, *member, middle].map(|number| scene.relay(number));
            assert_eq!(rules.allow(&spare), used.contains(member));
        }
        let unused: Vec<_> = layer.iter().filter(|member| !used.contains(member)).collect();
        assert_eq!(unused.len(), 1);
        (named, *unused[0])
    };
    (0..40).map(ruled_out).collect()
}

/// A peer names every relay, before and after a change of the layer and a restart. It must find the
/// members neither as the only ones that rule something out, nor as the only ones that stay put.
#[tokio::test]
async fn naming_a_member_of_a_named_layer_does_what_naming_its_secret_group_does() {
    let mut scene = Scene::new(loose()).await;
    let before = groups(&scene, &[1, 3, 5]);
    let after = groups(&scene, &[1, 3, 5, 7]);
    assert!([1, 3, 5, 7].iter().all(|member| after[member] == *member));
    assert!(before.iter().all(|(named, member)| [7, *member].contains(&after[named])));

    scene.paths = open(&scene.directory, &scene.view).await;
    assert_eq!(groups(&scene, &[1, 3, 5, 7]), after);
    let elsewhere = Scene::new(loose()).await;
    assert_ne!(groups(&elsewhere, &[1, 3, 5, 7]), after);
}

/// tor fails when a visitor names the only vanguard, which gives that one away.
#[tokio::test]
async fn the_only_member_of_a_layer_is_reached_as_any_other_relay_is() {
    for (layer3_nodes, length) in [(set([]), 5), (set([3]), 6)] {
        let scene = Scene::new(PathRules { layer2_nodes: set([1]), layer3_nodes, ..loose() }).await;
        for last in scene.view.relays() {
            let path = scene.try_pick(Purpose::Onion(&last)).unwrap();
            assert_eq!((path[0], path[1], path.len()), (scene.guard, 1, length));
            let is_member = path[1..length - 3].contains(&last.identity().rsa[0]);
            let own = scene.try_pick(Purpose::Hosting(&last)).unwrap();
            assert_eq!(own.len() > 4, is_member);
        }
    }
}

#[tokio::test]
async fn a_guard_that_is_the_only_member_of_a_layer_gives_way_whatever_a_peer_names() {
    let scene = Scene::new(loose()).await;
    scene.paths.set_rules(&PathRules { layer2_nodes: set([scene.guard]), ..loose() });
    let guard_for = |last: Target| scene.try_pick(Purpose::Onion(&last)).unwrap()[0];
    assert_eq!(scene.view.relays().map(guard_for).collect::<HashSet<_>>().len(), 1);
}

#[tokio::test]
async fn any_mixture_of_sets_gives_a_path_that_obeys_them_or_says_why_not() {
    let scene = Scene::new(loose()).await;
    let rng = &mut StdRng::seed_from_u64(1);
    let mut found = 0;
    for _ in 0..300 {
        let [middles, exits, excluded, layer2, layer3] = [(); 5].map(|()| {
            let size = rng.random_range(0..8usize).saturating_sub(2);
            (0..20u8).sample(&mut *rng, size)
        });
        scene.paths.set_rules(&PathRules {
            middle_nodes: set(middles.clone()),
            exit_nodes: set(exits.clone()),
            exclude_nodes: set(excluded.clone()),
            layer2_nodes: set(layer2.clone()),
            layer3_nodes: set(layer3.clone()),
            ..loose()
        });
        let is_in = |set: &[u8], hop: &u8| set.is_empty() || set.contains(hop);
        let last = scene.relay(rng.random_range(0..40));
        for purpose in [WEB, Purpose::Onion(&last), Purpose::Hosting(&last)] {
            let path = match scene.try_pick(purpose) {
                Err(PathError::RuledOut(_)) => continue,
                path => path.unwrap(),
            };
            found += 1;
            let between = &path[1..path.len() - 1];
            assert!(between.iter().all(|hop| !excluded.contains(hop)));
            if matches!(purpose, Purpose::Exit(_)) {
                assert!(is_in(&middles, &path[1]) && is_in(&exits, &path[2]));
                assert!(!excluded.contains(&path[2]));
                continue;
            }
            let layers = if layer3.is_empty() { 1 } else { 2 };
            assert!(is_in(&layer2, &path[1]) && is_in(&layer3, &path[2]));
            assert!(between[layers..].iter().all(|hop| is_in(&middles, hop)));
        }
    }
    assert!(found > 500, "{found}");
}
