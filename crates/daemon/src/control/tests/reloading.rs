//! Changing the configuration of a running daemon.

use std::fs;

use futures::FutureExt;
use tearless_onion::keys::ClientKey;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use super::*;
use crate::socket::ListenerKind;
use tearless_torrc::key_text::public_line;

const SITE: &str = "HiddenServiceDir @/site\nHiddenServicePort 80\n";

fn ports(server: &TestServer) -> Vec<Vec<u16>> {
    let services = server.daemon.services.all().into_iter();
    services.map(|hosted| hosted.service.status().backends.iter().map(|b| b.0).collect()).collect()
}

#[tokio::test]
async fn what_stays_is_kept_and_the_rest_is_opened_and_closed() {
    let stays = "ControlPort auto\nControlPortWriteToFile @/ports\n";
    let gone = "HiddenServiceDir @/gone\nHiddenServicePort 22";
    let server =
        TestServer::started(&format!("{stays}ControlSocket @/run/old\n{SITE}{gone}")).await;
    let daemon = &server.daemon;
    let automatic = daemon.listeners.addresses(ListenerKind::Control).remove(0);
    let removed = daemon.services.all().remove(1).service;
    let mut early = UnixStream::connect(server.home.path("run/old")).await.unwrap();
    early.write_all(b"AUTHENTICATE\r\n").await.unwrap();
    early.read_exact(&mut [0; 8]).await.unwrap();
    assert!(removed.accept().now_or_never().is_none());

    let added = "HiddenServiceDir @/added\nHiddenServicePort 25\n";
    server.home.write(&format!("{stays}CookieAuthentication 1\n{added}{SITE}HiddenServicePort 81"));
    assert_eq!(server.ask("SIGNAL RELOAD").await, "250 OK\n");
    assert_eq!(ports(&server), [vec![25], vec![80, 81]]);
    assert!(removed.accept().await.is_err() && !server.home.path("run/old").exists());
    assert_eq!(
        fs::read_to_string(server.home.path("ports")).unwrap(),
        format!("PORT={automatic}\n")
    );

    early.write_all(b"QUIT\r\n").await.unwrap();
    let mut late = TcpStream::connect(automatic.to_string()).await.unwrap();
    late.write_all(b"AUTHENTICATE\r\n").await.unwrap();
    assert_eq!([early.read_u8().await.unwrap(), late.read_u8().await.unwrap()], *b"25");
}

#[tokio::test]
async fn a_change_that_fails_half_way_leaves_everything_as_it_was() {
    let server =
        TestServer::started(&format!("ControlSocket @/run/s\nCookieAuthentication 1\n{SITE}"))
            .await;
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    fs::create_dir(server.home.path("copy")).unwrap();
    let key = |directory| server.home.path(directory).join("hs_ed25519_secret_key");
    fs::copy(key("site"), key("copy")).unwrap();
    fs::write(server.home.path("copy/tearless-public"), "").unwrap();
    let before = server.daemon.config.get();
    let cookie = server.home.path("control_auth_cookie");
    for (mistake, cause) in [
        (&*format!("ControlPort {}", taken.local_addr().unwrap()), "Cannot listen"),
        ("HiddenServiceDir @/no/parent\nHiddenServicePort 1", "Cannot create"),
        ("HiddenServiceDir @/copy\nHiddenServicePort 1", "key of another service"),
        ("ControlPortWriteToFile @/no/parent", "Cannot write"),
        ("SockPort 1", "did you mean SocksPort"),
    ] {
        let changes =
            "ControlSocket @/run/s GroupWritable RelaxDirModeCheck\nControlSocket @/run/new";
        server.home.write(&format!("{changes}\n{SITE}HiddenServicePort 81\n{mistake}"));
        let reply = server.ask("SIGNAL RELOAD").await;
        assert!(reply.starts_with("553 ") && reply.contains(cause), "{reply}");
        assert_eq!((server.daemon.config.get(), ports(&server)), (before.clone(), vec![vec![80]]));
        assert!(cookie.exists() && !server.home.path("run/new").exists(), "{mistake}");
        let mut stream = UnixStream::connect(server.home.path("run/s")).await.unwrap();
        stream.write_all(b"AUTHENTICATE\r\n").await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), b'5');
    }
}

#[tokio::test]
async fn a_service_that_cannot_change_undoes_the_others_and_stops_nothing() {
    let other = "HiddenServiceDir @/other\nHiddenServicePort 22\n";
    let server = TestServer::started(&format!("{SITE}{other}")).await;
    fs::write(server.home.path("other/hs_ed25519_secret_key"), "damaged").unwrap();
    server
        .home
        .write(&format!("{SITE}HiddenServicePort 81\n{other}HiddenServiceDirGroupReadable 1"));
    assert!(server.ask("SIGNAL RELOAD").await.contains("Cannot change the service"));
    assert_eq!(ports(&server), [[80], [22]]);

    fs::remove_dir_all(server.home.path("other")).unwrap();
    std::os::unix::fs::symlink("unmounted", server.home.path("other")).unwrap();
    assert!(server.ask("SIGNAL RELOAD").await.starts_with("553 "));
    assert_eq!(ports(&server), [[80], [22]]);
    assert!(server.daemon.tasks.ending().now_or_never().is_none());
}

#[tokio::test]
async fn a_service_that_became_private_in_a_failed_change_stays_private_and_stops_nothing() {
    let key = ClientKey::from_bytes(&[1; 32]).public();
    for (contents, clients) in [(public_line(&key), vec![key]), ("malformed".into(), vec![])] {
        let both = format!("{SITE}HiddenServiceDir @/other\nHiddenServicePort 22\n");
        let server = TestServer::started(&both).await;
        let site = server.daemon.services.all().remove(0).service;
        let file = server.home.path("site/authorized_clients/a.auth");
        fs::write(&file, contents).unwrap();
        fs::write(server.home.path("other/hs_ed25519_secret_key"), "damaged").unwrap();
        server.home.write(&format!("{both}HiddenServiceDirGroupReadable 1"));
        assert!(server.ask("SIGNAL RELOAD").await.contains("Cannot change the service"));
        assert_eq!(site.config().authorized_clients, Some(clients));

        fs::remove_file(file).unwrap();
        server.home.write(&both);
        assert_eq!(server.ask("SIGNAL RELOAD").await, "250 OK\n");
        assert_eq!(site.config().authorized_clients, Some(Vec::new()));
        assert!(server.daemon.tasks.ending().now_or_never().is_none());
    }
}

#[tokio::test]
async fn a_service_can_move_to_another_directory_in_one_reload() {
    let server = TestServer::started(SITE).await;
    let address = server.daemon.services.all().remove(0).service.address();
    fs::rename(server.home.path("site"), server.home.path("moved")).unwrap();
    server.home.write("HiddenServiceDir @/moved\nHiddenServicePort 80\n");
    assert_eq!(server.ask("SIGNAL RELOAD").await, "250 OK\n");
    let moved = server.daemon.services.in_directory(&server.home.path("moved")).unwrap();
    assert!(moved.address() == address);
}

#[tokio::test]
async fn a_replaced_key_replaces_the_service_and_a_deleted_one_does_not() {
    let site = format!("{SITE}HiddenServiceOnionPass pow\n");
    let server = TestServer::started(&site).await;
    let reload = async || {
        assert_eq!(server.ask("SIGNAL RELOAD").await, "250 OK\n");
        let [hosted] = &server.daemon.services.all()[..] else { panic!("not one service") };
        bare(hosted.service.address())
    };
    let first = reload().await;
    for name in ["hs_ed25519_secret_key", "hs_ed25519_public_key", "hostname"] {
        fs::remove_file(server.home.path("site").join(name)).unwrap();
    }
    assert_eq!(reload().await, first);

    let key = tearless_onion::keys::IdentityKey::generate().to_file();
    fs::write(server.home.path("site/hs_ed25519_secret_key"), key).unwrap();
    assert!(server.ask("SIGNAL RELOAD").await.contains("may be that of a private service"));
    fs::write(server.home.path("site/tearless-public"), "").unwrap();
    let second = reload().await;
    assert!(
        fs::read_to_string(server.home.path("site/tearless-public")).unwrap().starts_with(&second)
    );
    assert!(
        second != first
            && fs::read_to_string(server.home.path("site/hostname")).unwrap().starts_with(&second)
    );
}

#[tokio::test]
async fn a_refused_reload_still_revokes_down_to_the_last_key_and_admits_nobody_new() {
    let server = TestServer::started(SITE).await;
    let daemon = &server.daemon;
    let taken = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let key = |number| ClientKey::from_bytes(&[number; 32]).public();
    let file = |number: u8| server.home.path(&format!("site/authorized_clients/{number}.auth"));
    let add = |number| fs::write(file(number), public_line(&key(number))).unwrap();
    let clients_after = async |mistake: &str| {
        server.home.write(&format!("{SITE}{mistake}"));
        let reply = server.ask("SIGNAL RELOAD").await;
        assert_eq!(reply.starts_with("250 "), mistake.is_empty(), "{reply}");
        assert_eq!(daemon.reporter.report().refused_reload.is_none(), mistake.is_empty());
        daemon.services.all().remove(0).service.config().authorized_clients
    };
    let keys = |numbers: &[u8]| Some(numbers.iter().copied().map(key).collect());

    assert_eq!(clients_after("SockPort 1").await, None);
    (1..=3).for_each(add);
    assert_eq!(clients_after("SockPort 1").await, keys(&[1, 2, 3]));
    fs::remove_file(file(1)).unwrap();
    add(4);
    fs::write(file(5), "malformed").unwrap();
    assert_eq!(clients_after("RunAsDaemon 1").await, keys(&[2, 3]));
    fs::remove_file(file(2)).unwrap();
    let busy_port = format!("ControlPort {}", taken.local_addr().unwrap());
    assert_eq!(clients_after(&busy_port).await, keys(&[3]));
    fs::remove_dir_all(server.home.path("site/authorized_clients")).unwrap();
    assert_eq!(clients_after("SockPort 1").await, keys(&[]));
    assert_eq!(clients_after("").await, keys(&[]));
    assert!(server.home.path("site/tearless-private").exists());
}

#[tokio::test]
async fn setconf_is_applied_and_reported() {
    let server = TestServer::started("").await;
    let mut watcher = BufReader::new(server.subscribe("CONF_CHANGED ONION_STATUS").await.0).lines();
    let change = "SETCONF HiddenServiceDir=@/site HiddenServicePort=\"80 8080\"";
    assert_eq!(server.ask(change).await, "250 OK\n");
    let address = fs::read_to_string(server.home.path("site/hostname")).unwrap();
    let down = format!("650 ONION_STATUS {} DOWN REASONS=NETWORK ", &address[..56]);
    for start in [
        "650-CONF_CHANGED",
        "650-HiddenServiceDir=",
        "650-HiddenServicePort=80 8080",
        "650 OK",
        &down,
    ] {
        let line = watcher.next_line().await.unwrap().unwrap();
        assert!(line.starts_with(start), "{line}");
    }
    assert_eq!(server.ask("RESETCONF HiddenServiceDir").await, "250 OK\n");
    assert!(ports(&server).is_empty());
}
