//! The shortcuts of the performance analysis by Dingledine, Loesing, Murdoch and Wilms (section 5).
//! The lab turns each off to show what it gains. None changes a path's length or its guards.

/// Which shortcuts are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// Publishes as soon as the introduction points are ready, and not once they have been
    /// unchanged for 30 seconds.
    pub prompt_publication: bool,
    /// Retries each failed upload within seconds, and not at the next renewal.
    pub upload_retry: bool,
    /// Launches two more introduction circuits than a service needs, and keeps the first to finish.
    pub spare_introductions: bool,
    /// Keeps circuits ready, as many as recent demand suggests.
    pub pool: bool,
    /// Introduces as soon as both circuits are ready, and not at the next tick of a second.
    pub event_driven: bool,
    /// Prepares the rendezvous while the descriptor is being fetched.
    pub early_rendezvous: bool,
    /// Learns timeouts from observed times, instead of waiting for the configured one at each step.
    pub learned_timeouts: bool,
    /// Tries a second introduction point, or directory, when the first is slow.
    pub second_point: bool,
    /// Tries two introduction points at once. That shows two relays that someone is visiting, so
    /// this one is off by default.
    pub parallel_introductions: bool,
    /// Keeps introduction points and their keys across a restart.
    pub kept_points: bool,
    /// Asks again soon for a descriptor that was not there, and not after 15 minutes.
    pub early_retry: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            prompt_publication: true,
            upload_retry: true,
            spare_introductions: true,
            pool: true,
            event_driven: true,
            early_rendezvous: true,
            learned_timeouts: true,
            second_point: true,
            parallel_introductions: false,
            kept_points: true,
            early_retry: true,
        }
    }
}
