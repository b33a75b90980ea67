//! What happens on a link apart from its circuits: the opening handshake, and padding.

mod certs;
mod initiator;
mod padding;

pub use initiator::{Established, Initiator};
pub use padding::{Padding, PaddingLevel};
