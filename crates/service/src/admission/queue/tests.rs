//! The order in which requests are served, and what is dropped.

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn at_rate(per_second: u32, burst: u32, now: Instant) -> Queue<u32> {
    Queue::new(Some(LaunchRate { per_second, burst }), now)
}

/// Launches all that may go now, and lets `then` decide how far each circuit gets.
fn launch_all(queue: &mut Queue<u32>, now: Instant, then: fn(&mut Queue<u32>, Slot)) -> Vec<u32> {
    let next = || match queue.next(0, now) {
        Step::Launch { request, slot, .. } => {
            then(queue, slot);
            Some(request)
        }
        Step::Wait(_) => None,
    };
    std::iter::from_fn(next).collect()
}

/// The same, with each circuit built at once.
fn drain(queue: &mut Queue<u32>, now: Instant) -> Vec<u32> {
    launch_all(queue, now, Queue::release)
}

#[test]
fn effort_goes_first_then_age_and_the_lanes_take_turns() {
    let now = Instant::now();
    let mut queue = at_rate(250, 2500, now);
    for (name, effort) in [(1, 0), (2, 9), (3, 500), (4, 9)] {
        queue.push(Lane::Work, effort, name, now);
    }
    [11, 12].into_iter().for_each(|name| _ = queue.push(Lane::Pass, 0, name, now));
    assert_eq!(drain(&mut queue, now), [11, 3, 12, 2, 4, 1]);
}

#[test]
fn a_launch_that_is_refunded_goes_to_the_next_request() {
    let now = Instant::now();
    let mut queue = at_rate(10, 2, now);
    (0..5).for_each(|name| _ = queue.push(Lane::Work, 8, name, now));
    assert_eq!(drain(&mut queue, now), [0, 1]);
    queue.refund();
    assert_eq!(drain(&mut queue, now), [2]);
}

#[test]
fn no_launch_goes_unused_while_a_request_waits_and_what_grows_too_old_is_counted() {
    let start = Instant::now();
    let mut queue = at_rate(10, 30, start);
    (0..1000).for_each(|name| _ = queue.push(Lane::Work, 0, name, start));
    let launched = [0, 1, 3, 4, 30].map(|seconds| {
        queue.review(start + seconds * SECOND);
        drain(&mut queue, start + seconds * SECOND).len()
    });
    assert_eq!((launched, queue.take_dropped()), ([30, 10, 20, 10, 0], [0, 930]));
}

#[test]
fn a_hoard_of_passes_gets_half_of_the_launches_and_so_does_any_effort() {
    let start = Instant::now();
    let mut queue = at_rate(250, 250, start);
    for _ in 0..20_000 {
        queue.push(Lane::Pass, 0, 1, start);
        queue.push(Lane::Work, 10_000, 0, start);
    }
    assert_eq!(queue.take_dropped(), [20_000 - 4096; 2]);
    assert_eq!(queue.review(start).not_enough, Some(10_000));
    let launched = drain(&mut queue, start);
    assert_eq!((launched.len(), launched.iter().sum()), (250, 125));
}

#[test]
fn behind_a_backlog_the_newest_goes_first() {
    for (lane, effort) in [(Lane::Pass, 0), (Lane::Work, 0), (Lane::Work, 8)] {
        let start = Instant::now();
        let mut queue = at_rate(1, 1, start);
        (0..100).for_each(|name| _ = queue.push(lane, effort, name, start));
        assert_eq!(drain(&mut queue, start), [0]);
        queue.push(lane, effort, 777, start + OVERDUE);
        assert_eq!(drain(&mut queue, start + OVERDUE), [777]);
    }
}

#[test]
fn those_who_still_wait_go_before_those_who_have_given_up_whatever_they_paid() {
    let start = Instant::now();
    let mut queue = at_rate(250, 2500, start);
    queue.push(Lane::Pass, 0, 1, start);
    queue.push(Lane::Work, 10_000, 2, start);
    let now = start + LATE;
    [3, 4].into_iter().for_each(|name| _ = queue.push(Lane::Work, 8, name, now));
    assert_eq!(queue.review(now).not_enough, None, "a late request sets no price");
    assert_eq!(drain(&mut queue, now), [3, 4, 2, 1]);
}

#[test]
fn a_flood_without_proofs_opens_with_a_few_circuits_and_holds_up_nobody_who_pays() {
    let start = Instant::now();
    let mut queue = at_rate(250, 2500, start);
    (0..2500).for_each(|_| _ = queue.push(Lane::Work, 0, 0, start));
    assert_eq!(launch_all(&mut queue, start, |_, _| {}).len(), 8);
    assert!(queue.push(Lane::Pass, 0, 1, start) && queue.push(Lane::Work, 8, 2, start));
    assert_eq!(launch_all(&mut queue, start, |_, _| {}), [1, 2]);
}

#[test]
fn a_calm_crowd_is_not_paced_as_a_flood_is_and_needs_no_proof_while_most_get_in() {
    let start = Instant::now();
    let mut queue = at_rate(250, 2500, start);
    (0..100).for_each(|_| _ = queue.push(Lane::Work, 0, 0, start));
    assert_eq!(launch_all(&mut queue, start, |_, _| {}).len(), 100);

    let needs_proof = [15, 25].map(|crowd| {
        let mut queue = at_rate(10, 10, start);
        (0..crowd).for_each(|_| _ = queue.push(Lane::Work, 0, 0, start));
        drain(&mut queue, start);
        queue.review(start + SECOND).needs_proof
    });
    assert_eq!(needs_proof, [false, true]);
}

#[test]
fn a_circuit_that_hangs_at_its_last_hop_gives_way_when_slots_are_short() {
    let start = Instant::now();
    let mut queue = at_rate(250, 2500, start);
    (0..2 * SLOTS).for_each(|_| _ = queue.push(Lane::Work, 8, 0, start));
    let hang = |queue: &mut Queue<u32>, slot| queue.pacing.complete(slot, None, Instant::now());
    assert_eq!(launch_all(&mut queue, start, hang).len(), SLOTS);

    queue.push(Lane::Pass, 0, 1, start);
    assert_eq!(queue.next(0, start), Step::Wait(Some(start + GRACE)));
    let first = queue.building.keys().next().copied();
    let step = queue.next(0, start + GRACE);
    assert!(matches!(step, Step::Launch { request: 1, displaced, .. } if displaced == first));
    assert_eq!(queue.building.len(), SLOTS);
}
