//! Debian's vanguards add-on, with all four of its parts, on a service of ours.

use std::fs;
use std::io::{Read, Write};

use super::{daemon, path_in, publish, scene_for};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::traffic::{MB, assert_arrives};
use crate::harness::{PATIENCE, Running, debian, echo_server, eventually};

/// The network has only six relays that the add-on may choose.
const SETTINGS: &str = "\
[Vanguards]
num_layer2_guards = 3
num_layer3_guards = 4

[Bandguards]
circ_max_megabytes = 3
";

/// What the add-on logs when it takes a circuit for an attack, or its figures for impossible.
const COMPLAINTS: [&str; 4] = ["force-closed", "dropped cell", "ERROR[", "Traceback"];

/// The bytes that the add-on has been told of on this circuit, in both directions.
fn bytes_counted(log: &str, circuit: &str) -> usize {
    let heading = format!("650 CIRC_BW ID={circuit} ");
    let words = log.lines().filter(|line| line.contains(&heading)).flat_map(str::split_whitespace);
    let counts = words.filter_map(|it| it.strip_prefix("READ=").or(it.strip_prefix("WRITTEN=")));
    counts.filter_map(|count| count.parse::<usize>().ok()).sum()
}

#[test]
fn a_service_is_reached_through_the_layers_that_it_set_and_only_a_greedy_circuit_is_closed() {
    let scene = scene_for(Ours);
    let (_service, mut controller) = daemon(&scene, Ours, "service", &[]);
    fs::write(scene.path("vanguards.conf"), SETTINGS).unwrap();
    let mut command = debian(&scene, "vanguards");
    command.current_dir(scene.path("")).args(["--loglevel", "DEBUG", "--enable_cbtverify"]);
    command.arg("--control_socket").arg(scene.path("service/control"));
    let vanguards = Running::start(&scene, "vanguards", &mut command);

    vanguards.wait_for(|log| log.find("New layer3 guard"));
    eventually(|| controller.ask("GETCONF HSLayer3Nodes").contains('='));
    // It subscribes to these events after all that judge circuits.
    eventually(|| {
        controller.ask("DROPTIMEOUTS");
        vanguards.output().contains("CBT Timeout rate")
    });
    let layers = ["HSLayer2Nodes", "HSLayer3Nodes"]
        .map(|option| controller.field(&format!("GETCONF {option}"), option));
    assert_eq!(layers.each_ref().map(|layer| layer.split(',').count()), [3, 4]);

    let echo = echo_server();
    let address = publish(&mut controller, echo.endpoint(), "");
    // Our own client brings cells that tor's does not, for the post-quantum upgrade.
    let visits = [(Stock, "stock"), (Ours, "ours")].map(|(implementation, name)| {
        let visitor = scene.daemon(implementation, name, &[]);
        let stream = visitor.socks().connect_within(PATIENCE, &address, 80).unwrap();
        assert_arrives(&stream, &stream, MB);
        (visitor, stream)
    });

    let status = controller.ask("GETINFO circuit-status");
    let built = status.lines().filter(|line| line.contains(" BUILT "));
    let of_service: Vec<_> = built.filter(|line| line.contains("PURPOSE=HS_SERVICE_")).collect();
    for circuit in &of_service {
        let path = path_in(circuit);
        assert!(layers[0].contains(&path[1]) && layers[1].contains(&path[2]), "{circuit}");
    }
    let visited = of_service.iter().filter(|line| line.contains("PURPOSE=HS_SERVICE_REND"));
    let visited: Vec<_> = visited.filter_map(|line| line.split(' ').next()).collect();
    vanguards.wait_for(|log| {
        let counted = visited.iter().filter(|circuit| bytes_counted(log, circuit) >= 2 * MB);
        (counted.count() == 2).then_some(())
    });
    for (_, stream) in &visits {
        assert_arrives(stream, stream, 1000);
    }
    let log = vanguards.output();
    assert!(log.contains("used 1 times out of 1"), "it did not count the rendezvous points");
    let complaint = log.lines().find(|line| COMPLAINTS.iter().any(|it| line.contains(it)));
    assert_eq!(complaint, None);

    // Its limit does bite, so it has been judging these circuits all along.
    let mut greedy = &visits[0].1;
    eventually(|| {
        let mut bytes = vec![0; 100_000];
        greedy.write_all(&bytes).and_then(|()| greedy.read_exact(&mut bytes)).is_err()
    });
    vanguards.wait_for(|log| log.find("exceeded CIRC_MAX_MEGABYTES"));
    assert_arrives(&visits[1].1, &visits[1].1, 1000);
}
