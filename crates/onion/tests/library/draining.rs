//! A service that stops without cutting its visitors short.

use std::fs;

use tearless_onion::health::Cause;
use tearless_onion::{IsolationToken, ServiceConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::{MINUTE, Scene, soon};

#[tokio::test(start_paused = true)]
async fn a_drain_takes_no_new_visitor_delivers_every_byte_and_keeps_the_stored_points() {
    let home = tempfile::tempdir().unwrap();
    let mut config = ServiceConfig::new(home.path().join("site")).granting_passes();
    config.proof_of_work = None;
    let scene = Scene::with(config).await;
    let token = IsolationToken::new();
    let (mut near, mut far) = scene.open(token).await;
    let stored_points = || {
        let files = fs::read_dir(home.path().join("site/introduction_points")).unwrap();
        files.flatten().filter(|it| it.path().extension().is_some_and(|it| it == "point")).count()
    };
    let before = stored_points();

    let mut drain = Box::pin(scene.service.drain());
    assert!(timeout(MINUTE, &mut drain).await.is_err());
    assert_eq!(scene.service.health().causes(), [Cause::Draining]);
    let host = scene.service.hostname();
    let newcomer = scene.visitor.connect(&host, 80, IsolationToken::new());
    let accepted = tokio::select! {
        outcome = soon(newcomer) => outcome.is_ok(),
        _ = scene.service.accept() => true,
    };
    assert!(!accepted);
    // The circuit that is in use still takes streams.
    drop(scene.open(token).await);

    let file: Vec<u8> = (0..300_000u32).map(|index| (index % 251) as u8).collect();
    let send_and_exit = async {
        far.write_all(&file).await.unwrap();
        drop(far);
        drain.await;
        scene.host.stop();
    };
    let mut received = Vec::new();
    let ((), read) =
        soon(async { tokio::join!(send_and_exit, near.read_to_end(&mut received)) }).await;
    read.unwrap();
    assert!(received == file);
    assert!(before >= 3 && stored_points() >= before);
}
