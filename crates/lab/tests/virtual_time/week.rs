//! A service through a week of time periods and shared random values, while relays come and go.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use tearless_lab::embedded::{HostLink, Node, Settings};

use crate::world::{ECHO, HOUR, UNPADDED, World, relay_place, round_trip};

const RELAYS: u8 = 9;

#[tokio::test(start_paused = true)]
async fn a_service_stays_reachable_for_a_week_while_relays_come_and_go() {
    // Onion keys rotate within the week.
    let rotation = [("onion-key-rotation-days", 3), ("onion-key-grace-period-days", 2)];
    let params = [UNPADDED, rotation].concat();
    let mut world = World::public_with(RELAYS, Duration::ZERO, &params, |_| {}).await;
    let address = world.service().await;
    let services_ip = world.latest_address();
    let regular = world.visitor(HostLink::default()).await;

    let mut numbers: VecDeque<u8> = (0..RELAYS).collect();
    let mut newcomers = RELAYS..;
    let mut away = None;
    let mut periods = HashSet::new();
    let mut random_values = HashSet::new();
    let mut onion_keys = HashSet::new();
    // Five hours apart, the visits fall at every stage of the day.
    for visit in 0..34 {
        tokio::time::sleep(5 * HOUR).await;
        if visit % 2 == 0 {
            // The oldest relay crashes. In its place comes a new one, or the last to crash.
            let gone = numbers.pop_front().unwrap();
            world.memory.switch_off(relay_place(gone).listen.ip());
            world.embedded.relays().remove(0);
            let number =
                away.replace(gone).filter(|_| visit % 4 == 0).or_else(|| newcomers.next()).unwrap();
            let place = relay_place(number);
            let directory = world.path(&format!("relay{number}"));
            let host = world.memory.host(place.listen.ip(), HostLink::default());
            let settings =
                Settings::new(host, world.embedded.authorities().clone(), &directory, place);
            world.embedded.relays().push(Node::start(settings.unwrap()).await.unwrap());
            numbers.push_back(number);
        }

        let newcomer = world.visitor(HostLink::default()).await;
        for (name, visitor) in [("regular", &regular), ("newcomer", &newcomer)] {
            let stream = visitor.connect(&address, ECHO).await;
            round_trip(
                &mut stream
                    .unwrap_or_else(|reply| panic!("visit {visit}: the {name} got {reply:#x}")),
            )
            .await;
        }
        assert!(!world.embedded.has_banned(services_ip));
        let view = newcomer.network.directory().view().await;
        periods.insert(view.time_period().interval_num());
        onion_keys.extend(view.relays().map(|relay| (*relay.identity(), relay.onion_key)));
        let consensus = world.embedded.consensus();
        random_values.extend(
            consensus
                .lines()
                .find(|line| line.starts_with("shared-rand-current"))
                .map(str::to_owned),
        );
    }
    assert!(periods.len() >= 7 && random_values.len() >= 7);
    let identities: HashSet<_> = onion_keys.iter().map(|entry| entry.0).collect();
    assert!(
        identities.len() > 15 && onion_keys.len() > identities.len(),
        "relays came, and keys rotated"
    );
}
