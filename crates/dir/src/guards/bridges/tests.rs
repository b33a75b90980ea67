//! The choice among bridges, with made-up descriptors. Bridge `n` listens on port `n`.

use std::time::Duration;

use tempfile::TempDir;

use super::*;

const NOW: SystemTime = SystemTime::UNIX_EPOCH;
const DAY: Duration = Duration::from_secs(24 * 3600);

fn address(number: u8) -> SocketAddr {
    ([192, 0, 2, 1], u16::from(number)).into()
}

fn identity(number: u8) -> RelayIdentity {
    RelayIdentity { rsa: [number; 20], ed25519: Some([number; 32]) }
}

fn descriptor(number: u8, published: SystemTime) -> BridgeDescriptor {
    BridgeDescriptor {
        identity: identity(number),
        nickname: "bridge".into(),
        published,
        bandwidth: 0,
        digest: rand::random(),
        text: "".into(),
        life: NOW..=published + 5 * DAY,
        onion_key: [9; 32],
        capabilities: Default::default(),
        addresses: vec![[198, 51, 100, 1].into()],
    }
}

fn configure(bridges: &Bridges, numbers: impl IntoIterator<Item = u8>) {
    let line = |number| BridgeLine { address: address(number), identity: None, is_dialable: true };
    bridges.configure(Some(&Vec::from_iter(numbers.into_iter().map(line))), Arc::default(), NOW);
}

fn describe(bridges: &Bridges, number: u8) {
    bridges.receive(address(number), &identity(number), descriptor(number, NOW), NOW).unwrap();
    bridges.note_up(address(number));
}

fn leading(bridges: &Bridges, count: usize) -> Vec<u8> {
    bridges.leading(count).unwrap().iter().map(|bridge| bridge.address.port() as u8).collect()
}

/// Nine bridges of which nothing is known, and their order.
fn nine(directory: &TempDir) -> (Bridges, Vec<u8>) {
    let bridges = Bridges::open(directory.path(), NOW).unwrap();
    configure(&bridges, 1..=9);
    let order = leading(&bridges, 9);
    (bridges, order)
}

#[test]
fn the_order_outlasts_a_restart_and_new_bridges_but_not_long_disuse() {
    let directory = TempDir::new().unwrap();
    let (bridges, order) = nine(&directory);
    order.iter().for_each(|&number| describe(&bridges, number));
    bridges.configure(None, Arc::default(), NOW);
    assert!(bridges.leading(1).is_none() && bridges.at(address(1)).is_none());
    bridges.save(NOW + DAY).unwrap();

    let restarted = Bridges::open(directory.path(), NOW).unwrap();
    configure(&restarted, (1..=20).filter(|number| *number != order[0]));
    assert_eq!(leading(&restarted, 8), order[1..]);

    bridges.save(NOW + 6 * DAY).unwrap();
    assert!(!std::fs::read_to_string(directory.path().join(NAME)).unwrap().contains("192.0.2.1"));
}

#[test]
fn a_quicker_bridge_takes_nobodys_place_but_one_that_never_worked_goes_last() {
    let directory = TempDir::new().unwrap();
    let (bridges, order) = nine(&directory);
    describe(&bridges, order[5]);
    assert_eq!(leading(&bridges, 2), order[..2]);
    assert_eq!(bridges.directories(3, NOW).unwrap().len(), 1);

    bridges.note_down(address(order[0]), Instant::now());
    describe(&bridges, order[0]);
    assert_eq!(leading(&bridges, 9), [&order[1..], &order[..1]].concat());
}

#[test]
fn an_outage_ends_at_the_same_bridges_and_a_dead_one_is_left_until_it_returns() {
    let directory = TempDir::new().unwrap();
    let (bridges, order) = nine(&directory);
    order.iter().for_each(|&number| describe(&bridges, number));
    order.iter().for_each(|&number| bridges.note_down(address(number), Instant::now()));
    assert!(leading(&bridges, 2).is_empty());
    bridges.note_up(address(order[7]));
    assert_eq!(leading(&bridges, 2), order[..2]);

    bridges.note_down(address(order[0]), Instant::now());
    bridges.note_up(address(order[2]));
    assert_eq!(leading(&bridges, 2), order[1..3]);
    bridges.note_up(address(order[0]));
    assert_eq!(leading(&bridges, 2), order[..2]);
}

#[tokio::test(start_paused = true)]
async fn a_dial_from_an_outage_that_fails_after_it_costs_no_bridge_its_place() {
    let directory = TempDir::new().unwrap();
    let (bridges, order) = nine(&directory);
    order.iter().for_each(|&number| describe(&bridges, number));
    let old_dial = Instant::now();
    order.iter().for_each(|&number| bridges.note_down(address(number), old_dial));
    tokio::time::sleep(Duration::from_secs(5)).await;
    bridges.note_up(address(order[7]));
    assert!(bridges.were_retried_since(old_dial));

    bridges.note_down(address(order[0]), old_dial);
    assert_eq!(leading(&bridges, 2), order[..2]);
    bridges.note_down(address(order[0]), Instant::now());
    assert_eq!(leading(&bridges, 2), order[1..3]);
}

#[test]
fn a_descriptor_of_another_relay_an_expired_one_and_an_older_one_are_not_taken() {
    use BridgeDescriptorError::{Untimely, WrongIdentity};
    let directory = TempDir::new().unwrap();
    let (bridges, _) = nine(&directory);
    let receive = |proven, descriptor, now| {
        let news = bridges.receive(address(1), &identity(proven), descriptor, now);
        news.map(|news| news.is_some())
    };
    assert_eq!(receive(1, descriptor(2, NOW), NOW), Err(WrongIdentity));
    assert_eq!(receive(1, descriptor(1, NOW), NOW + 6 * DAY), Err(Untimely));
    assert_eq!(receive(1, descriptor(1, NOW + DAY), NOW + DAY), Ok(true));
    assert_eq!(receive(1, descriptor(1, NOW), NOW + DAY), Ok(false));
    // The line has no fingerprint, but the first answer has settled who is at its address.
    assert_eq!(receive(2, descriptor(2, NOW + DAY), NOW + DAY), Err(WrongIdentity));

    let bridge = bridges.at(address(1)).unwrap();
    assert_eq!(bridge.target(NOW + DAY).unwrap().specifiers.addresses(), [address(1)]);
    assert!(bridge.target(NOW + 7 * DAY).is_none());
}

#[test]
fn two_lines_of_one_bridge_take_one_place() {
    let directory = TempDir::new().unwrap();
    let (bridges, order) = nine(&directory);
    describe(&bridges, order[0]);
    let same = descriptor(order[0], NOW);
    bridges.receive(address(order[1]), &identity(order[0]), same, NOW).unwrap();
    assert_eq!(leading(&bridges, 2), [order[0], order[2]]);
}
