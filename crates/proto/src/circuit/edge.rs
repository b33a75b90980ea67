//! The edge of a circuit, which is the end of a hop at which streams start or stop. It chooses the
//! next cell to send, under the circuit's flow control
//! (<https://spec.torproject.org/tor-spec/flow-control.html>).

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::streams::{Accepts, StreamMessage};
use super::tokens::{TokenMessage, Tokens};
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
    pub(super) tokens: Tokens,
    /// Whether the last DATA was the peer's.
    pub(super) owes_data: bool,
    sendmes: VecDeque<Vec<u8>>,
}

impl Edge {
    /// An edge with congestion control if there is a SENDME `increment`, and otherwise with fixed
    /// windows.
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
            tokens: Tokens::default(),
            owes_data: false,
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
            self.owes_data = true;
            self.count_received(tag);
        }
        self.streams.receive(stream, command, body, now)
    }

    /// Counts a cell as DATA, for the SENDMEs.
    pub(super) fn count_received(&mut self, tag: SendmeTag) {
        self.sendmes.extend(self.flow.received_data(tag));
    }

    /// Counts TOKEN1 or TOKEN2.
    pub(super) fn count_token(
        &mut self,
        command: Command,
        tag: SendmeTag,
    ) -> Result<(), Violation> {
        if self.tokens.note_received(command)? {
            self.count_received(tag);
        }
        Ok(())
    }

    /// The command that [`Self::poll_transmit`] may send next, apart from the circuit's SENDMEs. It
    /// can name DATA that a stream's own flow control then holds back, but it never overlooks a
    /// message.
    pub(super) fn ready(&self) -> Option<Command> {
        let data = || self.streams.has_turns().then_some(Command::Data);
        let in_window = || self.tokens.ready().or_else(data).filter(|_| self.flow.can_send());
        self.streams.next_command().or_else(in_window)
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
        if let Some(StreamMessage { stream, command, body }) = self.streams.next_message() {
            return Some(seal(Message { command, stream: Some(stream), body: &body }).0);
        }
        if !self.flow.can_send() {
            return None;
        }
        if let Some(TokenMessage { command, body, counts_as_data }) = self.tokens.next() {
            let (cell, tag) = seal(Message { command, stream: None, body: &body });
            if counts_as_data {
                self.flow.sent_data(tag, now);
            }
            return Some(cell);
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
        self.owes_data = false;
        self.tokens.note_data_sent();
        Some(cell)
    }
}
