//! Relay messages: what the two ends of a hop say to each other (tor-spec, section 6).

mod format;
mod stream;

pub use format::{Command, Format, Message, StreamId};
pub use stream::{Answer, Begin, EndReason, IpPreference};
