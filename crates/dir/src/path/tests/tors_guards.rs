//! Taking over the guards in tor's `state` file. The tests against stock tor have one that it
//! wrote.

use data_encoding::HEXUPPER;

use super::*;

/// The relays in `sample`, in that order, each with how many days ago it was confirmed.
pub(super) fn write_state(directory: &TempDir, sample: &[(u8, Option<u32>)]) -> String {
    let date = |days: u32| {
        let text = humantime::format_rfc3339_seconds(SystemTime::now() - days * DAY).to_string();
        text.replace('Z', "")
    };
    let line = |(position, &(number, confirmed)): (usize, &(u8, Option<u32>))| {
        let confirmed =
            confirmed.map(|days| format!("confirmed_on={} confirmed_idx={days}", date(days)));
        format!(
            "Guard in=default rsa_id={} sampled_on={} sampled_idx={position} listed=1 {}\n",
            HEXUPPER.encode(&[number; 20]),
            date(70),
            confirmed.unwrap_or_default(),
        )
    };
    let text: String = sample.iter().enumerate().map(line).collect();
    std::fs::write(directory.path().join("state"), &text).unwrap();
    text
}

/// The first `count` guards that are tried when each fails.
async fn order(paths: &Paths, view: &View, count: usize) -> Vec<u8> {
    let mut tried = Vec::new();
    for _ in 0..count {
        let path = pick(paths, view, Purpose::Rendezvous);
        tried.push(numbers(&path)[0]);
        path.guard.failed(Instant::now());
        settle().await;
    }
    tried
}

#[tokio::test]
async fn tors_guards_are_tried_in_tors_order_and_expire_by_its_dates() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    // Relay 99 is not listed, and relay 23 has served its time.
    let sample =
        [(21, None), (99, Some(3)), (23, Some(65)), (35, Some(40)), (27, Some(1)), (22, None)];
    let text = write_state(&directory, &sample);
    for _restart in 0..2 {
        let paths = open(&directory, &view).await;
        assert_eq!(order(&paths, &view, 4).await, [35, 27, 21, 22]);
        paths.save().unwrap();
    }
    assert_eq!(std::fs::read_to_string(directory.path().join("state")).unwrap(), text);
}

#[tokio::test]
async fn a_guard_of_tors_that_is_unlisted_just_now_is_used_when_it_returns() {
    let directory = TempDir::new().unwrap();
    write_state(&directory, &[(25, Some(3)), (26, Some(2))]);
    let without = testnet::construct_custom_netdir(|index, relay, _| relay.omit_rs = index == 25);
    let without = view_of(without.unwrap());
    let with = view(&HashSet::new());
    let paths = open(&directory, &without).await;
    assert_eq!(use_guard(&paths, &without).await, 26);
    paths.guards().update(with.clone());
    settle().await;
    assert_eq!(use_guard(&paths, &with).await, 25);
}

#[tokio::test]
async fn a_guard_whose_microdescriptor_is_missing_is_kept_and_used_when_that_arrives() {
    let directory = TempDir::new().unwrap();
    write_state(&directory, &[(25, Some(3)), (26, Some(2))]);
    let without = testnet::construct_custom_netdir(|index, relay, _| relay.omit_md = index == 25);
    let without = view_of(without.unwrap());
    for _restart in 0..2 {
        let paths = open(&directory, &without).await;
        assert!(!paths.guards().are_described_by(&without));
        let path = paths.pick(&without, Purpose::Rendezvous, SystemTime::now(), &mut rand::rng());
        // The algorithm either waits for it, or uses the next guard meanwhile.
        assert!(path.ok().is_none_or(|path| numbers(&path)[0] == 26));
        paths.save().unwrap();
    }
    let with = view(&HashSet::new());
    let paths = open(&directory, &with).await;
    assert_eq!(use_guard(&paths, &with).await, 25);
}

#[tokio::test]
async fn a_missing_microdescriptor_of_a_guard_that_is_not_primary_holds_nothing_up() {
    let directory = TempDir::new().unwrap();
    write_state(&directory, &[(21, Some(5)), (23, Some(4)), (27, Some(3)), (25, Some(2))]);
    let without = testnet::construct_custom_netdir(|index, relay, _| relay.omit_md = index == 25);
    let without = view_of(without.unwrap());
    let paths = open(&directory, &without).await;
    assert_eq!(use_guard(&paths, &without).await, 21);
}

#[tokio::test]
async fn our_own_guards_come_before_tors_but_an_empty_file_of_ours_does_not() {
    let directory = TempDir::new().unwrap();
    let view = view(&HashSet::new());
    let clock = tearless_host::Clock::default();
    Guards::open(directory.path(), clock).unwrap().save().unwrap();
    for tors in [24, 29] {
        write_state(&directory, &[(tors, Some(1))]);
        let paths = open(&directory, &view).await;
        assert_eq!(use_guard(&paths, &view).await, 24);
        paths.save().unwrap();
    }
}
