//! A circuit's window, and the authenticated SENDMEs that move it
//! (<https://spec.torproject.org/tor-spec/flow-control.html>).

use std::collections::VecDeque;
use std::time::Instant;

use super::FlowParams;
use super::vegas::{CongestionState, Vegas};
use crate::Violation;
use crate::cipher::SendmeTag;
use crate::violation::{parse, take_long};

/// The cells between SENDMEs without congestion control.
const FIXED_INCREMENT: u64 = 100;
/// The version of SENDME that quotes the tag of the cell that it acknowledges.
const AUTHENTICATED: u8 = 1;

pub(crate) struct CircuitFlow {
    window: Window,
    increment: u64,
    in_flight: u64,
    /// The cells that the peer must quote, oldest first, and when each left.
    awaited: VecDeque<(SendmeTag, Instant)>,
    received: u64,
}

enum Window {
    Fixed(u64),
    Vegas(Box<Vegas>),
}

impl CircuitFlow {
    /// Congestion control if there is an `increment`, and otherwise a fixed window.
    pub(crate) fn new(params: &FlowParams, increment: Option<u8>, to_onion: bool) -> Self {
        let vegas = if to_onion { params.to_onion } else { params.to_relay };
        let (window, increment) = match increment {
            Some(cells) => (Window::Vegas(Box::new(Vegas::new(vegas, cells))), cells.into()),
            None => (Window::Fixed(params.window.into()), FIXED_INCREMENT),
        };
        Self { window, increment, in_flight: 0, awaited: VecDeque::new(), received: 0 }
    }

    pub(crate) fn can_send(&self) -> bool {
        let window = match &self.window {
            Window::Fixed(window) => *window,
            Window::Vegas(vegas) => vegas.window(),
        };
        self.in_flight < window
    }

    pub(crate) fn congestion(&self) -> Option<CongestionState> {
        match &self.window {
            Window::Fixed(_) => None,
            Window::Vegas(vegas) => Some(vegas.state()),
        }
    }

    pub(crate) fn awaits_sendme(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Whether the peer will have to quote the next DATA cell.
    pub(crate) fn next_is_quoted(&self) -> bool {
        (self.in_flight + 1).is_multiple_of(self.increment)
    }

    pub(crate) fn sent_data(&mut self, tag: SendmeTag, now: Instant) {
        if self.next_is_quoted() {
            self.awaited.push_back((tag, now));
        }
        self.in_flight += 1;
    }

    /// Counts a DATA cell, and returns the body of a SENDME if one is due.
    pub(crate) fn received_data(&mut self, tag: SendmeTag) -> Option<Vec<u8>> {
        self.received += 1;
        if !self.received.is_multiple_of(self.increment) {
            return None;
        }
        let tag = tag.as_bytes();
        Some([&[AUTHENTICATED, 0, tag.len() as u8], tag].concat())
    }

    /// Opens the window, if the SENDME proves that its sender read the data. Otherwise a peer
    /// that never reads could make us fill a relay's memory.
    pub(crate) fn received_sendme(
        &mut self,
        body: &[u8],
        now: Instant,
        link_blocked: bool,
    ) -> Result<(), Violation> {
        let (version, quoted) = parse("SENDME", body, |r| Ok((r.take_u8()?, take_long(r)?)))?;
        let (tag, sent) = self.awaited.pop_front().ok_or(Violation::BadSendme)?;
        if version != AUTHENTICATED || !tag.matches(quoted) {
            return Err(Violation::BadSendme);
        }
        if let Window::Vegas(vegas) = &mut self.window {
            vegas.acknowledge(now.saturating_duration_since(sent), self.in_flight, link_blocked);
        }
        self.in_flight -= self.increment;
        Ok(())
    }
}
