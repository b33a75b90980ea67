//! The latency experiments, whose times are exact when computing takes none.

use std::num::NonZeroU64;
use std::time::Duration;

use tearless_lab::LinkShape;
use tearless_lab::latency::{Experiment, Setup, Shortcut};
use tearless_lab::report::{Section, Series, Statistic};

const LINK: Duration = Duration::from_millis(25);

fn setup(samples: usize) -> Setup {
    Setup { samples, public_rules: true, ..Setup::in_virtual_time() }
}

fn run<const N: usize>(setup: &Setup, experiments: [Experiment; N]) -> [Section; N] {
    setup.run(&experiments, &|_| {}).unwrap().sections.try_into().unwrap()
}

fn series<'a>(section: &'a Section, name: &str) -> &'a Series {
    section.series.iter().find(|series| series.name == name).unwrap()
}

fn times(section: &Section, name: &str) -> Vec<Duration> {
    series(section, name).samples.iter().map(|sample| sample.clone().unwrap()).collect()
}

/// A client or service that has just written holds its next cells for up to 2 ms, as tor does. A
/// step can meet that once at each end.
#[track_caller]
fn assert_crosses(section: &Section, name: &str, links: u32) {
    let times = times(section, name);
    let expected = LINK * links..=LINK * links + Duration::from_millis(4);
    assert!(
        times.len() == 3 && times.iter().all(|time| expected.contains(time)),
        "{name}: {times:?}"
    );
}

#[test]
fn steps_take_as_many_links_as_they_cross_and_add_up() {
    let experiments = [Experiment::Publication, Experiment::Connection, Experiment::Transfer];
    // So that no step in line takes no time.
    let mut setup = setup(3);
    setup.shortcuts.remove(&Shortcut::EventDriven);
    let [publication, connection, transfer] = run(&setup, experiments);
    assert!(times(&connection, "Wait to introduce").iter().any(|wait| !wait.is_zero()));

    for sample in 0..3 {
        let time = |name| times(&publication, name)[sample];
        let establishment = time("Introduction points") + time("First upload");
        assert_eq!(time("Service establishment"), establishment);
        assert_eq!(time("Overall publication"), time("Bootstrap") + establishment);
        assert!(time("At every directory") >= time("Overall publication"));
    }

    // A client is three links from its rendezvous point. Every other circuit has four.
    for (name, links) in [
        ("ESTABLISH_RENDEZVOUS", 3),
        ("RENDEZVOUS_ESTABLISHED", 3),
        ("INTRODUCE1", 4),
        ("INTRODUCE_ACK", 4),
        ("INTRODUCE2", 4),
        ("RENDEZVOUS1", 4),
        ("RENDEZVOUS2", 3),
        ("Open stream", 14),
    ] {
        assert_crosses(&connection, name, links);
    }
    let beside_the_rest = ["rendezvous circuit", "ESTABLISH", "ACK"];
    let is_in_line = |name: &str| {
        name.starts_with("Service") || !beside_the_rest.iter().any(|part| name.contains(part))
    };
    let (total, steps) = connection.series.split_last().unwrap();
    assert_eq!(steps.len(), 13);
    let sums: Vec<Duration> = (0..3)
        .map(|sample| {
            let in_line = steps.iter().filter(|step| is_in_line(&step.name));
            in_line.map(|step| step.samples[sample].clone().unwrap()).sum()
        })
        .collect();
    let mut totals = times(&connection, &total.name);
    assert_eq!(sums, totals);
    totals.sort();
    assert_eq!(connection.waterfall.last().unwrap().to, totals[1]);

    for name in ["Mean request time", "Mean response time"] {
        assert_crosses(&transfer, name, 7);
    }
}

#[test]
fn narrow_and_uneven_links_take_longer_and_what_is_late_counts_as_failed() {
    let links = LinkShape { uneven: LINK, bandwidth: NonZeroU64::new(50_000), ..LINK.into() };
    let [transfer] = run(&Setup { links, relays: 6, ..setup(2) }, [Experiment::Transfer]);
    // A cell takes over 10 ms of each narrow link.
    let least = 7 * (LINK + Duration::from_millis(10));
    assert!(times(&transfer, "Mean request time").iter().all(|time| *time > least));

    let hasty = Setup { timeout: 4 * LINK, relays: 6, ..setup(2) };
    let [publication] = run(&hasty, [Experiment::Publication]);
    assert_eq!(series(&publication, "Overall publication").failed(), 2);
}

#[test]
fn a_connection_lasts_four_hours_unless_a_relay_of_its_own_fails() {
    let lives = |relay_lifetime| {
        let setup = Setup { relay_lifetime: Some(relay_lifetime), relays: 7, ..setup(2) };
        let [durability] = run(&setup, [Experiment::Durability]);
        durability.series[0].summary().unwrap()
    };
    let four_hours = Duration::from_secs(4 * 3600);
    assert_eq!(lives(four_hours * 1_000_000).get(Statistic::Minimum), four_hours.as_secs_f64());
    assert!(lives(four_hours / 5).get(Statistic::Maximum) < four_hours.as_secs_f64());
}

/// Each of `shortcuts` must gain at least `least` seconds.
fn assert_gains(setup: &Setup, shortcuts: &[Shortcut], least: f64) {
    let names: Vec<_> = shortcuts.iter().map(|shortcut| shortcut.name()).collect();
    let report = setup.gains(shortcuts, &|_| {}).unwrap();
    let gains = report.comparisons().into_iter().filter(|row| row.peer - row.ours >= least);
    assert_eq!(gains.map(|row| row.name).collect::<Vec<_>>(), names, "{report}");
}

#[test]
fn not_waiting_for_a_timer_gains_most() {
    let setup = Setup { failing_uploads: 0.75, ..setup(1) };
    assert_gains(&setup, &[Shortcut::UploadRetry], 1000.0);
    let setup = Setup { failing_uploads: 0.0, ..setup };
    assert_gains(&setup, &[Shortcut::PromptPublication, Shortcut::EarlyRetry], 25.0);
}

#[test]
fn doing_things_early_gains_round_trips() {
    assert_gains(&setup(3), &[Shortcut::Pool], 0.2);
}

#[test]
fn the_rendezvous_point_is_set_up_during_the_fetch_unless_that_shortcut_is_off() {
    // From the end of the fetch to the start of ESTABLISH_RENDEZVOUS, or `None` if that came first.
    let lag = |setup: &Setup| {
        let [connection] = run(setup, [Experiment::Connection]);
        let span = |name| connection.waterfall.iter().find(|span| span.name == name).unwrap();
        span("ESTABLISH_RENDEZVOUS").from.checked_sub(span("Fetch descriptor").to)
    };
    let mut setup = setup(3);
    assert_eq!(lag(&setup), None);
    setup.shortcuts.remove(&Shortcut::EarlyRendezvous);
    assert!(lag(&setup).is_some());
}
