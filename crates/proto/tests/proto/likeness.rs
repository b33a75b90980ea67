//! What relays see of our circuits is what they see of tor's: RELAY_EARLY, link specifiers,
//! padding.

use std::collections::BTreeSet;
use std::time::Instant;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tearless_proto::cell::{Cell, LinkCommand};
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::circuit::{MiddlePadding, PaddingMachine, UsageError};
use tearless_proto::flow::FlowParams;
use tearless_proto::handshake::{OnionKeys, answer_create};
use tearless_proto::relay::Command::{self, *};
use tearless_proto::{Capabilities, LinkSpecifiers, Target, Violation, X25519Secret};

use crate::peers::{Puppet, agreement, rng, specifiers};

const MIDDLE: usize = 1;

fn relay(specifiers: LinkSpecifiers) -> (Target, X25519Secret) {
    let key = X25519Secret::from_bytes(&[1; 32]);
    let capabilities = Capabilities { post_quantum: false, ..Capabilities::ALL };
    (Target { specifiers, onion_key: Some(*key.public()), kem_key: None, capabilities }, key)
}

#[test]
fn the_first_seven_or_eight_cells_beyond_the_first_hop_are_early_even_end_to_end() {
    let counts = (0..32).map(|seed| {
        let mut puppet = Puppet::without_hops();
        let (guard, key) = relay(specifiers(1));
        let create = puppet.circuit.create(&guard, &mut rng(seed)).unwrap();
        let keys = OnionKeys { ntor: &[key], kem: &[] };
        let (first, mut created): (_, Cell) =
            answer_create(&create, guard.identity(), keys, &FlowParams::default(), &mut rng(1))
                .unwrap();
        assert_eq!(create.command, LinkCommand::CREATE2);
        puppet.circuit.receive(&mut created, puppet.now).unwrap();
        puppet.play_hop(first.suite, Side::Responder, &first.material);
        puppet.circuit.send(Drop, Vec::new()).unwrap();
        assert!(!puppet.listen()[0].is_early, "the first hop knows where it stands");

        // Both layers are CGO, which authenticates the command that each of them sees.
        let service = agreement(Suite::Cgo, Some(31), 2);
        puppet.circuit.add_hop(&service, Side::Initiator);
        puppet.play_hop(Suite::Cgo, Side::Responder, &service.material);
        (0..20).for_each(|_| puppet.circuit.send(Drop, Vec::new()).unwrap());
        let early: Vec<_> = puppet.listen().iter().map(|heard| heard.is_early).collect();
        assert!(early.len() == 20 && early.iter().rev().is_sorted());
        early.iter().filter(|&&is_early| is_early).count()
    });
    assert_eq!(counts.collect::<BTreeSet<_>>(), [7, 8].into());
}

#[test]
fn extend2_names_ipv4_and_both_keys_in_tors_order_whatever_a_peer_wrote() {
    let ipv4 = [0, 6, 192, 0, 2, 1, 1, 187];
    let ipv6 = [&[1, 18][..], &[6; 16], &[1, 187]].concat();
    let rsa = [&[2, 20][..], &[1; 20]].concat();
    let ed25519 = [&[3, 32][..], &[1; 32]].concat();
    let extend = |entries: &[&[u8]]| {
        let list = [&[entries.len() as u8][..], &entries.concat()].concat();
        let (target, _) = relay(LinkSpecifiers::parse(&list).unwrap());
        let mut puppet = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
        puppet.circuit.extend(&target, &mut rng(1)).map(|()| puppet.listen().remove(0).body)
    };
    let expected = [&[3][..], &ipv4, &rsa, &ed25519, &[0, 3]].concat();
    assert!(extend(&[&ipv4, &rsa, &ed25519, &ipv6]).unwrap().starts_with(&expected));
    assert!(extend(&[&ed25519, &[9, 1, 0], &ipv6, &rsa, &ipv4]).unwrap().starts_with(&expected));
    assert_eq!(extend(&[&rsa, &ed25519, &ipv6]), Err(UsageError::NoIpv4Address));
}

/// A circuit of four hops whose user has made the request that `machine` belongs to.
fn asking(machine: PaddingMachine) -> Puppet {
    let mut puppet = Puppet::new(&[Suite::Cgo; 4], Some(31), Side::Initiator);
    puppet.circuit.pad_with(machine);
    let (request, reply) = match machine {
        PaddingMachine::Introduction => (Introduce1, IntroduceAck),
        PaddingMachine::Rendezvous => (EstablishRendezvous, RendezvousEstablished),
    };
    puppet.circuit.request(request, Vec::new(), reply).unwrap();
    puppet
}

fn started(machine: PaddingMachine) -> Puppet {
    let mut puppet = asking(machine);
    if machine == PaddingMachine::Rendezvous {
        puppet.say(RendezvousEstablished, 0, &[]).unwrap();
    }
    puppet
}

fn say_from(
    puppet: &mut Puppet,
    hop: usize,
    (command, body): &(Command, Vec<u8>),
) -> Result<(), Violation> {
    let mut cell = puppet.seal(hop, *command, 0, body);
    puppet.circuit.receive(&mut cell, puppet.now)
}

fn answer(command: u8, response: u8, machine: u8) -> (Command, Vec<u8>) {
    (PaddingNegotiated, vec![0, command, response, machine, 0, 0, 0, 1])
}

#[test]
fn each_machine_is_asked_for_where_tor_asks_for_it() {
    let heard = |puppet: &mut Puppet| -> Vec<_> {
        puppet.listen().into_iter().map(|it| (it.hop, it.command, it.body)).collect()
    };
    let start = |machine| (MIDDLE, PaddingNegotiate, vec![0, 2, machine, 0, 0, 0, 0, 1]);
    let mut introduction = asking(PaddingMachine::Introduction);
    assert_eq!(heard(&mut introduction), [(3, Introduce1, Vec::new()), start(0)]);

    let mut rendezvous = asking(PaddingMachine::Rendezvous);
    assert_eq!(rendezvous.commands(), [EstablishRendezvous]);
    rendezvous.say(RendezvousEstablished, 0, &[]).unwrap();
    assert_eq!(heard(&mut rendezvous), [start(1), (MIDDLE, Drop, Vec::new())]);
}

#[test]
fn a_middle_can_send_what_its_machine_sends_and_not_one_cell_more() {
    use PaddingMachine::{Introduction, Rendezvous};
    let drop = || (Drop, Vec::new());
    let burst = |drops| [vec![answer(2, 1, 0)], vec![drop(); drops]].concat();
    // In each script, only the last message is wrong.
    let scripts = [
        (Introduction, burst(11)),
        (Introduction, [burst(7), vec![answer(1, 1, 0), drop()]].concat()),
        (Introduction, [burst(9), vec![answer(1, 1, 0), answer(1, 1, 0)]].concat()),
        (Introduction, vec![answer(2, 1, 0), answer(2, 1, 0)]),
        (Introduction, vec![answer(2, 2, 0), drop()]),
        (Introduction, vec![answer(2, 1, 1)]),
        (Introduction, vec![answer(1, 1, 0)]),
        (Introduction, vec![answer(2, 1, 0), (IntroduceAck, Vec::new())]),
        (Rendezvous, vec![answer(2, 1, 1), drop(), drop()]),
        (Rendezvous, vec![drop(), answer(2, 1, 1), answer(1, 1, 1)]),
    ];
    for (machine, script) in scripts {
        let mut puppet = started(machine);
        let (wrong, honest) = script.split_last().unwrap();
        honest.iter().for_each(|message| say_from(&mut puppet, MIDDLE, message).unwrap());
        assert_eq!(say_from(&mut puppet, MIDDLE, wrong), Err(Violation::Unsolicited(wrong.0)));
    }
    let unsolicited = Err(Violation::Unsolicited(Drop));
    for hop in [2, 3] {
        assert_eq!(say_from(&mut started(Introduction), hop, &drop()), unsolicited);
    }
    assert_eq!(say_from(&mut asking(Rendezvous), MIDDLE, &drop()), unsolicited);
}

#[test]
fn a_guard_cannot_tell_us_from_tor_by_sending_a_drop() {
    let mut puppet = Puppet::new(&[Suite::Cgo; 3], Some(31), Side::Initiator);
    (0..100).for_each(|_| say_from(&mut puppet, 0, &(Drop, Vec::new())).unwrap());
    assert!(puppet.listen().is_empty() && !puppet.circuit.has_events());
    let other = say_from(&mut puppet, 0, &answer(2, 1, 0));
    assert_eq!(other, Err(Violation::Unsolicited(PaddingNegotiated)));
}

#[test]
fn a_drop_on_a_circuit_of_one_hop_is_ignored_too() {
    let (guard, key) = relay(specifiers(1));
    // A directory circuit begins with CREATE_FAST if we lack the guard's onion key.
    for onion_key in [guard.onion_key, None] {
        let guard = Target { onion_key, ..guard.clone() };
        let mut puppet = Puppet::without_hops();
        let create = puppet.circuit.create(&guard, &mut rng(1)).unwrap();
        let keys = OnionKeys { ntor: std::slice::from_ref(&key), kem: &[] };
        let (hop, mut created): (_, Cell) =
            answer_create(&create, guard.identity(), keys, &FlowParams::default(), &mut rng(2))
                .unwrap();
        puppet.circuit.receive(&mut created, puppet.now).unwrap();
        puppet.play_hop(hop.suite, Side::Responder, &hop.material);
        assert!(puppet.circuit.poll_event().is_some());

        (0..100).for_each(|_| say_from(&mut puppet, 0, &(Drop, Vec::new())).unwrap());
        assert!(puppet.listen().is_empty() && !puppet.circuit.has_events());
        let other = say_from(&mut puppet, 0, &answer(2, 1, 0));
        assert_eq!(other, Err(Violation::Unsolicited(PaddingNegotiated)));
    }
}

#[test]
fn a_refusal_stops_the_padding_and_the_next_introduction_starts_it_again() {
    let heard = |puppet: &mut Puppet| -> Vec<_> {
        puppet.listen().into_iter().map(|it| (it.command, it.body)).collect()
    };
    let request = |verb, counter| (PaddingNegotiate, vec![0, verb, 0, 0, 0, 0, 0, counter]);
    for has_stopped_by_itself in [false, true] {
        let mut puppet = asking(PaddingMachine::Introduction);
        puppet.listen();
        say_from(&mut puppet, MIDDLE, &answer(2, 1, 0)).unwrap();
        if has_stopped_by_itself {
            say_from(&mut puppet, MIDDLE, &answer(1, 1, 0)).unwrap();
        }
        puppet.say(IntroduceAck, 0, &[0, 1, 0]).unwrap();
        assert_eq!(puppet.circuit.padding_outlasted_acknowledgement(), Some(false));
        if !has_stopped_by_itself {
            assert_eq!(heard(&mut puppet), [request(1, 1)]);
            say_from(&mut puppet, MIDDLE, &answer(1, 1, 0)).unwrap();
        }

        puppet.circuit.pad_with(PaddingMachine::Introduction);
        puppet.circuit.request(Introduce1, Vec::new(), IntroduceAck).unwrap();
        assert_eq!(heard(&mut puppet), [(Introduce1, Vec::new()), request(2, 2)]);
        assert_eq!(puppet.circuit.padding_outlasted_acknowledgement(), None);
        let of_the_first = say_from(&mut puppet, MIDDLE, &answer(2, 1, 0));
        assert_eq!(of_the_first, Err(Violation::Unsolicited(PaddingNegotiated)));
    }
}

#[test]
fn our_relay_runs_both_machines_to_our_clients_satisfaction() {
    for (machine, expected) in
        [(PaddingMachine::Introduction, vec![9, 10, 11]), (PaddingMachine::Rendezvous, vec![2])]
    {
        let lengths = (0..32).map(|seed| {
            let mut puppet = started(machine);
            let mut middle = MiddlePadding::default();
            let request = puppet.listen().remove(1).body;
            let rng = &mut rng(seed);
            let reply = middle.negotiate(&request, puppet.now, rng).unwrap().unwrap();
            let mut sent = vec![(PaddingNegotiated, reply)];
            while let Some(due) = middle.poll_timeout() {
                sent.extend(std::iter::from_fn(|| middle.poll_transmit(due, rng)));
            }
            sent.iter().for_each(|message| say_from(&mut puppet, MIDDLE, message).unwrap());
            sent.len()
        });
        assert_eq!(Vec::from_iter(lengths.collect::<BTreeSet<_>>()), expected);
    }
}

#[test]
fn our_relay_stops_when_asked_and_cannot_be_made_to_pad_without_end() {
    let mut middle = MiddlePadding::default();
    let mut ask = |command, machine| {
        let request = [0, command, machine, 0, 0, 0, 0, 1];
        let reply = middle.negotiate(&request, Instant::now(), &mut rng(1));
        (reply, middle.poll_timeout().is_some())
    };
    assert_eq!(ask(2, 7), (Ok(Some(answer(2, 2, 7).1)), false));
    assert_eq!(ask(2, 0), (Ok(Some(answer(2, 1, 0).1)), true));
    assert_eq!(ask(1, 1), (Ok(None), true));
    assert_eq!(ask(1, 0), (Ok(Some(answer(1, 1, 0).1)), false));
    assert_eq!(ask(3, 0).0, Err(Violation::Malformed("PADDING_NEGOTIATE")));
    assert_eq!((0..100).take_while(|_| ask(2, 0).0.is_ok()).count(), 6);
}

/// The body of a padding message in which each field is sometimes wrong, and which sometimes has
/// the wrong length. `third` and `fourth` are the usual values of the bytes after the command.
fn nearly_right(third: Vec<u8>, fourth: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let field = |usual: Vec<u8>| prop_oneof![12 => select(usual), 1 => any::<u8>()];
    let fields =
        [vec![0], vec![1, 2], third, fourth, vec![0], vec![0], vec![0], vec![1]].map(field);
    (fields, prop_oneof![8 => Just(8_usize), 1 => 0..12_usize]).prop_map(|(fields, length)| {
        let mut body = fields.to_vec();
        body.resize(length, 0);
        body
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_relay_answers_only_a_well_formed_padding_request_and_echoes_its_machine_and_counter(
        request in nearly_right(vec![0, 1], vec![0, 1]),
    ) {
        let mut middle = MiddlePadding::default();
        let reply = middle.negotiate(&request, Instant::now(), &mut rng(1));
        let expected = match request[..] {
            [0, 2, machine, 0 | 1, a, b, c, d, ..] => {
                let response = if machine <= 1 { 1 } else { 2 };
                Ok(Some(vec![0, 2, response, machine, a, b, c, d]))
            }
            [0, 1, _, 0 | 1, _, _, _, _, ..] => Ok(None),
            _ => Err(Violation::Malformed("PADDING_NEGOTIATE")),
        };
        let has_started = matches!(&expected, Ok(Some(reply)) if reply[2] == 1);
        prop_assert_eq!(middle.poll_timeout().is_some(), has_started);
        prop_assert_eq!(reply, expected);
    }

    #[test]
    fn a_client_takes_only_the_two_answers_to_its_own_padding_request(
        machine in select(vec![PaddingMachine::Introduction, PaddingMachine::Rendezvous]),
        body in nearly_right(vec![1, 2], vec![0, 1]),
    ) {
        let message = (PaddingNegotiated, body);
        let is_an_answer = [1, 2].map(|response| answer(2, response, machine as u8)).contains(&message);
        prop_assert_eq!(say_from(&mut started(machine), MIDDLE, &message).is_ok(), is_an_answer);
    }

    #[test]
    fn whatever_a_middle_sends_a_client_takes_no_more_padding_than_its_machine_has(
        is_introduction: bool,
        choices in vec(prop_oneof![10 => Just(0_usize), 3 => 1..4_usize], 0..24),
    ) {
        let (machine, most_drops, most_answers) = match is_introduction {
            true => (PaddingMachine::Introduction, 10, 2),
            false => (PaddingMachine::Rendezvous, 1, 1),
        };
        let number = machine as u8;
        let messages = [(Drop, Vec::new()), answer(2, 1, number), answer(2, 2, number), answer(1, 1, number)];
        let mut puppet = started(machine);
        let (drops, answers): (Vec<usize>, Vec<usize>) = choices
            .into_iter()
            .take_while(|&choice| say_from(&mut puppet, MIDDLE, &messages[choice]).is_ok())
            .partition(|&choice| choice == 0);
        prop_assert!(drops.len() <= most_drops && answers.len() <= most_answers);
    }
}
