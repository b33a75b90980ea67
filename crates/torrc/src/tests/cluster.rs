//! `HiddenServiceCluster`, and who may see its password.

use super::{accepted, load};
use crate::controller::{self, BareKey, Change};
use crate::listing::Dump;
use crate::{Entry, Report, Settings, Snapshot};

const SERVICE: &str = "HiddenServiceDir /nonexistent/site\nHiddenServicePort 80\n";
const ONION: &str = "2gzyxa5ihm7nsggfxnu52rck2vv4rvmdlkiu3zzui5du4xyclen53wid.onion";
const SECRET: &str = "redis://me:hunter2@10.0.0.1/2";
const SHOWN: &str = "redis://me:***@10.0.0.1/2";

fn lines(url: &str) -> [(&str, &str); 3] {
    let directory = ("HiddenServiceDir", "/nonexistent/site");
    [directory, ("HiddenServicePort", "80"), ("HiddenServiceCluster", url)]
}

fn snapshot(url: &str) -> Snapshot {
    let (mut settings, mut report) = (Settings::default(), Report::default());
    settings.overlay(lines(url).map(|(key, value)| Entry::new(key, value)).into(), &mut report);
    Snapshot::new(settings, &mut report).unwrap()
}

#[test]
fn the_password_is_saved_and_shown_nowhere_else() {
    let (earlier, snapshot) = (snapshot("unix:/socket"), snapshot(SECRET));
    for shown in [
        controller::get(&snapshot, "HiddenServiceCluster").unwrap(),
        controller::get(&snapshot, "HiddenServiceOptions").unwrap(),
        snapshot.changes_since(&earlier),
        snapshot.dump(Dump::Short),
        snapshot.dump(Dump::Full),
        snapshot.settings.to_torrc_without_passwords(),
    ] {
        let shown = shown.concat();
        assert!(shown.contains(SHOWN) && !shown.contains("hunter2"), "{shown}");
    }
    let library = snapshot.config.services[0].service_config();
    assert!(library.cluster.is_some() && !format!("{snapshot:?}{library:?}").contains("hunter2"));
    assert!(snapshot.settings.to_torrc().concat().contains(SECRET));
}

/// stem reads the lines of all services and sets them again in order to add one.
#[test]
fn a_url_that_a_controller_sets_as_it_read_it_keeps_its_password_but_cannot_send_it_elsewhere() {
    let set = |url| {
        let (mut settings, mut report) = (snapshot(SECRET).settings, Report::default());
        let assignments = lines(url).map(|(key, value)| (key.into(), value.into()));
        Change::new(assignments.into(), BareKey::Zero).unwrap().apply(&mut settings, &mut report);
        Snapshot::new(settings, &mut report).map(|snapshot| snapshot.config)
    };
    assert_eq!(set(SHOWN), Some(snapshot(SECRET).config));
    assert_eq!(set("redis://me:***@10.0.0.2/2"), None);
}

#[test]
fn a_cluster_is_refused_beside_what_cannot_work_with_it() {
    let single = "SocksPort 0\nHiddenServiceSingleHopMode 1\nHiddenServiceNonAnonymousMode 1";
    let public = "rediss://:hunter2@192.0.2.1";
    for (url, other, cause) in [
        ("redis://:hunter2@192.0.2.1", "", "link the machines"),
        ("redis://:hunter2", "", "the port"),
        (SECRET, "HiddenServiceOnionBalanceInstance 1", "Onionbalance"),
        (ONION, single, "single onion"),
        (public, "Socks5Proxy 127.0.0.1:1", "around the bridges or the proxy"),
        (public, "UseBridges 1\nBridge 192.0.2.2:1", "around the bridges or the proxy"),
    ] {
        let errors = load(format!("{SERVICE}HiddenServiceCluster {url}\n{other}")).1.errors();
        let is_it = |it: &String| it.contains("HiddenServiceCluster: ") && it.contains(cause);
        assert!(errors.iter().any(is_it) && !errors.concat().contains("hunter2"), "{errors:?}");
    }
    accepted(format!("{SERVICE}HiddenServiceCluster {ONION}\nSocksPort 0\nSocks5Proxy 127.0.0.1"));
}

#[test]
fn a_mistyped_line_does_not_show_its_password() {
    for line in [format!("HiddenServiceCluster={SECRET}"), SECRET.into()] {
        let errors = load(format!("{SERVICE}{line}")).1.errors_after_tors_words().concat();
        assert!(errors.contains("unknown option") && !errors.contains("hunter2"), "{errors}");
    }
}

#[test]
fn a_sandbox_lets_the_authorities_be_read() {
    let config = accepted(format!("{SERVICE}HiddenServiceCluster rediss://store?ca=/etc/our.pem"));
    assert!(config.file_uses().iter().any(|it| it.path.ends_with("our.pem")));
}
