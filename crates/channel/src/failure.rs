//! Why a client's request for a stream failed, or one attempt at it
//! (<https://spec.torproject.org/socks-extensions.html>). It is here because events carry it.

use tearless_proto::onion::DescriptorError;
use tearless_proto::relay::EndReason;

use crate::Error;

/// What went wrong with a connection. It never names the destination.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// The host is neither an IP address nor a name that DNS can carry.
    #[error("the host name is malformed")]
    BadName,
    /// The host ends in `.onion`, but is not a version 3 address with the right checksum.
    #[error("the onion address is malformed")]
    BadOnionAddress,
    /// The host ends in `.exit` or `.noconnect`.
    #[error("tor's special names are not supported")]
    SpecialName,
    /// The host would be on an exit's own network.
    #[error("the address is private")]
    PrivateAddress,
    /// The settings, or the flags of the port that was asked, rule the request out for this reason.
    #[error("{0}")]
    Forbidden(&'static str),
    /// The host cannot be mapped, for this reason.
    #[error("{0}")]
    Mapping(&'static str),
    /// A controller has closed the stream, and given this reason.
    #[error("a controller closed the stream")]
    ClosedByController(EndReason),
    /// The instance hosts single onion services, so relays know who it is.
    #[error("an instance that hosts single onion services cannot be a client")]
    NotAnonymous,
    /// The instance has been stopped.
    #[error("the instance has stopped")]
    Stopped,
    /// The service is not running, or has not published yet.
    #[error("no directory has the service's descriptor")]
    NoDescriptor,
    /// The descriptor is invalid, or is for authorised clients and we have no key that opens it.
    #[error(transparent)]
    BadDescriptor(DescriptorError),
    /// One introduction point has refused one attempt.
    #[error("the introduction point does not know the service")]
    IntroductionRefused,
    /// One introduction point is late with INTRODUCE_ACK.
    #[error("the introduction point has not answered yet")]
    AcknowledgementOverdue,
    /// The service was sent one attempt, and is late with its answer.
    #[error("the service has not answered yet")]
    AnswerOverdue,
    /// Every introduction point has refused, or could not be reached.
    #[error("no introduction point reached the service")]
    IntroductionFailed,
    /// The introduction points were reached, but acknowledged nothing.
    #[error("the introduction points did not answer")]
    IntroductionTimedOut,
    /// The service answered none of the attempts.
    #[error("the service did not come to the rendezvous")]
    RendezvousFailed,
    /// The proof of work took too long.
    #[error("the service wants more work than we can do in time")]
    TooMuchWork,
    /// Our settings require the post-quantum upgrade, and the service does not offer it.
    #[error(
        "the onion service lacks the post-quantum upgrade, which the PostQuantum option requires"
    )]
    NotPostQuantum,
    /// A link, a circuit or the stream failed, or the time ran out.
    #[error(transparent)]
    Network(#[from] Error),
}

impl Failure {
    /// The nearest of the reasons for which a stream can end.
    pub fn end_reason(&self) -> EndReason {
        match self {
            Self::Network(Error::Ended(reason)) | Self::ClosedByController(reason) => *reason,
            Self::NoDescriptor => EndReason::RESOLVE_FAILED,
            Self::Network(Error::Timeout)
            | Self::IntroductionTimedOut
            | Self::RendezvousFailed
            | Self::TooMuchWork => EndReason::TIMEOUT,
            _ => EndReason::MISC,
        }
    }
}
