//! A service's defences, its queue of streams, and its directory.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;

use futures::future::join_all;
use tearless_lab::TestNetwork;
use tearless_onion::config::PostQuantum;
use tearless_onion::events::{EventKind, Events, PassEvent};
use tearless_onion::keys::{ClientKey, IdentityKey};
use tearless_onion::service::{GrantError, Stopped};
use tearless_onion::wallet::Spending;
use tearless_onion::{HostError, IsolationToken, ServiceConfig, Tor};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::{MINUTE, Scene, ephemeral, open, soon};

async fn next_batch(events: &mut Events) -> u32 {
    loop {
        if let EventKind::Pass(_, PassEvent::Issued { count, .. }) =
            events.next().await.unwrap().kind
        {
            return count;
        }
    }
}

/// A visitor who insists on the post-quantum upgrade, and spends a pass whenever it has one.
fn demanding_visitor(scene: &Scene) -> Tor {
    let mut config = scene.network.config();
    config.post_quantum = PostQuantum::Required;
    config.pass_spending = Spending::Always;
    config.pass_batch = 1;
    Tor::new(config).unwrap()
}

#[tokio::test(start_paused = true)]
async fn by_default_a_service_is_post_quantum_counts_work_and_sells_passes_that_it_takes() {
    let scene = Scene::with(ServiceConfig::ephemeral(IdentityKey::generate())).await;
    assert!(scene.service.config().proof_of_work.is_some());
    let mut events = scene.host.events();
    let visitor = demanding_visitor(&scene);
    let token = IsolationToken::new();
    let (near, far) = open(&visitor, &scene.service, token).await;
    assert_eq!(far.circuit().grant_passes(1), Err(GrantError::EarnedByWork));
    assert_eq!(soon(next_batch(&mut events)).await, 1);

    sleep(MINUTE).await;
    near.circuit().close();
    assert_eq!(scene.service.status().requests.pass.launched, 0);
    open(&visitor, &scene.service, token).await;
    assert_eq!(scene.service.status().requests.pass.launched, 1);
}

#[tokio::test(start_paused = true)]
async fn granted_passes_go_to_that_circuits_token_alone() {
    let scene = Scene::start().await;
    let mut events = scene.host.events();
    let visitor = demanding_visitor(&scene);
    let member = IsolationToken::new();
    let (near, far) = open(&visitor, &scene.service, member).await;
    assert_eq!(near.circuit().grant_passes(1), Err(GrantError::UnknownCircuit));
    assert_eq!(far.circuit().grant_passes(101), Err(GrantError::OverCap(100)));
    far.circuit().grant_passes(5).unwrap();
    assert_eq!(soon(next_batch(&mut events)).await, 5);

    sleep(MINUTE).await;
    near.circuit().close();
    for (token, by_pass) in [(IsolationToken::new(), 0), (member, 1)] {
        open(&visitor, &scene.service, token).await;
        assert_eq!(scene.service.status().requests.pass.launched, by_pass);
    }
    assert_eq!(far.circuit().grant_passes(1), Err(GrantError::UnknownCircuit));
}

#[tokio::test(start_paused = true)]
async fn a_visitor_who_floods_a_slow_program_with_streams_loses_only_its_own() {
    let scene = Scene::start().await;
    let address = scene.service.hostname();
    let connect = |token| {
        let visitor = scene.visitor.clone();
        let address = address.clone();
        tokio::spawn(async move { visitor.connect(&address, 80, token).await })
    };
    let greedy = IsolationToken::new();
    let (_near, far) = scene.open(greedy).await;
    let flood: Vec<_> = (0..1100).map(|_| connect(greedy)).collect();
    sleep(MINUTE / 6).await;
    let honest = connect(IsolationToken::new());
    sleep(MINUTE / 6).await;

    // With few file descriptors, the limit on all visitors' streams comes before the queue's.
    let streams = scene.service.status().streams;
    let lost = streams.unaccepted + streams.refused + streams.evicted;
    assert!(streams.waiting <= 1024 && lost >= 1101 - 1024, "{streams:?}");
    let first_two = join_all([scene.service.accept(), scene.service.accept()]).await;
    let is_honest =
        |stream: &&_| tearless_onion::Stream::circuit(stream).id() != far.circuit().id();
    assert_eq!(first_two.iter().flatten().filter(is_honest).count(), 1);
    soon(honest).await.unwrap().unwrap();
    assert!(flood.iter().filter(|stream| stream.is_finished()).count() as u64 >= lost);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_the_program_holds_idle_still_gives_way_to_a_newcomer() {
    let network = TestNetwork::start().await.unwrap();
    let mut config = network.config();
    // This has room for 128 streams.
    config.memory_limit = 1 << 20;
    let host = Tor::new(config).unwrap();
    let service = host.host(ephemeral()).unwrap();
    soon(service.reachable()).await;
    let visitor = network.instance().await.unwrap();
    let hoarder = IsolationToken::new();
    let (mut cut_short, mut idlest) = open(&visitor, &service, hoarder).await;
    idlest.write_all(b"half").await.unwrap();
    sleep(MINUTE / 60).await;
    let reader = tokio::spawn(async move { idlest.read_u8().await });
    let mut hoard = Vec::new();
    for _ in 1..128 {
        hoard.push(open(&visitor, &service, hoarder).await);
    }
    assert_eq!(service.status().streams.evicted, 0);

    open(&visitor, &service, IsolationToken::new()).await;
    assert_eq!(soon(reader).await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionAborted);
    assert_eq!(service.status().streams.evicted, 1);
    let mut received = Vec::new();
    let end = soon(cut_short.read_to_end(&mut received)).await.unwrap_err();
    assert_eq!((&received[..], end.kind()), (&b"half"[..], ErrorKind::ConnectionReset));
}

#[tokio::test(start_paused = true)]
async fn a_dropped_service_finishes_its_streams_and_can_be_hosted_again() {
    let config = ephemeral();
    let scene = Scene::with(config.clone()).await;
    assert!(matches!(scene.host.host(config.clone()), Err(HostError::AddressInUse)));
    let (mut near, mut far) = scene.open(IsolationToken::new()).await;

    drop(scene.service);
    far.write_all(b"last words").await.unwrap();
    drop(far);
    let mut words = String::new();
    soon(near.read_to_string(&mut words)).await.unwrap();
    assert_eq!(words, "last words");

    let again = scene.host.host(config).unwrap();
    let (accepted, ()) = tokio::join!(again.accept(), async { again.stop() });
    assert_eq!(accepted.err(), Some(Stopped));
}

#[tokio::test(start_paused = true)]
async fn a_directory_keeps_its_address_its_privacy_and_its_anonymity() {
    let network = TestNetwork::start().await.unwrap();
    let tor = Tor::new(network.config()).unwrap();
    let mut config = network.config();
    config.single_onion = true;
    let known = Tor::new(config).unwrap();
    let home = tempfile::tempdir().unwrap();
    let in_directory = |name| ServiceConfig::new(home.path().join(name));

    let address = tor.host(in_directory("anonymous")).unwrap().address();
    assert!(tor.host(in_directory("anonymous")).unwrap().address() == address);
    assert!(matches!(known.host(in_directory("anonymous")), Err(HostError::OtherAnonymity(_))));
    known.host(in_directory("known")).unwrap();
    assert!(matches!(tor.host(in_directory("known")), Err(HostError::OtherAnonymity(_))));

    let mut private = in_directory("private");
    private.authorized_clients = Some(vec![ClientKey::from_bytes(&[7; 32]).public()]);
    tor.host(private).unwrap();
    fs::write(home.path().join("anonymous/authorized_clients/alice.auth"), "").unwrap();
    for name in ["private", "anonymous"] {
        assert!(matches!(tor.host(in_directory(name)), Err(HostError::WasPrivate(_))), "{name}");
    }

    assert!(matches!(tor.host(in_directory("unmounted/keys")), Err(HostError::Create(..))));
    for count in [0, 21] {
        let mut absurd = ephemeral();
        absurd.introduction_points = count;
        assert!(matches!(tor.host(absurd), Err(HostError::OutOfRange("introduction_points"))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_private_service_opens_to_everyone_only_when_it_is_told_to() {
    let network = TestNetwork::start().await.unwrap();
    let tor = Tor::new(network.config()).unwrap();
    let home = tempfile::tempdir().unwrap();
    for public in [ephemeral(), ServiceConfig::new(home.path().join("site"))] {
        let mut private = public.clone();
        private.authorized_clients = Some(vec![ClientKey::from_bytes(&[7; 32]).public()]);
        let service = tor.host(private.clone()).unwrap();
        assert!(matches!(service.reconfigure(public.clone()), Err(HostError::IsPrivate)));
        if let Some(directory) = public.directory() {
            let listed = directory.join("authorized_clients/alice.auth");
            fs::write(&listed, "").unwrap();
            assert!(matches!(service.make_public(), Err(HostError::WasPrivate(_))));
            fs::remove_file(listed).unwrap();
        }
        assert_eq!(service.config(), private);

        service.make_public().unwrap();
        assert_eq!(service.config(), public);
        drop(service);
        tor.host(public).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_services_directory_is_not_opened_again_by_any_name() {
    let network = TestNetwork::start().await.unwrap();
    let tor = Tor::new(network.config()).unwrap();
    let home = tempfile::tempdir().unwrap();
    let in_directory = |name| ServiceConfig::new(home.path().join(name));
    let service = tor.host(in_directory("site")).unwrap();
    symlink("site", home.path().join("link")).unwrap();
    for name in ["site", "link"] {
        assert!(matches!(tor.open_service(in_directory(name)), Err(HostError::AddressInUse)));
    }
    drop(service);
    tor.open_service(in_directory("link")).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_key_whose_clients_are_missing_or_unreadable_is_not_served_to_everyone() {
    let network = TestNetwork::start().await.unwrap();
    let tor = Tor::new(network.config()).unwrap();
    let home = tempfile::tempdir().unwrap();
    let path = |name| home.path().join(name);
    let host = || tor.host(ServiceConfig::new(home.path()));
    let put_a_key = || fs::write(path("hs_ed25519_secret_key"), IdentityKey::generate().to_file());
    put_a_key().unwrap();
    assert!(matches!(host(), Err(HostError::StrayKey(_))));
    fs::write(path("tearless-public"), "").unwrap();

    symlink("unmounted", path("authorized_clients")).unwrap();
    assert!(matches!(host(), Err(HostError::WasPrivate(_))));
    fs::remove_file(path("authorized_clients")).unwrap();
    host().unwrap();

    // The confirmation was for that key alone.
    put_a_key().unwrap();
    assert!(matches!(host(), Err(HostError::StrayKey(_))));
}
