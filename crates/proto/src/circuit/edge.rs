//! The end of a hop at which streams start or stop: their data, under the circuit's flow control.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::streams::Accepts;
use super::{Event, Streams};
use crate::Violation;
use crate::cell::{Cell, PAYLOAD_LEN};
use crate::cipher::SendmeTag;
use crate::flow::{CircuitFlow, FlowParams};
use crate::relay::{Command, Format, Message};

/// A peer that makes us owe more replies than this is not reading them.
const MAX_QUEUED_MESSAGES: usize = 8192;
/// The random bytes in a tor1 cell that a SENDME will quote. Without them, a peer that knows the
/// file could compute the digest without reading the cell.
const UNPREDICTABLE_BYTES: usize = 16;

pub(super) struct Edge {
    pub(super) streams: Streams,
    pub(super) link_blocked: bool,
    pub(super) flow: CircuitFlow,
    sendmes: VecDeque<Vec<u8>>,
}

impl Edge {
    /// With an `increment` it has congestion control, and otherwise fixed windows.
    pub(super) fn new(
        params: &Arc<FlowParams>,
        increment: Option<u8>,
        to_onion: bool,
        accepts: Accepts,
    ) -> Self {
        Self {
            streams: Streams::new(params.clone(), increment.is_some(), accepts),
            link_blocked: false,
            flow: CircuitFlow::new(params, increment, to_onion),
            sendmes: VecDeque::new(),
        }
    }

    /// Whether `message` is one for [`Self::receive`].
    pub(super) fn handles(message: &Message<'_>) -> bool {
        message.stream.is_some() || message.command == Command::Sendme
    }

    pub(super) fn receive(
        &mut self,
        Message { command, stream, body }: Message<'_>,
        tag: SendmeTag,
        now: Instant,
    ) -> Result<Option<Event>, Violation> {
        if self.sendmes.len() + self.streams.queued_messages() > MAX_QUEUED_MESSAGES {
            return Err(Violation::Overflow);
        }
        let Some(stream) = stream else {
            return self.flow.received_sendme(body, now, self.link_blocked).map(|()| None);
        };
        if command == Command::Data {
            self.sendmes.extend(self.flow.received_data(tag));
        }
        self.streams.receive(stream, command, body, now)
    }

    /// The next cell, made by `seal` in `format`, if any may be sent.
    pub(super) fn poll_transmit(
        &mut self,
        format: Format,
        now: Instant,
        seal: impl FnOnce(Message<'_>) -> (Cell, SendmeTag),
    ) -> Option<Cell> {
        if let Some(body) = self.sendmes.pop_front() {
            return Some(seal(Message { command: Command::Sendme, stream: None, body: &body }).0);
        }
        if let Some((stream, command, body)) = self.streams.next_message() {
            return Some(seal(Message { command, stream: Some(stream), body: &body }).0);
        }
        if !self.flow.can_send() {
            return None;
        }
        let mut capacity = format.capacity(Command::Data);
        if format == Format::V0 && self.flow.next_is_quoted() {
            capacity -= Format::GAP + UNPREDICTABLE_BYTES;
        }
        let mut data = [0; PAYLOAD_LEN];
        let (stream, len) = self.streams.next_data(&mut data[..capacity], now)?;
        let (cell, tag) =
            seal(Message { command: Command::Data, stream: Some(stream), body: &data[..len] });
        self.flow.sent_data(tag, now);
        Some(cell)
    }
}
