//! Daemons that let a stock visitor's download finish before they exit.

use std::io::Write;
use std::sync::mpsc;
use std::thread;

use rustix::process::{Signal, kill_process};
use tearless_lab::{Endpoint, Server, onion_address, quote};

use super::{Reloadable, ask, tearless};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::traffic::{MB, assert_ends, payload, receive};
use crate::harness::{PATIENCE, Scene, Stream, host, wait_for_log};

const DRAINING: &str = "Taking no new visitors";

/// Sends a whole download and hangs up at once, as a web server does.
fn finish_download(Stream { application, mut backend }: Stream) {
    let file = payload(MB);
    thread::scope(|scope| {
        let file = &file;
        scope.spawn(move || backend.write_all(file).unwrap());
        receive(&application, file).unwrap();
    });
    assert_ends(&application);
}

#[test]
fn a_download_outlasts_sigterm_and_the_drain_command_but_no_order_to_halt() {
    let scene = Scene::shared();
    let (accept, accepted) = mpsc::channel();
    let backend = Server::start(Endpoint::Tcp(0), move |it| drop(accept.send(it))).unwrap();
    let control = scene.path("control");
    let mut lines = host(&scene.path("keys"), &[(80, backend.endpoint())]);
    // No wait of this length would end within the test's patience.
    lines
        .extend(["ShutdownWaitLength 1 hour".into(), format!("ControlSocket {}", quote(&control))]);
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let start = || {
        let service = Reloadable::start(&scene, Ours, "service", &lines);
        let address = onion_address(&scene.path("keys")).unwrap();
        let application = visitor.socks().connect_within(PATIENCE, &address, 80).unwrap();
        (service, Stream::join(application, &accepted))
    };
    let assert_exits = |mut service: Reloadable| {
        assert!(service.daemon.wait(PATIENCE).unwrap().success());
        assert!(!service.daemon.log().contains("cut short"));
    };

    let (service, stream) = start();
    kill_process(service.pid, Signal::TERM).unwrap();
    wait_for_log(&service.daemon, DRAINING);
    finish_download(stream);
    assert_exits(service);

    let (service, stream) = start();
    let root = scene.path("");
    let drain = |wait| {
        tearless(&root, &["drain", "--data-directory", "service/data", "--wait", wait], "").unwrap()
    };
    thread::scope(|scope| {
        scope.spawn(|| drain("140"));
        wait_for_log(&service.daemon, DRAINING);
        finish_download(stream);
    });
    assert_exits(service);

    let (service, stream) = start();
    assert!(!ask(&control, "SIGNAL SHUTDOWN").contains("\n5"));
    wait_for_log(&service.daemon, DRAINING);
    stream.assert_carries(1000);
    ask(&control, "SIGNAL HALT");
    assert_exits(service);

    let (service, _held) = start();
    kill_process(service.pid, Signal::TERM).unwrap();
    wait_for_log(&service.daemon, DRAINING);
    kill_process(service.pid, Signal::INT).unwrap();
    assert_exits(service);

    let (service, _held) = start();
    drain("1");
    assert!(service.daemon.log().contains("1 streams are cut short"));

    let idle = Reloadable::start(&scene, Ours, "service", &lines);
    kill_process(idle.pid, Signal::TERM).unwrap();
    assert_exits(idle);
}
