//! Isolation, and the errors of `connect`.

use tearless_onion::events::{
    DescriptorError, EndReason, EventKind, Failure, NetworkError, Stage, VisitStep,
};
use tearless_onion::keys::ClientKey;
use tearless_onion::{ConnectError, IsolationToken, Tor};

use crate::{MINUTE, Scene, ephemeral, soon};

async fn error(tor: &Tor, host: &str, port: u16) -> (Stage, Failure) {
    let error = tor.connect(host, port, IsolationToken::new()).await.unwrap_err();
    assert!(!error.to_string().contains(host), "{error}");
    let ConnectError { stage, failure } = error;
    (stage, failure)
}

#[tokio::test(start_paused = true)]
async fn the_service_sees_one_circuit_for_each_token_and_a_new_one_after_a_new_identity() {
    let scene = Scene::start().await;
    let seen = async |token| scene.open(token).await.1.circuit().id();
    let alice = IsolationToken::new();
    let first = seen(alice).await;
    assert_eq!(seen(alice).await, first);
    assert_ne!(seen(IsolationToken::new()).await, first);

    let once = IsolationToken::single_use();
    assert_ne!(seen(once).await, seen(once).await);
    scene.visitor.new_identity();
    assert_ne!(seen(alice).await, first);
}

#[tokio::test(start_paused = true)]
async fn each_error_names_the_step_that_failed() {
    let mut config = ephemeral();
    config.allow_unknown_ports = true;
    let scene = Scene::with(config).await;
    let visitor = &scene.visitor;
    let address = scene.service.hostname();

    for (host, failure) in [
        ("mistyped.onion", Failure::BadOnionAddress),
        ("two words", Failure::BadName),
        ("relay.exit", Failure::SpecialName),
        ("10.0.0.1", Failure::PrivateAddress),
    ] {
        assert_eq!(error(visitor, host, 80).await, (Stage::Request, failure));
    }
    let no_exit = error(visitor, "site.example", 80).await;
    assert!(matches!(no_exit, (Stage::Exit, Failure::Network(NetworkError::Path(_)))));

    let unpublished = scene.host.open_service(ephemeral()).unwrap().hostname();
    assert_eq!(error(visitor, &unpublished, 80).await, (Stage::Descriptor, Failure::NoDescriptor));

    let refused = NetworkError::Ended(EndReason::DONE).into();
    assert_eq!(error(visitor, &address, 81).await, (Stage::Stream, refused));
    // Nobody calls `accept`.
    assert_eq!(error(visitor, &address, 80).await, (Stage::Stream, NetworkError::Timeout.into()));

    scene.service.stop();
    tokio::time::sleep(MINUTE).await;
    let mut events = visitor.events();
    let gone = (Stage::Introduction, Failure::IntroductionFailed);
    assert_eq!(error(visitor, &address, 80).await, gone);
    let reported = std::iter::from_fn(|| events.try_next()).find_map(|event| match event.kind {
        EventKind::Visit(_, VisitStep::Failed(stage, failure)) => Some((stage, failure)),
        _ => None,
    });
    assert_eq!(reported, Some(gone));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_offline_or_not_anonymous_connects_to_nothing() {
    let scene = Scene::start().await;
    let address = scene.service.hostname();
    let mut config = scene.network.config();
    config.offline = true;
    let offline = Tor::new(config.clone()).unwrap();
    assert_eq!(
        error(&offline, &address, 80).await,
        (Stage::Bootstrap, NetworkError::Timeout.into())
    );
    config.offline = false;
    offline.reconfigure(&config).unwrap();
    soon(offline.bootstrapped()).await;

    let mut config = scene.network.config();
    config.single_onion = true;
    let known = Tor::new(config).unwrap();
    assert_eq!(error(&known, &address, 80).await, (Stage::Request, Failure::NotAnonymous));
}

#[tokio::test(start_paused = true)]
async fn a_private_service_is_reached_only_with_its_key() {
    let key = ClientKey::from_bytes(&[7; 32]);
    let mut config = ephemeral();
    config.authorized_clients = Some(vec![key.public()]);
    let scene = Scene::with(config).await;
    let restricted = Failure::BadDescriptor(DescriptorError::Restricted);
    let address = scene.service.hostname();
    assert_eq!(error(&scene.visitor, &address, 80).await, (Stage::Descriptor, restricted));
    scene.visitor.set_client_key(scene.service.address(), Some(key));
    scene.open(IsolationToken::new()).await;
}
