//! A stream's back-pressure: XON and XOFF under congestion control
//! (<https://spec.torproject.org/proposals/324-rtt-congestion-control.html>, section 4), and
//! otherwise windows (<https://spec.torproject.org/tor-spec/flow-control.html>).

use std::time::{Duration, Instant};

use super::FlowParams;
use crate::Violation;
use crate::relay::Command;
use crate::violation::parse;

const WINDOW: usize = 500;
const WINDOW_INCREMENT: usize = 50;
/// The most that a DATA cell holds.
const CELL_BYTES: usize = 498;
/// How many cells may still arrive after our XOFF or END: twice the window at which slow start
/// ends.
const MAX_CELLS_IN_FLIGHT: usize = 10_000;
/// How far ahead of its advised rate a stream may run.
const BURST: Duration = Duration::from_millis(100);

/// Whether a stream may send a cell.
pub(crate) enum Permit {
    Now,
    At(Instant),
    /// Not until the peer says so.
    Blocked,
}

pub(crate) enum StreamFlow {
    Windows { unacknowledged_out: usize, unacknowledged_in: usize },
    XonXoff(XonXoff),
}

pub(crate) struct XonXoff {
    /// We send XOFF when more than this waits for the reader.
    xoff_bytes: usize,
    /// How many more cells may arrive. It is set once we have sent XOFF or END.
    cells_after_xoff: Option<usize>,
    /// Whether the peer has sent XOFF, and no XON since.
    stopped: bool,
    /// Set while the peer's last XON advises a rate.
    rate_limit: Option<AdvisedRate>,
    /// The bytes that we have sent, less `signal_cost` for each XOFF or advisory XON of the peer.
    /// Such a message that our data cannot have caused would be a free way to mark the circuit.
    credit: u64,
    signal_cost: u64,
}

struct AdvisedRate {
    bytes_per_second: u64,
    /// When all that we have sent would have left, had it gone at exactly that rate.
    drained_at: Instant,
}

impl StreamFlow {
    pub(crate) fn new(params: &FlowParams, congestion_control: bool) -> Self {
        if !congestion_control {
            return Self::Windows { unacknowledged_out: 0, unacknowledged_in: 0 };
        }
        Self::XonXoff(XonXoff {
            xoff_bytes: params.xoff_cells as usize * CELL_BYTES,
            cells_after_xoff: None,
            stopped: false,
            rate_limit: None,
            credit: 0,
            // The same bytes can cause an XOFF and advice on the rate, and peers round differently.
            signal_cost: u64::from(params.signal_cells) * CELL_BYTES as u64 / 4,
        })
    }

    pub(crate) fn permit(&self, now: Instant) -> Permit {
        match self {
            Self::Windows { unacknowledged_out: WINDOW.., .. }
            | Self::XonXoff(XonXoff { stopped: true, .. }) => Permit::Blocked,
            Self::XonXoff(XonXoff { rate_limit: Some(rate), .. })
                if rate.drained_at > now + BURST =>
            {
                Permit::At(rate.drained_at - BURST / 2)
            }
            _ => Permit::Now,
        }
    }

    pub(crate) fn sent_data(&mut self, bytes: usize, now: Instant) {
        match self {
            Self::Windows { unacknowledged_out, .. } => *unacknowledged_out += 1,
            Self::XonXoff(state) => {
                state.credit += bytes as u64;
                if let Some(rate) = &mut state.rate_limit {
                    let nanos = bytes as u64 * 1_000_000_000 / rate.bytes_per_second;
                    rate.drained_at = now.max(rate.drained_at) + Duration::from_nanos(nanos);
                }
            }
        }
    }

    pub(crate) fn received_data(&mut self) -> Result<(), Violation> {
        match self {
            Self::Windows { unacknowledged_in: WINDOW.., .. }
            | Self::XonXoff(XonXoff { cells_after_xoff: Some(0), .. }) => {
                return Err(Violation::Overflow);
            }
            Self::Windows { unacknowledged_in, .. } => *unacknowledged_in += 1,
            Self::XonXoff(XonXoff { cells_after_xoff: Some(cells), .. }) => *cells -= 1,
            Self::XonXoff(_) => {}
        }
        Ok(())
    }

    /// Notes that we sent END, after which only what is in flight may arrive.
    pub(crate) fn ended(&mut self) {
        if let Self::XonXoff(state) = self {
            state.cells_after_xoff.get_or_insert(MAX_CELLS_IN_FLIGHT);
        }
    }

    /// The next message that is due to the peer, now that `buffered` bytes await the reader.
    pub(crate) fn next_signal(&mut self, buffered: usize) -> Option<(Command, &'static [u8])> {
        match self {
            Self::Windows { unacknowledged_in, .. } => {
                let still_unread = unacknowledged_in.checked_sub(WINDOW_INCREMENT)?;
                (buffered <= still_unread * CELL_BYTES).then(|| {
                    *unacknowledged_in = still_unread;
                    (Command::Sendme, &[][..])
                })
            }
            Self::XonXoff(state) => match state.cells_after_xoff {
                None if buffered > state.xoff_bytes => {
                    state.cells_after_xoff = Some(MAX_CELLS_IN_FLIGHT);
                    Some((Command::Xoff, &[0]))
                }
                Some(_) if buffered == 0 => {
                    state.cells_after_xoff = None;
                    Some((Command::Xon, &[0; 5]))
                }
                _ => None,
            },
        }
    }

    /// Takes in a stream's SENDME, XOFF or XON.
    pub(crate) fn received_signal(
        &mut self,
        command: Command,
        body: &[u8],
        now: Instant,
    ) -> Result<(), Violation> {
        let unsolicited = Violation::Unsolicited(command);
        match (self, command) {
            (_, Command::Xoff | Command::Xon) if body.first() != Some(&0) => {
                return Err(Violation::Malformed("version of XON or XOFF"));
            }
            (Self::Windows { unacknowledged_out: cells, .. }, Command::Sendme) => {
                *cells = cells.checked_sub(WINDOW_INCREMENT).ok_or(unsolicited)?;
            }
            (Self::XonXoff(state), Command::Xoff) if !state.stopped => {
                state.spend_credit().ok_or(unsolicited)?;
                state.stopped = true;
            }
            (Self::XonXoff(state), Command::Xon) => {
                let (_version, rate) = parse("XON", body, |r| Ok((r.take_u8()?, r.take_u32()?)))?;
                if !std::mem::take(&mut state.stopped) {
                    state.spend_credit().ok_or(unsolicited)?;
                }
                // The field counts kilobytes a second, and 0 lifts the limit.
                let bytes_per_second = u64::from(rate) * 1000;
                state.rate_limit =
                    (rate != 0).then_some(AdvisedRate { bytes_per_second, drained_at: now });
            }
            _ => return Err(unsolicited),
        }
        Ok(())
    }
}

impl XonXoff {
    fn spend_credit(&mut self) -> Option<()> {
        self.credit = self.credit.checked_sub(self.signal_cost)?;
        Some(())
    }
}
