//! SIGHUP, and backends that are not there yet.

use std::io::{Read, Write};

use tearless_lab::{Endpoint, Socket, Socks, SocksError, onion_address, web};

use super::Reloadable;
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Scene, echo_server, eventually, fetch, host};

const CONNECTION_REFUSED: u8 = 0x05;

#[track_caller]
fn assert_echoes(mut stream: &Socket) {
    let sent = rand::random::<[u8; 16]>();
    let mut received = [0; 16];
    stream.write_all(&sent).unwrap();
    stream.read_exact(&mut received).unwrap();
    assert_eq!(received, sent);
}

#[test]
fn a_reload_applies_a_good_torrc_ignores_a_bad_one_and_drops_no_connection() {
    let scene = Scene::shared();
    let echo = echo_server();
    let site = web::serve(Endpoint::Tcp(0), "added").unwrap();
    let first = scene.path("first");
    let second = scene.path("second");
    let service =
        Reloadable::start(&scene, Ours, "service", &host(&first, &[(7, echo.endpoint())]));
    let ours = Reloadable::start(&scene, Ours, "ours", &[]);
    let stock = scene.daemon(Stock, "stock", &[]);
    let address = onion_address(&first).unwrap();
    let open = |socks: Socks| socks.connect_within(PATIENCE, &address, 7).unwrap();
    let streams = [open(ours.daemon.socks()), open(stock.socks())];

    let added = host(&second, &[(80, site.endpoint())]).join("\n");
    service.edit(|torrc| format!("{torrc}\nHiddenServicePort 80 {}\n{added}\n", site.endpoint()));
    service.reload();
    let new_socks = Endpoint::Unix(scene.path("socks"));
    ours.edit(|torrc| format!("{torrc}\nSocksPort {new_socks}\n"));
    ours.reload();
    eventually(|| new_socks.connect().is_ok() && onion_address(&second).is_ok());
    assert_eq!(fetch(&Socks::new(new_socks), &address, 80), "added");
    assert_eq!(fetch(&stock.socks(), &onion_address(&second).unwrap(), 80), "added");
    streams.iter().for_each(assert_echoes);

    service.edit(|torrc| torrc.replace("HiddenServicePort", "HiddenServicePrt"));
    service.reload_until("did you mean HiddenServicePort?");
    service.edit(|torrc| torrc.replace("HiddenServicePrt 80", "#").replace("Prt", "Port"));
    service.reload_until("the service has no port");
    let newcomer = scene.daemon(Stock, "newcomer", &[]);
    assert_eq!(fetch(&newcomer.socks(), &address, 80), "added");
    streams.iter().for_each(assert_echoes);
}

#[test]
fn a_backend_may_start_late_or_have_a_name_that_does_not_resolve() {
    let scene = Scene::shared();
    let keys = scene.path("keys");
    let late = Endpoint::Unix(scene.path("late.sock"));
    let mut lines = host(&keys, &[(80, &late)]);
    // No label of DNS is this long, so no server is asked.
    lines.push(format!("HiddenServicePort 81 {}.invalid:80", "a".repeat(64)));
    let service = scene.daemon(Ours, "service", &lines);
    let client = scene.daemon(Stock, "client", &[]);
    let address = onion_address(&keys).unwrap();

    eventually(|| service.log().contains("Cannot resolve the backend"));
    for port in [80, 81] {
        let visit = || client.socks().connect(&address, port);
        eventually(|| matches!(visit(), Err(SocksError::Refused(CONNECTION_REFUSED))));
    }
    let _site = web::serve(late, "here now").unwrap();
    assert_eq!(fetch(&client.socks(), &address, 80), "here now");
}
