//! Streams and flow control, against peers that cheat.

use std::time::Duration;

use tearless_proto::Violation;
use tearless_proto::cipher::{Side, Suite};
use tearless_proto::circuit::{Event, Progress};
use tearless_proto::relay::Command::{self, *};
use tearless_proto::relay::{EndReason, StreamId};

use crate::peers::{Heard, Puppet};

const ID: StreamId = StreamId::MIN;
const CONTROLLED: (Suite, Option<u8>) = (Suite::Cgo, Some(31));
const FIXED: (Suite, Option<u8>) = (Suite::Tor1Onion, None);

/// A service with one open stream, and the test as its client.
fn service((suite, increment): (Suite, Option<u8>)) -> Puppet {
    let mut puppet = Puppet::new(&[Suite::Tor1, suite], increment, Side::Responder);
    puppet.say(Begin, 1, b":80\0").unwrap();
    assert_eq!(puppet.circuit.poll_event(), Some(Event::StreamRequested(ID, 80)));
    puppet.circuit.streams().accept(ID);
    assert_eq!(puppet.commands(), [Connected]);
    puppet
}

/// Writes for as long as the circuit takes data.
fn saturate(puppet: &mut Puppet) -> Vec<Heard> {
    let mut heard = Vec::new();
    loop {
        puppet.circuit.streams().write(ID, &[7; 1 << 16]);
        let more = puppet.listen();
        if more.is_empty() {
            return heard;
        }
        heard.extend(more);
    }
}

fn sendme(cell: &Heard) -> Vec<u8> {
    [&[1, 0, cell.tag.as_bytes().len() as u8], cell.tag.as_bytes()].concat()
}

/// Receives and acknowledges at least `cells` under congestion control.
fn download(puppet: &mut Puppet, cells: usize) {
    let mut received = 0;
    while received < cells {
        for cell in saturate(puppet) {
            received += 1;
            if received % 31 == 0 {
                puppet.say(Sendme, 0, &sendme(&cell)).unwrap();
            }
        }
    }
}

fn count(puppet: &mut Puppet, command: Command) -> usize {
    puppet.commands().into_iter().filter(|&heard| heard == command).count()
}

#[test]
fn only_a_sendme_that_quotes_the_right_cell_opens_the_window() {
    for (kind, window, increment) in [(CONTROLLED, 124, 31), (FIXED, 500, 100)] {
        let after = |choose: &dyn Fn(&[Heard]) -> Vec<u8>| {
            let mut puppet = service(kind);
            let cells = saturate(&mut puppet);
            assert_eq!(cells.len(), window);
            puppet.say(Sendme, 0, &choose(&cells))
        };
        assert_eq!(after(&|cells| sendme(&cells[increment - 1])), Ok(()));
        assert_eq!(after(&|cells| sendme(&cells[increment - 2])), Err(Violation::BadSendme));
        assert_eq!(after(&|cells| sendme(&cells[2 * increment - 1])), Err(Violation::BadSendme));
        assert_eq!(after(&|_| vec![0, 0, 0]), Err(Violation::BadSendme));
        assert!(after(&|_| Vec::new()).is_err());
    }
}

#[test]
fn a_quoted_tor1_cell_holds_random_bytes() {
    let tags = [(); 2].map(|()| sendme(&saturate(&mut service(FIXED))[99]));
    assert_ne!(tags[0], tags[1]);
    assert!(saturate(&mut service(FIXED))[99].body.len() <= 498 - 20);
}

#[test]
fn fixed_windows_bound_the_circuit_and_each_stream() {
    let mut puppet = service(FIXED);
    let mut sent = saturate(&mut puppet).len();
    for _ in 0..20 {
        let Ok(()) = puppet.say(Sendme, 1, &[]) else { break };
        sent += saturate(&mut puppet).len();
    }
    assert_eq!(sent, 1000);
    assert_eq!(puppet.say(Sendme, 1, &[]), Err(Violation::Unsolicited(Sendme)));
}

#[test]
fn a_stalled_reader_earns_no_window_and_a_peer_that_ignores_that_is_cut_off() {
    let mut puppet = service(FIXED);
    (0..500).for_each(|_| puppet.say(Data, 1, &[1; 498]).unwrap());
    assert_eq!(count(&mut puppet, Sendme), 5, "only those of the circuit");
    puppet.circuit.streams().read(ID, &mut [0; 50 * 498]);
    assert_eq!(count(&mut puppet, Sendme), 1);
    (0..50).for_each(|_| puppet.say(Data, 1, &[1; 498]).unwrap());
    assert_eq!(puppet.say(Data, 1, &[1]), Err(Violation::Overflow));
}

#[test]
fn a_stalled_reader_causes_xoff_and_a_peer_that_ignores_it_is_cut_off() {
    let mut puppet = service(CONTROLLED);
    for _ in 0..2 {
        (0..600).for_each(|_| puppet.say(Data, 1, &[1; 488]).unwrap());
        assert_eq!(count(&mut puppet, Xoff), 1);
        assert_eq!(puppet.circuit.streams().read(ID, &mut vec![0; 1 << 20]), 600 * 488);
        assert_eq!(puppet.commands(), [Xon]);
    }
    let refusal = (0..20_000).find_map(|_| puppet.say(Data, 1, &[1; 488]).err());
    assert_eq!(refusal, Some(Violation::Overflow));
    assert!(puppet.circuit.streams().buffered_bytes() < 6 << 20);
}

#[test]
fn xoff_stops_a_stream_and_xon_sets_its_pace() {
    let mut puppet = service(CONTROLLED);
    download(&mut puppet, 620);
    puppet.say(Xoff, 1, &[0]).unwrap();
    assert!(saturate(&mut puppet).is_empty());

    let ten_kilobytes_a_second = [0, 0, 0, 0, 10];
    puppet.say(Xon, 1, &ten_kilobytes_a_second).unwrap();
    let end = puppet.now + Duration::from_secs(5);
    let mut bytes = 0;
    while puppet.now < end {
        bytes += saturate(&mut puppet).iter().map(|cell| cell.body.len()).sum::<usize>();
        puppet.now = puppet.circuit.streams().poll_timeout().unwrap();
        puppet.circuit.streams().handle_timeout(puppet.now);
    }
    assert!((48_000..53_000).contains(&bytes), "{bytes}");
}

#[test]
fn signals_that_our_data_cannot_have_caused_close_the_circuit() {
    for command in [Xoff, Xon] {
        assert_eq!(
            service(CONTROLLED).say(command, 1, &[0; 5]),
            Err(Violation::Unsolicited(command))
        );
        assert_eq!(service(FIXED).say(command, 1, &[0; 5]), Err(Violation::Unsolicited(command)));
    }
    let mut puppet = service(CONTROLLED);
    download(&mut puppet, 620);
    assert!(matches!(puppet.say(Xoff, 1, &[1]), Err(Violation::Malformed(_))));
    assert!((0..10).any(|_| puppet.say(Xon, 1, &[0; 5]).is_err()));
}

#[test]
fn end_follows_all_written_data_and_leaves_received_data_readable() {
    let mut puppet = service(CONTROLLED);
    puppet.say(Data, 1, b"request").unwrap();
    puppet.circuit.streams().write(ID, &[7; 1000]);
    puppet.circuit.streams().finish(ID, EndReason::DONE);
    assert_eq!(puppet.circuit.streams().progress(ID), Progress::Open);
    assert_eq!(puppet.commands(), [Data, Data, Data, End]);
    assert_eq!(puppet.circuit.streams().progress(ID), Progress::Ended(EndReason::DONE));
    assert_eq!(puppet.circuit.streams().read(ID, &mut [0; 100]), 7);
}

#[test]
fn a_half_closed_stream_takes_only_what_could_be_in_flight() {
    for (kind, in_flight) in [(CONTROLLED, 10_000), (FIXED, 500)] {
        let half_closed = || {
            let mut puppet = service(kind);
            puppet.circuit.streams().release(ID, EndReason::DONE, puppet.now);
            assert_eq!(puppet.commands(), [End]);
            puppet
        };
        let mut flooded = half_closed();
        assert_eq!(
            (0..).take_while(|_| flooded.say(Data, 1, &[1; 400]).is_ok()).count(),
            in_flight
        );
        assert_eq!(flooded.circuit.streams().buffered_bytes(), 0);

        let mut ended = half_closed();
        ended.say(End, 1, &[6]).unwrap();
        assert_eq!(ended.say(Data, 1, &[1]), Err(Violation::Unsolicited(Data)));

        let mut late = half_closed();
        let expiry = late.circuit.streams().poll_timeout().unwrap();
        late.circuit.streams().handle_timeout(expiry);
        assert_eq!(late.say(Data, 1, &[1]), Err(Violation::Unsolicited(Data)));
    }
}

#[test]
fn a_client_takes_one_answer_and_no_data_before_it() {
    let client = || {
        let mut puppet = Puppet::new(&[Suite::Cgo], Some(31), Side::Initiator);
        assert_eq!(puppet.circuit.streams().open(Begin, b":80\0".to_vec()), Ok(ID));
        puppet
    };
    assert_eq!(client().say(Data, 1, &[1]), Err(Violation::Unsolicited(Data)));
    assert_eq!(client().say(Resolved, 1, &[]), Err(Violation::Unsolicited(Resolved)));
    let mut puppet = client();
    puppet.say(Connected, 1, &[]).unwrap();
    assert_eq!(puppet.say(Connected, 1, &[]), Err(Violation::Unsolicited(Connected)));
}

#[test]
fn data_that_a_peer_will_not_take_counts_as_memory() {
    let mut puppet = service(CONTROLLED);
    saturate(&mut puppet);
    assert_eq!(puppet.circuit.streams().memory(), 32 * 1024);
    puppet.circuit.streams().discard_all();
    let streams = puppet.circuit.streams();
    assert_eq!((streams.memory(), streams.progress(ID)), (0, Progress::Unknown));
}

#[test]
fn one_circuit_cannot_open_streams_without_limit() {
    let mut puppet = service(CONTROLLED);
    (2..=5000).for_each(|id| puppet.say(Begin, id, b":80\0").unwrap());
    assert_eq!(std::iter::from_fn(|| puppet.circuit.poll_event()).count(), 4095);
    assert_eq!(count(&mut puppet, End), 5000 - 4096);
    assert_eq!(puppet.say(Begin, 1, b":80\0"), Err(Violation::Unsolicited(Begin)));
}
