//! A service whose packets are dropped for some seconds, behind stock guards that keep the public
//! network's rules. They ban an address that has two links and asks for too many circuits.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use tearless_lab::{AccessLink, Endpoint, NetworkConfig, Socks, onion_address, web};

use crate::harness::Implementation::{Ours, Stock};
use crate::harness::{PATIENCE, Scene, eventually, fetch, host};

const SECOND: Duration = Duration::from_secs(1);
/// More than the buckets of two guards hold.
const EMPTYING_VISITS: usize = 200;
const VISITORS: usize = 6;

/// The local and the remote end of each open connection from `address` to a relay.
fn links(address: Ipv4Addr) -> BTreeSet<(String, String)> {
    let from = format!("{:08X}:", u32::from_ne_bytes(address.octets()));
    // One reading of the table can miss a row while other tests open and close sockets.
    let table: String = (0..3).map(|_| fs::read_to_string("/proc/net/tcp").unwrap()).collect();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let open = rows.filter(|row| row[1].starts_with(&from) && row[3] == "01");
    open.map(|row| (row[1].to_owned(), row[2].to_owned())).collect()
}

fn stall(link: &AccessLink, length: Duration) {
    link.stall().unwrap();
    thread::sleep(length);
    link.resume().unwrap();
}

/// One visit on a new circuit.
fn visit(socks: &Socks, address: &str, name: &str) -> bool {
    let stream = socks.with_credentials(name, "-").connect(address, 80);
    stream.is_ok_and(|stream| web::get(stream, address, "/").is_ok_and(|page| page == "hello"))
}

/// Ends the visitors however the test ends.
struct Closing<'a>(&'a AtomicBool);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_busy_service_keeps_its_links_through_short_stalls_and_serves_every_newcomer() {
    let scene = Scene::private(&NetworkConfig {
        public_rules: true,
        proxied: true,
        ..NetworkConfig::default()
    });
    let site = web::serve(Endpoint::Tcp(0), "hello").unwrap();
    let keys = scene.path("keys");
    let service = scene.daemon(Ours, "service", &host(&keys, &[(80, site.endpoint())]));
    let address = onion_address(&keys).unwrap();
    let crowd = scene.daemon(Stock, "crowd", &[]);
    let socks = crowd.socks();
    let newcomer = scene.daemon(Stock, "newcomer", &[]);
    let hold =
        |number| socks.with_credentials(number, "held").connect_within(PATIENCE, &address, 80);
    let held = ["1", "2", "3", "4", "5", "6"].map(|number| hold(number).unwrap());
    let line = scene.network.access_link(service.address()).unwrap();

    let served = AtomicUsize::new(0);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _closing = Closing(&is_over);
        for visitor in 0..VISITORS {
            let socks = &socks;
            let address = &address;
            let served = &served;
            let is_over = &is_over;
            scope.spawn(move || {
                for number in (0..).take_while(|_| !is_over.load(Relaxed)) {
                    let is_served = visit(socks, address, &format!("{visitor}-{number}"));
                    served.fetch_add(is_served.into(), Relaxed);
                    thread::sleep(SECOND / 4);
                }
            });
        }
        let serve_more = |visits| {
            let target = served.load(Relaxed) + visits;
            eventually(|| served.load(Relaxed) >= target);
        };
        serve_more(EMPTYING_VISITS);
        let before = links(service.address());
        let relays: BTreeSet<_> = before.iter().map(|(_, relay)| relay).collect();
        assert!(relays.len() >= 2 && relays.len() == before.len(), "{before:?}");

        for seconds in [6, 2, 2, 2, 2] {
            stall(&line, seconds * SECOND);
            serve_more(3 * VISITORS);
        }
        // A link that has only fetched the directory may have closed meanwhile.
        let after = links(service.address());
        assert!(after.len() >= 2 && after.is_subset(&before), "{before:?} became {after:?}");
    });

    assert_eq!(fetch(&newcomer.socks(), &address, 80), "hello");
    assert!((0..30).all(|number| visit(&newcomer.socks(), &address, &number.to_string())));
    for stream in held {
        assert_eq!(web::get(stream, &address, "/").unwrap(), "hello");
    }
}
