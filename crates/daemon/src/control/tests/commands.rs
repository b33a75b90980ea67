//! What an authenticated controller can do.

use futures::FutureExt;
use tearless_onion::events::PassEvent;

use super::*;

#[tokio::test]
async fn passes_are_granted_within_bounds_and_refusals_have_their_codes() {
    let server = TestServer::locked();
    for (arguments, code) in [
        ("4294967295 100", 250),
        ("211 1", 250),
        ("0 1", 552),
        ("1 1", 551),
        ("7 0", 512),
        ("7 101", 512),
        ("4294967296 1", 512),
        ("7", 512),
        ("7 1 1", 512),
    ] {
        let codes = server.codes(&format!("{LOGIN}onionpass_grant {arguments}\r\n")).await;
        assert_eq!(codes, format!("250 {code}"), "{arguments}");
    }
    assert_eq!(server.issuers.done(), ["100 to 4294967295", "1 to 211"]);
}

#[tokio::test]
async fn a_key_is_rotated_by_its_address_with_or_without_the_suffix() {
    let server = TestServer::locked();
    let addresses = [
        ADDRESS.to_owned(),
        format!("{ADDRESS}.onion").to_uppercase(),
        bare(HsId::from([7; 32])),
        ADDRESS.replace("pg6", "pg7"),
    ];
    let commands = addresses.map(|address| format!("ONIONPASS_ROTATE {address}\n")).concat();
    assert_eq!(server.codes(&format!("{LOGIN}{commands}")).await, "250 250 250 552 512");
    assert_eq!(server.issuers.done(), ["rotated", "rotated"]);
}

#[tokio::test]
async fn only_the_chosen_events_arrive() {
    let server = TestServer::locked();
    let (stream, _) = server.subscribe("EXTENDED onionpass").await;
    let events = &server.daemon.subscribers;
    let address = parse_address(ADDRESS).unwrap();
    events.emit(Event::OnionPass(address, &PassEvent::Issued { circuit: 211, count: 30 }));
    events.emit(Event::Log(tearless_torrc::Severity::Err, "unwanted"));
    events.emit(Event::OnionPass(address, &PassEvent::Rotated));
    assert_eq!(
        finish(stream, "").await,
        format!(
            "650 ONIONPASS ISSUED {ADDRESS} Circuit=211 Count=30\r\n\
             650 ONIONPASS ROTATED {ADDRESS}\r\n"
        )
    );
}

#[tokio::test]
async fn an_unknown_event_changes_nothing_and_an_empty_list_ends_all() {
    let commands = "SETEVENTS SIGNAL\nSETEVENTS WARN X\nSIGNAL active\nSETEVENTS\nSIGNAL ACTIVE\n";
    let codes = TestServer::locked().codes(&format!("{LOGIN}{commands}")).await;
    assert_eq!(codes, "250 250 552 250 650 250 250");
}

#[tokio::test]
async fn only_a_signal_to_stop_or_the_loss_of_an_owner_stops_the_daemon() {
    let server = TestServer::locked();
    for (commands, codes, stops) in [
        ("SIGNAL SLEEP", "552", false),
        ("SIGNAL NEWNYM\nSIGNAL DUMP", "250 250", false),
        ("SIGNAL int", "250", true),
        ("TAKEOWNERSHIP\nDROPOWNERSHIP", "250 250", false),
        ("TAKEOWNERSHIP", "250", true),
    ] {
        assert_eq!(server.codes(&format!("{LOGIN}{commands}\r\n")).await, format!("250 {codes}"));
        let ending = server.daemon.tasks.ending().now_or_never();
        assert_eq!(ending.map(|outcome| outcome.is_ok()), stops.then_some(true), "{commands}");
    }
}

#[tokio::test]
async fn the_daemon_stops_when_its_owning_process_has_gone() {
    let mut owner = std::process::Command::new("cat");
    let mut owner = owner.stdin(std::process::Stdio::piped()).spawn().unwrap();
    let server = TestServer::started(&format!("__OwningControllerProcess {}", owner.id())).await;
    let (mut watcher, _) = server.subscribe("BW").await;
    watcher.read_exact(&mut [0; 2 * "650 BW 0 0\r\n".len()]).await.unwrap();
    assert!(server.daemon.tasks.ending().now_or_never().is_none());
    owner.wait().unwrap();
    server.daemon.tasks.ending().await.unwrap();
}

#[tokio::test]
async fn getinfo_gives_real_values() {
    let server = TestServer::started(r#"ControlPort unix:"@/run/a b""#).await;
    let keys = "process/pid net/listeners/control net/listeners/socks status/circuit-established";
    let expected = format!(
        "250-process/pid={}\n250-net/listeners/control=\"unix:@/run/a b\"\n\
         250-net/listeners/socks=\n250-status/circuit-established=0\n250 OK\n",
        std::process::id()
    );
    assert_eq!(server.ask(&format!("GETINFO {keys}")).await, server.home.expand(&expected));
}
