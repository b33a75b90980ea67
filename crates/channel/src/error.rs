//! Why a link, circuit or stream failed.

use std::io;

use tearless_dir::PathError;
use tearless_proto::Violation;
use tearless_proto::circuit::UsageError;
use tearless_proto::relay::EndReason;

/// A failure in the network. Its text never names a destination.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The connection to the first relay failed.
    #[error("the connection to the relay failed: {0}")]
    Link(String),
    /// No connection could be made, for a reason in this machine or its own network.
    #[error("no relay can be dialled from here: {0}")]
    Local(String),
    /// A peer broke the protocol.
    #[error(transparent)]
    Violation(#[from] Violation),
    /// The circuit was asked for something that it cannot do.
    #[error(transparent)]
    Usage(#[from] UsageError),
    /// No path could be chosen.
    #[error(transparent)]
    Path(#[from] PathError),
    /// `PostQuantum strict` rules out a relay of the path.
    #[error("PostQuantum is strict, and a relay has no post-quantum key that the authority lists")]
    NotPostQuantum,
    /// A relay or the peer destroyed the circuit.
    #[error("the circuit was destroyed")]
    Destroyed,
    /// We closed the circuit.
    #[error("the circuit is closed")]
    Closed,
    /// The circuit held too much unprocessed data.
    #[error("the circuit was dropped to save memory")]
    Overloaded,
    /// An answer did not come in time.
    #[error("timed out")]
    Timeout,
    /// The stream was refused, or has ended.
    #[error("the stream ended: {0}")]
    Ended(EndReason),
    /// A directory's reply is unusable.
    #[error("the directory's reply is {0}")]
    BadReply(&'static str),
    /// A directory answered with this HTTP status instead of 200.
    #[error("the directory answered with status {0}")]
    Status(u16),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Link(error.to_string())
    }
}

impl From<tokio::time::error::Elapsed> for Error {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Timeout
    }
}
