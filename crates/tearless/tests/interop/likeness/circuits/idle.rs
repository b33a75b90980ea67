//! The circuits that a client and a service keep while nobody uses them.

use super::{Side, Watched};
use crate::harness::eventually;

/// A circuit of three hops that has not been used.
const SPARE: &str = "EiEi";
/// The same, and then CONFLUX_LINK, its answer, and the acknowledgement of that.
const CONFLUX_LEG: &str = "EiEiEiE";
/// ESTABLISH_INTRO and its answer, at the end of four hops.
const INTRODUCTION_POINT: &str = "EiEiEiEi";

impl Watched {
    /// The cells of each open circuit, except those that have uploaded a descriptor.
    fn idle_circuits(&self) -> Vec<String> {
        let mut traces = self.traces();
        traces.retain(|trace| trace.destroy.is_none() && trace.outbound().len() < 8);
        traces.into_iter().map(|trace| trace.cells).collect()
    }

    fn count(&self, cells: &str) -> usize {
        self.idle_circuits().iter().filter(|it| *it == cells).count()
    }
}

/// To be called before the first visit.
pub(super) fn compare(stock: &Side, ours: &Side) {
    // tor builds its circuits over some seconds. A failure can leave either with a few to spare.
    for (stock, ours, expected) in
        [(&stock.client, &ours.client, 10), (&stock.service, &ours.service, 17)]
    {
        eventually(|| {
            let [tors, our_own] = [stock, ours].map(|it| it.idle_circuits().len());
            (expected..=expected + 2).contains(&our_own)
                && (expected - 2..=expected + 5).contains(&tors)
        });
    }

    // The rest are differences, which docs/threat-model.md lists.
    eventually(|| stock.client.count(CONFLUX_LEG) >= 4 && ours.client.count(SPARE) == 10);
    eventually(|| {
        let [tors, our_own] = [stock, ours].map(|side| side.service.count(INTRODUCTION_POINT));
        tors >= 6 && our_own == 3
    });
    // One circuit proves that the network works, and a service starts two introduction circuits more
    // than it keeps. If a relay fails one, it does so again.
    for (watched, most) in [(&ours.client, 1), (&ours.service, 1 + 3 * 2)] {
        let mut closed = watched.traces();
        closed.retain(|trace| trace.was_closed_by_daemon());
        assert!(closed.len() <= most, "{closed:?}");
    }
}
