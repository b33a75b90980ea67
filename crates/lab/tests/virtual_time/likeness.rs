//! What our circuits share with tor's over time, and what a relay cannot talk us into.

use std::time::Duration;

use tearless_channel::Role;
use tearless_circuits::{Config, PostQuantum};
use tearless_dir::Authorities;
use tearless_lab::embedded::HostLink;
use tearless_proto::handshake::Protection;
use tokio::time::sleep;

use crate::world::{ECHO, Visitor, World, round_trip};

const SECOND: Duration = Duration::from_secs(1);

fn open_circuits(visitor: &Visitor, role: Role) -> usize {
    let circuits = visitor.network.circuits();
    circuits.iter().filter(|(_, circuit)| circuit.role() == role).count()
}

/// Every relay here advertises `PqUpgrade`, as one that hunts for Tearless would. Without the pin,
/// the visitor is in the position of one on the public network.
#[tokio::test(start_paused = true)]
async fn a_relay_that_advertises_the_upgrade_is_not_asked_for_it_unless_the_operator_wants_that() {
    let mut world = World::start(8, &[], |_| {}).await;
    let address = world.service().await;
    for (post_quantum, is_pinned, post_quantum_relays, is_upgraded) in [
        (PostQuantum::Auto, false, None, false),
        (PostQuantum::Required, false, None, false),
        (PostQuantum::Auto, false, Some(true), true),
        (PostQuantum::Auto, true, None, true),
        (PostQuantum::Auto, true, Some(false), false),
    ] {
        let host = world.new_host(HostLink::default());
        let pin = host.authorities.pin.filter(|_| is_pinned);
        let authorities = Authorities { pin, ..host.authorities.clone() };
        let config = Config { authorities, post_quantum, post_quantum_relays, ..host };
        let visitor = Visitor::start(config, Default::default());
        round_trip(&mut visitor.connect(&address, ECHO).await.unwrap()).await;

        let view = visitor.network.directory().view().await;
        assert!(view.relays().all(|relay| relay.capabilities.post_quantum));
        let circuits = visitor.network.circuits();
        for (_, circuit) in circuits.iter().filter(|(_, it)| it.role() != Role::Directory) {
            for hop in circuit.hops().iter().take(circuit.path().len()) {
                assert_eq!(hop.protection != Protection::Classical, is_upgraded, "{hop}");
            }
        }
        let service = *visitor.client.circuits()[0].hops().last().unwrap();
        assert_eq!(service.protection, Protection::Hybrid);
    }
}

/// A middle's padding takes 7 to 90 ms. The acknowledgement comes from two hops beyond it, so it is
/// first if links take no time, and last if each takes 25 ms.
#[tokio::test(start_paused = true)]
async fn used_circuits_stay_open_for_as_long_as_tors_do() {
    let off = ("circpad_padding_disabled", 1);
    let reduced = ("circpad_padding_reduced", 1);
    for (delay, params, circuit_padding, introductions) in [
        (0, None, true, 1),
        (25, None, true, 0),
        (0, None, false, 0),
        (0, Some(off), true, 0),
        (0, Some(reduced), true, 0),
    ] {
        let delay = Duration::from_millis(delay);
        let mut world = World::public_with(8, delay, params.as_slice(), |_| {}).await;
        let address = world.service().await;
        let mut config = Config { circuit_padding, ..world.new_host(world.wire) };
        // A second try would leave circuits of its own.
        config.tuning.learned_timeouts = false;
        let visitor = Visitor::start(config, Default::default());
        let mut stream = visitor.connect(&address, ECHO).await.unwrap();
        let roles = [Role::ClientDirectory, Role::ClientIntroduction];
        let open = || roles.map(|role| open_circuits(&visitor, role));

        sleep(SECOND).await;
        assert_eq!(open(), [1, introductions], "{delay:?} {params:?}");
        sleep(590 * SECOND).await;
        assert_eq!(open(), [1, introductions]);
        sleep(45 * SECOND).await;
        assert_eq!(open(), [0, 0]);
        round_trip(&mut stream).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_identity_closes_the_used_circuits_at_the_next_sweep() {
    let mut world = World::start(8, &[], |_| {}).await;
    let address = world.service().await;
    let visitor = world.visitor(HostLink::default()).await;
    let _stream = visitor.connect(&address, ECHO).await.unwrap();
    sleep(60 * SECOND).await;
    assert!(open_circuits(&visitor, Role::ClientDirectory) > 0);
    visitor.network.new_identity();
    sleep(32 * SECOND).await;
    for role in [Role::ClientDirectory, Role::ClientIntroduction] {
        assert_eq!(open_circuits(&visitor, role), 0);
    }
}
