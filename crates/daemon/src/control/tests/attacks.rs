//! Each defence, against the attack that it stops. The clock is virtual.

use std::time::Duration;

use data_encoding::HEXUPPER;
use tearless_onion::events::{CircuitChange, CircuitStatus, Role};
use tearless_torrc::Severity;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

const GRANT: &str = "ONIONPASS_GRANT 7 30\r\n";

#[tokio::test]
async fn nothing_runs_before_authentication_and_a_refusal_ends_the_connection() {
    let server = TestServer::locked();
    for (opening, codes) in [
        (GRANT, "514"),
        ("SETEVENTS NOTICE\r\n", "514"),
        ("\r\n", "514"),
        ("+AUTHENTICATE\r\n.\r\n", "514"),
        ("PROTOCOLINFO\r\nPROTOCOLINFO\r\n", "250 514"),
        ("AUTHCHALLENGE SAFECOOKIE 00\r\nAUTHCHALLENGE SAFECOOKIE 00\r\n", "250 514"),
        ("AUTHENTICATE\r\n", "515"),
        ("AUTHENTICATE \"open\"\r\n", "515"),
        (&format!("AUTHENTICATE {}\r\n", "00".repeat(32)), "515"),
        ("AUTHENTICATE sesame\r\n", "551"),
        ("AUTHENTICATE \"sesame\r\n", "512"),
    ] {
        assert_eq!(server.codes(&format!("{opening}{LOGIN}{GRANT}")).await, codes, "{opening}");
    }
    assert!(server.issuers.done().is_empty());
}

#[tokio::test]
async fn the_cookie_opens_the_port_and_a_part_of_it_does_not() {
    let server = TestServer::locked();
    let cookie = HEXUPPER.encode(server.shared.credentials.cookie.as_ref().unwrap().0.as_bytes());
    assert_eq!(server.codes(&format!("AUTHENTICATE {cookie}\r\n")).await, "250");
    assert_eq!(server.codes(&format!("AUTHENTICATE {}\r\n", &cookie[..62])).await, "515");
    let downgrade = format!("AUTHCHALLENGE SAFECOOKIE 00\r\nAUTHENTICATE {cookie}\r\n");
    assert_eq!(server.codes(&downgrade).await, "250 515");
}

#[tokio::test]
async fn a_safe_cookie_proof_can_be_neither_reflected_nor_replayed() {
    let server = TestServer::locked();
    let (cookie, _) = server.shared.credentials.cookie.as_ref().unwrap();
    let challenge = async || {
        let mut stream = BufReader::new(server.connect().0);
        let mut reply = String::new();
        stream.write_all(b"AUTHCHALLENGE SAFECOOKIE \"n\"\r\n").await.unwrap();
        stream.read_line(&mut reply).await.unwrap();
        let nonce = reply.trim_end().rsplit('=').next().unwrap();
        (stream.into_inner(), cookie.proofs(b"n", &HEXUPPER.decode(nonce.as_bytes()).unwrap()))
    };
    let answer = async |stream, proof: &[u8]| {
        finish(stream, &format!("AUTHENTICATE {}\r\n", HEXUPPER.encode(proof))).await
    };
    let (stream, first) = challenge().await;
    assert_eq!(answer(stream, first.controller.as_ref()).await, "250 OK\r\n");
    assert!(answer(challenge().await.0, first.controller.as_ref()).await.starts_with("515"));
    let (stream, proofs) = challenge().await;
    assert!(answer(stream, proofs.server.as_ref()).await.starts_with("515"));
}

#[tokio::test]
async fn a_web_page_cannot_post_commands_even_to_a_port_without_credentials() {
    let server = TestServer::open();
    let body = format!("AUTHENTICATE\r\n{GRANT}");
    assert_eq!(server.codes(&format!("POST / HTTP/1.1\r\nHost: a\r\n\r\n{body}")).await, "514");
    assert!(server.issuers.done().is_empty());
    assert_eq!(server.codes(&body).await, "250 250");
}

#[tokio::test]
async fn an_endless_command_is_cut_off_and_sooner_before_authentication() {
    let server = TestServer::locked();
    let long = format!("GETINFO{}version\r\n", " ".repeat(reader::SHORT_COMMAND_BYTES));
    assert_eq!(server.codes(&long).await, "500");
    assert_eq!(server.codes(&format!("{LOGIN}{long}")).await, "250 250");
    let line = "a".repeat(connection::MAX_COMMAND_BYTES + 1);
    let data = format!("+A\n{}", format!("{}\n", &line[..1023]).repeat(1024));
    for endless in [line, data] {
        assert_eq!(server.codes(&format!("{LOGIN}{endless}\r\n.\r\n{GRANT}")).await, "250 500");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stranger_cannot_linger_by_trickling_but_a_controller_may_idle() {
    let server = TestServer::locked();
    let (controller, _) = server.subscribe("").await;
    let (mut stranger, task) = server.connect();
    for _ in 0..10 {
        let _may_be_cut_off = stranger.write_all(b"A").await;
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
    assert!(task.is_finished());
    assert_eq!(finish(controller, GRANT).await, "250 OK\r\n");
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_stops_reading_events_is_dropped_and_no_other() {
    let server = TestServer::locked();
    let (_stalled, task) = server.subscribe("SIGNAL").await;
    let (bystander, _) = server.subscribe("WARN").await;
    for _ in 0..2 * subscribers::MAX_QUEUED {
        server.daemon.subscribers.emit(Event::Signal(Signal::Active));
        tokio::task::yield_now().await;
    }
    assert!(task.is_finished());
    assert_eq!(finish(bystander, GRANT).await, "250 OK\r\n");
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_stops_reading_replies_is_dropped() {
    let (mut stalled, task) = TestServer::locked().subscribe("").await;
    assert!(stalled.write_all("GETINFO info/names\r\n".repeat(10_000).as_bytes()).await.is_err());
    task.await.unwrap();
}

#[tokio::test]
async fn text_from_elsewhere_cannot_forge_a_line() {
    let server = TestServer::locked();
    let (stream, _) = server.subscribe("WARN").await;
    server.daemon.subscribers.emit(Event::Log(Severity::Warn, "peer said\r\n650 SIGNAL RELOAD"));
    assert_eq!(
        finish(stream, "ONIONPASS_GRANT 2 1\r\nGETINFO config-file\r\n").await,
        server.home.expand(
            "650 WARN peer said\\r\\n650 SIGNAL RELOAD\r\n551 full\\r\\n250 OK\r\n\
         250-config-file=@/a\\r\\n250 b\r\n250 OK\r\n"
        )
    );
    assert!(server.say("PROTOCOLINFO\r\n").await.contains(r#" COOKIEFILE="/a\"\012""#));
}

#[tokio::test]
async fn the_data_of_an_unknown_command_is_not_run() {
    let server = TestServer::locked();
    assert_eq!(
        server.codes(&format!("{LOGIN}+NEW\r\n{GRANT}..\r\n.\r\nQUIT\r\n")).await,
        "250 510 250"
    );
    assert!(server.issuers.done().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_fetch_from_a_relay_that_is_not_listed_is_only_refused() {
    let fetch = format!("HSFETCH {ADDRESS} SERVER=${}", "AB".repeat(20));
    let codes = TestServer::locked().codes(&format!("{LOGIN}{fetch}\r\nGETINFO version\r\n")).await;
    assert_eq!(codes, "250 552 250");
}

#[tokio::test(start_paused = true)]
async fn a_controller_cannot_pile_up_transfers() {
    let fetches = format!("HSFETCH {ADDRESS}\r\n").repeat(descriptors::MAX_TRANSFERS + 1);
    let codes = TestServer::locked().codes(&format!("{LOGIN}{fetches}")).await;
    assert_eq!(codes, "250 ".repeat(descriptors::MAX_TRANSFERS + 1) + "551");
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_circuits_neither_cuts_a_controller_off_nor_holds_up_its_commands() {
    let server = TestServer::locked();
    let (mut owner, _) = server.subscribe("CIRC SIGNAL").await;
    let events = &server.daemon.subscribers;
    let launched = CircuitChange {
        id: 7,
        role: Role::Exit,
        path: Vec::new(),
        status: CircuitStatus::Launched,
        details: tearless_onion::events::CircuitDetails::new(std::time::SystemTime::now()),
    };
    let inspector = server.daemon.tor.inspect();
    let text = || circuits::change(&launched, &inspector);
    (0..10 * subscribers::MAX_QUEUED).for_each(|_| events.emit_text(EventType::Circ, text));
    events.emit(Event::Signal(Signal::Active));
    owner.write_all(GRANT.as_bytes()).await.unwrap();
    let mut lines = BufReader::new(owner).lines();
    let mut seen = Vec::new();
    while seen.last().is_none_or(|line| line != "650 SIGNAL ACTIVE") {
        seen.push(lines.next_line().await.unwrap().unwrap());
    }
    assert!(seen[..100].contains(&"250 OK".to_owned()) && seen.len() < subscribers::MAX_QUEUED);
}

#[tokio::test(start_paused = true)]
async fn a_few_long_events_are_too_many_for_a_controller_that_does_not_read() {
    let server = TestServer::open();
    let (_stream, serving) = server.subscribe("CONF_CHANGED").await;
    let began = tokio::time::Instant::now();
    for _ in 0..40 {
        server.daemon.subscribers.emit(Event::ConfChanged(&["a".repeat(1 << 20)]));
    }
    serving.await.unwrap();
    assert_eq!(began.elapsed(), Duration::ZERO);
}
