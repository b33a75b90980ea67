//! A stock visitor comes back, under the public rules, to a service that was removed and added again,
//! or whose descriptor was overwritten.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Endpoint, Server, onion_address, quote, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::traffic::{MB, assert_ends, payload, receive};
use crate::harness::{PATIENCE, Scene, Stream, eventually, fetch, host};
use crate::operating::{Reloadable, ask, tearless};

fn with_control_socket(scene: &Scene) -> Reloadable {
    let line = format!("ControlSocket {}", quote(&scene.path("service/control")));
    Reloadable::start(scene, Ours, "service", &[line])
}

/// Adds a service, which lasts as long as the connection that is returned.
fn add_onion(socket: &Path, key: &str, backend: &Endpoint) -> UnixStream {
    let mut control = UnixStream::connect(socket).unwrap();
    write!(control, "AUTHENTICATE\r\nADD_ONION {key} Port=80,{backend}\r\n").unwrap();
    let lines = BufReader::new(&control).lines().map(Result::unwrap);
    let replies: Vec<_> = lines.filter(|line| !line.starts_with("250-")).take(2).collect();
    assert_eq!(replies, ["250 OK"; 2]);
    control
}

/// Makes the directory `keys`, and returns its address and its key as ADD_ONION takes it.
fn new_key(scene: &Scene) -> (String, String) {
    let run = |command| tearless(&scene.path(""), &["key", command, "keys"], "").unwrap();
    run("new");
    (onion_address(&scene.path("keys")).unwrap(), run("export").trim().to_owned())
}

/// `host` adds the service, and returns what removes it again.
fn visit_across_a_removal<F: FnOnce()>(
    scene: &Scene,
    address: &str,
    host: impl Fn(&Endpoint) -> F,
) {
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let socks = visitor.socks().with_credentials("the same", "each time");
    let [first, second] = ["first", "second"].map(|it| web::serve(Endpoint::Tcp(0), it).unwrap());
    let remove = host(first.endpoint());
    assert_eq!(fetch(&socks, address, 80), "first");
    remove();
    let _remove = host(second.endpoint());
    let began = Instant::now();
    assert_eq!(fetch(&socks, address, 80), "second");
    eprintln!("served again after {:?}", began.elapsed());
}

#[test]
fn a_visitor_is_served_again_after_its_controller_has_left_and_come_back() {
    let scene = Scene::public_rules(Stock);
    let _service = with_control_socket(&scene);
    let (address, key) = new_key(&scene);
    let socket = &scene.path("service/control");
    visit_across_a_removal(&scene, &address, |backend| {
        let control = add_onion(socket, &key, backend);
        let address = &address;
        move || {
            drop(control);
            eventually(|| !ask(socket, "GETINFO onions/status").contains(address));
        }
    });
}

#[test]
fn a_visitor_is_served_again_after_del_onion() {
    let scene = Scene::public_rules(Stock);
    let _service = with_control_socket(&scene);
    let (address, key) = new_key(&scene);
    let socket = &scene.path("service/control");
    let command = |text: String| assert!(!ask(socket, &text).contains("\n5"), "{text}");
    visit_across_a_removal(&scene, &address, |backend| {
        command(format!("ADD_ONION {key} Flags=Detach Port=80,{backend}"));
        || command(format!("DEL_ONION {}", address.trim_end_matches(".onion")))
    });
}

#[test]
fn a_visitor_is_served_again_after_two_reloads() {
    let scene = Scene::public_rules(Stock);
    let service = &Reloadable::start(&scene, Ours, "service", &[]);
    let (address, _) = new_key(&scene);
    visit_across_a_removal(&scene, &address, |backend| {
        let lines = host(&scene.path("keys"), &[(80, backend)]).join("\n");
        service.edit(|torrc| format!("{torrc}\n{lines}\n"));
        service.reload();
        move || {
            service.edit(|torrc| torrc.replace(&lines, ""));
            service.reload();
        }
    });
}

/// A program that shares one file removes its service as soon as it has written the last byte.
#[test]
fn a_removed_service_delivers_all_that_was_sent_and_then_closes_the_circuit() {
    let scene = Scene::public_rules(Stock);
    let _service = with_control_socket(&scene);
    let (address, key) = new_key(&scene);
    let socket = scene.path("service/control");
    let file = payload(2 * MB);
    let (accepted, connections) = std::sync::mpsc::channel();
    let backend = Server::start(Endpoint::Tcp(0), move |it| drop(accepted.send(it))).unwrap();
    let control = add_onion(&socket, &key, backend.endpoint());
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let download = visitor.socks().connect_within(PATIENCE, &address, 80).unwrap();
    let Stream { application: download, backend: mut connection } =
        Stream::join(download, &connections);
    let has_visitor = || ask(&socket, "GETINFO circuit-status").contains("HS_SERVICE_REND");
    assert!(has_visitor());
    thread::scope(|scope| {
        scope.spawn(|| {
            connection.write_all(&file).unwrap();
            drop((connection, control));
        });
        receive(&download, &file).unwrap();
    });
    assert_ends(&download);
    eventually(|| !has_visitor());
}

#[test]
#[ignore = "it waits for up to eight minutes; the virtual_time tests cover the same"]
fn a_visitor_is_served_again_after_a_second_daemon_with_a_copy_of_the_directory_was_killed() {
    let scene = Scene::public_rules(Stock);
    let page = web::serve(Endpoint::Tcp(0), "first").unwrap();
    let start = |name: &str, keys: &str| {
        let daemon = scene.daemon(Ours, name, &host(&scene.path(keys), &[(80, page.endpoint())]));
        let check = ["status", "--data-directory", "data"];
        eventually(|| {
            tearless(&scene.path(name), &check, "")
                .unwrap()
                .contains("8 of 8 for this period, 8 of 8")
        });
        daemon
    };
    let mut first = start("first", "keys");
    let copied =
        Command::new("cp").arg("-a").args(["keys", "copy"].map(|it| scene.path(it))).status();
    assert!(copied.unwrap().success());
    drop(start("second", "copy"));
    let killed = Instant::now();
    first.wait_for_log("another daemon has published", Duration::from_secs(600)).unwrap();
    let visitor = scene.daemon(Stock, "visitor", &[]);
    assert_eq!(fetch(&visitor.socks(), &onion_address(&scene.path("keys")).unwrap(), 80), "first");
    eprintln!("served again after {:?}", killed.elapsed());
}
