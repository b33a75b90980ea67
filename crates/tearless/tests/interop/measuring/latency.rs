//! The latency experiments on real sockets, and a restart as a stock client sees it.

use std::fs;

use tearless_lab::{Endpoint, Scratch, onion_address, web};

use super::{each, finish, json, tearless};
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Scene, fetch, host};

#[test]
fn the_papers_experiments_run_on_sockets_and_are_reported_every_way() {
    let directory = Scratch::new().unwrap();
    let mut command = tearless(
        "lab latency --relays 6 --samples 2 --delay-ms 5 --hold 2 --relay-lifetime 1000000 \
         --patience 150 --csv table.csv --html report.html",
    );
    let report = json(command.current_dir(directory.path()), 0);
    let titles = each(&report["sections"], "title");
    assert_eq!(
        titles,
        [
            "Service publication",
            "Connection establishment",
            "Message transfer",
            "Connection durability"
        ]
    );
    let sections = report["sections"].as_array().unwrap();
    let series: Vec<_> = sections.iter().flat_map(|it| it["series"].as_array().unwrap()).collect();
    assert!(series.iter().all(|series| series["failed"] == 0), "{report}");
    // Seven links of 5 ms lie between client and service.
    assert!(sections[2]["series"][0]["min"].as_f64().unwrap() >= 0.035);
    assert!(each(&sections[1]["waterfall"], "name").contains(&"RENDEZVOUS1"));

    let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    let csv = read("table.csv");
    let page = read("report.html");
    assert_eq!(csv.lines().count(), 1 + series.len());
    assert_eq!(page.matches("<figure>").count(), series.len());
    assert!(page.contains("class=\"waterfall\"") && !page.contains("http"));
}

#[test]
fn a_run_against_tor_has_both_sides_of_each_row() {
    let arguments = "lab latency --against tor --rows bootstrap,start,connection,stall --relays 6 \
                     --samples 1 --delay-ms 1 --stall 2 --warm-up 1 --patience 150 --public-rules";
    let report = json(&mut tearless(arguments), 0);
    assert!(report["conditions"].as_str().unwrap().contains("public rules"));
    let names = [
        "Client bootstrap",
        "Service start to a new client's first reply",
        "First connection to first reply byte",
        "New circuit with the descriptor cached",
        "1 of 6 relays stalling",
    ];
    assert_eq!(each(&report["rows"], "name"), names);
    for (index, section) in report["sections"].as_array().unwrap().iter().enumerate() {
        assert_eq!(each(&section["series"], "name"), ["Tearless", "tor"]);
        let row = &report["rows"][index];
        let [ours, tors] = [0, 1].map(|at| &section["series"][at]);
        assert!(ours["failed"] == 0 && ours["count"] == tors["count"], "{section}");
        assert_eq!(row["ours"], ours[row["statistic"].as_str().unwrap()]);
    }
}

#[test]
fn mistaken_options_are_refused_before_anything_starts() {
    for (arguments, code, complaint) in [
        ("--without patience", 2, "early-retry"),
        ("--against tor --virtual", 2, "cannot be used with"),
        ("--rows stall", 2, "--against"),
        ("--stalling NaN", 1, "from 0 to 0.5"),
        ("--failing-uploads 1", 1, "below 1"),
        ("--relays 2", 1, "5 to 200"),
        ("--html /dev/null/report.html", 1, "cannot write"),
    ] {
        let [_, error] = finish(&mut tearless(&format!("lab latency {arguments}")), code);
        assert!(error.contains(complaint) && !error.contains("Starting"), "{error}");
    }
}

#[test]
fn after_kill_9_a_stock_client_is_served_by_its_old_descriptor() {
    let scene = Scene::shared();
    let keys = scene.path("keys");
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let lines = host(&keys, &[(80, site.endpoint())]);
    let service = scene.daemon(Ours, "service", &lines);
    let address = onion_address(&keys).unwrap();
    let client = scene.daemon(Stock, "client", &["Log [rend]info notice stdout".to_owned()]);
    assert_eq!(fetch(&client.socks(), &address, 80), "hello");
    let fetches = || client.log().matches("Stored hidden service descriptor successfully").count();
    let before = fetches();

    drop(service);
    let _service = scene.daemon(Ours, "service", &lines);
    // Whoever asks while the points are down has to give them up, so another client waits for them.
    assert_eq!(fetch(&scene.daemon(Ours, "witness", &[]).socks(), &address, 80), "hello");
    assert_eq!(fetch(&client.socks().with_credentials("new", "circuit"), &address, 80), "hello");
    assert!(before > 0 && fetches() == before, "it fetched a new descriptor");
}
