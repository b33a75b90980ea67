//! Tor's Vegas congestion control
//! (<https://spec.torproject.org/proposals/324-rtt-congestion-control.html>, section 3.3). It
//! estimates how many cells wait in queues from the rise of the round-trip time, and steers the
//! window to keep that number small.

use std::time::Duration;

use crate::Params;

const MAX: u32 = i32::MAX as u32;

/// tor's defaults for the parameters that depend on the length of the path.
pub(super) struct PathDefaults {
    /// Ends the names of these parameters in the consensus.
    suffix: &'static str,
    alpha: u32,
    beta: u32,
    gamma: u32,
    delta: u32,
    sscap: u32,
}

pub(super) const EXIT_PATH: PathDefaults =
    PathDefaults { suffix: "exit", alpha: 186, beta: 248, gamma: 186, delta: 310, sscap: 600 };
pub(super) const ONION_PATH: PathDefaults =
    PathDefaults { suffix: "onion", alpha: 186, beta: 372, gamma: 248, delta: 434, sscap: 475 };

/// The algorithm's parameters, named as in the proposal without its `cc_` prefix. Sizes are in
/// cells.
#[derive(Clone, Copy, Debug)]
pub(super) struct VegasParams {
    alpha: u32,
    beta: u32,
    gamma: u32,
    delta: u32,
    sscap: u32,
    ss_max: u32,
    cwnd_inc_pct_ss: u32,
    cwnd_init: u32,
    cwnd_min: u32,
    cwnd_max: u32,
    cwnd_inc: u32,
    cwnd_inc_rate: u32,
    cwnd_full_gap: u32,
    cwnd_full_minpct: u32,
    cwnd_full_per_cwnd: bool,
    ewma_cwnd_pct: u32,
    ewma_max: u32,
    ewma_ss: u32,
    rtt_reset_pct: u32,
}

impl VegasParams {
    pub(super) fn new(params: &Params, path: &PathDefaults) -> Self {
        let PathDefaults { suffix, alpha, beta, gamma, delta, sscap } = *path;
        let of_path =
            |name, default, range| params.get(&format!("cc_{name}_{suffix}"), default, range);
        Self {
            alpha: of_path("vegas_alpha", alpha, 0..=1000),
            beta: of_path("vegas_beta", beta, 0..=1000),
            gamma: of_path("vegas_gamma", gamma, 0..=1000),
            delta: of_path("vegas_delta", delta, 0..=MAX),
            sscap: of_path("sscap", sscap, 100..=MAX),
            ss_max: params.get("cc_ss_max", 5000, 500..=MAX),
            cwnd_inc_pct_ss: params.get("cc_cwnd_inc_pct_ss", 100, 1..=500),
            cwnd_init: params.get("cc_cwnd_init", 124, 31..=10_000),
            cwnd_min: params.get("cc_cwnd_min", 124, 31..=1000),
            cwnd_max: params.get("cc_cwnd_max", MAX, 500..=MAX),
            cwnd_inc: params.get("cc_cwnd_inc", 1, 1..=1000),
            cwnd_inc_rate: params.get("cc_cwnd_inc_rate", 31, 1..=250),
            cwnd_full_gap: params.get("cc_cwnd_full_gap", 4, 0..=32_767),
            cwnd_full_minpct: params.get("cc_cwnd_full_minpct", 25, 0..=100),
            cwnd_full_per_cwnd: params.get("cc_cwnd_full_per_cwnd", 1, 0..=1) == 1,
            ewma_cwnd_pct: params.get("cc_ewma_cwnd_pct", 50, 1..=255),
            ewma_max: params.get("cc_ewma_max", 10, 2..=MAX),
            ewma_ss: params.get("cc_ewma_ss", 2, 2..=MAX),
            rtt_reset_pct: params.get("cc_rtt_reset_pct", 100, 0..=100),
        }
    }
}

pub(super) struct Vegas {
    params: VegasParams,
    increment: u64,
    window: u64,
    slow_start: bool,
    /// Whether the sender lately used the window. An unused one says nothing, and must not grow.
    full: bool,
    was_blocked: bool,
    sendmes_until_update: u64,
    sendmes_until_window_end: u64,
    /// Round-trip times in microseconds; 0 until the first is measured.
    smoothed_rtt: u64,
    min_rtt: u64,
}

/// What congestion control has measured, and has made of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CongestionState {
    /// Whether the window still grows quickly.
    pub is_slow_start: bool,
    /// How many cells may be in flight.
    pub window: u64,
    /// The smoothed round-trip time. It is zero until one is measured.
    pub round_trip: Duration,
    /// The least of those.
    pub least_round_trip: Duration,
}

impl Vegas {
    pub(super) fn new(params: VegasParams, increment: u8) -> Self {
        Self {
            params,
            increment: increment.into(),
            window: params.cwnd_init.max(increment.into()).into(),
            slow_start: true,
            full: false,
            was_blocked: false,
            sendmes_until_update: 1,
            sendmes_until_window_end: 0,
            smoothed_rtt: 0,
            min_rtt: 0,
        }
    }

    pub(super) fn state(&self) -> CongestionState {
        CongestionState {
            is_slow_start: self.slow_start,
            window: self.window,
            round_trip: Duration::from_micros(self.smoothed_rtt),
            least_round_trip: Duration::from_micros(self.min_rtt),
        }
    }

    /// How many cells may be in flight.
    pub(super) fn window(&self) -> u64 {
        self.window
    }

    /// Takes in one SENDME. `blocked` says that our own link cannot keep up.
    pub(super) fn acknowledge(&mut self, rtt: Duration, in_flight: u64, blocked: bool) {
        self.sendmes_until_update = self.sendmes_until_update.saturating_sub(1);
        self.sendmes_until_window_end = self.sendmes_until_window_end.saturating_sub(1);
        if !self.measure(rtt) {
            return;
        }
        if std::mem::replace(&mut self.was_blocked, blocked) != blocked {
            self.sendmes_until_update = 0;
        }

        let params = self.params;
        if in_flight + u64::from(params.cwnd_full_gap) * self.increment >= self.window {
            self.full = true;
        } else if 100 * in_flight < u64::from(params.cwnd_full_minpct) * self.window {
            self.full = false;
        }

        // The bandwidth-delay product is what the path holds without queueing.
        let bdp = self.window * self.min_rtt / self.smoothed_rtt;
        if self.slow_start {
            self.grow(bdp, blocked);
        } else if self.sendmes_until_update == 0 {
            self.steer(bdp, blocked);
        }
        // A window below the increment would never earn a SENDME.
        self.window = self.window.min(params.cwnd_max.into()).max(self.floor());

        let window_ended = self.sendmes_until_window_end == 0;
        let updated = self.sendmes_until_update == 0;
        if window_ended {
            self.sendmes_until_window_end = self.sendmes_per_window();
        }
        if updated {
            self.sendmes_until_update = self.sendmes_per_update();
        }
        let is_full_outdated = if params.cwnd_full_per_cwnd { window_ended } else { updated };
        if is_full_outdated {
            self.full = false;
        }
    }

    /// Folds a sample into the estimates, unless the clock seems to have stalled or jumped.
    fn measure(&mut self, rtt: Duration) -> bool {
        const IMPLAUSIBLE: u64 = 5000;
        let rtt = u64::from(u32::try_from(rtt.as_micros()).unwrap_or(u32::MAX));
        if rtt == 0 || (!self.slow_start && rtt > self.smoothed_rtt * IMPLAUSIBLE) {
            return false;
        }
        let params = self.params;
        let span = if self.slow_start {
            params.ewma_ss.into()
        } else {
            let span = self.sendmes_per_update() * u64::from(params.ewma_cwnd_pct) / 100;
            span.clamp(2, params.ewma_max.into())
        };
        self.smoothed_rtt = match self.smoothed_rtt {
            0 => rtt,
            previous => (2 * rtt + (span - 1) * previous) / (span + 1),
        };
        if self.min_rtt == 0 || self.smoothed_rtt < self.min_rtt {
            self.min_rtt = self.smoothed_rtt;
        } else if !self.slow_start && self.window == self.floor() {
            // One unusually quick sample must not pin the window to its floor for ever.
            let excess = self.smoothed_rtt - self.min_rtt;
            self.min_rtt += excess * u64::from(params.rtt_reset_pct) / 100;
        }
        true
    }

    /// Slow start, limited as in RFC 3742.
    fn grow(&mut self, bdp: u64, blocked: bool) {
        let params = self.params;
        let gamma = u64::from(params.gamma);
        let cap = u64::from(params.sscap);
        if blocked || self.window - bdp >= gamma {
            self.window = bdp + gamma;
            self.slow_start = false;
        } else if self.full {
            let growth = if self.window <= cap {
                (u64::from(params.cwnd_inc_pct_ss) * self.increment + 50) / 100
            } else {
                ((self.increment * cap + self.window) / (2 * self.window)).max(1)
            };
            self.window += growth;
            let steady_growth = u64::from(params.cwnd_inc * params.cwnd_inc_rate);
            self.slow_start = growth * self.sendmes_per_window() > steady_growth;
        }
        if self.window >= params.ss_max.into() {
            self.window = params.ss_max.into();
            self.slow_start = false;
        }
    }

    /// Congestion avoidance: moves the window until between `alpha` and `beta` cells wait in
    /// queues.
    fn steer(&mut self, bdp: u64, blocked: bool) {
        let params = self.params;
        let queued = self.window - bdp;
        let cwnd_inc = u64::from(params.cwnd_inc);
        if queued > params.delta.into() {
            self.window = (bdp + u64::from(params.delta)).saturating_sub(cwnd_inc);
        } else if queued > params.beta.into() || blocked {
            self.window = self.window.saturating_sub(cwnd_inc);
        } else if self.full && queued < params.alpha.into() {
            self.window += cwnd_inc;
        }
    }

    fn floor(&self) -> u64 {
        self.increment.max(self.params.cwnd_min.into())
    }

    fn sendmes_per_window(&self) -> u64 {
        (self.window + self.increment / 2) / self.increment
    }

    fn sendmes_per_update(&self) -> u64 {
        let cells = u64::from(self.params.cwnd_inc_rate) * self.increment;
        if self.slow_start { 1 } else { (self.window + cells / 2) / cells }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::FlowParams;

    /// Runs a sender that always has data over a path that holds `capacity` cells without queueing.
    fn run(vegas: &mut Vegas, capacity: u64, blocked: bool) -> u64 {
        for _ in 0..5000 {
            let rtt = Duration::from_millis(200) * vegas.window.max(capacity) as u32;
            vegas.acknowledge(rtt / capacity as u32, vegas.window, blocked);
        }
        vegas.window
    }

    fn vegas() -> Vegas {
        Vegas::new(FlowParams::default().to_onion, 31)
    }

    #[test]
    fn the_queue_settles_between_alpha_and_beta() {
        for capacity in [200, 800, 2000] {
            let queued = run(&mut vegas(), capacity, false) - capacity;
            assert!((185..=373).contains(&queued), "{queued} cells queue beside {capacity}");
        }
    }

    #[test]
    fn the_window_follows_a_path_that_narrows() {
        let mut vegas = vegas();
        run(&mut vegas, 2000, false);
        assert!(run(&mut vegas, 300, false) <= 300 + 373);
    }

    #[test]
    fn a_blocked_link_shrinks_the_window_to_its_floor() {
        assert_eq!(run(&mut vegas(), 2000, true), 124);
    }

    #[test]
    fn an_unused_window_does_not_grow() {
        let mut vegas = vegas();
        for _ in 0..1000 {
            vegas.acknowledge(Duration::from_millis(200), 31, false);
        }
        assert!(vegas.window <= 124 + 2 * 31, "{}", vegas.window);
    }

    #[test]
    fn a_stalled_clock_changes_nothing() {
        let mut vegas = vegas();
        vegas.acknowledge(Duration::ZERO, 124, false);
        assert_eq!((vegas.window, vegas.smoothed_rtt), (124, 0));
    }
}
