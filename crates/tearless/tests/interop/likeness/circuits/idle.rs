//! The circuits that a client and a service open at a start, and keep while nobody uses them.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Side;
use crate::harness::Scene;
use crate::likeness::trace::{CONFLUX_LEG, FOUR_HOPS, INTRODUCTION_POINT, THREE_HOPS, Trace};
use crate::likeness::watched::Watched;
use crate::likeness::{ROUND, holds_within, repeat_until};

/// Both clients keep three spares for onions, one for an exit, and three conflux legs at each of
/// their two guards. They keep no other circuit, and have closed none.
pub(super) fn compare_clients(scene: &Scene, sides: [&mut Side; 2]) {
    // On so small a network tor often draws a path that its relays refuse.
    let is_the_daemons_choice = |trace: &&Trace| trace.is_open || trace.was_closed_by_daemon();
    for side in sides {
        repeat_until(&format!("{:?} keep ten circuits", side.client.implementation), || {
            let client = &side.client;
            let is_as_expected = holds_within(ROUND, || {
                let mut legs_by_guard = BTreeMap::<_, usize>::new();
                for leg in client.open(CONFLUX_LEG) {
                    *legs_by_guard.entry(leg.guard).or_default() += 1;
                }
                legs_by_guard.into_values().eq([3, 3])
                    && client.open(THREE_HOPS).len() == 4
                    && client.traces().iter().filter(is_the_daemons_choice).count() == 10
            });
            if !is_as_expected {
                println!("The guards of {} saw {:#?}", client.name, client.traces());
                side.replace_client(scene);
            }
            is_as_expected
        });
    }
}

/// A service starts only once here, so these bounds allow for failed circuits and late answers.
/// `differences::a_service_has_up_to_two_spares_more_and_after_a_restart_two_more_points` is
/// exact.
pub(super) fn compare_services(stock: &Watched, ours: &Watched) {
    for service in [stock, ours] {
        repeat_until(&format!("{} publish, with six introduction points", service.name), || {
            holds_within(ROUND, || {
                service.has_published()
                    && service.open(INTRODUCTION_POINT).len() >= 6
                    && service.open(CONFLUX_LEG).len() >= 4
            })
        });
    }

    // We close a circuit at a start only if it has failed, or if the other leg of its pair has.
    let traces = ours.traces();
    let is_whole = |trace: &Trace| trace.cells.ends_with('i') || trace.cells == CONFLUX_LEG;
    let ended = traces.iter().filter(|trace| !trace.is_open);
    let (given_up, failed): (Vec<_>, Vec<_>) =
        ended.partition(|trace| is_whole(trace) && trace.was_closed_by_daemon());
    assert!(given_up.len() <= failed.len(), "{given_up:?}");
    // Each period's five circuits either become introduction points, or stay open unused.
    repeat_until("the last introduction circuits stay open", || {
        holds_within(ROUND, || {
            let lost = ours.traces().iter().filter(|trace| !trace.is_open).count();
            ours.open(INTRODUCTION_POINT).len() + ours.open(FOUR_HOPS).len() + lost >= 10
        })
    });

    // This is a difference: tor turns to the directories only once it has its introduction points.
    assert!(!reaches_a_directory_first(stock) && reaches_a_directory_first(ours));
}

/// Whether it extended a circuit to a directory before three introduction points had answered.
fn reaches_a_directory_first(service: &Watched) -> bool {
    let traces = service.traces();
    let time_of_last = |trace: &Trace, cells: &str| -> Option<Instant> {
        trace.cells.starts_with(cells).then(|| trace.times[cells.len() - 1])
    };
    let points = traces.iter().filter(|trace| trace.outbound().len() == 4);
    let mut established: Vec<_> =
        points.filter_map(|it| time_of_last(it, INTRODUCTION_POINT)).collect();
    established.sort();
    let uploads = traces.iter().filter(|trace| trace.has_uploaded());
    uploads.filter_map(|it| time_of_last(it, "EiEiE")).any(|extended| extended < established[2])
}
