//! What the screen shows of reports that are made up for the purpose.

use std::time::{Duration, Instant};

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use tearless_daemon::status::{
    Cause, ClusterReport, LimitReport, MemberReport, PassCounts, Problem, Report, ServiceReport,
    State, Timed,
};

use super::screen::Screen;

/// A service after so many seconds of a flood.
fn flooded(seconds: u64) -> ServiceReport {
    let requests = [("queued", 4000), ("shed", 700), ("forged", 300), ("launched", 250)];
    ServiceReport {
        address: "flooded.onion".into(),
        state: State::Degraded,
        problems: vec![Problem { cause: Cause::Load, text: "it is under load".into() }],
        limit: Some(LimitReport {
            kind: "cpu".into(),
            reason: "busy".into(),
            remedy: "Act.".into(),
        }),
        requests: requests.map(|(outcome, rate)| (outcome.into(), rate * seconds)).into(),
        visits: Timed { count: 4 * seconds, total_ms: 2400 * seconds },
        suggested_effort: Some(16),
        passes: Some(PassCounts { price: Some(46), hourly_cap: 6000, ..PassCounts::default() }),
        bytes_read: 2_500_000 * seconds,
        ..ServiceReport::default()
    }
}

/// That service in a cluster of 64, after 499 calm ones.
fn crowded(seconds: u64) -> Vec<ServiceReport> {
    let member = |number: u64| MemberReport {
        id: format!("member{number:02}"),
        health: if number == 40 { "backend_down" } else { "serving" }.into(),
        launched: 10 * seconds,
        ..MemberReport::default()
    };
    let calm = |number| ServiceReport {
        address: format!("calm{number}.onion"),
        state: State::Reachable,
        ..ServiceReport::default()
    };
    let cluster = ClusterReport { members: (0..64).map(member).collect(), ..Default::default() };
    let clustered = ServiceReport { cluster: Some(cluster), ..flooded(seconds) };
    (0..499).map(calm).chain([clustered]).collect()
}

/// A screen that has had a report each second, and the time of the last.
fn watching(seconds: u64, services: impl Fn(u64) -> Vec<ServiceReport>) -> (Screen, Instant) {
    let report = |second| Report { services: services(second), ..Report::default() };
    let mut now = Instant::now();
    let mut screen = Screen::new(report(0), now);
    for second in 1..=seconds {
        now += Duration::from_secs(1);
        screen.take(report(second), now);
    }
    (screen, now)
}

/// The screen without its colours, and with single spaces.
fn shown(screen: &Screen, width: u16, height: u16) -> String {
    let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
    screen.draw(&mut buffer);
    let rows = buffer.content.chunks(usize::from(width).max(1));
    let rows = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
    rows.map(|row| {
        row.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ") + "\n"
    })
    .collect()
}

#[track_caller]
fn assert_shows(screen: &Screen, texts: &[&str]) {
    let shown = shown(screen, 80, 24);
    for text in texts {
        assert!(shown.contains(text), "no {text:?} in\n{shown}");
    }
}

#[test]
fn a_small_screen_without_colour_has_the_health_the_limit_and_every_graph() {
    let (screen, _) = watching(5, |second| vec![flooded(second)]);
    let words = ["DEGRADED flooded.onion", "Why it is under load", "CPU: busy", "To do Act."];
    assert_shows(&screen, &words);
    assert_shows(
        &screen,
        &["arrived 5.0k", "launched 250", "shed 700", "refused 300", "dropped 0"],
    );
    assert_shows(&screen, &["served/s 4", "effort 16", "visit 600", "backend -", "sent 2.5M"]);
    assert_shows(
        &screen,
        &["redeemed 0", "pow, at an effort of 46 each; 0 of 6000 this hour", "█"],
    );
}

#[test]
fn among_hundreds_of_services_and_dozens_of_members_those_in_trouble_come_first() {
    let (mut screen, _) = watching(3, crowded);
    let totals = "63 of 64 serving 0 0 640 0";
    assert_shows(
        &screen,
        &["Service 1 of 500", "DEGRADED flooded", totals, "member40 backend down"],
    );
    assert_shows(&screen, &["received 0", "backend -"]);
    let has_last_member = |_| {
        screen.show_more_members();
        shown(&screen, 80, 24).contains("member63")
    };
    assert!((0..64).any(has_last_member));
    screen.move_choice(isize::MAX);
    screen.move_choice(-1);
    assert_shows(&screen, &["Service 499 of 500", "> calm497", "REACHABLE calm497.onion"]);
    screen.move_choice(isize::MIN);
    screen.note_absence("gone".into(), Instant::now());
    let stale = shown(&screen, 80, 24);
    assert!(!stale.contains("serving") && !stale.contains("degraded"), "{stale}");
}

#[test]
fn a_daemon_that_has_gone_gives_no_advice_and_its_return_makes_no_spike() {
    let (mut screen, now) = watching(5, |second| vec![flooded(second)]);
    screen.note_absence("the daemon has stopped".into(), now + Duration::from_secs(1));
    assert_shows(&screen, &["NO DAEMON", "the daemon has stopped", "arrived -"]);
    assert!(!shown(&screen, 80, 24).contains("Act."));
    // It has been frozen, and then a reload starts its counts again.
    for (second, total) in [(2, 900), (3, 0), (4, 1)] {
        let report = Report { services: vec![flooded(total)], ..Report::default() };
        screen.take(report, now + Duration::from_secs(second));
    }
    assert_shows(&screen, &["DEGRADED", "arrived 5.0k"]);
    assert_eq!(shown(&screen, 80, 24).matches("5.0k").count(), 2, "the peak has changed");
}

#[test]
fn no_size_and_no_text_breaks_the_screen() {
    let hostile = "\x1b[2J\x1b]0;title\x07\u{9b}31m\u{202e}\r宽".repeat(9);
    let (screen, _) = watching(2, |second| {
        let mut services = crowded(second).split_off(497);
        let service = &mut services[2];
        service.directory = Some(hostile.clone());
        service.problems[0].text = hostile.clone();
        let member = &mut service.cluster.as_mut().unwrap().members[40];
        member.id = hostile.clone();
        member.health = hostile.clone();
        member.open_circuits = usize::MAX;
        services
    });
    let (empty, _) = watching(1, |_| Vec::new());
    assert_shows(&empty, &["It hosts no onion service.", "0 earned, 0 spent, 0 lost"]);
    for width in [0, 1, 2, 11, 39, 43, 80, 700] {
        for height in [0, 1, 2, 5, 13, 24, 90] {
            let text = shown(&screen, width, height) + &shown(&empty, width, height);
            assert!(!text.contains(|c: char| c == '\u{202e}' || (c.is_control() && c != '\n')));
        }
    }
}
