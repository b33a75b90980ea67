//! What the tests are made of: a [`Scene`] starts daemons on a network, and a [`Pair`] is a client
//! and a service whose streams the test holds at both ends.

mod bridge;
mod controller;
pub mod dns;
mod observer;
mod packets;
mod pair;
mod programs;
pub mod proxy;
mod scene;
pub mod traffic;

use std::thread;
use std::time::{Duration, Instant};

use tearless_lab::{Daemon, Endpoint, Server, Socks};

pub use bridge::StockBridge;
pub use controller::{Controller, controlled};
pub use observer::{Observer, build_despite_overload};
pub use packets::Enclosure;
pub use pair::{Pair, Stream};
pub use programs::{Running, debian, unpacked};
pub use scene::{Implementation, Scene, TEARLESS, fetch, host, stock_tor};

/// How long anything may take. Every test runs at once, on what may be two cores.
pub const PATIENCE: Duration = Duration::from_secs(150);

/// Well formed, from the examples in rend-spec, and hosted by nobody on a private network.
pub const UNHOSTED: &str = "pg6mmjiyjmcrsslvykfwnntlaru7p5svn6y2ymmju6nubxndf4pscryd.onion";

/// Waits until `condition` holds, and fails the test if that takes too long.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(200));
    }
}

/// Waits for a line that a daemon may write a moment after the test has seen what it reports.
#[track_caller]
pub fn wait_for_log(daemon: &Daemon, text: &str) {
    eventually(|| daemon.log().contains(text));
}

/// The same proxy under new credentials, whose streams share a circuit with no earlier one.
pub fn on_a_new_circuit(socks: &Socks) -> Socks {
    socks.with_credentials(&rand::random::<u64>().to_string(), "-")
}

/// For one of several tries, each on a new circuit. If a request reaches an introduction point as
/// that closes, stock tor waits for an answer longer than a test does.
pub fn for_one_try(socks: &Socks) -> Socks {
    on_a_new_circuit(socks).with_timeout(PATIENCE / 5)
}

/// A backend that sends back whatever it receives.
pub fn echo_server() -> Server {
    Server::start(Endpoint::Tcp(0), |it| drop(std::io::copy(&mut &it, &mut &it))).unwrap()
}

pub fn port_of(endpoint: &Endpoint) -> u16 {
    let Endpoint::Tcp(port) = endpoint else { panic!("{endpoint} has no port") };
    *port
}

/// Makes a module of three tests from `fn(client, service)`: one for each pairing with Tearless.
macro_rules! for_each_pairing {
    ($case:ident) => {
        mod $case {
            use crate::harness::Implementation::{Ours, Stock};

            #[test]
            fn stock_to_ours() {
                super::$case(Stock, Ours);
            }

            #[test]
            fn ours_to_stock() {
                super::$case(Ours, Stock);
            }

            #[test]
            fn ours_to_ours() {
                super::$case(Ours, Ours);
            }
        }
    };
}
pub(crate) use for_each_pairing;
