//! TLS links to relays, and the circuits and streams that run over them
//! (<https://spec.torproject.org/tor-spec/channels.html>).
//!
//! One task owns each link, and one each circuit. Cells move between them in batches through
//! bounded queues, and a link never waits for a circuit. `tearless-circuits` chooses the paths.

mod budget;
mod circuit;
mod error;
pub mod events;
mod failure;
pub mod http;
pub mod link;
mod splice;

pub use budget::{Budget, VisitorPermit};
pub use circuit::{Circuit, CircuitList, CircuitPlan, Launch, Loan, Stream, StreamIo, TokenTiming};
pub use error::Error;
pub use events::{Phase, Role};
pub use failure::Failure;
pub use splice::splice;
