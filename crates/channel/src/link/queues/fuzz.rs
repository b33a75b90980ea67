//! The fuzzing target of this crate, and the harness for a link whose handshake is over
//! (`docs/development/fuzzing.md`).

use tearless_fuzz::{Harness, Input};
use tearless_proto::cell::PAYLOAD_LEN;

use super::*;
use crate::http;
use crate::link::proxy::tests::ANSWERS;
use crate::link::transports::tests::OUTPUT;

#[test]
fn network_withstands_the_kept_inputs() {
    tearless_fuzz::run("network", &[http::fuzz::REPLY, http::fuzz::BODY, CELLS, ANSWERS, OUTPUT]);
}

#[derive(Clone, Copy)]
enum Step {
    /// The peer's cells. The other steps are those of the link and its circuits.
    Deliver,
    Open,
    Close,
    Collect,
    Send,
    Hold,
    Fill,
    Shed,
    Fail,
}

const CELLS: Harness = Harness {
    check: play,
    seeds: || {
        use Step::*;
        let [create, relay, destroy] =
            [LinkCommand::CREATE2, LinkCommand::RELAY, LinkCommand::DESTROY].map(|it| it.0);
        #[rustfmt::skip]
        let script = [
            (Deliver, 9, create), (Open, 0, 0), (Deliver, 0, relay), (Collect, 0, 0), (Send, 0, 20),
            (Send, 1, 200), (Hold, 1, 9), (Fill, 0, 99), (Deliver, 0, destroy),
            (Close, 0, 0), (Shed, 0, 0), (Close, 0, 0), (Fill, 0, 9), (Fail, 0, 0),
        ];
        let script = script.map(|(step, circuit, number)| [step as u8, circuit, number, 0]);
        (0..4).map(|flags| [&[flags], script.as_flattened()].concat()).collect()
    },
};

fn play(mut script: Input<'_>) {
    use Step::*;
    let [we_dialled, takes_circuits] = script.flags();
    let mut now = Instant::now();
    let mut queues = Queues::new(now, we_dialled, takes_circuits);
    // The circuits that have a port, and how many more cells the script may move.
    let mut ports = Vec::<u32>::new();
    let mut cells = INBOX_CELLS + 500;
    while !script.is_empty() && cells > 0 {
        let step = script.pick(&[Deliver, Open, Close, Collect, Send, Hold, Fill, Shed, Fail]);
        let [index, number, more] = script.array();
        let port = ports.get(usize::from(index)).copied();
        match (step, port) {
            (Deliver, _) if queues.failure.is_none() => {
                let theirs = !queues.own_half & TOP_BIT;
                let circuit = port.unwrap_or((u32::from(index).rotate_right(7) ^ theirs) & !0x7e);
                let command = LinkCommand(number);
                let body = &[0, more];
                for _ in 0..usize::from(more).pow(2).clamp(1, cells) {
                    cells -= 1;
                    if let Err(violation) = queues.deliver(Frame { circuit, command, body }) {
                        queues.fail(violation.into());
                        break;
                    }
                }
                for CreateRequest { circuit, .. } in std::mem::take(&mut queues.requests) {
                    assert!(takes_circuits && circuit & TOP_BIT == theirs && circuit != 0);
                    ports.push(circuit);
                }
            }
            (Open, _) => ports.extend(queues.open().map(|opened| opened.0)),
            (Close, Some(_)) => queues.close(ports.remove(index.into())),
            (Collect, Some(circuit)) => {
                let status = queues.collect(circuit, &mut Vec::new());
                assert!(queues.failure.is_none() || status.end.is_some());
            }
            (Send, Some(circuit)) => {
                cells = cells.saturating_sub(4 * usize::from(number));
                let cell = Cell::new(LinkCommand::RELAY, &circuit.to_be_bytes());
                queues.send(circuit, &mut vec![cell; number.into()], now);
            }
            (Hold, Some(circuit)) => queues.hold(circuit, number.into(), now),
            (Fill, _) => {
                now += Duration::from_millis(u64::from(more).pow(4));
                check_output(&mut queues, 512 * usize::from(number), now);
            }
            (Shed, _) => assert_eq!(queues.memory() > 0, queues.shed_oldest()),
            (Fail, _) => queues.fail(Error::Closed),
            _ => {}
        }
        audit(&queues, &ports);
    }
}

fn check_output(queues: &mut Queues, limit: usize, now: Instant) {
    let mut out = Vec::new();
    let urgent = queues.urgent.len();
    queues.fill(&mut out, limit, now);
    assert!(out.len() <= urgent.max(limit + 4 + PAYLOAD_LEN));
    assert!(out.len() >= limit || queues.circuits.values().all(|slot| slot.outbox.is_empty()));
    let mut rest = &out[..];
    while !rest.is_empty() {
        let frame;
        (frame, rest) = Frame::split(rest).unwrap();
        if frame.command == LinkCommand::RELAY {
            assert!(frame.body.starts_with(&frame.circuit.to_be_bytes()));
            assert!(queues.circuits[&frame.circuit].end.is_none());
        }
    }
}

fn audit(queues: &Queues, ports: &[u32]) {
    assert_eq!(queues.circuits.len(), ports.len());
    assert_eq!(queues.memory, queues.circuits.values().map(Slot::memory).sum::<usize>());
    assert_eq!(queues.oldest().is_some(), queues.memory > 0);
    for slot in queues.circuits.values() {
        assert!(slot.inbox.len() <= INBOX_CELLS && (slot.end.is_none() || slot.memory() == 0));
        assert!(slot.activity.is_finite() && slot.activity.is_sign_positive());
    }
}
