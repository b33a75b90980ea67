//! What services put at the directories.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use tearless_lab::{NetworkConfig, Socks};
use tearless_proto::onion::{Blinded, BlindedSecret, Descriptor, DescriptorError};
use tor_llcrypto::pk::ed25519::ExpandedKeypair;

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Observer, Pair, Scene, eventually, on_a_new_circuit};

#[test]
fn every_responsible_directory_gets_both_periods_descriptors() {
    let scene = Scene::shared();
    let pair = Pair::start_with(&scene, Ours, Ours, &["HiddenServiceNumIntroductionPoints 5"]);
    let observer = Observer::join(&scene);
    let periods = observer.view.publication_periods();
    assert_eq!(periods.len(), 2);
    for period in periods {
        eventually(|| {
            let descriptors = observer.descriptors(&pair.address, period);
            descriptors.iter().map(|found| found.introduction_points.len()).eq([5; 8])
        });
    }
}

/// Directories keep the descriptor with the higher counter, so a swap in either direction works
/// only if both programs count alike.
#[test]
fn our_revision_counters_continue_stock_tors() {
    let scene = Scene::shared();
    let started = SystemTime::now();
    let pair = Pair::start(&scene, Ours, Stock);
    let observer = Observer::join(&scene);
    let secret = std::fs::read(scene.path("keys/hs_ed25519_secret_key")).unwrap();
    let identity =
        ExpandedKeypair::from_secret_key_bytes(secret[32..].try_into().unwrap()).unwrap().into();
    for period in observer.view.publication_periods() {
        let mut found = None;
        eventually(|| {
            found = observer.descriptors(&pair.address, period).pop();
            found.is_some()
        });
        let keys = BlindedSecret::new(&identity, period, &mut rand::rng()).unwrap();
        let mut ours = (0..=started.elapsed().unwrap().as_secs() + 1).map(|seconds| {
            keys.revision(
                observer.view.shared_random_age(period, started + Duration::from_secs(seconds)),
            )
        });
        let theirs = found.unwrap().revision;
        assert!(ours.any(|revision| revision == theirs));
    }
}

#[test]
fn a_directory_cannot_alter_stock_tors_descriptor() {
    let scene = Scene::shared();
    let pair = Pair::start(&scene, Ours, Stock);
    pair.open();
    let observer = Observer::join(&scene);
    let period = observer.view.time_period();
    let blinded = Blinded::new(pair.address.parse().unwrap(), period).unwrap();
    let text = observer.descriptor_texts(&blinded, period).remove(0);
    let decode = |text: &str| Descriptor::decode(text, &blinded, SystemTime::now()).err();
    assert_eq!(decode(&text), None);
    let longer_lived = text.replace("descriptor-lifetime 180", "descriptor-lifetime 720");
    assert_eq!(decode(&longer_lived), Some(DescriptorError::Forged));
}

#[test]
fn worn_out_introduction_points_are_replaced_without_turning_visitors_away() {
    let limits = ["hs_intro_min_introduce2=2", "hs_intro_max_introduce2=3"];
    let scene = Scene::private(&NetworkConfig {
        consensus_params: limits.map(Into::into).into(),
        ..NetworkConfig::default()
    });
    let pair = Pair::start(&scene, Stock, Ours);
    pair.open();
    let observer = Observer::join(&scene);
    let listed = || -> HashSet<_> {
        let descriptors = observer.descriptors(&pair.address, observer.view.time_period());
        descriptors
            .iter()
            .flat_map(|found| &found.introduction_points)
            .map(|point| point.auth_key)
            .collect()
    };
    let first = listed();
    assert!(!first.is_empty());

    // The client keeps its first descriptor, so these visits go on through retired points.
    let visit = |socks: Socks| pair.join(socks.connect(&pair.address, Pair::PORT).unwrap());
    eventually(|| {
        visit(on_a_new_circuit(&pair.socks)).assert_carries(100);
        let now = listed();
        !now.is_empty() && now.is_disjoint(&first)
    });
    let newcomer = scene.daemon(Stock, "newcomer", &[]);
    pair.join(pair.connect(&newcomer.socks())).assert_carries(100);
}
