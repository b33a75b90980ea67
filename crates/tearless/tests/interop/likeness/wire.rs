//! Compares the links of stock tor and Tearless: their records, their opening, their padding, and
//! the requests with which they bootstrap. Each feature is read off both recordings in the same way.

mod dialling;
mod hello;
mod requests;
mod same_openssl;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::thread;
use std::time::Duration;

use tearless_lab::NetworkConfig;
use tearless_proto::cell::LinkCommand;

use super::tap::{self, Cell, Link, Tap};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::traffic::assert_arrives;
use crate::harness::{Pair, Scene, eventually};

/// What TLS 1.3 adds to the contents of a record.
const RECORD_OVERHEAD: usize = 17;
const CELL_BYTES: usize = 514;
const PADDING_SAMPLES: usize = 5;

/// Runs `observe` for both programs at once, and returns tor's result and then ours.
fn observe_both<T: Send>(observe: impl Fn(Implementation) -> T + Sync) -> [T; 2] {
    thread::scope(|scope| {
        let observe = &observe;
        let name = thread::current().name().unwrap_or_default().to_owned();
        let start = |it| {
            thread::Builder::new()
                .name(format!("{name}-{it:?}"))
                .spawn_scoped(scope, move || observe(it))
        };
        [Stock, Ours].map(start).map(|thread| thread.unwrap().join().unwrap())
    })
}

/// Asserts that `feature` is the same for both, and returns it.
#[track_caller]
fn alike<S, T: Debug + PartialEq>(name: &str, seen: &[S; 2], feature: impl Fn(&S) -> T) -> T {
    let [tors, ours] = seen.each_ref().map(feature);
    assert_eq!(tors, ours, "{name}: tor's is on the left");
    println!("{name}: {tors:?}");
    tors
}

/// The type and body of each whole TLS record in `bytes`.
fn records(mut bytes: &[u8]) -> Vec<(u8, &[u8])> {
    let mut records = Vec::new();
    while let [kind, _, _, high, low, rest @ ..] = bytes
        && let Some((body, rest)) = rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())
    {
        records.push((*kind, body));
        bytes = rest;
    }
    records
}

/// How many bytes of cells each record holds, from the one with VERSIONS on.
fn record_contents(link: &Link) -> Vec<usize> {
    let sent: Vec<u8> = link.sent.iter().flat_map(|(_, bytes)| bytes.clone()).collect();
    let encrypted = records(&sent).into_iter().filter(|(kind, _)| *kind == 23);
    // The first is the end of the TLS handshake.
    encrypted.skip(1).map(|(_, body)| body.len() - RECORD_OVERHEAD).collect()
}

fn sent(link: &Link) -> impl Iterator<Item = &Cell> {
    link.cells.iter().filter(|cell| cell.outbound)
}

/// The command and body of each cell that it sent before it asked for a circuit.
fn opening(link: &Link) -> Option<Vec<(u8, Vec<u8>)>> {
    let length = sent(link).position(|cell| cell.circuit != 0)?;
    let without_fill =
        |body: &[u8]| body[..body.iter().rposition(|&it| it != 0).map_or(0, |at| at + 1)].to_vec();
    Some(sent(link).take(length).map(|cell| (cell.command.0, without_fill(&cell.body))).collect())
}

/// The silence before each padding cell that it sent.
fn padded_silences(links: &[Link]) -> Vec<Duration> {
    let pairs = links.iter().flat_map(|link| link.cells.windows(2));
    let padding = pairs.filter(|pair| pair[1].outbound && pair[1].command == LinkCommand::PADDING);
    padding.map(|pair| pair[1].at - pair[0].at).collect()
}

/// Whether silences are those of padding that comes after `seconds`. The relay's padding can cross
/// one cell, and a busy machine can delay another, so the median decides, with two seconds' grace.
fn pads_after(links: &[Link], seconds: std::ops::Range<f64>) -> bool {
    let mut silences = padded_silences(links);
    silences.sort();
    (seconds.start - 0.5..seconds.end + 2.0).contains(&silences[silences.len() / 2].as_secs_f64())
}

/// The links of a service and its visitor, which start, exchange data, and then lie idle.
fn host_and_visit(implementation: Implementation) -> [Vec<Link>; 2] {
    let scene = tap::scene();
    let taps = ["service", "client"].map(|name| Tap::start(&scene, name));
    // Otherwise tor spends its first minutes on circuits that measure the network.
    let options = ["LearnCircuitBuildTimeout 0"];
    let reduced = [options[0], "ReducedConnectionPadding 1"];
    let pair =
        Pair::start_with_both(&scene, (implementation, &reduced), (implementation, &options));
    let stream = pair.open();
    assert_arrives(&stream.backend, &stream.application, 500_000);
    for tap in &taps {
        eventually(|| padded_silences(&tap.links()).len() >= PADDING_SAMPLES);
    }
    taps.each_ref().map(Tap::links)
}

#[test]
fn links_open_carry_and_pad_as_tors_do() {
    let seen = observe_both(host_and_visit);
    for (role, index) in [("service", 0), ("client with reduced padding", 1)] {
        let seen = seen.each_ref().map(|links| &links[index][..]);
        let name = |feature| format!("{role}, {feature}");

        let openings = alike(&name("opening cells"), &seen, |links| {
            links.iter().filter_map(opening).collect::<BTreeSet<_>>()
        });
        assert_eq!(openings.len(), 1);
        alike(&name("first records"), &seen, |links| {
            links
                .iter()
                .filter_map(|link| record_contents(link).first().copied())
                .collect::<BTreeSet<_>>()
        });
        // A busy machine can part them now and then.
        assert!(alike(&name("NETINFO shares a record with a CREATE"), &seen, |links| {
            links.iter().any(|link| {
                let opening_cells = opening(link).map_or(usize::MAX, |cells| cells.len() - 1);
                record_contents(link)
                    .get(1)
                    .is_some_and(|length| length / CELL_BYTES > opening_cells)
            })
        }));
        alike(&name("bodies of padding"), &seen, |links| {
            let padding =
                links.iter().flat_map(sent).filter(|it| it.command == LinkCommand::PADDING);
            padding.flat_map(|cell| cell.body.clone()).collect::<BTreeSet<_>>()
        });
        let seconds = [1.5..9.5, 9.0..14.0][index].clone();
        assert!(alike(&name("pads in time"), &seen, |links| pads_after(links, seconds.clone())));
        let first_requests = alike(&name("bootstrap"), &seen, |links| requests::bootstrap(links));
        assert_eq!(first_requests.len(), 3);
    }

    let services = seen
        .each_ref()
        .map(|[service, _]| Vec::from_iter(service.iter().flat_map(record_contents)));
    let longest = alike("longest record", &services, |lengths| lengths.iter().copied().max());
    assert!(longest.is_some_and(|length| length % CELL_BYTES != 0), "no record was full");
}

#[test]
fn a_newer_consensus_is_asked_for_as_tor_asks() {
    // With one guard, the request takes the circuit of the bootstrap, which the tap can read.
    let one_guard = ["guard-n-primary-guards-to-use=1", "guard-n-primary-dir-guards-to-use=1"];
    let scene = Scene::private(&NetworkConfig {
        public_rules: true,
        proxied: true,
        relays: 5,
        vote_interval: 20,
        consensus_params: one_guard.map(String::from).into(),
        ..NetworkConfig::default()
    });
    // The first consensus has a life of another length, so neither may start from that.
    let began = || Some(scene.network.consensus().ok()?.values("valid-after").next()?.to_owned());
    let first = began().unwrap();
    eventually(|| began().is_some_and(|latest| latest != first));
    let seen = observe_both(|implementation| {
        let name = format!("{implementation:?}");
        let tap = Tap::start(&scene, &name);
        let _daemon = scene.daemon(implementation, &name, &[]);
        eventually(|| requests::refresh(&tap.links()).is_some());
        requests::refresh(&tap.links())
    });
    alike("request for a newer consensus", &seen, Option::clone);
}
