//! The commands and events that need a network.

use std::io::{Read, Write};

use tearless_lab::{Daemon, Endpoint, Socket, Socks, quote, web};

use super::{Controller, controlled, port_of};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Scene, echo_server, eventually, fetch};

#[test]
fn a_launcher_turns_the_network_on_follows_bootstrapping_and_asks_for_a_new_identity() {
    let scene = Scene::shared();
    let socket = scene.path("daemon/control");
    let lines = [format!("ControlSocket {}", quote(&socket)), "DisableNetwork 1".into()];
    let daemon =
        Daemon::spawn(&Ours.program(), scene.network.torrc(), &scene.path("daemon"), &lines);
    let mut daemon = daemon.unwrap();
    daemon.wait_for_log("DisableNetwork is set", PATIENCE).unwrap();
    let mut controller = Controller::connect(&socket);
    controller.ask("SETEVENTS STATUS_CLIENT NEWCONSENSUS STREAM BW");
    controller.event(&["650 BW 0 0"]);
    assert_eq!(controller.field("GETINFO traffic/written", "written"), "0");
    controller.ask("SETCONF DisableNetwork=0");
    controller.event(&["650 STATUS_CLIENT NOTICE BOOTSTRAP PROGRESS=100 TAG=done"]);
    controller.event(&["650 STATUS_CLIENT NOTICE CONSENSUS_ARRIVED"]);
    controller.event(&["650+NEWCONSENSUS\nr ", " HSDir "]);
    while controller.event(&["650 BW "]).starts_with("650 BW 0 ") {}

    let site = web::serve(Endpoint::Tcp(0), "beyond the exit").unwrap();
    let circuits = ["SIGNAL ACTIVE", "SIGNAL ACTIVE", "SIGNAL NEWNYM"].map(|command| {
        controller.ask(command);
        fetch(&daemon.socks(), "127.0.0.1", port_of(site.endpoint()));
        controller.event(&["650 STREAM", " SUCCEEDED "]).split(' ').nth(4).unwrap().to_owned()
    });
    assert!(circuits[0] == circuits[1] && circuits[1] != circuits[2], "{circuits:?}");
}

#[test]
fn a_daemon_that_is_taken_offline_and_back_hosts_a_service_as_bitcoin_core_asks() {
    let scene = Scene::shared();
    let (_daemon, socket) = controlled(&scene, "daemon", &[]);
    let mut controller = Controller::connect(&socket);
    controller.ask("SETEVENTS CIRC STREAM HS_DESC HS_DESC_CONTENT INFO");
    controller.ask("SETCONF DisableNetwork=1");
    assert_eq!(controller.field("GETINFO net/listeners/socks", "socks"), "");
    controller.event(&["650 CIRC", " CLOSED "]);
    controller.ask("SETCONF DisableNetwork=0");

    let site = web::serve(Endpoint::Tcp(0), "a peer").unwrap();
    let socks = controller.field("GETINFO net/listeners/socks", "socks");
    let socks = socks.trim_matches('"').strip_prefix("127.0.0.1:").unwrap().parse().unwrap();
    let add =
        format!("ADD_ONION NEW:ED25519-V3 Port=8333,{} PoWDefensesEnabled=1", site.endpoint());
    let id = controller.field(&add, "ServiceID");
    controller.event(&["650 HS_DESC UPLOADED", &id]);
    assert_eq!(fetch(&Socks::new(Endpoint::Tcp(socks)), &format!("{id}.onion"), 8333), "a peer");
    controller.event(&["650 STREAM", " SUCCEEDED ", &format!("{id}.onion:8333")]);
    controller.event(&["650 INFO", "met a client"]);

    // What one directory gave goes back, to those that are responsible for it.
    let content = controller.event(&["650+HS_DESC_CONTENT", &id, "hs-descriptor 3"]);
    let (heading, descriptor) = content.trim_end_matches("\n650 OK\n").split_once('\n').unwrap();
    let directory = heading.rsplit(' ').next().unwrap();
    controller.ask(&format!("HSFETCH {id} SERVER={directory}"));
    for _fetch in ["the visit's", "ours"] {
        controller.event(&["650 HS_DESC RECEIVED", &id, directory]);
    }
    controller.ask(&format!("+HSPOST\r\n{descriptor}"));
    controller.event(&["650 HS_DESC UPLOAD UNKNOWN", directory]);
}

fn echoes(mut stream: &Socket) -> bool {
    let mut heard = [0; 4];
    stream.write_all(b"ping").and_then(|()| stream.read_exact(&mut heard)).is_ok()
        && heard == *b"ping"
}

#[test]
fn deleting_a_service_spares_open_streams_and_closing_their_circuit_does_not() {
    let scene = Scene::shared();
    let echo = echo_server();
    let (_daemon, socket) = controlled(&scene, "daemon", &[]);
    let mut controller = Controller::connect(&socket);
    let port = port_of(echo.endpoint());
    let add =
        format!("ADD_ONION NEW:BEST Port=7,{port} OnionPass=application ExportCircuitID=haproxy");
    let id = controller.field(&add, "ServiceID");
    let visitor = scene.daemon(Stock, "visitor", &[]);
    let address = format!("{id}.onion");
    let stream = visitor.socks().connect_within(PATIENCE, &address, 7).unwrap();

    let bytes = std::io::BufReader::with_capacity(1, &stream).bytes().map(Result::unwrap);
    let line: String = bytes.take_while(|byte| *byte != b'\n').map(char::from).collect();
    let circuit = line.split(' ').nth(4).unwrap();
    controller.ask(&format!("ONIONPASS_GRANT {circuit} 5"));
    controller.ask(&format!("CLOSECIRCUIT {circuit} IfUnused"));
    controller.ask(&format!("DEL_ONION {id}"));
    assert!(visitor.socks().connect(&address, 7).is_err() && echoes(&stream));
    controller.ask(&format!("CLOSECIRCUIT {circuit}"));
    eventually(|| !echoes(&stream));
}
