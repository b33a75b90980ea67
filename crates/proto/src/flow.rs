//! Flow control: how much a circuit and each of its streams may have in flight
//! (<https://spec.torproject.org/tor-spec/flow-control.html>,
//! <https://spec.torproject.org/proposals/324-rtt-congestion-control.html>).

mod circuit;
mod stream;
mod vegas;

pub(crate) use circuit::CircuitFlow;
pub(crate) use stream::{Permit, StreamFlow};
pub use vegas::CongestionState;
use vegas::{EXIT_PATH, ONION_PATH, VegasParams};

use crate::Params;

/// The consensus parameters of flow control.
#[derive(Clone, Debug)]
pub struct FlowParams {
    increment: u8,
    window: u32,
    xoff_cells: u32,
    /// The fewest cells that can justify an XOFF or XON from a peer of any kind.
    signal_cells: u32,
    to_relay: VegasParams,
    to_onion: VegasParams,
}

impl FlowParams {
    /// Reads the parameters, with tor's defaults and limits. `cc_alg` is not among them: CGO and the
    /// post-quantum upgrade need congestion control, so a consensus must not be able to turn it off.
    pub fn new(params: &Params) -> Self {
        let xoff_cells = params.get("cc_xoff_client", 500, 1..=10_000);
        Self {
            increment: params.get("cc_sendme_inc", 31, 1..=254) as u8,
            window: params.get("circwindow", 1000, 100..=1000),
            xoff_cells,
            signal_cells: xoff_cells
                .min(params.get("cc_xoff_exit", 500, 1..=10_000))
                .min(params.get("cc_xon_rate", 500, 1..=5000)),
            to_relay: VegasParams::new(params, &EXIT_PATH),
            to_onion: VegasParams::new(params, &ONION_PATH),
        }
    }

    /// The cells between SENDMEs under congestion control.
    pub fn sendme_increment(&self) -> u8 {
        self.increment
    }

    /// Whether a peer's increment is close enough to ours. An unusual one would mark the circuit.
    pub fn accepts(&self, increment: u8) -> bool {
        increment != 0 && increment.abs_diff(self.increment) <= 1
    }
}

impl Default for FlowParams {
    fn default() -> Self {
        Self::new(&Params::default())
    }
}
