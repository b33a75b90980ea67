//! What the tests are made of: a [`Scene`] starts daemons on a network, and a [`Pair`] is a client
//! and a service whose streams the test holds at both ends.

pub mod dns;
mod observer;
mod pair;
mod scene;
pub mod traffic;

use std::thread;
use std::time::{Duration, Instant};

pub use observer::Observer;
pub use pair::{Pair, Stream};
pub use scene::{Implementation, Scene, TEARLESS, fetch, host};

/// How long anything may take. Every test runs at once, on what may be two cores.
pub const PATIENCE: Duration = Duration::from_secs(150);

#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(200));
    }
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
