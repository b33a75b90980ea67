//! The fuzzing target for tor's `state` file, the vanguards, the counts of circuits and the bridges
//! (`docs/development/fuzzing.md`).

use std::fs;
use std::sync::LazyLock;
use std::time::SystemTime;

use tearless_fuzz::{Harness, Input, scratch, texts};
use tearless_proto::Params;
use tor_netdir::testnet;

use super::bridge_descriptor::SAMPLE;
use super::*;
use crate::{PathRules, Paths, Purpose};

#[test]
fn guards_withstand_the_kept_inputs() {
    tearless_fuzz::run(
        "guards",
        &[
            TORS_STATE,
            VANGUARDS,
            CIRCUIT_COUNTS,
            RELAY_SETS,
            COUNTRIES,
            NAMED_GROUPS,
            BRIDGES,
            BRIDGE_DESCRIPTOR,
        ],
    );
}

const TORS_STATE: Harness = Harness {
    check: |Input(file)| use_file("state", file),
    seeds: || {
        let first = "15".repeat(20);
        let second = "16".repeat(20);
        texts([format!(
            "Guard in=default rsa_id={first} sampled_on=2026-01-02T03:04:05 sampled_idx=1 listed=1 \
             confirmed_on=9999-12-31T23:59:60 confirmed_idx=0 pb_circ_attempts=200.000000 \
             pb_successful_circuits_closed=1.5 pb_use_attempts=1e9 pb_use_successes=inf\n\
             Guard in=default rsa_id={second} unlisted_since=1970-01-01T00:00:00 listed=0\n"
        )])
    },
};

const VANGUARDS: Harness = Harness {
    check: |Input(file)| use_file("tearless-vanguards.json", file),
    seeds: || {
        let member = serde_json::json!({ "rsa": "15".repeat(20), "retires": u64::MAX });
        let layer = serde_json::json!({ "secret": vec![0; 32], "seats": [member, null, member] });
        texts([serde_json::json!({ "version": 1, "state": [layer, layer] }).to_string()])
    },
};

const CIRCUIT_COUNTS: Harness = Harness {
    check: |Input(file)| use_file("tearless-path-bias.json", file),
    seeds: || {
        let tally = serde_json::json!({ "attempts": 1e300, "successes": -1 });
        let state = serde_json::json!({ "15".repeat(20): { "built": tally, "used": tally } });
        texts([serde_json::json!({ "version": 1, "state": state }).to_string()])
    },
};

const RELAY_SETS: Harness = Harness {
    check: |Input(text)| drop(String::from_utf8_lossy(text).parse::<crate::RelaySet>()),
    seeds: || {
        texts([format!("${}~a,b,{{de}},1.2.3.4/255.0.0.0:1-9,[::1]/8,*6:*", "15".repeat(20))])
    },
};

const COUNTRIES: Harness = Harness {
    check: |Input(text)| {
        for address in [std::net::IpAddr::from([0, 0, 0, 7]), [0u16; 8].into()] {
            let text = String::from_utf8_lossy(text);
            drop(crate::geoip::Countries::parse(&text, address.is_ipv6()).map(|it| it.of(address)));
        }
    },
    seeds: || texts(["# A\n9,20,??\n\"1\",\"8\",\"DE\",x\n".to_owned(), "::,::9,FR\n".to_owned()]),
};

const NAMED_GROUPS: Harness = Harness {
    check: |Input(file)| {
        let home = scratch();
        fs::write(home.path().join("tearless-layers.json"), file).unwrap();
        drop(crate::vanguards::NamedGroups::default().keep_in(home.path()));
    },
    seeds: || texts([serde_json::json!({ "version": 1, "state": vec![7; 32] }).to_string()]),
};

const BRIDGES: Harness = Harness {
    check: |Input(file)| use_file("tearless-bridges.json", file),
    seeds: || {
        let bridge = serde_json::json!({ "address": "192.0.2.1:443", "descriptor": SAMPLE });
        texts([serde_json::json!({ "version": 1, "state": [bridge, bridge] }).to_string()])
    },
};

const BRIDGE_DESCRIPTOR: Harness = Harness {
    check: |Input(text)| drop(BridgeDescriptor::verify(&String::from_utf8_lossy(text))),
    seeds: || texts([SAMPLE]),
};

/// Starts on a directory that has only this file, draws a path, and saves what can then be loaded.
fn use_file(name: &str, contents: &[u8]) {
    static VIEW: LazyLock<Arc<View>> = LazyLock::new(|| {
        let netdir = testnet::construct_netdir().unwrap_if_sufficient().unwrap();
        Arc::new(View::new(netdir, Params::default(), Default::default(), None, true))
    });
    let home = scratch();
    fs::write(home.path().join(name), contents).unwrap();
    let open = || {
        let guards = Guards::open(home.path(), Clock::default())?;
        Paths::new(PathRules::default(), guards).with_full_vanguards(home.path())
    };
    let use_and_save = async {
        let Ok(paths) = open() else { return assert_ne!(name, "state") };
        paths.guards().update(VIEW.clone());
        tokio::task::yield_now().await;
        if let Ok(path) =
            paths.pick(&VIEW, Purpose::Rendezvous, SystemTime::now(), &mut rand::rng())
        {
            paths.guards().count_circuit(&VIEW, path.hops[0].identity(), CircuitOutcome::NotBuilt);
        }
        paths.save().and(open()).unwrap();
        assert!(!home.path().join("tearless-guards.json.damaged").exists());
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap()
        .block_on(use_and_save);
}
