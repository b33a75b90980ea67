//! What an authenticated controller can do.

use std::pin::pin;
use std::task::{Context, Waker};

use super::*;
use tearless_service::PassEvent;

#[tokio::test]
async fn passes_are_granted_within_bounds_and_refusals_have_their_codes() {
    let port = Port::locked();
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
        let codes = port.codes(&format!("{LOGIN}onionpass_grant {arguments}\r\n")).await;
        assert_eq!(codes, format!("250 {code}"), "{arguments}");
    }
    assert_eq!(port.services.done(), ["100 to 4294967295", "1 to 211"]);
}

#[tokio::test]
async fn a_key_is_rotated_by_its_address_with_or_without_the_suffix() {
    let port = Port::locked();
    let addresses = [
        ADDRESS.to_owned(),
        format!("{ADDRESS}.onion").to_uppercase(),
        onion_pass::bare(HsId::from([7; 32])),
        ADDRESS.replace("pg6", "pg7"),
    ];
    let commands = addresses.map(|address| format!("ONIONPASS_ROTATE {address}\n")).concat();
    assert_eq!(port.codes(&format!("{LOGIN}{commands}")).await, "250 250 250 552 512");
    assert_eq!(port.services.done(), ["rotated", "rotated"]);
}

#[tokio::test]
async fn only_the_chosen_events_arrive() {
    let port = Port::locked();
    let (stream, _) = port.subscribe("EXTENDED onionpass").await;
    let (events, address) =
        (&port.server.daemon.events, onion_pass::parse_address(ADDRESS).unwrap());
    events.onion_pass(address, PassEvent::Issued { circuit: 211, count: 30 });
    events.log(crate::logging::Severity::Err, "unwanted");
    events.onion_pass(address, PassEvent::Rotated);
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
    let codes = Port::locked().codes(&format!("{LOGIN}{commands}")).await;
    assert_eq!(codes, "250 250 552 250 650 250 250");
}

#[tokio::test]
async fn only_a_signal_to_stop_stops_the_daemon() {
    let port = Port::locked();
    let stops = || {
        let notified = pin!(port.server.daemon.shutdown.notified());
        notified.poll(&mut Context::from_waker(Waker::noop())).is_ready()
    };
    for (name, code, stop) in [("NEWNYM", 552, false), ("ACTIVE", 250, false), ("int", 250, true)] {
        let codes = port.codes(&format!("{LOGIN}SIGNAL {name}\r\n")).await;
        assert_eq!((codes, stops()), (format!("250 {code}"), stop));
    }
}

#[tokio::test]
async fn getinfo_answers_every_key_that_it_lists() {
    let port = Port::locked();
    let list = port.say(&format!("{LOGIN}GETINFO info/names\r\n")).await;
    let keys: Vec<_> = list.lines().filter_map(|line| Some(line.split_once(" -- ")?.0)).collect();
    let values = port.say(&format!("{LOGIN}GETINFO {}\r\n", keys.join(" "))).await;
    for line in [
        &format!("250-process/pid={}", std::process::id()),
        "250-net/listeners/socks=\"127.0.0.1:9050\"",
        "250-net/listeners/control=\"unix:/run/a b\"",
        "250+info/names=",
    ] {
        assert!(values.contains(&format!("\r\n{line}\r\n")), "{line}: {values}");
    }
    let manual = include_str!("../../../../../docs/control.md");
    let signals = super::super::commands::SIGNALS.map(|(name, _)| name);
    for name in keys.into_iter().chain(events::NAMES).chain(signals) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual");
    }
}
