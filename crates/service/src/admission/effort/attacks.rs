//! The controller and the queue together, in virtual time, against each known way to game them.
//!
//! Ten visitors come each second with the effort that was suggested two seconds before. None tries
//! again, so what they lose here a real client makes up for with a second try. The link is wide, so
//! only the configured rate and the slots are short.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::super::inbox::Lane;
use super::super::pacing::Slot;
use super::super::queue::{LaunchRate, Queue, Step};
use super::{EffortController, MAX_EFFORT, MIN_EFFORT, Pressure};

const STEPS: u32 = 10;
const BUILD_TIME: Duration = Duration::from_secs(1);
const BUILD_TIMEOUT: Duration = Duration::from_secs(60);
/// How late a request may be launched and still count as served.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What an attacker sends in one second.
#[derive(Clone, Copy, Default)]
struct Volley {
    count: u32,
    effort: u32,
    /// Whether its rendezvous points stay silent.
    hangs: bool,
}

fn volley(count: u32, effort: u32) -> Volley {
    Volley { count, effort, hangs: false }
}

enum Sender {
    Visitor(u32, Instant),
    Attacker { hangs: bool },
}

/// For each second, the effort suggested at its end and how many of its visitors were served.
struct History {
    suggested: Vec<u32>,
    served: Vec<u32>,
}

impl History {
    /// `attack` is told the second, and the effort that is suggested.
    fn of(seconds: u32, attack: impl Fn(u32, u32) -> Volley) -> Self {
        let start = Instant::now();
        let mut queue = Queue::new(Some(LaunchRate::default()), start);
        let mut controller = EffortController::new();
        let mut history = Self { suggested: Vec::new(), served: vec![0; seconds as usize] };
        // When each circuit will be built or will time out, in the order of time.
        let mut building: VecDeque<(Instant, Slot)> = VecDeque::new();
        let mut hanging = VecDeque::new();
        for second in 0..seconds {
            let Volley { count, effort, hangs } = attack(second, controller.suggested());
            let known = history.suggested.iter().rev().nth(2).copied().unwrap_or(0);
            for step in 0..STEPS {
                let now = start + Duration::from_secs(1) * (second * STEPS + step) / STEPS;
                for _ in count * step / STEPS..count * (step + 1) / STEPS {
                    queue.push(Lane::Work, effort, Sender::Attacker { hangs }, now);
                }
                queue.push(Lane::Work, known, Sender::Visitor(second, now), now);
                for circuits in [&mut building, &mut hanging] {
                    let ended = circuits.partition_point(|circuit| circuit.0 <= now);
                    circuits.drain(..ended).for_each(|(_, slot)| queue.release(slot));
                }
                while let Step::Launch { request: sender, slot, .. } =
                    queue.next(controller.suggested(), now)
                {
                    queue.pacing.complete(slot, None, now);
                    match sender {
                        Sender::Attacker { hangs: true } => {
                            hanging.push_back((now + BUILD_TIMEOUT, slot));
                        }
                        _ => building.push_back((now + BUILD_TIME, slot)),
                    }
                    if let Sender::Visitor(second, since) = sender {
                        history.served[second as usize] += u32::from(now <= since + TIMEOUT);
                    }
                }
            }
            let now = start + Duration::from_secs((second + 1).into());
            controller.tick(queue.review(now));
            history.suggested.push(controller.suggested());
        }
        history
    }

    /// The seconds in which some visitor was not served.
    fn bad_seconds(&self, seconds: Range<usize>) -> usize {
        self.served[seconds].iter().filter(|&&served| served < STEPS).count()
    }

    fn highest(&self) -> u32 {
        self.suggested.iter().copied().max().unwrap()
    }

    /// The first second from `from` on whose effort is `wanted`.
    fn first(&self, from: usize, wanted: impl Fn(u32) -> bool) -> usize {
        from + self.suggested[from..].iter().position(|&effort| wanted(effort)).unwrap()
    }

    fn publications(&self) -> usize {
        self.suggested.windows(2).filter(|pair| pair[0] != pair[1]).count()
    }
}

/// `volley` during these seconds, and nothing at other times.
fn during(seconds: Range<u32>, volley: Volley) -> impl Fn(u32, u32) -> Volley {
    move |second, _| if seconds.contains(&second) { volley } else { Volley::default() }
}

#[test]
fn a_flood_of_any_size_raises_the_effort_in_seconds_and_its_end_returns_it_to_nothing() {
    for rate in [300, 5000] {
        let history = History::of(160, during(10..100, volley(rate, 0)));
        assert_eq!(history.first(0, |effort| effort > 0), 12);
        assert_eq!((history.highest(), history.bad_seconds(15..160)), (MIN_EFFORT, 0));
        assert!(history.first(100, |effort| effort == 0) <= 120);
        assert_eq!(history.publications(), 2);
    }
}

#[test]
fn a_crowd_that_fits_pays_nothing() {
    let crowd = |second, _| volley(if second == 20 { 1000 } else { 200 }, 0);
    let history = History::of(60, crowd);
    assert_eq!((history.highest(), history.bad_seconds(0..55)), (0, 0));
}

/// tor looks at its queue once in 300 seconds. Here there is no such moment.
#[test]
fn a_burst_just_before_an_update_changes_nothing() {
    for phase in [0, 298, 299] {
        let burst = |second, _| volley(if second % 300 == phase { 1000 } else { 0 }, MAX_EFFORT);
        let history = History::of(620, burst);
        assert_eq!((history.highest(), history.bad_seconds(0..615)), (0, 0));
    }
    // One that is large enough to block the queue does so only until its requests are late.
    let history = History::of(120, during(10..11, volley(4000, MAX_EFFORT)));
    assert!(history.highest() <= 256, "{}", history.highest());
    assert!(history.bad_seconds(0..115) <= 3, "{:?}", history.served);
    assert!(history.first(20, |effort| effort == 0) <= 70);
}

#[test]
fn cheap_requests_that_overflow_the_queue_push_out_only_each_other() {
    let history = History::of(60, |_, _| volley(20_000, 1));
    assert_eq!((history.highest(), history.bad_seconds(5..60)), (MIN_EFFORT, 0));
}

#[test]
fn requests_that_never_finish_their_rendezvous_hold_no_more_than_they_pay_for() {
    let few = Volley { count: 100, effort: MAX_EFFORT, hangs: true };
    let history = History::of(200, |_, _| few);
    assert_eq!((history.highest(), history.bad_seconds(0..195)), (0, 0));

    // Enough of them are a flood like any other, and are outbid.
    let history = History::of(200, |_, _| Volley { count: 400, effort: 100, hangs: true });
    assert!((101..=150).contains(&history.highest()), "{}", history.highest());
    assert_eq!(history.bad_seconds(20..195), 0);
}

#[test]
fn a_trickle_does_not_keep_the_effort_up() {
    let trickles: [fn(u32) -> Volley; 3] = [
        |suggested| volley(20, suggested),
        |_| volley(1, MAX_EFFORT),
        |suggested| Volley { count: 100, effort: suggested / 2, hangs: true },
    ];
    for trickle in trickles {
        let attack = |second, suggested| match second {
            ..40 => volley(400, 1000),
            _ => trickle(suggested),
        };
        let history = History::of(300, attack);
        assert_eq!(history.highest(), 1500);
        assert!(history.suggested[150..].iter().all(|&effort| effort == 0));
        assert_eq!(history.bad_seconds(150..295), 0);
    }
}

/// Sixteen cores make about 60 million of effort while a seed is accepted.
#[test]
fn a_stockpile_is_outbid_within_seconds_and_forgotten_soon_after() {
    let history = History::of(400, during(10..210, volley(300, 1000)));
    assert_eq!(history.highest(), 1500);
    assert!(history.first(0, |effort| effort > 1000) <= 25);
    assert!(history.bad_seconds(0..395) <= 15, "{:?}", history.served);
    assert!(history.first(210, |effort| effort == 0) <= 300);
}

#[test]
fn an_attacker_who_matches_the_suggestion_is_chased_to_the_cap_and_no_further() {
    let history = History::of(200, |_, suggested| volley(300, suggested));
    assert_eq!(history.highest(), MAX_EFFORT);
    assert!(history.publications() <= 20);
}

#[test]
fn a_long_silence_neither_dulls_the_controller_nor_saves_up_launches() {
    let flood = |second: u32, _| volley(if second % 3600 < 30 { 5000 } else { 0 }, 0);
    let history = History::of(3660, flood);
    assert_eq!(history.suggested[..60], history.suggested[3600..]);
    assert_eq!(history.served[..55], history.served[3600..3655]);
    assert!(history.suggested[60..3600].iter().all(|&effort| effort == 0));
}

#[test]
fn calm_descriptors_are_outbid_only_once_a_new_one_would_do() {
    let stages = |not_enough, needs_proof| {
        let mut controller = EffortController::new();
        let seconds = (0..20).map(|_| {
            controller.tick(Pressure {
                not_enough: Some(not_enough),
                needs_proof,
                is_held_up: false,
            });
            (controller.suggested() > not_enough, controller.has_outbid_calm_descriptors())
        });
        let mut stages: Vec<_> = seconds.collect();
        stages.dedup();
        stages
    };
    assert_eq!(stages(0, true), [(false, false), (true, true)]);
    assert_eq!(stages(100, true), [(false, false), (true, true)]);
    assert_eq!(stages(0, false), [(false, false), (true, false)]);
}

#[test]
fn an_outage_does_not_lower_the_effort_and_the_pacing_after_it_allows_one_raise_a_minute() {
    let mut controller = EffortController::new();
    let mut run = |seconds, not_enough, is_held_up| {
        let efforts = (0..seconds).map(|_| {
            controller.tick(Pressure { not_enough, needs_proof: false, is_held_up });
            controller.suggested()
        });
        let mut efforts: Vec<_> = efforts.collect();
        efforts.dedup();
        efforts
    };
    assert_eq!(run(30, Some(0), false), [0, MIN_EFFORT]);
    assert_eq!(run(120, None, true), [MIN_EFFORT]);
    assert_eq!(run(60, Some(MAX_EFFORT), true).len(), 2);
}
