//! What happens on a link apart from its circuits: the opening handshake, and padding.

mod certs;
mod credentials;
#[cfg(test)]
pub(crate) mod fuzz;
mod greeting;
mod initiator;
mod padding;
mod responder;

pub use credentials::{Credentials, EXPORTER_LABEL, certify, random_host, random_server_name};
pub use initiator::{Authentication, Established, Initiator};
pub use padding::{Padding, PaddingLevel};
pub use responder::{Accepted, Responder};
