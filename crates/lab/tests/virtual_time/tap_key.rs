//! Authorities of tor 0.4.9.11 demand a TAP key in a relay's descriptor, and later ones are to
//! refuse it. Our relay is listed by both.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tearless_dir::{Documents, directory_server};
use tearless_host::lock;
use tearless_lab::embedded::{HostLink, Node, Settings};
use tearless_relay::Authority;
use tor_checkable::SelfSigned;
use tor_netdoc::doc::routerdesc::RouterDesc;

use crate::world::{UNPADDED, World, relay_place};

/// An authority that takes only one form of descriptor, and never lists its relay.
struct Particular {
    documents: Arc<Documents>,
    wants_tap_key: bool,
    /// For each upload, whether it had a TAP key.
    uploads: Mutex<Vec<bool>>,
}

impl Authority for Particular {
    fn documents(&self) -> Option<Arc<Documents>> {
        Some(self.documents.clone())
    }

    fn receive_descriptor(&self, text: &str) -> bool {
        assert!(RouterDesc::parse(text).unwrap().check_signature().is_ok());
        let has_tap_key = text.contains("\nonion-key\n");
        lock(&self.uploads).push(has_tap_key);
        has_tap_key == self.wants_tap_key
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_follows_the_consensus_on_its_tap_key_unless_an_authority_refuses_that() {
    let params = [&UNPADDED[..], &[("publish-dummy-tap-key", 0)]].concat();
    let world = World::start(4, &params, |_| {}).await;
    let settings = |number: u8| {
        let place = relay_place(number);
        let host = world.memory.host(place.listen.ip(), HostLink::default());
        let home = world.path(&format!("extra{number}"));
        Settings::new(host, world.embedded.authorities().clone(), &home, place).unwrap()
    };
    // The first upload comes before the relay has a consensus, and the last after.
    let cases: [(u8, bool, &[bool], &[bool]); 2] =
        [(100, true, &[true], &[false, true]), (102, false, &[true, false], &[false, false])];
    for (number, wants_tap_key, first, last) in cases {
        let documents = world.embedded.documents().unwrap();
        let authority =
            Arc::new(Particular { documents, wants_tap_key, uploads: Mutex::default() });
        let mut front = settings(number);
        front.relay.authority = Some(authority.clone());
        let front = Node::start(front).await.unwrap();

        let mut relay = settings(number + 1);
        let server = directory_server(&[relay_place(number).listen], *front.target.identity());
        relay.network.authorities.servers = vec![server];
        let _relay = Node::start(relay).await.unwrap();
        tokio::time::sleep(Duration::from_secs(7 * 60)).await;
        let uploads = lock(&authority.uploads);
        assert!(uploads.starts_with(first) && uploads.ends_with(last), "{uploads:?}");
    }
}
