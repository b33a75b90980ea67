//! `tearless-onion` in this process, against stock tor as relay, client, service and exit.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use tearless_lab::{Endpoint, onion_address, public_rules, quote, web};
use tearless_onion::events::Stage;
use tearless_onion::{IsolationToken, ServiceConfig, Tor};
use tearless_torrc::locate::Visitor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use crate::harness::Implementation::Stock;
use crate::harness::{PATIENCE, Scene, dns, host};

/// An instance on the scene's network, at an address of its own.
fn instance(scene: &Scene) -> Tor {
    let home = scene.path("library");
    let torrc = scene.path("library.torrc");
    let network = scene.network.torrc();
    let address = public_rules::address_of(&home);
    let own = format!("DataDirectory {}\nOutboundBindAddress {address}\n", quote(&home));
    fs::write(&torrc, format!("{network}\n{own}")).unwrap();
    let config = Visitor::read(Some(&torrc), Some(Path::new("/dev/null"))).unwrap().config;
    assert!(config.authorities.testing && config.authorities.fallbacks.is_empty());
    Tor::new(config).unwrap()
}

/// The HTTP response at `host` and `port`, allowing time for a descriptor to be published.
async fn fetch(tor: &Tor, host: &str, port: u16) -> String {
    let mut stream = loop {
        match tor.connect(host, port, IsolationToken::new()).await {
            Err(error) if error.stage != Stage::Request => sleep(Duration::from_secs(1)).await,
            outcome => break outcome.unwrap(),
        }
    };
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[test]
fn the_library_serves_a_stock_client_and_visits_a_stock_service_under_the_public_rules() {
    let scene = Scene::public_rules(Stock);
    let site = web::serve(Endpoint::Tcp(0), "from stock tor").unwrap();
    let stock = scene.daemon(Stock, "stock", &host(&scene.path("keys"), &[(80, site.endpoint())]));
    let runtime = Runtime::new().unwrap();
    let _inside = runtime.enter();
    let tor = instance(&scene);

    // Each visitor's first byte is answered with many windows of it, and the stream is dropped.
    const LENGTH: usize = 1 << 20;
    let service = tor.host(ServiceConfig::new(scene.path("our-keys"))).unwrap();
    let address = service.hostname();
    runtime.spawn(async move {
        while let Ok(mut stream) = service.accept().await {
            tokio::spawn(async move {
                let byte = stream.read_u8().await?;
                stream.write_all(&vec![byte; LENGTH]).await
            });
        }
    });
    let mut visitor = stock.socks().connect_within(PATIENCE, &address, 80).unwrap();
    visitor.write_all(&[7]).unwrap();
    let mut answer = Vec::new();
    visitor.read_to_end(&mut answer).unwrap();
    assert!(answer == vec![7; LENGTH], "{} bytes came", answer.len());

    let theirs = onion_address(&scene.path("keys")).unwrap();
    let response = runtime.block_on(timeout(PATIENCE, fetch(&tor, &theirs, 80))).unwrap();
    assert!(response.ends_with("from stock tor"), "{response}");
}

#[test]
fn the_library_reaches_a_name_through_a_stock_exit() {
    let scene = Scene::shared();
    let site = web::serve(Endpoint::Tcp(0), "beyond the exit").unwrap();
    let Endpoint::Tcp(port) = *site.endpoint() else { unreachable!() };
    let response = Runtime::new().unwrap().block_on(async {
        timeout(PATIENCE, fetch(&instance(&scene), dns::LOOPBACK_NAME, port)).await.unwrap()
    });
    assert!(response.ends_with("beyond the exit"), "{response}");
}
