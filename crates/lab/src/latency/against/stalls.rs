//! New circuits while relays stall. Both sides make their visits at the same moments, during the
//! same stalls, and the relays take turns, so neither is luckier in its vanguards or its
//! introduction points.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::daemons::Testbed;
use super::{Against, REFILL, SETTLE, at_once, both, pause, section};
use crate::PrivateNetwork;
use crate::latency::{Progress, whose_turn};
use crate::report::{Section, Statistic};

/// How many visits each side makes during each stall.
const VISITS: u32 = 3;
const VISIT_INTERVAL: Duration = Duration::from_secs(2);

pub(super) fn measure(
    run: &Against,
    network: &PrivateNetwork,
    testbed: &Testbed<'_>,
    progress: Progress<'_>,
) -> Result<Section> {
    let setup = &run.setup;
    progress(&format!("Letting each side learn its timeouts from {} visits", run.warm_up));
    let mut pairs = both(run.programs(), |program| {
        let pair = testbed.pair(&program)?;
        pair.warm_up(run.warm_up.max(1)).map(|()| pair)
    })?;
    pause(SETTLE);

    progress("Timing connections while relays stall");
    let relays = network.stock_relays()?;
    let mut samples = [Vec::new(), Vec::new()];
    let guards_each = if setup.public_rules { 2 } else { 1 };
    for turn in 0..setup.samples {
        let guards = [pairs[0].guards(guards_each)?, pairs[1].guards(guards_each)?].concat();
        let candidates = relays.iter().filter(|relay| !guards.contains(&relay.fingerprint));
        let stalled = whose_turn(&candidates.collect::<Vec<_>>(), setup.stalling_relays(), turn);
        stalled.iter().try_for_each(|relay| relay.freeze())?;

        let (visiting, visits_are_over) = mpsc::channel::<()>();
        let visits = thread::scope(|scope| {
            scope.spawn(move || {
                let _either_way = visits_are_over.recv_timeout(setup.stall);
                stalled.iter().for_each(|relay| relay.thaw());
            });
            let _visiting = visiting;
            at_once(0..VISITS, |visit| {
                pause(VISIT_INTERVAL * visit);
                both(pairs.each_ref(), |pair| Ok(pair.visit()))
            })
        })?;
        for [ours, tors] in visits {
            samples[0].push(ours);
            samples[1].push(tors);
        }
        pause(REFILL);
    }
    let title = format!("{} of {} relays stalling", setup.stalling_relays(), setup.relays);
    let note = format!(
        "New circuits with the descriptor cached, begun in the first {:?} of a stall of {:?}.",
        VISIT_INTERVAL * VISITS,
        setup.stall
    );
    Ok(Section { compare_by: Some(Statistic::Ninetieth), ..section(&title, &note, samples) })
}
