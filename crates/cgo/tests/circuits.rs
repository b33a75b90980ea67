//! Whole circuits through the public API, on every code path and at both key sizes.

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};
use tearless_cgo::{
    CELL_LEN, ClientBackward, ClientForward, CodePath, KeySize, RelayBackward, RelayForward, Tag,
};

const RELAY: u8 = 3;
const RELAY_EARLY: u8 = 9;
const HOPS: usize = 3;
const SIZES: [KeySize; 2] = [KeySize::Aes128, KeySize::Aes256];

type Cell = [u8; CELL_LEN];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Forward,
    Backward,
}

struct Hop {
    client_forward: ClientForward,
    client_backward: ClientBackward,
    relay_forward: RelayForward,
    relay_backward: RelayBackward,
}

struct Circuit(Vec<Hop>);

/// What became of one message.
#[derive(Debug, PartialEq)]
struct Delivery {
    sent_tag: Tag,
    recognised: Option<(usize, Tag)>,
    cell: Cell,
}

impl Circuit {
    fn new(client: CodePath, relay: CodePath, size: KeySize) -> Self {
        let mut rng = StdRng::seed_from_u64(1);
        let hop = |_| {
            let mut material = vec![0; 2 * size.state_len()];
            rng.fill_bytes(&mut material);
            let (forward, backward) = material.split_at(size.state_len());
            let cut = "each state was cut to length";
            Hop {
                client_forward: ClientForward::with_path(client, size, forward).expect(cut),
                client_backward: ClientBackward::with_path(client, size, backward).expect(cut),
                relay_forward: RelayForward::with_path(relay, size, forward).expect(cut),
                relay_backward: RelayBackward::with_path(relay, size, backward).expect(cut),
            }
        };
        Self((0..HOPS).map(hop).collect())
    }

    /// Carries a message between the client and hop `end`. `wire` sees it on each link, with its
    /// command; link `i` is the one on the client's side of hop `i`.
    fn carry(
        &mut self,
        way: Way,
        end: usize,
        mut cell: Cell,
        mut wire: impl FnMut(usize, &mut u8, &mut Cell),
    ) -> Delivery {
        let mut command = RELAY;
        let (nearer, rest) = self.0.split_at_mut(end);
        let sent_tag;
        let recognised;
        match way {
            Way::Forward => {
                sent_tag = rest[0].client_forward.originate(RELAY, &mut cell);
                for hop in nearer.iter_mut().rev() {
                    hop.client_forward.pass(RELAY, &mut cell);
                }
                recognised = self.0.iter_mut().enumerate().find_map(|(i, hop)| {
                    wire(i, &mut command, &mut cell);
                    Some((i, hop.relay_forward.receive(command, &mut cell)?))
                });
            }
            Way::Backward => {
                sent_tag = rest[0].relay_backward.originate(RELAY, &mut cell);
                wire(end, &mut command, &mut cell);
                for (i, hop) in nearer.iter_mut().enumerate().rev() {
                    hop.relay_backward.pass(command, &mut cell);
                    wire(i, &mut command, &mut cell);
                }
                recognised = self.0.iter_mut().enumerate().find_map(|(i, hop)| {
                    Some((i, hop.client_backward.receive(command, &mut cell)?))
                });
            }
        }
        Delivery { sent_tag, recognised, cell }
    }

    fn assert_delivers(&mut self, way: Way, end: usize, message: Cell) {
        let delivery = self.carry(way, end, message, |_, _, _| {});
        assert_eq!(delivery.recognised, Some((end, delivery.sent_tag)));
        assert_eq!(delivery.cell[16..], message[16..]);
    }
}

fn message(rng: &mut StdRng) -> Cell {
    let mut cell = [0; CELL_LEN];
    rng.fill_bytes(&mut cell);
    cell
}

fn way(rng: &mut StdRng) -> Way {
    if rng.random() { Way::Forward } else { Way::Backward }
}

/// Unrelated cells agree in about two bytes.
fn assert_garbled(delivery: &Delivery, message: &Cell) {
    assert_eq!(delivery.recognised, None);
    let intact = delivery.cell.iter().zip(message).filter(|(a, b)| a == b).count();
    assert!(intact < 16, "{intact} bytes of the message survived");
}

/// Lets `attack` at one cell on the two links around the honest middle hop.
fn assert_garbles_from_then_on(attack: impl Fn(&mut u8, &mut Cell)) {
    let mut rng = StdRng::seed_from_u64(2);
    for (path, size) in CodePath::available().flat_map(|path| SIZES.map(|size| (path, size))) {
        for (way, other_way) in [(Way::Forward, Way::Backward), (Way::Backward, Way::Forward)] {
            let mut circuit = Circuit::new(path, path, size);
            circuit.assert_delivers(way, 2, message(&mut rng));

            let attacked = message(&mut rng);
            let delivery = circuit.carry(way, 2, attacked, |link, command, cell| {
                if link > 0 {
                    attack(command, cell);
                }
            });
            assert_garbled(&delivery, &attacked);

            for _ in 0..5 {
                let later = message(&mut rng);
                assert_garbled(&circuit.carry(way, 2, later, |_, _, _| {}), &later);
            }
            circuit.assert_delivers(other_way, 2, message(&mut rng));
        }
    }
}

#[test]
fn any_hop_exchanges_messages_with_the_client_across_code_paths() {
    let mut rng = StdRng::seed_from_u64(3);
    for client in CodePath::available() {
        for (relay, size) in CodePath::available().flat_map(|path| SIZES.map(|size| (path, size))) {
            let mut circuit = Circuit::new(client, relay, size);
            for _ in 0..300 {
                circuit.assert_delivers(
                    way(&mut rng),
                    rng.random_range(0..HOPS),
                    message(&mut rng),
                );
            }
        }
    }
}

#[test]
fn every_code_path_puts_the_same_bytes_on_the_wire() {
    let transcript = |path, size| {
        let mut rng = StdRng::seed_from_u64(4);
        let mut circuit = Circuit::new(path, path, size);
        let mut wire = Vec::new();
        for _ in 0..1000 {
            let way = way(&mut rng);
            let end = rng.random_range(0..HOPS);
            circuit.carry(way, end, message(&mut rng), |_, _, cell| wire.push(*cell));
        }
        wire
    };
    let portable = CodePath::available().last().unwrap();
    assert_eq!(portable.name(), "portable");
    for size in SIZES {
        let expected = transcript(portable, size);
        for path in CodePath::available() {
            assert!(transcript(path, size) == expected, "{} differs with {size:?}", path.name());
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_cpu_with_aes_ni_is_offered_that_path() {
    let capable = is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq");
    assert_eq!(CodePath::available().any(|path| path.name() == "aes-ni"), capable);
}

#[test]
#[cfg(target_arch = "aarch64")]
fn a_cpu_with_the_armv8_instructions_gets_that_path() {
    use std::arch::is_aarch64_feature_detected;
    let capable = is_aarch64_feature_detected!("aes") && is_aarch64_feature_detected!("pmull");
    let first = CodePath::available().next().unwrap();
    assert_eq!(first.name(), if capable { "armv8-aes" } else { "portable" });
}

#[test]
fn a_bit_flipped_around_an_honest_hop_garbles_that_cell_and_all_later_ones() {
    for byte in 0..CELL_LEN {
        assert_garbles_from_then_on(|_, cell| cell[byte] ^= 1 << (byte % 8));
    }
}

#[test]
fn relay_changed_to_relay_early_and_back_garbles_that_cell_and_all_later_ones() {
    assert_garbles_from_then_on(|command, _| *command ^= RELAY ^ RELAY_EARLY);
}

#[test]
fn a_repeated_message_never_repeats_a_tag() {
    let path = CodePath::available().next().unwrap();
    let mut circuit = Circuit::new(path, path, KeySize::Aes128);
    let tags: std::collections::HashSet<_> = (0..1000)
        .map(|_| circuit.carry(Way::Forward, 2, [0; CELL_LEN], |_, _, _| {}).sent_tag)
        .collect();
    assert_eq!(tags.len(), 1000);
}

#[test]
fn key_material_of_the_wrong_length_is_refused() {
    for (size, expected) in [(KeySize::Aes128, 80), (KeySize::Aes256, 112)] {
        for len in 0..=160 {
            assert_eq!(RelayForward::new(size, &vec![0; len]).is_ok(), len == expected);
        }
    }
    assert_eq!(
        ClientForward::new(KeySize::Aes256, &[0; 80]).unwrap_err().to_string(),
        "a CGO state takes 112 bytes of key material, but 80 were given"
    );
}

#[test]
fn a_role_can_change_threads_and_prints_no_secret() {
    let role = ClientBackward::new(KeySize::Aes128, &[7; 80]).unwrap();
    let printed = std::thread::spawn(move || format!("{role:?}")).join().unwrap();
    assert_eq!(printed, "ClientBackward { .. }");
}

/// A state, and the same on the portable path, which takes cells one at a time.
fn with_reference<R>(path: CodePath, load: impl Fn(CodePath) -> R) -> (R, R) {
    (load(path), load(CodePath::available().last().expect("the portable path")))
}

fn random_cells(rng: &mut StdRng) -> Vec<(u8, Cell)> {
    let len = rng.random_range(0..12);
    let cell = |_| {
        let mut cell = [0; CELL_LEN];
        rng.fill_bytes(&mut cell);
        (if rng.random() { RELAY } else { RELAY_EARLY }, cell)
    };
    (0..len).map(cell).collect()
}

fn as_batch(cells: &mut [(u8, Cell)]) -> Vec<(u8, &mut Cell)> {
    cells.iter_mut().map(|(command, cell)| (*command, cell)).collect()
}

#[test]
fn passing_a_batch_equals_passing_its_cells_in_turn() {
    for (path, size) in CodePath::available().flat_map(|path| SIZES.map(|size| (path, size))) {
        let mut rng = StdRng::seed_from_u64(7);
        let state: Vec<u8> = (0..size.state_len()).map(|_| rng.random()).collect();
        let (mut relay, mut reference) =
            with_reference(path, |path| RelayBackward::with_path(path, size, &state).unwrap());
        for _ in 0..60 {
            let mut cells = random_cells(&mut rng);
            let mut expected = cells.clone();
            relay.pass_batch(&mut as_batch(&mut cells));
            for (command, cell) in &mut expected {
                reference.pass(*command, cell);
            }
            assert_eq!(cells, expected, "{path:?} {size:?}");

            if rng.random() {
                let tag = relay.originate(RELAY, &mut [0; CELL_LEN]);
                assert_eq!(tag, reference.originate(RELAY, &mut [0; CELL_LEN]));
            }
        }
    }
}

#[test]
fn receiving_a_batch_stops_after_each_cell_for_this_hop() {
    for (path, size) in CodePath::available().flat_map(|path| SIZES.map(|size| (path, size))) {
        let mut rng = StdRng::seed_from_u64(8);
        let state: Vec<u8> = (0..size.state_len()).map(|_| rng.random()).collect();
        let mut client = ClientForward::new(size, &state).unwrap();
        let (mut relay, mut reference) =
            with_reference(path, |path| RelayForward::with_path(path, size, &state).unwrap());
        for _ in 0..100 {
            let mut cells = random_cells(&mut rng);
            for (command, cell) in &mut cells {
                if rng.random_ratio(1, 5) {
                    client.originate(*command, cell);
                } else {
                    client.pass(*command, cell);
                }
            }
            loop {
                let mut expected = cells.clone();
                let first = expected.iter_mut().enumerate().find_map(|(i, (command, cell))| {
                    reference.receive(*command, cell).map(|tag| (i, tag))
                });
                assert_eq!(relay.receive_batch(&mut as_batch(&mut cells)), first);
                assert_eq!(cells, expected, "{path:?} {size:?}");
                let Some((index, _)) = first else { break };
                cells.drain(..=index);
            }
        }
    }
}

#[test]
fn a_clients_batches_equal_its_cells_in_turn() {
    for (path, size) in CodePath::available().flat_map(|path| SIZES.map(|size| (path, size))) {
        let mut rng = StdRng::seed_from_u64(9);
        let state: Vec<u8> = (0..size.state_len()).map(|_| rng.random()).collect();
        let (mut sender, mut reference) =
            with_reference(path, |path| ClientForward::with_path(path, size, &state).unwrap());
        let mut relay = RelayBackward::new(size, &state).unwrap();
        let mut receiver = ClientBackward::with_path(path, size, &state).unwrap();
        for _ in 0..60 {
            let messages = random_cells(&mut rng);
            let (mut cells, mut expected) = (messages.clone(), messages.clone());
            sender.pass_batch(&mut as_batch(&mut cells));
            expected.iter_mut().for_each(|(command, cell)| reference.pass(*command, cell));
            assert_eq!(cells, expected, "{path:?} {size:?}");

            let mut cells = messages.clone();
            let mut tags = Vec::new();
            for (index, (command, cell)) in cells.iter_mut().enumerate() {
                match rng.random_ratio(1, 5) {
                    true => tags.push((index, relay.originate(*command, cell))),
                    false => relay.pass(*command, cell),
                }
            }
            let mut done = 0;
            for (index, tag) in tags {
                let found = receiver.receive_batch(&mut as_batch(&mut cells[done..]));
                assert_eq!(found, Some((index - done, tag)), "{path:?} {size:?}");
                done = index + 1;
            }
            assert_eq!(receiver.receive_batch(&mut as_batch(&mut cells[done..])), None);
            assert!(cells.iter().zip(&messages).all(|(a, b)| a.1[16..] == b.1[16..]));
        }
    }
}
