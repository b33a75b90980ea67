//! How a daemon's services are doing, and why: what `tearless status` shows
//! (`docs/reference/monitoring.md`).
//!
//! A report is built only when somebody asks for one. Whoever wants to hear of changes follows the
//! library's events instead.

mod advice;
mod report;
mod reporter;
pub(crate) mod socket;

pub use report::{
    BackendReport, ClusterReport, Count, LimitReport, MemberReport, PassCounts, PassMode, Report,
    ServiceReport, StreamCounts, Timed, VisitCounts, VisitorReport,
};
pub(crate) use reporter::{Reporter, fates, losses};
pub use socket::Reports;
pub use tearless_onion::health::{Cause, Problem, State};
