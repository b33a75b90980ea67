//! Compares the links of stock tor and Tearless: their records, their opening, their padding, and
//! the requests with which they bootstrap. Each feature is read off both recordings in the same way.

mod dialling;
mod hello;
mod requests;
mod same_openssl;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use tearless_lab::{Endpoint, NetworkConfig, web};
use tearless_proto::cell::LinkCommand;

use super::tap::{self, Cell, Link};
use super::watched::{FIXED_TIMEOUTS, Watched};
use super::{ROUND, holds_within, repeat_until};
use crate::harness::Implementation::{self, Ours, Stock};
use crate::harness::{PATIENCE, Scene, eventually};

/// What TLS 1.3 adds to the contents of a record.
const RECORD_OVERHEAD: usize = 17;
const CELL_BYTES: usize = 514;
const PADDING_SAMPLES: usize = 5;

/// Runs `observe` for both programs at once, and returns tor's result and then ours.
pub(super) fn observe_both<T: Send>(observe: impl Fn(Implementation) -> T + Sync) -> [T; 2] {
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

/// Whether `feature` is the same for both. It is for features that a busy machine can change.
fn agree<S, T: Debug + PartialEq>(name: &str, seen: &[S; 2], feature: impl Fn(&S) -> T) -> bool {
    let [tors, ours] = seen.each_ref().map(feature);
    println!("{name}: tor {tors:?}, Tearless {ours:?}");
    tors == ours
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
fn pads_after(links: &[Link], seconds: &Range<f64>) -> bool {
    let mut silences = padded_silences(links);
    silences.sort();
    let allowed = seconds.start - 0.5..seconds.end + 2.0;
    silences.len() >= PADDING_SAMPLES
        && allowed.contains(&silences[silences.len() / 2].as_secs_f64())
}

fn shares_netinfo_with_a_create(link: &Link) -> bool {
    // VERSIONS has a record of its own.
    let opening_cells = opening(link).map_or(usize::MAX, |cells| cells.len() - 1);
    record_contents(link).get(1).is_some_and(|length| length / CELL_BYTES > opening_cells)
}

/// The links of a service and of its visitor, who has asked for reduced padding.
struct Recording {
    service: Vec<Link>,
    client: Vec<Link>,
}

/// The two start, exchange data, and then lie idle until each has padded its links a few times.
fn host_and_visit(program: Implementation) -> Recording {
    let scene = tap::scene();
    let site = web::serve(Endpoint::Tcp(0), &"x".repeat(500_000)).unwrap();
    let ports = [(80, site.endpoint())];
    let (service, address) = Watched::host(&scene, program, "keys", &ports, &[FIXED_TIMEOUTS]);
    let client = Watched::start(&scene, program, &[FIXED_TIMEOUTS, "ReducedConnectionPadding 1"]);
    holds_within(PATIENCE, || service.has_published());
    repeat_until("a download", || client.get(&address, 80).is_some());
    for watched in [&service, &client] {
        holds_within(PATIENCE, || padded_silences(&watched.tap.links()).len() >= PADDING_SAMPLES);
    }
    Recording { service: service.tap.links(), client: client.tap.links() }
}

/// Asserts what no timing can change, and says whether the rest was alike too.
fn compare_links(role: &str, seen: [&[Link]; 2], padding_seconds: Range<f64>) -> bool {
    let name = |feature| format!("{role}, {feature}");
    let openings = alike(&name("opening cells"), &seen, |links| {
        links.iter().filter_map(opening).collect::<BTreeSet<_>>()
    });
    assert_eq!(openings.len(), 1);
    alike(&name("first records"), &seen, |links| {
        let firsts = links.iter().filter_map(|link| record_contents(link).first().copied());
        firsts.collect::<BTreeSet<_>>()
    });
    let cells = seen.iter().flat_map(|links| links.iter().flat_map(sent));
    let mut padding = cells.filter(|cell| cell.command == LinkCommand::PADDING);
    assert!(padding.all(|cell| cell.body.iter().all(|&byte| byte == 0)));

    let shares = seen.map(|links| links.iter().any(shares_netinfo_with_a_create));
    let pads = seen.map(|links| pads_after(links, &padding_seconds));
    println!("{role}: NETINFO shares a record with a CREATE: {shares:?}; pads in time: {pads:?}");
    agree(&name("bootstrap"), &seen, |links| requests::bootstrap(links))
        && requests::bootstrap(seen[0]).len() == 3
        && shares == [true; 2]
        && pads == [true; 2]
}

#[test]
fn links_open_carry_and_pad_as_tors_do() {
    // A feature counts once it has been alike in some round.
    let mut alike_so_far = [false; 3];
    repeat_until("links like tor's", || {
        let seen = observe_both(host_and_visit);
        let services = seen.each_ref().map(|recording| &recording.service[..]);
        let clients = seen.each_ref().map(|recording| &recording.client[..]);
        let longest = |links: &&[Link]| links.iter().flat_map(record_contents).max();
        let is_full = longest(&services[0]).is_some_and(|length| length % CELL_BYTES != 0);
        alike_so_far[0] |= compare_links("service", services, 1.5..9.5);
        alike_so_far[1] |= compare_links("client with reduced padding", clients, 9.0..14.0);
        alike_so_far[2] |= agree("longest record", &services, longest) && is_full;
        alike_so_far == [true; 3]
    });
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
    let first = began();
    eventually(|| began().is_some_and(|latest| Some(latest) != first));
    // On a busy machine an authority can miss a vote, and a daemon then has another consensus.
    repeat_until("the same request for a newer consensus", || {
        let seen = observe_both(|program| {
            let client = Watched::start(&scene, program, &[]);
            holds_within(2 * ROUND, || requests::refresh(&client.tap.links()).is_some());
            requests::refresh(&client.tap.links())
        });
        agree("request for a newer consensus", &seen, Option::clone) && seen[0].is_some()
    });
}
