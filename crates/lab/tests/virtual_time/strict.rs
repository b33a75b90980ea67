//! `PostQuantum strict`, against attackers who hold every classical key.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use data_encoding::HEXUPPER;
use tearless_channel::{Error, http};
use tearless_circuits::{Config, PostQuantum};
use tearless_dir::{Directory, DirectoryError, DirectoryUse, Documents, directory_server};
use tearless_lab::embedded::{HostLink, Node, Settings};
use tearless_proto::certified::{KeyList, MlDsaSecret};
use tearless_relay::Authority;
use tokio::time::{sleep, timeout};

use crate::world::{ECHO, HOUR, UNPADDED, Visitor, World, relay_place, round_trip};

const AUTHENTICATED: &str = "ntor-v3+ML-KEM-auth/CGO-256";
const MINUTE: Duration = Duration::from_secs(60);

async fn strict_world(relays: u8, params: &[(&str, i32)]) -> World {
    let mut world = World::start(relays, &[&UNPADDED, params].concat(), |_| {}).await;
    world.post_quantum = PostQuantum::Strict;
    world
}

fn relay_settings(world: &World, name: &str, number: u8) -> Settings {
    let place = relay_place(number);
    let host = world.memory.host(place.listen.ip(), HostLink::default());
    Settings::new(host, world.embedded.authorities().clone(), &world.path(name), place).unwrap()
}

async fn assert_visits_with_every_relay_proven(visitor: &Visitor, address: &str) {
    let mut stream = visitor.connect(address, ECHO).await.unwrap();
    round_trip(&mut stream).await;
    let circuits = visitor.network.circuits();
    let onward = circuits.iter().filter(|(_, circuit)| circuit.path().len() > 1);
    let described: Vec<_> = onward.map(|(_, circuit)| circuit.describe()).collect();
    let joined = format!("{}, hs-ntor+ML-KEM/CGO-256", [AUTHENTICATED; 3].join(", "));
    assert!(described.contains(&joined), "{described:?}");
    let mut hops = described.iter().flat_map(|circuit| circuit.split(", "));
    assert!(hops.all(|hop| hop == AUTHENTICATED || hop.starts_with("hs-ntor")), "{described:?}");
}

#[tokio::test(start_paused = true)]
async fn every_relay_proves_its_key_before_and_after_the_keys_rotate() {
    let params = [("onion-key-rotation-days", 1), ("onion-key-grace-period-days", 1)];
    let mut world = strict_world(6, &params).await;
    let address = world.service().await;
    let visitor = world.visitor(HostLink::default()).await;
    assert_visits_with_every_relay_proven(&visitor, &address).await;
    let before: Vec<_> = visitor.network.directory().view().await.relays().collect();

    // A client that is idle for a day stops fetching the directory.
    sleep(15 * HOUR).await;
    visitor.network.note_activity();
    sleep(15 * HOUR).await;
    let view = visitor.network.directory().view().await;
    assert!(before.iter().all(|old| view.relay(old.identity()).unwrap().kem_key != old.kem_key));
    assert_visits_with_every_relay_proven(&visitor, &address).await;
    let with_old_keys = visitor.network.circuit_through(before[..2].to_vec()).await.unwrap();
    assert_eq!(with_old_keys.describe(), [AUTHENTICATED; 2].join(", "));
}

#[tokio::test(start_paused = true)]
async fn a_relay_with_all_of_anothers_classical_keys_fools_only_clients_that_are_not_strict() {
    let mut world = strict_world(5, &[]).await;
    let strict = world.visitor(HostLink::default()).await;
    world.post_quantum = PostQuantum::Auto;
    let lax = world.visitor(HostLink::default()).await;
    let [victim, other] = world.targets();
    let through_victim = async |visitor: &Visitor| {
        let view = visitor.network.directory().view().await;
        let hops = [&other, &victim].map(|relay| view.relay(relay.identity()).unwrap());
        let circuit = visitor.network.circuit_through(hops.into()).await?;
        http::get(&circuit, "/tor/keys/all", &[], 1 << 20).await.map(drop)
    };
    assert_eq!(through_victim(&strict).await, Ok(()));

    world.memory.switch_off(relay_place(0).listen.ip());
    world.embedded.relays().remove(0);
    let settings = relay_settings(&world, "thief", 0);
    fs::create_dir(world.path("thief/keys")).unwrap();
    for name in [
        "secret_id_key",
        "ed25519_master_id_secret_key",
        "secret_onion_key",
        "secret_onion_key_ntor",
    ] {
        let [from, to] = ["relay0", "thief"].map(|home| world.path(home).join("keys").join(name));
        fs::copy(from, to).unwrap();
    }
    sleep(MINUTE).await;
    let thief = Node::start(settings).await.unwrap();
    assert_eq!(
        (&thief.target.specifiers, thief.target.onion_key),
        (&victim.specifiers, victim.onion_key)
    );

    // By now the thief has sent its descriptor, and both clients hold a later consensus.
    sleep(4 * HOUR).await;
    let listed = strict.network.directory().view().await.relay(victim.identity()).unwrap();
    assert!(listed.kem_key == victim.kem_key && listed.kem_key != thief.target.kem_key);
    assert_eq!(through_victim(&lax).await, Ok(()));
    assert_eq!(through_victim(&strict).await, Err(Error::Destroyed));

    // The victim's descriptor expires, and the thief's still does not take its place.
    sleep(22 * HOUR).await;
    let newcomer = world.visitor(HostLink::default()).await;
    assert!(newcomer.network.directory().view().await.has_dropped(victim.identity()));
}

#[tokio::test(start_paused = true)]
async fn a_relay_without_the_upgrade_is_listed_without_a_key_and_refused() {
    let first_is_off = |settings: &mut Settings| {
        if settings.relay.nickname == "relay0" {
            settings.network.post_quantum = PostQuantum::Off;
        }
    };
    let mut world = World::start(4, &UNPADDED, first_is_off).await;
    let lax = world.visitor(HostLink::default()).await.network;
    assert!(lax.directory().view().await.relays().all(|relay| relay.kem_key.is_none()));
    assert!(!lax.config().cache_directory.join("tearless-key-list").exists());

    world.post_quantum = PostQuantum::Strict;
    let strict = world.visitor(HostLink::default()).await;
    let view = strict.network.directory().view().await;
    let hops = world.targets::<2>().map(|relay| view.relay(relay.identity()).unwrap());
    assert_eq!(hops.each_ref().map(|hop| hop.kem_key.is_some()), [false, true]);
    let refused = strict.network.circuit_through(hops.into()).await;
    assert_eq!(refused.err(), Some(Error::NotPostQuantum));
}

#[tokio::test(start_paused = true)]
async fn servers_keep_the_list_for_the_consensus_that_they_have_just_left() {
    let mut world = strict_world(4, &[]).await;
    let visitor = world.visitor(HostLink::default()).await;
    let first = world.embedded.documents().unwrap();
    let list = &first.key_lists[0];
    let path = format!("/tor/post-quantum/keys/{}", HEXUPPER.encode(list.consensus()));
    let [cache] = world.targets();
    let servers = [cache, world.embedded.authorities().servers[0].clone()];
    for (votes, expected) in [(1, Ok(list.encoded().to_vec())), (2, Err(Error::Status(404)))] {
        // Caches fetch in the first half of an interval.
        let then = first.valid_after + votes * HOUR + 45 * MINUTE;
        sleep(then.duration_since(visitor.network.now()).unwrap()).await;
        for server in &servers {
            let circuit = visitor.network.circuit_through(vec![server.clone()]).await.unwrap();
            assert!(http::get(&circuit, &path, &[], 1 << 20).await == expected);
        }
    }
}

/// A directory server that serves whatever the test gives it.
struct Forger(Mutex<Arc<Documents>>);

impl Authority for Forger {
    fn documents(&self) -> Option<Arc<Documents>> {
        Some(self.0.lock().unwrap().clone())
    }

    fn receive_descriptor(&self, _: &str) -> bool {
        false
    }
}

async fn bootstraps(visitor: &Visitor) -> bool {
    timeout(MINUTE, visitor.network.directory().view()).await.is_ok()
}

#[tokio::test(start_paused = true)]
async fn a_consensus_with_only_its_rsa_signature_is_refused_and_leaves_no_trace() {
    let mut world = strict_world(4, &[]).await;
    let genuine = world.embedded.documents().unwrap();
    sleep(HOUR).await;
    // To a client that never sees its list, this is what a forger with the RSA keys would make.
    let later = world.embedded.documents().unwrap();
    let certificates: Vec<_> = later.key_lists[0].certificates().collect();
    let other_key = MlDsaSecret::from_seed(&[1; 32]);
    let resigned = KeyList::sign(*later.key_lists[0].consensus(), &certificates, &other_key);

    let forger = Arc::new(Forger(Mutex::new(genuine.clone())));
    let mut settings = relay_settings(&world, "forger", 100);
    settings.relay.authority = Some(forger.clone());
    let node = Node::start(settings).await.unwrap();
    let server = directory_server(&[relay_place(100).listen], *node.target.identity());
    let mut deceived = |post_quantum| {
        let mut config = Config { post_quantum, ..world.new_host(HostLink::default()) };
        config.authorities.servers = vec![server.clone()];
        Visitor::start(config, Default::default())
    };

    for key_lists in [Vec::new(), vec![resigned.unwrap()]] {
        *forger.0.lock().unwrap() = Arc::new(Documents { key_lists, ..(*later).clone() });
        assert!(bootstraps(&deceived(PostQuantum::Auto)).await);
        let strict = deceived(PostQuantum::Strict);
        assert!(!bootstraps(&strict).await);
        for file in fs::read_dir(&strict.network.config().cache_directory).unwrap() {
            let name = file.unwrap().file_name();
            assert!(name == "tearless-guards.json" || name == "tearless-links.json", "{name:?}");
        }

        *forger.0.lock().unwrap() = genuine.clone();
        assert!(bootstraps(&strict).await, "an older, genuine consensus is still welcome");
        assert_eq!(strict.network.directory().view().await.valid_after(), genuine.valid_after);
    }
}

#[tokio::test(start_paused = true)]
async fn a_list_for_another_consensus_backs_none_from_the_network_or_the_disk() {
    let mut world = strict_world(4, &[]).await;
    let config = world.visitor(HostLink::default()).await.network.config().as_ref().clone();
    let cache = &config.cache_directory;
    let first = world.embedded.documents().unwrap();
    sleep(HOUR).await;
    let second = world.embedded.documents().unwrap();
    let now = config.host.clock.now() + 3 * HOUR;
    let open =
        |kept_for| Directory::open(&config.authorities, kept_for, cache, now, &mut rand::rng());
    let answer = |directory: &mut Directory, body: &[u8]| {
        let request = directory.requests(now).pop().unwrap();
        directory.receive(&request, body.to_vec(), now, &mut rand::rng())
    };

    let mut directory = open(DirectoryUse::StrictClient);
    assert!(directory.take_view().unwrap().relays().all(|relay| relay.kem_key.is_some()));
    assert_eq!(answer(&mut directory, second.consensus.as_bytes()), Ok(()));
    assert_eq!(answer(&mut directory, first.key_lists[0].encoded()), Err(DirectoryError::Unlisted));
    assert!(directory.take_view().is_none());
    assert_eq!(
        open(DirectoryUse::StrictClient).take_view().unwrap().valid_after(),
        first.valid_after
    );

    // A client that is not strict caches the second consensus beside the first list.
    assert_eq!(answer(&mut open(DirectoryUse::Client), second.consensus.as_bytes()), Ok(()));
    assert_eq!(open(DirectoryUse::Client).take_view().unwrap().valid_after(), second.valid_after);
    assert!(open(DirectoryUse::StrictClient).take_view().is_none());

    assert_eq!(answer(&mut directory, second.consensus.as_bytes()), Ok(()));
    assert_eq!(answer(&mut directory, second.key_lists[0].encoded()), Ok(()));
    assert_eq!(
        open(DirectoryUse::StrictClient).take_view().unwrap().valid_after(),
        second.valid_after
    );

    let mut damaged = fs::read(cache.join("tearless-key-list")).unwrap();
    damaged[1000] ^= 1;
    fs::write(cache.join("tearless-key-list"), damaged).unwrap();
    assert!(open(DirectoryUse::StrictClient).take_view().is_none());
}
