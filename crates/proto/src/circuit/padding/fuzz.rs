//! Fuzzing harnesses for both ends of the padding machines. The input is a peer's messages.

use std::time::{Duration, Instant};

use tearless_fuzz::{Harness, Input};

use super::{ClientPadding, MiddlePadding, PaddingMachine};
use crate::fuzz::fixtures::rng;
use crate::relay::Command;

const MACHINES: [PaddingMachine; 2] = [PaddingMachine::Introduction, PaddingMachine::Rendezvous];

/// However a relay answers, a client takes no more cells than its machine can send.
pub(crate) const CLIENT_PADDING: Harness = Harness {
    check: |mut input| {
        let machine = input.pick(&MACHINES);
        let mut padding = ClientPadding::new(machine);
        padding.start();
        let accepted = input.0.chunks(8).take_while(|&message| match message {
            [1..=255, ..] => padding.accepts(Command::Drop, &[]),
            _ => padding.accepts(Command::PaddingNegotiated, message),
        });
        assert!(accepted.count() <= [12, 2][machine as usize]);
    },
    seeds: || {
        let start = [0, 2, 1, 0, 0, 0, 0, 1];
        let stop = [0, 1, 1, 0, 0, 0, 0, 1];
        vec![[&[0][..], &start, &[1; 80], &stop, &[1]].concat(), [&[1][..], &[1; 16]].concat()]
    },
};

/// However a client asks, a relay sends it a bounded number of cells.
pub(crate) const MIDDLE_PADDING: Harness = Harness {
    check: |Input(bytes)| {
        let mut padding = MiddlePadding::default();
        let mut now = Instant::now();
        let rng = &mut rng();
        let mut sent = 0;
        for step in bytes.chunks(9) {
            let Ok(answer) = padding.negotiate(&step[1..], now, rng) else { break };
            sent += usize::from(answer.is_some());
            for _ in 0..step[0] {
                now += Duration::from_millis(1);
                sent += std::iter::from_fn(|| padding.poll_transmit(now, rng)).count();
                assert!(padding.poll_timeout().is_none_or(|due| due > now));
            }
        }
        assert!(sent <= 8 * 11);
    },
    seeds: || {
        let step = |wait, command, machine| [wait, 0, command, machine, 0, 0, 0, 0, 1];
        vec![step(200, 2, 0).repeat(20), [step(0, 2, 1), step(5, 1, 1), step(5, 2, 9)].concat()]
    },
};
