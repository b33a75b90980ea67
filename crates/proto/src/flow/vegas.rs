//! Tor's Vegas congestion control (proposal 324, section 3.3). It estimates how many cells wait in
//! queues from the rise of the round-trip time, and steers the window to keep that number small.

use std::time::Duration;

use crate::Params;

const MAX: u32 = i32::MAX as u32;

/// The algorithm's parameters, named as in the proposal. Sizes are in cells.
#[derive(Clone, Copy, Debug)]
pub(super) struct VegasParams {
    alpha: u32,
    beta: u32,
    gamma: u32,
    delta: u32,
    slow_start_cap: u32,
    slow_start_max: u32,
    slow_start_percent: u32,
    initial: u32,
    min: u32,
    max: u32,
    step: u32,
    step_rate: u32,
    full_gap: u32,
    full_min_percent: u32,
    full_per_window: bool,
    ewma_percent: u32,
    ewma_max: u32,
    ewma_slow_start: u32,
    rtt_reset_percent: u32,
}

impl VegasParams {
    /// `path` is the suffix of the parameters that depend on the length of the path.
    pub(super) fn new(params: &Params, path: &str, defaults: [u32; 5]) -> Self {
        let [alpha, beta, gamma, delta, cap] = defaults;
        let of_path =
            |name, default, range| params.get(&format!("cc_{name}_{path}"), default, range);
        Self {
            alpha: of_path("vegas_alpha", alpha, 0..=1000),
            beta: of_path("vegas_beta", beta, 0..=1000),
            gamma: of_path("vegas_gamma", gamma, 0..=1000),
            delta: of_path("vegas_delta", delta, 0..=MAX),
            slow_start_cap: of_path("sscap", cap, 100..=MAX),
            slow_start_max: params.get("cc_ss_max", 5000, 500..=MAX),
            slow_start_percent: params.get("cc_cwnd_inc_pct_ss", 100, 1..=500),
            initial: params.get("cc_cwnd_init", 124, 31..=10_000),
            min: params.get("cc_cwnd_min", 124, 31..=1000),
            max: params.get("cc_cwnd_max", MAX, 500..=MAX),
            step: params.get("cc_cwnd_inc", 1, 1..=1000),
            step_rate: params.get("cc_cwnd_inc_rate", 31, 1..=250),
            full_gap: params.get("cc_cwnd_full_gap", 4, 0..=32_767),
            full_min_percent: params.get("cc_cwnd_full_minpct", 25, 0..=100),
            full_per_window: params.get("cc_cwnd_full_per_cwnd", 1, 0..=1) == 1,
            ewma_percent: params.get("cc_ewma_cwnd_pct", 50, 1..=255),
            ewma_max: params.get("cc_ewma_max", 10, 2..=MAX),
            ewma_slow_start: params.get("cc_ewma_ss", 2, 2..=MAX),
            rtt_reset_percent: params.get("cc_rtt_reset_pct", 100, 0..=100),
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

impl Vegas {
    pub(super) fn new(params: VegasParams, increment: u8) -> Self {
        Self {
            params,
            increment: increment.into(),
            window: params.initial.max(increment.into()).into(),
            slow_start: true,
            full: false,
            was_blocked: false,
            sendmes_until_update: 1,
            sendmes_until_window_end: 0,
            smoothed_rtt: 0,
            min_rtt: 0,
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
        if in_flight + u64::from(params.full_gap) * self.increment >= self.window {
            self.full = true;
        } else if 100 * in_flight < u64::from(params.full_min_percent) * self.window {
            self.full = false;
        }

        let capacity = self.window * self.min_rtt / self.smoothed_rtt;
        if self.slow_start {
            self.grow(capacity, blocked);
        } else if self.sendmes_until_update == 0 {
            self.steer(capacity, blocked);
        }
        // A window below the increment would never earn a SENDME.
        self.window = self.window.min(params.max.into()).max(self.floor());

        let window_ended = self.sendmes_until_window_end == 0;
        let updated = self.sendmes_until_update == 0;
        if window_ended {
            self.sendmes_until_window_end = self.sendmes_per_window();
        }
        if updated {
            self.sendmes_until_update = self.sendmes_per_update();
        }
        self.full &= !if params.full_per_window { window_ended } else { updated };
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
            params.ewma_slow_start.into()
        } else {
            let span = self.sendmes_per_update() * u64::from(params.ewma_percent) / 100;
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
            self.min_rtt += excess * u64::from(params.rtt_reset_percent) / 100;
        }
        true
    }

    /// Slow start, limited as in RFC 3742.
    fn grow(&mut self, capacity: u64, blocked: bool) {
        let params = self.params;
        let gamma = u64::from(params.gamma);
        let cap = u64::from(params.slow_start_cap);
        if blocked || self.window - capacity >= gamma {
            self.window = capacity + gamma;
            self.slow_start = false;
        } else if self.full {
            let growth = if self.window <= cap {
                (u64::from(params.slow_start_percent) * self.increment + 50) / 100
            } else {
                ((self.increment * cap + self.window) / (2 * self.window)).max(1)
            };
            self.window += growth;
            let steady_growth = u64::from(params.step * params.step_rate);
            self.slow_start = growth * self.sendmes_per_window() > steady_growth;
        }
        if self.window >= params.slow_start_max.into() {
            self.window = params.slow_start_max.into();
            self.slow_start = false;
        }
    }

    fn steer(&mut self, capacity: u64, blocked: bool) {
        let params = self.params;
        let queued = self.window - capacity;
        let step = u64::from(params.step);
        if queued > params.delta.into() {
            self.window = (capacity + u64::from(params.delta)).saturating_sub(step);
        } else if queued > params.beta.into() || blocked {
            self.window = self.window.saturating_sub(step);
        } else if self.full && queued < params.alpha.into() {
            self.window += step;
        }
    }

    fn floor(&self) -> u64 {
        self.increment.max(self.params.min.into())
    }

    fn sendmes_per_window(&self) -> u64 {
        (self.window + self.increment / 2) / self.increment
    }

    fn sendmes_per_update(&self) -> u64 {
        let cells = u64::from(self.params.step_rate) * self.increment;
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
