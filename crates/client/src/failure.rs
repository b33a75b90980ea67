//! Why a request failed, and how SOCKS says so (socks-extensions, and proposal 304).

use tearless_channel::Error;
use tearless_proto::onion::DescriptorError;
use tearless_proto::relay::EndReason;
use tor_socksproto::SocksStatus;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    NotAllowed(&'static str),
    #[error("the host name is malformed")]
    BadName,
    #[error("the onion address is malformed")]
    BadOnionAddress,
    #[error("no directory has the service's descriptor")]
    NoDescriptor,
    #[error(transparent)]
    BadDescriptor(DescriptorError),
    #[error("no introduction point reached the service")]
    IntroductionFailed,
    #[error("the introduction points did not answer")]
    IntroductionTimedOut,
    #[error("the service did not come to the rendezvous")]
    RendezvousFailed,
    #[error("the service wants more work than we can do in time")]
    TooMuchWork,
    #[error(
        "the onion service lacks the post-quantum upgrade, which the PostQuantum option requires"
    )]
    NotPostQuantum,
    #[error(transparent)]
    Network(#[from] Error),
}

impl Failure {
    /// The nearest reason for which a stream can end.
    pub(crate) fn end_reason(&self) -> EndReason {
        match self {
            Self::Network(Error::Ended(reason)) => *reason,
            Self::NoDescriptor => EndReason::RESOLVE_FAILED,
            _ if self.status(false) == SocksStatus::TTL_EXPIRED => EndReason::TIMEOUT,
            _ => EndReason::MISC,
        }
    }

    /// The reply code. tor's `extended` codes confuse applications that did not ask for them.
    pub(crate) fn status(&self, extended: bool) -> SocksStatus {
        use SocksStatus as S;
        let (plain, exact) = match self {
            Self::NotAllowed(_) | Self::NotPostQuantum => return S::NOT_ALLOWED,
            Self::BadName => return S::GENERAL_FAILURE,
            Self::Network(error) => return network_status(error),
            Self::BadOnionAddress => (S::GENERAL_FAILURE, S::HS_BAD_ADDRESS),
            Self::NoDescriptor => (S::HOST_UNREACHABLE, S::HS_DESC_NOT_FOUND),
            Self::BadDescriptor(DescriptorError::Restricted) => {
                (S::GENERAL_FAILURE, S::HS_MISSING_CLIENT_AUTH)
            }
            Self::BadDescriptor(DescriptorError::WrongKey) => {
                (S::GENERAL_FAILURE, S::HS_WRONG_CLIENT_AUTH)
            }
            Self::BadDescriptor(_) => (S::HOST_UNREACHABLE, S::HS_DESC_INVALID),
            Self::IntroductionFailed => (S::HOST_UNREACHABLE, S::HS_INTRO_FAILED),
            Self::IntroductionTimedOut => (S::TTL_EXPIRED, S::HS_INTRO_TIMEOUT),
            Self::RendezvousFailed | Self::TooMuchWork => (S::TTL_EXPIRED, S::HS_REND_FAILED),
        };
        if extended { exact } else { plain }
    }
}

fn network_status(error: &Error) -> SocksStatus {
    use EndReason as R;
    match error {
        Error::Timeout | Error::Ended(R::TIMEOUT) => SocksStatus::TTL_EXPIRED,
        Error::Ended(R::RESOLVE_FAILED | R::NO_ROUTE) => SocksStatus::HOST_UNREACHABLE,
        Error::Ended(R::EXIT_POLICY) => SocksStatus::NOT_ALLOWED,
        Error::Ended(R::CONNECT_REFUSED | R::CONNECTION_RESET | R::DONE) => {
            SocksStatus::CONNECTION_REFUSED
        }
        _ => SocksStatus::GENERAL_FAILURE,
    }
}
