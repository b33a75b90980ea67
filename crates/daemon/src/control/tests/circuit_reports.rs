//! What controllers read of circuits and of the network, and how their orders are refused.

use std::time::{Duration, SystemTime};

use tearless_onion::config::RelayIdentity;
use tearless_onion::events::{
    CircuitChange, CircuitDetails, CircuitEnding, CircuitStatus, NetworkError, OnionStep, Role,
    SocksLogin, TransportMessage,
};

use super::*;

#[tokio::test]
async fn a_circuit_has_tors_fields_and_a_login_cannot_add_one() {
    let server = TestServer::open();
    let mut details = CircuitDetails::new(SystemTime::UNIX_EPOCH + Duration::from_micros(7));
    details.onion_step = OnionStep::Done;
    details.service = parse_address(ADDRESS);
    details.ending = Some(CircuitEnding::Destroyed(9));
    details.login = Some(Arc::new(SocksLogin {
        username: b"a\" REASON=NONE\r\n".to_vec().into(),
        password: b"0".to_vec().into(),
    }));
    let change = CircuitChange {
        id: 7,
        role: Role::ClientRendezvous,
        path: vec![RelayIdentity { rsa: [0xab; 20], ed25519: None }],
        status: CircuitStatus::Closed(NetworkError::Destroyed),
        details,
    };
    assert_eq!(
        circuits::change(&change, &server.daemon.tor.inspect()),
        format!(
            "7 CLOSED ${} BUILD_FLAGS=IS_INTERNAL,NEED_CAPACITY PURPOSE=HS_CLIENT_REND \
             HS_STATE=HSCR_JOINED REND_QUERY={ADDRESS} TIME_CREATED=1970-01-01T00:00:00.000007 \
             SOCKS_USERNAME=\"a\\\" REASON=NONE\\015\\012\" SOCKS_PASSWORD=\"0\" REASON=DESTROYED \
             REMOTE_REASON=FINISHED",
            "AB".repeat(20)
        )
    );
}

#[test]
fn a_transport_cannot_add_a_field_to_its_event() {
    let fields = [("SEVERITY", "info"), ("MESSAGE", "a PT=\"b\"\n")];
    let fields = fields.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    assert_eq!(
        status::transport_message(&TransportMessage { program: "/bin/pt".into(), fields }),
        r#"PT=/bin/pt SEVERITY=info MESSAGE="a PT=\"b\"\012""#
    );
}

#[tokio::test]
async fn orders_that_cannot_be_followed_get_tors_codes() {
    let server = TestServer::open();
    for (command, start) in [
        ("blarg", "510 Unrecognized command \"blarg\""),
        ("EXTENDCIRCUIT", "512 "),
        ("EXTENDCIRCUIT 0", "551 Couldn't start circuit"),
        ("EXTENDCIRCUIT 0 purpose=fun", "552 Unknown purpose \"fun\""),
        ("EXTENDCIRCUIT 0 nobody,else", "552 No such router \"nobody\""),
        ("EXTENDCIRCUIT 7 nobody", "552 Unknown circuit \"7\""),
        ("SETCIRCUITPURPOSE 7 purpose=general", "552 Unknown circuit"),
        ("DROPGUARDS all", "512 "),
        ("+POSTDESCRIPTOR cache=maybe\r\nrouter a\r\n.", "552 Unknown cache request"),
        ("+POSTDESCRIPTOR\r\nnonsense\r\n.", "554 "),
        ("+POSTDESCRIPTOR\r\nrouter a\r\n.", "551 Descriptor not added"),
        ("GETINFO exit-policy/full", "552 Not running in server mode"),
        ("GETINFO desc/name/a", "552 We fetch microdescriptors"),
        ("GETINFO hs/client/desc/id/a", "551 Invalid address"),
    ] {
        let reply = server.ask(command).await;
        assert!(reply.starts_with(start), "{command}: {reply}");
    }
}

#[tokio::test]
async fn the_options_and_the_signals_decide_whether_it_is_dormant() {
    let server = TestServer::started("DormantOnFirstStartup 1").await;
    for (command, is_dormant) in [("DUMP", 1), ("ACTIVE", 0), ("DORMANT", 1)] {
        let reply = server.ask(&format!("SIGNAL {command}\r\nGETINFO dormant")).await;
        assert_eq!(reply, format!("250 OK\n250-dormant={is_dormant}\n250 OK\n"));
    }
    assert!(server.ask("SETCONF DormantClientTimeout=599").await.starts_with("513 "));
    let change =
        "SETCONF DormantClientTimeout=600 CircuitBuildTimeout=7 LearnCircuitBuildTimeout=0";
    assert_eq!(server.ask(change).await, "250 OK\n");

    let (mut stream, _) = server.subscribe("BUILDTIMEOUT_SET").await;
    assert_eq!(server.ask("DROPTIMEOUTS").await, "250 OK\n");
    let expected = "650 BUILDTIMEOUT_SET RESET TOTAL_TIMES=0 TIMEOUT_MS=7000 ";
    let mut event = vec![0; expected.len()];
    stream.read_exact(&mut event).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&event), expected);
}
