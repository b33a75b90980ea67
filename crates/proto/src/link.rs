//! What happens on a link apart from its circuits: the opening handshake
//! (<https://spec.torproject.org/tor-spec/negotiating-channels.html>), and padding. The
//! specification calls a link a channel.
//!
//! [`Initiator`] and [`Responder`] are the two sides of the handshake, which follows that of TLS. A
//! relay needs [`Credentials`] for either side, and a client needs none.

mod certs;
mod credentials;
#[cfg(test)]
pub(crate) mod fuzz;
mod initiator;
mod negotiation;
mod padding;
mod responder;

pub use credentials::{Credentials, EXPORTER_LABEL, certify, random_host, random_server_name};
pub use initiator::{Authentication, Established, Initiator};
pub use padding::{Padding, PaddingLevel};
pub use responder::{Accepted, Responder};
