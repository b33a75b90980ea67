//! A link in virtual time, with the test as the relay.

use tearless_host::Delivery;
use tearless_proto::Params;
use tearless_proto::cell::LinkCommand;
use tearless_proto::link::PaddingLevel;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::time::timeout;

use super::*;

fn start(version: u16, level: PaddingLevel) -> (Arc<Link>, DuplexStream) {
    start_on(None, version, level)
}

fn start_on(
    socket: Option<Arc<dyn Socket>>,
    version: u16,
    level: PaddingLevel,
) -> (Arc<Link>, DuplexStream) {
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let peer = Peer {
        address: ([192, 0, 2, 1], 1).into(),
        identity: None,
        version,
        was_dialled: true,
        sees_us_as: None,
        clock_skew: None,
    };
    let budget = Budget::new(1 << 30);
    let rules = DialRules::default();
    let context = Arc::new(LinkContext::new(Host::default(), rules, budget, EventBus::default()));
    let padding = Padding::new(level, &Params::default());
    (
        Link::start(
            ours,
            HandshakeLeftovers::default(),
            peer,
            padding,
            context,
            LinkRole::Client(socket),
        ),
        theirs,
    )
}

fn open(link: &Arc<Link>, for_users: bool) -> CircuitPort {
    if for_users {
        link.note_user_traffic();
    }
    link.open().unwrap()
}

/// The command of the next cell and the silence before it, or `None` if the link closed.
async fn next(relay: &mut DuplexStream) -> Option<(LinkCommand, Duration)> {
    let mut cell = [0; 514];
    let since = Instant::now();
    relay.read_exact(&mut cell).await.ok()?;
    Some((LinkCommand(cell[4]), since.elapsed()))
}

#[tokio::test(start_paused = true)]
async fn an_idle_link_is_padded_as_the_user_asked() {
    let cases = [
        (5, PaddingLevel::Normal, false, 1500..=9500),
        (5, PaddingLevel::Reduced, true, 9000..=14_000),
        (4, PaddingLevel::Reduced, false, 9000..=14_000),
        (5, PaddingLevel::Off, true, 300_000..=300_000),
    ];
    for (version, level, negotiates, silences) in cases {
        let (link, mut relay) = start(version, level);
        let _circuit = open(&link, true);
        if negotiates {
            assert_eq!(next(&mut relay).await.unwrap().0, LinkCommand::PADDING_NEGOTIATE);
        }
        for _ in 0..50 {
            let (command, silence) = next(&mut relay).await.unwrap();
            assert!(command == LinkCommand::PADDING && silences.contains(&silence.as_millis()));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn padding_begins_on_an_open_link_when_it_is_turned_on_and_rests_while_we_are_dormant() {
    let (link, mut relay) = start(4, PaddingLevel::Off);
    let _circuit = open(&link, true);
    let minute = Duration::from_secs(60);
    assert!(timeout(minute, next(&mut relay)).await.is_err());
    link.padding.send_replace(Padding::new(PaddingLevel::Normal, &Params::default()));
    for _ in 0..10 {
        assert!(next(&mut relay).await.unwrap().1.as_millis() <= 9500);
    }
    link.context.dormant.send_replace(true);
    assert!(timeout(10 * minute, next(&mut relay)).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_busy_link_is_not_padded() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    let circuit = open(&link, true);
    for _ in 0..100 {
        circuit.send(&mut vec![Cell::new(LinkCommand::RELAY, &[])]);
        assert_eq!(next(&mut relay).await.unwrap().0, LinkCommand::RELAY);
        relay.write_all(&[0; 514]).await.unwrap();
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_ends_if_its_relay_sends_nothing_for_a_minute_after_a_request_for_a_circuit() {
    for (asks, answers, ends) in [(true, false, true), (true, true, false), (false, false, false)] {
        let (link, mut relay) = start(5, PaddingLevel::Normal);
        let circuit = open(&link, true);
        let command = if asks { LinkCommand::CREATE2 } else { LinkCommand::RELAY };
        circuit.send(&mut vec![Cell::new(command, &[])]);
        assert!(timeout(Duration::from_secs(59), link.closed()).await.is_err());
        if answers {
            relay.write_all(&[0; 514]).await.unwrap();
        }
        assert_eq!(timeout(Duration::from_secs(120), link.closed()).await.is_ok(), ends);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unused_link_closes_by_itself() {
    let cases = [
        (false, PaddingLevel::Normal, 180..=270),
        (true, PaddingLevel::Normal, 180..=270),
        (true, PaddingLevel::Reduced, 90..=135),
    ];
    for (for_users, level, seconds) in cases {
        let (link, mut relay) = start(4, level);
        let circuit = open(&link, for_users);
        tokio::time::sleep(Duration::from_secs(100)).await;
        drop(circuit);
        let since = Instant::now();
        while next(&mut relay).await.is_some() {}
        assert!(seconds.contains(&since.elapsed().as_secs()) && !link.is_open());
    }
}

/// Padding that came late after traffic would leave more than its share to the relay.
#[tokio::test(start_paused = true)]
async fn the_silence_after_traffic_is_the_larger_of_two_draws() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    let _circuit = open(&link, true);
    let mut total = Duration::ZERO;
    for _ in 0..2000 {
        tokio::time::sleep(Duration::from_millis(100)).await;
        relay.write_all(&[0; 514]).await.unwrap();
        total += next(&mut relay).await.unwrap().1;
    }
    // The mean is 6,833 ms, and that of so many strays by 42 ms as a rule.
    assert!((6580..7090).contains(&(total / 2000).as_millis()), "{:?}", total / 2000);
}

#[tokio::test(start_paused = true)]
async fn a_link_that_only_receives_still_sends_a_keepalive() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    let _circuit = open(&link, false);
    tokio::time::sleep(Duration::from_secs(200)).await;
    relay.write_all(&[0; 514]).await.unwrap();
    let (command, silence) = next(&mut relay).await.unwrap();
    assert_eq!((command, silence.as_secs()), (LinkCommand::PADDING, 100));
}

#[tokio::test(start_paused = true)]
async fn a_destroy_cell_gives_no_reason() {
    let (link, mut relay) = start(5, PaddingLevel::Normal);
    drop(open(&link, false));
    let mut cell = [1; 514];
    relay.read_exact(&mut cell).await.unwrap();
    assert_eq!((cell[4], &cell[5..]), (LinkCommand::DESTROY.0, &[0; 509][..]));
}

#[tokio::test(start_paused = true)]
async fn circuits_hear_when_their_link_dies() {
    let (link, relay) = start(5, PaddingLevel::Normal);
    let circuit = open(&link, true);
    drop(relay);
    timeout(Duration::from_secs(1), circuit.wake().notified()).await.unwrap();
    assert!(matches!(circuit.collect(&mut Vec::new()).end, Some(Error::Link(_))));
}

#[tokio::test(start_paused = true)]
async fn behind_a_proxy_only_our_own_close_shows_that_the_relay_no_longer_counts_a_link() {
    let counted_for = async |link: &Link| {
        link.closed().await;
        link.disconnect_beyond_proxy().unwrap().latest_end().unwrap() - Instant::now()
    };
    let (closed_by_proxy, _) = start(5, PaddingLevel::Normal);
    assert_eq!(counted_for(&closed_by_proxy).await, GUARDS_TIMEOUT);

    let (hung, _proxy) = start(5, PaddingLevel::Normal);
    let circuit = open(&hung, false);
    circuit.send(&mut vec![Cell::new(LinkCommand::CREATE2, &[])]);
    assert_eq!(counted_for(&hung).await, GUARDS_TIMEOUT);

    let (unused, _proxy) = start(5, PaddingLevel::Normal);
    assert_eq!(counted_for(&unused).await.as_secs(), 10);
}

/// Takes all that the relay has not read for bytes that TCP has yet to send.
#[derive(Default)]
struct SlowSocket {
    link: std::sync::OnceLock<Weak<Link>>,
    read: Mutex<u64>,
    /// What TCP says, unless all is delivered.
    delivery: Option<Delivery>,
    /// How far the coarse clock advances at a time, if it is to matter.
    step: Duration,
}

impl Socket for SlowSocket {
    fn delivery(&self) -> Delivery {
        self.delivery.unwrap_or(Delivery::Complete)
    }

    fn coarse_pause(&self, length: Duration) -> Duration {
        length.max(self.step)
    }

    fn room(&self) -> Option<usize> {
        let written = self.link.get()?.upgrade()?.context.meter.traffic().written;
        Some((*lock(&self.read) + 6000).saturating_sub(written) as usize)
    }

    fn reset(&self) {}

    fn ends(&self) -> tearless_host::Ends {
        let address = ([192, 0, 2, 1], 1).into();
        tearless_host::Ends { local: address, peer: address }
    }
}

/// A link on `socket`, the relay's end of it, and a circuit that has this many `cells` to send.
fn start_download(
    socket: SlowSocket,
    cells: usize,
) -> (Arc<SlowSocket>, Arc<Link>, DuplexStream, CircuitPort) {
    let socket = Arc::new(socket);
    let (link, relay) = start_on(Some(socket.clone()), 5, PaddingLevel::Normal);
    socket.link.set(Arc::downgrade(&link)).unwrap();
    let download = open(&link, true);
    download.send(&mut (0..cells).map(|_| Cell::new(LinkCommand::RELAY, &[])).collect());
    (socket, link, relay, download)
}

/// Whether a full link outlasts a request for a circuit that waits behind a download for 70 seconds,
/// if `meanwhile` happens after 35 of them.
async fn outlasts_a_held_up_request(
    delivery: Delivery,
    meanwhile: impl AsyncFnOnce(&SlowSocket, &mut DuplexStream, CircuitPort) -> Option<CircuitPort>,
) -> bool {
    let socket = SlowSocket { delivery: Some(delivery), ..SlowSocket::default() };
    let (socket, link, mut relay, _download) = start_download(socket, 1000);
    tokio::time::sleep(Duration::from_secs(90)).await;
    let visit = open(&link, true);
    visit.send(&mut vec![Cell::new(LinkCommand::CREATE2, &[])]);
    tokio::time::sleep(Duration::from_secs(35)).await;
    assert!(link.is_open() && !link.is_unresponsive());
    let _visit = meanwhile(&socket, &mut relay, visit).await;
    tokio::time::sleep(Duration::from_secs(35)).await;
    link.is_open()
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_freezes_in_a_download_has_hung_though_no_request_can_leave() {
    assert!(!outlasts_a_held_up_request(Delivery::Unread, async |_, _, visit| Some(visit)).await);
}

#[tokio::test(start_paused = true)]
async fn a_slow_path_or_a_relay_that_reads_or_sends_anything_has_not_hung() {
    let on_its_way = Delivery::Pending { retries: 0, last_heard: Duration::ZERO };
    assert!(outlasts_a_held_up_request(on_its_way, async |_, _, visit| Some(visit)).await);
    let pads = outlasts_a_held_up_request(Delivery::Unread, async |_, relay, visit| {
        relay.write_all(&[0; 514]).await.unwrap();
        Some(visit)
    });
    assert!(pads.await);
    // The request is withdrawn first, so the relay owes no answer.
    let reads = outlasts_a_held_up_request(Delivery::Unread, async |socket, _, visit| {
        drop(visit);
        *lock(&socket.read) += 3000;
        None
    });
    assert!(reads.await);
}

#[tokio::test(start_paused = true)]
async fn a_full_link_is_asked_for_room_only_when_the_coarse_clock_has_advanced() {
    let socket = SlowSocket { step: Duration::from_millis(10), ..SlowSocket::default() };
    let (socket, link, _relay, _download) = start_download(socket, 100);
    let written_after = async |milliseconds| {
        tokio::time::sleep(Duration::from_millis(milliseconds)).await;
        link.context.meter.traffic().written
    };
    // The first question that finds no room comes after 10 ms, and the next after 20.
    let at_first = written_after(11).await;
    *lock(&socket.read) += 3000;
    assert_eq!(written_after(8).await, at_first);
    assert!(written_after(2).await > at_first);
}

#[tokio::test(start_paused = true)]
async fn a_batch_follows_the_last_only_when_the_coarse_clock_has_advanced() {
    let socket = SlowSocket { step: Duration::from_millis(4), ..SlowSocket::default() };
    let (_, _link, mut relay, download) = start_download(socket, 1);
    next(&mut relay).await.unwrap();
    download.send(&mut vec![Cell::new(LinkCommand::RELAY, &[])]);
    assert_eq!(next(&mut relay).await.unwrap().1, Duration::from_millis(4));
}

#[tokio::test(start_paused = true)]
async fn on_a_slow_link_a_new_circuit_waits_behind_few_of_a_downloads_cells() {
    let (socket, link, mut relay, _download) = start_download(SlowSocket::default(), 1000);
    // At 1 Mbit/s a cell takes 4 ms, and the next one is always ready.
    let mut carry = async || {
        tokio::time::sleep(Duration::from_millis(4)).await;
        let (command, silence) = next(&mut relay).await.unwrap();
        assert_eq!(silence, Duration::ZERO);
        *lock(&socket.read) += 514;
        command
    };
    for _ in 0..300 {
        carry().await;
    }
    let visit = open(&link, true);
    visit.send(&mut vec![Cell::new(LinkCommand::CREATE2, &[])]);
    let mut cells_ahead = 0;
    while carry().await != LinkCommand::CREATE2 {
        cells_ahead += 1;
    }
    // The connection has room for 127.
    assert!(cells_ahead <= 16, "{cells_ahead}");
}

/// Stock tor's batches on a full uplink have these lengths too.
#[tokio::test(start_paused = true)]
async fn each_batch_on_a_full_link_is_what_the_acknowledged_segments_have_made_room_for() {
    let (socket, link, _relay, _download) = start_download(SlowSocket::default(), 100);
    let mut batches = Vec::new();
    let mut written = 0;
    for step in 0..300 {
        if step % 80 == 79 {
            *lock(&socket.read) += 2 * 1448;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
        let before = std::mem::replace(&mut written, link.context.meter.traffic().written);
        batches.extend(Some((written - before) / 514).filter(|&cells| cells > 0));
    }
    assert_eq!(batches, [11, 5, 1, 5, 6]);
}

#[tokio::test(start_paused = true)]
async fn a_fast_link_counts_as_full_though_none_of_its_waits_is_long() {
    let (socket, link, mut relay, _download) = start_download(SlowSocket::default(), 16_000);
    assert!(!link.context.blocked.are_lasting());
    for _ in 0..7000 {
        tokio::time::sleep(Duration::from_millis(1)).await;
        relay.read_exact(&mut [0; 2 * 514]).await.unwrap();
        *lock(&socket.read) += 2 * 514;
    }
    assert!(link.context.blocked.are_lasting());
}
