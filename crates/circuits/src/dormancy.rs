//! When an idle instance stops using the network.
//!
//! A dormant instance fetches no directory, builds and closes no circuit, and pads no link. Any
//! request wakes it. One that hosts a service or is a relay is never dormant.

use std::time::Duration;

/// When an idle instance stops using the network. The defaults are tor's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Dormancy {
    /// After how long without a request it becomes dormant. With `None` it never does by itself, and
    /// never starts so.
    pub timeout: Option<Duration>,
    /// Whether an open stream keeps it awake even if that carries nothing.
    pub idle_streams_count: bool,
    /// Whether it starts dormant on a new data directory.
    pub on_first_start: bool,
    /// Whether it always starts awake. Otherwise it starts dormant if it stopped so.
    pub ended_by_start: bool,
}

impl Default for Dormancy {
    fn default() -> Self {
        Self {
            timeout: Some(Duration::from_secs(24 * 3600)),
            idle_streams_count: true,
            on_first_start: false,
            ended_by_start: false,
        }
    }
}
