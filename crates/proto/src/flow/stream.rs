//! A stream's back-pressure: XON and XOFF under congestion control (proposal 324, section 4), and
//! otherwise windows (tor-spec, section 7.4).

use std::time::{Duration, Instant};

use super::FlowParams;
use crate::Violation;
use crate::relay::Command;
use crate::violation::parse;

const WINDOW: usize = 500;
const WINDOW_INCREMENT: usize = 50;
/// The most that a DATA cell holds.
const CELL_BYTES: usize = 498;
/// What may still arrive after we said stop: twice the window at which slow start ends.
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
    Signals(Signals),
}

pub(crate) struct Signals {
    xoff_bytes: usize,
    /// Set once we have said stop: the cells that may still arrive.
    grace: Option<usize>,
    stopped: bool,
    /// The rate that the peer advised in bytes a second, and when we will have kept to it.
    pace: Option<(u64, Instant)>,
    /// Bytes sent that have not yet justified a signal, and what one signal takes. Signals that
    /// our data cannot have caused would be a free way to mark the circuit.
    credit: u64,
    signal_cost: u64,
}

impl StreamFlow {
    pub(crate) fn new(params: &FlowParams, congestion_control: bool) -> Self {
        if !congestion_control {
            return Self::Windows { unacknowledged_out: 0, unacknowledged_in: 0 };
        }
        Self::Signals(Signals {
            xoff_bytes: params.xoff_cells as usize * CELL_BYTES,
            grace: None,
            stopped: false,
            pace: None,
            credit: 0,
            // The same bytes can cause an XOFF and advice on the rate, and peers round differently.
            signal_cost: u64::from(params.signal_cells) * CELL_BYTES as u64 / 4,
        })
    }

    pub(crate) fn permit(&self, now: Instant) -> Permit {
        match self {
            Self::Windows { unacknowledged_out: WINDOW.., .. }
            | Self::Signals(Signals { stopped: true, .. }) => Permit::Blocked,
            Self::Signals(Signals { pace: Some((_, even)), .. }) if *even > now + BURST => {
                Permit::At(*even - BURST / 2)
            }
            _ => Permit::Now,
        }
    }

    pub(crate) fn sent_data(&mut self, bytes: usize, now: Instant) {
        match self {
            Self::Windows { unacknowledged_out, .. } => *unacknowledged_out += 1,
            Self::Signals(signals) => {
                signals.credit += bytes as u64;
                if let Some((rate, even)) = &mut signals.pace {
                    let cost = Duration::from_nanos(bytes as u64 * 1_000_000_000 / *rate);
                    *even = now.max(*even) + cost;
                }
            }
        }
    }

    pub(crate) fn received_data(&mut self) -> Result<(), Violation> {
        match self {
            Self::Windows { unacknowledged_in: WINDOW.., .. }
            | Self::Signals(Signals { grace: Some(0), .. }) => return Err(Violation::Overflow),
            Self::Windows { unacknowledged_in, .. } => *unacknowledged_in += 1,
            Self::Signals(Signals { grace: Some(cells), .. }) => *cells -= 1,
            Self::Signals(_) => {}
        }
        Ok(())
    }

    /// Notes that we sent END, after which only what is in flight may arrive.
    pub(crate) fn ended(&mut self) {
        if let Self::Signals(signals) = self {
            signals.grace.get_or_insert(MAX_CELLS_IN_FLIGHT);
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
            Self::Signals(signals) => match signals.grace {
                None if buffered > signals.xoff_bytes => {
                    signals.grace = Some(MAX_CELLS_IN_FLIGHT);
                    Some((Command::Xoff, &[0]))
                }
                Some(_) if buffered == 0 => {
                    signals.grace = None;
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
            (Self::Signals(signals), Command::Xoff) if !signals.stopped => {
                signals.spend_credit().ok_or(unsolicited)?;
                signals.stopped = true;
            }
            (Self::Signals(signals), Command::Xon) => {
                let (_version, rate) = parse("XON", body, |r| Ok((r.take_u8()?, r.take_u32()?)))?;
                if !std::mem::take(&mut signals.stopped) {
                    signals.spend_credit().ok_or(unsolicited)?;
                }
                signals.pace = (rate != 0).then(|| (u64::from(rate) * 1000, now));
            }
            _ => return Err(unsolicited),
        }
        Ok(())
    }
}

impl Signals {
    fn spend_credit(&mut self) -> Option<()> {
        self.credit = self.credit.checked_sub(self.signal_cost)?;
        Some(())
    }
}
