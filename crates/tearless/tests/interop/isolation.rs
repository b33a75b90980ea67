//! SOCKS credentials decide which streams share a circuit.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{Pair, Scene};

#[test]
fn streams_share_a_circuit_exactly_when_their_credentials_match() {
    let scene = Scene::shared();
    // The service then starts each backend connection with a line that names the circuit.
    let pair = Pair::start_with(&scene, Ours, Stock, &["HiddenServiceExportCircuitID haproxy"]);
    let anonymous = pair.socks.clone();
    let identities = [
        anonymous.with_credentials("alice", "one"),
        anonymous.with_credentials("alice", "two"),
        anonymous.with_credentials("bob", "one"),
        // The same bytes as the first, divided differently.
        anonymous.with_credentials("aliceo", "ne"),
        anonymous,
    ];

    let mut open = Vec::new();
    let mut circuits = || {
        identities.each_ref().map(|socks| {
            let application = pair.connect(socks);
            let backend = pair.accept();
            let mut header = String::new();
            BufReader::new(&backend).read_line(&mut header).unwrap();
            assert!(header.starts_with("PROXY TCP6 "), "{header:?}");
            open.push((application, backend));
            header
        })
    };
    let first = circuits();
    assert_eq!(first.iter().collect::<HashSet<_>>().len(), identities.len(), "{first:?}");
    assert_eq!(circuits(), first);
}
