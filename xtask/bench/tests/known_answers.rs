//! Makes the known answers of `cgo`, `equix` and `proto` with Arti's crates, and checks that the
//! files in the repository hold just those. Those crates can then be tested without Arti's LGPL
//! code. With `WRITE_KNOWN_ANSWERS=1` in the environment, the files are written anew.
//!
//! The inputs are our own, and no code of ours computes an output. The exception is the frame of
//! the proof of work, which is put together here from the specification around Arti's solver.

#![allow(clippy::unwrap_used, reason = "a failure anywhere here is a failed test")]

use std::path::Path;
use std::{env, fs};

use aes::{Aes128Dec, Aes128Enc, Aes256Dec, Aes256Enc};
use data_encoding::HEXLOWER;
use serde_json::{Map, Value, json};
use tor_cell::relaycell::msg::SendmeTag;
use tor_llcrypto::cipher::aes::{Aes128Ctr, Aes256Ctr};
use tor_llcrypto::d::{Sha1, Sha3_256};
use tor_proto::bench_utils::{
    ClientLayer, CryptInit, InboundClientLayer, InboundRelayLayer, OutboundClientLayer,
    OutboundRelayLayer, RelayCellBody, RelayLayer, cgo, tor1,
};

/// One direction of a hop: `O` originates a cell and `p` passes one. A key thus serves from one to
/// six cells, which a vector kernel may each treat differently.
const STEPS: &str = "OOpOppOpppppOp";
const RELAY: u8 = 3;
const RELAY_EARLY: u8 = 9;
/// As much as a handshake of ours yields.
const KEY_MATERIAL_LEN: usize = 244;

fn hex(bytes: &[u8]) -> String {
    HEXLOWER.encode(bytes)
}

/// Bytes without a pattern, which depend only on `label`.
fn input(label: &str, len: usize) -> Vec<u8> {
    let block = |number| *blake2b_simd::blake2b(format!("{label} {number}").as_bytes()).as_array();
    (0u32..).flat_map(block).take(len).collect()
}

fn assert_file_holds(file: &str, answers: Value) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../crates").join(file);
    if env::var_os("WRITE_KNOWN_ANSWERS").is_some() {
        fs::write(&path, format!("{answers:#}\n")).unwrap();
    }
    let committed: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!(committed, answers, "crates/{file} is not what Arti computes");
}

/// Runs [`STEPS`] on a cell of zeros, each on the output of the one before. `send` is told whether
/// to originate the cell.
fn direction(mut send: impl FnMut(bool, u8, &mut RelayCellBody) -> Option<SendmeTag>) -> Value {
    let mut cell = RelayCellBody::from(Box::new([0; 509]));
    let mut steps = Vec::new();
    for (number, step) in STEPS.chars().enumerate() {
        let command = if number % 3 == 1 { RELAY_EARLY } else { RELAY };
        let tag = send(step == 'O', command, &mut cell);
        steps.push(json!({ "command": command, "tag": tag.map(|tag| hex(tag.as_ref())) }));
    }
    json!({ "steps": steps, "last_cell": hex(cell.as_ref()) })
}

/// Both directions of a hop between Arti's `Client` and `Relay` states.
fn cipher<Client, Relay, CF, CB, RF, RB>(name: &str) -> Value
where
    Client: CryptInit + ClientLayer<CF, CB>,
    Relay: CryptInit + RelayLayer<RF, RB>,
    CF: OutboundClientLayer,
    CB: InboundClientLayer,
    RF: OutboundRelayLayer,
    RB: InboundRelayLayer,
{
    let material = input(name, KEY_MATERIAL_LEN);
    let keys = &material[..Client::seed_len()];
    let (mut client, _, _) = Client::initialize(keys).unwrap().split_client_layer();
    let (_, mut relay, _) = Relay::initialize(keys).unwrap().split_relay_layer();
    let forward = direction(|originates, command, cell| {
        if originates {
            return Some(client.originate_for(command.into(), cell));
        }
        client.encrypt_outbound(command.into(), cell);
        None
    });
    let backward = direction(|originates, command, cell| {
        if originates {
            return Some(relay.originate(command.into(), cell));
        }
        relay.encrypt_inbound(command.into(), cell);
        None
    });
    json!({ "cipher": name, "key_material": hex(&material), "forward": forward, "backward": backward })
}

fn cgo_ciphers() -> Vec<Value> {
    type Pair<Left, Stream> = cgo::CryptStatePair<Left, Stream>;
    vec![
        cipher::<Pair<Aes128Dec, Aes128Enc>, Pair<Aes128Enc, Aes128Enc>, _, _, _, _>("cgo-128"),
        cipher::<Pair<Aes256Dec, Aes256Enc>, Pair<Aes256Enc, Aes256Enc>, _, _, _, _>("cgo-256"),
    ]
}

fn tor1_ciphers() -> Vec<Value> {
    type WithRelay = tor1::CryptStatePair<Aes128Ctr, Sha1>;
    type WithService = tor1::CryptStatePair<Aes256Ctr, Sha3_256>;
    vec![
        cipher::<WithRelay, WithRelay, _, _, _, _>("tor1"),
        cipher::<WithService, WithService, _, _, _, _>("tor1-onion"),
    ]
}

/// One of the few seeds of which HashX makes no function. Our quicker generator only finds it; the
/// verdict that is recorded is Arti's.
fn refused_seed() -> Vec<u8> {
    let mut seeds = (0..).map(|number: u32| format!("refused {number}").into_bytes());
    seeds.find(|seed| tearless_equix::HashX::new(seed).is_err()).unwrap()
}

fn hashes(seed: &[u8]) -> Value {
    let hashes = hashx::HashX::new(seed).ok().map(|function| {
        let hash = |input: u64| (input.to_string(), hex(&function.hash_to_bytes(input)).into());
        Map::from_iter([0, 1, 65_535, 1 << 32, u64::MAX].map(hash))
    });
    json!({ "seed": hex(seed), "hashes": hashes })
}

fn solve(challenge: &[u8]) -> Vec<[u8; 16]> {
    let solutions = equix::solve(challenge).unwrap_or_default();
    let mut solutions: Vec<_> = solutions.iter().map(equix::Solution::to_bytes).collect();
    solutions.sort_unstable();
    solutions
}

fn verdict(challenge: &[u8], solution: [u8; 16]) -> Value {
    let verdict = match equix::verify_bytes(challenge, &solution) {
        Ok(()) => "valid",
        Err(equix::Error::Order) => "order",
        Err(equix::Error::Hash(_)) => "challenge",
        Err(equix::Error::HashSum) => "sum",
        Err(other) => panic!("unknown verdict {other}"),
    };
    json!({ "challenge": hex(challenge), "solution": hex(&solution), "verdict": verdict })
}

/// Two good solutions of `challenge`, and a bad one for each check that a verifier makes.
fn verdicts(challenge: &[u8], refused: &[u8]) -> Vec<Value> {
    let [first, second, ..] = solve(challenge)[..] else { panic!("fewer than two solutions") };
    let mut candidates = vec![first, second];
    // The two halves of a node change places, at each level of the tree.
    for half_len in [2, 4, 8] {
        let mut swapped = first;
        swapped[..2 * half_len].rotate_left(half_len);
        candidates.push(swapped);
    }
    let mut flipped = first;
    flipped[0] ^= 1;
    candidates.push(flipped);
    // Pairs, and then halves, of both solutions pass the lower sums and fail a higher one.
    for len in [4, 8] {
        for (mut mixed, other) in [(first, second), (second, first)] {
            mixed[..len].copy_from_slice(&other[..len]);
            candidates.push(mixed);
        }
    }
    let verdicts = candidates.into_iter().map(|solution| verdict(challenge, solution));
    verdicts.chain([verdict(b"another challenge", first), verdict(refused, first)]).collect()
}

/// The first nonce with exactly one solution that meets `effort`, or that falls short of it, by
/// <https://spec.torproject.org/hspow-spec/v1-equix.html>.
fn proof_of_work(effort: u32, meets_effort: bool) -> Value {
    let blinded_id = input("blinded id", 32);
    let seed = input("seed", 32);
    let effort_bytes = effort.to_be_bytes();
    let attempt = |nonce: u128| {
        let nonce = nonce.to_le_bytes();
        let challenge =
            [b"Tor hs intro v1\0", &blinded_id[..], &seed, &nonce, &effort_bytes].concat();
        let mut solutions = solve(&challenge);
        solutions.retain(|solution| {
            let hashed = [&challenge[..], solution].concat();
            let hash = blake2b_simd::Params::new().hash_length(4).hash(&hashed);
            let draw = u32::from_be_bytes(hash.as_bytes().try_into().unwrap());
            (u64::from(draw) * u64::from(effort) <= u32::MAX.into()) == meets_effort
        });
        (solutions.len() == 1).then(|| (nonce, solutions[0]))
    };
    let (nonce, solution) = (0x0123_4567_89ab_cdef << 32..).find_map(attempt).unwrap();
    json!({
        "blinded_id": hex(&blinded_id),
        "seed": hex(&seed),
        "effort": effort,
        "nonce": hex(&nonce),
        "solution": hex(&solution),
        "meets_effort": meets_effort,
        "extension": hex(&[&[1][..], &nonce, &effort_bytes, &seed[..4], &solution].concat()),
    })
}

#[test]
fn the_answers_for_cgo_are_artis() {
    assert_file_holds("cgo/tests/known_answers.json", json!({ "ciphers": cgo_ciphers() }));
}

#[test]
fn the_answers_for_equix_are_artis() {
    let refused = refused_seed();
    // The lengths are those of no block, a short one, an onion service's, and two blocks of BLAKE2b.
    let mut seeds = [0, 4, 100, 100, 129]
        .iter()
        .zip('a'..)
        .map(|(&len, name)| input(&format!("challenge {name}"), len))
        .collect::<Vec<_>>();
    let solvable_twice = seeds.iter().find(|seed| solve(seed).len() >= 2).unwrap();
    let verdicts = verdicts(solvable_twice, &refused);
    seeds.push(refused);
    let solutions = seeds.iter().map(|challenge| {
        let solutions: Vec<_> = solve(challenge).iter().map(|solution| hex(solution)).collect();
        json!({ "challenge": hex(challenge), "solutions": solutions })
    });
    let answers = json!({
        "hashx": Vec::from_iter(seeds.iter().map(|seed| hashes(seed))),
        "solutions": Vec::from_iter(solutions),
        "verdicts": verdicts,
    });
    assert_file_holds("equix/tests/known_answers.json", answers);
}

#[test]
fn the_answers_for_proto_are_artis() {
    let proofs = [proof_of_work(1, true), proof_of_work(20, true), proof_of_work(20, false)];
    let ciphers = [tor1_ciphers(), cgo_ciphers()].concat();
    let answers = json!({ "ciphers": ciphers, "proofs_of_work": proofs });
    assert_file_holds("proto/tests/proto/known_answers.json", answers);
}
