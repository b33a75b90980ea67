//! The queues of one link, with the tests as both its peer and its circuits.

use super::*;

fn cells(count: usize) -> Vec<Cell> {
    vec![Cell::new(LinkCommand::RELAY, &[]); count]
}

fn next_sender(queues: &mut Queues, now: Instant) -> u32 {
    let mut out = Vec::new();
    queues.fill(&mut out, 1, now);
    Frame::split(&out).unwrap().0.circuit
}

#[test]
fn the_circuit_that_sent_least_lately_goes_first() {
    let start = Instant::now();
    let mut queues = Queues::new(start, true, false);
    let [bulk, quiet] = [(); 2].map(|()| queues.open().unwrap().0);
    queues.send(bulk, &mut cells(200), start);
    queues.fill(&mut Vec::new(), 50_000, start);
    queues.send(quiet, &mut cells(1), start);
    assert_eq!(next_sender(&mut queues, start), quiet);
    queues.fill(&mut Vec::new(), usize::MAX, start);

    // Ten minutes on, two recent cells outweigh two hundred old ones.
    let later = start + Duration::from_secs(600);
    queues.send(quiet, &mut cells(2), start);
    queues.fill(&mut Vec::new(), usize::MAX, later);
    queues.send(quiet, &mut cells(1), start);
    queues.send(bulk, &mut cells(1), start);
    assert_eq!(next_sender(&mut queues, later), bulk);
}

#[test]
fn a_circuit_that_falls_behind_is_dropped_alone() {
    let mut queues = Queues::new(Instant::now(), true, false);
    let [slow, other] = [(); 2].map(|()| queues.open().unwrap().0);
    for circuit in std::iter::repeat_n(slow, INBOX_CELLS + 5).chain([other]) {
        queues.deliver(Frame { circuit, command: LinkCommand::RELAY, body: &[] }).unwrap();
    }
    let mut inbox = Vec::new();
    assert_eq!((queues.collect(slow, &mut inbox).end, inbox.len()), (Some(Error::Overloaded), 0));
    assert_eq!((queues.collect(other, &mut inbox).end, inbox.len()), (None, 1));
}

#[test]
fn the_circuit_whose_cells_waited_longest_is_shed_first() {
    let start = Instant::now();
    let mut queues = Queues::new(start, true, false);
    let [idle, old, new] = [(); 3].map(|()| queues.open().unwrap().0);
    queues.send(old, &mut cells(10), start);
    queues.hold(new, 100_000, start + Duration::from_secs(1));
    let shed = |queues: &mut Queues| {
        queues.shed_oldest();
        (
            [idle, old, new].map(|id| queues.collect(id, &mut Vec::new()).end.is_some()),
            queues.memory(),
        )
    };
    assert_eq!(shed(&mut queues), ([false, true, false], 100_000));
    assert_eq!(shed(&mut queues), ([false, true, true], 0));
    assert!(!queues.shed_oldest());
}

#[test]
fn only_a_relay_takes_circuits_and_only_with_the_peers_ids() {
    let create = |circuit| Frame { circuit, command: LinkCommand::CREATE2, body: &[] };
    assert!(Queues::new(Instant::now(), true, false).deliver(create(1)).is_err());
    let mut relay = Queues::new(Instant::now(), false, true);
    let accepted = [0, 1, TOP_BIT | 1, TOP_BIT | 1].map(|id| relay.deliver(create(id)).is_ok());
    assert_eq!((accepted, relay.requests.len()), ([false, false, true, true], 1));
}

#[test]
fn a_backlog_that_moves_is_younger_than_one_that_stands() {
    let start = Instant::now();
    let mut queues = Queues::new(start, true, false);
    let circuit = queues.open().unwrap().0;
    queues.send(circuit, &mut cells(16), start);
    for seconds in 1..=10 {
        let now = start + Duration::from_secs(seconds);
        queues.send(circuit, &mut cells(8), now);
        queues.fill(&mut Vec::new(), 8 * CELL_BYTES, now);
    }
    assert!(queues.oldest().unwrap() >= start + Duration::from_secs(8));
    queues.fill(&mut Vec::new(), usize::MAX, start);
    assert_eq!((queues.oldest(), queues.memory()), (None, 0));
}

#[test]
fn refused_circuits_cost_little_and_are_answered_at_the_links_pace() {
    let mut queues = Queues::new(Instant::now(), false, true);
    let mut request = |id: u32| {
        queues.deliver(Frame {
            circuit: TOP_BIT | id,
            command: LinkCommand::CREATE2,
            body: &[],
        })?;
        queues.requests.clear();
        queues.close(TOP_BIT | id);
        Ok::<_, Violation>(())
    };
    assert_eq!((1..1 << 18).find_map(|id| request(id).err()), Some(Violation::Overflow));
    let mut out = Vec::new();
    queues.fill(&mut out, 1000, Instant::now());
    assert_eq!((out.len(), queues.memory()), (2 * 514, 0));
}
