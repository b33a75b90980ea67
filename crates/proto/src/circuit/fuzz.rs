//! Fuzzing harnesses for a client's, a service's and a relay's part in a circuit. The input sets
//! the network's parameters and the hop, and is then a script for a peer who holds its keys.

mod peer;
mod scene;

use std::sync::Arc;

use tearless_fuzz::{Harness, Input, chunk};

use super::{Circuit, RelayHop};
use crate::cipher::{KEY_MATERIAL_LEN, Side, Suite};
use crate::flow::FlowParams;
use crate::fuzz::fixtures::{KEM_KEY, TARGETS, rng};
use crate::handshake::{Agreement, Exchange, Handshake, Upgrade};
use crate::relay::Command;
use crate::{KemSecret, Violation};
use peer::Peer;
use scene::{COMMANDS, End, Scene, Step};

#[rustfmt::skip]
const PARAMETERS: [&str; 28] = [
    "cc_xoff_client", "cc_xoff_exit", "cc_xon_rate", "cc_sendme_inc", "circwindow",
    "cc_vegas_alpha_onion", "cc_vegas_beta_onion", "cc_vegas_gamma_onion", "cc_vegas_delta_onion",
    "cc_sscap_onion", "cc_vegas_gamma_exit", "cc_vegas_delta_exit", "cc_sscap_exit", "cc_ss_max",
    "cc_cwnd_inc_pct_ss", "cc_cwnd_init", "cc_cwnd_min", "cc_cwnd_max", "cc_cwnd_inc",
    "cc_cwnd_inc_rate", "cc_cwnd_full_gap", "cc_cwnd_full_minpct", "cc_cwnd_full_per_cwnd",
    "cc_ewma_cwnd_pct", "cc_ewma_max", "cc_ewma_ss", "cc_rtt_reset_pct", "cc_vegas_alpha_exit",
];

pub(crate) const CLIENT: Harness =
    Harness { check: |input| _ = play(Role::Client, input), seeds: || seeds(Role::Client) };
pub(crate) const SERVICE: Harness =
    Harness { check: |input| _ = play(Role::Service, input), seeds: || seeds(Role::Service) };
pub(crate) const RELAY: Harness =
    Harness { check: |input| _ = play(Role::Relay, input), seeds: || seeds(Role::Relay) };

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Service,
    Relay,
}

/// `key` is the relay's onion key, or that of the service's descriptor.
fn upgrade(role: Role, side: Side, key: Option<Arc<KemSecret>>) -> Upgrade {
    match (role, side) {
        (Role::Relay, Side::Initiator) => Upgrade::Initiate(key.map(|key| key.public().clone())),
        (Role::Relay, Side::Responder) => Upgrade::Respond(key),
        (_, Side::Initiator) => {
            Upgrade::Visit(key.map(|key| Exchange::encapsulate(key.public()).unwrap().into()))
        }
        (_, Side::Responder) => Upgrade::Host(key),
    }
}

fn play(role: Role, mut input: Input<'_>) -> Result<(), Violation> {
    let count = input.u8() % 8;
    let pairs = (0..count).map(|_| (input.pick(&PARAMETERS), i32::from_be_bytes(input.array())));
    let params = Arc::new(FlowParams::new(&pairs.collect()));
    let hops = input.u8() % 3;
    let kind = input.u8() % 5;
    let increment = input.u8().max(1);

    let agreement = |number: u8, kind: u8, side| Agreement {
        handshake: if role == Role::Relay { Handshake::NtorV3 } else { Handshake::HsNtor },
        suite: match kind {
            0 | 1 if role == Role::Relay || number > 0 => Suite::Tor1,
            0 | 1 => Suite::Tor1Onion,
            _ => Suite::Cgo,
        },
        sendme_increment: (kind > 0).then_some(increment),
        material: std::array::from_fn::<_, KEY_MATERIAL_LEN, _>(|at| at as u8 ^ number).into(),
        upgrade: (kind > 2).then(|| upgrade(role, side, (kind == 4).then(|| KEM_KEY.clone()))),
    };
    let mut peer = Peer::new();
    if role == Role::Relay {
        let mut hop = RelayHop::new(&agreement(0, kind, Side::Responder), params.clone());
        peer.add_hop(&agreement(0, kind, Side::Initiator), Side::Initiator);
        hop.greeting(&mut rng()).into_iter().for_each(|cell| peer.hear(cell));
        return Scene::new(End::Relay(hop.into()), peer, params).play(input);
    }
    let mut circuit = Circuit::new(params.clone());
    // The last hop has the number 0. Only a client can start with none.
    for number in (0..if role == Role::Service { hops.max(1) } else { hops }).rev() {
        let kind = if number > 0 { kind % 3 } else { kind };
        let mut sides = [Side::Initiator; 2];
        sides[usize::from(role == Role::Client || number > 0)] = Side::Responder;
        circuit.add_hop(&agreement(number, kind, sides[0]), sides[0]);
        peer.add_hop(&agreement(number, kind, sides[1]), sides[1]);
    }
    Scene::new(End::Origin(circuit.into()), peer, params).play(input)
}

fn say(command: Command, stream: u8, repeats: u8, body: &[u8]) -> Vec<u8> {
    let index = COMMANDS.iter().position(|&known| known == command).unwrap() as u8;
    let flags =
        if command == Command::Extend2 { 1 } else { 4 * u8::from(command == Command::Data) };
    [&[Step::Say as u8, stream, index, repeats, flags, body.len() as u8], body].concat()
}

/// Honest conversations over each kind of hop.
fn seeds(role: Role) -> Vec<Vec<u8>> {
    use Step::*;
    let step = |step: Step, arguments: &[u8]| [&[step as u8], arguments].concat();
    let listen = step(Listen, &[255]);
    let upgrade = step(Upgrade, &[11]);
    let settle = [&listen[..], &upgrade, &listen].concat();
    let opening = match role {
        Role::Client => [step(Open, &[3, 2]), settle.clone(), say(Command::Connected, 1, 0, &[])],
        Role::Service => [
            [upgrade.clone(), say(Command::Begin, 1, 0, b":80\0")].concat(),
            step(Accept, &[1, 0]),
            [&settle[..], &upgrade].concat(),
        ],
        Role::Relay => [say(Command::BeginDir, 1, 0, &[]), step(Accept, &[1, 0]), step(Pass, &[9])],
    };
    let conversation = |kind: u8| {
        let signals = match kind {
            0 => say(Command::Sendme, 1, 0, &[]),
            _ => {
                [say(Command::Xoff, 1, 0, &[0]), say(Command::Xon, 1, 0, &[0, 0, 0, 0, 1])].concat()
            }
        };
        let script = [
            // Signals come after two cells.
            vec![1, 0, 0, 0, 0, 2, 2, kind, 31],
            settle.clone(),
            opening.concat(),
            say(Command::Data, 1, 60, &[]),
            step(Read, &[1, 255]),
            step(Transfer, &[&[1], &chunk([15, 16, 30])[..]].concat()),
            signals,
            step(Write, &[1, 40]),
            step(Finish, &[1, 6]),
            listen.clone(),
            step(Release, &[1, 6]),
            say(Command::End, 1, 0, &[6]),
            step(Wait, &[200]),
        ];
        script.concat()
    };
    let mut seeds: Vec<_> = (0..5).map(conversation).collect();
    let mut add =
        |hops, script: &[&[u8]]| seeds.push([&[0, hops, 2, 31], &script.concat()[..]].concat());
    match role {
        Role::Client => {
            let answer = [&listen[..], &step(Answer, &[0]), &settle].concat();
            for (kind, offer) in TARGETS.into_iter().zip([0, 1, 3, 7].into_iter().cycle()) {
                let steps =
                    [step(Extend, &[kind]), step(Extend, &[kind | 1]), step(Introduce, &[offer])];
                add(0, &[&steps.join(&answer[..]), &answer, &opening.concat()]);
            }
            add(1, &[&step(Open, &[2, 2]), &say(Command::Resolved, 1, 0, &[0xf1, 0, 0, 0, 0, 0])]);
            let ask = step(Poll, &[71]);
            let wait = step(Wait, &[60]);
            let requests = [ask, wait, listen.clone()].concat().repeat(5);
            add(1, &[&requests, &step(Acknowledge, &[1]), &say(Command::Token2, 0, 3, &[1])]);
        }
        Role::Service => {
            let established = say(Command::IntroEstablished, 0, 0, &[]);
            add(1, &[&step(Request, &[9, 0]), &established, &say(Command::Introduce2, 0, 3, &[1])]);
        }
        Role::Relay => {
            add(1, &[&say(Command::Extend2, 0, 0, &[1]), &say(Command::Drop, 0, 0, &[])]);
            add(1, &[&say(Command::Begin, 1, 0, b"192.0.2.1:25\0"), &listen]);
        }
    }
    seeds
}

/// Otherwise the search would start from scripts that end early.
#[test]
fn the_seeds_are_honest() {
    for role in [Role::Client, Role::Service, Role::Relay] {
        for (index, seed) in seeds(role).iter().enumerate() {
            assert_eq!(play(role, Input(seed)), Ok(()), "seed {index} of role {}", role as u8);
        }
    }
}
