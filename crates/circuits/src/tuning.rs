//! The delays, counts and widths that decide how soon a service is published and a visit connects.
//!
//! Most defaults follow section 5 of "Tor Hidden Service Performance Analysis" by Dingledine,
//! Loesing, Murdoch and Wilms, and the lab varies them to show what each gains. None changes the
//! length of a path or its guards (<https://spec.torproject.org/path-spec/>).

use std::time::Duration;

/// The parameters of publishing and connecting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// Whether circuits are built before they are needed. `__DisablePredictedCircuits` clears it.
    pub pool: bool,
    /// Whether a step is hedged once it is overdue by the times seen so far
    /// (`LearnCircuitBuildTimeout`).
    pub learned_timeouts: bool,
    /// Whether a client tries two introduction points at once (`ParallelIntroductions`). That shows
    /// two relays that someone is visiting, so it is off by default.
    pub parallel_introductions: bool,

    /// How long a service's introduction points must stay the same before it publishes them.
    pub publication_delay: Duration,
    /// How many more introduction circuits a service launches than it lacks, when none of a
    /// period's points works. It uses the first to finish.
    pub spare_introductions: usize,
    /// The pauses after failed uploads to one directory, which double each time.
    pub upload_retry: Pauses,
    /// The longest such pause while most directories cannot lead visitors to the service. At other
    /// times it is longer, or one hostile directory could have the service draw paths all day.
    pub urgent_upload_retry: Duration,

    /// How long a client waits for a descriptor before it sets up the rendezvous point meanwhile.
    pub rendezvous_delay: Duration,
    /// How long a client holds INTRODUCE1 back once both of its circuits are ready.
    pub introduction_delay: Duration,
    /// How many further introduction points, or directories, a client may turn to while those that
    /// it has asked are overdue.
    pub max_hedges: usize,
    /// The pauses between rounds of the directories that find no descriptor. Within these bounds a
    /// pause is a quarter of the time since the first round, so a service that comes late is found
    /// at most a quarter later.
    pub descriptor_retry: Pauses,
}

/// The bounds on the pauses between retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pauses {
    /// The first pause.
    pub first: Duration,
    /// The most that they grow to.
    pub longest: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            pool: true,
            learned_timeouts: true,
            parallel_introductions: false,
            publication_delay: Duration::ZERO,
            // tor launches as many.
            spare_introductions: 2,
            upload_retry: Pauses { first: Duration::from_secs(1), longest: Duration::from_mins(5) },
            urgent_upload_retry: Duration::from_secs(5),
            rendezvous_delay: Duration::ZERO,
            introduction_delay: Duration::ZERO,
            // The descriptor and the hash ring already bound the relays that there are to ask.
            max_hedges: usize::MAX,
            descriptor_retry: Pauses {
                first: Duration::from_millis(500),
                longest: Duration::from_mins(1),
            },
        }
    }
}
