//! What the guards see of an upgraded connection, and of the earning of passes.
//!
//! Each test records the direction of every cell after the rendezvous, with each SENDME right
//! behind the cell that caused it. It then makes a connection without extensions whose
//! applications give the very same record.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tearless_proto::cipher::Side;
use tearless_proto::circuit::{Circuit, Event, Progress};
use tearless_proto::onion::ServiceCapabilities;
use tearless_proto::relay::{Command, EndReason, Format, StreamId};
use tearless_proto::{KemSecret, Violation};

use crate::rendezvous::{EVERYTHING, UPGRADED, answer_with, request_naming};

const CLIENT: usize = 0;
const SERVICE: usize = 1;
const FIRST: StreamId = StreamId::MIN;
const SECOND: StreamId = FIRST.saturating_add(1);
const WAIT: Duration = Duration::from_secs(5);

struct Connection {
    ends: [Circuit; 2],
    /// `>` for each cell from the client, and `<` for each from the service.
    seen: String,
    now: Instant,
}

impl Connection {
    fn stock() -> Self {
        Self::new(EVERYTHING, false)
    }

    fn upgraded() -> Self {
        Self::new(UPGRADED, true)
    }

    /// The service has restarted since the client fetched its descriptor.
    fn with_stale_key() -> Self {
        Self::new(UPGRADED, false)
    }

    fn new(offer: ServiceCapabilities, holds_key: bool) -> Self {
        let [listed, newer] = [(); 2].map(|()| Arc::new(KemSecret::generate()));
        let (pending, request) = request_naming(Some(listed.public()), offer, 1, 1);
        let held = [vec![newer], Vec::from_iter(holds_key.then_some(listed))].concat();
        let (agreement, reply) = answer_with(&held, &request, offer, 1).unwrap();
        let mut ends = [(); 2].map(|()| Circuit::new(Arc::default()));
        ends[CLIENT].add_hop(&pending.finish(&reply).unwrap(), Side::Initiator);
        ends[SERVICE].add_hop(&agreement, Side::Responder);
        ends[CLIENT].take_tokens(Some(Command::Token2));
        ends[SERVICE].take_tokens(Some(Command::Token1));
        let mut connection = Self { ends, seen: String::new(), now: Instant::now() };
        assert_eq!([connection.flush(SERVICE), connection.flush(CLIENT)], [0, 0]);
        connection
    }

    /// Lets one end send what it has, and the other reply at once. Returns the cells of both.
    fn flush(&mut self, from: usize) -> usize {
        let before = self.seen.len();
        while let Some(mut cell) = self.ends[from].poll_transmit(self.now, &mut rand::rng()) {
            self.seen.push(['>', '<'][from]);
            self.ends[1 - from].receive(&mut cell, self.now).unwrap();
            self.flush(1 - from);
        }
        self.seen.len() - before
    }

    fn begin(&mut self) -> usize {
        self.ends[CLIENT].streams().open(Command::Begin, b":80\0".to_vec()).unwrap();
        self.flush(CLIENT)
    }

    fn accept(&mut self, stream: StreamId) -> usize {
        assert_eq!(self.ends[SERVICE].poll_event(), Some(Event::StreamRequested(stream, 80)));
        self.ends[SERVICE].streams().accept(stream);
        self.flush(SERVICE)
    }

    fn refuse(&mut self, stream: StreamId) -> usize {
        assert_eq!(self.ends[SERVICE].poll_event(), Some(Event::StreamRequested(stream, 80)));
        self.ends[SERVICE].streams().finish(stream, EndReason::CONNECT_REFUSED);
        self.flush(SERVICE)
    }

    fn write(&mut self, from: usize, stream: StreamId, cells: usize) -> usize {
        let data = [7; Format::V1.capacity(Command::Data)];
        let unread = self.ends[1 - from].streams().unread(stream);
        let mut seen = 0;
        for _ in 0..cells {
            assert_eq!(self.ends[from].streams().write(stream, &data), data.len());
            seen += self.flush(from);
        }
        assert_eq!(self.ends[1 - from].streams().unread(stream), unread + cells * data.len());
        seen
    }

    /// Enough in each direction for several SENDMEs.
    fn converse(&mut self, stream: StreamId) {
        self.write(SERVICE, stream, 100);
        self.write(CLIENT, stream, 100);
    }

    /// Queues messages about passes, none of which may go yet.
    fn queue_tokens(&mut self, from: usize, cells: usize) {
        let command = [Command::Token1, Command::Token2][from];
        self.ends[from].send_tokens(command, vec![vec![1; 488]; cells], self.now + WAIT).unwrap();
        assert_eq!(self.flush(from), 0);
    }

    fn take_tokens(&mut self, end: usize) -> usize {
        std::iter::from_fn(|| self.ends[end].poll_token()).count()
    }

    fn wait(&mut self, time: Duration) -> usize {
        self.now += time;
        self.ends.iter_mut().for_each(|end| end.handle_timeout(self.now));
        self.flush(CLIENT) + self.flush(SERVICE)
    }
}

/// An upgraded connection with an open stream, and a stock one that has looked the same so far.
fn twins(optimistic_cells: usize) -> [Connection; 2] {
    let mut ours = Connection::upgraded();
    let mut stock = Connection::stock();
    let request = ours.begin() + ours.write(CLIENT, FIRST, optimistic_cells);
    let response = ours.accept(FIRST);
    stock.begin();
    stock.write(CLIENT, FIRST, request - 1);
    stock.accept(FIRST);
    stock.write(SERVICE, FIRST, response - 1);
    assert_eq!(ours.seen, ">".repeat(request) + &"<".repeat(response));
    [ours, stock]
}

/// The two connections after the client's first data, which is a cell longer for the switch of
/// keys.
fn twins_after_a_request() -> [Connection; 2] {
    let [mut ours, mut stock] = twins(0);
    assert_eq!([ours.write(CLIENT, FIRST, 1), stock.write(CLIENT, FIRST, 2)], [2, 2]);
    [ours, stock]
}

fn assert_stay_alike([mut ours, mut stock]: [Connection; 2]) {
    ours.converse(FIRST);
    stock.converse(FIRST);
    assert_eq!(ours.seen, stock.seen);
}

#[test]
fn a_visit_looks_like_a_stock_one_with_a_longer_first_request_and_response() {
    for optimistic_cells in [0, 2] {
        let [mut ours, mut stock] = twins(optimistic_cells);
        ours.write(CLIENT, FIRST, 1);
        stock.write(CLIENT, FIRST, 2);
        assert_eq!(ours.ends[CLIENT].hops().last().unwrap().to_string(), "hs-ntor+ML-KEM/CGO-256");
        assert_stay_alike([ours, stock]);
    }
}

/// One of the nine lengths of the answer is missed with a chance of 9 * (8/9)^200, or 5e-10.
#[test]
fn the_first_two_flights_have_no_fixed_lengths() {
    let mut requests = BTreeSet::new();
    let mut responses = BTreeSet::new();
    for _ in 0..200 {
        let mut ours = Connection::upgraded();
        requests.insert(ours.begin());
        responses.insert(ours.accept(FIRST));
    }
    assert_eq!((requests, responses), ((6..=8).collect(), (4..=12).collect()));
}

#[test]
fn a_client_that_only_listens_sends_nothing_but_sendmes() {
    let [mut ours, mut stock] = twins(0);
    assert_eq!([ours.write(SERVICE, FIRST, 100), stock.write(SERVICE, FIRST, 100)], [103; 2]);
    ours.write(CLIENT, FIRST, 1);
    stock.write(CLIENT, FIRST, 2);
    assert_stay_alike([ours, stock]);
}

#[test]
fn a_refusal_is_one_cell_and_the_upgrade_goes_on_with_the_next_stream() {
    let mut ours = Connection::upgraded();
    let mut stock = Connection::stock();
    let request = ours.begin();
    stock.begin();
    stock.write(CLIENT, FIRST, request - 1);
    for connection in [&mut ours, &mut stock] {
        assert_eq!([connection.refuse(FIRST), connection.begin()], [1, 1]);
        let progress = connection.ends[CLIENT].streams().progress(FIRST);
        assert_eq!(progress, Progress::Ended(EndReason::CONNECT_REFUSED));
    }
    let response = ours.accept(SECOND);
    stock.accept(SECOND);
    stock.write(SERVICE, SECOND, response - 1);
    ours.write(CLIENT, SECOND, 1);
    stock.write(CLIENT, SECOND, 2);
    ours.converse(SECOND);
    stock.converse(SECOND);
    assert_eq!(ours.seen, stock.seen);
}

#[test]
fn a_stale_key_looks_like_one_more_request_and_response() {
    let mut ours = Connection::with_stale_key();
    let mut stock = Connection::stock();
    ours.begin();
    let request = ours.seen.find('<').unwrap();
    let response = ours.seen.matches('<').count();
    assert!((3..=5).contains(&request) && (3..=11).contains(&response), "{}", ours.seen);
    assert_eq!(ours.accept(FIRST), 1);

    stock.begin();
    stock.write(CLIENT, FIRST, request - 1);
    stock.accept(FIRST);
    stock.write(SERVICE, FIRST, response - 1);
    stock.write(CLIENT, FIRST, 2);
    stock.write(SERVICE, FIRST, 1);
    assert_stay_alike([ours, stock]);
}

#[test]
fn messages_about_passes_go_behind_data_and_look_like_a_second_stream() {
    let [mut ours, mut stock] = twins_after_a_request();
    // The enquiry and its answer.
    for from in [CLIENT, SERVICE] {
        ours.queue_tokens(from, 1);
        assert_eq!([ours.write(from, FIRST, 1), ours.take_tokens(1 - from)], [2, 1]);
    }
    stock.write(CLIENT, FIRST, 1);
    stock.begin();
    stock.write(SERVICE, FIRST, 1);
    stock.accept(SECOND);
    // An application's grant, and then the largest batch several times over.
    for (from, cells) in [(SERVICE, 1)].into_iter().chain([(CLIENT, 7), (SERVICE, 7)].repeat(5)) {
        ours.queue_tokens(from, cells);
        ours.write(from, FIRST, 1);
        assert_eq!(ours.take_tokens(1 - from), cells);
        stock.write(from, FIRST, 1);
        stock.write(from, SECOND, cells);
    }
    assert_stay_alike([ours, stock]);
}

#[test]
fn without_data_messages_about_passes_go_alone_at_their_deadline_and_still_look_like_a_second_stream()
 {
    let [mut ours, mut stock] = twins_after_a_request();
    for (from, cells) in [(CLIENT, 1), (SERVICE, 1), (CLIENT, 3), (SERVICE, 3)] {
        ours.queue_tokens(from, cells);
        assert_eq!(ours.ends[from].poll_timeout(), Some(ours.now + WAIT));
        assert_eq!([ours.wait(WAIT / 2), ours.wait(WAIT / 2)], [0, cells]);
        assert_eq!(ours.take_tokens(1 - from), cells);
    }
    stock.begin();
    stock.accept(SECOND);
    stock.write(CLIENT, SECOND, 3);
    stock.write(SERVICE, SECOND, 3);
    assert_stay_alike([ours, stock]);
}

#[test]
fn a_reply_to_a_request_that_has_not_left_ends_the_circuit() {
    for earlier_requests in [0, 1] {
        let [mut ours, _] = twins_after_a_request();
        for _ in 0..earlier_requests {
            ours.queue_tokens(CLIENT, 1);
            ours.wait(WAIT);
        }
        ours.queue_tokens(CLIENT, 1);
        let [client, service] = &mut ours.ends;
        service.send_tokens(Command::Token2, vec![vec![1]], ours.now).unwrap();
        service.handle_timeout(ours.now);
        let mut reply = service.poll_transmit(ours.now, &mut rand::rng()).unwrap();
        let outcome = client.receive(&mut reply, ours.now);
        assert_eq!(outcome, Err(Violation::Unsolicited(Command::Token2)));
    }
}
