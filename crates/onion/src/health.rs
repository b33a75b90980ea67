//! Whether a service is reachable, degraded or down, and why.
//!
//! [`Service::health`](crate::Service::health) gives the verdict at any moment, and
//! [`EventKind::Health`](crate::events::EventKind::Health) tells of each change when it happens.
//!
//! ```no_run
//! use tearless_onion::events::EventKind;
//!
//! # async fn example(tor: tearless_onion::Tor) {
//! let mut events = tor.events();
//! loop {
//!     if let Ok(EventKind::Health(_, health)) = events.next().await.map(|event| event.kind) {
//!         println!("A service is {health}.");
//!     }
//! }
//! # }
//! ```

mod load;
mod monitor;
mod verdict;

pub(crate) use monitor::Monitor;
pub use tearless_channel::events::{Cause, Health, Problem, State};
