//! The reply code that says why a SOCKS request failed
//! (<https://spec.torproject.org/socks-extensions.html>).

use tearless_channel::{Error, Failure};
use tearless_proto::onion::DescriptorError;
use tearless_proto::relay::EndReason;
use tor_socksproto::SocksStatus;

/// tor's `extended` codes confuse applications that did not ask for them.
pub(super) fn of(failure: &Failure, extended: bool) -> SocksStatus {
    use SocksStatus as S;
    let (plain, exact) = match failure {
        Failure::Forbidden(_)
        | Failure::SpecialName
        | Failure::PrivateAddress
        | Failure::NotAnonymous
        | Failure::NotPostQuantum => return S::NOT_ALLOWED,
        Failure::ClosedByController(reason) => return network_status(&Error::Ended(*reason)),
        Failure::Network(error) => return network_status(error),
        Failure::BadOnionAddress => (S::GENERAL_FAILURE, S::HS_BAD_ADDRESS),
        Failure::NoDescriptor => (S::HOST_UNREACHABLE, S::HS_DESC_NOT_FOUND),
        Failure::BadDescriptor(DescriptorError::Restricted) => {
            (S::GENERAL_FAILURE, S::HS_MISSING_CLIENT_AUTH)
        }
        Failure::BadDescriptor(DescriptorError::WrongKey) => {
            (S::GENERAL_FAILURE, S::HS_WRONG_CLIENT_AUTH)
        }
        Failure::BadDescriptor(_) => (S::HOST_UNREACHABLE, S::HS_DESC_INVALID),
        Failure::IntroductionFailed => (S::HOST_UNREACHABLE, S::HS_INTRO_FAILED),
        Failure::IntroductionTimedOut => (S::TTL_EXPIRED, S::HS_INTRO_TIMEOUT),
        Failure::RendezvousFailed | Failure::TooMuchWork => (S::TTL_EXPIRED, S::HS_REND_FAILED),
        _ => return S::GENERAL_FAILURE,
    };
    if extended { exact } else { plain }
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
