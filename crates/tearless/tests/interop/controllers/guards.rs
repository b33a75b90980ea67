//! What an operator who comes from tor keeps of its guards, and what those guards then see.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use tearless_lab::{Endpoint, onion_address, quote, web};

use super::Controller;
use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Scene, eventually, fetch, host};

/// The purpose and the relays of each circuit that is built and goes beyond its first hop.
fn circuits(socket: &Path) -> Vec<(String, Vec<String>)> {
    let reply = Controller::connect(socket).ask("GETINFO circuit-status");
    let parse = |line: &str| {
        let path = line.split_once(" BUILT ")?.1.split(' ').next()?;
        let relays: Vec<_> = path.split(',').map(|hop| hop[1..41].to_owned()).collect();
        let purpose = line.split_once("PURPOSE=")?.1.split(' ').next()?;
        (relays.len() > 1).then(|| (purpose.to_owned(), relays))
    };
    reply.lines().filter_map(parse).collect()
}

fn onion_guards(socket: &Path) -> BTreeSet<String> {
    let onion = circuits(socket).into_iter().filter(|(purpose, _)| purpose.starts_with("HS_"));
    onion.map(|(_, mut relays)| relays.remove(0)).collect()
}

#[test]
fn we_take_over_the_guards_that_stock_tor_confirmed_and_leave_its_file_alone() {
    let scene = Scene::public_rules(Stock);
    let keys = scene.path("keys");
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let data = scene.path("service/data");
    let socket = scene.path("service/control");
    let mut lines = host(&keys, &[(80, site.endpoint())]);
    lines.push(format!("ControlSocket {}", quote(&socket)));
    let tor = scene.daemon(Stock, "service", &lines);
    eventually(|| onion_guards(&socket).len() >= 2);
    tor.stop().unwrap();
    let state = fs::read_to_string(data.join("state")).unwrap();
    let field = |line: &str, name: &str| {
        line.split(' ').find_map(|word| word.strip_prefix(name)).map(str::to_owned)
    };
    let sample: Vec<_> =
        state.lines().filter(|line| line.starts_with("Guard in=default")).collect();
    let confirmed = sample.iter().filter(|line| line.contains("confirmed_idx"));
    let in_use: BTreeSet<_> = confirmed.take(2).filter_map(|line| field(line, "rsa_id=")).collect();
    assert!(sample.len() > 4 && in_use.len() == 2, "{state}");

    // Full vanguards go through stock relays too.
    lines.push("FullVanguards 1".into());
    let ours = scene.daemon(Ours, "service", &lines);
    let visitor = scene.daemon(Stock, "visitor", &[]);
    assert_eq!(fetch(&visitor.socks(), &onion_address(&keys).unwrap(), 80), "hello");
    assert!(
        circuits(&socket).iter().any(|(it, relays)| it == "HS_SERVICE_REND" && relays.len() == 5)
    );
    assert!(onion_guards(&socket).is_subset(&in_use));
    // Like tor, it expects to need exits, though it only hosts a service.
    eventually(|| {
        circuits(&socket).iter().filter(|(purpose, _)| purpose == "GENERAL").count() == 7
    });
    ours.stop().unwrap();

    assert_eq!(fs::read_to_string(data.join("state")).unwrap(), state);
    let file = fs::read(data.join("tearless-guards.json")).unwrap();
    let file: serde_json::Value = serde_json::from_slice(&file).unwrap();
    let kept = file["state"]["default"]["guards"].as_array().unwrap();
    assert!(kept.len() >= sample.len());
    for (ours, tors) in kept.iter().zip(&sample) {
        let text =
            |value: &serde_json::Value| Some(value.as_str()?.replace('Z', "").to_uppercase());
        assert_eq!(text(&ours["id"]["rsa"]), field(tors, "rsa_id="));
        assert_eq!(text(&ours["added_at"]), field(tors, "sampled_on="));
        if let Some(date) = field(tors, "confirmed_on=") {
            assert_eq!(text(&ours["confirmed_at"]), Some(date));
        }
    }

    // A bad record outlasts a restart, and the next circuit brings the warning.
    let tally = serde_json::json!({ "attempts": 200, "successes": 20 });
    let counts = serde_json::json!({ "built": tally, "used": { "attempts": 0, "successes": 0 } });
    let counts: serde_json::Map<_, _> =
        in_use.iter().map(|id| (id.clone(), counts.clone())).collect();
    let record = serde_json::json!({ "version": 1, "state": counts }).to_string();
    fs::write(data.join("tearless-path-bias.json"), record).unwrap();
    let mut ours = scene.daemon(Ours, "service", &lines);
    ours.wait_for_log("A guard is failing an extremely large share of circuits", PATIENCE).unwrap();
    assert!(onion_guards(&socket).is_subset(&in_use));
}
