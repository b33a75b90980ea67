//! Each ban under the public network's parameters, at the exact point where tor imposes it.

use std::net::Ipv4Addr;

use tokio::time::advance;

use super::*;

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const OTHER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const MINUTE: Duration = Duration::from_secs(60);

fn public_with(options: &[(&str, i32)]) -> DosMitigation {
    let consensus = Params::from_iter([
        ("DoSCircuitCreationEnabled", 1),
        ("DoSCircuitCreationBurst", 60),
        ("DoSCircuitCreationRate", 2),
        ("DoSCircuitCreationMinConnections", 2),
        ("DoSConnectionEnabled", 1),
        ("DoSConnectionMaxConcurrentCount", 50),
        ("dos_num_circ_max_outq", 5),
    ]);
    let rules = Rules::new(&consensus, &options.iter().copied().collect());
    DosMitigation::new(rules, Clock::virtual_from(UNIX_EPOCH))
}

fn connect(relay: &DosMitigation, count: usize) -> Vec<CountedConnection> {
    (0..count).filter_map(|_| relay.admit_connection(CLIENT)).collect()
}

fn circuits(relay: &DosMitigation, count: usize) -> usize {
    (0..count).filter(|_| relay.admit_circuit(CLIENT)).count()
}

#[tokio::test(start_paused = true)]
async fn an_empty_bucket_is_an_offence_only_with_a_second_connection() {
    let relay = public_with(&[]);
    let _first = connect(&relay, 1);
    assert_eq!(circuits(&relay, 1000), 1000);
    assert!(!relay.has_banned(CLIENT));
    let second = connect(&relay, 1);
    assert_eq!(circuits(&relay, 1), 0);
    drop(second);
    advance(59 * MINUTE).await;
    assert_eq!(circuits(&relay, 1), 0, "closing the connection ends no ban");
    let _other = relay.admit_connection(OTHER);
    assert!(relay.admit_circuit(OTHER));
    advance(31 * MINUTE).await;
    assert_eq!(circuits(&relay, 1), 1);
    assert!(relay.has_banned(CLIENT) && !relay.has_banned(OTHER));
}

#[tokio::test(start_paused = true)]
async fn the_last_token_earns_the_ban_and_asking_on_renews_it() {
    let relay = public_with(&[]);
    let _connections = connect(&relay, 2);
    assert_eq!(circuits(&relay, 100), 59);
    for _ in 0..3 {
        advance(59 * MINUTE).await;
        assert_eq!(circuits(&relay, 60), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn connections_are_limited_in_number_and_in_rate() {
    let relay = public_with(&[]);
    let mut held = Vec::new();
    for _ in 0..10 {
        held.extend(connect(&relay, 10));
        advance(Duration::from_secs(1)).await;
    }
    assert_eq!((held.len(), relay.connections_from(CLIENT)), (51, 51));
    assert!(!relay.has_banned(CLIENT));
    drop(held);

    assert_eq!(connect(&relay, 45).len(), 40);
    advance(24 * 60 * MINUTE).await;
    assert!(connect(&relay, 1).is_empty() && relay.admit_connection(OTHER).is_some());
    advance(12 * 60 * MINUTE).await;
    assert_eq!(connect(&relay, 45).len(), 40, "a second ban can follow the first");
}

#[tokio::test(start_paused = true)]
async fn the_fifth_outward_overflow_earns_a_ban() {
    let relay = public_with(&[]);
    let _connection = connect(&relay, 1);
    for _ in 0..5 {
        assert_eq!(circuits(&relay, 1), 1);
        relay.blame_for_overflow(CLIENT);
        advance(120 * MINUTE * u32::from(!relay.has_banned(CLIENT))).await;
    }
    assert_eq!(circuits(&relay, 1), 0);
}

#[tokio::test(start_paused = true)]
async fn nobody_is_banned_unless_the_consensus_asks_and_the_torrc_allows() {
    let lifted = public_with(&[("DoSCircuitCreationEnabled", 0), ("DoSConnectionEnabled", 0)]);
    let unasked =
        DosMitigation::new(Rules::new(&Params::default(), &Params::default()), Clock::default());
    for relay in [lifted, unasked] {
        let connections = connect(&relay, 200);
        (0..10).for_each(|_| relay.blame_for_overflow(CLIENT));
        assert_eq!((connections.len(), circuits(&relay, 200)), (200, 200));
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_addresses_neither_fills_memory_nor_ends_a_ban() {
    let relay = public_with(&[]);
    drop(connect(&relay, 40));
    for number in 0..=MAX_ADDRESSES as u32 {
        relay.admit_connection(Ipv4Addr::from_bits(number).into());
    }
    assert!(lock(&relay.0).records.len() < MAX_ADDRESSES);
    assert!(connect(&relay, 1).is_empty());
}
