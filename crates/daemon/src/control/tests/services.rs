//! Services and client keys that controllers add.

use std::fs;

use tearless_onion::service::{Backend, Earning, LaunchRate};

use super::*;

const CLIENT: &str = "N2NU7BSRL6YODZCYPN4CREB54TYLKGIE2KYOQWLFYC23ZJVCE5DQ";
const SECRET: &str = "x25519:yPGUxgKaC5ACyEzsdANHJEJzt5DIqDRBlAFaAWWQn0o=";

fn field<'a>(replies: &'a str, name: &str) -> &'a str {
    replies.lines().find_map(|line| line[4..].strip_prefix(name)?.strip_prefix('=')).unwrap()
}

#[tokio::test]
async fn a_service_ends_with_its_connection_unless_it_is_detached() {
    let server = TestServer::started("").await;
    let added = server.ask("ADD_ONION NEW:BEST Port=80\nGETINFO onions/current").await;
    let id = field(&added, "ServiceID");
    let key = field(&added, "PrivateKey");
    assert_eq!(field(&added, "onions/current"), id);
    assert!(server.daemon.services.all().is_empty());

    let again = format!("ADD_ONION {key} Flags=Detach Port=80");
    assert_eq!(server.ask(&again).await, format!("250-ServiceID={id}\n250 OK\n"));
    assert_eq!(server.ask(&again).await, "550 Onion address collision\n");
    assert_eq!(
        field(&server.ask("SIGNAL RELOAD\nGETINFO onions/detached").await, "onions/detached"),
        id
    );
    let twice = format!("DEL_ONION {id}\nDEL_ONION {id}");
    assert_eq!(server.ask(&twice).await, "250 OK\n552 Unknown Onion Service id\n");
}

#[tokio::test]
async fn a_controller_can_delete_neither_anothers_service_nor_the_torrcs() {
    let server = TestServer::started("HiddenServiceDir @/site\nHiddenServicePort 80").await;
    let (mut other, _) = server.subscribe("").await;
    other.write_all(b"ADD_ONION NEW:BEST Port=80\r\n").await.unwrap();
    other.read_u8().await.unwrap();
    let all = server.daemon.services.all();
    assert_eq!(all.len(), 2);
    for hosted in all {
        let reply = server.ask(&format!("DEL_ONION {}", bare(hosted.service.address()))).await;
        assert!(reply.starts_with("552 "));
    }
}

#[tokio::test]
async fn a_backend_that_comes_back_is_noticed_with_no_visitor() {
    let server =
        TestServer::started("HiddenServiceDir @/site\nHiddenServicePort 80 unix:@/late").await;
    let service = server.daemon.services.all().remove(0).service;
    service.check_backends(false).await;
    assert!(service.status().backends[0].2.is_some());
    let backend = tokio::net::UnixListener::bind(server.home.path("late")).unwrap();
    let (mut checker, _) = backend.accept().await.unwrap();
    assert!(checker.read_u8().await.is_err() && service.status().backends[0].2.is_none());
}

#[tokio::test]
async fn every_argument_reaches_the_service() {
    let server = TestServer::started("").await;
    let reply = server
        .ask(&format!(
            "ADD_ONION NEW:ED25519-V3 flags=Detach,discardpk,V3Auth,MaxStreamsCloseCircuit Port=80,8080 \
             Port=81,unix:/a MaxStreams=7 ClientAuthV3={CLIENT} PoWQueueRate=5 PoWQueueBurst=9 \
             OnionPass=application ExportCircuitID=haproxy OnionPassPrice=11"
        ))
        .await;
    assert!(field(&reply, "ClientAuthV3") == CLIENT && !reply.contains("PrivateKey"));
    let config = server.daemon.services.all().remove(0).service.config();
    let backends = [Backend::Tcp(([127, 0, 0, 1], 8080).into()), Backend::Unix("/a".into())];
    assert_eq!(config.ports, [80, 81].into_iter().zip(backends).collect::<Vec<_>>());
    assert_eq!((config.max_streams, config.max_streams_close_circuit), (Some(7), true));
    assert_eq!(config.authorized_clients.map(|clients| clients.len()), Some(1));
    assert_eq!(config.proof_of_work, Some(LaunchRate { per_second: 5, burst: 9 }));
    assert_eq!(config.passes.map(|p| (p.earning, p.price)), Some((Earning::Application, 11)));
}

#[tokio::test]
async fn a_doubtful_request_makes_no_service() {
    let server = TestServer::started("").await;
    for arguments in [
        &format!("ClientAuthV3={CLIENT}"),
        &format!("Flags=V3Auth ClientAuthV3={CLIENT} ClientAuthV3={}", "A".repeat(52)),
        "Flags=V3Auth",
        "ClientAuth=bob",
        "Flags=BasicAuth",
        "Flags=NonAnonymous",
        "OnionPass=application",
        "OnionPass=yes",
        "PoWDefensesEnabled=1 PoWQueueRate=9 PoWQueueBurst=1",
    ] {
        let reply =
            server.ask(&format!("ADD_ONION NEW:BEST Flags=Detach Port=80 {arguments}")).await;
        assert!(reply.starts_with("512 "), "{arguments}: {reply}");
    }
    let known_to_all = format!("ADD_ONION ED25519-V3:{}== Flags=Detach Port=80", "A".repeat(86));
    assert!(server.ask(&known_to_all).await.starts_with("551 "));
    assert!(server.daemon.services.all().is_empty());
}

#[tokio::test]
async fn a_permanent_client_key_follows_its_file_and_another_outlasts_a_reload() {
    let server = TestServer::started("ClientOnionAuthDir @/keys").await;
    let file = server.home.path(&format!("keys/{ADDRESS}.auth_private"));
    let other = bare([7; 32].into());
    let add = |address: &str, rest| format!("ONION_CLIENT_AUTH_ADD {address} {SECRET} {rest}\n");
    let view = async || server.ask("SIGNAL RELOAD\nONION_CLIENT_AUTH_VIEW").await;
    let permanent = add(ADDRESS, "Flags=Permanent");
    server.ask(&(add(&other, "ClientName=bob") + &permanent)).await;
    let listed = view().await;
    assert!(listed.contains(&format!("250-CLIENT {ADDRESS} {SECRET} Flags=Permanent\n")));
    fs::remove_file(&file).unwrap();
    let only = format!("250-CLIENT {other} {SECRET} ClientName=bob\n");
    assert_eq!(view().await, format!("250 OK\n250-ONION_CLIENT_AUTH_VIEW\n{only}250 OK\n"));

    server.ask(&format!("{permanent}ONION_CLIENT_AUTH_REMOVE {ADDRESS}")).await;
    assert!(!file.exists() && !view().await.contains(ADDRESS));
}

#[tokio::test]
async fn a_service_ends_with_a_connection_that_fails_to_authenticate_again() {
    let server = TestServer::locked();
    let commands = format!("{LOGIN}ADD_ONION NEW:BEST Port=80\r\nAUTHENTICATE \"wrong\"\r\n");
    assert_eq!(server.codes(&commands).await, "250 250 515");
    assert!(server.daemon.services.all().is_empty());
}
