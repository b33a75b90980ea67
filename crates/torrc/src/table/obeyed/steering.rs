//! The rows of the options of dormancy.

use crate::table::types::*;

table! {
    /// Those that take one value.
    struct SteeringOptions for Daemon {
        /// A dormant client fetches no directory, builds no circuit and pads no link, until a request
        /// or `SIGNAL ACTIVE` wakes it. A daemon that hosts a service or is a relay is never dormant.
        "Dormancy" {
            /// After how long without a request the client becomes dormant. At least 10 minutes. A
            /// restart begins the time afresh.
            DormantClientTimeout: Interval = "24 hours" => dormant_timeout;
            /// With 0, only `SIGNAL DORMANT` makes it dormant.
            DormantTimeoutEnabled: Flag = "1" => has_dormant_timeout;
            /// An open stream keeps it awake, even one that carries nothing.
            DormantTimeoutDisabledByIdleStreams: Flag = "1" => idle_streams_count;
            /// It starts dormant on a new data directory.
            DormantOnFirstStartup: Flag = "0" => is_dormant_at_first;
            /// It always starts awake. Otherwise it starts dormant if it stopped so.
            DormantCanceledByStartup: Flag = "0" => starts_awake;
        }
    }
}
